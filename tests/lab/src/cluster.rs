//! Checks on a whole cluster, and a writer that detects lost writes.

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};

use crate::{Checked, Gateway, Lab, Node, ensure, eventually, founding};

/// Whether exactly these hosts are the voters of one cluster, and each takes a write. Gives its ID.
pub fn try_settle(nodes: &[&Node]) -> Checked<u64> {
    let members = nodes[0].etcd.members()?;
    let voters: BTreeSet<Vec<String>> = members
        .iter()
        .filter(|member| !member.is_learner)
        .map(|member| member.peer_urls.clone())
        .collect();
    let wanted: BTreeSet<Vec<String>> = nodes.iter().map(|node| vec![node.url(2380)]).collect();
    ensure(voters == wanted && members.len() == nodes.len(), &members)?;
    nodes
        .iter()
        .try_for_each(|node| node.etcd.put("probe", ""))?;
    let clusters = nodes
        .iter()
        .map(|node| Ok(node.etcd.ids()?[0]))
        .collect::<Checked<Vec<u64>>>()?;
    ensure(clusters.iter().all(|id| *id == clusters[0]), &clusters).map(|()| clusters[0])
}

#[track_caller]
pub fn settle<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> u64 {
    let nodes: Vec<&Node> = nodes.into_iter().collect();
    eventually("one cluster of exactly these voters", || try_settle(&nodes))
}

/// Writes in the background until it is dropped, and remembers each write that was acknowledged.
pub struct Writer(Arc<Mutex<Ledger>>);

struct Ledger {
    targets: Vec<Gateway>,
    acknowledged: BTreeSet<String>,
    in_flight: usize,
}

impl Writer {
    pub fn start(nodes: impl IntoIterator<Item = impl AsRef<Gateway>>) -> Writer {
        let writer = Writer(Arc::new(Mutex::new(Ledger {
            targets: Vec::new(),
            acknowledged: BTreeSet::new(),
            in_flight: 0,
        })));
        writer.aim_at(nodes);
        // Several threads write, so that one which hangs on a dead host does not pause all writing.
        for lane in 0..3 {
            let ledger = Arc::downgrade(&writer.0);
            thread::spawn(move || write(lane, &ledger));
        }
        writer
    }

    pub fn aim_at(&self, nodes: impl IntoIterator<Item = impl AsRef<Gateway>>) {
        self.0.lock().unwrap().targets = nodes
            .into_iter()
            .map(|node| node.as_ref().clone())
            .collect();
    }

    /// Returns once no write is in flight. `aim_at` resumes.
    pub fn pause(&self) {
        self.aim_at([] as [&Node; 0]);
        eventually("the last write has ended", || {
            ensure(self.0.lock().unwrap().in_flight == 0, ())
        });
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().acknowledged.len()
    }

    pub fn await_more(&self) {
        let before = self.count();
        eventually("more writes are acknowledged", || {
            ensure(self.count() >= before + 3, self.count())
        });
    }

    /// Panics unless each host has every write that was acknowledged.
    #[track_caller]
    pub fn check(&self, nodes: impl IntoIterator<Item = impl AsRef<Gateway>>) {
        let acknowledged = self.0.lock().unwrap().acknowledged.clone();
        assert!(!acknowledged.is_empty(), "nothing was written");
        for node in nodes {
            let etcd = node.as_ref();
            let found = eventually("a read", || etcd.get("kept/"))
                .into_iter()
                .map(|(key, _)| key)
                .collect();
            let lost: Vec<&String> = acknowledged.difference(&found).collect();
            assert!(
                lost.is_empty(),
                "{} lost acknowledged writes: {lost:?}",
                etcd.address
            );
        }
    }
}

fn write(lane: usize, ledger: &Weak<Mutex<Ledger>>) {
    for index in lane.. {
        let Some(ledger) = ledger.upgrade() else {
            return;
        };
        let mut locked = ledger.lock().unwrap();
        let target = index
            .checked_rem(locked.targets.len())
            .map(|place| locked.targets[place].clone());
        locked.in_flight += usize::from(target.is_some());
        drop(locked);
        let started = Instant::now();
        let mut pause = Duration::from_millis(150);
        if let Some(target) = target {
            let key = format!("kept/{lane}/{index}");
            let result = target.put(&key, "");
            let mut ledger = ledger.lock().unwrap();
            if result.is_ok() {
                ledger.acknowledged.insert(key);
                // Each write costs a TLS handshake. Slow down, or those take all of an emulated
                // guest's CPU.
                pause = pause.max(started.elapsed() * 4).min(Duration::from_secs(5));
            }
            ledger.in_flight -= 1;
        }
        thread::sleep(pause);
    }
}

/// Three hosts that have founded a cluster, under a writer.
pub struct Cluster {
    pub nodes: [Node; 3],
    pub config: PathBuf,
    pub id: u64,
    pub members: Vec<u64>,
    pub writer: Writer,
}

impl Cluster {
    /// `more` is further lines for the `QuorumConfig`.
    pub fn found(lab: &Arc<Lab>, more: &str) -> Cluster {
        Cluster::start(
            lab.nodes([1, 2, 3]),
            lab.config(&(founding(&[1, 2, 3]) + more)),
        )
    }

    pub fn start(mut nodes: [Node; 3], config: PathBuf) -> Cluster {
        nodes.iter_mut().for_each(|node| node.start(&config));
        let id = settle(&nodes);
        let writer = Writer::start(&nodes);
        for node in &nodes {
            node.cli("status --wait 120s --cluster").succeeds();
        }
        writer.await_more();
        Cluster {
            members: nodes[0].etcd.member_ids(),
            nodes,
            config,
            id,
            writer,
        }
    }

    /// Replaces the config file, and has every agent read it.
    pub fn reload(&self, text: &str) {
        fs::write(&self.config, text).unwrap();
        self.nodes.iter().for_each(|node| node.signal(Signal::HUP));
    }

    /// Waits until the condition holds of every host and no change is under way, then checks that
    /// the cluster is whole.
    #[track_caller]
    pub fn rolls_until(&self, is_done: impl Fn(&Node) -> bool) {
        eventually("every member has the change", || {
            ensure(self.nodes.iter().all(&is_done), ())
        });
        for node in &self.nodes {
            node.cli("status --wait 120s --cluster").succeeds();
        }
        assert!(self.nodes.iter().all(is_done), "a member went back");
        self.is_whole();
    }

    pub fn etcd_pids(&self) -> [Option<Pid>; 3] {
        self.nodes.each_ref().map(Node::etcd_pid)
    }

    /// Waits until these are the voters, then checks that the cluster has its old ID and every
    /// acknowledged write.
    #[track_caller]
    pub fn becomes<'a>(&self, voters: impl IntoIterator<Item = &'a Node> + Clone) {
        assert_eq!(settle(voters.clone()), self.id, "this is another cluster");
        self.writer.check(voters);
    }

    /// Like `becomes`, for the three founders. Their member IDs must be unchanged too.
    #[track_caller]
    pub fn is_whole(&self) {
        self.becomes(&self.nodes);
        assert_eq!(
            self.nodes[0].etcd.member_ids(),
            self.members,
            "the member IDs changed"
        );
    }

    /// Stops the writer, and waits until one host knows of every write. A recovery there then has
    /// to keep them all.
    pub fn quiesce(&self, survivor: usize) {
        self.writer.pause();
        eventually("a last write", || {
            self.nodes[survivor].etcd.put("probe", "")
        });
    }

    pub fn leader(&self) -> usize {
        let leads = |node: &Node| {
            node.etcd
                .ids()
                .is_ok_and(|[_, member, leader]| member == leader)
        };
        eventually("a leader", || {
            self.nodes.iter().position(leads).ok_or_else(String::new)
        })
    }
}

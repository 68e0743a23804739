//! The four hosts, and the operator who mends them and waits for them.

use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use fastrand::Rng;
use lab::{Checked, CrashLoop, Lab, Node, ensure, listing, soak, try_settle, within};
use rustix::process::Signal;
use serde_json::Value;

use crate::changes::{SOAK_SECONDS, Setup};

/// Far more than any burst needs, so that a slow one shows in the figures and not as a failure.
pub const CONVERGENCE: Duration = Duration::from_secs(180);
pub const REPLACE_AFTER: Duration = Duration::from_secs(5);
/// Idle agents take some seconds to notice a mended binary, and to hear that the others have.
const RETRY_AFTER: Duration = Duration::from_secs(12);
/// Each look starts four programs. Without this pause they would take the CPU that the nodes need.
const POLL: Duration = Duration::from_millis(250);

pub struct Run {
    pub nodes: [Node; 4],
    pub config: PathBuf,
    pub setup: Setup,
    pub random: Rng,
    pub last_address: u8,
    pub lacks_address: [bool; 4],
    pub crash_loops: Vec<CrashLoop>,
    pub replaces_voters: bool,
    /// The cluster's ID and the indices of its voters, when it last converged.
    pub cluster: u64,
    pub voters: Vec<usize>,
}

impl Run {
    pub fn found(lab: &Arc<Lab>, seed: u64) -> Run {
        let mut nodes = lab.nodes([1, 2, 3, 4]);
        nodes.iter().for_each(Node::mount_disk);
        let setup = Setup::on(&mut nodes);
        let mut run = Run {
            nodes,
            config: lab.config(""),
            setup,
            random: Rng::with_seed(seed),
            last_address: 4,
            lacks_address: [false; 4],
            crash_loops: Vec::new(),
            replaces_voters: true,
            cluster: 0,
            voters: Vec::new(),
        };
        run.mend();
        run.converge();
        run
    }

    pub fn voters(&self) -> impl Iterator<Item = &Node> {
        self.voters.iter().map(|index| &self.nodes[*index])
    }

    /// The nodes whose agents are not frozen. Asking one that is would hold up the run.
    pub fn awake(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !node.is_frozen())
    }

    /// Gives every node the config of this moment. An unchanged one is not sent, since that would
    /// ask for another try.
    pub fn publish_config(&mut self) {
        let number = |node: &Node| {
            node.address()
                .to_string()
                .rsplit('.')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        };
        let discovery = listing(&self.nodes.each_ref().map(number));
        let replace_after = if self.replaces_voters {
            REPLACE_AFTER.as_secs()
        } else {
            3600
        };
        let quorum =
            format!("size: 3\nbootstrap: auto\nreplaceAfter: {replace_after}s\n{discovery}");
        let lab = &self.nodes[0].lab;
        let text = lab.config_with_flags(&self.setup.flags(), &(quorum + &soak(SOAK_SECONDS)));
        if fs::read_to_string(&self.config).unwrap() == text {
            return;
        }
        fs::rename(lab.file("config.yaml", text), &self.config).unwrap();
        // Only an agent that answers is signalled. One that is still starting may not handle
        // signals yet, and is about to read the config anyway.
        for node in &mut self.nodes {
            let answers = |node: &Node| within(Duration::from_secs(30), || node.status()).is_ok();
            if node.is_on() && (node.is_frozen() || answers(node)) {
                node.signal(Signal::HUP);
            }
        }
    }

    pub fn mend(&mut self) {
        self.crash_loops.clear();
        self.setup.mend();
        self.publish_config();
        for (node, lacks_address) in self.nodes.iter_mut().zip(&mut self.lacks_address) {
            node.reconnect();
            node.free_disk();
            if node.is_frozen() {
                node.signal(Signal::CONT);
            }
            if std::mem::take(lacks_address) {
                node.add_address();
            }
            if !node.is_on() {
                node.start(&self.config);
            }
        }
    }

    /// The disks are in memory, and data that a recovery has superseded is never pruned.
    pub fn delete_set_aside_data(&self) {
        for node in &self.nodes {
            fs::remove_dir_all(node.root.join("var/lib/quorumd/set-aside")).ok();
        }
    }

    /// Waits for a mended cluster. A kill during a trial marks even a good setup, so the operator
    /// then asks for another try. Returns how often that was.
    pub fn converge(&mut self) -> u64 {
        let mut retries = 0;
        let mut unmarked_at = Instant::now();
        let converged = within(CONVERGENCE, || {
            let statuses = self
                .nodes
                .iter()
                .map(Node::status)
                .collect::<Checked<Vec<Value>>>()?;
            if !statuses.iter().any(tells_of_failed_trial) {
                unmarked_at = Instant::now();
            } else if unmarked_at.elapsed() >= RETRY_AFTER {
                self.nodes.iter().for_each(|node| node.signal(Signal::HUP));
                retries += 1;
                unmarked_at = Instant::now();
            }
            self.converged(&statuses).inspect_err(|_| sleep(POLL))
        });
        (self.cluster, self.voters) = converged.expect("the cluster did not converge");
        retries
    }

    /// The cluster's ID and its voters, once there are three on the good setup with nothing
    /// pending, and one spare.
    fn converged(&self, statuses: &[Value]) -> Checked<(u64, Vec<usize>)> {
        let has_setup = self
            .nodes
            .each_ref()
            .map(|node| self.setup.has_reached(node));
        let is_done =
            |status: &Value| status["blocker"].is_null() && status["clusterBlocker"].is_null();
        let voters: Vec<usize> = (0..4)
            .filter(|index| has_setup[*index] && is_done(&statuses[*index]))
            .collect();
        let has_spare = statuses.iter().any(|status| status["phase"] == "standby");
        let summary = |status: &Value| {
            format!(
                "{} {} {}",
                status["phase"], status["blocker"], status["clusterBlocker"]
            )
        };
        ensure(
            voters.len() == 3 && has_spare,
            Vec::from_iter(statuses.iter().map(summary).zip(has_setup)),
        )?;

        let nodes: Vec<&Node> = voters.iter().map(|index| &self.nodes[*index]).collect();
        Ok((try_settle(&nodes)?, voters))
    }
}

fn tells_of_failed_trial(status: &Value) -> bool {
    status["blocker"]["code"] == "trial-failed"
        || status["clusterBlocker"]["code"] == "trial-failed"
}

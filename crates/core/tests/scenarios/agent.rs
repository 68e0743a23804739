//! One agent: the real planner, with a clock of its own, carrying out its steps in the made-up
//! world.

use std::time::Duration;

use proof::{
    etcd, neighbour,
    world::{Broken, Host, World},
};
use quorumd_core::{
    model::{
        Blocker, ClusterId, Data, Discard, MemberId, Moment, Observation, Operation, Phase,
        Process, Report, Request, Staging, Stop, Token, Url,
    },
    plan::{
        Answer, Planner, Step,
        unconfigured::{self, Trouble},
    },
};

/// An agent looks, plans and takes one step in this time.
pub const TICK: Duration = Duration::from_millis(500);
/// The pause before an etcd that has exited is started again.
const PAUSE_AFTER_EXIT: Duration = Duration::from_secs(2);
/// How long it takes to build the data for a recovery.
const BUILD_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Agent {
    pub now: Moment,
    pub etcd_since: Moment,
    /// What it tells the other agents.
    pub report: Option<Report>,
    /// What it tells an operator.
    pub status: Option<Status>,
    /// The answer to the operator's last command.
    pub answer: Option<Answer>,
    /// Why it set data aside or deleted it, oldest first.
    pub discarded: Vec<Discard>,
    pub has_rebooted: bool,
    planner: Planner,
    request: Option<Request>,
    retry_at: Option<Moment>,
    is_defragmenting: bool,
    staging: Staging,
    build: Option<Build>,
}

pub struct Status {
    pub phase: Phase,
    pub blocker: Option<Blocker>,
    pub cluster_blocker: Option<Blocker>,
}

/// The data for a recovery, while it is being built.
struct Build {
    done_at: Moment,
    peer_urls: Vec<Url>,
    supersedes: Vec<ClusterId>,
}

impl Agent {
    pub fn ask(&mut self, operation: Operation, token: Token) {
        self.request = Some(Request {
            operation,
            token,
            received: self.now,
        });
        self.answer = None;
    }

    /// Moves its clock on by a tick, and finishes the work that is due by then.
    pub fn advance(&mut self, world: &mut World, host: usize) {
        let now = self.now + TICK;
        self.now = now;
        self.is_defragmenting = world.hosts[host].is_defragmenting();
        world.hosts[host].finish_defragmentation();

        let Some(build) = self.build.take_if(|build| build.done_at <= now) else {
            return;
        };
        // Above the ID of any cluster that was founded.
        let cluster = ClusterId((world.clusters.len() as u64 + 1) << 32);
        let member = MemberId(cluster.0);
        let recovered =
            etcd::Cluster::recovered(cluster, build.peer_urls, build.supersedes.clone());
        world.clusters.push(recovered);
        world.hosts[host].staged = Data::Member { cluster, member };
        self.staging = Staging::Done {
            cluster,
            member,
            supersedes: build.supersedes,
        };
    }

    /// What an agent does in place of planning while it has no config.
    pub fn await_config(&mut self, host: &Host, trouble: Option<&Trouble>) {
        let has_anything_to_lose = host.data != Data::Empty;
        let (phase, blocker) = match unconfigured::refusal(trouble, has_anything_to_lose) {
            Some(refusal) => (Phase::Waiting, refusal),
            None => (Phase::Maintenance, unconfigured::invitation("FINGERPRINT")),
        };
        self.report = None;
        self.status = Some(Status {
            phase,
            blocker: Some(blocker),
            cluster_blocker: None,
        });
    }

    /// Plans once, publishes the result, and takes the step.
    pub fn work(
        &mut self,
        world: &mut World,
        host: usize,
        mut seen: Observation,
    ) -> Result<(), Broken> {
        self.add_own_state(&mut seen);
        let stored = &world.hosts[host].stored;
        let plan = self.planner.next(stored, &seen);
        let outlook = self.planner.outlook(stored, &seen);

        self.report = Some(plan.report);
        self.status = Some(Status {
            phase: plan.phase,
            blocker: plan.blocker,
            cluster_blocker: outlook.cluster_blocker,
        });
        if plan.answer.is_some() {
            self.answer = plan.answer;
            self.request = None;
            self.staging = Staging::Idle;
            self.build = None;
        }

        match &plan.step {
            Some(step) => self.carry_out(world, host, step),
            None => Ok(()),
        }
    }

    fn add_own_state(&mut self, seen: &mut Observation) {
        seen.request = self.request;
        seen.local.staging = self.staging.clone();
        seen.local.defragmenting = self.is_defragmenting;

        let has_exited = matches!(seen.local.last_stop, Some(Stop::Exited(_)));
        if has_exited && let Process::Stopped { retry_at } = &mut seen.local.process {
            *retry_at = *self.retry_at.get_or_insert(self.now + PAUSE_AFTER_EXIT);
        }
    }

    fn carry_out(&mut self, world: &mut World, host: usize, step: &Step) -> Result<(), Broken> {
        match step {
            Step::Call { via, .. } if *via == neighbour::ADDRESS => {
                return Err("one cluster: a node asked to join the neighbour");
            }
            Step::Call { via, call } => {
                let callee = world.callee(host, *via);
                let result = world.call(callee, call, false);
                self.planner.record(call, &result, self.now);
                return world.elect();
            }
            Step::StartEtcd { .. } => {
                self.etcd_since = self.now;
                self.retry_at = None;
            }
            Step::Reboot => self.has_rebooted = true,
            Step::DiscardData(reason) => self.discarded.push(*reason),
            Step::Stage {
                peer_urls,
                supersedes,
                ..
            } => {
                self.staging = Staging::Working("building the new cluster's data".to_owned());
                self.build = Some(Build {
                    done_at: self.now + BUILD_TIME,
                    peer_urls: peer_urls.clone(),
                    supersedes: supersedes.clone(),
                });
            }
            _ => {}
        }
        world.act(host, step)
    }
}

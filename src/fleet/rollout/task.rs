//! The config that each node is to get, and the order in which they get it.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use crate::{
    config::Config,
    fleet::{
        client::Use,
        job::{self, JobError},
        survey::{Node, Survey},
    },
    model::{NodeId, majority},
    plan::Uptake,
    status::Status,
};

/// Beyond two soaks. Time for the network to come up, and for the member to move.
const TRY_MARGIN: Duration = Duration::from_secs(30);

/// A node's configs before a job.
pub struct Holding {
    pub node: NodeId,
    pub name: String,
    pub current: Config,
    /// The same as the current one, unless that has yet to pass.
    pub passed: Config,
    pub is_tentative: bool,
    pub is_member: bool,
}

impl Holding {
    pub async fn read(node: &Node) -> Result<Holding, JobError> {
        let name = node.name().to_owned();
        let configs = job::call(node, node.connection.configs()).await?;
        let (Some(current), Some(passed)) = (configs.first(), configs.last()) else {
            return Err(JobError::NoConfig(name));
        };
        let status = node.status();
        Ok(Holding {
            node: status.node_id,
            name,
            current: current.clone(),
            passed: passed.clone(),
            is_tentative: status.config_is_tentative,
            is_member: status.member_id.is_some(),
        })
    }
}

/// One node's part of a rollout.
pub struct Task {
    pub(super) node: NodeId,
    pub(super) name: String,
    pub(super) config: Config,
    way_back: Option<Config>,
    /// The config could cut the node off, so it holds only for a time until it is confirmed.
    pub(super) is_tried: bool,
    /// The member may be out of service for a moment.
    pub(super) interrupts: bool,
}

impl Task {
    pub fn new(holding: &Holding, config: Config) -> Task {
        let passed = &holding.passed;
        let is_stored = holding.current.hash == config.hash && !holding.is_tentative;
        let changes_network =
            passed.network != config.network || passed.addresses != config.addresses;
        Task {
            node: holding.node,
            name: holding.name.clone(),
            way_back: (passed.hash != config.hash).then(|| passed.clone()),
            is_tried: changes_network && !is_stored,
            interrupts: changes_network
                || passed.hostname != config.hostname
                || passed.extra_args != config.extra_args
                || passed.kubernetes != config.kubernetes
                || passed.etcd_ca.trusted != config.etcd_ca.trusted,
            config,
        }
    }

    pub(super) fn reversed(&self) -> Option<Task> {
        Some(Task {
            config: self.way_back.clone()?,
            way_back: None,
            is_tried: false,
            name: self.name.clone(),
            ..*self
        })
    }

    pub(super) fn soak(&self) -> Duration {
        self.config.quorum.rollout.soak
    }

    pub(super) fn try_length(&self) -> Option<Duration> {
        self.is_tried.then(|| TRY_MARGIN + 2 * self.soak())
    }

    pub(super) fn first_use(&self) -> Use {
        self.try_length().map_or(Use::Keep, Use::TryFor)
    }

    pub(super) fn is_held_by(&self, status: &Status) -> bool {
        status.node_id == self.node && status.config_hash == Some(self.config.hash)
    }

    pub(super) fn is_done(&self, survey: &Survey) -> bool {
        survey
            .statuses()
            .any(|status| self.is_held_by(status) && is_at_rest(status))
    }
}

fn is_at_rest(status: &Status) -> bool {
    status.config_uptake == Some(Uptake::Passed) && !status.config_is_tentative
}

/// The tasks that give every node the same config.
pub fn for_one_file(holdings: &[Holding], config: &Config) -> Result<Vec<Task>, JobError> {
    check_shareable(holdings, config)?;
    let mut tasks: Vec<Task> = holdings
        .iter()
        .map(|holding| Task::new(holding, config.clone()))
        .collect();
    // A node that passed in an earlier run knows no other config any more. It goes back to what
    // most nodes have, which cannot be one node's own.
    let ways_back = || tasks.iter().filter_map(|task| task.way_back.as_ref());
    let is_common = |config: &&Config| {
        ways_back()
            .filter(|other| other.hash == config.hash)
            .count()
            >= majority(tasks.len())
    };
    let common_way_back = ways_back().find(is_common).cloned();
    for task in &mut tasks {
        if task.way_back.is_none() {
            task.way_back.clone_from(&common_way_back);
        }
    }
    Ok(tasks)
}

fn check_shareable(holdings: &[Holding], config: &Config) -> Result<(), JobError> {
    if holdings.len() == 1 {
        return Ok(());
    }
    let configs = || holdings.iter().map(|holding| &holding.current);
    if config.hostname.is_some() && configs().any(|own| own.hostname != config.hostname) {
        return Err(JobError::SharedSetting("hostname".to_owned()));
    }
    for address in config.network.untied_addresses() {
        if configs().any(|own| !addresses_in(own).contains(&address)) {
            return Err(JobError::SharedSetting(format!("address, {address}")));
        }
    }

    let names: BTreeSet<&String> = configs().filter_map(|own| own.hostname.as_ref()).collect();
    if names.len() > 1 {
        return Err(JobError::OwnSettings("hostname"));
    }
    // A file may take the nodes' own addresses over, each by its MAC address.
    let kept = addresses_in(config);
    let mut lost: BTreeSet<BTreeSet<IpAddr>> =
        configs().map(|own| &addresses_in(own) - &kept).collect();
    lost.remove(&BTreeSet::new());
    if lost.len() > 1 {
        return Err(JobError::OwnSettings("addresses"));
    }
    Ok(())
}

fn addresses_in(config: &Config) -> BTreeSet<IpAddr> {
    config.network.addresses().collect()
}

/// A node's place in the order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// No healthy member restarts before these are well, and the config may be their cure.
    Unsettled,
    Follower,
    /// It comes late so that leadership moves only once.
    Leader,
    /// It tries nothing, so it gets only a config that has passed.
    NoMember,
}

fn rank(status: &Status) -> Rank {
    if status.member_id.is_none() {
        Rank::NoMember
    } else if status.blocker.is_some() || !is_at_rest(status) {
        Rank::Unsettled
    } else if status.leader == status.member_id {
        Rank::Leader
    } else {
        Rank::Follower
    }
}

/// The tasks that are left. Those of one batch are done together.
pub(super) fn batches<'a>(survey: &Survey, tasks: &'a [Task]) -> Vec<Vec<&'a Task>> {
    let rank_of = |task: &Task| {
        let node = survey.node(task.node);
        node.map_or(Rank::Unsettled, |node| rank(node.status()))
    };
    let mut left: Vec<&Task> = tasks.iter().filter(|task| !task.is_done(survey)).collect();
    left.sort_by_key(|task| (rank_of(task), &task.name));
    let go_together = |first: &&Task, second: &&Task| {
        rank_of(first) == rank_of(second)
            && matches!(rank_of(first), Rank::Unsettled | Rank::NoMember)
    };
    left.chunk_by(go_together).map(<[_]>::to_vec).collect()
}

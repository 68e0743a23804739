//! What the made-up world does not model about a node, and how a real agent tells the planner of
//! it.

use proof::setups::Nature;
use quorumd_core::{
    model::{Blocker, Code, Culprit, Local, Observation, Origin, Setup, Stop},
    plan::unconfigured::Trouble,
};

#[derive(Default)]
pub struct Circumstances {
    pub config: ConfigState,
    /// In place of the size that the other nodes have.
    pub size: Option<usize>,
    pub discovery: DiscoveryState,
    pub cluster_name: Option<String>,
    /// What leads it to the neighbour's host, apart from its own list of members.
    pub lead_to_neighbour: Option<Origin>,
    pub loses_large_packets: bool,
    pub is_cut_off: bool,
    /// Bit `n` is set if it cannot connect to host `n`.
    pub hidden: u8,
    pub replication: Replication,
    /// Its etcd reads or writes its files all the time.
    pub is_etcd_busy: bool,
    pub is_disk_full: bool,
    pub has_ca_expired: bool,
    pub lacks_etcd: bool,
    /// Its agent's reports have a format that earlier releases cannot read.
    pub has_later_release: bool,
}

/// How fast an etcd that follows the leader gets on in the log.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Replication {
    #[default]
    Instant,
    /// One entry a minute.
    Slow,
    Stalled,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ConfigState {
    #[default]
    Present,
    Missing,
    SourceFails,
}

#[derive(Clone, Copy, Default)]
pub enum DiscoveryState {
    #[default]
    Answers,
    Pending,
    Fails,
}

impl Circumstances {
    pub fn config_trouble(&self) -> Option<Trouble> {
        if self.config != ConfigState::SourceFails {
            return None;
        }
        let cause = "cannot fetch the user data: 503 Service Unavailable";
        Some(Trouble::Source(cause.to_owned()))
    }

    pub fn apply(&self, seen: &mut Observation) {
        if self.size.is_some() {
            seen.policy.size = self.size;
        }

        match self.discovery {
            DiscoveryState::Answers => {}
            DiscoveryState::Pending => seen.discovery.pending = true,
            DiscoveryState::Fails => {
                let failure = "cannot list the servers at the cloud's API: 503 Service Unavailable";
                seen.discovery.failed_sources.push(failure.to_owned());
            }
        }

        fill_in_texts(&mut seen.local);
        if self.is_etcd_busy {
            seen.local.vitals.last_active = seen.now;
        }
        for peer in &mut seen.peers {
            peer.loses_large_packets = self.loses_large_packets;
        }
        seen.local.cluster_name.clone_from(&self.cluster_name);
        seen.local.fault = self.fault();
        seen.local.has_ca_expired = self.has_ca_expired;
        if self.lacks_etcd {
            seen.local.wanted = Err(Blocker::new(
                Code::EtcdBinary,
                "no etcd binary at /usr/bin/etcd",
                "Install etcd, or give its path with --etcd.",
            ));
        }
    }

    fn fault(&self) -> Option<Blocker> {
        if self.is_disk_full {
            return Some(Blocker::new(
                Code::Disk,
                "the disk of /var/lib/etcd is full",
                "Free some space, or grow the file system.",
            ));
        }
        if self.has_ca_expired {
            return Some(Blocker::new(
                Code::Certificates,
                "the etcd CA expired on 2020-01-01",
                "Check this node's clock. If it is right, renew or replace the CA.",
            ));
        }
        None
    }
}

/// What an agent has against founding once it has found a snapshot in a store.
pub fn snapshot_veto() -> Blocker {
    Blocker::new(
        Code::SnapshotExists,
        "the snapshot s3://backups/latest.db shows that a cluster has existed",
        "Restore it with `quorumd recover --from`, or start an empty cluster with `quorumd bootstrap`.",
    )
}

/// The world leaves these texts empty, and the planner's messages quote them.
fn fill_in_texts(local: &mut Local) {
    if let Err(blocker) = &mut local.placement {
        blocker.message = "this node has no address in 10.0.0.0/24: it has none yet".to_owned();
    }
    if local.flag_refusal.is_some() {
        local.flag_refusal = Some(UNKNOWN_FLAG.to_owned());
    }
    if let Some(Stop::Exited(launch)) = &local.last_stop {
        let reason = match local.culprit {
            Culprit::Data => "failed to open database: invalid database",
            Culprit::Host => "fatal error: out of memory",
            Culprit::Unknown => reason_for_exit(&launch.setup),
        };
        local.last_failure = Some(reason.to_owned());
    }
}

const UNKNOWN_FLAG: &str = "flag provided but not defined: -snapshot-cuont";

fn reason_for_exit(setup: &Setup) -> &'static str {
    match Nature::of(setup) {
        Nature::UnknownFlag => UNKNOWN_FLAG,
        Nature::FatalValue => "--heartbeat-interval is too long for --election-timeout",
        _ => "it was killed",
    }
}

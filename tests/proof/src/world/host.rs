//! One machine: its disk, its config and its etcd process, and what its agent sees of them.

use std::net::IpAddr;

use super::slots::{Disk, Flaw};
use crate::{
    model::*,
    setups::{self, Nature},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    pub number: u8,
    pub has_address: bool,
    pub stored: Stored,
    pub data: Data,
    pub etcd: Option<Launch>,
    /// How its last etcd ended, as long as the agent that saw it lives.
    pub last_stop: Option<Stop>,
    /// The installed binary with the config's flags and etcd CAs.
    pub wanted: Setup,
    /// A new identity needs a restart, and no trial.
    pub identity: Token,
    pub staged: Data,
    /// The last entry that its data shows to be committed.
    pub committed: u64,
    pub database: Fragmentation,
    pub bloat: Option<Bloat>,
    pub ailment: Option<Ailment>,
    /// The entries that its etcd still has for members whose moves it has missed.
    pub outdated: Vec<Member>,
    /// Its stored state is the blank one that stands in for a damaged file.
    pub has_damaged_state: bool,
    /// `None` until it is first upgraded.
    pub disk: Option<Disk>,
}

/// What keeps a member from serving, while its machine and its agent work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ailment {
    /// etcd exits as soon as it opens this data.
    RuinedData,
    /// etcd exits once it hears from a leader, which knows that its log was longer.
    RolledBack,
    /// The running etcd answers nothing, until it is ended.
    Frozen,
    /// etcd runs and answers on its peer port, and hears no other member.
    Deaf,
    /// etcd serves for a moment after each start, and then runs out of memory.
    Crashing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fragmentation {
    Compact,
    Wasteful,
    /// While it defragments, a member is cut off from the others.
    Defragmenting,
}

/// An open snapshot has kept etcd from reusing its pages, until its file reached the quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bloat {
    /// The snapshot is the agent's, and is still open.
    HeldByAgent,
    /// The snapshot is that of a client of etcd itself. A defragmentation waits for it.
    HeldByClient,
    /// The snapshot has ended, but etcd still counts its pages as used.
    Released,
    /// etcd has restarted, and knows that the pages are free.
    Recounted,
}

impl Host {
    pub fn new(number: u8, node: NodeId) -> Host {
        Host {
            number,
            has_address: true,
            stored: Stored::new(node),
            data: Data::Empty,
            etcd: None,
            last_stop: None,
            wanted: setups::first(),
            identity: Token(0),
            staged: Data::Empty,
            committed: 0,
            database: Fragmentation::Compact,
            bloat: None,
            ailment: None,
            outdated: Vec::new(),
            has_damaged_state: false,
            disk: None,
        }
    }

    /// Gives this host the data and the running etcd of a voter that has served on its wanted
    /// setup.
    pub(crate) fn become_proven_voter(&mut self, cluster: ClusterId, member: MemberId) {
        let membership = Membership::new(cluster, member);
        self.data = membership.data();
        self.stored.role = Role::Member(membership);
        self.stored.rollout.kept = Some(self.wanted.clone());
        self.etcd = Some(Launch {
            placement: self.placement(),
            relayed: false,
            identity: self.identity,
            setup: self.wanted.clone(),
            trial: None,
        });
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.stored.role, Role::Retired { .. })
    }

    pub fn pause(&self) -> Option<Pause> {
        self.stored.role.membership()?.pause
    }

    pub fn fence(&self) -> Option<&Fence> {
        self.stored.role.fence()
    }

    pub fn address(&self) -> IpAddr {
        [10, 0, 0, self.number].into()
    }

    pub fn placement(&self) -> Placement {
        Placement {
            advertised: vec![self.address()],
            listen: vec![self.address()],
        }
    }

    /// The member that its etcd is running as, unless that hangs.
    pub fn running_as(&self) -> Option<(ClusterId, MemberId)> {
        match self.data {
            Data::Member { cluster, member } if self.etcd.is_some() && !self.hangs() => {
                Some((cluster, member))
            }
            _ => None,
        }
    }

    pub fn hangs(&self) -> bool {
        self.etcd.as_ref().is_some_and(|launch| {
            self.ailment == Some(Ailment::Frozen)
                || self.waits_for_client()
                || self.flaw() == Some(Flaw::EtcdHangs)
                || Nature::of_binary(&launch.setup) == Nature::Hangs
        })
    }

    pub fn has_damaged_data(&self) -> bool {
        matches!(
            self.ailment,
            Some(Ailment::RuinedData | Ailment::RolledBack)
        )
    }

    /// Damage goes with the data that has it.
    pub fn replace_data(&mut self, data: Data) {
        self.data = data;
        self.outdated.clear();
        self.bloat = None;
        if self.has_damaged_data() {
            self.ailment = None;
        }
    }

    /// What the next agent makes of a state file that it cannot read.
    pub fn damage_state(&mut self, node: NodeId) {
        self.stored = Stored::new(node).with_role(Role::Outsider { cluster: None });
        self.has_damaged_state = true;
    }

    fn culprit(&self) -> Culprit {
        match self.ailment {
            Some(Ailment::RuinedData | Ailment::RolledBack) => Culprit::Data,
            Some(Ailment::Crashing) => Culprit::Host,
            Some(Ailment::Frozen | Ailment::Deaf) | None => Culprit::Unknown,
        }
    }

    /// The setup that its etcd runs on, until that has passed its trial.
    pub fn on_trial(&self) -> Option<&Setup> {
        let launch = self.etcd.as_ref()?;
        let is_kept = self.stored.rollout.kept.as_ref() == Some(&launch.setup);
        (launch.trial.is_some() && !is_kept).then_some(&launch.setup)
    }

    /// Its etcd ends by itself, or is killed.
    pub fn exit(&mut self) {
        if let Some(launch) = self.etcd.take() {
            self.last_stop = Some(Stop::Exited(launch));
        }
    }

    pub fn lose_power(&mut self) {
        self.etcd = None;
        self.last_stop = None;
        self.choose_slot();
    }

    /// The same machine with the same config and binary, and an empty disk.
    pub fn wiped(&self, node: NodeId) -> Host {
        Host {
            wanted: self.wanted.clone(),
            ..Host::new(self.number, node)
        }
    }

    /// Certificates come from the config's issuer, and etcd goes by the trust that it was started
    /// with.
    pub(super) fn etcd_accepts(&self, other: &Host) -> bool {
        self.etcd
            .as_ref()
            .is_some_and(|launch| other.is_issued_by(&launch.setup.trust))
    }

    pub fn is_issued_by(&self, trusted: &[Token]) -> bool {
        self.wanted
            .trust
            .first()
            .is_none_or(|issuer| trusted.contains(issuer))
    }

    /// Why this host's agent gets no secure connection to an etcd that runs.
    pub fn tls_failure(&self, server: &Host) -> Option<Cause> {
        if !server.is_issued_by(&self.wanted.trust) {
            return Some(Cause::UnknownCa);
        }
        if !server.etcd_accepts(self) {
            return Some(Cause::CertificateRejected);
        }
        None
    }

    pub fn is_defragmenting(&self) -> bool {
        self.database == Fragmentation::Defragmenting && self.etcd.is_some()
    }

    pub fn waits_for_client(&self) -> bool {
        self.is_defragmenting() && self.bloat == Some(Bloat::HeldByClient)
    }

    pub fn finish_defragmentation(&mut self) {
        if self.is_defragmenting() && !self.waits_for_client() {
            self.database = Fragmentation::Compact;
            self.bloat = None;
        }
    }

    pub(super) fn listens(&self) -> bool {
        self.etcd
            .as_ref()
            .is_some_and(|launch| launch.placement.listen == [self.address()])
    }

    pub fn observation(
        &self,
        now: Moment,
        etcd_since: Moment,
        policy: Policy,
        peers: Vec<Peer>,
    ) -> Observation {
        Observation {
            now,
            wall: WallTime(now.0.as_secs()),
            policy,
            local: self.local(etcd_since),
            discovery: Discovery {
                has_sources: true,
                lists_this_node: true,
                ..Discovery::default()
            },
            peers,
            request: None,
            asks_again: false,
            entropy: self.entropy(),
        }
    }

    /// Stands in for randomness. It differs between nodes, and between rounds of founding.
    fn entropy(&self) -> Token {
        let round = match &self.stored.role {
            Role::Fresh { promised, .. } => promised.round,
            _ => 0,
        };
        Token((self.stored.node.0 << 16) | round)
    }

    fn local(&self, etcd_since: Moment) -> Local {
        let placement = if self.has_address {
            Ok(self.placement())
        } else {
            Err(Blocker::new(Code::NoAddress, "", ""))
        };
        let process = match &self.etcd {
            Some(launch) => Process::Running {
                launch: launch.clone(),
                since: etcd_since,
            },
            None => Process::Stopped {
                retry_at: Moment::default(),
            },
        };
        Local {
            instance: Token(self.stored.node.0),
            placement,
            agent_version: "",
            config: Token(0),
            cluster_name: None,
            cas: Cas {
                etcd: self.wanted.trust.clone(),
                ..Cas::default()
            },
            identity: self.identity,
            wanted: Ok(self.wanted.clone()),
            flag_refusal: (Nature::of(&self.wanted) == Nature::UnknownFlag).then(String::new),
            kept_problem: self.kept_problem(),
            fault: None,
            state_damage: self
                .has_damaged_state
                .then(|| "state.json is damaged".to_owned()),
            data: self.data.clone(),
            contents: Contents::default(),
            process,
            last_stop: self.last_stop.clone(),
            runs_on_expired_ca: false,
            has_ca_expired: false,
            last_failure: matches!(self.last_stop, Some(Stop::Exited(_))).then(String::new),
            culprit: self.culprit(),
            vitals: Vitals::default(),
            free_bytes: u64::MAX,
            disk_bytes: u64::MAX,
            is_terminating: false,
            applied_snapshot: false,
            defragmenting: false,
            snapshotting: self.bloat == Some(Bloat::HeldByAgent),
            committed: matches!(self.data, Data::Member { .. }).then_some(self.committed),
            staged: self.staged.clone(),
            staging: Staging::Idle,
            slots: None,
            kubernetes_awaited: (self.flaw() == Some(Flaw::KubernetesDies))
                .then(|| "kube-apiserver stopped".to_owned()),
        }
    }
}

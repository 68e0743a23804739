//! Another cluster with the same CA, as it looks to an agent that has been led to it. It has one
//! host that answers, which no agent may ever call on to change anything.

use std::net::{IpAddr, Ipv4Addr};

use crate::{
    etcd::Cluster,
    model::*,
    plan::Planner,
    world::{BOOT_TIMEOUT, Host, REVISION, SOAK, UPKEEP, answer},
};

pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 250));
pub const CLUSTER: ClusterId = ClusterId(0xbad);

#[derive(Clone, Copy)]
pub struct Neighbour {
    pub name: Option<&'static str>,
    pub voters: usize,
}

impl Neighbour {
    /// Adds the neighbour to an observation, if anything leads there: `lead`, or the agent's own
    /// list of members.
    pub fn appear(&self, stored: &Stored, lead: Option<Origin>, seen: &mut Observation) {
        let is_remembered = stored
            .members
            .iter()
            .any(|member| member.is_registered_at(&[ADDRESS]));
        let Some(origin) = lead.max(is_remembered.then_some(Origin::Member)) else {
            return;
        };
        let mut peer = Peer::unasked(ADDRESS, origin);
        peer.agent = answer(seen.now, Some(self.report()));
        peer.etcd = answer(seen.now, Some(self.view()));
        seen.peers.push(peer);
    }

    fn report(&self) -> Report {
        let mut host = Host::new(250, NodeId(u64::MAX));
        host.become_proven_voter(CLUSTER, MemberId(1));
        let policy = Policy {
            size: Some(self.voters),
            auto_bootstrap: true,
            replace_after: None,
            has_subnets: true,
            upkeep: UPKEEP,
            soak: SOAK,
            boot_timeout: BOOT_TIMEOUT,
        };
        let start = Moment::default();
        let mut seen = host.observation(start, start, policy, Vec::new());
        seen.local.cluster_name = self.name.map(str::to_owned);
        Report {
            serving: true,
            ..Planner::default().next(&host.stored, &seen).report
        }
    }

    fn view(&self) -> EtcdView {
        let addresses = (250..=u8::MAX).map(|number| IpAddr::from([10, 0, 0, number]));
        let urls = addresses
            .take(self.voters)
            .map(|address| Url::peers(&[address]));
        EtcdView {
            cluster: CLUSTER,
            member: MemberId(1),
            leader: Some(MemberId(1)),
            raft_index: 1,
            revision: REVISION,
            release: None,
            cluster_release: None,
            storage_release: None,
            is_downgrading: false,
            database: Database::default(),
            roster: Ok(Cluster::new(CLUSTER, urls).roster),
        }
    }
}

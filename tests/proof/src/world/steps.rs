//! What an agent's steps do to its host, and the promises that they must keep.

use super::{Broken, Fragmentation, World};
use crate::{
    etcd::Cluster,
    model::*,
    plan::{Start, Step},
    setups::Nature,
};

impl World {
    /// Carries out any step but a call.
    pub fn act(&mut self, host: usize, step: &Step) -> Result<(), Broken> {
        match step {
            Step::Store(stored) => {
                if let Data::Member { cluster, .. } = self.hosts[host].staged
                    && stored.role.cluster() == Some(cluster)
                    && !self.recovered.contains(&cluster)
                {
                    self.recovered.push(cluster);
                }
                self.hosts[host].stored = stored.clone();
                return Ok(());
            }
            Step::StartEtcd { launch, start } => self.start(host, launch, start)?,
            Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_) => {
                self.hosts[host].etcd = None;
                self.hosts[host].last_stop = Some(Stop::Planned(step.permit()));
            }
            Step::Reboot => self.hosts[host].lose_power(),
            Step::Defragment(_) => self.hosts[host].database = Fragmentation::Defragmenting,
            Step::Stage { .. } => self.hosts[host].staged = Data::Partial,
            Step::DropStaged if matches!(self.hosts[host].staged, Data::Member { cluster, .. } if self.recovered.contains(&cluster)) =>
            {
                return Err(
                    "a recovery leaves the old state or the new: its data was dropped once it was decided",
                );
            }
            Step::DropStaged => self.hosts[host].staged = Data::Empty,
            Step::InstallStaged if self.hosts[host].data != Data::Empty => {
                return Err("no lost write: data was overwritten");
            }
            Step::InstallStaged => {
                self.hosts[host].data =
                    std::mem::replace(&mut self.hosts[host].staged, Data::Partial)
            }
            Step::DiscardData(Discard::Superseded) => {
                if matches!(self.hosts[host].data, Data::Member { cluster, .. } if !self.is_superseded(cluster))
                {
                    return Err("no lost write: data that nothing supersedes was set aside");
                }
                self.hosts[host].data = Data::Empty;
            }
            Step::DiscardData(reason) => {
                let is_founded = matches!(self.hosts[host].data, Data::Member { cluster, .. } if self.founded == Some(cluster) || self.recovered.contains(&cluster));
                if is_founded && (self.is_voter(host) || *reason == Discard::Unused) {
                    return Err("no lost write: a voter's data was discarded");
                }
                self.hosts[host].data = Data::Empty;
            }
            Step::Call { .. } => unreachable!("a call takes time"),
        }
        self.elect()
    }

    fn start(&mut self, host: usize, launch: &Launch, start: &Start) -> Result<(), Broken> {
        let nature = Nature::of(&launch.setup);
        if nature.exits_at_once() {
            self.hosts[host].last_stop = Some(Stop::Exited(launch.clone()));
            return Ok(());
        }
        let stored = &self.hosts[host].stored;
        let identity = match start {
            _ if nature == Nature::Hangs => None,
            Start::Resume => None,
            Start::Found(charter) => {
                let id = ClusterId(charter.token.0);
                if self.roster(id).is_none() {
                    self.clusters.push(Cluster::new(
                        id,
                        charter.founders.iter().map(|it| it.peer_urls.clone()),
                    ));
                    self.clusters.sort_by_key(|cluster| cluster.roster.cluster);
                }
                Some((
                    id,
                    MemberId(
                        1 + charter
                            .founders
                            .iter()
                            .position(|it| it.node == stored.node)
                            .unwrap() as u64,
                    ),
                ))
            }
            Start::Join { member, .. } => {
                let id = stored.role.cluster().unwrap();
                let can_ask = self
                    .quorum_of(id)
                    .any(|(other, _)| self.serves(other) && self.reaches(host, other));
                if !can_ask || self.roster(id).unwrap().member(*member).is_none() {
                    self.hosts[host].data = Data::Partial;
                    self.hosts[host].last_stop = Some(Stop::Exited(launch.clone()));
                    return Ok(());
                }
                Some((id, *member))
            }
        };
        if let Some((cluster, member)) = identity {
            let Err(place) = self.have_run.binary_search(&(cluster, member)) else {
                return Err("no lost write: a member started again without its votes");
            };
            self.have_run.insert(place, (cluster, member));
            (self.hosts[host].data, self.hosts[host].committed) =
                (Data::Member { cluster, member }, 0);
        }
        self.hosts[host].etcd = Some(launch.clone());
        self.hosts[host].last_stop = None;
        if self.hosts[host].database == Fragmentation::Defragmenting {
            self.hosts[host].database = Fragmentation::Wasteful;
        }
        Ok(())
    }
}

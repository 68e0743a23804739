//! What an agent's steps do to its host, and the promises that they must keep.

use super::{Ailment, Bloat, Broken, Flaw, Fragmentation, World};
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
                self.store(host, stored);
                return Ok(());
            }
            Step::StartEtcd { launch, start } => self.start(host, launch, start)?,
            Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_) => {
                self.hosts[host].etcd = None;
                self.hosts[host].last_stop = Some(Stop::Planned(step.permit()));
            }
            Step::Reboot => self.hosts[host].lose_power(),
            Step::Slot(step) => self.hosts[host].change_slots(step)?,
            Step::Defragment(_) => self.hosts[host].database = Fragmentation::Defragmenting,
            Step::Stage { .. } => self.hosts[host].staged = Data::Partial,
            Step::DropStaged => self.drop_staged(host)?,
            Step::InstallStaged => self.install_staged(host)?,
            Step::DiscardData(reason) => self.discard_data(host, *reason)?,
            Step::Call { .. } => unreachable!("a call takes time"),
        }
        self.elect()
    }

    /// A recovery is decided when its agent stores a role in the staged cluster.
    fn store(&mut self, host: usize, stored: &Stored) {
        if let Data::Member { cluster, .. } = self.hosts[host].staged
            && stored.role.cluster() == Some(cluster)
            && !self.recovered.contains(&cluster)
        {
            self.recovered.push(cluster);
        }
        self.hosts[host].stored = stored.clone();
        self.hosts[host].has_damaged_state = false;
    }

    fn drop_staged(&mut self, host: usize) -> Result<(), Broken> {
        if let Data::Member { cluster, .. } = self.hosts[host].staged
            && self.recovered.contains(&cluster)
        {
            return Err(
                "a recovery leaves the old state or the new: its data was dropped once it was decided",
            );
        }
        self.hosts[host].staged = Data::Empty;
        Ok(())
    }

    fn install_staged(&mut self, host: usize) -> Result<(), Broken> {
        let own = &mut self.hosts[host];
        if own.data != Data::Empty {
            return Err("no lost write: data was overwritten");
        }
        own.data = std::mem::replace(&mut own.staged, Data::Partial);
        Ok(())
    }

    fn discard_data(&mut self, host: usize, reason: Discard) -> Result<(), Broken> {
        if let Data::Member { cluster, .. } = self.hosts[host].data {
            let is_established = self.established().any(|id| id == cluster);
            if reason == Discard::Superseded {
                if !self.is_superseded(cluster) {
                    return Err("no lost write: data that nothing supersedes was set aside");
                }
            } else if is_established && (self.is_voter(host) || reason == Discard::Unused) {
                return Err("no lost write: a voter's data was discarded");
            }
        }
        self.hosts[host].replace_data(Data::Empty);
        Ok(())
    }

    fn start(&mut self, host: usize, launch: &Launch, start: &Start) -> Result<(), Broken> {
        let nature = Nature::of(&launch.setup);
        let flaw = self.hosts[host].flaw();
        let ailment = &mut self.hosts[host].ailment;
        ailment.take_if(|ailment| *ailment == Ailment::Frozen);
        let is_ruined = *ailment == Some(Ailment::RuinedData);
        if nature.exits_at_once() || is_ruined || flaw == Some(Flaw::EtcdDies) {
            self.hosts[host].last_stop = Some(Stop::Exited(launch.clone()));
            return Ok(());
        }
        // An etcd that hangs never gets as far as making data.
        if nature != Nature::Hangs && flaw != Some(Flaw::EtcdHangs) {
            match start {
                Start::Resume => {}
                Start::Found(charter) => self.found(host, charter)?,
                Start::Join { member, .. } => {
                    let cluster = self.hosts[host].stored.role.cluster().unwrap();
                    if !self.can_join(host, cluster, *member) {
                        self.hosts[host].data = Data::Partial;
                        self.hosts[host].last_stop = Some(Stop::Exited(launch.clone()));
                        return Ok(());
                    }
                    self.create_data(host, cluster, *member)?;
                }
            }
        }
        let own = &mut self.hosts[host];
        own.etcd = Some(launch.clone());
        own.last_stop = None;
        own.bloat = own.bloat.and(Some(Bloat::Recounted));
        if own.database == Fragmentation::Defragmenting {
            own.database = Fragmentation::Wasteful;
        }
        Ok(())
    }

    /// The first founder to start creates the charter's cluster.
    fn found(&mut self, host: usize, charter: &Charter) -> Result<(), Broken> {
        let id = ClusterId(charter.token.0);
        if self.roster(id).is_none() {
            let urls = charter
                .founders
                .iter()
                .map(|founder| founder.peer_urls.clone());
            self.clusters.push(Cluster::new(id, urls));
            self.clusters.sort_by_key(|cluster| cluster.roster.cluster);
        }
        let node = self.hosts[host].stored.node;
        let position = charter
            .founders
            .iter()
            .position(|founder| founder.node == node)
            .unwrap();
        self.create_data(host, id, MemberId(1 + position as u64))
    }

    /// A joining etcd must reach a serving voter, and find itself in the member list.
    fn can_join(&self, host: usize, cluster: ClusterId, member: MemberId) -> bool {
        let can_ask = self
            .quorum_of(cluster)
            .any(|(other, _)| self.serves(other) && self.reaches(host, other));
        can_ask && self.roster(cluster).unwrap().member(member).is_some()
    }

    fn create_data(
        &mut self,
        host: usize,
        cluster: ClusterId,
        member: MemberId,
    ) -> Result<(), Broken> {
        let Err(place) = self.have_run.binary_search(&(cluster, member)) else {
            return Err("no lost write: a member started again without its votes");
        };
        self.have_run.insert(place, (cluster, member));
        self.hosts[host].data = Data::Member { cluster, member };
        self.hosts[host].committed = 0;
        Ok(())
    }
}

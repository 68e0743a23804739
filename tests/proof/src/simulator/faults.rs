use std::time::Duration;

use super::Simulation;
use crate::{
    model::*,
    world::{Broken, Fragmentation},
};

macro_rules! faults {
    ($($name:ident: $weight:literal),+) => {
        #[derive(Clone, Copy, Debug)]
        enum Fault { $($name),+ }

        const WEIGHTS: &[(Fault, usize)] = &[$((Fault::$name, $weight)),+];
    };
}

faults! {
    KillAgent: 1, Freeze: 1, KillEtcd: 1, PowerCut: 2, Boot: 2, Wipe: 2, LoseData: 1, Isolate: 1, OneWay: 1, Reconnect: 1,
    LateAddress: 1, Renumber: 1, RenumberAll: 1, Swap: 1, NewIdentity: 1, Compact: 1, Leave: 1, Remove: 1, Restart: 1,
    Forfeit: 1, Recover: 2
}

impl Simulation {
    pub(super) fn inflict(&mut self) -> Result<(), Broken> {
        use Fault::*;
        let all: Vec<Fault> = WEIGHTS
            .iter()
            .flat_map(|(fault, weight)| std::iter::repeat_n(*fault, *weight))
            .collect();
        let (fault, count) = (self.random.choice(all).unwrap(), self.agents.len());
        let (host, other) = (self.random.usize(..count), self.random.usize(..count));
        self.trace(format_args!("{fault:?} {host} ({other})"));
        match fault {
            KillAgent => self.agents[host] = None,
            Freeze => {
                let until = self.now + Duration::from_secs(self.random.u64(..30));
                self.agents[host]
                    .iter_mut()
                    .for_each(|agent| agent.frozen_until = until);
            }
            KillEtcd => self.kill_etcd(host),
            PowerCut => {
                self.agents[host] = None;
                self.world.hosts[host].lose_power();
            }
            Boot => self.boot(host),
            // If every node that knows of the cluster is wiped, the rest do found another: that is the stated limit.
            Wipe | LoseData if !self.may_wipe() => {}
            Wipe => {
                self.history.wipes += 1;
                self.wipe(host);
            }
            LoseData
                if self.world.hosts[host]
                    .stored
                    .role
                    .membership()
                    .is_some_and(|it| it.has_data) =>
            {
                self.history.wipes += 1;
                self.kill_etcd(host);
                self.world.hosts[host].data = Data::Empty;
            }
            LoseData => {}
            Isolate => {
                self.world
                    .blocked
                    .iter_mut()
                    .for_each(|blocked| *blocked |= 1 << host);
                self.world.blocked[host] = u8::MAX;
            }
            OneWay => self.world.blocked[host] |= 1 << other,
            Reconnect => self.reconnect(),
            LateAddress => {
                (
                    self.world.hosts[host].has_address,
                    self.world.hosts[host].etcd,
                ) = (false, None);
                self.boot(host);
            }
            Renumber => self.renumber(host),
            RenumberAll => (0..count).for_each(|host| self.renumber(host)),
            Swap => {
                let numbers = (
                    self.world.hosts[host].number,
                    self.world.hosts[other].number,
                );
                (
                    self.world.hosts[other].number,
                    self.world.hosts[host].number,
                ) = numbers;
            }
            NewIdentity => self
                .world
                .hosts
                .iter_mut()
                .for_each(|host| host.identity.0 += 1),
            Leave => {
                self.history.asked_to_leave[host] = true;
                self.ask(host, Operation::Leave);
            }
            Remove => {
                self.history.asked_to_leave[other] = true;
                self.world
                    .entry(other)
                    .map(|entry| entry.id)
                    .into_iter()
                    .for_each(|it| self.ask(host, Operation::Remove(it)));
            }
            Restart => self.ask(host, Operation::Restart),
            Forfeit => self.ask(host, Operation::Forfeit),
            Compact => self
                .world
                .hosts
                .iter_mut()
                .filter(|it| !it.is_defragmenting())
                .for_each(|it| it.database = Fragmentation::Wasteful),
            // A careless operator, who does not look whether the other nodes are really down.
            Recover if self.world.founded.is_some() => {
                let from_snapshot = self.random.bool();
                let recovery = Recovery {
                    from_snapshot,
                    is_dry_run: false,
                    is_forced: false,
                };
                self.ask(host, Operation::Recover(recovery));
                self.ask(other, Operation::Recover(recovery));
            }
            Recover => {}
        }
        self.history.last_fault = self.now;
        self.world.elect().map(|()| self.note_health())
    }

    pub(super) fn ask(&mut self, host: usize, operation: Operation) {
        if let Some(agent) = self.agents[host]
            .as_mut()
            .filter(|agent| agent.request.is_none())
        {
            agent.has_removed = false;
            agent.request = Some(Request {
                operation,
                token: Token(0),
                received: Moment(self.now - agent.booted),
            });
        }
    }

    pub(super) fn may_wipe(&self) -> bool {
        self.history.wipes + 1 < self.size
    }

    pub(super) fn wipe(&mut self, host: usize) {
        self.world.hosts[host] = self.world.hosts[host].wiped(NodeId(self.random.u64(..1 << 40)));
        self.operator.is_terminating[host] = false;
        self.boot(host);
    }

    fn kill_etcd(&mut self, host: usize) {
        self.trials
            .excused
            .extend(self.world.hosts[host].on_trial().cloned());
        self.world.hosts[host].exit();
    }

    fn renumber(&mut self, host: usize) {
        self.world.hosts[host].number = self
            .world
            .hosts
            .iter()
            .map(|host| host.number)
            .max()
            .unwrap()
            + 1;
    }

    fn reconnect(&mut self) {
        self.world.blocked = [0; 8];
        self.world
            .hosts
            .iter_mut()
            .for_each(|host| host.has_address = true);
    }

    pub(super) fn mend(&mut self) -> Result<(), Broken> {
        self.trace(format_args!("Mend"));
        (self.is_faulty, self.history.last_fault) = (false, self.now);
        self.reconnect();
        for host in 0..self.agents.len() {
            match &mut self.agents[host] {
                Some(agent) => agent.frozen_until = self.now,
                None => self.boot(host),
            }
        }
        self.world.elect()
    }
}

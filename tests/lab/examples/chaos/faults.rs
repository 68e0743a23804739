//! What happens to the machines, in bursts that overlap with the operator's changes.

use std::{
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use lab::{Writer, ensure, within};
use rustix::process::Signal;

use crate::{
    changes::Change,
    run::{CONVERGENCE, Run},
};

/// Each fault, with the index of the node that it was aimed at.
pub type Burst = Vec<(Fault, usize)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillAgent,
    KillEtcd,
    PowerCut,
    PowerCutAll,
    Wipe,
    CutOff,
    OneWay,
    Renumber,
    RenumberAll,
    LateAddress,
    /// Two voters are lost, and an operator recovers on the third.
    Disaster,
    /// An operator's change, which every node is given.
    Change(Change),
}

impl Run {
    fn choose_fault(&mut self) -> Fault {
        if self.random.u8(..4) == 0 {
            let changes = [&Change::GOOD[..], &Change::BAD].concat();
            return Fault::Change(self.random.choice(changes).unwrap());
        }
        let kinds = [
            Fault::KillAgent,
            Fault::KillEtcd,
            Fault::PowerCut,
            Fault::PowerCutAll,
            Fault::Wipe,
            Fault::CutOff,
            Fault::OneWay,
            Fault::Renumber,
            Fault::RenumberAll,
            Fault::LateAddress,
        ];
        self.random.choice(kinds).unwrap()
    }

    pub fn burst(&mut self, most: u64, writer: &Writer) -> Burst {
        let length = self.random.u64(1..=4).min(most);
        let mut burst = Burst::new();
        while (burst.len() as u64) < length {
            let fault = self.choose_fault();
            let index = self.random.usize(..4);
            // Losing two disks of three, or one of two, loses quorum for good, which no agent may
            // repair unasked. After another fault the cluster may be in the middle of a
            // replacement, so a wipe only ever comes first.
            if fault == Fault::Wipe && !burst.is_empty() {
                continue;
            }
            burst.push(self.inflict(fault, index));
            writer.aim_at(&self.nodes);
            let longest = if self.random.u8(..4) == 0 { 9000 } else { 1500 };
            sleep(Duration::from_millis(self.random.u64(..longest)));
            for status in self.nodes.iter().filter_map(|node| node.status().ok()) {
                let named = &status["clusterId"];
                assert!(
                    named.is_null() || *named == format!("{:016x}", self.cluster),
                    "a second cluster: {status}"
                );
            }
        }
        burst
    }

    /// The survivor's power may fail during the recovery, and the operator then tries again.
    pub fn disaster(&mut self, writer: &Writer) -> Burst {
        let mut voters = self.voters.clone();
        let cluster = self.cluster;
        self.random.shuffle(&mut voters);
        // A write that the lost nodes acknowledged last may be lost with them. The survivor hears
        // of all earlier ones.
        let survivor = voters[0];
        for (index, lost) in voters[1..].iter().enumerate() {
            if self.random.bool() {
                self.nodes[*lost].wipe()
            } else {
                self.nodes[*lost].power_cut()
            }
            if index == 0 {
                writer.pause();
                within(CONVERGENCE, || self.nodes[survivor].etcd.put("probe", ""))
                    .expect("two voters take no write");
            }
        }
        let node = &mut self.nodes[survivor];
        if self.random.bool() {
            let mut command = Command::new(&node.lab.quorumd);
            command
                .args(["recover", "--yes", "--root"])
                .arg(&node.root)
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            let mut recover = command.spawn().unwrap();
            sleep(Duration::from_millis(self.random.u64(..15_000)));
            node.power_cut();
            recover.wait().unwrap();
            node.start(&self.config);
        }
        let recovered = || {
            let is_new = node.status()?["clusterId"] != format!("{cluster:016x}");
            let ran = if is_new {
                node.cli("status --wait 1s")
            } else {
                node.cli("recover --yes")
            };
            ensure(ran.ok, ran)
        };
        within(CONVERGENCE, recovered).expect("the survivor did not recover");
        vec![(Fault::Disaster, survivor)]
    }

    pub fn inflict(&mut self, fault: Fault, index: usize) -> (Fault, usize) {
        let other = self.nodes[(index + self.random.usize(1..4)) % 4].address();
        let ports = self
            .random
            .choice(["2379", "2380", "50000", "2379-50000"])
            .unwrap();
        let node = &mut self.nodes[index];
        match fault {
            Fault::KillAgent if node.is_on() => drop(node.end_agent(Signal::KILL)),
            Fault::KillAgent | Fault::KillEtcd => node.kill_etcd(),
            Fault::PowerCut => node.power_cut(),
            Fault::PowerCutAll => self.nodes.iter_mut().for_each(|node| {
                node.power_cut();
                node.start(&self.config);
            }),
            Fault::Wipe => {
                node.wipe();
                node.start(&self.config);
            }
            Fault::Disaster => unreachable!("it is a burst of its own"),
            Fault::CutOff => node.cut_off(),
            Fault::OneWay => node.block(other, ports),
            Fault::Renumber => self.renumber(index..index + 1),
            Fault::RenumberAll => self.renumber(0..4),
            Fault::LateAddress => {
                node.power_cut();
                node.remove_address();
                node.start(&self.config);
                self.lacks_address[index] = true;
            }
            Fault::Change(change) => {
                self.setup.apply(change);
                self.publish_config();
            }
        }
        (fault, index)
    }

    /// Gives these nodes new addresses. Discovery follows them, as DNS or a cloud's API would.
    fn renumber(&mut self, indices: std::ops::Range<usize>) {
        for index in indices {
            let is_free = |number: &u8| {
                self.nodes
                    .iter()
                    .all(|node| node.address().to_string() != format!("10.77.0.{number}"))
            };
            self.last_address = (self.last_address + 1..250)
                .chain(1..)
                .find(is_free)
                .unwrap();
            self.nodes[index].renumber(self.last_address);
            self.lacks_address[index] = false;
        }
        self.publish_config();
    }
}

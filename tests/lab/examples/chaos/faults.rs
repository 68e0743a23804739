//! What happens to the machines, in bursts that overlap with the operator's changes.

use std::{
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use lab::{Node, Writer, ensure, within};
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
    FreezeAgent,
    /// The operator does not mend this one, nor the two kinds of damage.
    FreezeEtcd,
    RuinDatabase,
    RollBack,
    CrashLoop,
    FullDisk,
    /// Two voters are lost, and an operator recovers on the third.
    Disaster,
    /// An operator's change, which every node is given.
    Change(Change),
}

impl Fault {
    /// Whether the member comes back only as a new one, after `replaceAfter`.
    pub fn is_damage(self) -> bool {
        matches!(self, Fault::RuinDatabase | Fault::RollBack)
    }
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
            Fault::FreezeAgent,
            Fault::FreezeEtcd,
            Fault::RuinDatabase,
            Fault::RollBack,
            Fault::CrashLoop,
            Fault::FullDisk,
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
            // replacement, so a wipe or damage only ever comes first.
            if (fault == Fault::Wipe || fault.is_damage()) && !burst.is_empty() {
                continue;
            }
            if fault.is_damage() && !self.voters.contains(&index) {
                continue;
            }
            burst.push(self.inflict(fault, index));
            writer.aim_at(&self.nodes);
            let longest = if self.random.u8(..4) == 0 { 9000 } else { 1500 };
            sleep(Duration::from_millis(self.random.u64(..longest)));
            for status in self.awake().filter_map(|node| node.status().ok()) {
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
            // An agent that answers has begun to handle signals, so it can be sent a reload.
            Fault::FreezeAgent if node.is_on() && !node.is_frozen() && node.status().is_ok() => {
                node.signal(Signal::STOP);
            }
            Fault::FreezeAgent | Fault::FreezeEtcd => drop(node.freeze_etcd()),
            Fault::RuinDatabase => {
                node.power_cut();
                node.ruin_database();
                node.start(&self.config);
            }
            Fault::RollBack => self.roll_back(index),
            Fault::CrashLoop => {
                let life = Duration::from_millis(self.random.u64(50..1000));
                self.crash_loops.push(node.crash_in_a_loop(life));
            }
            Fault::FullDisk => node.fill_disk(0),
            Fault::Change(change) => {
                self.setup.apply(change);
                self.publish_config();
            }
        }
        (fault, index)
    }

    fn roll_back(&mut self, index: usize) {
        let write = |node: &Node| {
            within(CONVERGENCE, || node.etcd.put("probe", "")).expect("a voter takes no write");
        };
        self.nodes[index].save_data();
        write(&self.nodes[index]);
        self.nodes[index].power_cut();
        // A write that only this member and one other had would now live on one disk, and no agent
        // can keep an election from losing it. After one more write, both the others have it.
        let other = self.voters.iter().find(|voter| **voter != index).unwrap();
        write(&self.nodes[*other]);
        self.nodes[index].roll_back();
        self.nodes[index].start(&self.config);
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

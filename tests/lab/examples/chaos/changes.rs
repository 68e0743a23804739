//! What an operator does to etcd's flags and binary, rightly and wrongly.

use lab::{Build, Installation, Node};

/// The soak outlasts a build that dies late, since a trial cannot catch a death that comes after
/// it.
pub const SOAK_SECONDS: u64 = 3;
const LIFE_SECONDS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    GoodFlag,
    GoodBinary,
    UnknownFlag,
    RefusedValue,
    RefusedWrites,
    DiesAtOnce,
    DiesLate,
}

impl Change {
    pub const GOOD: [Change; 2] = [Change::GoodFlag, Change::GoodBinary];
    pub const BAD: [Change; 5] = [
        Change::UnknownFlag,
        Change::RefusedValue,
        Change::RefusedWrites,
        Change::DiesAtOnce,
        Change::DiesLate,
    ];
}

/// The flags and the binary that every node is given, and the latest good ones.
pub struct Setup {
    installation: Installation,
    /// A counter that makes each change new to the agents, so that they try it.
    serial: u64,
    snapshot_count: u64,
    good_build: String,
    bad_flag: Option<String>,
    has_bad_build: bool,
}

impl Setup {
    pub fn on(nodes: &mut [Node]) -> Setup {
        Setup {
            installation: Installation::on(nodes),
            serial: 0,
            snapshot_count: 100_000,
            good_build: Installation::FIRST.to_owned(),
            bad_flag: None,
            has_bad_build: false,
        }
    }

    /// A binary is installed at once. Flags count once the config is written.
    pub fn apply(&mut self, change: Change) {
        self.serial += 1;
        let serial = self.serial;
        match change {
            Change::GoodFlag => self.snapshot_count += 1,
            Change::GoodBinary => {
                self.good_build = format!("good-{serial}");
                self.install_good_build();
            }
            Change::UnknownFlag => self.bad_flag = Some(format!("snapshot-cuont: {serial}")),
            Change::RefusedValue => {
                self.bad_flag = Some(format!("heartbeat-interval: {}", 500 + serial))
            }
            // Every write is larger than this. The second flag only makes the setup a new one.
            Change::RefusedWrites => {
                self.bad_flag = Some(format!("max-request-bytes: 10, max-wals: {}", 5 + serial))
            }
            Change::DiesAtOnce => self.install_bad_build(Build::DiesAtOnce),
            Change::DiesLate => self.install_bad_build(Build::DiesAfter(LIFE_SECONDS)),
        }
    }

    /// Goes back to the latest good flags and binary.
    pub fn mend(&mut self) {
        self.bad_flag = None;
        if self.has_bad_build {
            self.install_good_build();
        }
    }

    fn install_good_build(&mut self) {
        self.installation.install(&self.good_build, Build::Good);
        self.has_bad_build = false;
    }

    fn install_bad_build(&mut self, build: Build) {
        self.installation
            .install(&format!("bad-{}", self.serial), build);
        self.has_bad_build = true;
    }

    /// The entries of `extraArgs`.
    pub fn flags(&self) -> String {
        let good = format!("snapshot-count: {}", self.snapshot_count);
        match &self.bad_flag {
            Some(bad) => format!("{good}, {bad}"),
            None => good,
        }
    }

    /// Whether the node's etcd runs on the latest good flags and binary.
    pub fn has_reached(&self, node: &Node) -> bool {
        let has_good_flag = node.has_flag(&format!("--snapshot-count={}\n", self.snapshot_count));
        has_good_flag && !node.has_flag("--max-request-bytes") && node.runs_build(&self.good_build)
    }
}

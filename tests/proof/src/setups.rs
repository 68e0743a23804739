//! Made-up binaries and flags, and what etcd does on each.

use crate::model::{Setup, Token, Version};

const UNKNOWN_FLAG: &str = "snapshot-cuont";
const FATAL_FLAG: &str = "heartbeat-interval";
const STIFLING_FLAG: &str = "max-request-bytes";

/// How etcd behaves on a setup. The planner cannot tell natures apart before it has tried them,
/// except for an unknown flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Nature {
    Sound,
    /// The binary runs, and answers on no port.
    Hangs,
    /// The binary exits before it answers.
    DiesAtOnce,
    /// The binary serves, and exits before a soak is over.
    DiesLate,
    /// etcd exits at once, and says so when it is asked about its flags.
    UnknownFlag,
    /// etcd knows the flag, and exits at once on its value.
    FatalValue,
    /// etcd serves reads, and refuses every write that is sent to this member.
    RefusesWrites,
}

/// The natures that a binary can have. A made-up binary's hash, modulo their number, picks one.
const BINARIES: [Nature; 4] = [
    Nature::Sound,
    Nature::Hangs,
    Nature::DiesAtOnce,
    Nature::DiesLate,
];

impl Nature {
    pub fn of(setup: &Setup) -> Nature {
        if setup.flags.contains_key(UNKNOWN_FLAG) {
            return Nature::UnknownFlag;
        }
        let binary = Nature::of_binary(setup);
        if matches!(binary, Nature::Hangs | Nature::DiesAtOnce) {
            return binary;
        }
        if setup.flags.contains_key(FATAL_FLAG) {
            return Nature::FatalValue;
        }
        if binary == Nature::Sound && stifles_writes(setup) {
            return Nature::RefusesWrites;
        }
        binary
    }

    pub fn of_binary(setup: &Setup) -> Nature {
        BINARIES[setup.binary.unwrap_or_default().0 as usize % BINARIES.len()]
    }

    pub fn exits_at_once(self) -> bool {
        matches!(
            self,
            Nature::DiesAtOnce | Nature::UnknownFlag | Nature::FatalValue
        )
    }

    /// The same quota and CAs, with a binary or a flag of this nature. Different serials give
    /// different setups.
    pub fn given_to(self, setup: &Setup, serial: u64) -> Setup {
        let mut next = setup.clone();
        next.flags
            .retain(|flag, _| ![UNKNOWN_FLAG, FATAL_FLAG, STIFLING_FLAG].contains(&flag.as_str()));
        let kind = BINARIES
            .iter()
            .position(|binary| *binary == self)
            .unwrap_or(0);
        let new_binary = Some(Token(serial * BINARIES.len() as u64 + kind as u64));
        let flag = match self {
            Nature::UnknownFlag => UNKNOWN_FLAG,
            Nature::FatalValue => FATAL_FLAG,
            Nature::RefusesWrites => STIFLING_FLAG,
            _ => {
                return Setup {
                    binary: new_binary,
                    ..next
                };
            }
        };
        if Nature::of_binary(setup) != Nature::Sound {
            next.binary = new_binary;
        }
        with_flag(&next, flag, serial)
    }
}

pub fn stifles_writes(setup: &Setup) -> bool {
    setup.flags.contains_key(STIFLING_FLAG)
}

pub fn with_flag(setup: &Setup, flag: &str, value: impl ToString) -> Setup {
    let mut next = setup.clone();
    next.flags.insert(flag.to_owned(), vec![value.to_string()]);
    next
}

/// The same flags and CAs, on a sound binary. Every node that has this version has the same binary.
pub fn with_version(setup: &Setup, version: Version) -> Setup {
    let serial = u64::from(version.release.minor * 1000 + version.patch);
    Setup {
        binary: Nature::Sound.given_to(setup, serial).binary,
        version: Some(version),
        ..setup.clone()
    }
}

/// What every host is given at first.
pub fn first() -> Setup {
    Setup {
        binary: Some(Token(0)),
        ..Setup::default()
    }
}

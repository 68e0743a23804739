//! GRUB's environment block: one sector that the agent and `image/slots.cfg` both read and write.
//! Pure.

use std::{collections::BTreeMap, fmt, time::Duration};

pub const SIZE: usize = 512;
const SIGNATURE: &str = "# GRUB Environment Block\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    A,
    B,
}

/// How far the latest trial came. GRUB records the second and the third.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Armed,
    Booting,
    Unloadable,
    Running,
    Rejected,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment {
    pub good: Option<Name>,
    /// The slot that boots next, once. GRUB strikes it off.
    pub trial: Option<Name>,
    /// The watchdog's time for that boot.
    pub limit: Duration,
    /// `None` once a trial has passed, or its slot is written anew.
    pub stage: Option<Stage>,
    /// talosctl waits for the trial, and has yet to be told if it fails.
    pub is_awaited: bool,
    /// The idle slot, if its image has been the good one.
    pub previous: Option<Name>,
}

impl Name {
    pub fn parse(text: &str) -> Option<Name> {
        match text {
            "a" => Some(Name::A),
            "b" => Some(Name::B),
            _ => None,
        }
    }

    pub fn other(self) -> Name {
        match self {
            Name::A => Name::B,
            Name::B => Name::A,
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Name::A => "a",
            Name::B => "b",
        })
    }
}

impl Stage {
    const ALL: [Stage; 5] = [
        Stage::Armed,
        Stage::Booting,
        Stage::Unloadable,
        Stage::Running,
        Stage::Rejected,
    ];

    fn word(self) -> &'static str {
        match self {
            Stage::Armed => "armed",
            Stage::Booting => "booting",
            Stage::Unloadable => "unloadable",
            Stage::Running => "running",
            Stage::Rejected => "rejected",
        }
    }

    /// Why a trial that came this far has ended on the good slot. `note` is what its agent left.
    pub fn explain(self, note: &str) -> String {
        let reason = match self {
            Stage::Armed => {
                "it was never booted: the reboot was cut short, or the bootloader cannot write"
            }
            Stage::Booting => {
                "its agent never started: the kernel or init failed or hung, or the power was cut"
            }
            Stage::Unloadable => "the bootloader could not load its kernel",
            Stage::Running | Stage::Rejected if !note.is_empty() => note,
            Stage::Running | Stage::Rejected => {
                "its agent started and gave no verdict: it crashed or hung, or the machine went down"
            }
        };
        reason.to_owned()
    }
}

impl Environment {
    /// The state of a machine that has only this slot to boot.
    pub fn with_only(good: Name) -> Environment {
        Environment {
            good: Some(good),
            ..Environment::default()
        }
    }

    /// A damaged block is an empty one, as it is to GRUB.
    pub fn parse(block: &[u8]) -> Environment {
        let text = String::from_utf8_lossy(block);
        let lines = text.strip_prefix(SIGNATURE).unwrap_or_default().lines();
        let values: BTreeMap<&str, &str> = lines.filter_map(|line| line.split_once('=')).collect();
        let value = |key: &str| values.get(key).copied().unwrap_or_default();
        Environment {
            good: Name::parse(value("good")),
            trial: Name::parse(value("trial")),
            limit: Duration::from_secs(value("limit").parse().unwrap_or(0)),
            stage: Stage::ALL
                .into_iter()
                .find(|stage| stage.word() == value("stage")),
            is_awaited: value("awaited") == "yes",
            previous: Name::parse(value("previous")),
        }
    }

    pub fn to_block(&self) -> Vec<u8> {
        fn line(key: &str, value: Option<impl fmt::Display>) -> String {
            value.map_or_else(String::new, |value| format!("{key}={value}\n"))
        }
        let lines = [
            SIGNATURE.to_owned(),
            line("good", self.good),
            line("trial", self.trial),
            line("limit", Some(self.limit.as_secs())),
            line("stage", self.stage.map(Stage::word)),
            line("awaited", self.is_awaited.then_some("yes")),
            line("previous", self.previous),
        ];
        let mut block = lines.concat().into_bytes();
        block.resize(SIZE, b'#');
        block
    }
}

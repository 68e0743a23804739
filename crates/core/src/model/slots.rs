//! The two slots of a machine's disk, each of which holds an operating system image.

use super::{Moment, Token, Version};

/// What the rules need to know of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Image {
    pub id: Token,
    pub etcd: Version,
    /// The newest format of stored state that its agent reads.
    pub state_format: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slots {
    pub running: Image,
    /// What the other slot holds, if that is a whole image. During a trial it is the way back.
    pub idle: Option<Image>,
    pub boot: Boot,
}

/// Which slot the machine boots next, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Boot {
    /// The running slot is good, and boots again.
    Good,
    /// The running slot is good, and the idle one gets one trial boot.
    Armed,
    /// The idle slot is the good one. At the deadline a watchdog resets the machine.
    OnTrial { deadline: Moment },
    /// The same, once the trial has failed.
    Rejected { deadline: Moment },
}

impl Boot {
    /// `None` while the running slot is good.
    pub fn deadline(self) -> Option<Moment> {
        match self {
            Boot::Good | Boot::Armed => None,
            Boot::OnTrial { deadline } | Boot::Rejected { deadline } => Some(deadline),
        }
    }
}

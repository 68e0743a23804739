//! etcd's versions, and which of them may run in one cluster.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Blocker, Code};

/// An etcd release line, such as 3.5. A cluster's version is one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Release {
    pub major: u32,
    pub minor: u32,
}

impl Release {
    /// The oldest release whose flags and files this agent knows.
    pub const OLDEST: Release = Release::v3(4);
    /// The newest release whose flags and files this agent knows.
    pub const NEWEST: Release = Release::v3(7);

    pub const fn v3(minor: u32) -> Release {
        Release { major: 3, minor }
    }

    /// Reads a cluster's version. A cluster that has yet to settle on one says "not_decided", and
    /// then 3.0. Both give `None`.
    pub fn of_cluster(text: &str) -> Option<Release> {
        let release = Version::parse(text)?.release;
        (release > Release::v3(0)).then_some(release)
    }

    /// Checks that this release is the cluster's own or the next one. Anything else damages data,
    /// or takes the learner slot.
    pub fn check_against(self, cluster: Release) -> Result<(), Blocker> {
        let next = Release {
            minor: cluster.minor.saturating_add(1),
            ..cluster
        };
        if self == cluster || self == next {
            return Ok(());
        }

        let problem = if self < cluster {
            "would be a downgrade"
        } else {
            "would skip a minor version"
        };
        let choices = if cluster < Release::NEWEST {
            format!("{cluster} or {next}")
        } else {
            cluster.to_string()
        };
        Err(Blocker::new(
            Code::EtcdVersion,
            format!("the cluster is at etcd {cluster}, and this node's etcd {self} {problem}"),
            format!("Give this node etcd {choices}."),
        ))
    }
}

/// The version of an etcd binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub release: Release,
    pub patch: u32,
}

impl Version {
    /// Reads `3.5.30`, ignoring a suffix such as `-rc.1`.
    pub fn parse(text: &str) -> Option<Version> {
        let mut parts = text.trim().split(['.', '-', '+']);
        let major = parts.next()?.parse().ok()?;
        let minor = parts.next()?.parse().ok()?;
        let patch = parts.next()?.parse().ok()?;
        Some(Version {
            release: Release { major, minor },
            patch,
        })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.release, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hint_offers_only_releases_that_the_agent_runs() {
        let hint = |cluster| {
            Release::v3(4)
                .check_against(Release::v3(cluster))
                .unwrap_err()
                .hint
        };
        assert_eq!(hint(6), "Give this node etcd 3.6 or 3.7.");
        assert_eq!(hint(7), "Give this node etcd 3.7.");
    }
}

//! The names of scheduled snapshots, and which of them are kept. Pure.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use time::{
    OffsetDateTime, UtcDateTime,
    format_description::{StaticFormatDescription, well_known::Rfc3339},
    macros::format_description,
};

use super::encoding::Encoding;
use crate::model::{ClusterId, Revision};

const TIME: StaticFormatDescription =
    format_description!("[year][month][day]T[hour][minute][second]Z");

/// Agents that know only plain snapshots take this object for one, so it keeps them from founding
/// a cluster beside encoded snapshots. It is no [`Name`], so they never prune it.
pub const MARKER: &str = "quorumd-marker.db";

/// Whether a file is named as a snapshot is, by quorumd, by hand or by talos-backup.
pub fn is_snapshot(file: &str) -> bool {
    let (stem, _) = Encoding::split(file);
    file != MARKER && (stem.ends_with(".db") || stem.ends_with(".snap"))
}

/// When a snapshot was taken, if it has a name of quorumd's or talos-backup's `CLUSTER-TIME.snap`.
pub fn time_in(file: &str) -> Option<SystemTime> {
    if let Some(name) = Name::parse(file) {
        return Some(SystemTime::UNIX_EPOCH + Duration::from_secs(name.taken));
    }
    let stem = Encoding::split(file).0.strip_suffix(".snap")?;
    let mut endings = stem.match_indices('-').map(|(dash, _)| &stem[dash + 1..]);
    let time = endings.find_map(|ending| OffsetDateTime::parse(ending, &Rfc3339).ok())?;
    Some(time.into())
}

/// `quorumd-TIME-CLUSTER-rREVISION.db`, and then the encoding's suffixes. A file with any other
/// name is not quorumd's to delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    /// In seconds since 1970.
    pub taken: u64,
    pub cluster: ClusterId,
    /// The snapshot holds at least this revision.
    pub revision: Revision,
    pub encoding: Encoding,
}

impl Name {
    pub const PREFIX: &str = "quorumd-";

    pub fn parse(text: &str) -> Option<Name> {
        let (stem, encoding) = Encoding::split(text);
        let parts: Vec<&str> = stem
            .strip_prefix(Name::PREFIX)?
            .strip_suffix(".db")?
            .split('-')
            .collect();
        let [time, cluster, revision] = parts[..] else {
            return None;
        };

        let taken = UtcDateTime::parse(time, TIME).ok()?.unix_timestamp();
        let name = Name {
            taken: taken.try_into().ok()?,
            cluster: cluster.parse().ok()?,
            revision: Revision(revision.strip_prefix('r')?.parse().ok()?),
            encoding,
        };
        // Another spelling of the same values, such as `r07`, was not written by quorumd.
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = UtcDateTime::from_unix_timestamp(self.taken as i64)
            .ok()
            .and_then(|time| time.format(TIME).ok());
        write!(
            f,
            "quorumd-{}-{}-r{}.db{}",
            time.unwrap_or_default(),
            self.cluster,
            self.revision.0,
            self.encoding
        )
    }
}

/// Numbers the intervals since 1970, so that members agree on them, and a restart neither skips
/// nor repeats one.
pub fn interval(seconds: u64, every: Duration) -> u64 {
    seconds / every.as_secs().max(1)
}

/// The snapshots of one cluster, after those of the clusters that it supersedes. Revisions order
/// them, since a clock may step. Another cluster's are left out: an empty cluster that was founded
/// by mistake must not push them away.
pub struct Lineage {
    /// Oldest first, each with its size.
    names: Vec<(Name, u64)>,
    cluster: ClusterId,
}

impl Lineage {
    pub fn of(files: &[(String, u64)], cluster: ClusterId, supersedes: &[ClusterId]) -> Lineage {
        let mut names: Vec<(Name, u64)> = files
            .iter()
            .filter_map(|(file, size)| Some((Name::parse(file)?, *size)))
            .filter(|(name, _)| name.cluster == cluster || supersedes.contains(&name.cluster))
            .collect();
        names.sort_by_key(|(name, _)| (name.cluster == cluster, name.revision, name.taken));
        Lineage { names, cluster }
    }

    fn own(&self) -> impl DoubleEndedIterator<Item = Name> {
        self.names
            .iter()
            .map(|(name, _)| *name)
            .filter(|name| name.cluster == self.cluster)
    }

    pub fn newest(&self) -> Option<Name> {
        self.own().next_back()
    }

    /// This cluster's newest snapshot from the [interval] with this number.
    pub fn taken_in(&self, number: u64, every: Duration) -> Option<Name> {
        self.own()
            .rfind(|name| interval(name.taken, every) == number)
    }

    /// This cluster's snapshots beyond the newest `keep`. A superseded cluster's are left out,
    /// since they may hold writes that this cluster lacks.
    pub fn beyond(&self, keep: usize) -> Vec<Name> {
        self.own().rev().skip(keep).collect()
    }

    /// Newest first, with those of superseded clusters.
    pub fn unencrypted(&self) -> Vec<Name> {
        let names = self.names.iter().rev().map(|(name, _)| *name);
        names.filter(|name| !name.encoding.is_encrypted).collect()
    }

    /// The oldest snapshots that add up to this many bytes. `None` if that would take the newest.
    pub fn to_free(&self, mut bytes: u64) -> Option<Vec<Name>> {
        let mut older = self.names.iter().take(self.names.len().saturating_sub(1));
        let mut doomed = Vec::new();
        while bytes > 0 {
            let (name, size) = older.next()?;
            bytes = bytes.saturating_sub(*size);
            doomed.push(*name);
        }
        Some(doomed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(taken: u64, cluster: u64, revision: i64) -> Name {
        Name {
            taken,
            cluster: ClusterId(cluster),
            revision: Revision(revision),
            encoding: Encoding::default(),
        }
    }

    #[test]
    fn only_a_name_that_quorumd_would_write_is_read() {
        let text = "quorumd-20010909T014640Z-00000000000000ab-r7.db";
        assert_eq!(Name::parse(text), Some(name(1_000_000_000, 0xab, 7)));
        for (ours, theirs) in [
            ("r7", "r07"),
            (".db", ".db.part"),
            (".db", ".db.age.zst"),
            ("-r7", "-r7-copy"),
            ("00ab", "ab"),
            ("0909", "1309"),
        ] {
            assert_eq!(Name::parse(&text.replace(ours, theirs)), None, "{theirs}");
        }
    }

    #[test]
    fn every_encoding_is_a_snapshot_and_is_pruned_with_the_others() {
        let files = [(1, ".zst.age"), (2, ""), (3, ".zst"), (4, ".age")]
            .map(|(revision, suffix)| (format!("{}{suffix}", name(9, 1, revision)), 10));
        assert!(files.iter().all(|(file, _)| is_snapshot(file)));
        let doomed = Lineage::of(&files, ClusterId(1), &[]).beyond(1);
        let doomed = Vec::from_iter(doomed.iter().rev().map(Name::to_string));
        assert_eq!(doomed, files.map(|(file, _)| file)[..3]);

        assert!(!is_snapshot(MARKER) && !is_snapshot("notes.age"));
    }

    #[test]
    fn a_name_of_talos_backup_gives_its_time() {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        for file in [
            "my-prod-2001-09-09T01:46:40Z.snap.zst.age",
            "prod-2001-09-08T20:46:40-05:00.snap",
        ] {
            assert_eq!(time_in(file), Some(expected), "{file}");
        }
        assert_eq!(time_in("backup.db"), None);
    }

    #[test]
    fn retention_goes_by_revision_and_spares_other_clusters() {
        let superseded = name(900, 1, 99);
        let before_step = name(800, 2, 10);
        let after_step = name(5, 2, 11);
        let foreign = name(1, 3, 1);
        let files =
            [foreign, after_step, before_step, superseded].map(|name| (name.to_string(), 10));
        let lineage = Lineage::of(&files, ClusterId(2), &[ClusterId(1)]);
        assert_eq!(lineage.newest(), Some(after_step));
        assert_eq!(
            [lineage.beyond(2), lineage.beyond(1)],
            [vec![], vec![before_step]]
        );
        assert_eq!(
            [0, 10, 11].map(|bytes| lineage.to_free(bytes).unwrap().len()),
            [0, 1, 2]
        );
        assert_eq!(
            lineage.to_free(21),
            None,
            "the newest stays, and nothing goes in vain"
        );
        assert_eq!(
            lineage.taken_in(8, Duration::from_secs(100)),
            Some(before_step)
        );
        assert_eq!(lineage.taken_in(9, Duration::from_secs(100)), None);
    }
}

//! Tells from etcd's last words whether its data or its machine made it exit.

use crate::model::Culprit;

/// The kernel's refusals, as Go words them. Whichever part of etcd meets one, new data is no cure.
const OF_THE_HOST: [&str; 10] = [
    "address already in use",
    "cannot assign requested address",
    "no space left on device",
    "disk quota exceeded",
    "read-only file system",
    "permission denied",
    "too many open files",
    "cannot allocate memory",
    "out of memory",
    "file already locked",
];

/// The packages that read the database and the log, and their words for damage.
const OF_THE_DATA: [&str; 20] = [
    "bbolt",
    "/mvcc",
    "/wal.",
    "/raft.",
    "/raft/v3.",
    "wal:",
    "walpb",
    "open wal",
    "read wal",
    "repair wal",
    "snap:",
    "recover from snapshot",
    "proto:",
    "unmarshal",
    "database",
    "backend",
    "corrupt",
    "inconsisten",
    "crc mismatch",
    "out of range [lastindex",
];

/// `account` is the line that gives the reason, with the stack of the goroutine that crashed.
pub fn culprit(account: &str) -> Culprit {
    let account = account.to_lowercase();
    let mentions = |signs: &[&str]| signs.iter().any(|sign| account.contains(sign));
    if mentions(&OF_THE_HOST) {
        Culprit::Host
    } else if mentions(&OF_THE_DATA) {
        Culprit::Data
    } else {
        Culprit::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_cannot_be_decoded_is_damage_unless_the_kernel_refused() {
        for account in [
            "failed to read WAL, cannot be repaired: unexpected EOF",
            "failed to repair WAL: proto: illegal wireType 7",
            "failed to unmarshal mvccpb.KeyValue",
        ] {
            assert_eq!(culprit(account), Culprit::Data, "{account}");
        }
        let refused = "failed to open WAL: permission denied";
        assert_eq!(culprit(refused), Culprit::Host);
        assert_eq!(culprit("signal: killed"), Culprit::Unknown);
    }
}

//! etcd's log. It is a file, not a pipe, so that etcd outlives the agent.

use std::{
    fs::{self, File, OpenOptions},
    io::{Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::Value;

use crate::{
    config::without_flag_secrets,
    disk::{self, At, DiskError},
    model::ExtraArgs,
    text::shortened,
};

/// Part of what etcd says when it stops because its member was removed.
pub const REMOVED: &str = "permanently removed";
const ROTATE_AT: u64 = 8 << 20;
/// How much of the log's end is read: enough for a Go stack dump after a panic.
const SEARCHED: u64 = 256 << 10;
/// In characters.
const LONGEST_REASON: usize = 600;

pub struct Log(pub PathBuf);

impl Log {
    pub fn open(&self) -> Result<File, DiskError> {
        disk::make_passing_dir(self.0.parent().unwrap_or(Path::new("")), 0o700)?;
        OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&self.0)
            .at("open", &self.0)
    }

    pub fn size(&self) -> u64 {
        fs::metadata(&self.0).map_or(0, |file| file.len())
    }

    /// Rotates the log if it is due, and returns whether it was. It copies and truncates, since
    /// etcd keeps the file open, and truncates even if the disk is too full for the copy.
    pub fn rotate(&self) -> bool {
        if self.size() < ROTATE_AT {
            return false;
        }
        fs::copy(&self.0, self.0.with_added_extension("1")).ok();
        OpenOptions::new()
            .write(true)
            .truncate(true)
            .open(&self.0)
            .ok();
        true
    }

    /// Why etcd says that it stopped, from what it wrote after `offset`, without the secrets
    /// among the `flags` that it ran with.
    pub fn last_words(&self, offset: u64, flags: &ExtraArgs) -> Option<String> {
        let line = fatal_line(&self.after(offset)?)?;
        // Redaction comes first, since it would not recognize a secret that has been cut in two.
        let redacted = without_flag_secrets(&line, flags);
        Some(shortened(&redacted, LONGEST_REASON))
    }

    /// The end of what etcd wrote after `offset`.
    pub fn after(&self, offset: u64) -> Option<String> {
        let mut file = File::open(&self.0).ok()?;
        let start = offset.max(self.size().saturating_sub(SEARCHED));
        file.seek(SeekFrom::Start(start)).ok()?;

        let mut bytes = Vec::new();
        file.take(SEARCHED).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// A line of etcd's structured log.
#[derive(Deserialize)]
struct Entry {
    level: String,
    msg: String,
    error: Option<String>,
    /// What a panic that etcd caught, and then raised again, was about.
    panic: Option<Value>,
}

impl Entry {
    /// Only etcd's refusal of its flags, and its member's removal, end it at a level below fatal.
    /// Other warnings are no reason to stop.
    fn is_fatal(&self) -> bool {
        let error = self.error.as_deref().unwrap_or_default();
        matches!(&*self.level, "fatal" | "panic")
            || self.msg == "failed to verify flags"
            || error.contains(REMOVED)
    }

    fn into_reason(self) -> String {
        let mut parts = vec![self.msg];
        parts.extend(self.error);
        match self.panic {
            Some(Value::String(text)) => parts.push(text),
            Some(structured) => parts.push(structured.to_string()),
            None => {}
        }
        parts.join(": ")
    }
}

/// The first line of a log that says why etcd stopped.
pub fn fatal_line(log: &str) -> Option<String> {
    for line in log.lines() {
        if let Ok(entry) = serde_json::from_str::<Entry>(line) {
            if entry.is_fatal() {
                return Some(entry.into_reason());
            }
        } else if is_fatal_text(line) {
            return Some(line.to_owned());
        }
    }
    None
}

/// For the lines that are not JSON: those of Go's runtime, its flag parser and etcd's older logger.
fn is_fatal_text(line: &str) -> bool {
    const STARTS: [&str; 5] = [
        "panic:",
        "fatal error:",
        "flag provided but not defined",
        "invalid value",
        "invalid boolean",
    ];
    STARTS.iter().any(|start| line.starts_with(start))
        || line.contains(" C | ")
        || line.contains("verifying flags")
}

/// The flags of every start that a log records, whichever config they came from.
pub fn logged_flags(log: &str) -> ExtraArgs {
    #[derive(Deserialize)]
    struct Start {
        args: Vec<String>,
    }

    let arguments = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Start>(line).ok())
        .flat_map(|start| start.args);

    let mut flags = ExtraArgs::new();
    for argument in arguments {
        if let Some(assignment) = argument.strip_prefix("--")
            && let Some((flag, value)) = assignment.split_once('=')
        {
            let values = flags.entry(flag.to_owned()).or_default();
            if !values.iter().any(|known| known == value) {
                values.push(value.to_owned());
            }
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_reason_is_found_among_other_lines() {
        let log = r#"{"level":"warn","msg":"slow"}
{"level":"fatal","msg":"discovery failed","error":"bind: address already in use"}
goroutine 1 [running]:"#;
        assert_eq!(
            fatal_line(log).unwrap(),
            "discovery failed: bind: address already in use"
        );
        assert_eq!(
            fatal_line("flag provided but not defined: -x\nUsage:").unwrap(),
            "flag provided but not defined: -x"
        );
        assert_eq!(fatal_line(r#"{"level":"warn","msg":"slow"}"#), None);
    }

    #[test]
    fn a_caught_panic_keeps_its_text() {
        let log = r#"{"level":"panic","msg":"execute job failed","job":"server_applyAll","panic":"unmarshal should never fail"}"#;
        assert_eq!(
            fatal_line(log).unwrap(),
            "execute job failed: unmarshal should never fail"
        );
        let structured = r#"{"level":"panic","msg":"execute job failed","panic":{"code":7}}"#;
        assert_eq!(
            fatal_line(structured).unwrap(),
            r#"execute job failed: {"code":7}"#
        );
    }

    #[test]
    fn no_part_of_a_secret_survives_where_the_reason_is_cut() {
        let secret = "hunter2-correct-horse-battery-staple";
        let flags = ExtraArgs::from([("auth-token".to_owned(), vec![secret.to_owned()])]);
        // The cut falls 20 characters into the secret.
        let before = format!("panic: {}", "x".repeat(LONGEST_REASON - 27));
        let after = "y".repeat(100);

        let directory = tempfile::tempdir().unwrap();
        let log = Log(directory.path().join("etcd.log"));
        fs::write(&log.0, format!("{before}{secret}{after}\n")).unwrap();

        assert_eq!(
            log.last_words(0, &flags).unwrap(),
            format!("{before}(removed){}...", &after[..11])
        );
    }

    #[test]
    fn rotation_keeps_one_old_log_and_the_open_file() {
        let directory = tempfile::tempdir().unwrap();
        let log = Log(directory.path().join("log/etcd.log"));
        let mut file = log.open().unwrap();
        assert!(!log.rotate());

        file.set_len(ROTATE_AT).unwrap();
        assert!(log.rotate());
        file.write_all(b"panic: later\n").unwrap();
        assert_eq!(
            log.last_words(0, &ExtraArgs::new()).unwrap(),
            "panic: later"
        );
        assert_eq!(
            Log(directory.path().join("log/etcd.log.1")).size(),
            ROTATE_AT
        );
    }
}

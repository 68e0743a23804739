//! What etcd's log says of how it fares.

use serde::Deserialize;
use serde_json::Value;

use super::culprit::culprit;
use crate::{
    config::without_flag_secrets,
    model::{Culprit, ExtraArgs},
    process::Log,
    text::shortened,
};

/// Part of what etcd says when it stops because its member was removed.
pub const REMOVED: &str = "permanently removed";
/// In characters.
const LONGEST_REASON: usize = 600;

pub struct LastWords {
    pub reason: String,
    pub culprit: Culprit,
}

/// Why etcd says that it stopped, from what it wrote after `offset`, without the secrets
/// among the `flags` that it ran with.
pub fn last_words(log: &Log, offset: u64, flags: &ExtraArgs) -> Option<LastWords> {
    let log = log.after(offset)?;
    let line = fatal_line(&log)?;
    // Redaction comes first, since it would not recognize a secret that has been cut in two.
    let redacted = without_flag_secrets(&line, flags);
    Some(LastWords {
        reason: shortened(&redacted, LONGEST_REASON),
        culprit: blame(&log),
    })
}

/// Nothing but the log says so while etcd's client port does not answer.
pub fn shows_applied_snapshot(log: &Log, offset: u64) -> bool {
    let log = log.after(offset);
    log.is_some_and(|log| log.contains(r#""msg":"applied snapshot""#))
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
    log.lines().find_map(reason_in)
}

fn reason_in(line: &str) -> Option<String> {
    match serde_json::from_str::<Entry>(line) {
        Ok(entry) => entry.is_fatal().then(|| entry.into_reason()),
        Err(_) => is_fatal_text(line).then(|| line.to_owned()),
    }
}

/// Goes by the fatal line and the first stack after it. Go may go on to print every other
/// goroutine, and some of those are always in the database.
fn blame(log: &str) -> Culprit {
    let mut lines = log.lines().skip_while(|line| reason_in(line).is_none());
    let mut account = lines.next().unwrap_or_default().to_owned();
    if is_about_flags(&account) {
        return Culprit::Unknown;
    }
    let first_stack = lines
        .skip_while(|line| !line.starts_with("goroutine "))
        .take_while(|line| !line.is_empty());
    account.extend(first_stack);
    culprit(&account)
}

/// Such a line may name any flag, and some flags are named for the database.
fn is_about_flags(line: &str) -> bool {
    const STARTS: [&str; 3] = [
        "flag provided but not defined",
        "invalid value",
        "invalid boolean",
    ];
    STARTS.iter().any(|start| line.starts_with(start))
        || line.contains("verifying flags")
        || line.contains("failed to verify flags")
}

/// For the lines that are not JSON: those of Go's runtime, its flag parser and etcd's older logger.
fn is_fatal_text(line: &str) -> bool {
    line.starts_with("panic:")
        || line.starts_with("fatal error:")
        || line.contains(" C | ")
        || is_about_flags(line)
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
    use std::fs;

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
    fn only_a_crash_in_the_data_is_blamed_on_the_data() {
        let in_bbolt = "goroutine 1 [running]:\ngo.etcd.io/bbolt.(*DB).page(...)\n\n";
        let in_grpc = "goroutine 7 [running]:\ngoogle.golang.org/grpc.(*Server).Serve()\n\n";
        let fatal =
            |error| format!(r#"{{"level":"fatal","msg":"discovery failed","error":"{error}"}}"#);
        for (log, expected) in [
            (
                format!("fatal error: fault\n\n{in_bbolt}{in_grpc}"),
                Culprit::Data,
            ),
            (
                format!("fatal error: fault\n\n{in_grpc}{in_bbolt}"),
                Culprit::Unknown,
            ),
            (
                format!("fatal error: out of memory\n\n{in_bbolt}"),
                Culprit::Host,
            ),
            (fatal("walpb: crc mismatch"), Culprit::Data),
            (fatal("wal: open: permission denied"), Culprit::Host),
            (fatal("bind: address already in use"), Culprit::Host),
            (
                fatal("open pki/peer.crt: no such file or directory"),
                Culprit::Unknown,
            ),
            (
                "invalid value for flag -quota-backend-bytes".to_owned(),
                Culprit::Unknown,
            ),
        ] {
            assert_eq!(blame(&log), expected, "{log}");
        }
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
            last_words(&log, 0, &flags).unwrap().reason,
            format!("{before}(removed){}...", &after[..11])
        );
    }
}

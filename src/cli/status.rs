//! `quorumd status`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Failed,
    client::{Connection, Destination},
    render,
};
use crate::{
    rpc::proto::quorumd::{STATUS, StatusReply, StatusRequest},
    status::Status,
};

const POLL: Duration = Duration::from_millis(100);
/// A long wait asks less often, since the machine may be short of CPU.
const SLOW_POLL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON: an object, or for several nodes a list. With --watch, one line for each change
    #[arg(long)]
    json: bool,
    /// Print again on each change
    #[arg(long)]
    watch: bool,
    /// Exit 0 once the node is a healthy voter, or 1 with the blocker after this long, such as 90s
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// With --wait: also wait until every voter is healthy and no restart or other change is pending
    #[arg(long, requires = "wait")]
    cluster: bool,
}

/// One node's answer. The JSON is the agent's own, so that a field from a later release is not lost.
type Seen = Result<(Status, Value), String>;

pub async fn run(destinations: &[Destination], options: &Options) -> Result<(), Failed> {
    let (started, mut printed) = (Instant::now(), String::new());
    let mut connections: Vec<Option<Connection>> = destinations.iter().map(|_| None).collect();
    loop {
        let asked =
            destinations
                .iter()
                .zip(&mut connections)
                .map(async |(destination, connection)| {
                    let answer = timeout(
                        ANSWER_TIMEOUT,
                        ask(destination, connection, options.cluster),
                    )
                    .await;
                    let late = |_| {
                        Err(format!(
                            "{} gave no answer in {ANSWER_TIMEOUT:?}",
                            destination.name()
                        ))
                    };
                    (
                        destination.name(),
                        answer
                            .map_or_else(late, |answer| answer.map_err(|error| error.to_string())),
                    )
                });
        let seen: Vec<(String, Seen)> = join_all(asked).await;
        let trouble = seen
            .iter()
            .find_map(|(node, seen)| options.trouble(node, seen));
        let is_last = options.wait.map_or(!options.watch, |limit| {
            trouble.is_none() || started.elapsed() >= limit
        });

        if let Some(text) = (is_last || options.watch)
            .then(|| options.render(&seen))
            .flatten()
        {
            // With --wait the exit code is the answer, whether or not anyone still reads.
            options
                .print(text, &mut printed)
                .or_else(|error| options.wait.map(drop).ok_or(error))?;
        }
        if is_last {
            return trouble.map_or(Ok(()), |trouble| Err(trouble.into()));
        }
        let pause = options.wait.map_or(POLL, |limit| {
            (started.elapsed() / 20).min(limit.saturating_sub(started.elapsed()))
        });
        sleep(pause.clamp(POLL, SLOW_POLL)).await;
    }
}

pub async fn ask(
    destination: &Destination,
    kept: &mut Option<Connection>,
    fresh: bool,
) -> Result<(Status, Value), Failed> {
    let connection = match kept.take() {
        Some(connection) => connection,
        None => destination.connect().await?,
    };
    let StatusReply { json } = connection.call(STATUS, StatusRequest { fresh }).await?;
    *kept = Some(connection);
    let unreadable = |error| format!("the agent's status cannot be read: {error}");
    Ok((
        serde_json::from_str(&json).map_err(unreadable)?,
        serde_json::from_str(&json).map_err(unreadable)?,
    ))
}

impl Options {
    /// Why this answer is not one to exit 0 on.
    fn trouble(&self, node: &str, seen: &Seen) -> Option<String> {
        let status = match seen {
            Ok((status, _)) => status,
            Err(error) => return Some(error.clone()),
        };
        let blocker = status
            .blocker
            .as_ref()
            .or(status.cluster_blocker.as_ref().filter(|_| self.cluster))?;
        let limit = humantime::format_duration(self.wait?);
        Some(format!(
            "{node} is not ready after {limit}: {}: {}. {}",
            blocker.code, blocker.message, blocker.hint
        ))
    }

    fn render(&self, seen: &[(String, Seen)]) -> Option<String> {
        let entry = |(node, seen): &(String, Seen)| match seen {
            Ok((_, status)) => json!({"node": node, "status": status}),
            Err(error) => json!({"node": node, "error": error}),
        };
        Some(match (seen, self.json) {
            ([(_, Ok((_, json)))], true) => render::json(json, !self.watch),
            ([(_, Ok((status, _)))], false) => render::status(status),
            ([(_, Err(error))], false) if self.watch => render::line(error),
            ([_], _) => return None,
            (_, true) => render::json(&seen.iter().map(entry).collect(), !self.watch),
            (_, false) => render::cluster(
                seen.iter()
                    .map(|(node, seen)| (node, seen.as_ref().map(|(status, _)| status))),
            ),
        })
    }

    fn print(&self, text: String, printed: &mut String) -> io::Result<()> {
        if text == *printed {
            return Ok(());
        }
        let mut stdout = io::stdout();
        let before = match (self.watch && !self.json, stdout.is_terminal()) {
            (true, true) => "\x1b[H\x1b[2J",
            (true, false) if !printed.is_empty() => "\n",
            _ => "",
        };
        write!(stdout, "{before}{text}")?;
        *printed = text;
        stdout.flush()
    }
}

//! `quorumd status`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};

use super::{Failed, client::Connection, render};
use crate::{
    model::Blocker,
    paths::Paths,
    rpc::proto::quorumd::{STATUS, StatusReply, StatusRequest},
    status::Status,
};

const POLL: Duration = Duration::from_millis(100);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON; with --watch, one line for each change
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

struct Seen {
    status: Status,
    json: String,
}

pub async fn run(paths: &Paths, options: &Options) -> Result<(), Failed> {
    let (started, mut connection, mut printed) = (Instant::now(), None, String::new());
    loop {
        let asked = timeout(ANSWER_TIMEOUT, ask(paths, &mut connection)).await;
        let seen = asked.unwrap_or_else(|_| Err(format!("the agent gave no answer in {ANSWER_TIMEOUT:?}").into()));
        let is_ready = seen.as_ref().is_ok_and(|seen| options.blocker(&seen.status).is_none());
        let is_last = options.wait.map_or(!options.watch, |limit| is_ready || started.elapsed() >= limit);

        match &seen {
            Ok(seen) if is_last || options.watch => options.print(options.render(seen), &mut printed)?,
            Err(error) if options.watch && !options.json => {
                options.print(render::line(&error.to_string()), &mut printed)?
            }
            _ => {}
        }
        if is_last {
            let Some((blocker, limit)) = options.blocker(&seen?.status).zip(options.wait) else { return Ok(()) };
            let limit = humantime::format_duration(limit);
            return Err(
                format!("not ready after {limit}: {}: {}. {}", blocker.code, blocker.message, blocker.hint).into()
            );
        }
        sleep(POLL).await;
    }
}

async fn ask(paths: &Paths, kept: &mut Option<Connection>) -> Result<Seen, Failed> {
    let connection = match kept.take() {
        Some(connection) => connection,
        None => Connection::local(paths).await?,
    };
    let StatusReply { json } = connection.call(STATUS, StatusRequest {}).await?;
    *kept = Some(connection);
    let status = serde_json::from_str(&json).map_err(|error| format!("the agent's status cannot be read: {error}"))?;
    Ok(Seen { status, json })
}

impl Options {
    fn blocker(&self, status: &Status) -> Option<Blocker> {
        status.blocker.clone().or_else(|| status.cluster_blocker.clone().filter(|_| self.cluster))
    }

    fn render(&self, seen: &Seen) -> String {
        if self.json { render::json(&seen.json, !self.watch) } else { render::status(&seen.status) }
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

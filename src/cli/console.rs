//! `quorumd console`: the node's state for a screen or a serial line, where nobody can type.

use std::{
    env, fs,
    io::{self, Write},
    time::Duration,
};

use super::{Failed, client::Destination, render, status};
use crate::{
    model::listed,
    net::{self, is_link_local},
    paths::Paths,
};

const POLL: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 8;

pub async fn run(paths: Paths) -> Result<(), Failed> {
    let (addresses, agent) = (net::watch().await?, Destination::Local(paths.clone()));
    // A serial line is a log that someone may scroll back in.
    let before = if env::var("TERM").is_ok_and(|term| term == "linux") {
        "\x1b[H\x1b[2J"
    } else {
        "\n"
    };
    let (mut connection, mut shown) = (None, String::new());
    loop {
        let mut rows = vec![["quorumd".to_owned(), env!("CARGO_PKG_VERSION").to_owned()]];
        let mut row = |name: &str, value: String| rows.push([name.to_owned(), value]);
        let held = addresses.borrow().clone();
        let held = held
            .iter()
            .filter(|it| !it.ip.is_loopback() && !is_link_local(it.ip))
            .take(MAX_ADDRESSES);
        row(
            "addresses",
            Some(listed(held.map(|it| format!("{} ({})", it.ip, it.link))))
                .filter(|it| !it.is_empty())
                .unwrap_or("none".to_owned()),
        );
        match status::ask(&agent, &mut connection, false).await {
            Ok((status, _)) => {
                row("name", status.name);
                row(
                    "phase",
                    format!(
                        "{}{}",
                        status.phase,
                        if status.blocker.is_none() {
                            ", healthy"
                        } else {
                            ""
                        }
                    ),
                );
                status
                    .cluster_id
                    .into_iter()
                    .for_each(|id| row("cluster", id.to_string()));
                if let Some(blocker) = status.blocker {
                    row("waiting", format!("{}: {}", blocker.code, blocker.message));
                    row("hint", blocker.hint);
                }
                status
                    .warnings
                    .into_iter()
                    .take(4)
                    .for_each(|warning| row("warning", warning));
            }
            Err(error) => row(
                "waiting",
                fs::read_to_string(paths.last_failure()).unwrap_or(error.to_string()),
            ),
        }
        let text = render::columns(&rows);
        if text != shown {
            write!(io::stdout(), "{before}{text}")?;
            shown = text;
        }
        tokio::time::sleep(POLL).await;
    }
}

//! Status for people. Every piece of text in it may come from a peer, so all of it passes through `printable`.

use crate::{
    model::{Phase, listed},
    plan::LogPosition,
    status::{MemberHealth, Status},
    text::printable,
};

pub fn line(text: &str) -> String {
    printable(text) + "\n"
}

pub fn status(status: &Status) -> String {
    let health = if status.blocker.is_none() {
        ", healthy"
    } else {
        ""
    };
    let mut facts = vec![[
        "node".to_owned(),
        format!("{} ({}{health})", status.name, status.phase),
    ]];
    let mut fact = |name: &str, value: Option<String>| {
        facts.extend(value.map(|value| [name.to_owned(), value]))
    };
    if let Some(blocker) = &status.blocker {
        fact(
            "waiting",
            Some(format!("{}: {}", blocker.code, blocker.message)),
        );
        fact("hint", Some(blocker.hint.clone()));
    }
    fact(
        "address",
        Some(listed(&status.advertised)).filter(|it| !it.is_empty()),
    );
    let trouble = status
        .cluster_blocker
        .as_ref()
        .filter(|_| status.blocker.is_none());
    let trouble = trouble
        .map(|blocker| format!(" ({})", blocker.message))
        .unwrap_or_default();
    fact(
        "cluster",
        status.cluster_id.map(|id| format!("{id}{trouble}")),
    );
    fact("member", status.member_id.map(|id| id.to_string()));
    fact(
        "etcd",
        status
            .running_etcd_version
            .as_ref()
            .or(status.etcd_version.as_ref())
            .map(|it| {
                format!(
                    "{it}, {}",
                    if status.etcd_running {
                        "running"
                    } else {
                        "stopped"
                    }
                )
            }),
    );
    for (store, it) in &status.snapshots {
        fact(
            "snapshot",
            it.newest.as_ref().map(|name| format!("{name} ({store})")),
        );
    }
    for warning in &status.warnings {
        fact("warning", Some(warning.clone()));
    }

    let member = |MemberHealth { member, healthy }: &MemberHealth| {
        let role = match member.learner {
            true => "learner",
            false if status.leader == Some(member.id) => "leader",
            false => "voter",
        };
        let health = match healthy {
            true => "healthy",
            false if status.phase == Phase::Retired => "not asked",
            false => "not serving",
        };
        [
            member.id.to_string(),
            member.name.clone(),
            role.to_owned(),
            health.to_owned(),
            listed(&member.peer_urls),
        ]
    };
    // A healthy voter's failing endpoints are hints that lead nowhere, or members that the table already shows.
    let failing = status.peers.iter().filter(|_| status.blocker.is_some());
    let failing = failing.filter_map(|it| {
        Some([
            it.endpoint.clone(),
            it.cause?.to_string(),
            it.detail.clone(),
        ])
    });
    [
        columns(&facts),
        table(
            ["MEMBER", "NAME", "ROLE", "HEALTH", "PEER URL"],
            status.members.iter().map(member),
        ),
        table(["ENDPOINT", "CAUSE", "DETAIL"], failing),
        holdings(status),
    ]
    .concat()
}

/// How far each reachable node's data goes. Empty while a quorum answers.
pub fn holdings(status: &Status) -> String {
    let row = |it: &LogPosition| {
        [
            it.address.map_or_else(
                || format!("{} (this node)", status.name),
                |address| address.to_string(),
            ),
            it.cluster_id.to_string(),
            it.member_id
                .map_or_else(|| "unknown".to_owned(), String::from),
            it.committed
                .map_or_else(|| "unknown".to_owned(), |index| format!("entry {index}")),
        ]
    };
    table(
        ["DATA ON", "CLUSTER", "MEMBER", "COMMITTED UP TO"],
        status.holdings.iter().map(row),
    )
}

/// One row for each node, and then each node's warnings.
pub fn cluster<'a>(
    nodes: impl Iterator<Item = (&'a String, Result<&'a Status, &'a String>)>,
) -> String {
    let (mut rows, mut warnings) = (
        vec![["NODE", "NAME", "PHASE", "CLUSTER", "MEMBER", "STATE"].map(str::to_owned)],
        Vec::new(),
    );
    let or_dash = |id: Option<String>| id.unwrap_or_else(|| "-".to_owned());
    for (node, status) in nodes {
        rows.push(match status {
            Err(error) => [node, "-", "-", "-", "-", error].map(str::to_owned),
            Ok(status) => {
                warnings.extend(
                    status
                        .warnings
                        .iter()
                        .map(|warning| [node.clone(), warning.clone()]),
                );
                let state = match &status.blocker {
                    Some(blocker) => format!("{}: {}", blocker.code, blocker.message),
                    None if status.leader == status.member_id => "healthy, leader".to_owned(),
                    None => "healthy".to_owned(),
                };
                let (cluster, member) = (
                    status.cluster_id.map(String::from),
                    status.member_id.map(String::from),
                );
                [
                    node.clone(),
                    status.name.clone(),
                    status.phase.to_string(),
                    or_dash(cluster),
                    or_dash(member),
                    state,
                ]
            }
        });
    }
    columns(&rows) + &table(["NODE", "WARNING"], warnings.into_iter())
}

/// Empty if there are no rows. Otherwise it starts with a blank line.
fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = std::iter::once(heading.map(str::to_owned))
        .chain(rows)
        .collect();
    if rows.len() == 1 {
        String::new()
    } else {
        format!("\n{}", columns(&rows))
    }
}

pub fn columns<const N: usize>(rows: &[[String; N]]) -> String {
    let rows: Vec<[String; N]> = rows
        .iter()
        .map(|row| row.each_ref().map(|cell| printable(cell)))
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(64)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let render = |row: &[String; N]| {
        let cells: Vec<String> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(render).collect()
}

/// JSON by itself lets some control characters through.
pub fn json(value: &serde_json::Value, is_pretty: bool) -> String {
    let escape = |character: char| match character.to_string() {
        plain if character == '\n' || printable(&plain) == plain => plain,
        _ => format!("\\u{:04x}", u32::from(character)),
    };
    if is_pretty {
        format!("{value:#}\n")
    } else {
        format!("{value}\n")
    }
    .chars()
    .map(escape)
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Blocker, Code, NodeId, Phase};

    #[test]
    fn text_from_a_peer_cannot_drive_the_terminal() {
        let hostile = "\x1b[2J\u{9b}1m\nforged";
        let mut seen = Status::bare(
            Phase::Waiting,
            NodeId(1),
            Blocker::new(Code::Queued, hostile, hostile),
        );
        seen.warnings.push(hostile.to_owned());
        let as_json = json(&serde_json::to_value(&seen).unwrap(), true);
        for text in [&status(&seen), &as_json] {
            assert!(
                !text.contains(['\x1b', '\u{9b}']) && !text.contains("\nforged"),
                "{text}"
            );
        }
        assert_eq!(serde_json::from_str::<Status>(&as_json).unwrap(), seen);
    }
}

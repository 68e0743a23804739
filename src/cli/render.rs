//! Turns status into text. Any part of it may come from a peer, so all of it passes through
//! `printable`.

use std::fmt::Display;

use super::error::CliError;
use crate::{
    model::{Blocker, Phase, listed},
    plan::LogPosition,
    status::{ImageStatus, KubernetesStatus, MemberHealth, Status},
    text::printable,
};

/// A longer cell is printed whole, but does not widen its column.
const MAX_COLUMN_WIDTH: usize = 64;

/// A row of a name and its value.
pub type Fact = [String; 2];

pub fn fact(name: &str, value: impl Display) -> Fact {
    [name.to_owned(), value.to_string()]
}

pub fn line(text: &str) -> String {
    printable(text) + "\n"
}

/// All that there is to say about one node.
pub fn status(status: &Status) -> String {
    [
        columns(&facts(status)),
        members(status),
        failing_endpoints(status),
        holdings(status),
    ]
    .concat()
}

fn facts(status: &Status) -> Vec<Fact> {
    let node = format!("{} ({})", status.name, phase_and_health(status));
    let mut facts = vec![fact("node", node)];

    if status.is_old() {
        facts.push(fact("as of", format!("{} s ago", status.view_age_seconds)));
    }
    if let Some(blocker) = &status.blocker {
        facts.extend(blocker_facts(blocker));
    }
    if !status.advertised.is_empty() {
        facts.push(fact("address", listed(&status.advertised)));
    }
    if let Some(id) = status.cluster_id {
        let cluster = match (&status.blocker, &status.cluster_blocker) {
            (None, Some(trouble)) => format!("{id} ({})", trouble.message),
            _ => id.to_string(),
        };
        facts.push(fact("cluster", cluster));
    }
    if let Some(id) = status.member_id {
        facts.push(fact("member", id));
    }
    if let Some(etcd) = etcd_state(status) {
        facts.push(fact("etcd", etcd));
    }
    if let Some(kubernetes) = &status.kubernetes {
        facts.extend(kubernetes_facts(kubernetes));
    }
    if let Some(slots) = &status.slots {
        let ImageStatus { id, version, .. } = &slots.running;
        facts.push(fact(
            "image",
            format!("{id} ({version}), slot {}", slots.slot),
        ));
    }
    for (store, store_status) in &status.snapshots {
        if let Some(name) = &store_status.newest {
            facts.push(fact("snapshot", format!("{name} ({store})")));
        }
    }
    for warning in &status.warnings {
        facts.push(fact("warning", warning));
    }
    facts
}

fn kubernetes_facts(kubernetes: &KubernetesStatus) -> Vec<Fact> {
    let mut facts = Vec::new();
    for program in &kubernetes.programs {
        facts.push(fact(
            "kube",
            format!("{} {}", program.name, program.account()),
        ));
    }
    if let Some(blocker) = &kubernetes.blocker {
        facts.push(fact("kube", code_and_message(blocker)));
        facts.push(fact("hint", &blocker.hint));
    }
    facts
}

pub fn phase_and_health(status: &Status) -> String {
    match status.blocker {
        Some(_) => status.phase.to_string(),
        None => format!("{}, healthy", status.phase),
    }
}

pub fn blocker_facts(blocker: &Blocker) -> [Fact; 2] {
    [
        fact("waiting", code_and_message(blocker)),
        fact("hint", &blocker.hint),
    ]
}

fn code_and_message(blocker: &Blocker) -> String {
    format!("{}: {}", blocker.code, blocker.message)
}

/// `None` while etcd's version is not known.
fn etcd_state(status: &Status) -> Option<String> {
    let running = status.running_etcd_version.as_ref();
    let version = running.or(status.etcd_version.as_ref())?;
    let state = if status.etcd_running {
        "running"
    } else {
        "stopped"
    };
    Some(format!("{version}, {state}"))
}

fn members(status: &Status) -> String {
    let rows = status
        .members
        .iter()
        .map(|member| member_row(status, member));
    table(["MEMBER", "NAME", "ROLE", "HEALTH", "PEER URL"], rows)
}

fn member_row(status: &Status, row: &MemberHealth) -> [String; 5] {
    let member = &row.member;
    let role = if member.learner {
        "learner"
    } else if status.leader == Some(member.id) {
        "leader"
    } else {
        "voter"
    };
    let health = if row.healthy {
        "healthy"
    } else if row.paused_until.is_some() {
        "paused"
    } else if status.phase == Phase::Retired {
        "not asked"
    } else {
        "not serving"
    };
    [
        member.id.to_string(),
        member.name.clone(),
        role.to_owned(),
        health.to_owned(),
        listed(&member.peer_urls),
    ]
}

fn failing_endpoints(status: &Status) -> String {
    // A healthy voter's failing endpoints are hints that lead nowhere, or members that the table
    // of members already shows.
    if status.blocker.is_none() {
        return String::new();
    }

    let rows = status.peers.iter().filter_map(|peer| {
        let cause = peer.cause?;
        Some([
            peer.endpoint.clone(),
            cause.to_string(),
            peer.detail.clone(),
        ])
    });
    table(["ENDPOINT", "CAUSE", "DETAIL"], rows)
}

/// How far each reachable node's data goes. Empty while a quorum answers.
pub fn holdings(status: &Status) -> String {
    let rows = status
        .holdings
        .iter()
        .map(|position| holding_row(&status.name, position));
    table(["DATA ON", "CLUSTER", "MEMBER", "COMMITTED UP TO"], rows)
}

fn holding_row(own_name: &str, position: &LogPosition) -> [String; 4] {
    let node = match position.address {
        Some(address) => address.to_string(),
        None => format!("{own_name} (this node)"),
    };
    let member = match position.member_id {
        Some(id) => String::from(id),
        None => "unknown".to_owned(),
    };
    let committed = match position.committed {
        Some(index) => format!("entry {index}"),
        None => "unknown".to_owned(),
    };
    [node, position.cluster_id.to_string(), member, committed]
}

/// One row for each node, and then each node's warnings.
pub fn cluster<'a>(
    nodes: impl Iterator<Item = (&'a str, Result<&'a Status, &'a CliError>)>,
) -> String {
    let heading = ["NODE", "NAME", "PHASE", "CLUSTER", "MEMBER", "STATE"];
    let mut rows = vec![heading.map(str::to_owned)];
    let mut warnings = Vec::new();

    for (node, answer) in nodes {
        match answer {
            Ok(status) => {
                rows.push(node_row(node, status));
                for warning in &status.warnings {
                    warnings.push([node.to_owned(), warning.clone()]);
                }
            }
            Err(error) => {
                let reason = error.to_string();
                rows.push([node, "-", "-", "-", "-", reason.as_str()].map(str::to_owned));
            }
        }
    }
    columns(&rows) + &table(["NODE", "WARNING"], warnings)
}

fn node_row(node: &str, status: &Status) -> [String; 6] {
    let state = match &status.blocker {
        Some(blocker) => code_and_message(blocker),
        None if status.leader == status.member_id => "healthy, leader".to_owned(),
        None => "healthy".to_owned(),
    };
    let dash = || "-".to_owned();
    [
        node.to_owned(),
        status.name.clone(),
        status.phase.to_string(),
        status.cluster_id.map_or_else(dash, String::from),
        status.member_id.map_or_else(dash, String::from),
        state,
    ]
}

/// Empty if there are no rows. Otherwise it starts with a blank line.
fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return String::new();
    }
    rows.insert(0, heading.map(str::to_owned));
    format!("\n{}", columns(&rows))
}

/// Lines the cells up, two spaces apart.
pub fn columns<const N: usize>(rows: &[[String; N]]) -> String {
    let rows: Vec<[String; N]> = rows
        .iter()
        .map(|row| row.each_ref().map(|cell| printable(cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let longest = rows.iter().map(|row| row[column].chars().count()).max();
        longest.unwrap_or(0).min(MAX_COLUMN_WIDTH)
    });

    let mut text = String::new();
    for row in &rows {
        let cells: Vec<String> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        text.push_str(cells.join("  ").trim_end());
        text.push('\n');
    }
    text
}

#[derive(Clone, Copy)]
pub enum JsonLayout {
    Indented,
    OneLine,
}

/// JSON by itself lets some control characters through, so this escapes those too.
pub fn json(value: &serde_json::Value, layout: JsonLayout) -> String {
    let text = match layout {
        JsonLayout::Indented => format!("{value:#}\n"),
        JsonLayout::OneLine => format!("{value}\n"),
    };
    text.chars().map(escape_for_json).collect()
}

fn escape_for_json(character: char) -> String {
    let plain = character.to_string();
    if character == '\n' || printable(&plain) == plain {
        return plain;
    }
    format!("\\u{:04x}", u32::from(character))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Code, NodeId};

    #[test]
    fn text_from_a_peer_cannot_drive_the_terminal() {
        let hostile = "\x1b[2J\u{9b}1m\nforged";
        let mut seen = Status::bare(
            Phase::Waiting,
            NodeId(1),
            Blocker::new(Code::Queued, hostile, hostile),
        );
        seen.warnings.push(hostile.to_owned());
        let as_json = json(&serde_json::to_value(&seen).unwrap(), JsonLayout::Indented);
        for text in [&status(&seen), &as_json] {
            assert!(
                !text.contains(['\x1b', '\u{9b}']) && !text.contains("\nforged"),
                "{text}"
            );
        }
        assert_eq!(serde_json::from_str::<Status>(&as_json).unwrap(), seen);
    }
}

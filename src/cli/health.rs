//! `quorumd health`: every node in one table, and one verdict.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    error::CliError,
    output::show,
    progress::JobLog,
    render::{self, JsonLayout},
};
use crate::fleet::{Fleet, Node, Progress, Silent, Survey, Verdict};

/// Each round opens a connection to every port of every member, from every member.
const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Options {
    /// Print the verdict and every node's status as JSON
    #[arg(long)]
    json: bool,
    /// Wait up to this long for the cluster to be healthy, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
}

pub async fn run(mut fleet: Fleet, options: &Options) -> Result<(), CliError> {
    let (mut survey, verdict) = await_health(&mut fleet, options.wait.unwrap_or_default()).await;
    survey
        .nodes
        .sort_by(|first, second| first.name().cmp(second.name()));
    let text = if options.json {
        render::json(&as_json(&survey, &verdict), JsonLayout::Indented)
    } else {
        as_text(&survey, &verdict)
    };
    let shown = show(&text);
    // The exit code is the answer, whether or not anyone still reads.
    if !verdict.is_healthy() {
        return Err(CliError::Unhealthy);
    }
    shown
}

async fn await_health(fleet: &mut Fleet, limit: Duration) -> (Survey, Verdict) {
    let started = Instant::now();
    let mut log = JobLog::new();
    loop {
        let survey = fleet.survey_with_ports().await;
        let verdict = Verdict::of(&survey);
        let left = limit.saturating_sub(started.elapsed());
        if verdict.is_healthy() || left.is_zero() {
            return (survey, verdict);
        }
        log.waiting(&verdict.summary);
        sleep(POLL.min(left)).await;
    }
}

fn as_text(survey: &Survey, verdict: &Verdict) -> String {
    let mut rows: Vec<[String; 6]> = survey.nodes.iter().map(node_row).collect();
    rows.extend(survey.silent.iter().map(silent_row));
    rows.insert(
        0,
        ["NAME", "ADDRESS", "PHASE", "ETCD", "CONFIG", "STATE"].map(str::to_owned),
    );

    let mut text = render::columns(&rows) + "\n";
    for note in &verdict.notes {
        text += &render::line(&format!("note: {note}"));
    }
    // The summary has the first problem.
    for problem in verdict.problems.iter().skip(1) {
        text += &render::line(&format!("problem: {problem}"));
    }
    text + &render::line(&verdict.summary)
}

fn node_row(node: &Node) -> [String; 6] {
    let status = node.status();
    let dash = || "-".to_owned();
    let mut state = match &status.blocker {
        Some(blocker) => blocker.code.to_string(),
        None if status.leader == status.member_id => "healthy, leader".to_owned(),
        None => "healthy".to_owned(),
    };
    match &status.kubernetes {
        Some(kubernetes) if let Some(blocker) = &kubernetes.blocker => {
            state += &format!("; Kubernetes {}", blocker.code);
        }
        Some(kubernetes) if !kubernetes.programs.is_empty() => state += "; Kubernetes ready",
        _ => {}
    }
    let version = status
        .running_etcd_version
        .as_ref()
        .or(status.etcd_version.as_ref());
    [
        node.name().to_owned(),
        node.address.clone(),
        status.phase.to_string(),
        version.map_or_else(dash, String::clone),
        status
            .config_hash
            .map_or_else(dash, |hash| hash.to_string()),
        state,
    ]
}

fn silent_row(silent: &Silent) -> [String; 6] {
    let name = if silent.name.is_empty() {
        "-"
    } else {
        &silent.name
    };
    [name, &silent.address, "-", "-", "-", "no answer"].map(str::to_owned)
}

fn as_json(survey: &Survey, verdict: &Verdict) -> Value {
    let answered = survey.nodes.iter().map(
        |node| json!({"name": node.name(), "address": node.address, "status": node.reply.json}),
    );
    let silent = survey.silent.iter().map(
        |silent| json!({"name": silent.name, "address": silent.address, "error": silent.cause}),
    );
    json!({
        "healthy": verdict.is_healthy(),
        "verdict": verdict.summary,
        "problems": verdict.problems,
        "notes": verdict.notes,
        "nodes": Value::from_iter(answered.chain(silent)),
    })
}

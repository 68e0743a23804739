//! What all jobs on a whole cluster share.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{
    client::CallError,
    survey::{Fleet, Node, Survey},
    verdict::Verdict,
};
use crate::{bundle::BundleError, model::listed};

pub(super) const POLL: Duration = Duration::from_millis(100);
/// Longer than a node takes to answer any call that a job makes, bar a recovery.
const CALL_TIMEOUT: Duration = Duration::from_secs(90);

/// Where a job says how far it has come.
pub trait Progress {
    /// Something has happened.
    fn note(&mut self, line: &str);
    /// The job waits for this. It is told again and again while that lasts.
    fn waiting(&mut self, line: &str);
}

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    TwoClusters(String),
    #[error("{0} and {1} have the same node ID, so one's disk is a copy. Reset that one")]
    Clone(String, String),
    #[error("{node}: {cause}")]
    Call { node: String, cause: Box<CallError> },
    #[error("{0} gave no answer in {CALL_TIMEOUT:?}")]
    Timeout(String),
    #[error("{0} has no config")]
    NoConfig(String),
    #[error(
        "the nodes' configs give each its own {0}, which one file would overwrite. \
         Change them with `talosctl patch machineconfig`"
    )]
    OwnSettings(&'static str),
    #[error(
        "the file would give every node the same {0}. \
         For one node, use `talosctl apply-config`"
    )]
    SharedSetting(String),
    #[error(
        "this config interrupts members, and {0} is paused or fenced. Run `quorumd resume` there"
    )]
    Suspended(String),
    #[error("the config failed on {node}: {reason}")]
    TrialFailed { node: String, reason: String },
    #[error("somebody gave {0} another config meanwhile")]
    Overtaken(String),
    #[error("nothing has moved for {}: {awaited}", humantime::format_duration(*limit))]
    Stalled { limit: Duration, awaited: String },
    #[error(
        "no node that answers is a voter. To make a cluster from the snapshot, leave out --replace-running"
    )]
    NoVoter,
    #[error(transparent)]
    Bundle(#[from] BundleError),
    #[error("{node} cannot be upgraded in place: {reason}")]
    NoSlots { node: String, reason: String },
    #[error("{node} is back on its old image: {reason}")]
    FellBack { node: String, reason: String },
    #[error("{node} does not serve on the image, and has no way back: {reason}")]
    NoWayBack { node: String, reason: String },
    /// Another error, and how the job leaves the nodes.
    #[error("{}. {state}", cause.to_string().trim_end_matches('.'))]
    Stopped { cause: Box<JobError>, state: String },
}

impl JobError {
    pub(super) fn of_call(node: &Node, cause: CallError) -> JobError {
        JobError::Call {
            node: node.name().to_owned(),
            cause: Box::new(cause),
        }
    }

    pub fn leaving(self, state: impl Into<String>) -> JobError {
        JobError::Stopped {
            cause: Box::new(self),
            state: state.into(),
        }
    }
}

/// Names the node in a call's failure.
pub(super) async fn call<T>(
    node: &Node,
    call: impl Future<Output = Result<T, CallError>>,
) -> Result<T, JobError> {
    match timeout(CALL_TIMEOUT, call).await {
        Ok(result) => result.map_err(|cause| JobError::of_call(node, cause)),
        Err(_) => Err(JobError::Timeout(node.name().to_owned())),
    }
}

/// A job needs every member, and has to tell the nodes apart.
pub(super) fn check_reached(survey: &Survey) -> Result<(), JobError> {
    if let Some(silent) = survey.silent.iter().find(|silent| silent.is_needed) {
        return Err(JobError::Unreachable(silent.explained()));
    }
    for node in &survey.nodes {
        if let Some(first) = survey.node(node.status().node_id)
            && first.address != node.address
        {
            return Err(JobError::Clone(first.address.clone(), node.address.clone()));
        }
    }
    Ok(())
}

/// Which nodes have the new config or image, for people.
pub(super) fn who_has_what(survey: &Survey, thing: &str, has_it: impl Fn(&Node) -> bool) -> String {
    let (with, without): (Vec<&Node>, Vec<&Node>) =
        survey.nodes.iter().partition(|node| has_it(node));
    let names = |nodes: Vec<&Node>| listed(nodes.into_iter().map(Node::name));
    let groups = [
        (format!("With the new {thing}"), names(with)),
        (format!("With another {thing}"), names(without)),
        (
            "Not known".to_owned(),
            listed(survey.silent.iter().map(|silent| silent.label())),
        ),
    ];
    let sentences: Vec<String> = groups
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("{what}: {names}."))
        .collect();
    sentences.join(" ")
}

/// The nodes hear of each other's last steps a moment late. This waits for that, so that a check
/// which follows the job finds the cluster as the job left it.
pub(super) async fn let_settle(fleet: &mut Fleet) {
    const LIMIT: Duration = Duration::from_secs(3);
    let started = Instant::now();
    while !Verdict::of(&fleet.survey().await).is_healthy() && started.elapsed() < LIMIT {
        sleep(POLL).await;
    }
}

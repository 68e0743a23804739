//! Whether a whole cluster is well, by what its nodes have answered. Pure.

use std::collections::BTreeMap;

use super::survey::{Node, Survey};
use crate::{
    model::{MemberId, Phase, listed},
    plan::Uptake,
    status::Status,
};

pub struct Verdict {
    /// The most serious comes first.
    pub problems: Vec<String>,
    /// What is worth knowing, and does not count against the cluster.
    pub notes: Vec<String>,
    /// One sentence.
    pub summary: String,
}

impl Verdict {
    pub fn of(survey: &Survey) -> Verdict {
        let (needed, others): (Vec<_>, Vec<_>) =
            survey.silent.iter().partition(|silent| silent.is_needed);
        let mut problems = Vec::from_iter(second_cluster(survey.statuses()));
        problems.extend(needed.iter().map(|silent| silent.explained()));
        problems.extend(members(survey).filter_map(member_problem));
        problems.extend(drift(survey));
        problems.extend(cluster_problems(survey));
        problems.extend(closed_ports(survey));
        if problems.is_empty() {
            problems.extend(wrong_size(survey));
        }
        // These come last, since a problem of etcd's may be their cause.
        problems.extend(members(survey).filter_map(kubernetes_problem));

        let mut notes: Vec<String> = others.iter().map(|silent| silent.explained()).collect();
        notes.extend(different_images(survey));
        notes.extend(warnings(survey));
        let summary = match problems.first() {
            Some(problem) => format!("not healthy: {problem}"),
            None => good_news(survey),
        };
        Verdict {
            problems,
            notes,
            summary,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.problems.is_empty()
    }
}

fn members(survey: &Survey) -> impl Iterator<Item = &Node> {
    survey
        .nodes
        .iter()
        .filter(|node| node.status().member_id.is_some())
}

/// The names of the nodes that have each value.
fn names_by<'a, K: Ord>(
    statuses: impl Iterator<Item = &'a Status>,
    value_of: impl Fn(&Status) -> Option<K>,
) -> BTreeMap<K, Vec<&'a str>> {
    let mut groups: BTreeMap<K, Vec<&str>> = BTreeMap::new();
    for status in statuses.filter(|status| status.phase != Phase::Retired) {
        if let Some(value) = value_of(status) {
            groups.entry(value).or_default().push(&status.name);
        }
    }
    groups.values_mut().for_each(|names| names.sort_unstable());
    groups
}

/// `None` if all agree.
fn disagreement<K: std::fmt::Display>(groups: BTreeMap<K, Vec<&str>>) -> Option<String> {
    let parts: Vec<String> = groups
        .iter()
        .map(|(value, names)| format!("{value} on {}", listed(names)))
        .collect();
    (parts.len() > 1).then(|| parts.join("; "))
}

/// `None` unless the nodes are in more than one cluster.
pub fn second_cluster<'a>(statuses: impl Iterator<Item = &'a Status>) -> Option<String> {
    let clusters = disagreement(names_by(statuses, |status| status.cluster_id))?;
    Some(format!("the nodes are in different clusters: {clusters}"))
}

fn drift(survey: &Survey) -> Option<String> {
    let configs = disagreement(names_by(survey.statuses(), |status| status.config_hash))?;
    Some(format!("the nodes have different configs: {configs}"))
}

fn different_images(survey: &Survey) -> Option<String> {
    let image_of = |status: &Status| Some(status.slots.as_ref()?.running.id);
    let images = disagreement(names_by(survey.statuses(), image_of))?;
    Some(format!("the nodes run different images: {images}"))
}

fn member_problem(node: &Node) -> Option<String> {
    let (name, status) = (node.name(), node.status());
    if let Some(blocker) = &status.blocker {
        return Some(format!("{name}: {}: {}", blocker.code, blocker.message));
    }
    match status.config_uptake.as_ref()? {
        Uptake::Passed => None,
        Uptake::Pending => Some(format!("{name} has yet to take up its config")),
        Uptake::OnTrial => Some(format!("{name} has its config on trial")),
        Uptake::Failed { reason } => Some(format!("{name} cannot take up its config: {reason}")),
    }
}

/// A change that is pending shows among the cluster's problems.
fn kubernetes_problem(node: &Node) -> Option<String> {
    let status = node.status();
    let blocker = status.kubernetes.as_ref()?.blocker.as_ref()?;
    let is_told = status.blocker.is_none() && status.cluster_blocker.as_ref() == Some(blocker);
    (!is_told).then(|| format!("{}: {}: {}", node.name(), blocker.code, blocker.message))
}

/// What the healthy members say of the cluster, once each.
fn cluster_problems(survey: &Survey) -> Vec<String> {
    let mut problems = Vec::new();
    for status in members(survey).map(Node::status) {
        if status.blocker.is_some() {
            continue;
        }
        let blockers = status.cluster_blocker.iter();
        let blockers = blockers.map(|blocker| format!("{}: {}", blocker.code, blocker.message));
        let alarms = status
            .alarms
            .iter()
            .map(|alarm| format!("the {alarm} alarm is raised"));
        for problem in blockers.chain(alarms) {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
    }
    problems
}

/// Between healthy members only: the ports of one that is down are closed for a known reason.
fn closed_ports(survey: &Survey) -> Vec<String> {
    let healthy = || members(survey).filter(|node| node.status().blocker.is_none());
    let mut problems = Vec::new();
    for from in healthy() {
        for port in &from.reply.closed_ports {
            let is_target = |node: &&Node| node.status().member_id == Some(MemberId(port.member));
            if let Some(to) = healthy().find(is_target) {
                problems.push(format!(
                    "{} cannot connect to {} at {}: {}",
                    from.name(),
                    to.name(),
                    port.endpoint,
                    port.cause
                ));
            }
        }
    }
    problems
}

fn wrong_size(survey: &Survey) -> Option<String> {
    let voters = members(survey).count();
    if voters == 0 {
        let blocker = survey.statuses().find_map(|status| status.blocker.as_ref());
        return Some(match blocker {
            Some(blocker) => format!("there is no cluster: {}: {}", blocker.code, blocker.message),
            None => "there is no cluster".to_owned(),
        });
    }
    let mut sizes = members(survey).filter_map(|node| node.status().size);
    let size = sizes.find(|size| *size != voters)?;
    Some(format!(
        "the cluster has {voters} voters, and the config asks for {size}"
    ))
}

/// A warning that several nodes share is given once.
fn warnings(survey: &Survey) -> Vec<String> {
    let mut names: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in &survey.nodes {
        let status = node.status();
        for warning in &status.warnings {
            names.entry(warning).or_default().push(node.name());
        }
        if status.member_id.is_some() && status.config_uptake.is_none() {
            let unchecked =
                "an agent of an earlier release, whose config and ports are not checked";
            names.entry(unchecked).or_default().push(node.name());
        }
    }
    names.values_mut().for_each(|names| names.sort_unstable());
    let notes = names
        .iter()
        .map(|(warning, names)| format!("{}: {warning}", listed(names)));
    notes.collect()
}

fn good_news(survey: &Survey) -> String {
    let cluster = members(survey).find_map(|node| node.status().cluster_id);
    let counted = |count: usize, noun: &str| match count {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    };
    let spares = survey
        .statuses()
        .filter(|status| status.phase == Phase::Standby);
    format!(
        "healthy: cluster {} has {} and {}",
        cluster.unwrap_or_default(),
        counted(members(survey).count(), "voter"),
        counted(spares.count(), "spare")
    )
}

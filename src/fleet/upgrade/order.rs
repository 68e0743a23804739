//! Where each node stands with an image, and which gets it next. Pure.

use crate::{
    bundle::Description,
    fleet::survey::{Node, Survey},
    model::{Code, Token, Version},
    status::Status,
};

/// Where one node stands with the image.
pub(super) enum Standing {
    /// It runs another image, and is at rest.
    Behind,
    /// It reboots, starts or is on trial.
    OnItsWay(String),
    /// It has the image for good, and does not serve yet.
    Unwell(String),
    /// It has the image for good, and its etcd does not run on it.
    Broken(String),
    Done,
}

/// A node's place in the order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// The image must not go to another node instead.
    FellBack,
    /// No healthy member reboots before this one is well, and the image may be its cure.
    Unwell,
    Follower,
    /// It comes late so that leadership moves only once.
    Leader,
    /// Its etcd raises the cluster's version, so it gets no trial.
    NoWayBack,
    /// It runs no etcd, so its trial proves little.
    NoMember,
}

pub(super) fn standing(status: &Status, image: Token) -> Standing {
    let Some(slots) = &status.slots else {
        return Standing::OnItsWay("its agent is starting".to_owned());
    };
    let trouble = status.member_id.and(status.blocker.as_ref());
    match trouble {
        _ if slots.armed => Standing::OnItsWay("rebooting".to_owned()),
        Some(blocker) if slots.on_trial => {
            Standing::OnItsWay(format!("on trial: {}", blocker.message))
        }
        None if slots.on_trial => {
            let kubernetes = status.kubernetes.as_ref();
            Standing::OnItsWay(
                match kubernetes.and_then(|kubernetes| kubernetes.blocker.as_ref()) {
                    Some(blocker) => format!("on trial: {}", blocker.message),
                    None => "on trial".to_owned(),
                },
            )
        }
        _ if slots.running.id != image => Standing::Behind,
        Some(blocker) if blocker.code == Code::EtcdFailed => {
            Standing::Broken(blocker.message.clone())
        }
        Some(blocker) => Standing::Unwell(blocker.message.clone()),
        None => Standing::Done,
    }
}

fn rank(survey: &Survey, status: &Status, image: &Description) -> Rank {
    let fell_back = status.slots.as_ref().and_then(|it| it.fell_back.as_ref());
    if status.blocker.is_none() && is_last_on_older_etcd(survey, status, image) {
        Rank::NoWayBack
    } else if fell_back.is_some_and(|fell_back| fell_back.image == Some(image.id)) {
        Rank::FellBack
    } else if status.member_id.is_none() {
        Rank::NoMember
    } else if status.blocker.is_some() {
        Rank::Unwell
    } else if status.leader == status.member_id {
        Rank::Leader
    } else {
        Rank::Follower
    }
}

fn is_last_on_older_etcd(survey: &Survey, status: &Status, image: &Description) -> bool {
    let is_older = |status: &&Status| {
        let version = status.etcd_version.as_deref().and_then(Version::parse);
        status.member_id.is_some() && version.is_some_and(|it| it.release < image.etcd.release)
    };
    let older = survey.statuses().filter(is_older);
    older.map(|status| status.node_id).eq([status.node_id])
}

/// The nodes that run another image, in the order in which they get this one.
pub fn queue<'a>(survey: &'a Survey, image: &Description) -> Vec<&'a Node> {
    let is_behind = |node: &&Node| matches!(standing(node.status(), image.id), Standing::Behind);
    let mut queue: Vec<&Node> = survey.nodes.iter().filter(is_behind).collect();
    queue.sort_by_key(|node| (rank(survey, node.status(), image), node.name()));
    queue
}

//! Moves every node to one image, a node at a time, and stops at the first that falls back.

use std::{io, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::{
    job::{self, JobError, Progress},
    survey::{Fleet, Node, Survey},
    verdict::second_cluster,
};
use crate::{
    bundle::{Bundle, Description, Source},
    config::Outbound,
    model::{Code, NodeId, Token},
    status::{SlotsStatus, Status},
};

const POLL: Duration = Duration::from_millis(500);
/// Two boots through a server's firmware, and a trial between them.
const SILENCE_LIMIT: Duration = Duration::from_secs(45 * 60);
/// A node may refuse to reboot for a moment after another has come back.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(20);

/// Where one node stands with the image.
enum Standing {
    /// It runs another image, and is at rest.
    Behind,
    Waiting(String),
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
    /// It runs no etcd, so its trial proves little.
    NoMember,
}

fn standing(status: &Status, image: Token) -> Standing {
    let Some(slots) = &status.slots else {
        return Standing::Waiting("its agent is starting".to_owned());
    };
    let trouble = status.member_id.and(status.blocker.as_ref());
    match trouble {
        _ if slots.armed => Standing::Waiting("rebooting".to_owned()),
        Some(blocker) if slots.on_trial => {
            Standing::Waiting(format!("on trial: {}", blocker.message))
        }
        None if slots.on_trial => Standing::Waiting("on trial".to_owned()),
        _ if slots.running.id != image => Standing::Behind,
        Some(blocker) if blocker.code == Code::EtcdFailed => {
            Standing::Broken(blocker.message.clone())
        }
        Some(blocker) => Standing::Waiting(blocker.message.clone()),
        None => Standing::Done,
    }
}

fn rank(status: &Status, image: Token) -> Rank {
    let fell_back = status.slots.as_ref().and_then(|it| it.fell_back.as_ref());
    if fell_back.is_some_and(|fell_back| fell_back.image == Some(image)) {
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

/// The nodes that run another image, in the order in which they get this one.
pub fn queue(survey: &Survey, image: Token) -> Vec<&Node> {
    let is_behind = |node: &&Node| matches!(standing(node.status(), image), Standing::Behind);
    let mut queue: Vec<&Node> = survey.nodes.iter().filter(is_behind).collect();
    queue.sort_by_key(|node| (rank(node.status(), image), node.name()));
    queue
}

fn slots_of(node: &Node) -> Result<&SlotsStatus, JobError> {
    let status = node.status();
    let reason = match &status.no_slots {
        Some(reason) => reason,
        None if status.config_hash.is_none() && status.advertised.is_empty() => {
            "its agent has no config yet, or is starting"
        }
        None => {
            "its agent is of an earlier release. \
             A disk of the image gains slots with `quorumd convert`"
        }
    };
    status.slots.as_ref().ok_or_else(|| JobError::NoSlots {
        node: node.name().to_owned(),
        reason: reason.to_owned(),
    })
}

/// Has every node check the bundle's head, then checks the rest here, and changes nothing.
pub async fn rehearse(survey: &Survey, source: &Source) -> Result<Description, JobError> {
    let bundle = Bundle::read(source.open(&Outbound::default()).await?).await?;
    let manifest = bundle.head.unverified()?;

    job::check_reached(survey)?;
    if let Some(clusters) = second_cluster(survey.statuses()) {
        return Err(JobError::TwoClusters(clusters));
    }
    for node in &survey.nodes {
        slots_of(node)?;
    }
    let behind = queue(survey, manifest.image.id);
    if !behind.is_empty() {
        let checks = behind
            .iter()
            .map(|node| job::call(node, node.connection.check_bundle(&bundle.head)));
        try_join_all(checks).await?;
        bundle.unpack(&manifest, &mut io::sink()).await?;
    }
    Ok(manifest.image)
}

pub struct Upgrade<'a> {
    pub fleet: &'a mut Fleet,
    pub progress: &'a mut dyn Progress,
    /// The latest.
    pub survey: Survey,
    pub source: &'a Source,
    pub image: Token,
}

impl Upgrade<'_> {
    /// Returns once every node has passed on the image.
    pub async fn run(&mut self) -> Result<(), JobError> {
        match self.carry_out().await {
            Ok(()) => {
                job::let_settle(self.fleet).await;
                Ok(())
            }
            Err(error) => Err(error.leaving(self.state())),
        }
    }

    async fn carry_out(&mut self) -> Result<(), JobError> {
        let nodes: Vec<NodeId> = self.survey.statuses().map(|it| it.node_id).collect();
        // An earlier run may have left a node on its way.
        for node in &nodes {
            self.await_rest(*node, false).await?;
        }
        while let Some(node) = queue(&self.survey, self.image).first() {
            let (id, name) = (node.status().node_id, node.name().to_owned());
            self.progress
                .note(&format!("{name}: writing the idle slot"));
            let pieces = self.source.open(&Outbound::default()).await?;
            let written = node.connection.write_slot(pieces).await;
            written.map_err(|cause| JobError::of_call(node, cause))?;

            self.reboot(id).await?;
            self.await_rest(id, true).await?;
            self.progress.note(&format!("{name}: done"));
        }
        // A node that is silent now was in no queue.
        for node in &nodes {
            self.await_rest(*node, true).await?;
        }
        Ok(())
    }

    async fn reboot(&mut self, id: NodeId) -> Result<(), JobError> {
        let Some(node) = self.survey.node(id) else {
            return Ok(());
        };
        let name = node.name();
        let started = Instant::now();
        loop {
            match node.connection.boot_slot(self.image).await {
                Ok(outcome) => self.progress.note(&format!("{name}: {}", outcome.message)),
                Err(error) if error.is_refusal() && started.elapsed() < REFUSAL_PATIENCE => {
                    self.progress.waiting(&format!("{name}: {error}"));
                    sleep(POLL).await;
                    continue;
                }
                Err(error) if error.is_refusal() => return Err(JobError::of_call(node, error)),
                // The reboot may have cut off the answer, so the node's status has to tell.
                Err(_) => {}
            }
            return Ok(());
        }
    }

    /// Waits while the node reboots or is on trial. `is_due` says that it has been given the image.
    async fn await_rest(&mut self, id: NodeId, mut is_due: bool) -> Result<(), JobError> {
        let mut name = self.survey.node(id).map(|node| node.name().to_owned());
        let mut last_heard = Instant::now();
        let mut is_current = !is_due;
        loop {
            if !is_current {
                self.survey = self.fleet.survey().await;
            }
            is_current = false;
            let found = self.survey.node(id);
            name = name.or(found.map(|node| node.name().to_owned()));
            let node = name.clone().unwrap_or_else(|| format!("the node {id}"));
            let slots = found.and_then(|node| node.status().slots.as_ref());

            let awaited = match found.map(|node| standing(node.status(), self.image)) {
                Some(Standing::Done) => return Ok(()),
                Some(Standing::Behind) if is_due => return Err(fall_back(node, slots)),
                Some(Standing::Behind) => return Ok(()),
                Some(Standing::Broken(reason)) => {
                    return Err(JobError::NoWayBack { node, reason });
                }
                Some(Standing::Waiting(reason)) => format!("{node}: {reason}"),
                None => format!("{node}: no answer"),
            };
            if let Some(slots) = slots.filter(|slots| slots.on_trial) {
                is_due |= slots.running.id == self.image;
                // Its watchdog bounds a trial, however long the soak is.
                last_heard = Instant::now();
            }
            if last_heard.elapsed() > SILENCE_LIMIT {
                let limit = SILENCE_LIMIT;
                return Err(JobError::Stalled { limit, awaited });
            }
            self.progress.waiting(&awaited);
            sleep(POLL).await;
        }
    }

    fn state(&self) -> String {
        let has_it = |node: &Node| {
            let slots = node.status().slots.as_ref();
            slots.is_some_and(|slots| slots.running.id == self.image)
        };
        let state = job::who_has_what(&self.survey, "image", has_it);
        format!("{state} To go on, run the command again.")
    }
}

fn fall_back(node: String, slots: Option<&SlotsStatus>) -> JobError {
    let reason = match slots.and_then(|slots| slots.fell_back.as_ref()) {
        Some(fell_back) => fell_back.reason.clone(),
        None => "it did not reboot".to_owned(),
    };
    JobError::FellBack { node, reason }
}

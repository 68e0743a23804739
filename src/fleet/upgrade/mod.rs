//! Moves every node to one image, a node at a time, and stops at the first that falls back.

mod order;

use std::{io, time::Duration};

use futures_util::future::try_join_all;
pub use order::queue;
use order::{Standing, standing};
use tokio::time::{Instant, sleep, timeout};

use super::{
    job::{self, JobError, Progress},
    survey::{Fleet, Node, Survey},
    verdict::second_cluster,
};
use crate::{
    bundle::{Bundle, Description, Source},
    config::Outbound,
    model::NodeId,
    status::SlotsStatus,
};

const POLL: Duration = Duration::from_millis(500);
/// For each of a node's upload and its return. That may take two boots through a server's firmware,
/// and a trial between them.
const STALL_LIMIT: Duration = Duration::from_secs(45 * 60);
/// A node may refuse to reboot for a moment after another has come back.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(20);

/// What a wait for one node ends with.
#[derive(PartialEq)]
enum Goal {
    /// It is no longer on its way.
    AtRest,
    ServingOrBehind,
    /// It has been given the image, so being behind means that it has fallen back.
    Serving,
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
    let behind = queue(survey, &manifest.image);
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
    pub image: &'a Description,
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
            self.await_node(*node, Goal::AtRest).await?;
        }
        loop {
            while let Some(node) = queue(&self.survey, self.image).first() {
                let id = node.status().node_id;
                self.upgrade_node(id).await?;
            }
            // A node that has missed a survey was in no queue.
            for node in &nodes {
                self.await_node(*node, Goal::ServingOrBehind).await?;
            }
            if queue(&self.survey, self.image).is_empty() {
                return Ok(());
            }
        }
    }

    async fn upgrade_node(&mut self, id: NodeId) -> Result<(), JobError> {
        let Some(node) = self.survey.node(id) else {
            return Ok(());
        };
        let name = node.name().to_owned();
        let writing = format!("{name}: writing the idle slot");
        self.progress.note(&writing);
        let pieces = self.source.open(&Outbound::default()).await?;
        let Ok(written) = timeout(STALL_LIMIT, node.connection.write_slot(pieces)).await else {
            return Err(stalled(writing));
        };
        written.map_err(|cause| JobError::of_call(node, cause))?;

        self.reboot(id).await?;
        self.await_node(id, Goal::Serving).await?;
        self.progress.note(&format!("{name}: done"));
        Ok(())
    }

    async fn reboot(&mut self, id: NodeId) -> Result<(), JobError> {
        let Some(node) = self.survey.node(id) else {
            return Ok(());
        };
        let name = node.name();
        let started = Instant::now();
        loop {
            match node.connection.boot_slot(self.image.id).await {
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

    async fn await_node(&mut self, id: NodeId, mut goal: Goal) -> Result<(), JobError> {
        let mut name = format!("the node {id}");
        let started = Instant::now();
        loop {
            if let Some(node) = self.survey.node(id) {
                name = node.name().to_owned();
            }
            self.survey = self.fleet.survey().await;
            let status = self.survey.node(id).map(Node::status);
            let slots = status.and_then(|status| status.slots.as_ref());

            let reason = match status.map(|status| standing(status, self.image.id)) {
                Some(Standing::Done) => return Ok(()),
                Some(Standing::Behind) if goal == Goal::Serving => {
                    return Err(fall_back(name, slots));
                }
                Some(Standing::Behind) => return Ok(()),
                Some(Standing::Broken(reason)) => {
                    return Err(JobError::NoWayBack { node: name, reason });
                }
                // Another member may have to be cured first.
                Some(Standing::Unwell(_)) if goal == Goal::AtRest => return Ok(()),
                Some(Standing::OnItsWay(reason) | Standing::Unwell(reason)) => reason,
                None => "no answer".to_owned(),
            };
            if slots.is_some_and(|slots| slots.on_trial && slots.running.id == self.image.id) {
                goal = Goal::Serving;
            }
            let awaited = format!("{name}: {reason}");
            if started.elapsed() > STALL_LIMIT {
                return Err(stalled(awaited));
            }
            self.progress.waiting(&awaited);
            sleep(POLL).await;
        }
    }

    fn state(&self) -> String {
        let has_it = |node: &Node| {
            let slots = node.status().slots.as_ref();
            slots.is_some_and(|slots| slots.running.id == self.image.id)
        };
        let state = job::who_has_what(&self.survey, "image", has_it);
        format!("{state} To go on, run the command again.")
    }
}

fn stalled(awaited: String) -> JobError {
    let limit = STALL_LIMIT;
    JobError::Stalled { limit, awaited }
}

fn fall_back(node: String, slots: Option<&SlotsStatus>) -> JobError {
    let reason = match slots.and_then(|slots| slots.fell_back.as_ref()) {
        Some(fell_back) => fell_back.reason.clone(),
        None => "it did not reboot".to_owned(),
    };
    JobError::FellBack { node, reason }
}

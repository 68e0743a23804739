//! This node: its address, its etcd, its setups, and what an operator asks of it.

use std::net::IpAddr;

use super::Context;
use crate::model::{
    Blocker, Code, Data, EtcdView, Image, Launch, Moment, Operation, Origin, Peer, Placement,
    Probe, Process, Rebuff, Recovery, Roster, Setup, Stop, Token,
};

impl<'a> Context<'a> {
    pub fn placement(&self) -> Result<&'a Placement, Blocker> {
        self.seen.local.placement.as_ref().map_err(Blocker::clone)
    }

    /// The placement, provided that nothing on this node keeps etcd from starting.
    pub fn fit_to_start(&self) -> Result<&'a Placement, Blocker> {
        let placement = self.placement()?;
        match &self.seen.local.fault {
            Some(fault) => Err(fault.clone()),
            None => Ok(placement),
        }
    }

    /// Whether a recovery has left its data, and the state that went with it cannot be read.
    pub fn has_lost_a_recovery(&self) -> bool {
        let local = &self.seen.local;
        local.state_damage.is_some() && !matches!(local.staged, Data::Empty | Data::Partial)
    }

    pub fn advertised(&self) -> &'a [IpAddr] {
        match &self.seen.local.placement {
            Ok(placement) => &placement.advertised,
            Err(_) => &[],
        }
    }

    /// What the running etcd was started with, and when.
    pub fn running(&self) -> Option<(&'a Launch, Moment)> {
        match &self.seen.local.process {
            Process::Running { launch, since } => Some((launch, *since)),
            Process::Stopped { .. } => None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.running().is_some()
    }

    /// Whether the agent stopped the last etcd, and has yet to start the next.
    pub fn was_stopped(&self) -> bool {
        matches!(self.seen.local.last_stop, Some(Stop::Planned(_)))
    }

    /// Whether a pause or a fence keeps this node's etcd stopped.
    pub fn is_suspended(&self) -> bool {
        let membership = self.stored.role.membership();
        membership.is_some_and(|own| own.pause.is_some() || own.fence.is_some())
    }

    pub fn etcd_failed(&self) -> Option<Blocker> {
        let failure = self.seen.local.last_failure.as_ref()?;
        let message = format!("etcd stopped: {failure}");
        let hint = "etcd is started again after a pause. Its log is /var/log/quorumd/etcd.log.";
        Some(Blocker::new(Code::EtcdFailed, message, hint))
    }

    /// The installed binary with the config's settings.
    pub fn wanted(&self) -> Result<&'a Setup, Blocker> {
        self.seen.local.wanted.as_ref().map_err(Blocker::clone)
    }

    /// The setup that last served on this node.
    pub fn kept(&self) -> Option<&'a Setup> {
        self.stored.rollout.kept.as_ref()
    }

    /// The running etcd's launch, until its trial has passed.
    pub fn on_trial(&self) -> Option<&'a Launch> {
        let (launch, _) = self.running()?;
        (launch.trial.is_some() && self.kept() != Some(&launch.setup)).then_some(launch)
    }

    /// The setup that this member has on trial, or has stopped for.
    pub fn own_trial(&self) -> Option<Token> {
        match self.seen.local.last_stop {
            Some(Stop::Planned(Some(permit))) => Some(permit.setup),
            _ => self.on_trial().map(|launch| launch.setup.id()),
        }
    }

    /// The running image, until its slot is the good one.
    pub fn image_on_trial(&self) -> Option<Image> {
        let slots = self.seen.local.slots?;
        slots.boot.deadline().map(|_| slots.running)
    }

    /// The ID of the image that an operator has asked this node to boot.
    pub fn image_to_try(&self) -> Option<Token> {
        match self.seen.request?.operation {
            Operation::BootIdle(image) => Some(image),
            _ => None,
        }
    }

    /// The setup whose timers and quota are in force here.
    pub fn setup_in_force(&self) -> Option<&'a Setup> {
        // The setup of an adopted etcd may be blank.
        if let Some((launch, _)) = self.running()
            && launch.setup != Setup::default()
        {
            return Some(&launch.setup);
        }
        self.kept().or(self.seen.local.wanted.as_ref().ok())
    }

    /// This node's own etcd, as long as the results are about the process that runs now.
    pub fn own(&self) -> Option<&'a Peer> {
        let (_, started) = self.running()?;
        let peers = &self.seen.peers;
        let own = peers.iter().find(|peer| peer.origin == Origin::Own)?;
        let is_stale = answered_before(own.etcd.as_ref(), started)
            || answered_before(own.raft.as_ref(), started);
        if is_stale { None } else { Some(own) }
    }

    /// The running etcd's answer on its client port, with or without a quorum.
    pub fn own_view(&self) -> Option<&'a EtcdView> {
        self.own()?.etcd_view()
    }

    /// The roster from this node's own etcd, while that serves.
    pub fn own_roster(&self) -> Option<&'a Roster> {
        let own = self.own()?;
        // A member that is about to be defragmented may still answer, and nobody may count on it.
        if self.seen.local.defragmenting || !own.etcd_asked_since(self.recently()) {
            return None;
        }
        own.roster()
            .filter(|roster| Some(roster.cluster) == self.stored.role.cluster())
    }

    /// How the running etcd has turned this agent away, if it has.
    pub fn own_rebuff(&self) -> Option<Rebuff> {
        let (_, started) = self.running()?;
        let own = self.own()?;
        if !own.etcd_asked_since(started.max(self.recently())) {
            return None;
        }
        own.client_rebuff()
    }

    /// Whether this node's etcd took its latest linearizable read as far as the agent is allowed to
    /// go.
    pub fn is_answered(&self) -> bool {
        self.own_roster().is_some() || self.own_rebuff() == Some(Rebuff::Denied)
    }

    pub fn is_asked(&self, operation: Operation) -> bool {
        self.seen
            .request
            .is_some_and(|request| request.operation == operation)
    }

    /// Whether an operator, or the cloud, wants this node's member out of the cluster.
    pub fn is_leaving(&self) -> bool {
        self.seen.local.is_terminating
            || self.is_asked(Operation::Leave)
            || self.is_asked(Operation::Vacate)
    }

    /// The recovery that an operator waits for, unless it is a dry run.
    pub fn recovery(&self) -> Option<Recovery> {
        match self.seen.request?.operation {
            Operation::Recover(recovery) if !recovery.is_dry_run => Some(recovery),
            _ => None,
        }
    }
}

fn answered_before<T>(probe: Option<&Probe<T>>, moment: Moment) -> bool {
    probe.is_some_and(|probe| probe.result.is_ok() && probe.asked < moment)
}

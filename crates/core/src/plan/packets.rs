//! A path that carries small packets and drops large ones looks like any other silence. Where the
//! probes have found one, people are told.

use super::context::Context;
use crate::model::{Blocker, Code, listed};

const LOWER_THE_MTU: &str =
    "Lower the MTU of the nodes' links to what the network carries, or let ICMP through.";

fn finding(context: &Context) -> Option<String> {
    let lossy = context.others().filter(|peer| peer.loses_large_packets);
    let hosts = listed(lossy.map(|peer| peer.address));
    if hosts.is_empty() {
        return None;
    }
    Some(format!(
        "packets to {hosts} pass while they are small, and vanish at full size"
    ))
}

pub(super) fn warning(context: &Context) -> Option<String> {
    Some(format!("{}. {LOWER_THE_MTU}", finding(context)?))
}

/// Gives the true remedy for any wait that lost packets can cause.
pub(super) fn with_hint(context: &Context, mut blocker: Blocker) -> Blocker {
    let may_be_caused = matches!(
        blocker.code,
        Code::Discovering
            | Code::PeersUnreachable
            | Code::Agreeing
            | Code::ClusterExists
            | Code::NoQuorum
            | Code::Starting
            | Code::EtcdFailed
            | Code::CatchingUp
            | Code::Changing
            | Code::Queued
            | Code::QuorumAtRisk
    );
    if may_be_caused && let Some(finding) = finding(context) {
        blocker.hint = format!("The {finding}. {LOWER_THE_MTU}");
    }
    blocker
}

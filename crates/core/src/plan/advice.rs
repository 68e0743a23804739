//! What an operator is advised to do, where several rules give the same advice.

use crate::model::{Cause, Failure};

pub(super) const CHOOSE_CLUSTER: &str =
    "Decide which one holds your data, and reset the other's nodes.";
pub(super) const MAKE_ROOM: &str =
    "Delete keys and compact, or raise quota-backend-bytes, until the alarm is disarmed.";
pub(super) const MEND_CORRUPTION: &str =
    "Reset that member, then run `talosctl etcd alarm disarm`. quorumd never clears this alarm.";
pub(super) const SAME_CAS: &str = "Give every node the same CAs, and check their clocks.";

/// What to do about a host that gave no useful answer.
pub(super) fn for_failure(failure: &Failure) -> &'static str {
    match failure.cause {
        Cause::UnknownCa | Cause::CertificateRejected => SAME_CAS,
        Cause::Expired | Cause::NotYetValid => "Check the clocks of both nodes.",
        Cause::NameMismatch => {
            "Its certificate must cover the address or the name that discovery gives."
        }
        Cause::Tls => {
            "Check that both nodes have the same CAs, and that etcd's TLS flags admit the agent."
        }
        Cause::Denied => {
            "That cluster has etcd's authentication on. \
             Give this node's name a user with the role root."
        }
        Cause::UnreadableReport => "Give every node the same release of quorumd.",
        Cause::Maintenance => "Give that node its config.",
        Cause::NoLeader | Cause::Learner => "Bring back a majority of that cluster's voters.",
        _ => {
            "Start those nodes, open TCP ports 2379, 2380 and 50000 between them, \
             or correct the discovery list."
        }
    }
}

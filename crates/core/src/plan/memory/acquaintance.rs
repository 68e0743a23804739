//! What is remembered of a cluster that this node might join.

use crate::model::Moment;

#[derive(Clone, Debug)]
pub(in crate::plan) struct Acquaintance {
    /// Since when it has answered.
    pub since: Moment,
    /// Since when it has answered and the cluster that this node knows has not.
    pub alone_since: Option<Moment>,
    /// `None` if this node may join it.
    pub reservation: Option<Reservation>,
}

/// Why a cluster that answers may be a neighbour's, with the same CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::plan) enum Reservation {
    /// Nothing in this node's config leads to it.
    Unlisted,
    /// Its voters have yet to say what it is called.
    Unvetted,
    /// Its voters go by this name, and none has had this node's.
    OtherName(String),
    /// This node knows another cluster, and has only just met this one.
    Unfamiliar,
}

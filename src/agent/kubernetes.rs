//! All that the loop has to do with Kubernetes: it says how things stand, and passes on what it
//! hears.

use std::sync::Arc;

use super::{Agent, refresh::certified_addresses};
use crate::{
    kubernetes::{Place, Situation, Summary},
    plan::Uptake,
};

impl Agent {
    pub(super) fn publish_situation(&self) {
        let Some(credentials) = self.outputs.credentials.borrow().clone() else {
            return;
        };
        let stored = self.store.stored();
        let membership = stored.role.membership();
        let members = self.outlook.members.iter().map(|(member, _)| member);
        let (own, other_voters): (Vec<_>, Vec<_>) = members
            .filter(|member| !member.learner)
            .cloned()
            .partition(|voter| membership.is_some_and(|own| own.member == voter.id));

        let config = &self.settings.config;
        let held = self.network.addresses.borrow();
        let situation = Situation {
            config: config.clone(),
            is_repeat: self.settings.is_repeat,
            credentials,
            place: Place {
                node: stored.node,
                names: self.settings.names.clone(),
                advertised: self.network.advertised.clone(),
                addresses: certified_addresses(&held, config).collect(),
                cluster: membership.map(|own| own.cluster),
                etcd_serves: !own.is_empty() && self.outlook.leader.is_some(),
                other_voters,
            },
        };
        if self.outputs.situation.borrow().as_deref() != Some(&situation) {
            self.outputs
                .situation
                .send_replace(Some(Arc::new(situation)));
        }
    }

    pub(super) fn kubernetes(&self) -> Summary {
        let membership = self.store.stored().role.membership();
        let summary = self.inputs.kubernetes.borrow();
        summary.as_of(&self.settings.config, membership.map(|own| own.cluster))
    }

    /// How far the whole node has taken up its config. A failure of either counts before a wait.
    pub(super) fn uptake(&self) -> Uptake {
        let of_kubernetes = match self.kubernetes().standing.uptake {
            // A config that holds only for a time has to be confirmed by then, for etcd's sake.
            _ if self.offers.tentative.is_some() => Uptake::Passed,
            // An earlier config's failure must not undo a change to etcd.
            Uptake::Failed { .. } if self.settings.inherits_kubernetes => Uptake::Passed,
            uptake => uptake,
        };
        match (&self.outlook.uptake, of_kubernetes) {
            (Uptake::Passed, of_kubernetes) => of_kubernetes,
            (Uptake::Pending | Uptake::OnTrial, failed @ Uptake::Failed { .. }) => failed,
            (of_etcd, _) => of_etcd.clone(),
        }
    }
}

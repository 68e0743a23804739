//! Stops etcd when the agent ends, after handing over leadership if this member leads.

use std::time::Duration;

use tokio::time::timeout;

use super::{
    Agent,
    channels::OWN_ETCD,
    disk_work::DiskStep,
    local_etcd::{STALLED_GRACE, VOTER_GRACE},
    probe::Pace,
};
use crate::{
    etcd,
    model::{MemberId, Origin, Peer},
    plan::Call,
};

const TRANSFEREE_PATIENCE: Duration = Duration::from_secs(2);
const STEP_PATIENCE: Duration = Duration::from_secs(5);

impl Agent {
    pub(super) async fn shut_down(&mut self) {
        self.outputs.is_stopping.send_replace(true);
        if let Some(pending) = &mut self.pending {
            pending.recovering = None;
        }
        // A reset must not erase files that a step or an etcd has yet to write.
        let erases = self
            .power_action
            .is_some_and(|action| action.erase.is_some());
        let patience = if erases { Duration::MAX } else { STEP_PATIENCE };
        if self.disk_step.is_some() {
            let ended = DiskStep::ended(&mut self.disk_step);
            timeout(patience, ended).await.ok();
        }
        // An etcd that was being started has to be stopped too.
        self.finish_disk_step().await;
        let grace = if self.outputs.reports_serving() {
            VOTER_GRACE
        } else {
            STALLED_GRACE
        };
        // If this fails, etcd tries a hand-over of its own as it stops.
        if let Some(transferee) = self.find_transferee().await
            && let Some(own) = self.network.probes.etcd(OWN_ETCD)
            && etcd::perform(&own, &Call::HandOver(transferee))
                .await
                .is_ok()
        {
            tracing::info!(successor = %transferee, "handed over leadership");
        }
        // Short of a reset, an etcd that no kill ends is left to the init system.
        if self.stop_etcd(grace, None).await.is_err() && erases {
            self.etcd.process.ended().await;
        }
        tracing::info!("stopped");
    }

    /// A leader asks the other voters anew, since an idle one has gone by their agents' reports.
    async fn find_transferee(&mut self) -> Option<MemberId> {
        let own = self.store.stored().role.membership()?.member;
        if self.outlook.leader != Some(own) || self.outlook.members.len() == 1 {
            return None;
        }
        let asked = self.clock.now();
        self.network.probes.set_pace(Pace::BRISK);
        self.network.probes.poke_all();

        let has_served = |peer: &Peer| {
            peer.origin != Origin::Own && peer.etcd_asked_since(asked) && peer.roster().is_some()
        };
        let first_answer = async {
            while !self.network.probes.peers().iter().any(has_served) {
                self.inputs.wake.notified().await;
            }
        };
        timeout(TRANSFEREE_PATIENCE, first_answer).await.ok();

        let refreshed = self.refresh().await?;
        let seen = self.observe(refreshed)?;
        self.planner.outlook(self.store.stored(), &seen).transferee
    }
}

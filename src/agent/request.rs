//! The operator's request that the planner is working on.

use std::time::Duration;

use tokio::sync::oneshot;

use super::recovery::Recovering;
use crate::{
    model::{Code, Moment, Observation, Operation, Request, Staging},
    plan::{Answer, Plan},
    random,
};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct PendingRequest {
    pub request: Request,
    pub reply: oneshot::Sender<Answer>,
    /// The work for it, if it asks for a recovery.
    pub recovering: Option<Recovering>,
    /// When it was received or, if later, when work for it was last under way.
    idle_since: Moment,
}

impl PendingRequest {
    pub fn new(
        operation: Operation,
        reply: oneshot::Sender<Answer>,
        now: Moment,
    ) -> PendingRequest {
        tracing::info!(ask = ?operation, "an operator's request");
        PendingRequest {
            request: Request {
                operation,
                token: random::token(),
                received: now,
            },
            reply,
            recovering: None,
            idle_since: now,
        }
    }

    /// Nobody would expect a pause that they have stopped waiting for.
    pub fn is_abandoned_pause(&self) -> bool {
        let is_pause = matches!(
            self.request.operation,
            Operation::Defragment
                | Operation::Reboot
                | Operation::BootIdle(_)
                | Operation::Pause(_)
                | Operation::Fence(_)
        );
        is_pause && self.reply.is_closed()
    }

    /// The only voter's data may take any time to reach the node that takes over.
    fn awaits_heir(&self, plan: &Plan) -> bool {
        let code = plan.blocker.as_ref().map(|blocker| blocker.code);
        plan.report.leaving
            && plan.report.serving
            && code == Some(Code::CatchingUp)
            && !self.reply.is_closed()
    }

    /// The planner's answer, or a refusal once the request has waited too long for one.
    pub fn answer_from(&mut self, seen: &Observation, plan: &Plan) -> Option<Answer> {
        if matches!(seen.local.staging, Staging::Working(_)) || self.awaits_heir(plan) {
            self.idle_since = seen.now;
        }
        if plan.answer.is_some() || seen.now.since(self.idle_since) < TIMEOUT {
            return plan.answer.clone();
        }
        let reason = match &plan.blocker {
            Some(blocker) => &blocker.message,
            None => "etcd has not agreed",
        };
        Some(Answer::Refused(format!(
            "not done after {TIMEOUT:?}: {reason}. See status before you try again."
        )))
    }
}

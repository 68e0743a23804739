//! Tells the planner when Auto Scaling is about to terminate this instance, and completes the hook
//! once the planner allows.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};

use crate::{
    agent::channels::{Latest, Wake},
    backoff::Backoff,
    cloud::Cloud,
    config::Config,
    plan::Termination,
    warnings::Warnings,
};

const SUBJECT: &str = "lifecycle";
const POLL: Duration = Duration::from_secs(5);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));

pub struct TerminationHook {
    pub cloud: Arc<Cloud>,
    pub config: Latest<Config>,
    pub is_terminating: watch::Sender<bool>,
    /// The planner's word on whether the machine may go.
    pub verdict: watch::Receiver<Option<Termination>>,
    pub wake: Wake,
    pub warnings: Warnings,
}

impl TerminationHook {
    pub async fn follow(mut self) {
        self.wait_for_notice().await;
        tracing::info!("Auto Scaling is terminating this instance");
        self.is_terminating.send_replace(true);
        self.wake.notify_one();

        self.wait_until_allowed().await;
        self.complete().await;
        tracing::info!("completed the termination hook");
        self.warnings.clear(SUBJECT);
    }

    async fn wait_for_notice(&self) {
        loop {
            match self
                .cloud
                .aws_item("autoscaling/target-lifecycle-state")
                .await
            {
                Ok(state) => {
                    self.warnings.clear(SUBJECT);
                    if state.as_deref() == Some("Terminated") {
                        return;
                    }
                }
                Err(error) => {
                    let warning = format!("the lifecycle state cannot be read at {error}");
                    self.warnings.set(SUBJECT, warning);
                }
            }
            sleep(POLL).await;
        }
    }

    async fn wait_until_allowed(&mut self) {
        // A node with no config has no member that runs, and if a config comes the node retires by
        // itself.
        while self.config.borrow().is_some() {
            let verdict = self.verdict.borrow_and_update().clone();
            match verdict {
                Some(Termination::Allowed) => return,
                Some(Termination::Waiting(reason)) => self.warn_of_delay(&reason),
                None => {}
            }
            self.verdict.changed().await.ok();
        }
    }

    async fn complete(&self) {
        let mut retries = RETRIES;
        loop {
            let config = self.config.borrow().clone();
            let aws = config
                .as_ref()
                .and_then(|config| config.quorum.discovery.aws.as_ref());
            let Err(error) = self.cloud.complete_termination(aws).await else {
                return;
            };
            self.warn_of_delay(&format!("the hook cannot be completed at {error}"));
            if let Some(pause) = error.throttled {
                retries.raise_to(pause);
            }
            sleep(retries.next_pause()).await;
        }
    }

    fn warn_of_delay(&self, reason: &str) {
        let warning = format!("Auto Scaling is terminating this instance; {reason}");
        self.warnings.set(SUBJECT, warning);
    }
}

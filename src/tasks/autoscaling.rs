//! Tells the planner when Auto Scaling is about to terminate this instance, and completes the hook once the planner allows.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::agent::Handle;
use crate::plan::Termination;

const SUBJECT: &str = "lifecycle";
const POLL: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub async fn follow(handle: Arc<Handle>) {
    let waits = |why: String| {
        handle.note_problem(
            SUBJECT,
            Some(format!("Auto Scaling is terminating this instance; {why}")),
        )
    };
    loop {
        let state = handle
            .cloud
            .aws_item("autoscaling/target-lifecycle-state")
            .await;
        handle.note_problem(
            SUBJECT,
            state
                .as_ref()
                .err()
                .map(|error| format!("the lifecycle state cannot be read at {error}")),
        );
        if state.is_ok_and(|state| state.as_deref() == Some("Terminated")) {
            break;
        }
        sleep(POLL).await;
    }
    tracing::info!("Auto Scaling is terminating this instance");
    handle.is_terminating.send_replace(true);
    handle.wake.notify_one();
    let mut progress = handle.termination.subscribe();
    // A node with no config has no member that runs, and if one comes it retires by itself.
    while handle.config.borrow().is_some() {
        let current = progress.borrow_and_update().clone();
        match current {
            Some(Termination::Allowed) => break,
            Some(Termination::Waiting(why)) => waits(why),
            None => {}
        }
        progress.changed().await.ok();
    }

    let mut pause = RETRY;
    loop {
        let aws = handle
            .config
            .borrow()
            .as_ref()
            .and_then(|config| config.quorum.aws.clone());
        let Err(error) = handle.cloud.complete_termination(aws.as_ref()).await else {
            break;
        };
        waits(format!("the hook cannot be completed at {error}"));
        pause = (pause * 2)
            .max(error.throttled.unwrap_or_default())
            .min(LONGEST_RETRY);
        sleep(pause).await;
    }
    tracing::info!("completed the termination hook");
    handle.note_problem(SUBJECT, None);
}

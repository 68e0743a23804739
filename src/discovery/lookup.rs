//! A query that is asked again and again in the background.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::Instant,
};

use super::query::{LookupResult, Query};
use crate::{cloud::Cloud, config::Config, model::Origin};

/// How long founding waits for a hint's name to resolve.
const HINT_PATIENCE: Duration = Duration::from_secs(1);

/// What a background task needs to ask its question, and to wake the agent once it has the answer.
#[derive(Clone)]
pub struct TaskContext {
    pub config: Arc<Config>,
    pub cloud: Arc<Cloud>,
    pub wake: Arc<Notify>,
}

pub struct Lookup {
    answer: Option<LookupResult>,
    /// `None` when the answer is from before the network changed.
    answered_at: Option<Instant>,
    asking_since: Option<Instant>,
    /// Where the task leaves its answer.
    result: watch::Receiver<Option<LookupResult>>,
    /// Dropping the set ends the task.
    task: JoinSet<()>,
}

impl Lookup {
    pub fn new() -> Lookup {
        Lookup {
            answer: None,
            answered_at: None,
            asking_since: None,
            result: watch::channel(None).1,
            task: JoinSet::new(),
        }
    }

    /// The last answer, however old.
    pub fn answer(&self) -> Option<LookupResult> {
        self.answer.clone()
    }

    /// Whether founding has to wait for an answer. Only a listed host is waited for without limit.
    pub fn is_pending(&self, origin: Origin) -> bool {
        let has_just_started = self
            .asking_since
            .is_some_and(|since| since.elapsed() < HINT_PATIENCE);
        self.answered_at.is_none() && (origin == Origin::Listed || has_just_started)
    }

    /// Ends the task, and makes the query due. The last answer is kept until there is a new one.
    pub fn invalidate(&mut self) {
        self.answered_at = None;
        self.asking_since = None;
        self.task = JoinSet::new();
    }

    /// Takes an answer that has arrived, and asks again if the last one is `refresh` old.
    pub fn advance(&mut self, query: Query, context: &TaskContext, refresh: Duration) {
        if self.asking_since.is_some() {
            let Some(answer) = self.result.borrow().clone() else {
                return;
            };
            self.answer = Some(answer);
            self.answered_at = Some(Instant::now());
            self.asking_since = None;
        }
        if self.answered_at.is_none_or(|at| at.elapsed() >= refresh) {
            self.start(query, context.clone());
        }
    }

    fn start(&mut self, query: Query, context: TaskContext) {
        let (sender, result) = watch::channel(None);
        self.asking_since = Some(Instant::now());
        self.result = result;
        self.task = JoinSet::new();
        self.task.spawn(async move {
            let answer = query.ask(&context.config, &context.cloud).await;
            sender.send_replace(Some(answer));
            context.wake.notify_one();
        });
    }
}

//! Gives nodes new configs, one member at a time, and takes them back if one fails its trial.

mod standing;
mod task;

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::try_join_all;
use standing::Standing;
pub use task::{Holding, Task, for_one_file};
use tokio::time::{Instant, sleep};

use super::{
    client::Use,
    job::{self, JobError, POLL, Progress},
    survey::{Fleet, Node, Survey},
    verdict::second_cluster,
};
use crate::model::{Code, NodeId, listed};

/// Time for an agent to restart, or for a lost packet.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// Beyond the soak. etcd may take minutes to open a large database.
const STALL_LIMIT: Duration = Duration::from_secs(300);
/// Nodes that get a config together may object to it until they hear that the others have it.
const TIME_TO_HEAR: Duration = Duration::from_secs(5);

/// Each node's configs, if the cluster is fit for a rollout.
pub async fn holdings(survey: &Survey) -> Result<Vec<Holding>, JobError> {
    job::check_reached(survey)?;
    if let Some(clusters) = second_cluster(survey.statuses()) {
        return Err(JobError::TwoClusters(clusters));
    }
    try_join_all(survey.nodes.iter().map(Holding::read)).await
}

/// Has every node check its config, and changes nothing.
pub async fn rehearse(survey: &Survey, tasks: &[Task]) -> Result<(), JobError> {
    let is_suspended = |node: &&Node| {
        let blocker = node.status().blocker.as_ref();
        blocker.is_some_and(|blocker| matches!(blocker.code, Code::Paused | Code::Fenced))
    };
    if tasks.iter().any(|task| task.interrupts)
        && let Some(node) = survey.nodes.iter().find(is_suspended)
    {
        return Err(JobError::Suspended(node.name().to_owned()));
    }
    try_join_all(tasks.iter().map(|task| give(survey, task, Use::Check))).await?;
    Ok(())
}

pub fn is_done(survey: &Survey, tasks: &[Task]) -> bool {
    tasks.iter().all(|task| task.is_done(survey))
}

/// Which nodes have the new config, for people.
pub fn who_has_what(survey: &Survey, has_it: impl Fn(&Node) -> bool) -> String {
    job::who_has_what(survey, "config", has_it)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    InTurn,
    /// For a cure that works only once all have it. There is no going back to what it cures.
    AllAtOnce,
}

pub struct Rollout<'a> {
    pub fleet: &'a mut Fleet,
    pub progress: &'a mut dyn Progress,
    /// The latest.
    pub survey: Survey,
}

impl Rollout<'_> {
    /// Returns once every node has passed on its config, or every node is back.
    pub async fn run(&mut self, tasks: &[Task], order: Order) -> Result<(), JobError> {
        let Err(error) = self.carry_out(tasks, order, "done").await else {
            job::let_settle(self.fleet).await;
            return Ok(());
        };
        let JobError::TrialFailed { node, .. } = &error else {
            return Err(error.leaving(self.state(tasks)));
        };
        let ways_back: Vec<Task> = tasks.iter().filter_map(Task::reversed).collect();
        if order == Order::AllAtOnce || ways_back.is_empty() {
            return Err(error.leaving(self.state(tasks)));
        }

        self.progress.note(&format!(
            "{node}: the trial failed, so every node goes back"
        ));
        if let Err(second) = self.carry_out(&ways_back, Order::InTurn, "back").await {
            let second = second.leaving(self.state(tasks));
            return Err(error.leaving(format!("Going back stopped too: {second}")));
        }
        job::let_settle(self.fleet).await;
        let mut state = "Every node is back on its last config that passed.".to_owned();
        if self.survey.nodes.iter().any(|node| is_held(tasks, node)) {
            state = format!(
                "{state} {}",
                who_has_what(&self.survey, |node| is_held(tasks, node))
            );
        }
        Err(error.leaving(state))
    }

    fn state(&self, tasks: &[Task]) -> String {
        let has_it = |node: &Node| is_held(tasks, node);
        format!(
            "{} To go on, run the command again.",
            who_has_what(&self.survey, has_it)
        )
    }

    /// `outcome` is said of each node that has passed.
    async fn carry_out(
        &mut self,
        tasks: &[Task],
        order: Order,
        outcome: &str,
    ) -> Result<(), JobError> {
        let batches = match order {
            Order::InTurn => task::batches(&self.survey, tasks),
            Order::AllAtOnce => vec![tasks.iter().collect()],
        };
        for (index, batch) in batches.iter().enumerate() {
            // The first batch gets its config twice. A node takes the repeat as a request to try
            // the config even if it has failed before.
            if index == 0 {
                self.give_each(batch, Task::first_use).await?;
            }
            self.give_each(batch, Task::first_use).await?;
            self.await_passing(batch, tasks).await?;

            let tried: Vec<&Task> = batch.iter().copied().filter(|task| task.is_tried).collect();
            self.give_each(&tried, |_| Use::Keep).await?;
            // While a config is only tried, a node does not wait for Kubernetes to take it up.
            if tried.iter().any(|task| task.config.kubernetes.is_some()) {
                self.await_passing(batch, tasks).await?;
            }
            for task in batch {
                self.progress.note(&format!("{}: {outcome}", task.name));
            }
        }
        Ok(())
    }

    async fn give_each(&self, batch: &[&Task], purpose: fn(&Task) -> Use) -> Result<(), JobError> {
        let calls = batch
            .iter()
            .map(|task| give(&self.survey, task, purpose(task)));
        try_join_all(calls).await?;
        Ok(())
    }

    /// Returns once the batch has passed, and every node of the job answers.
    async fn await_passing(&mut self, batch: &[&Task], all: &[Task]) -> Result<(), JobError> {
        let started = Instant::now();
        let mut last_heard: BTreeMap<NodeId, Instant> = BTreeMap::new();
        let mut unwell_at = started;
        let soak = batch
            .iter()
            .map(|task| task.soak())
            .max()
            .unwrap_or_default();
        // The node that a tried config cuts off may be the way to all the others.
        let cut_off = batch.iter().filter_map(|task| task.try_length()).max();

        loop {
            self.survey = self.fleet.survey().await;
            let mut awaited = None;
            for task in all {
                let is_in_batch = batch.iter().any(|own| own.node == task.node);
                let Some(node) = self.survey.node(task.node) else {
                    let silence = last_heard.get(&task.node).unwrap_or(&started).elapsed();
                    if silence > SILENCE_LIMIT + cut_off.unwrap_or_default() {
                        return Err(unreachable(&self.survey, task));
                    }
                    awaited = Some(format!("{}: no answer", task.name));
                    continue;
                };
                last_heard.insert(task.node, Instant::now());
                if !is_in_batch {
                    continue;
                }
                match standing::of(task, node.status()) {
                    Standing::Passed => {}
                    Standing::Overtaken => return Err(JobError::Overtaken(task.name.clone())),
                    Standing::Failed(reason)
                        if batch.len() == 1 || started.elapsed() > TIME_TO_HEAR =>
                    {
                        return Err(JobError::TrialFailed {
                            node: task.name.clone(),
                            reason,
                        });
                    }
                    Standing::Failed(reason) | Standing::Waiting(reason) => {
                        awaited.get_or_insert(format!("{}: {reason}", task.name));
                    }
                }
            }

            // etcd's own soak does not cover a change of the network.
            let awaited = match awaited {
                Some(awaited) => {
                    unwell_at = Instant::now();
                    awaited
                }
                None if cut_off.is_some() && unwell_at.elapsed() < soak => {
                    format!(
                        "{}: on trial with the new network",
                        listed(batch.iter().map(|task| &task.name))
                    )
                }
                None => return Ok(()),
            };
            let limit = STALL_LIMIT + 2 * soak;
            if started.elapsed() > limit {
                return Err(JobError::Stalled { limit, awaited });
            }
            self.progress.waiting(&awaited);
            sleep(POLL).await;
        }
    }
}

fn is_held(tasks: &[Task], node: &Node) -> bool {
    tasks.iter().any(|task| task.is_held_by(node.status()))
}

async fn give(survey: &Survey, task: &Task, purpose: Use) -> Result<(), JobError> {
    let Some(node) = survey.node(task.node) else {
        return Err(unreachable(survey, task));
    };
    job::call(node, node.connection.give(&task.config, purpose)).await
}

fn unreachable(survey: &Survey, task: &Task) -> JobError {
    let silent = survey.silent.iter().find(|silent| silent.name == task.name);
    JobError::Unreachable(match silent {
        Some(silent) => silent.explained(),
        None => format!("{} does not answer", task.name),
    })
}

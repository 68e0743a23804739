//! Asks a cloud for its servers, as seldom as will do. Hetzner allows a whole project 3,600 requests an hour.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use tokio::{sync::Notify, task::JoinSet, time::Instant};

use super::{Lead, Standing};
use crate::{
    cloud::{Cloud, CloudError, Server},
    config::Config,
    model::{Cause, Discovery, Origin, Unresolved},
    net::Host,
    text::shortened,
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const FIRST_THROTTLED_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_THROTTLED_PAUSE: Duration = Duration::from_secs(900);
/// A running member knows the others. It asks only once they have been out of reach for longer than an election takes.
const MEMBER_PATIENCE: Duration = Duration::from_secs(10);
/// A member's etcd starts whatever the cloud does. It waits this long, since a new server may hold its cluster's successor.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// Only so that a second cluster is noticed. Whoever else matters is a member, or calls this node.
const PAUSE_WITH_A_QUORUM: Duration = Duration::from_secs(900);
const MAX_STRANGERS: usize = 256;

#[derive(Default)]
pub struct Poller {
    /// The last whole answer. It still leads somewhere while later ones fail.
    servers: Vec<Server>,
    error: Option<CloudError>,
    task: JoinSet<Result<Vec<Server>, CloudError>>,
    /// There is an answer, good or bad, from since the network or the config last changed.
    is_answered: bool,
    searching_since: Option<Instant>,
    /// Nothing is asked before this, whatever happens.
    not_before: Option<Instant>,
    due: Option<Instant>,
    throttles: u32,
    /// Agents that have called, and that the cloud did not list then.
    strangers: BTreeSet<IpAddr>,
}

/// A quarter of the time that the search has taken: some 50 questions in the first hour, and 30 in each later one.
fn pause(searching_for: Duration) -> Duration {
    (searching_for / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

fn throttled_pause(throttles: u32, asked_for: Duration) -> Duration {
    FIRST_THROTTLED_PAUSE
        .saturating_mul(1 << throttles.min(10))
        .max(asked_for)
        .min(LONGEST_THROTTLED_PAUSE)
}

impl Poller {
    pub fn forget(&mut self) {
        (self.is_answered, self.due, self.task) = (false, None, JoinSet::new());
    }

    /// Adds what the clouds last said to `leads`, and asks again if that is due.
    pub fn survey(
        &mut self,
        config: &Arc<Config>,
        cloud: &Arc<Cloud>,
        wake: &Arc<Notify>,
        standing: Standing,
        leads: &mut Vec<Lead>,
        discovery: &mut Discovery,
    ) {
        if config.quorum.hcloud.is_none() && config.quorum.aws.is_none() {
            *self = Poller::default();
            return;
        }
        let now = Instant::now();
        match (standing.has_quorum, self.searching_since) {
            (true, _) if self.due.is_some() && self.searching_since.is_none() => {}
            (true, _) => (self.searching_since, self.due) = (None, Some(now + PAUSE_WITH_A_QUORUM)),
            (false, None) => (self.searching_since, self.due) = (Some(now), None),
            (false, Some(_)) => {}
        }
        let searching_for = self.searching_since.map(|since| now - since);
        if let Some(Ok(result)) = self.task.try_join_next() {
            self.take(
                result,
                now,
                searching_for.map_or(PAUSE_WITH_A_QUORUM, pause),
            );
        }
        for lead in leads
            .iter()
            .filter(|lead| lead.origin == Origin::Hint && !standing.has_quorum)
        {
            let Host::Address(address) = lead.host else {
                continue;
            };
            let is_listed = self.servers.iter().any(|server| {
                server.private.contains(&address) || server.others.contains(&address)
            });
            if !is_listed && self.strangers.len() < MAX_STRANGERS && self.strangers.insert(address)
            {
                self.due = None;
            }
        }
        let is_patient = standing.is_member
            && standing.etcd_runs
            && searching_for.is_some_and(|it| it < MEMBER_PATIENCE);
        if self.task.is_empty()
            && !is_patient
            && self.due.max(self.not_before).is_none_or(|at| at <= now)
        {
            self.not_before = Some(now + SHORTEST_PAUSE);
            let (config, cloud, wake) = (config.clone(), cloud.clone(), wake.clone());
            self.task.spawn(async move {
                let result = list(&config, &cloud).await;
                wake.notify_one();
                result
            });
        }

        let is_awaited = searching_for
            .is_some_and(|it| !standing.is_member || (!standing.etcd_runs && it < START_PATIENCE));
        discovery.pending |= is_awaited && !self.is_answered && self.error.is_none();
        discovery.failed_sources.extend(
            self.error
                .as_ref()
                .map(|error| format!("cannot list the servers at {error}")),
        );
        for server in &self.servers {
            let addresses = addresses(server, config);
            leads.extend(
                addresses
                    .iter()
                    .map(|address| Lead::new(Host::Address(*address), Origin::Listed)),
            );
            if addresses.is_empty() {
                let detail = format!(
                    "the cloud lists it as {}, with no address on the cluster's network",
                    shortened(&server.state, 32)
                );
                discovery.unresolved.push(Unresolved {
                    name: shortened(&server.name, 253),
                    origin: Origin::Listed,
                    cause: Cause::NoAddress,
                    detail,
                });
            }
        }
    }

    fn take(
        &mut self,
        result: Result<Vec<Server>, CloudError>,
        now: Instant,
        usual_pause: Duration,
    ) {
        // Nodes that started together would otherwise ask together for ever.
        let spread = |pause: Duration| {
            pause + pause.mul_f64((crate::random::token().0 % 256) as f64 / 1024.0)
        };
        (self.is_answered, self.due, self.error) =
            (true, Some(now + spread(usual_pause)), result.clone().err());
        match result {
            Ok(servers) => (self.servers, self.throttles) = (servers, 0),
            Err(CloudError {
                throttled: Some(asked_for),
                ..
            }) => {
                self.not_before = Some(now + spread(throttled_pause(self.throttles, asked_for)));
                self.throttles += 1;
            }
            Err(_) => {}
        }
    }
}

async fn list(config: &Config, cloud: &Cloud) -> Result<Vec<Server>, CloudError> {
    let mut servers = Vec::new();
    if let Some(hcloud) = &config.quorum.hcloud {
        servers.extend(cloud.hetzner_servers(hcloud).await?);
    }
    if let Some(aws) = &config.quorum.aws {
        servers.extend(cloud.aws_servers(aws).await?);
    }
    Ok(servers)
}

/// By the subnets that etcd is to use, and never by the order of the list.
fn addresses(server: &Server, config: &Config) -> BTreeSet<IpAddr> {
    match config.addresses.has_subnets() {
        true => server
            .private
            .iter()
            .chain(&server.others)
            .copied()
            .filter(|it| config.addresses.would_advertise(*it))
            .collect(),
        false => server.private.iter().copied().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_nodes_that_search_for_an_hour_use_a_fifth_of_hetzners_limit() {
        let times = std::iter::successors(Some(Duration::ZERO), |at| Some(*at + pause(*at)));
        // Each question is two requests: one for the network, and one for the servers.
        assert!(7 * 2 * times.take_while(|at| at.as_secs() < 3600).count() <= 3600 / 5);
        let throttled = [(0, 0), (0, 60), (3, 0), (u32::MAX, 0), (0, u64::MAX)]
            .map(|(count, asked)| throttled_pause(count, Duration::from_secs(asked)));
        assert_eq!(
            throttled.map(|pause| pause.as_secs()),
            [5, 60, 40, 900, 900]
        );
    }
}

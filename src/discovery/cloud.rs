//! Asks a cloud for its servers, as seldom as will do. Hetzner allows a whole project 3,600
//! requests an hour.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use tokio::{task::JoinSet, time::Instant};

use super::{lead::Lead, lookup::TaskContext};
use crate::{
    backoff::Backoff,
    cloud::{Cloud, CloudError, Server},
    config::Config,
    model::{Cause, Discovery, Origin, Unresolved},
    net::Host,
    random,
    text::shortened,
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const FIRST_THROTTLED_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_THROTTLED_PAUSE: Duration = Duration::from_secs(900);
/// A running member knows the others. It asks the cloud only once they have been out of reach for
/// longer than an election takes.
const MEMBER_PATIENCE: Duration = Duration::from_secs(10);
/// A member's etcd starts whatever the cloud does, but waits this long for its answer, since a new
/// server may hold the cluster's successor.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// A node with a quorum asks only so that a second cluster is noticed. Whoever else matters is a
/// member, or calls this node.
const PAUSE_WITH_A_QUORUM: Duration = Duration::from_secs(900);
const MAX_UNLISTED: usize = 256;

/// What the node already knows of its cluster.
#[derive(Clone, Copy)]
pub struct Standing {
    pub has_quorum: bool,
    pub is_member: bool,
    pub etcd_runs: bool,
}

pub struct Poller {
    /// The last whole answer. It still gives leads while later requests fail.
    servers: Vec<Server>,
    /// Why the last request failed, if it did.
    error: Option<CloudError>,
    task: JoinSet<Result<Vec<Server>, CloudError>>,
    /// There is an answer, good or bad, from since the network or the config last changed.
    is_answered: bool,
    /// Since when the node has had no quorum.
    searching_since: Option<Instant>,
    /// Nothing is asked before this, whatever happens.
    not_before: Option<Instant>,
    /// When to ask next. `None` is at once.
    due: Option<Instant>,
    /// Grows each time that the cloud throttles a request, until one succeeds.
    throttling: Backoff,
    /// Agents that have called, and that the cloud did not list then.
    unlisted: BTreeSet<IpAddr>,
}

impl Default for Poller {
    fn default() -> Poller {
        Poller {
            servers: Vec::new(),
            error: None,
            task: JoinSet::new(),
            is_answered: false,
            searching_since: None,
            not_before: None,
            due: None,
            throttling: Backoff::new(FIRST_THROTTLED_PAUSE, LONGEST_THROTTLED_PAUSE),
            unlisted: BTreeSet::new(),
        }
    }
}

impl Poller {
    /// Ends any request, and makes a new one due. The last answer is kept until there is a new one.
    pub fn invalidate(&mut self) {
        self.is_answered = false;
        self.due = None;
        self.task = JoinSet::new();
    }

    /// Adds what the clouds last said to `leads`, and asks again if that is due.
    pub fn survey(
        &mut self,
        context: &TaskContext,
        standing: Standing,
        leads: &mut Vec<Lead>,
        discovery: &mut Discovery,
    ) {
        let config = &context.config;
        if config.quorum.discovery.hcloud.is_none() && config.quorum.discovery.aws.is_none() {
            *self = Poller::default();
            return;
        }

        let now = Instant::now();
        self.follow_quorum(standing, now);
        if let Some(Ok(result)) = self.task.try_join_next() {
            self.record(result, now);
        }
        if !standing.has_quorum {
            self.notice_unlisted(leads);
        }
        if self.should_ask(standing, now) {
            self.ask(context.clone(), now);
        }

        discovery.pending |= self.is_pending(standing, now);
        self.report(config, leads, discovery);
    }

    /// Losing the quorum starts a search, which asks at once. Gaining the quorum ends the search.
    fn follow_quorum(&mut self, standing: Standing, now: Instant) {
        let was_searching = self.searching_since.is_some();
        if standing.has_quorum {
            self.searching_since = None;
            if was_searching || self.due.is_none() {
                self.due = Some(now + PAUSE_WITH_A_QUORUM);
            }
        } else if !was_searching {
            self.searching_since = Some(now);
            self.due = None;
        }
    }

    fn searching_for(&self, now: Instant) -> Option<Duration> {
        self.searching_since.map(|since| now - since)
    }

    /// Keeps an answer, and sets the time of the next request.
    fn record(&mut self, result: Result<Vec<Server>, CloudError>, now: Instant) {
        let pause = match self.searching_for(now) {
            Some(searching_for) => search_pause(searching_for),
            None => PAUSE_WITH_A_QUORUM,
        };
        self.is_answered = true;
        self.due = Some(now + with_jitter(pause));

        match result {
            Ok(servers) => {
                self.servers = servers;
                self.error = None;
                self.throttling.reset();
            }
            Err(error) => {
                if let Some(asked_for) = error.throttled {
                    let pause = self.throttled_pause(asked_for);
                    self.not_before = Some(now + with_jitter(pause));
                }
                self.error = Some(error);
            }
        }
    }

    /// The pause that the cloud asks for holds once: the pauses after it do not double from it.
    fn throttled_pause(&mut self, asked_for: Duration) -> Duration {
        let asked_for = asked_for.min(LONGEST_THROTTLED_PAUSE);
        self.throttling.next_pause().max(asked_for)
    }

    /// A hint at an address that the cloud did not list may be a new server, so each such address
    /// makes one request due.
    fn notice_unlisted(&mut self, leads: &[Lead]) {
        let is_hint = |lead: &&Lead| matches!(lead.origin, Origin::Hint | Origin::Caller);
        for lead in leads.iter().filter(is_hint) {
            let Host::Address(address) = lead.host else {
                continue;
            };
            if self.lists(address) || self.unlisted.len() >= MAX_UNLISTED {
                continue;
            }
            let is_new = self.unlisted.insert(address);
            if is_new {
                self.due = None;
            }
        }
    }

    fn lists(&self, address: IpAddr) -> bool {
        self.servers
            .iter()
            .any(|server| server.private.contains(&address) || server.others.contains(&address))
    }

    fn should_ask(&self, standing: Standing, now: Instant) -> bool {
        let has_just_lost_quorum = self
            .searching_for(now)
            .is_some_and(|searching_for| searching_for < MEMBER_PATIENCE);
        let awaits_election = standing.is_member && standing.etcd_runs && has_just_lost_quorum;
        let is_due = self.due.max(self.not_before).is_none_or(|at| at <= now);
        self.task.is_empty() && !awaits_election && is_due
    }

    fn ask(&mut self, context: TaskContext, now: Instant) {
        self.not_before = Some(now + SHORTEST_PAUSE);
        self.task.spawn(async move {
            let result = list(&context.config, &context.cloud).await;
            context.wake.notify_one();
            result
        });
    }

    /// Whether the node has to wait for the cloud's answer.
    fn is_pending(&self, standing: Standing, now: Instant) -> bool {
        let Some(searching_for) = self.searching_for(now) else {
            return false;
        };
        let is_starting = !standing.etcd_runs && searching_for < START_PATIENCE;
        let needs_answer = !standing.is_member || is_starting;
        needs_answer && !self.is_answered && self.error.is_none()
    }

    fn report(&self, config: &Config, leads: &mut Vec<Lead>, discovery: &mut Discovery) {
        if let Some(error) = &self.error {
            let failure = format!("cannot list the servers at {error}");
            discovery.failed_sources.push(failure);
        }
        for server in &self.servers {
            let mut addresses = addresses(server, config).into_iter();
            match addresses.next() {
                Some(first) => leads.push(Lead {
                    further: addresses.collect(),
                    ..Lead::new(Host::Address(first), Origin::Listed)
                }),
                None => discovery.unresolved.push(without_address(server)),
            }
        }
    }
}

/// A quarter of the time that the search has taken: some 50 questions in the first hour, and 30 in
/// each later one.
fn search_pause(searching_for: Duration) -> Duration {
    (searching_for / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

/// Adds up to a quarter. Nodes that started together would otherwise ask together for ever.
fn with_jitter(pause: Duration) -> Duration {
    let fraction = (random::token().0 % 256) as f64 / 1024.0;
    pause + pause.mul_f64(fraction)
}

async fn list(config: &Config, cloud: &Cloud) -> Result<Vec<Server>, CloudError> {
    let mut servers = Vec::new();
    if let Some(hcloud) = &config.quorum.discovery.hcloud {
        servers.extend(cloud.hetzner_servers(hcloud).await?);
    }
    if let Some(aws) = &config.quorum.discovery.aws {
        servers.extend(cloud.aws_servers(aws).await?);
    }
    Ok(servers)
}

/// Chooses a server's addresses by the subnets that etcd is to use, never by the list's order.
fn addresses(server: &Server, config: &Config) -> BTreeSet<IpAddr> {
    if !config.addresses.has_subnets() {
        return server.private.iter().copied().collect();
    }
    let all = server.private.iter().chain(&server.others).copied();
    all.filter(|address| config.addresses.would_advertise(*address))
        .collect()
}

fn without_address(server: &Server) -> Unresolved {
    let state = shortened(&server.state, 32);
    Unresolved {
        name: shortened(&server.name, 253),
        origin: Origin::Listed,
        cause: Cause::NoAddress,
        detail: format!("the cloud lists it as {state}, with no address on the cluster's network"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_nodes_that_search_for_an_hour_use_a_fifth_of_hetzners_limit() {
        let times = std::iter::successors(Some(Duration::ZERO), |at| Some(*at + search_pause(*at)));
        let questions = times.take_while(|at| at.as_secs() < 3600).count();
        // Each question is two requests: one for the network, and one for the servers.
        assert!(7 * 2 * questions <= 3600 / 5);
    }

    /// In seconds, for a request that is throttled after `earlier` others were.
    fn throttled_pause(earlier: u32, asked_for: u64) -> u64 {
        let mut poller = Poller::default();
        for _ in 0..earlier {
            poller.throttled_pause(Duration::ZERO);
        }
        poller
            .throttled_pause(Duration::from_secs(asked_for))
            .as_secs()
    }

    #[test]
    fn a_throttled_node_waits_ever_longer_or_as_long_as_it_is_asked_up_to_a_limit() {
        assert_eq!(throttled_pause(0, 0), 5);
        assert_eq!(throttled_pause(0, 60), 60);
        assert_eq!(throttled_pause(3, 0), 40);
        assert_eq!(throttled_pause(1000, 0), 900);
        assert_eq!(throttled_pause(0, u64::MAX), 900);
    }

    #[test]
    fn a_pause_that_the_cloud_asks_for_does_not_lengthen_the_next() {
        let mut poller = Poller::default();
        poller.throttled_pause(Duration::from_secs(60));
        assert_eq!(poller.throttled_pause(Duration::ZERO).as_secs(), 10);
    }
}

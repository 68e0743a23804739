//! Asks one host's three ports, each at its own pace, so that a silent one holds up nothing.

use std::{mem, sync::Arc, time::Duration};

use tokio::sync::watch;

use super::pace::{Pace, can_news_wait, end_of_pause, is_vouched_for};
use crate::{
    agent::{
        channels::{Latest, REPORT_FORMAT, Wake},
        clock::{Clock, skew, wall_millis},
    },
    counters::Counters,
    discovery::Candidate,
    etcd::{self, Reader},
    model::{Cause, EtcdView, Failure, Moment, Origin, Peer, Probe, Report},
    pki::{Credentials, NODE_ROLE},
    rpc::{
        AGENT_PORT, Channel, Pages, Target, answered, failure_of, loses_large_packets,
        proto::quorumd::{DescribeRequest, Description, peer_client::PeerClient},
    },
};

/// One answer from the peer port says nearly all that it has to say.
const ANSWERING_PEER_PORT: Duration = Duration::from_millis(500);
const PATH_TEST_EVERY: Duration = Duration::from_secs(4);
const LONGEST_RELIEF: Duration = Duration::from_secs(4);

/// What the probing tasks use of the agent.
#[derive(Clone)]
pub struct ProbeLinks {
    pub credentials: Latest<Credentials>,
    pub own_report: watch::Receiver<Option<Report>>,
    pub counters: Counters,
    pub wake: Wake,
    pub clock: Clock,
}

/// The latest results for one host.
pub struct Findings {
    pub peer: Peer,
    /// The verified connection to its client port.
    pub etcd: Option<Channel>,
    /// By how many milliseconds its clock is certainly ahead of ours.
    pub skew: i64,
}

#[derive(Clone)]
pub struct Prober {
    pub candidate: Candidate,
    pub findings: watch::Sender<Findings>,
    /// Any change to it means "ask now".
    pub pace: watch::Receiver<Pace>,
    pub links: ProbeLinks,
    /// The next answer was asked for out of turn, so the planner wants it even if it is the same as
    /// the last.
    pub is_awaited: bool,
}

impl Prober {
    /// Each call also tells the other agent whether this node's own report has changed.
    pub async fn follow_agent(mut self) {
        let mut channel = None;
        let mut own_report = self.links.own_report.clone();
        let mut has_news = true;
        loop {
            let credentials = self.credentials_for(&mut channel).await;
            let asked = self.links.clock.now();
            has_news |= own_report.has_changed().unwrap_or(false);
            let request = DescribeRequest {
                address: self.address_to_give(own_report.borrow_and_update().as_ref()),
                has_news,
            };
            let result = self.describe(&mut channel, &credentials, request).await;
            if result.is_ok() {
                has_news = false;
            }

            let relief = self.relief(asked, &result);
            let other = result.as_ref().ok().cloned();
            self.record(
                |peer| &mut peer.agent,
                Probe { asked, result },
                PartialEq::eq,
            );
            tokio::select! {
                () = self.pause(relief) => {}
                () = urgent_news(&mut own_report, other.as_ref()) => has_news = true,
            }
        }
    }

    /// The other agent takes this for a hint, and calls back. So a stranger that only called, or
    /// was only referred to, is given none: the two would keep each other known for ever.
    fn address_to_give(&self, own: Option<&Report>) -> String {
        let Some(own) = own else {
            return String::new();
        };
        let peer = &self.findings.borrow().peer;
        let theirs = peer.report().and_then(|report| report.role.cluster());
        let is_fellow = theirs.is_some() && theirs == own.role.cluster();
        match own.advertised.first() {
            Some(address) if peer.origin >= Origin::Hint || is_fellow => address.to_string(),
            _ => String::new(),
        }
    }

    async fn describe(
        &self,
        kept: &mut Option<Channel>,
        credentials: &Credentials,
        request: DescribeRequest,
    ) -> Result<Report, Failure> {
        let channel = match kept.take().filter(Channel::is_open) {
            Some(channel) => channel,
            None => {
                let target = self.candidate.at(AGENT_PORT);
                Channel::connect(&target, &credentials.node_client, Some(NODE_ROLE)).await?
            }
        };
        let mut agent = channel.client(PeerClient::with_origin);
        let sent = wall_millis();
        let call = async { agent.describe(request).await.map_err(failure_of) };
        let description = answered("the agent", call).await?.into_inner();
        *kept = Some(channel);

        let skew = skew(sent, description.clock, wall_millis());
        self.findings.send_modify(|findings| findings.skew = skew);
        read_report(&description)
    }

    pub async fn follow_client_port(mut self) {
        let mut reader = None;
        loop {
            let credentials = self.credentials_for(&mut reader).await;
            let asked = self.links.clock.now();
            let result = self.view(&mut reader, &credentials).await;

            let channel = reader.as_ref().map(|reader| reader.channel.clone());
            self.findings
                .send_modify(|findings| findings.etcd = channel);
            if let Ok(view) = &result
                && let Err(failure) = &view.roster
            {
                self.count_failure(failure);
            }
            self.record(
                |peer| &mut peer.etcd,
                Probe { asked, result },
                says_the_same,
            );
            self.pause_for_etcd(asked, Duration::ZERO).await;
        }
    }

    async fn view(
        &self,
        kept: &mut Option<Reader>,
        credentials: &Credentials,
    ) -> Result<EtcdView, Failure> {
        let mut reader = match kept.take().filter(|reader| reader.channel.is_open()) {
            Some(reader) => reader,
            None => {
                let target = self.candidate.client_port();
                Reader::new(Channel::connect(&target, &credentials.etcd_client, None).await?)
            }
        };
        let peer_port = self.candidate.peer_port();
        let mut result = reader.view(&peer_port, &credentials.etcd_peer).await;
        if let Ok(view) = &mut result
            && view.roster.is_ok()
            && self.may_join()
        {
            view.is_downgrading = reader
                .is_downgrading(&peer_port, &credentials.etcd_peer)
                .await;
        }

        let is_connection_sound = match &result {
            Ok(_) => true,
            Err(failure) => failure.cause == Cause::Denied,
        };
        if is_connection_sound {
            *kept = Some(reader);
        }
        result
    }

    fn may_join(&self) -> bool {
        let own = self.links.own_report.borrow();
        own.as_ref()
            .is_none_or(|own| own.role.membership().is_none())
    }

    /// The peer port is asked only while the client port gives no answer.
    pub async fn follow_peer_port(mut self) {
        let client_port_answers = |findings: &Findings| findings.peer.etcd_view().is_some();
        let mut findings = self.findings.subscribe();
        let mut pages = Pages::default();
        loop {
            if client_port_answers(&findings.borrow()) {
                self.findings
                    .send_modify(|findings| findings.peer.raft = None);
                pages = Pages::default();
                let silence = findings.wait_for(|findings| !client_port_answers(findings));
                silence.await.ok();
            }
            let credentials = self.credentials().await;
            let asked = self.links.clock.now();
            let target = self.candidate.peer_port();
            let result = etcd::raft_view(&mut pages, &target, &credentials.etcd_peer).await;

            let mut at_least = self.relief(asked, &result);
            if result.is_ok() {
                at_least = at_least.max(ANSWERING_PEER_PORT);
            }
            self.record(
                |peer| &mut peer.raft,
                Probe { asked, result },
                PartialEq::eq,
            );
            tokio::select! {
                () = self.pause_for_etcd(asked, at_least) => {}
                _ = findings.wait_for(client_port_answers) => {}
            }
        }
    }

    /// Tests the path with full-size packets, while this node waits for something or the host
    /// leaves a connection unanswered.
    pub async fn follow_path(self) {
        loop {
            let clock = self.links.clock;
            clock
                .reaches(end_of_pause(clock.now(), PATH_TEST_EVERY))
                .await;
            let target = self.port_for_path_test();
            let credentials = self.credentials().await;
            let is_lossy = match target {
                Some(target) => loses_large_packets(&target, &credentials.node_client).await,
                None => false,
            };
            self.findings.send_if_modified(|findings| {
                if mem::replace(&mut findings.peer.loses_large_packets, is_lossy) != is_lossy {
                    self.links.wake.notify_one();
                }
                // The other tasks wait only for answers.
                false
            });
        }
    }

    /// A port that listens, if there is reason for a test. The client port will not do, since it is
    /// mute while etcd has no quorum.
    fn port_for_path_test(&self) -> Option<Target> {
        let peer = &self.findings.borrow().peer;
        let mut failures = peer.etcd_failures().chain(peer.agent_failure());
        let is_suspect = peer.loses_large_packets
            || self.pace.borrow().vouched.is_none()
            || failures.any(|failure| failure.listening && failure.cause == Cause::Timeout);
        if !is_suspect {
            return None;
        }
        match peer.agent_failure() {
            Some(failure) if !failure.listening => Some(self.candidate.peer_port()),
            _ => Some(self.candidate.at(AGENT_PORT)),
        }
    }

    /// Waits until this node has certificates.
    async fn credentials(&self) -> Arc<Credentials> {
        let mut published = self.links.credentials.clone();
        loop {
            if let Some(credentials) = published.borrow_and_update().clone() {
                return credentials;
            }
            published.changed().await.ok();
        }
    }

    /// The same, and ends a connection that was made with earlier ones. Those will expire, and may
    /// have trusted a CA that has been dropped.
    async fn credentials_for<T>(&mut self, connection: &mut Option<T>) -> Arc<Credentials> {
        if self.links.credentials.borrow_and_update().has_changed() {
            *connection = None;
        }
        self.credentials().await
    }

    /// Keeps an answer in its port's place. The loop is woken unless it is a repeat that nothing
    /// waits for.
    fn record<T>(
        &mut self,
        port: fn(&mut Peer) -> &mut Option<Probe<T>>,
        probe: Probe<T>,
        is_same: fn(&T, &T) -> bool,
    ) {
        if let Err(failure) = &probe.result {
            self.count_failure(failure);
        }
        let is_wanted = mem::take(&mut self.is_awaited) || self.pace.borrow().vouched.is_none();
        self.findings.send_modify(|findings| {
            let place = port(&mut findings.peer);
            let earlier = place.as_ref().map(|earlier| &earlier.result);
            let is_repeat = match (earlier, &probe.result) {
                (Some(Ok(earlier)), Ok(latest)) => is_same(earlier, latest),
                (Some(Err(earlier)), Err(latest)) => earlier.cause == latest.cause,
                _ => false,
            };
            *place = Some(probe);
            if !is_repeat || is_wanted {
                self.links.wake.notify_one();
            }
        });
    }

    fn count_failure(&self, failure: &Failure) {
        if self.candidate.origin != Origin::Own {
            self.links.counters.endpoint_failed(failure.cause);
        }
    }

    /// How long to leave a port alone: twice what its answer took. A listener that is slow is short
    /// of CPU, and more handshakes would starve the etcd that is waited for. The client port gets
    /// no relief, since it is mute by design while there is no quorum.
    fn relief<T>(&self, asked: Moment, result: &Result<T, Failure>) -> Duration {
        match result {
            Err(failure) if !failure.listening => Duration::ZERO,
            _ => (self.links.clock.now().since(asked) * 2).min(LONGEST_RELIEF),
        }
    }

    async fn pause(&mut self, at_least: Duration) {
        let pace = *self.pace.borrow();
        let pause = match self.candidate.origin {
            Origin::Own => pace.own,
            _ => pace.others,
        };
        let clock = self.links.clock;
        let now = clock.now();
        let end = end_of_pause(now, pause).max(now + at_least);
        tokio::select! {
            () = clock.reaches(end) => {}
            Ok(()) = self.pace.changed() => self.is_awaited = true,
        }
    }

    /// Pauses for longer while the host's agent vouches for its etcd. A handshake and a read cost
    /// etcd more than a report costs its agent, most of all while etcd starts.
    async fn pause_for_etcd(&mut self, asked: Moment, at_least: Duration) {
        let mut findings = self.findings.subscribe();
        self.pause(at_least).await;
        loop {
            let Some(pause) = self.pace.borrow_and_update().vouched else {
                return;
            };
            tokio::select! {
                biased;
                _ = findings.wait_for(|findings| !is_vouched_for(&findings.peer)) => return,
                () = self.links.clock.reaches(end_of_pause(asked, pause)) => return,
                Ok(()) = self.pace.changed() => {}
            }
        }
    }
}

/// Returns when this node's report has changed in a way that the other agent should hear of at
/// once.
async fn urgent_news(own_report: &mut watch::Receiver<Option<Report>>, other: Option<&Report>) {
    while own_report.changed().await.is_ok() {
        let can_wait = match (own_report.borrow().as_ref(), other) {
            (Some(own), Some(other)) => can_news_wait(own, other),
            _ => false,
        };
        if !can_wait {
            return;
        }
    }
}

fn read_report(description: &Description) -> Result<Report, Failure> {
    let format = description.format;
    if format != REPORT_FORMAT {
        let detail = format!("its report has format {format}, which this release cannot read");
        return Err(Failure::from_listener(Cause::UnreadableReport, detail));
    }
    serde_json::from_slice(&description.report)
        .map_err(|_| Failure::from_listener(Cause::UnreadableReport, "its report cannot be read"))
}

/// Indexes and sizes move with every write, so only the leader and the roster make an answer new.
fn says_the_same(earlier: &EtcdView, latest: &EtcdView) -> bool {
    earlier.leader == latest.leader && earlier.roster == latest.roster
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn reports_of_release_29c26e9_open_and_ours_keep_all_their_fields() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/state/29c26e9/reports");
        for (name, is_serving) in [
            ("fresh", false),
            ("serving", true),
            ("no-quorum", false),
            ("standby", false),
        ] {
            let released: Value =
                serde_json::from_slice(&std::fs::read(format!("{folder}/{name}.json")).unwrap())
                    .unwrap();
            let report: Report = serde_json::from_value(released.clone()).unwrap();
            assert_eq!(
                (report.serving, &report.trust, report.trial),
                (is_serving, &None, None),
                "{name}"
            );
            let mut ours = serde_json::to_value(&report).unwrap();
            ours.as_object_mut()
                .unwrap()
                .retain(|key, _| released.get(key).is_some());
            assert_eq!(ours, released, "{name}");
        }
    }
}

//! Asks one host's three ports, each at its own pace, so that a silent one holds up nothing.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};

use super::pace::{Pace, can_news_wait, is_vouched_for};
use crate::{
    agent::{
        clock::{Clock, skew, wall_millis},
        handle::{Handle, REPORT_FORMAT},
    },
    discovery::Candidate,
    etcd::{self, Reader},
    model::{Cause, EtcdView, Failure, Moment, Origin, Peer, Probe, Report},
    pki::{Credentials, NODE_ROLE},
    rpc::{
        AGENT_PORT, Channel, Pages, answered, failure_of,
        proto::quorumd::{DESCRIBE, DescribeRequest, Description},
    },
};

/// One answer from the peer port says nearly all that it has to say.
const ANSWERING_PEER_PORT: Duration = Duration::from_millis(500);
const LONGEST_RELIEF: Duration = Duration::from_secs(4);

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
    pub handle: Arc<Handle>,
    pub clock: Clock,
    /// The next answer was asked for out of turn, so the planner wants it even if it is the same as the last.
    pub is_awaited: bool,
}

impl Prober {
    pub async fn follow_agent(mut self) {
        let (mut channel, mut reports, mut has_news) = (None, self.handle.report.subscribe(), true);
        loop {
            let credentials = self.credentials().await;
            let asked = self.clock.now();
            has_news |= reports.has_changed().unwrap_or(false);
            let address = reports
                .borrow_and_update()
                .as_ref()
                .and_then(|it| it.advertised.first())
                .map(ToString::to_string);

            let request = DescribeRequest {
                address: address.unwrap_or_default(),
                has_news,
            };
            let result = self.describe(&mut channel, &credentials, request).await;
            has_news &= result.is_err();
            let (relief, other) = (self.relief(asked, &result), result.as_ref().ok().cloned());
            self.record(
                |peer| &mut peer.agent,
                Probe { asked, result },
                PartialEq::eq,
            );
            let can_wait = |own: &Option<Report>| {
                own.as_ref()
                    .zip(other.as_ref())
                    .is_some_and(|it| can_news_wait(it.0, it.1))
            };
            let urgent_news =
                async { while reports.changed().await.is_ok() && can_wait(&reports.borrow()) {} };
            tokio::select! {
                () = self.pause(relief) => {}
                () = urgent_news => has_news = true,
            }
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
                Channel::connect(
                    &self.candidate.at(AGENT_PORT),
                    &credentials.node_client,
                    Some(NODE_ROLE),
                )
                .await?
            }
        };
        let sent = wall_millis();
        let call = async {
            channel
                .call::<_, Description>(DESCRIBE, tonic::Request::new(request))
                .await
                .map_err(failure_of)
        };
        let description = answered("the agent", call).await?;
        *kept = Some(channel);

        self.findings
            .send_modify(|findings| findings.skew = skew(sent, description.clock, wall_millis()));
        let unreadable = |detail| Failure::from_listener(Cause::UnreadableReport, detail);
        if description.format != REPORT_FORMAT {
            return Err(unreadable(format!(
                "its report has format {}, which this release cannot read",
                description.format
            )));
        }
        serde_json::from_slice(&description.report)
            .map_err(|_| unreadable("its report cannot be read".to_owned()))
    }

    pub async fn follow_client_port(mut self) {
        let mut reader = None;
        loop {
            let credentials = self.credentials().await;
            let asked = self.clock.now();
            let result = self.view(&mut reader, &credentials).await;
            self.findings.send_modify(|findings| {
                findings.etcd = reader.as_ref().map(|it| it.channel.clone())
            });
            if let Ok(EtcdView {
                roster: Err(failure),
                ..
            }) = &result
                && self.candidate.origin != Origin::Own
            {
                self.handle.counters.endpoint_failed(failure.cause);
            }
            let same = |a: &EtcdView, b: &EtcdView| (a.leader, &a.roster) == (b.leader, &b.roster);
            self.record(|peer| &mut peer.etcd, Probe { asked, result }, same);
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
            None => Reader::new(
                Channel::connect(
                    &self.candidate.client_port(),
                    &credentials.etcd_client,
                    None,
                )
                .await?,
            ),
        };
        let peer_port = self.candidate.peer_port();
        let mut result = reader.view(&peer_port, &credentials.etcd_peer).await;
        let may_join = self
            .handle
            .report
            .borrow()
            .as_ref()
            .is_none_or(|own| own.role.membership().is_none());
        if let Ok(view @ EtcdView { roster: Ok(_), .. }) = &mut result
            && may_join
        {
            view.is_downgrading = reader
                .is_downgrading(&peer_port, &credentials.etcd_peer)
                .await;
        }
        // A denial comes over a sound connection.
        if result
            .as_ref()
            .err()
            .is_none_or(|failure| failure.cause == Cause::Denied)
        {
            *kept = Some(reader);
        }
        result
    }

    /// Only while the client port gives no answer.
    pub async fn follow_peer_port(mut self) {
        let (mut findings, mut pages) = (self.findings.subscribe(), Pages::default());
        loop {
            if findings.borrow().peer.etcd_view().is_some() {
                self.findings
                    .send_modify(|findings| findings.peer.raft = None);
                pages = Pages::default();
                findings
                    .wait_for(|findings| findings.peer.etcd_view().is_none())
                    .await
                    .ok();
            }
            let credentials = self.credentials().await;
            let asked = self.clock.now();
            let result = etcd::raft_view(
                &mut pages,
                &self.candidate.peer_port(),
                &credentials.etcd_peer,
            )
            .await;
            let at_least = self.relief(asked, &result).max(if result.is_ok() {
                ANSWERING_PEER_PORT
            } else {
                Duration::ZERO
            });
            self.record(
                |peer| &mut peer.raft,
                Probe { asked, result },
                PartialEq::eq,
            );
            tokio::select! {
                () = self.pause_for_etcd(asked, at_least) => {}
                _ = findings.wait_for(|findings| findings.peer.etcd_view().is_some()) => {}
            }
        }
    }

    async fn credentials(&self) -> Arc<Credentials> {
        let mut published = self.handle.credentials.subscribe();
        loop {
            if let Some(credentials) = published.borrow_and_update().clone() {
                return credentials;
            }
            published.changed().await.ok();
        }
    }

    fn record<T>(
        &mut self,
        port: fn(&mut Peer) -> &mut Option<Probe<T>>,
        probe: Probe<T>,
        same: fn(&T, &T) -> bool,
    ) {
        if let Some(failure) = probe
            .result
            .as_ref()
            .err()
            .filter(|_| self.candidate.origin != Origin::Own)
        {
            self.handle.counters.endpoint_failed(failure.cause);
        }
        let is_wanted =
            std::mem::take(&mut self.is_awaited) || self.pace.borrow().vouched.is_none();
        self.findings.send_modify(|findings| {
            let slot = port(&mut findings.peer);
            let is_repeat = match (slot.as_ref().map(|earlier| &earlier.result), &probe.result) {
                (Some(Ok(earlier)), Ok(latest)) => same(earlier, latest),
                (Some(Err(earlier)), Err(latest)) => earlier.cause == latest.cause,
                _ => false,
            };
            *slot = Some(probe);
            if !is_repeat || is_wanted {
                self.handle.wake.notify_one();
            }
        });
    }

    /// A listener that is slow is short of CPU, and more handshakes would starve the etcd that is waited for. This is not for
    /// the client port, which is mute by design while there is no quorum.
    fn relief<T>(&self, asked: Moment, result: &Result<T, Failure>) -> Duration {
        let was_heard = result
            .as_ref()
            .err()
            .is_none_or(|failure| failure.listening);
        if was_heard {
            (self.clock.now().since(asked) * 2).min(LONGEST_RELIEF)
        } else {
            Duration::ZERO
        }
    }

    async fn pause(&mut self, at_least: Duration) {
        let pace = *self.pace.borrow();
        let pause = if self.candidate.origin == Origin::Own {
            pace.own
        } else {
            pace.others
        };
        tokio::select! {
            () = sleep(pause.max(at_least)) => {}
            Ok(()) = self.pace.changed() => self.is_awaited = true,
        }
    }

    /// A handshake and a read cost etcd more than a report costs its agent, most of all while it starts.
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
                () = sleep((asked + pause).since(self.clock.now())) => return,
                Ok(()) = self.pace.changed() => {}
            }
        }
    }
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

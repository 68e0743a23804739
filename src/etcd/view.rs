//! Asks one etcd what it knows.

use std::{sync::Arc, time::Duration};

use rustls::ClientConfig;
use serde::Deserialize;
use tokio::time::Instant;
use tonic::Request;

use super::{INTENT_KEY, REPLACED_PREFIX, SUPERSEDED_PREFIX, admin::Keys, is_denial};
use crate::{
    model::{
        Cause, ClusterId, Database, EtcdView, Failure, Intent, Member, MemberId, RaftView, Release,
        Revision, Roster, Url, Version,
    },
    rpc::{self, Channel, Target, answered, failure_of, proto::etcd as pb},
};

const RELEASE_MAX_AGE: Duration = Duration::from_secs(10);

/// Reads through one connection to a client port.
pub struct Reader {
    pub channel: Channel,
    /// As of a moment before the next read of the keys.
    members: Vec<Member>,
    release: Option<(Option<Release>, Instant)>,
    peer_pages: rpc::Pages,
}

impl Reader {
    pub fn new(channel: Channel) -> Reader {
        Reader {
            channel,
            members: Vec::new(),
            release: None,
            peer_pages: rpc::Pages::default(),
        }
    }

    pub async fn view(
        &mut self,
        peer_port: &Target,
        peer_tls: &Arc<ClientConfig>,
    ) -> Result<EtcdView, Failure> {
        let status = self.status().await?;
        let header = status
            .header
            .ok_or_else(|| unreadable("its status has no header"))?;
        let (cluster, leader) = (
            ClusterId(header.cluster_id),
            Some(MemberId(status.leader)).filter(|id| id.0 != 0),
        );
        let roster = match leader {
            _ if status.is_learner => {
                Err(Failure::from_listener(Cause::Learner, "it is a learner"))
            }
            None => Err(Failure::from_listener(Cause::NoLeader, "it has no leader")),
            Some(_) => self.roster(cluster, &status.errors).await,
        };
        if let Some(denial) = roster
            .as_ref()
            .err()
            .filter(|failure| failure.cause == Cause::Denied)
        {
            return Err(denial.clone());
        }
        // A cluster that is behind this member's own version is being upgraded, and may catch up at any moment.
        let own = Version::parse(&status.version).map(|version| version.release);
        self.release
            .take_if(|(known, _)| known.is_some() && *known < own);
        let cluster_release = if roster.is_ok() {
            self.cluster_release(peer_port, peer_tls).await
        } else {
            None
        };
        let bytes = |count: i64| count.try_into().unwrap_or(0);
        let (member, raft_index) = (MemberId(header.member_id), status.raft_index);
        Ok(EtcdView {
            cluster,
            member,
            leader,
            raft_index,
            revision: Revision(header.revision),
            cluster_release,
            storage_release: Release::of_cluster(&status.storage_version),
            is_downgrading: false,
            database: Database {
                size: bytes(status.db_size),
                in_use: bytes(status.db_size_in_use),
            },
            roster,
        })
    }

    async fn status(&self) -> Result<pb::StatusResponse, Failure> {
        let status = self
            .ask(
                "/etcdserverpb.Maintenance/Status",
                Request::new(pb::Ignored {}),
            )
            .await;
        // etcd denies its status at any time, but a read only once it has a leader. A denial has to mean the second.
        if status
            .as_ref()
            .is_err_and(|failure| failure.cause == Cause::Denied)
        {
            self.ask::<_, pb::RangeResponse>("/etcdserverpb.KV/Range", Keys::request())
                .await?;
        }
        status
    }

    /// False too if the peer port does not say, as before 3.5.
    pub async fn is_downgrading(
        &mut self,
        peer_port: &Target,
        peer_tls: &Arc<ClientConfig>,
    ) -> bool {
        let page = self
            .peer_pages
            .get(peer_port, peer_tls, "/downgrade/enabled")
            .await;
        page.is_ok_and(|page| page.body().trim_ascii() == b"true")
    }

    /// The member list is a local read, made current by the linearizable read before it. The keys and the list are of
    /// one moment only if the list was the same before the keys were read: else a removal could show without its mark.
    async fn roster(&mut self, cluster: ClusterId, alarms: &[String]) -> Result<Roster, Failure> {
        for _ in 0..3 {
            let keys = Keys(
                self.ask::<_, pb::RangeResponse>("/etcdserverpb.KV/Range", Keys::request())
                    .await?
                    .kvs,
            );
            let list: pb::MemberListResponse = self
                .ask(
                    "/etcdserverpb.Cluster/MemberList",
                    Request::new(pb::Ignored {}),
                )
                .await?;
            let members = sorted(list.members);
            if members != std::mem::replace(&mut self.members, members.clone()) {
                continue;
            }
            let intent = keys
                .0
                .iter()
                .find(|pair| pair.key == INTENT_KEY.as_bytes())
                .map(|pair| Intent {
                    revision: Revision(pair.mod_revision),
                    claim: serde_json::from_slice(&pair.value).ok(),
                });
            let superseded = keys
                .below(SUPERSEDED_PREFIX)
                .filter(|(_, by)| *by == cluster.to_string().as_bytes());
            return Ok(Roster {
                cluster,
                members,
                intent,
                replaced: keys
                    .below(REPLACED_PREFIX)
                    .map(|(member, _)| member)
                    .collect(),
                no_space: alarms.iter().any(|alarm| alarm.contains("NOSPACE")),
                corrupt: alarms
                    .iter()
                    .filter(|alarm| alarm.contains("CORRUPT"))
                    .map(|alarm| alarmed_member(alarm))
                    .collect(),
                supersedes: superseded.map(|(cluster, _)| cluster).collect(),
            });
        }
        Err(unreadable("its member list keeps changing"))
    }

    async fn cluster_release(
        &mut self,
        peer_port: &Target,
        peer_tls: &Arc<ClientConfig>,
    ) -> Option<Release> {
        #[derive(Deserialize)]
        struct Versions {
            etcdcluster: String,
        }
        if let Some((release, _)) = self
            .release
            .filter(|(_, asked)| asked.elapsed() < RELEASE_MAX_AGE)
        {
            return release;
        }
        // With --listen-client-http-urls, the client port serves only gRPC.
        let page = match self.channel.get("/version").await {
            Err(_) => rpc::fetch(peer_port, peer_tls, "/version").await,
            page => page,
        };
        let versions = page
            .ok()
            .and_then(|page| serde_json::from_slice::<Versions>(page.body()).ok());
        let release = versions
            .as_ref()
            .and_then(|it| Release::of_cluster(&it.etcdcluster));
        self.release = (release.is_some() || versions.is_none()).then(|| (release, Instant::now()));
        release
    }

    async fn ask<Q, R>(&self, method: &'static str, request: Request<Q>) -> Result<R, Failure>
    where
        Q: prost::Message + 'static,
        R: prost::Message + Default + 'static,
    {
        let name = method.rsplit('/').next().unwrap_or(method);
        let explain = |status: tonic::Status| match is_denial(&status) {
            true => Failure::from_listener(
                Cause::Denied,
                "etcd's authentication does not admit this node",
            ),
            false => failure_of(status),
        };
        answered(name, async {
            self.channel.call(method, request).await.map_err(explain)
        })
        .await
    }
}

/// What the peer port says. It answers without a quorum, when the client port does not.
pub async fn raft_view(
    pages: &mut rpc::Pages,
    peer_port: &Target,
    tls: &Arc<ClientConfig>,
) -> Result<RaftView, Failure> {
    #[derive(Deserialize)]
    struct Listed {
        id: u64,
        name: Option<String>,
        #[serde(rename = "peerURLs")]
        peer_urls: Option<Vec<String>>,
        #[serde(rename = "clientURLs")]
        client_urls: Option<Vec<String>>,
        #[serde(rename = "isLearner", default)]
        is_learner: bool,
    }
    let page = pages.get(peer_port, tls, "/members").await?;
    let cluster = page
        .headers()
        .get("x-etcd-cluster-id")
        .and_then(|id| id.to_str().ok()?.parse().ok());
    let listed: Option<Vec<Listed>> = serde_json::from_slice(page.body())
        .map_err(|_| unreadable("its member list cannot be read"))?;
    let members = listed.into_iter().flatten().map(|it| pb::Member {
        id: it.id,
        name: it.name.unwrap_or_default(),
        peer_urls: it.peer_urls.unwrap_or_default(),
        client_urls: it.client_urls.unwrap_or_default(),
        is_learner: it.is_learner,
    });
    Ok(RaftView {
        cluster: cluster.ok_or_else(|| unreadable("it names no cluster"))?,
        members: sorted(members),
    })
}

fn sorted(members: impl IntoIterator<Item = pb::Member>) -> Vec<Member> {
    let urls = |mut urls: Vec<String>| {
        urls.sort();
        urls.into_iter().map(Url).collect()
    };
    let member = |it: pb::Member| Member {
        id: MemberId(it.id),
        name: it.name,
        peer_urls: urls(it.peer_urls),
        client_urls: urls(it.client_urls),
        learner: it.is_learner,
    };
    let mut members: Vec<Member> = members.into_iter().map(member).collect();
    members.sort_by_key(|member| member.id);
    members
}

/// Reads `memberID:7 alarm:CORRUPT`. etcd leaves the ID out when it does not know the member.
fn alarmed_member(alarm: &str) -> MemberId {
    MemberId(
        alarm
            .split_whitespace()
            .find_map(|word| word.strip_prefix("memberID:")?.parse().ok())
            .unwrap_or(0),
    )
}

fn unreadable(detail: &str) -> Failure {
    Failure::from_listener(Cause::Protocol, detail)
}

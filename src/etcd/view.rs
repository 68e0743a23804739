//! Asks one etcd what it knows.

use std::{sync::Arc, time::Duration};

use rustls::ClientConfig;
use serde::Deserialize;
use tokio::time::Instant;
use tonic::{Response, Status};

use super::{
    INTENT_KEY, PAUSED_PREFIX, REPLACED_PREFIX, SUPERSEDED_PREFIX, admin::Keys, is_denial,
};
use crate::{
    model::{
        Cause, ClusterId, Database, EtcdView, Failure, Intent, KeptSeat, Member, MemberId,
        RaftView, Release, Revision, Roster, Url, Version,
    },
    rpc::{
        self, Channel, Target, answered, failure_of,
        proto::etcd::{
            self as pb, cluster_client::ClusterClient, kv_client::KvClient,
            maintenance_client::MaintenanceClient,
        },
    },
};

const RELEASE_MAX_AGE: Duration = Duration::from_secs(10);
const ROSTER_ATTEMPTS: usize = 3;

/// Reads through one connection to a client port.
pub struct Reader {
    pub channel: Channel,
    /// The member list as of a moment before the next read of the keys.
    members: Vec<Member>,
    cached_release: Option<CachedRelease>,
    peer_pages: rpc::Pages,
}

/// The outcome of the last question about the cluster's release.
struct CachedRelease {
    /// `None` if etcd gave no answer that could be read.
    release: Option<Release>,
    asked: Instant,
}

impl Reader {
    pub fn new(channel: Channel) -> Reader {
        Reader {
            channel,
            members: Vec::new(),
            cached_release: None,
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
        let cluster = ClusterId(header.cluster_id);

        let roster = self.roster(cluster, &status).await;
        if let Err(failure) = &roster
            && failure.cause == Cause::Denied
        {
            return Err(failure.clone());
        }

        self.forget_release_if_behind(&status.version);
        let cluster_release = if roster.is_ok() {
            self.cluster_release(peer_port, peer_tls).await
        } else {
            None
        };

        Ok(EtcdView {
            cluster,
            member: MemberId(header.member_id),
            leader: leader_in(&status),
            raft_index: status.raft_index,
            revision: Revision(header.revision),
            release: Version::parse(&status.version).map(|version| version.release),
            cluster_release,
            storage_release: Release::of_cluster(&status.storage_version),
            is_downgrading: false,
            database: Database {
                size: status.db_size.try_into().unwrap_or(0),
                in_use: status.db_size_in_use.try_into().unwrap_or(0),
            },
            roster,
        })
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

    async fn status(&self) -> Result<pb::StatusResponse, Failure> {
        let mut client = self.channel.client(MaintenanceClient::with_origin);
        let status = ask("Status", client.status(pb::StatusRequest {})).await;
        // etcd denies its status at any time, but denies a read only once it has a leader. A denial
        // that is reported has to show that there is a leader, so the read's failure comes first.
        if let Err(failure) = &status
            && failure.cause == Cause::Denied
        {
            self.read_keys().await?;
        }
        status
    }

    async fn read_keys(&self) -> Result<Keys, Failure> {
        let mut client = self.channel.client(KvClient::with_origin);
        let reply = ask("Range", client.range(Keys::request())).await?;
        Ok(Keys(reply.kvs))
    }

    async fn list_members(&self) -> Result<Vec<Member>, Failure> {
        let mut client = self.channel.client(ClusterClient::with_origin);
        let reply = ask("MemberList", client.member_list(pb::MemberListRequest {})).await?;
        Ok(sorted_members(reply.members))
    }

    /// The member list is a local read, made current by the linearizable read of the keys before
    /// it. The keys and the list are of one moment only if the list was the same before the keys
    /// were read: otherwise a removal could show without its mark.
    async fn roster(
        &mut self,
        cluster: ClusterId,
        status: &pb::StatusResponse,
    ) -> Result<Roster, Failure> {
        if status.is_learner {
            return Err(Failure::from_listener(Cause::Learner, "it is a learner"));
        }
        if leader_in(status).is_none() {
            return Err(Failure::from_listener(Cause::NoLeader, "it has no leader"));
        }

        for _ in 0..ROSTER_ATTEMPTS {
            let keys = self.read_keys().await?;
            let members = self.list_members().await?;
            if members == self.members {
                return Ok(roster_of(cluster, members, &keys, &status.errors));
            }
            self.members = members;
        }
        Err(unreadable("its member list keeps changing"))
    }

    /// A cluster that is behind this member's own version is being upgraded, and may catch up at
    /// any moment.
    fn forget_release_if_behind(&mut self, own_version: &str) {
        let own = Version::parse(own_version).map(|version| version.release);
        self.cached_release
            .take_if(|cached| cached.release.is_some() && cached.release < own);
    }

    async fn cluster_release(
        &mut self,
        peer_port: &Target,
        peer_tls: &Arc<ClientConfig>,
    ) -> Option<Release> {
        if let Some(cached) = &self.cached_release
            && cached.asked.elapsed() < RELEASE_MAX_AGE
        {
            return cached.release;
        }

        let version = self.cluster_version(peer_port, peer_tls).await;
        let release = version.as_deref().and_then(Release::of_cluster);
        // A cluster that has yet to settle on its version is asked again the next time.
        let is_undecided = version.is_some() && release.is_none();
        self.cached_release = if is_undecided {
            None
        } else {
            Some(CachedRelease {
                release,
                asked: Instant::now(),
            })
        };
        release
    }

    async fn cluster_version(
        &self,
        peer_port: &Target,
        peer_tls: &Arc<ClientConfig>,
    ) -> Option<String> {
        #[derive(Deserialize)]
        struct Versions {
            etcdcluster: String,
        }

        let page = match self.channel.get("/version").await {
            Ok(page) => page,
            // With --listen-client-http-urls, the client port serves only gRPC.
            Err(_) => rpc::fetch(peer_port, peer_tls, "/version").await.ok()?,
        };
        let versions: Versions = serde_json::from_slice(page.body()).ok()?;
        Some(versions.etcdcluster)
    }
}

/// Waits for a call's reply for as long as a probe may. `method` names the call in a timeout.
async fn ask<R>(
    method: &str,
    call: impl Future<Output = Result<Response<R>, Status>>,
) -> Result<R, Failure> {
    let reply = async { call.await.map(Response::into_inner).map_err(explain) };
    answered(method, reply).await
}

fn explain(status: Status) -> Failure {
    if is_denial(&status) {
        let detail = "etcd's authentication does not admit this node";
        return Failure::from_listener(Cause::Denied, detail);
    }
    failure_of(status)
}

fn leader_in(status: &pb::StatusResponse) -> Option<MemberId> {
    match status.leader {
        0 => None,
        id => Some(MemberId(id)),
    }
}

fn roster_of(cluster: ClusterId, members: Vec<Member>, keys: &Keys, alarms: &[String]) -> Roster {
    let intent = keys.find(INTENT_KEY).map(|pair| Intent {
        revision: Revision(pair.mod_revision),
        claim: serde_json::from_slice(&pair.value).ok(),
    });
    let own_id = cluster.to_string();
    Roster {
        cluster,
        members,
        intent,
        replaced: keys
            .below(REPLACED_PREFIX)
            .map(|(member, _)| member)
            .collect(),
        kept_seats: kept_seats(keys),
        no_space: alarms.iter().any(|alarm| alarm.contains("NOSPACE")),
        corrupt: alarms
            .iter()
            .filter(|alarm| alarm.contains("CORRUPT"))
            .map(|alarm| alarmed_member(alarm))
            .collect(),
        supersedes: keys
            .below(SUPERSEDED_PREFIX)
            .filter(|(_, successor)| *successor == own_id.as_bytes())
            .map(|(superseded, _)| superseded)
            .collect(),
    }
}

fn kept_seats(keys: &Keys) -> Vec<KeptSeat> {
    let seat = |(member, value): (MemberId, &[u8])| {
        let (_, revision) = keys.get(&format!("{PAUSED_PREFIX}{member}"));
        let pause = serde_json::from_slice(value).ok()?;
        Some(KeptSeat {
            member,
            revision,
            pause,
        })
    };
    keys.below(PAUSED_PREFIX).filter_map(seat).collect()
}

/// Reads `memberID:7 alarm:CORRUPT`. etcd leaves the ID out when it does not know the member.
fn alarmed_member(alarm: &str) -> MemberId {
    let id: Option<u64> = alarm
        .split_whitespace()
        .find_map(|word| word.strip_prefix("memberID:")?.parse().ok());
    MemberId(id.unwrap_or(0))
}

/// A member in the peer port's `/members` page.
#[derive(Deserialize)]
struct ListedMember {
    id: u64,
    name: Option<String>,
    #[serde(rename = "peerURLs")]
    peer_urls: Option<Vec<String>>,
    #[serde(rename = "clientURLs")]
    client_urls: Option<Vec<String>>,
    #[serde(rename = "isLearner", default)]
    is_learner: bool,
}

/// What the peer port says. It answers without a quorum, when the client port does not.
pub async fn raft_view(
    pages: &mut rpc::Pages,
    peer_port: &Target,
    tls: &Arc<ClientConfig>,
) -> Result<RaftView, Failure> {
    let page = pages.get(peer_port, tls, "/members").await?;
    let listed: Option<Vec<ListedMember>> = serde_json::from_slice(page.body())
        .map_err(|_| unreadable("its member list cannot be read"))?;
    let cluster: Option<ClusterId> = page
        .headers()
        .get("x-etcd-cluster-id")
        .and_then(|id| id.to_str().ok()?.parse().ok());

    let members = listed.into_iter().flatten().map(|member| pb::Member {
        id: member.id,
        name: member.name.unwrap_or_default(),
        peer_urls: member.peer_urls.unwrap_or_default(),
        client_urls: member.client_urls.unwrap_or_default(),
        is_learner: member.is_learner,
    });
    Ok(RaftView {
        cluster: cluster.ok_or_else(|| unreadable("it names no cluster"))?,
        members: sorted_members(members),
    })
}

fn sorted_members(listed: impl IntoIterator<Item = pb::Member>) -> Vec<Member> {
    let mut members: Vec<Member> = listed
        .into_iter()
        .map(|member| Member {
            id: MemberId(member.id),
            name: member.name,
            peer_urls: sorted_urls(member.peer_urls),
            client_urls: sorted_urls(member.client_urls),
            learner: member.is_learner,
        })
        .collect();
    members.sort_by_key(|member| member.id);
    members
}

fn sorted_urls(mut urls: Vec<String>) -> Vec<Url> {
    urls.sort();
    urls.into_iter().map(Url).collect()
}

fn unreadable(detail: &str) -> Failure {
    Failure::from_listener(Cause::Protocol, detail)
}

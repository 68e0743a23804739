//! etcd's membership rules, and the keys that agents write. `tests/conformance.rs` holds them against real etcd.

use crate::{
    model::{Change, ClusterId, Intent, Member, MemberId, Revision, Roster, Url, majority},
    plan::{Call, CallError, Reply},
};

/// What the member that takes a call believes about the others.
pub struct Beliefs<'a> {
    /// For up to 39 s after a silent failure, etcd goes on believing this.
    pub is_connected: &'a dyn Fn(MemberId) -> bool,
    /// A learner that has died since still counts.
    pub is_caught_up: &'a dyn Fn(MemberId) -> bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cluster {
    pub roster: Roster,
    pub next_member: u64,
    pub next_revision: i64,
    /// Its authentication is on, and knows no agent.
    pub denies_agents: bool,
}

fn refused<T>(why: &str) -> Result<T, CallError> {
    Err(CallError::Refused(why.to_owned()))
}

impl Cluster {
    /// The founders get the IDs 1, 2, and so on.
    pub fn new(cluster: ClusterId, founders: impl Iterator<Item = Vec<Url>>) -> Cluster {
        let members: Vec<Member> = founders
            .zip(1..)
            .map(|(urls, id)| member(MemberId(id), urls, false))
            .collect();
        let next_member = members.len() as u64 + 1;
        let roster = Roster {
            cluster,
            members,
            intent: None,
            replaced: Vec::new(),
            no_space: false,
            corrupt: Vec::new(),
            supersedes: Vec::new(),
        };
        Cluster {
            roster,
            next_member,
            next_revision: 1,
            denies_agents: false,
        }
    }

    /// What a recovery makes. Its members' IDs follow its own, so that no two clusters share one.
    pub fn recovered(cluster: ClusterId, urls: Vec<Url>, supersedes: Vec<ClusterId>) -> Cluster {
        let roster = Cluster::new(cluster, std::iter::empty()).roster;
        let members = vec![member(MemberId(cluster.0), urls, false)];
        Cluster {
            roster: Roster {
                members,
                supersedes,
                ..roster
            },
            next_member: cluster.0 + 1,
            next_revision: cluster.0 as i64,
            denies_agents: false,
        }
    }

    /// A member has reached a quorum. All have one name, since nothing may depend on names.
    pub fn publish(&mut self, id: MemberId) {
        for member in self
            .roster
            .members
            .iter_mut()
            .filter(|member| member.id == id && !member.has_started())
        {
            (member.name, member.client_urls) = ("cp".to_owned(), vec![Url(String::new())]);
        }
    }

    /// For a cluster that has a quorum.
    pub fn call(&mut self, call: &Call, beliefs: &Beliefs) -> Result<Reply, CallError> {
        match call {
            Call::AddLearner(urls) => return self.add_learner(urls, beliefs).map(Reply::Added),
            Call::TakeIntent(_) if self.roster.intent.is_some() || self.roster.no_space => {
                refused("not written")?
            }
            Call::TakeIntent(claim) => {
                self.roster.intent = Some(Intent {
                    revision: Revision(self.next_revision),
                    claim: Some(claim.clone()),
                });
                self.next_revision += 1;
                if let Change::Replace { member } = claim.change
                    && let Err(place) = self.roster.replaced.binary_search(&member)
                {
                    self.roster.replaced.insert(place, member);
                }
            }
            Call::DropIntent { revision, unmark } => {
                self.roster
                    .intent
                    .take_if(|it| it.revision == *revision)
                    .map_or_else(|| refused("another intent"), Ok)?;
                self.roster
                    .replaced
                    .retain(|member| Some(*member) != *unmark);
            }
            Call::TryWrite if self.roster.no_space => refused("no space")?,
            Call::HandOver(_) | Call::TryWrite => {}
            Call::Disarm => self.roster.no_space = false,
            Call::Apply(checked) => self.change(checked.change(), beliefs)?,
        }
        Ok(Reply::Done)
    }

    pub fn add_learner(&mut self, urls: &[Url], beliefs: &Beliefs) -> Result<MemberId, CallError> {
        let voters = self.roster.voters().count();
        let connected = self
            .roster
            .voters()
            .filter(|voter| (beliefs.is_connected)(voter.id))
            .count();
        if voters > 1 && connected < majority(voters + 1) {
            return Err(CallError::Unhealthy);
        }
        if self.is_taken(urls, None) || self.roster.learners().next().is_some() {
            return refused("the URL or the learner's place is taken");
        }
        let id = MemberId(self.next_member);
        self.next_member += 1;
        self.roster.members.push(member(id, urls.to_vec(), true));
        Ok(id)
    }

    pub fn change(&mut self, change: &Change, beliefs: &Beliefs) -> Result<(), CallError> {
        let id = change.member();
        let Some(index) = self.roster.members.iter().position(|it| it.id == id) else {
            return refused("no such member");
        };
        let is_learner = self.roster.members[index].learner;
        match change {
            Change::Promote { .. } if !is_learner || !(beliefs.is_caught_up)(id) => {
                return refused("not a learner in sync");
            }
            Change::Promote { .. } => self.roster.members[index].learner = false,
            Change::Move { urls, .. } if self.is_taken(urls, Some(id)) => {
                return refused("the URL is taken");
            }
            Change::Move { urls, .. } => self.roster.members[index].peer_urls = urls.clone(),
            Change::Replace { .. } | Change::Leave { .. } => {
                let rest: Vec<&Member> = self
                    .roster
                    .voters()
                    .filter(|voter| voter.id != id)
                    .collect();
                let lacks = |has: &dyn Fn(&Member) -> bool| {
                    rest.iter().filter(|it| has(it)).count() < majority(rest.len())
                };
                let is_unsafe =
                    (beliefs.is_connected)(id) && lacks(&|it| (beliefs.is_connected)(it.id));
                if !is_learner && (is_unsafe || lacks(&Member::has_started)) {
                    return Err(CallError::Unhealthy);
                }
                self.roster.members.remove(index);
            }
            Change::Restart { .. } | Change::Defragment { .. } => {
                unreachable!("a pause is not a call")
            }
        }
        Ok(())
    }

    fn is_taken(&self, urls: &[Url], except: Option<MemberId>) -> bool {
        self.roster
            .members
            .iter()
            .any(|it| Some(it.id) != except && it.peer_urls.iter().any(|url| urls.contains(url)))
    }
}

fn member(id: MemberId, peer_urls: Vec<Url>, learner: bool) -> Member {
    Member {
        id,
        name: String::new(),
        peer_urls,
        client_urls: Vec::new(),
        learner,
    }
}

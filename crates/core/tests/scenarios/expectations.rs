//! The lines of a scenario that start with `=>`: what must be so, and when.

use std::time::Duration;

use proof::world::Host;
use quorumd_core::{
    model::{Blocker, Code, Data, ExtraArgs, Member, Phase, Version},
    plan::Answer,
};

use crate::{
    cluster::{Cluster, Node, SOON, ticks_in},
    codes,
    error::ScenarioError,
    script,
};

pub struct Expectation {
    timing: Timing,
    fact: Fact,
}

#[derive(Clone, Copy)]
enum Timing {
    Now,
    /// Time passes until the fact holds.
    Soon,
    /// The fact holds now, and after every tick of this time.
    Throughout(Duration),
}

enum Fact {
    OfNode { name: String, fact: NodeFact },
    ClusterIsHealthy,
    Voters(Vec<String>),
    Learners(Vec<String>),
}

enum NodeFact {
    Waits(Code),
    SaysClusterWaits(Code),
    Hints,
    IsHealthyVoter,
    IsInPhase(Phase),
    RunsNoEtcd,
    RunsVersion(Version),
    RunsWithFlags(ExtraArgs),
    /// The reasons, oldest first.
    HasSetAside(Vec<String>),
    RunsImage {
        id: u64,
        is_on_trial: bool,
    },
    Refuses,
    Succeeds,
}

enum Verdict {
    Fails,
    /// With the node's message, if the fact is about something that it says.
    Holds(Option<String>),
}

impl Expectation {
    pub fn parse(text: &str) -> Result<Expectation, ScenarioError> {
        let words = script::words(text);
        let (timing, rest) = match words.as_slice() {
            ["soon", rest @ ..] => (Timing::Soon, rest),
            ["for", time, rest @ ..] => (Timing::Throughout(script::duration(time)?), rest),
            rest => (Timing::Now, rest),
        };
        let fact = Fact::parse(rest)?;
        Ok(Expectation { timing, fact })
    }

    /// The blocker code that it expects of a node or of the cluster.
    pub fn code(&self) -> Option<Code> {
        match &self.fact {
            Fact::OfNode {
                fact: NodeFact::Waits(code) | NodeFact::SaysClusterWaits(code),
                ..
            } => Some(*code),
            _ => None,
        }
    }

    /// Runs the clock as far as the expectation says. Returns the message of that last moment.
    pub fn check(&self, cluster: &mut Cluster) -> Result<Option<String>, ScenarioError> {
        match self.timing {
            Timing::Now => {}
            Timing::Soon => {
                for _ in 0..ticks_in(SOON) {
                    if self.holds(cluster)? {
                        break;
                    }
                    cluster.tick()?;
                }
            }
            Timing::Throughout(duration) => {
                for _ in 0..ticks_in(duration) {
                    if !self.holds(cluster)? {
                        break;
                    }
                    cluster.tick()?;
                }
            }
        }

        match self.fact.judge(cluster)? {
            Verdict::Holds(message) => Ok(message),
            Verdict::Fails => Err(ScenarioError::Unmet),
        }
    }

    fn holds(&self, cluster: &Cluster) -> Result<bool, ScenarioError> {
        Ok(matches!(self.fact.judge(cluster)?, Verdict::Holds(_)))
    }
}

impl Fact {
    fn parse(words: &[&str]) -> Result<Fact, ScenarioError> {
        Ok(match words {
            ["the", "cluster", "is", "healthy"] => Fact::ClusterIsHealthy,
            ["the", "cluster", "waits", "says", name, code] => Fact::OfNode {
                name: (*name).to_owned(),
                fact: NodeFact::SaysClusterWaits(codes::parse(code)?),
            },
            ["the", "voters", "are", names @ ..] => {
                Fact::Voters(names.iter().map(|name| (*name).to_owned()).collect())
            }
            ["the", "learner", "is", name] => Fact::Learners(vec![(*name).to_owned()]),
            ["there", "is", "no", "learner"] => Fact::Learners(Vec::new()),
            [name, rest @ ..] => Fact::OfNode {
                name: (*name).to_owned(),
                fact: NodeFact::parse(rest)?,
            },
            [] => return Err(ScenarioError::UnknownExpectation),
        })
    }

    fn judge(&self, cluster: &Cluster) -> Result<Verdict, ScenarioError> {
        let holds = match self {
            Fact::OfNode { name, fact } => {
                let host = cluster.host_of(name)?;
                return Ok(fact.judge(&cluster.nodes[host], &cluster.world.hosts[host]));
            }
            Fact::ClusterIsHealthy => cluster.is_healthy(),
            Fact::Voters(names) => are_exactly(cluster, names, |member| !member.learner)?,
            Fact::Learners(names) => are_exactly(cluster, names, |member| member.learner)?,
        };
        Ok(Verdict::plain(holds))
    }
}

/// Whether the members of a kind are those whose data the named nodes hold, and no others.
fn are_exactly(
    cluster: &Cluster,
    names: &[String],
    is_of_kind: fn(&Member) -> bool,
) -> Result<bool, ScenarioError> {
    let mut held = Vec::new();
    for name in names {
        held.push(&cluster.world.hosts[cluster.host_of(name)?].data);
    }
    let Some(roster) = cluster.roster() else {
        return Ok(names.is_empty());
    };

    let listed: Vec<Data> = roster
        .members
        .iter()
        .filter(|member| is_of_kind(member))
        .map(|member| Data::Member {
            cluster: roster.cluster,
            member: member.id,
        })
        .collect();
    Ok(listed.len() == held.len() && listed.iter().all(|data| held.contains(&data)))
}

impl NodeFact {
    fn parse(words: &[&str]) -> Result<NodeFact, ScenarioError> {
        Ok(match words {
            ["waits", code] => NodeFact::Waits(codes::parse(code)?),
            ["hints"] => NodeFact::Hints,
            ["is", "a", "healthy", "voter"] => NodeFact::IsHealthyVoter,
            ["is", "in", "the", "phase", phase] => NodeFact::IsInPhase(parse_phase(phase)?),
            ["runs", "no", "etcd"] => NodeFact::RunsNoEtcd,
            ["runs", "etcd", version] => NodeFact::RunsVersion(script::version(version)?),
            ["runs", "etcd", "with", "no", "flags"] => NodeFact::RunsWithFlags(ExtraArgs::new()),
            ["runs", "etcd", "with", flag] => {
                let (name, value) = script::flag(flag)?;
                NodeFact::RunsWithFlags([(name.to_owned(), vec![value.to_owned()])].into())
            }
            [verb @ ("keeps" | "tries"), "image", id] => NodeFact::RunsImage {
                id: id
                    .parse()
                    .map_err(|_| ScenarioError::bad_value(id, "a number"))?,
                is_on_trial: *verb == "tries",
            },
            ["has", "set", "nothing", "aside"] => NodeFact::HasSetAside(Vec::new()),
            ["has", "set", "aside", reasons @ ..] => {
                NodeFact::HasSetAside(reasons.iter().map(|reason| (*reason).to_owned()).collect())
            }
            ["refuses"] => NodeFact::Refuses,
            ["succeeds"] => NodeFact::Succeeds,
            _ => return Err(ScenarioError::UnknownExpectation),
        })
    }

    fn judge(&self, node: &Node, host: &Host) -> Verdict {
        let status = node.status();
        let phase = status.map(|status| status.phase);
        let blocker = status.and_then(|status| status.blocker.as_ref());
        let cluster_blocker = status.and_then(|status| status.cluster_blocker.as_ref());
        let answer = node.agent.as_ref().and_then(|agent| agent.answer.as_ref());
        let running = host.etcd.as_ref().map(|launch| &launch.setup);

        match self {
            NodeFact::Waits(code) => Verdict::on_blocker(blocker, *code),
            NodeFact::SaysClusterWaits(code) => Verdict::on_blocker(cluster_blocker, *code),
            NodeFact::Hints => {
                blocker.map_or(Verdict::Fails, |blocker| Verdict::saying(&blocker.hint))
            }
            NodeFact::IsHealthyVoter => {
                Verdict::plain(phase == Some(Phase::Voter) && blocker.is_none())
            }
            NodeFact::IsInPhase(wanted) => Verdict::plain(phase == Some(*wanted)),
            NodeFact::RunsNoEtcd => Verdict::plain(running.is_none()),
            NodeFact::RunsVersion(version) => {
                Verdict::plain(running.is_some_and(|setup| setup.version == Some(*version)))
            }
            NodeFact::RunsWithFlags(flags) => {
                Verdict::plain(running.is_some_and(|setup| setup.flags == *flags))
            }
            NodeFact::RunsImage { id, is_on_trial } => {
                let running = host.disk.map_or(0, |disk| disk.running.image.id.0);
                Verdict::plain(running == *id && host.image_on_trial().is_some() == *is_on_trial)
            }
            NodeFact::HasSetAside(reasons) => {
                let discarded = node.agent.iter().flat_map(|agent| &agent.discarded);
                Verdict::plain(
                    discarded
                        .map(ToString::to_string)
                        .eq(reasons.iter().cloned()),
                )
            }
            NodeFact::Refuses => match answer {
                Some(Answer::Refused(why) | Answer::AlreadyExists(why) | Answer::NotFound(why)) => {
                    Verdict::saying(why)
                }
                Some(Answer::Done(_)) | None => Verdict::Fails,
            },
            NodeFact::Succeeds => match answer {
                Some(Answer::Done(message)) => Verdict::saying(message),
                _ => Verdict::Fails,
            },
        }
    }
}

fn parse_phase(word: &str) -> Result<Phase, ScenarioError> {
    serde_json::from_value(word.into()).map_err(|_| ScenarioError::bad_value(word, "a phase"))
}

impl Verdict {
    fn plain(holds: bool) -> Verdict {
        if holds {
            Verdict::Holds(None)
        } else {
            Verdict::Fails
        }
    }

    fn saying(message: &str) -> Verdict {
        Verdict::Holds(Some(message.trim().to_owned()))
    }

    fn on_blocker(blocker: Option<&Blocker>, code: Code) -> Verdict {
        match blocker {
            Some(blocker) if blocker.code == code => Verdict::saying(&blocker.message),
            _ => Verdict::Fails,
        }
    }
}

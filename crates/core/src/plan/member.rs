//! A node that has a member: it keeps etcd running, becomes a voter, and follows its own address and settings.

use super::{
    context::{Context, Read},
    cure, doubt, founding, joining, moved,
    restart::{self, Restart},
    setup,
    step::{Decision, Start, Step},
    successor, trial, upkeep,
};
use crate::model::{
    Blocker, Change, Code, Data, Discard, Launch, Member, Membership, Operation, Origin, Peer,
    Phase, Role, Stored, listed,
};

pub(super) fn decide(context: &Context, membership: &Membership) -> Decision {
    if let Some(decision) =
        end_of_membership(context, membership).or_else(|| successor::follow(context, membership))
    {
        return decision;
    }
    let entry = context
        .members()
        .iter()
        .find(|member| member.id == membership.member);
    let phase = match entry {
        _ if !membership.has_data => Phase::Joining,
        _ if !membership.proven
            && membership.charter.is_some()
            && context.own_roster().is_none() =>
        {
            Phase::Founding
        }
        Some(entry) if entry.learner => Phase::Learner,
        _ => Phase::Voter,
    };
    match (
        moved::find_original(context, membership, entry),
        context.running(),
    ) {
        (Some(blocker), None) => Decision::wait(Phase::Waiting, blocker),
        (Some(blocker), Some(_)) => Decision::act(Phase::Waiting, blocker, Step::StopEtcd),
        (None, None) => start(context, membership, entry, phase)
            .unwrap_or_else(|blocker| Decision::wait(phase, blocker)),
        (None, Some((launch, _))) => match entry.filter(|entry| entry.learner) {
            Some(entry) => learner(context, entry, launch, phase),
            None => voter(context, membership, entry, launch, phase),
        },
    }
}

/// The ways in which a member stops being one: its charter is void, it was removed, or its data is lost.
fn end_of_membership(context: &Context, membership: &Membership) -> Option<Decision> {
    let end = |role: Role, discard: Option<Discard>, message: &str| {
        let step = Step::Store(Stored {
            discard,
            ..context.stored.with_role(role)
        });
        Some(Decision::act(
            Phase::Waiting,
            Blocker::passing(Code::Changing, message),
            step,
        ))
    };
    let cluster = Some(membership.cluster);
    if let Some(charter) = membership
        .charter
        .as_ref()
        .filter(|it| !membership.proven && founding::is_dead(context, it))
    {
        return end(
            founding::released(charter),
            Some(Discard::Unused),
            "the other founders renounced the charter",
        );
    }

    let read = context.read().filter(|read| context.is_up_to_date(*read));
    let entry = read.and_then(|read| read.roster.member(membership.member));
    if let (Some(read), None) = (read, entry) {
        return match context.seen.request.map(|request| request.operation) {
            // The operator is still to be told that it worked.
            Some(Operation::Remove(member)) if member == membership.member => None,
            // Nobody chose the moment, so the data stays for as long as the machine does.
            _ if context.seen.local.is_terminating => end(
                Role::Retired { cluster },
                Some(Discard::Replaced),
                "this member has left",
            ),
            Some(Operation::Leave | Operation::Vacate) => end(
                Role::Retired { cluster },
                Some(Discard::Left),
                "this member has left",
            ),
            _ if read.roster.replaced.contains(&membership.member) => end(
                Role::Outsider { cluster },
                Some(Discard::Replaced),
                "this member was replaced",
            ),
            _ => end(
                Role::Retired { cluster },
                None,
                "an operator removed this member",
            ),
        };
    }

    let has_run = membership.has_data || entry.is_some_and(Member::has_started);
    let discard = match context.seen.local.data {
        _ if !has_run || context.running().is_some() => return None,
        Data::Empty => None,
        Data::Partial => Some(Discard::Incomplete),
        Data::Member { .. } | Data::Unreadable(_) => return None,
    };
    end(
        Role::Outsider { cluster },
        discard,
        "this member's data is gone",
    )
}

fn start(
    context: &Context,
    membership: &Membership,
    entry: Option<&Member>,
    phase: Phase,
) -> Result<Decision, Blocker> {
    let placement = context.fit_to_start()?;
    let read = context.read();
    let relayed = membership.has_data && read.is_none() && moved::needs_relay(context, membership);
    let launch = setup::launch(context, placement, relayed)?;
    moved::await_own_address(context, entry)?;

    let start = if membership.has_data {
        // If this disk is a copy, the original has to be heard before a second etcd runs under its ID.
        let since = context.memory.network_since;
        // So does a successor, or former members that start together would bring the old cluster back beside it.
        let is_known = |peer: &Peer| {
            let is_fellow = peer
                .report()
                .is_some_and(|it| it.role.cluster().is_none_or(|it| it == membership.cluster));
            peer.agent_asked_since(since) && (is_fellow || peer.etcd_asked_since(since))
        };
        let has_asked_all = !context.seen.discovery.pending
            && context
                .others()
                .filter(|peer| peer.origin >= Origin::Member)
                .all(is_known);
        // Neither holds up a learner that a working cluster lists at this address: it has no vote to misuse.
        let listed_as = read
            .filter(|read| context.is_up_to_date(*read))
            .and_then(|it| it.roster.member(membership.member));
        let is_expected =
            listed_as.is_some_and(|it| it.learner && it.is_registered_at(&placement.advertised));
        if !has_asked_all && !is_expected {
            return Err(Blocker::passing(
                Code::Starting,
                "asking the other members before etcd starts",
            ));
        }
        successor::await_recovery(context, membership)?;
        Start::Resume
    } else {
        let read = read
            .filter(|read| context.is_up_to_date(*read))
            .ok_or_else(|| joining::no_cluster(context))?;
        Start::Join {
            member: membership.member,
            members: read.roster.members.clone(),
        }
    };
    Ok(context.start_etcd(phase, Step::StartEtcd { launch, start }))
}

fn learner(context: &Context, entry: &Member, launch: &Launch, phase: Phase) -> Decision {
    let wait = |blocker| Decision::wait(phase, blocker);
    let passing = |code, message: &str| wait(Blocker::passing(code, message));
    let placement = match context.placement() {
        Ok(placement) => placement,
        Err(blocker) => return wait(blocker),
    };
    let Some(read) = context.read() else {
        // The stored list may be from before this member's promotion, and its own setup may be why no quorum answers.
        let goes_back = trial::must_go_back(context) && context.is_stalled();
        let step = if goes_back {
            Some(Step::StopEtcd)
        } else {
            cure::after_stall(context).map(Step::StopForCure)
        };
        return Decision {
            step,
            ..wait(joining::no_cluster(context))
        };
    };
    let member = entry.id;
    // Updating a learner's URL makes etcd 3.5 list it as a voter, so it starts over instead.
    if !entry.is_registered_at(&placement.advertised) {
        return passing(
            Code::Changing,
            "the address changed, so the join starts over",
        )
        .wanting(Change::Replace { member });
    }
    if context
        .seen
        .policy
        .size
        .is_some_and(|size| read.roster.voters().count() >= size)
    {
        return passing(Code::ClusterFull, "the cluster filled up during the join")
            .wanting(Change::Replace { member });
    }
    let can_restart = restart::can_restart(context).is_ok();
    // A trial that began as a learner's cure, or as its only way to run, goes on when it votes.
    let stays_on_trial = launch.trial.is_some()
        && context.wanted() == Ok(&launch.setup)
        && !trial::must_go_back(context);
    let is_outdated = setup::launch(context, placement, false).is_ok_and(|next| {
        let setup = if stays_on_trial {
            launch.setup.clone()
        } else {
            next.setup
        };
        *launch
            != Launch {
                setup,
                trial: launch.trial,
                ..next
            }
    });
    if (is_outdated || restart::is_asked_for(context)) && can_restart {
        return Decision::act(
            phase,
            Blocker::passing(Code::Starting, "etcd's settings changed"),
            Step::StopEtcd,
        );
    }
    // The snapshot swallows the answer to etcd's first request, and its client port stays mute until that times out.
    let is_mute = context.own().is_none_or(|own| own.etcd_view().is_none());
    if context.seen.local.applied_snapshot && is_mute && phase == Phase::Learner && can_restart {
        return Decision::act(
            phase,
            Blocker::passing(Code::CatchingUp, "etcd restarts on the leader's snapshot"),
            Step::StopEtcd,
        );
    }
    if phase != Phase::Learner || !has_caught_up(context, read) {
        let catching_up =
            || Blocker::passing(Code::CatchingUp, "etcd is catching up with the leader");
        return wait(context.etcd_failed().unwrap_or_else(catching_up));
    }
    passing(Code::Changing, "asking to become a voter").wanting(Change::Promote { member })
}

/// etcd's own measure is 90% of the leader's log. Asking sooner would hold the turn for nothing.
fn has_caught_up(context: &Context, read: Read) -> bool {
    let own = context.own().and_then(|own| own.etcd_view());
    own.is_some_and(|own| own.raft_index >= read.etcd.raft_index - read.etcd.raft_index / 10)
}

fn voter(
    context: &Context,
    membership: &Membership,
    entry: Option<&Member>,
    launch: &Launch,
    phase: Phase,
) -> Decision {
    let unhealthy = context
        .own_roster()
        .is_none()
        .then(|| not_serving(context, membership));
    let blocker = context
        .fit_to_start()
        .err()
        .or_else(|| successor::split(context, membership))
        .or(unhealthy);
    let steady = Decision {
        phase,
        blocker,
        step: None,
        want: None,
    };
    let Some(placement) = context
        .placement()
        .ok()
        .filter(|_| !context.seen.local.defragmenting)
    else {
        return steady;
    };
    if let Err(blocker) = moved::await_own_address(context, entry) {
        return Decision::wait(phase, blocker);
    }

    let member = membership.member;
    // No relay helps an etcd that is mute, and a restart would end its trial before the verdict.
    let hangs_on_trial = context.on_trial().is_some()
        && context.own().is_none_or(|own| own.etcd_cluster().is_none());
    let is_lost = context.is_stalled() && context.read().is_none() && !hangs_on_trial;
    let relayed = moved::needs_relay(context, membership) && (launch.relayed || is_lost);
    let restart = match restart::needed(context, member, placement, relayed) {
        Some(Restart::Now) => {
            return Decision {
                step: Some(Step::StopEtcd),
                ..steady
            };
        }
        Some(Restart::ForCure(permit)) => {
            return Decision {
                step: Some(Step::StopForCure(permit)),
                ..steady
            };
        }
        Some(Restart::InTurn(change)) => Some(change),
        None => None,
    };
    let step = if trial::must_go_back(context) {
        None
    } else {
        trial::step(context)
    };
    let steady = Decision { step, ..steady };
    // The address comes first, and through any voter: a member that the leader cannot find may never serve without it.
    if let Some(urls) = context
        .read()
        .and_then(|read| moved::new_urls(read.roster, member, placement))
    {
        return steady.wanting(Change::Move { member, urls });
    }
    let Some(roster) = context.own_roster() else {
        return Decision {
            want: restart,
            ..steady
        };
    };
    let dead_learner = roster
        .learners()
        .find(|learner| context.is_confirmed_dead(roster, learner));
    let removal = dead_learner.map(|learner| Change::Replace { member: learner.id });
    let pause = restart
        .or_else(|| upkeep::may_defragment(context).then_some(Change::Defragment { member }));
    // The removal needs the key, and the pause may be what lets that be written again.
    let lacks_key = roster.no_space
        || !roster.corrupt.is_empty()
        || context.memory.is_key_refused(context.seen.now);
    let want = if lacks_key {
        pause.or(removal)
    } else {
        removal.or(pause)
    };
    Decision {
        want,
        step: steady.step.or_else(|| upkeep::disarm(context)),
        ..steady
    }
}

fn not_serving(context: &Context, membership: &Membership) -> Blocker {
    if let Some(blocker) = context.etcd_failed() {
        return blocker;
    }
    if context.seen.local.defragmenting {
        return Blocker::passing(Code::Changing, "etcd is being defragmented");
    }
    // A mute etcd holds each read until it times out, so a stall is certain only seconds after it could be told.
    let is_overdue = context
        .running()
        .is_some_and(|(_, started)| context.seen.now.since(started) >= context.stall());
    if context.is_starting() && !is_overdue && context.own_rebuff().is_none() {
        return Blocker::passing(Code::Starting, "etcd is starting");
    }
    if let Some(blocker) = doubt::in_own_cluster(context)
        && (context.read().is_none() || context.own_rebuff().is_some())
    {
        return blocker;
    }
    let cluster = membership.cluster;
    if let Some(other) = context
        .clusters_with_quorum()
        .into_iter()
        .find(|other| *other != cluster)
    {
        let message = format!(
            "this member's cluster {cluster} has no quorum here, and cluster {other} answers"
        );
        return Blocker::new(Code::SplitCluster, message, successor::CHOOSE);
    }
    if context
        .reads()
        .any(|read| read.etcd.member != membership.member)
    {
        let message = format!("cluster {cluster} has a quorum, but this member is not part of it");
        return Blocker::new(
            Code::NoQuorum,
            message,
            "If this lasts, check TCP port 2380 between the members.",
        );
    }
    let message = match listed(
        context
            .fellow_voters()
            .filter(|member| !context.shows_life(cluster, member)),
    )
    .as_str()
    {
        "" => format!("cluster {cluster} has no quorum"),
        silent => format!("cluster {cluster} has no quorum: no sign of {silent}"),
    };
    Blocker::new(
        Code::NoQuorum,
        message,
        "Bring back a majority of the voters. If they are gone for good, run `quorumd recover`.",
    )
}

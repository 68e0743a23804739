//! What counts as progress and as damage, and which cluster a node takes for its own.

use proof::{
    model::*,
    plan::Step,
    world::{Ailment, seconds},
};

use proof::scene::{LONG, Scene};

const MEBIBYTE: u64 = 1 << 20;

/// A voter whose etcd runs, and does not serve.
fn lagging() -> Scene {
    let mut scene = Scene::voter();
    scene.run(5);
    scene.host().ailment = Some(Ailment::Deaf);
    scene
}

/// A snapshot arrives for 100 s, and then starts over.
fn given_resent_snapshots(scene: &mut Scene) {
    scene.given(|seen| {
        seen.local.vitals.progress = Progress {
            index: 1,
            snapshot_bytes: (1 + seen.now.0.as_secs() % 100) * MEBIBYTE,
        };
    });
}

fn advances(scene: &mut Scene) -> bool {
    scene.plan().report.advances == Some(true)
}

#[test]
fn a_snapshot_that_is_sent_again_is_progress_a_few_times() {
    let mut scene = lagging();
    given_resent_snapshots(&mut scene);
    scene.run(150);
    assert!(advances(&mut scene));
    scene.run(LONG);
    assert!(!advances(&mut scene));
}

#[test]
fn work_on_a_snapshot_that_has_arrived_is_progress_for_a_while() {
    let mut scene = lagging();
    scene.given(|seen| {
        let (index, snapshot_bytes) = if seen.now < seconds(10) {
            (1, MEBIBYTE)
        } else {
            (2, 0)
        };
        seen.local.vitals = Vitals {
            progress: Progress {
                index,
                snapshot_bytes,
            },
            last_active: seen.now,
        };
    });
    scene.run(60);
    assert!(advances(&mut scene));
    scene.run(LONG);
    assert!(!advances(&mut scene));
}

#[test]
fn one_exit_and_a_long_start_are_no_damage() {
    let mut scene = Scene::voter();
    scene.run(5);
    scene.host().exit();
    let exit = scene.host().last_stop.clone();
    scene.given(move |seen| {
        seen.policy.replace_after = Some(seconds(30).0);
        seen.local.last_stop = exit.clone();
        seen.local.culprit = Culprit::Data;
        seen.local.vitals.last_active = seen.now;
    });
    scene.run_until(|scene| scene.host().etcd.is_some());
    scene.host().ailment = Some(Ailment::Frozen);
    scene.run(LONG);
    assert!(!scene.has_taken(|step| matches!(step, Step::Call { .. })));
}

#[test]
fn a_damaged_state_is_not_replaced_while_an_operator_has_to_choose() {
    let mut scene = Scene::voter();
    scene.host().lose_power();
    scene.host().damage_state(NodeId(77));
    scene.host().staged = Data::Member {
        cluster: ClusterId(7),
        member: MemberId(7),
    };
    scene.run(60);
    assert!(!scene.has_taken(|step| matches!(step, Step::Store(_))));
    assert_eq!(scene.blocker().code, Code::StateDamaged);
}

#[test]
fn another_cluster_at_a_former_members_address_is_not_joined() {
    let mut scene = Scene::joiner();
    scene.host().stored.role = Role::Outsider {
        cluster: Some(ClusterId(7)),
    };
    scene.given(|seen| {
        for peer in &mut seen.peers {
            if peer.origin == Origin::Listed {
                peer.origin = Origin::Member;
            }
        }
    });
    scene.run(LONG);
    assert_eq!(scene.roster().members.len(), 3);
    assert_eq!(scene.blocker().code, Code::WrongCluster);
}

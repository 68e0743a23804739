//! Everything that pauses a member takes the turn, an operator's request included.

use proof::{
    model::*,
    plan::{Step, Termination},
};

use proof::scene::{FOLLOWER, LEADER, Scene, assert_says};

const PAUSES: [Operation; 3] = [Operation::Restart, Operation::Defragment, Operation::Reboot];

fn has_paused(scene: &Scene) -> bool {
    scene.has_stopped_etcd()
        || scene.has_taken(|step| matches!(step, Step::Defragment(_) | Step::Reboot))
}

fn unknown_turn() -> Option<Intent> {
    Some(Intent {
        revision: Revision(7),
        claim: None,
    })
}

#[test]
fn a_pause_waits_for_the_turn() {
    for operation in PAUSES {
        let mut scene = Scene::voter();
        scene.roster().intent = unknown_turn();
        scene.ask(operation);
        scene.run(20);
        assert!(
            !has_paused(&scene) && scene.answer.is_none(),
            "{operation:?}"
        );

        scene.roster().intent = None;
        scene.run(2);
        assert!(has_paused(&scene), "{operation:?}");
    }
}

#[test]
fn a_pause_is_refused_while_another_voter_is_down() {
    for operation in PAUSES {
        let mut scene = Scene::voter();
        scene.switch_off(FOLLOWER);
        scene.ask(operation);
        scene.run(20);
        assert!(!has_paused(&scene), "{operation:?}");
        assert_says(scene.refusal(), "needs every voter healthy");
    }
}

#[test]
fn a_leader_does_not_pause_while_its_followers_reach_nobody_else() {
    let mut scene = Scene::leader();
    scene.world.hosts[1].number = 8;
    scene.world.hosts[FOLLOWER].number = 9;
    scene.ask(Operation::Restart);
    scene.run(20);
    assert_says(scene.refusal(), "needs a new leader");
}

#[test]
fn an_abandoned_turn_of_an_unknown_kind_is_cleared() {
    let mut scene = Scene::voter();
    scene.roster().intent = unknown_turn();
    scene.report_of(LEADER).abandoned_intent = Some(Revision(7));
    scene.run(20);
    assert!(scene.roster().intent.is_some());
    scene.run(10);
    assert_eq!(scene.roster().intent, None);
}

#[test]
fn a_machine_is_not_let_go_while_its_member_cannot_leave() {
    let mut scene = Scene::voter();
    scene.switch_off(FOLLOWER);
    scene.given(|seen| seen.local.is_terminating = true);
    scene.run(20);
    assert!(
        matches!(scene.termination(), Some(Termination::Waiting(why)) if why.contains("would cost quorum"))
    );
}

#[test]
fn an_agent_of_an_earlier_release_forbids_pauses_and_fences() {
    let hour = std::time::Duration::from_secs(3600);
    for operation in [Operation::Pause(hour), Operation::Fence(NodeId(1))] {
        let mut scene = Scene::voter();
        scene.report_of(FOLLOWER).heeds_pauses = false;
        scene.ask(operation);
        scene.run(20);
        assert!(!scene.has_stopped_etcd(), "{operation:?}");
        assert_says(scene.refusal(), "earlier release");
    }
}

//! A denied read, a wrong CA and an unreadable report all mean that something is alive there.

use proof::{
    model::*,
    plan::{Answer, Step},
    setups::{self, Nature},
    world::{rebuff, refusal, seconds},
};

use proof::scene::{FOLLOWER, LEADER, LONG, Scene, assert_says};

fn denied() -> Scene {
    let mut scene = Scene::voter();
    scene.world.clusters[0].denies_agents = true;
    scene
}

/// No quorum answers, and the only thing to be heard of the other voters is one failure on an
/// agent's port.
fn alone_beside(cause: Cause) -> Scene {
    let mut scene = Scene::voter();
    scene.switch_off(LEADER);
    scene.switch_off(FOLLOWER);
    scene.given_agent_failure(FOLLOWER, cause);
    scene.run(10);
    scene
}

fn recover(mut scene: Scene, is_forced: bool) -> Scene {
    scene.ask(Operation::Recover(Recovery {
        from_snapshot: true,
        is_dry_run: false,
        is_forced,
        replaces_running: false,
    }));
    scene.run(20);
    scene
}

fn has_begun_recovery(scene: &Scene) -> bool {
    scene.has_taken(|step| matches!(step, Step::Stage { .. }))
}

#[test]
fn each_doubt_has_a_blocker_of_its_own() {
    let mut scene = denied();
    scene.run(LONG);
    assert_eq!(scene.blocker().code, Code::Denied);
    assert_says(&scene.blocker().hint, "Do not recover");
    assert_eq!(alone_beside(Cause::UnknownCa).blocker().code, Code::WrongCa);
    assert_eq!(
        alone_beside(Cause::UnreadableReport).blocker().code,
        Code::UnreadableReport
    );
    assert_eq!(
        alone_beside(Cause::Maintenance).blocker().code,
        Code::NoQuorum
    );
}

#[test]
fn a_denied_read_is_no_stall() {
    let mut scene = denied();
    scene.switch_off(FOLLOWER);
    scene.install(Nature::Sound);
    scene.ask(Operation::Restart);
    scene.run(LONG);
    assert!(!scene.has_stopped_etcd());
}

#[test]
fn denied_agents_take_turns_through_their_reports() {
    let mut scene = denied();
    scene.install(Nature::Sound);
    scene.report_of(FOLLOWER).holds_key = true;
    scene.run(LONG);
    assert!(!scene.has_stopped_etcd());

    scene.report_of(FOLLOWER).holds_key = false;
    scene.assert_rolls_out();
}

#[test]
fn no_trial_begins_beside_a_voter_whose_report_cannot_be_read() {
    let mut scene = Scene::voter();
    scene.given_agent_failure(FOLLOWER, Cause::UnreadableReport);
    scene.install(Nature::Sound);
    scene.assert_held_back("unreadable-report");
}

#[test]
fn a_recovery_is_refused_in_doubt_unless_it_is_forced() {
    let doubts: [fn() -> Scene; 4] = [
        denied,
        || alone_beside(Cause::UnknownCa),
        || alone_beside(Cause::UnreadableReport),
        || alone_beside(Cause::Protocol),
    ];
    for doubt in doubts {
        let scene = recover(doubt(), false);
        assert!(!has_begun_recovery(&scene) && !scene.has_stopped_etcd());
        assert_says(scene.refusal(), "--force");
        assert!(has_begun_recovery(&recover(doubt(), true)));
    }
}

#[test]
fn a_node_in_maintenance_is_no_doubt() {
    assert!(has_begun_recovery(&recover(
        alone_beside(Cause::Maintenance),
        false
    )));
}

#[test]
fn force_does_not_override_a_quorum_that_answers() {
    let scene = recover(Scene::voter(), true);
    assert!(matches!(&scene.answer, Some(Answer::Refused(why)) if why.contains("has a quorum")));
}

#[test]
fn an_expired_ca_permits_the_restart_that_mends_it() {
    let mut scene = Scene::running(Setup {
        trust: vec![Token(0xa)],
        ..setups::first()
    });
    scene.switch_off(LEADER);
    scene.switch_off(FOLLOWER);
    scene.host().wanted.trust = vec![Token(0xb)];
    scene.run(LONG);
    assert!(!scene.has_stopped_etcd(), "a wrong CA alone is doubt");

    scene.given(|seen| {
        let is_old =
            matches!(&seen.local.process, Process::Running { launch, .. } if launch.setup.trust == [Token(0xa)]);
        seen.local.runs_on_expired_ca = is_old;
        if is_old {
            seen.peers[1].etcd = rebuff(seen.now, Cause::Expired);
        }
    });
    scene.run(2);
    assert_eq!(scene.running_setup().trust, [Token(0xb)]);
}

#[test]
fn a_recovery_goes_past_the_highest_revision_that_any_agent_has_seen() {
    let mut scene = Scene::voter();
    scene.world.hosts[LEADER].exit();
    scene.world.hosts[FOLLOWER].exit();
    scene.host().stored.revision_ceiling = Some(Revision(5));
    scene.report_of(LEADER).revision_ceiling = None;
    scene.report_of(FOLLOWER).revision_ceiling = Some(Revision(9));
    let scene = recover(scene, false);
    assert!(scene.has_taken(|step| matches!(
        step,
        Step::Stage {
            revision_ceiling: Some(Revision(9)),
            ..
        }
    )));
}

#[test]
fn a_lone_survivor_says_no_quorum_while_its_last_read_is_still_out() {
    let mut scene = Scene::voter();
    scene.switch_off(LEADER);
    scene.switch_off(FOLLOWER);
    scene.cut_power();
    scene.run(3);
    assert_eq!(scene.blocker().code, Code::Starting);

    scene.given(|seen| seen.peers[1].etcd = refusal(seconds(3)));
    scene.run(2);
    assert_eq!(scene.blocker().code, Code::NoQuorum);
}

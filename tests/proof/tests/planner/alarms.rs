//! While the NOSPACE alarm is raised, turns go through the reports, and nothing stands in the way
//! of its cure.

use proof::{
    model::*,
    plan::Step,
    setups::{self, Nature},
};

use proof::scene::{FOLLOWER, LEADER, LONG, Scene};

fn with_higher_quota(mut scene: Scene) -> Scene {
    scene.roster().no_space = true;
    scene.world.database_bytes = 2 << 30;
    scene.host().wanted = setups::with_flag(&setups::first(), "quota-backend-bytes", 4u64 << 30);
    scene
}

#[test]
fn a_higher_quota_passes_its_trial_on_reads_alone() {
    with_higher_quota(Scene::voter()).assert_rolls_out();
}

#[test]
fn a_turn_through_the_reports_waits_until_every_other_claim_has_ended() {
    for rival in [LEADER, FOLLOWER] {
        let mut scene = with_higher_quota(Scene::voter());
        scene.report_of(rival).wants_turn = true;
        scene.run(LONG);
        assert!(!scene.has_stopped_etcd());
        assert_eq!(
            scene.plan().report.wants_turn,
            rival == FOLLOWER,
            "the lower node ID keeps its claim"
        );

        scene.report_of(rival).wants_turn = false;
        scene.assert_rolls_out();
    }
}

#[test]
fn the_holder_of_the_key_waits_for_a_claim_from_before_the_alarm_ended() {
    let mut scene = Scene::voter();
    scene.install(Nature::Sound);
    scene.report_of(FOLLOWER).wants_turn = true;
    scene.run(LONG);
    assert!(!scene.has_stopped_etcd());
}

#[test]
fn a_dead_learner_does_not_hold_up_the_cure() {
    let mut scene = with_higher_quota(Scene::voter());
    let learner = Member {
        id: MemberId(9),
        learner: true,
        peer_urls: Vec::new(),
        ..scene.roster().members[0].clone()
    };
    scene.roster().members.push(learner);
    scene.given(|seen| seen.policy.replace_after = Some(std::time::Duration::ZERO));
    scene.report_of(LEADER).dead = vec![MemberId(9)];
    scene.assert_rolls_out();
}

#[test]
fn a_mark_does_not_hold_up_disarming() {
    let mut scene = Scene::leader();
    let setup = scene.install(Nature::DiesAtOnce);
    scene
        .host()
        .stored
        .rollout
        .marks
        .fail(&setup, String::new());
    scene.roster().no_space = true;
    scene.run(5);
    assert!(!scene.roster().no_space);
    assert!(!scene.has_taken(|step| matches!(step, Step::StartEtcd { .. })));
}

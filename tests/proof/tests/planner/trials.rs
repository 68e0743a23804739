//! How a trial begins, passes and fails, and what its mark and its hold do.

use proof::{
    model::*,
    plan::{Call, Step},
    setups::{self, Nature},
    world::{self, Slot, World, seconds},
};

use proof::scene::{FOLLOWER, LEADER, LONG, Scene, assert_says};

fn marks_of(setup: &Setup) -> Marks {
    let mut marks = Marks::default();
    marks.fail(setup, "it failed elsewhere".to_owned());
    marks
}

/// The other voters' agents answer, and their etcds have stopped.
fn lose_quorum(scene: &mut Scene) {
    scene.world.hosts[LEADER].exit();
    scene.world.hosts[FOLLOWER].exit();
}

#[test]
fn a_setup_is_kept_only_after_it_has_served_reads_and_writes_for_the_soak() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    scene.run(5);
    assert!(!scene.has_kept(&setup));
    assert_eq!(scene.plan().report.trial, Some(setup.id()));

    scene.run(4);
    assert!(scene.has_kept(&setup));
    assert!(scene.has_taken(|step| matches!(
        step,
        Step::Call {
            call: Call::TryWrite,
            ..
        }
    )));
}

#[test]
fn an_unknown_flag_stops_nothing() {
    let mut scene = Scene::voter();
    scene.install(Nature::UnknownFlag);
    scene.assert_held_back("refuses its flags");
}

#[test]
fn a_bad_setup_is_tried_once_and_the_member_goes_back() {
    for nature in [
        Nature::DiesAtOnce,
        Nature::FatalValue,
        Nature::Hangs,
        Nature::RefusesWrites,
    ] {
        let mut scene = Scene::voter();
        let setup = scene.install(nature);
        scene.run(LONG);
        assert_eq!(
            (scene.starts_on(&setup), scene.running_setup()),
            (1, setups::first()),
            "{nature:?}"
        );
        assert_says(&scene.warnings(), "failed its trial on 10.0.0.2");
    }
}

#[test]
fn another_voters_mark_is_heeded_and_outlasts_a_power_cut() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::DiesAtOnce);
    scene.report_of(FOLLOWER).marks = marks_of(&setup);
    scene.assert_held_back("it failed elsewhere");

    scene.report_of(FOLLOWER).marks = Marks::default();
    scene.cut_power();
    scene.assert_held_back("it failed elsewhere");
}

#[test]
fn an_operator_who_asks_again_gets_one_more_try() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::DiesAtOnce);
    scene.run(30);
    scene.ask_again();
    scene.run(LONG);
    assert_eq!(scene.starts_on(&setup), 2);
}

#[test]
fn an_exit_is_judged_once_however_long_the_next_start_takes() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    scene.given(|seen| {
        seen.local.process = Process::Stopped {
            retry_at: seconds(2 * LONG),
        }
    });
    scene.host().exit();
    scene.run(5);
    assert!(scene.has_marked(&setup));

    scene.ask_again();
    scene.run(5);
    assert!(!scene.has_marked(&setup));
}

#[test]
fn a_power_cut_marks_nothing_and_the_start_after_it_is_on_the_kept_setup() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    scene.cut_power();
    scene.run(1);
    assert_eq!(scene.running_setup(), setups::first());
    scene.assert_rolls_out();
    assert!(!scene.has_marked(&setup));
}

#[test]
fn a_blip_marks_nothing_and_starts_the_soak_again() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    scene.run(4);
    // Its etcd loses its links, and its agent still hears that the others serve.
    scene.world.blocked[..3].copy_from_slice(&[0b010, 0b101, 0b010]);
    scene.run(8);
    scene.world.blocked = [0; 8];
    scene.run(4);
    assert!(!scene.has_kept(&setup) && !scene.has_marked(&setup));
    scene.assert_rolls_out();
    assert_eq!(scene.starts_on(&setup), 1);
}

#[test]
fn a_lost_quorum_marks_nothing_however_long_it_lasts() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    lose_quorum(&mut scene);
    scene.run(LONG);
    assert!(!scene.has_marked(&setup));
}

#[test]
fn a_long_defragmentation_marks_nothing() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    scene.ask(Operation::Defragment);
    scene.run(LONG);
    assert!(scene.host().is_defragmenting() && !scene.has_marked(&setup));
}

#[test]
fn a_member_outside_a_quorum_tries_the_pending_setup_only_after_a_long_wait() {
    let mut scene = Scene::voter();
    lose_quorum(&mut scene);
    let setup = scene.install(Nature::Sound);
    scene.run(18);
    assert!(!scene.has_stopped_etcd());
    scene.run(5);
    assert_eq!(scene.running_setup(), setup);
}

#[test]
fn a_cure_needs_the_reports_of_a_majority() {
    let mut scene = Scene::voter();
    scene.switch_off(LEADER);
    scene.switch_off(FOLLOWER);
    scene.install(Nature::Sound);
    scene.run(LONG);
    assert!(!scene.has_stopped_etcd());
}

#[test]
fn a_setup_whose_trial_took_the_quorum_away_is_no_cure() {
    let mut scene = Scene::new(World::formed(2, 2), 1);
    let setup = scene.install(Nature::Hangs);
    scene.report_of(LEADER).trial = Some(setup.id());
    scene.run(1);
    scene.world.hosts[LEADER].etcd.as_mut().unwrap().setup = setup;
    scene.run(60);
    assert!(!scene.has_stopped_etcd());
}

#[test]
fn a_stall_lasts_several_of_etcds_own_election_timeouts() {
    let seconds_until_restart = |election_timeout: u64| {
        let mut scene = Scene::running(setups::with_flag(
            &setups::first(),
            "election-timeout",
            election_timeout,
        ));
        lose_quorum(&mut scene);
        scene.ask(Operation::Restart);
        for second in 1..LONG {
            scene.run(1);
            if scene.has_stopped_etcd() {
                return Some(second);
            }
        }
        None
    };
    assert_eq!(seconds_until_restart(100), Some(5));
    assert_eq!(seconds_until_restart(1000), Some(5));
    assert_eq!(seconds_until_restart(10_000), Some(41));
}

#[test]
fn a_quota_below_the_size_of_the_database_is_not_tried() {
    let mut scene = Scene::voter();
    scene.host().wanted = setups::with_flag(&setups::first(), "quota-backend-bytes", 1 << 30);
    scene.assert_held_back("would stop the cluster's writes");

    scene.world.database_bytes = 1 << 29;
    scene.assert_rolls_out();
}

#[test]
fn a_setup_goes_no_further_while_its_trial_is_known_to_be_open() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.report_of(FOLLOWER).trial = Some(setup.id());
    scene.assert_held_back("has a change on trial");

    scene.report_of(FOLLOWER).trial = None;
    scene.assert_rolls_out();
}

#[test]
fn a_trial_holds_off_other_changes_for_a_bounded_time() {
    let mut scene = Scene::voter();
    scene.report_of(FOLLOWER).trial = Some(Token(7));
    scene.host().identity = Token(1);
    scene.run(70);
    assert!(!scene.has_stopped_etcd());
    scene.run(20);
    assert!(scene.has_stopped_etcd());
}

#[test]
fn a_voter_whose_agent_is_silent_holds_off_a_trial_for_a_bounded_time() {
    let mut scene = Scene::voter();
    scene.reports[FOLLOWER] = None;
    scene.install(Nature::Sound);
    scene.run(70);
    assert!(!scene.has_stopped_etcd());
    scene.assert_rolls_out();
}

#[test]
fn a_trial_that_cannot_start_holds_off_released_agents_for_a_bounded_time() {
    let mut scene = Scene::voter();
    scene.install(Nature::Sound);
    scene.given(|seen| {
        let is_stopped = seen.local.last_stop.is_some();
        seen.local.fault = is_stopped.then(|| Blocker::new(Code::Disk, "the disk is full", ""));
    });
    scene.run(5);
    assert!(scene.plan().report.wants_turn);
    scene.run(LONG);
    assert!(!scene.plan().report.wants_turn);
}

#[test]
fn an_image_on_trial_lets_released_agents_replace_a_dead_voter() {
    let mut scene = Scene::voter();
    scene.given(|seen| {
        seen.local.slots = Some(Slots {
            running: Slot::new(1, None, None).image,
            idle: Some(Slot::new(0, None, None).image),
            boot: Boot::OnTrial {
                deadline: seconds(LONG),
            },
        });
    });
    scene.run(1);
    assert!(scene.plan().report.wants_turn);

    scene.switch_off(FOLLOWER);
    assert!(!scene.plan().report.wants_turn);
}

#[test]
fn released_agents_are_held_off_for_a_moment_after_a_trial_has_exited() {
    let mut scene = Scene::voter();
    scene.install(Nature::DiesLate);
    scene.run_until_on_trial();
    scene.run(2);
    scene.host().exit();
    assert!(scene.plan().report.wants_turn);
}

#[test]
fn a_start_that_was_held_up_past_its_hold_is_on_the_kept_setup() {
    let mut scene = Scene::voter();
    scene.install(Nature::Sound);
    scene.given(|seen| {
        let is_stopped = seen.local.last_stop.is_some();
        seen.local.fault = is_stopped.then(|| Blocker::new(Code::Disk, "the disk is full", ""));
    });
    scene.run(LONG);
    scene.forget_circumstances();
    scene.run(1);
    assert_eq!(scene.running_setup(), setups::first());
}

#[test]
fn a_trial_that_never_gets_through_its_soak_fails() {
    let mut scene = Scene::voter();
    let setup = scene.install(Nature::Sound);
    scene.run_until_on_trial();
    scene.given(|seen| {
        if seen.now.0.as_secs() % 5 == 0 {
            seen.peers[1].etcd = world::refusal(seen.now);
        }
    });
    scene.run(LONG);
    assert!(scene.has_marked(&setup));
    assert_eq!(scene.running_setup(), setups::first());
}

#[test]
fn a_reload_that_comes_with_a_marked_binary_asks_for_no_new_try() {
    let mut scene = Scene::voter();
    let setup = Nature::DiesAtOnce.given_to(&setups::first(), 1);
    scene.report_of(FOLLOWER).marks = marks_of(&setup);
    scene.run(5);
    scene.host().wanted = setup;
    scene.ask_again();
    scene.assert_held_back("it failed elsewhere");
}

#[test]
fn the_kept_flags_outlast_a_binary_that_cannot_be_run() {
    let mut scene = Scene::voter();
    let with_new_binary = scene.install(Nature::Sound);
    scene.host().wanted = setups::with_flag(&with_new_binary, "snapshot-count", 7);
    scene.given(|seen| seen.local.kept_problem = Some("its file system is noexec".to_owned()));
    scene.cut_power();
    scene.run(1);
    assert_eq!(scene.running_setup(), with_new_binary);
}

#[test]
fn a_learner_stays_on_the_setup_that_it_tries_as_a_cure() {
    let mut scene = Scene::voter();
    scene.roster().members[1].learner = true;
    let setup = scene.install(Nature::Sound);
    let launch = scene.host().etcd.as_mut().unwrap();
    (launch.setup, launch.trial) = (setup.clone(), Some(Trial::AfterCrash));
    scene.run(30);
    assert!(!scene.has_stopped_etcd() && scene.has_kept(&setup));
}

#[test]
fn refused_writes_end_a_trial_within_seconds_and_with_etcds_reason() {
    let mut scene = Scene::voter();
    scene.install(Nature::RefusesWrites);
    scene.run_until_on_trial();
    scene.run(10);
    assert_eq!(scene.running_setup(), setups::first());
    assert_says(&scene.warnings(), "the request is too large");
}

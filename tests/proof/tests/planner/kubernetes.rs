//! The planner for Kubernetes's programs.

use proof::{
    kubernetes::{
        Flaw, World, setup,
        simulation::{self, Faults},
        with_flaw,
    },
    model::{
        Code, Token,
        kubernetes::{
            Program::{self, ApiServer, Scheduler},
            Setup,
        },
    },
    plan::Uptake,
};

fn starts(world: &World, program: Program) -> [usize; 3] {
    world.nodes.each_ref().map(|node| node.starts[&program])
}

fn codes(world: &World) -> [Option<Code>; 3] {
    let nodes = world.nodes.each_ref();
    nodes.map(|node| node.standing.change.as_ref().map(|change| change.code))
}

/// The first node has just begun its trial of the setup.
fn trying(next: &Setup) -> World {
    let mut world = World::serving(&setup(0));
    world.ask_all_for(next);
    while world.trials.is_empty() {
        world.wait(1);
    }
    world
}

#[test]
fn random_changes_and_faults_end_with_every_node_serving() {
    for faults in [Faults::None, Faults::Any] {
        let run = |seed| match simulation::run(seed, faults) {
            Ok(trials) => trials,
            Err(promise) => panic!("seed {seed}: {promise}"),
        };
        let trials: usize = (0..150).map(run).sum();
        assert!(trials > 750, "the schedules have only {trials} trials");
    }
}

#[test]
fn a_change_goes_to_one_node_at_a_time_and_restarts_only_its_program() {
    let mut next = setup(0);
    next.parts.get_mut(&ApiServer).unwrap().binary = Token(2);
    let mut world = trying(&next);
    assert_eq!(world.nodes[0].standing.uptake, Uptake::Passed);
    world.wait(120);
    assert!(world.all_serve(&next));
    assert_eq!(world.most_down, 1);
    assert_eq!(starts(&world, ApiServer), [2; 3]);
    assert_eq!(starts(&world, Scheduler), [1; 3]);
    assert_eq!(codes(&world), [None; 3]);
}

#[test]
fn a_bad_setup_is_tried_on_one_node_which_goes_back() {
    for program in Program::ALL {
        for flaw in Flaw::ALL {
            let mut world = trying(&with_flaw(setup(1), program, flaw));
            world.wait(600);
            assert!(world.all_serve(&setup(0)), "{program} {flaw:?}");
            assert_eq!(world.trials.len(), 1);
            assert_eq!(codes(&world), [Some(Code::TrialFailed); 3]);
            let Uptake::Failed { reason } = &world.nodes[2].standing.uptake else {
                panic!("{:?}", world.nodes[2].standing);
            };
            assert!(reason.contains("failed on n1: "), "{reason}");
        }
    }
}

#[test]
fn an_exit_fails_a_trial_at_once_and_going_back_needs_no_write() {
    let mut world = trying(&with_flaw(setup(1), ApiServer, Flaw::Exits));
    world.refuses_writes = true;
    world.wait(20);
    assert!(world.all_serve(&setup(0)));

    world.refuses_writes = false;
    world.wait(300);
    assert_eq!(world.trials.len(), 1);
}

#[test]
fn an_operator_who_asks_again_gets_one_more_try() {
    let mut world = trying(&with_flaw(setup(1), ApiServer, Flaw::Exits));
    world.wait(100);
    world.nodes[1].asks_again = true;
    world.wait(1);
    assert!(!matches!(
        world.nodes[1].standing.uptake,
        Uptake::Failed { .. }
    ));
    world.wait(300);
    assert_eq!(world.trials.len(), 2);
}

#[test]
fn an_outage_of_etcd_or_a_power_cut_marks_nothing() {
    let mut world = trying(&setup(1));
    world.etcd_serves = false;
    world.wait(600);
    world.etcd_serves = true;
    world.wait(8);
    world.nodes[0].lose_power();
    world.wait(20);
    world.nodes[0].start_agent();
    world.wait(200);
    assert!(world.all_serve(&setup(1)));
    assert_eq!(world.board.marks, []);
}

#[test]
fn a_stale_turn_is_taken_over_and_its_holder_gives_up_its_trial() {
    let mut world = trying(&setup(1));
    world.nodes[0].lose_power();
    world.wait(40);
    assert_eq!(world.trials.len(), 1);
    while world.trials.len() == 1 {
        world.wait(1);
        assert!(world.now.0.as_secs() < 600);
    }
    world.nodes[0].start_agent();
    world.wait(3);
    assert_eq!(world.nodes[0].stored.trying, None);
    world.wait(200);
    assert!(world.all_serve(&setup(1)));
}

#[test]
fn other_voters_restart_the_programs_in_turn_unless_they_are_soon_the_same_again() {
    let mut world = World::serving(&setup(0));
    for (surroundings, seconds) in [(1, 5), (0, 60)] {
        for node in &mut world.nodes {
            node.surroundings = Token(surroundings);
        }
        world.wait(seconds);
    }
    assert_eq!(starts(&world, ApiServer), [1; 3]);

    for node in &mut world.nodes {
        node.surroundings = Token(2);
    }
    world.wait(1);
    assert_eq!(world.nodes[0].standing.uptake, Uptake::Pending);
    world.wait(100);
    assert!(world.all_serve(&setup(0)));
    assert_eq!((world.most_down, world.trials.len()), (1, 0));
    assert_eq!(world.nodes[0].standing.uptake, Uptake::Passed);
}

#[test]
fn a_restart_for_other_voters_does_not_wait_for_ever_for_a_turn() {
    let mut world = World::serving(&setup(0));
    world.refuses_writes = true;
    world.nodes[0].surroundings = Token(1);
    world.wait(240);
    assert!(world.all_serve(&setup(0)));
}

#[test]
fn nothing_is_encrypted_with_a_key_that_the_way_back_lacks() {
    let with_keys = |number, writing: u64, reading: &[u64]| {
        let mut setup = setup(number);
        setup.keys.writing = [Token(writing)].into();
        setup.keys.reading = reading.iter().copied().map(Token).collect();
        setup
    };
    let mut world = World::serving(&with_keys(0, 1, &[1]));
    world.ask_all_for(&with_keys(2, 2, &[1, 2]));
    world.wait(100);
    assert_eq!(codes(&world), [Some(Code::HeldBack); 3]);
    assert_eq!(world.trials, []);

    for step in [with_keys(1, 1, &[1, 2]), with_keys(2, 2, &[1, 2])] {
        world.ask_all_for(&step);
        world.wait(120);
        assert!(world.all_serve(&step));
    }
    world.ask_all_for(&with_keys(3, 1, &[1]));
    world.wait(100);
    assert_eq!(codes(&world), [Some(Code::HeldBack); 3]);

    // As after the restore of a snapshot that was written with another key.
    let cure = with_keys(4, 4, &[4]);
    world.ask_all_for(&cure);
    for node in &mut world.nodes {
        node.freeze(ApiServer, world.now);
    }
    world.wait(200);
    assert!(world.all_serve(&cure));
}

#[test]
fn flags_that_a_binary_refuses_stop_nothing() {
    let mut world = World::serving(&setup(0));
    world.nodes[0].wanted = setup(1);
    world.nodes[0].refusal = Some("unknown flag".to_owned());
    world.wait(100);
    assert_eq!(starts(&world, ApiServer), [1; 3]);
    assert_eq!(codes(&world), [Some(Code::HeldBack), None, None]);
}

#[test]
fn turning_it_on_is_a_trial_and_turning_it_off_needs_no_etcd() {
    let off = Setup::default();
    let mut world = World::serving(&off);
    world.ask_all_for(&with_flaw(setup(1), ApiServer, Flaw::Exits));
    world.wait(100);
    assert!(world.all_serve(&off));
    assert_eq!(world.trials.len(), 1);

    world.ask_all_for(&setup(2));
    world.wait(120);
    assert!(world.all_serve(&setup(2)));
    world.etcd_serves = false;
    world.ask_all_for(&off);
    world.wait(1);
    assert!(world.all_serve(&off));
}

#[test]
fn a_first_launch_that_fails_holds_up_no_config_and_follows_the_next() {
    let mut world = World::serving(&with_flaw(setup(0), ApiServer, Flaw::Exits));
    let standing = &world.nodes[0].standing;
    assert_eq!(
        (&standing.uptake, &standing.awaited),
        (&Uptake::Passed, &None)
    );
    assert!(standing.trouble.is_some());
    assert!(starts(&world, ApiServer)[0] < 20, "there is no back-off");

    world.ask_all_for(&setup(1));
    world.wait(15);
    assert!(world.all_serve(&setup(1)));
}

#[test]
fn a_node_without_a_member_runs_nothing() {
    let mut world = World::serving(&setup(0));
    world.nodes[0].is_member = false;
    world.wait(1);
    assert!(world.nodes[0].runs_nothing());
}

#[test]
fn a_hung_program_is_restarted_and_a_new_agent_restarts_nothing() {
    let mut world = World::serving(&setup(0));
    world.nodes[0].kill_agent();
    world.nodes[0].start_agent();
    world.nodes[1].freeze(ApiServer, world.now);
    world.wait(330);
    assert!(world.all_serve(&setup(0)));
    assert_eq!(starts(&world, ApiServer), [1, 2, 1]);
}

#[test]
fn a_new_image_runs_its_own_binaries_and_is_awaited_for_the_soak() {
    let mut next = setup(0);
    for part in next.parts.values_mut() {
        part.binary = Token(2);
    }
    let mut world = World::serving(&setup(0));
    let node = &mut world.nodes[0];
    node.lose_power();
    node.wanted = next.clone();
    node.lost_binaries = vec![Token(1)];
    node.start_agent();
    world.wait(15);
    assert!(world.nodes[0].serves(&next, world.now));
    assert!(world.nodes[0].standing.awaited.is_some());
    world.wait(10);
    assert_eq!(world.nodes[0].standing.awaited, None);
    assert_eq!(starts(&world, ApiServer), [2, 1, 1]);
}

#[test]
fn a_program_that_has_never_served_holds_up_no_image() {
    let world = World::serving(&with_flaw(setup(0), Scheduler, Flaw::Exits));
    let standing = &world.nodes[0].standing;
    assert!(standing.trouble.is_some());
    assert_eq!(standing.awaited, None);
}

#[test]
fn a_scheduler_is_not_blamed_for_its_api_server() {
    let mut next = setup(0);
    next.parts.get_mut(&Scheduler).unwrap().binary = Token(2);
    let mut world = trying(&next);
    world.nodes[0].freeze(ApiServer, world.now);
    world.nodes[0].crash(Scheduler, world.now);
    world.wait(600);
    assert!(world.all_serve(&next));
}

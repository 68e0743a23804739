//! Random changes and faults, after which every node has to serve on a sound setup.

use fastrand::Rng;

use super::{Flaw, World, setup, with_flaw};
use crate::{
    model::{
        Token,
        kubernetes::{Program, Setup},
    },
    world::Broken,
};

const ROUNDS: u32 = 12;
/// Time for a hung program, a stale turn and three trials, in seconds.
const CALM: u64 = 900;

/// What a schedule may do besides changing the setup and the surroundings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Faults {
    /// The promises of one node at a time then hold without exception.
    None,
    Any,
}

/// Returns the number of trials in the schedule.
pub fn run(seed: u64, faults: Faults) -> Result<usize, Broken> {
    let mut random = Rng::with_seed(seed);
    let mut world = World::serving(&setup(0));
    for round in 1..=ROUNDS {
        change(&mut world, &mut random, round);
        if faults == Faults::Any {
            disturb(&mut world, &mut random);
        }
        let longest = *random.choice(&[5, 30, 200]).unwrap();
        pass(&mut world, random.u64(1..longest))?;
    }
    if faults == Faults::None {
        check_turns(&world)?;
    }

    world.etcd_serves = true;
    world.refuses_writes = false;
    world.nodes.iter_mut().for_each(|node| node.start_agent());
    pass(&mut world, CALM)?;
    for node in &world.nodes {
        if !node.serves(node.stored.kept.as_ref().unwrap(), world.now) {
            return Err("a node does not serve on the setup that it keeps");
        }
    }
    let last = setup(ROUNDS + 1);
    world.ask_all_for(&last);
    pass(&mut world, CALM)?;
    if !world.all_serve(&last) || world.board.turn.is_some() {
        return Err("a sound setup did not reach every node");
    }
    Ok(world.trials.len())
}

fn change(world: &mut World, random: &mut Rng, round: u32) {
    let program = random.choice(Program::ALL).unwrap();
    match random.u8(..4) {
        0 => world.ask_all_for(&setup(round)),
        1 => {
            let flaw = random.choice(Flaw::ALL).unwrap();
            world.ask_all_for(&with_flaw(setup(round), program, flaw));
        }
        2 => {
            let node = &mut world.nodes[random.usize(..3)];
            node.surroundings = Token(round.into());
        }
        _ => {}
    }
}

fn disturb(world: &mut World, random: &mut Rng) {
    let program = random.choice(Program::ALL).unwrap();
    let node = &mut world.nodes[random.usize(..3)];
    match random.u8(..10) {
        0 => node.lose_power(),
        1 => node.kill_agent(),
        2 => node.crash(program, world.now),
        3 => node.freeze(program, world.now),
        4 => node.asks_again = true,
        5 => world.etcd_serves = !world.etcd_serves,
        6 => world.refuses_writes = !world.refuses_writes,
        _ => node.start_agent(),
    }
}

fn is_flawed(setup: &Setup) -> bool {
    setup.parts.values().any(|part| Flaw::of(*part).is_some())
}

fn pass(world: &mut World, seconds: u64) -> Result<(), Broken> {
    for _ in 0..seconds {
        world.tick()?;
        let mut kept = world.nodes.iter().flat_map(|node| &node.stored.kept);
        if kept.any(is_flawed) {
            return Err("every change is a trial: a bad setup was kept");
        }
    }
    Ok(())
}

fn check_turns(world: &World) -> Result<(), Broken> {
    for (index, (_, tried)) in world.trials.iter().enumerate() {
        let is_repeat = world.trials[..index]
            .iter()
            .any(|(_, earlier)| earlier == tried);
        if is_flawed(tried) && is_repeat {
            return Err("every change is a trial: a bad setup was tried twice");
        }
    }
    if world.most_down > 1 {
        return Err("one change at a time: too many API servers were down");
    }
    Ok(())
}

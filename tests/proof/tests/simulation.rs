//! Runs the simulator on many seeds, and checks that the schedules exercise enough.

use std::{
    collections::BTreeMap,
    env,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use proof::simulator::{Ending, Event, Simulation, Trace};

/// How many schedules in 10,000 must exercise each thing. These are about half of what they are
/// today.
const FLOORS: &[(Event, u64)] = &[
    (Event::WriteAcknowledged, 5000),
    (Event::TrialPassed, 1900),
    (Event::TrialPassedUnderAlarm, 200),
    (Event::TrialPassedWhileDenied, 80),
    (Event::TrialBesideReleasedAgent, 300),
    (Event::MarkedForExit, 700),
    (Event::MarkedForLateExit, 450),
    (Event::MarkedForHanging, 250),
    (Event::MarkedForRefusedWrites, 300),
    (Event::MarkedThoughSound, 20),
    (Event::TriedAgain, 180),
    (Event::CureTried, 200),
    (Event::TurnWithoutKey, 500),
    (Event::EndedOnKeptSetup, 550),
    (Event::ConfigCorrected, 900),
    (Event::AlarmCured, 240),
    (Event::CaStepRefused, 250),
    (Event::CaIssuerChanged, 50),
    (Event::RecoveryRefusedInDoubt, 40),
    (Event::RecoveryForced, 1),
    (Event::UnknownTurn, 100),
    (Event::DefragmentedOnRequest, 130),
    (Event::Rebooted, 220),
    (Event::Vacated, 120),
    (Event::Terminated, 80),
    (Event::HungEtcdRestarted, 240),
    (Event::StalledClientCutOff, 20),
    (Event::PinnedPagesFreed, 20),
    (Event::DamagedMemberWithdrew, 250),
    (Event::RemainsSetAside, 220),
    (Event::RunningVoterReplaced, 45),
    (Event::StuckLearnerRemoved, 10),
    (Event::StateDamaged, 140),
    (Event::RelayedPastMissedMove, 110),
    (Event::NamedMemberReplaced, 200),
    (Event::NeighbourForgotten, 45),
    (Event::OnlyVoterReplaced, 4),
    (Event::Paused, 140),
    (Event::PauseCutShort, 35),
    (Event::Rejoined, 8),
    (Event::FenceLifted, 90),
    (Event::RolledBack, 180),
    (Event::ImagePassed, 280),
    (Event::ImageRejected, 270),
    (Event::WatchdogReset, 160),
];

#[derive(Default)]
struct Tally {
    endings: BTreeMap<Ending, u64>,
    events: BTreeMap<Event, u64>,
    /// The seeds that break each promise.
    broken: BTreeMap<&'static str, Vec<u64>>,
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap())
}

/// Stops early once `enough` schedules have broken a promise.
fn run(count: u64, enough: u64) -> Tally {
    let next = AtomicU64::new(0);
    let failures = AtomicU64::new(0);
    let tally = Mutex::new(Tally::default());
    let work = || {
        while failures.load(Ordering::Relaxed) < enough {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= count {
                break;
            }
            let result = Simulation::run(seed, Trace::Off);
            let mut tally = tally.lock().unwrap();
            match result {
                Ok((ending, events)) => {
                    *tally.endings.entry(ending).or_default() += 1;
                    for event in events {
                        *tally.events.entry(event).or_default() += 1;
                    }
                }
                Err(promise) => {
                    tally.broken.entry(promise).or_default().push(seed);
                    failures.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    tally.into_inner().unwrap()
}

/// `SEED=7` replays one schedule with a trace. `SCHEDULES=1000000` runs more of them, and
/// `FAILURES=1` stops at the first that fails.
#[test]
fn fault_schedules_keep_the_promises_and_converge() {
    if let Some(seed) = setting("SEED") {
        println!("{:?}", Simulation::run(seed, Trace::On).unwrap());
        return;
    }
    let count = setting("SCHEDULES").unwrap_or(10_000);
    let Tally {
        endings,
        events,
        broken,
    } = run(count, setting("FAILURES").unwrap_or(100));
    for (ending, schedules) in &endings {
        println!("{schedules} schedules end as {ending:?}");
    }
    for (event, schedules) in &events {
        println!("{schedules} schedules have {event:?}");
    }
    for (promise, seeds) in &broken {
        let first = &seeds[..seeds.len().min(8)];
        println!(
            "{} schedules: broken: {promise}; replay with `make simulate SEED=` and one of {first:?}",
            seeds.len()
        );
    }
    assert!(broken.is_empty());
    assert!(
        endings[&Ending::Converged] > count * 7 / 10,
        "too few schedules test convergence"
    );
    assert!(
        endings[&Ending::Recovered] > count / 50,
        "too few schedules test recovery"
    );
    for (event, floor) in FLOORS {
        let schedules = events.get(event).copied().unwrap_or(0);
        assert!(
            schedules >= count * floor / 10_000,
            "too few schedules have {event:?}"
        );
    }
}

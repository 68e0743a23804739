//! Seeded faults against real etcd, under a writer: `make chaos FAULTS=200 SEED=1`.
//!
//! Three voters and a spare take bursts of overlapping faults and of changes, good and bad. After
//! each burst everything is mended, and the run fails unless the same cluster, or after a recovery
//! its successor, converges with every acknowledged write. Some bursts hold only changes, and those
//! must cause no outage. The seed fixes the faults, not their exact timing.

mod calm;
mod changes;
mod faults;
mod run;

use std::{
    collections::BTreeMap,
    env,
    process::ExitCode,
    time::{Duration, Instant},
};

use lab::Writer;

use crate::{
    calm::Vigil,
    faults::Fault,
    run::{REPLACE_AFTER, Run},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Mixed,
    Calm,
    Disaster,
}

#[derive(Default)]
struct Tally {
    counts: BTreeMap<Fault, u64>,
    /// For each burst, the time from mending to convergence, less any wait for `replaceAfter`.
    waits: Vec<Duration>,
    /// Those of the waits whose bursts changed no flag and no binary, and so had no soak.
    waits_without_changes: Vec<Duration>,
    /// For each calm burst, the longest time without an acknowledged write.
    gaps: Vec<Duration>,
    retries: u64,
}

fn main() -> ExitCode {
    let argument = |index| {
        env::args().nth(index).map(|text| {
            text.parse::<u64>()
                .expect("usage: chaos QUORUMD [FAULTS [SEED]]")
        })
    };
    let faults = argument(2).unwrap_or(200);
    lab::program(300 + 60 * faults, |lab| {
        let seed = argument(3).unwrap_or_else(|| fastrand::u64(..1_000_000));
        println!("{faults} faults; repeat with: make chaos FAULTS={faults} SEED={seed}");
        let mut run = Run::found(lab, seed);
        let writer = Writer::start(&run.nodes);
        writer.await_more();

        let mut tally = Tally::default();
        while tally.faults() < faults {
            round(&mut run, &writer, faults - tally.faults(), &mut tally);
        }
        tally.print(writer.count());
    })
}

/// One burst of at most so many faults, its mending, and the verdict.
fn round(run: &mut Run, writer: &Writer, most: u64, tally: &mut Tally) {
    // Each kind of burst comes once early on, so that a short run has them all.
    let kind = match (tally.waits.len(), run.random.u8(..10)) {
        (1, _) => Kind::Disaster,
        (2, _) => Kind::Calm,
        (_, 0) => Kind::Disaster,
        (_, 1 | 2) => Kind::Calm,
        _ => Kind::Mixed,
    };
    // A replacement takes a voter down on purpose, so a calm burst has none.
    run.replaces_voters = kind != Kind::Calm;
    run.publish_config();

    let vigil = (kind == Kind::Calm).then(|| Vigil::start(run));
    let burst_began = Instant::now();
    let burst = match kind {
        Kind::Mixed => run.burst(most, writer),
        Kind::Calm => run.calm_burst(most),
        Kind::Disaster => run.disaster(writer),
    };
    for (fault, _) in &burst {
        *tally.counts.entry(*fault).or_default() += 1;
    }
    print!("{:4} {burst:?}", tally.faults());

    let burst_time = burst_began.elapsed();
    run.mend();
    writer.aim_at(&run.nodes);
    let earlier = run.cluster;
    let started = Instant::now();
    let retries = run.converge();
    let mut wait = started.elapsed();
    if burst[0].0.is_damage() {
        wait = wait.saturating_sub(REPLACE_AFTER.saturating_sub(burst_time));
    }
    assert_eq!(
        run.cluster != earlier,
        kind == Kind::Disaster,
        "a recovery makes a new cluster, and nothing else does"
    );
    writer.check(run.voters());
    print!(": converged in {wait:.1?}");
    run.delete_set_aside_data();
    tally.waits.push(wait);
    if !burst
        .iter()
        .any(|(fault, _)| matches!(fault, Fault::Change(_)))
    {
        tally.waits_without_changes.push(wait);
    }
    tally.retries += retries;

    if let Some(vigil) = vigil {
        let gap = vigil.end();
        print!(", with at most {gap:.1?} between writes");
        tally.gaps.push(gap);
        assert_eq!(
            retries, 0,
            "a good setup was marked, though no machine failed"
        );
    }
    println!();
}

impl Tally {
    fn faults(&self) -> u64 {
        self.counts.values().sum()
    }

    fn print(&self, writes: usize) {
        println!("{:?}", self.counts);
        println!(
            "{} faults in {} bursts: one cluster at a time, and none of {writes} acknowledged writes lost",
            self.faults(),
            self.waits.len()
        );
        println!("convergence after mending: {}", spread(&self.waits));
        println!(
            "the same, for the {} bursts that changed no flag or binary: {}",
            self.waits_without_changes.len(),
            spread(&self.waits_without_changes)
        );
        println!(
            "{} bursts of changes alone: never two voters down at once; longest gap between writes: {}",
            self.gaps.len(),
            spread(&self.gaps)
        );
        println!(
            "a good setup was asked for again {} times, after a fault in its trial",
            self.retries
        );
    }
}

fn spread(times: &[Duration]) -> String {
    let mut sorted = times.to_vec();
    sorted.sort();
    match sorted.last() {
        Some(worst) => format!("median {:.1?}, worst {worst:.1?}", sorted[sorted.len() / 2]),
        None => "not measured".to_owned(),
    }
}

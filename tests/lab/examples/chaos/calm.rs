//! Bursts in which no machine fails, so that any outage is of the agent's making.

use std::{thread::sleep, time::Duration};

use lab::{Checked, Node, Pulse, Watch, ensure, try_settle, within};

use crate::{
    changes::Change,
    faults::{Burst, Fault},
    run::{CONVERGENCE, Run},
};

/// Several elections, with room for runs that share a machine.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// Long enough for a member to conclude that it is outside a quorum.
const BLIP: Duration = Duration::from_secs(9);

/// Watches the voters from before a calm burst until the cluster has converged again.
pub struct Vigil {
    watch: Watch,
    pulse: Pulse,
}

impl Vigil {
    pub fn start(run: &Run) -> Vigil {
        Vigil {
            watch: Watch::start(run.voters()),
            pulse: Pulse::start(run.voters(), 1, Duration::from_millis(100)),
        }
    }

    /// Panics after an outage. Gives the longest time without an acknowledged write.
    pub fn end(self) -> Duration {
        let gap = self.pulse.longest_gap();
        self.watch.saw_one_down_at_most();
        assert!(
            gap <= LONGEST_GAP,
            "no write was acknowledged for {gap:.1?}"
        );
        gap
    }
}

impl Run {
    /// Up to three changes, of which only the last may be bad. That one stays until it has been
    /// judged. One voter may be cut off, before the changes or after that verdict, since a member
    /// may be on trial at any other time.
    pub fn calm_burst(&mut self, most: u64) -> Burst {
        let has_blip = most > 1 && self.random.u8(..3) == 0;
        let length = self.random.u64(1..=3).min(most - u64::from(has_blip));
        let ends_badly = self.random.u8(..4) != 0;
        let blips_last = has_blip && ends_badly && self.random.bool();
        let blips_first = has_blip && !blips_last;
        let isolated = self.voters[self.random.usize(..3)];

        let mut burst = Burst::new();
        if blips_first {
            burst.push(self.inflict(Fault::CutOff, isolated));
        }
        for remaining in (0..length).rev() {
            let choices: &[Change] = if remaining == 0 && ends_badly {
                &Change::BAD
            } else {
                &Change::GOOD
            };
            let change = *self.random.choice(choices).unwrap();
            burst.push(self.inflict(Fault::Change(change), 0));
            sleep(Duration::from_millis(self.random.u64(..1500)));
        }
        if blips_first {
            self.end_blip(isolated);
        }
        if ends_badly {
            within(CONVERGENCE, || self.has_verdict())
                .expect("a bad change was neither held back nor taken back");
        }
        if blips_last {
            burst.push(self.inflict(Fault::CutOff, isolated));
            self.end_blip(isolated);
        }
        burst
    }

    fn end_blip(&self, isolated: usize) {
        sleep(BLIP);
        self.nodes[isolated].reconnect();
    }

    /// Passes once every voter has given up on the setup, and serves.
    fn has_verdict(&self) -> Checked {
        let voters: Vec<&Node> = self.voters().collect();
        for voter in &voters {
            let status = voter.status()?;
            let code = &status["clusterBlocker"]["code"];
            ensure(
                code == "trial-failed" || code == "held-back",
                &status["clusterBlocker"],
            )?;
        }
        try_settle(&voters).map(drop)
    }
}

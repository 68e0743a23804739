//! Randomness: the system's for the agent, and a fixed seed for property tests.

use crate::model::Token;

pub fn bytes<const LENGTH: usize>() -> [u8; LENGTH] {
    let mut bytes = [0; LENGTH];
    // AWS-LC aborts rather than return without randomness.
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random source");
    bytes
}

pub fn token() -> Token {
    Token(u64::from_le_bytes(bytes()))
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(2379),
        failure_persistence: None,
        ..Default::default()
    }
}

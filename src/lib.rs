//! quorumd forms and heals an etcd cluster. Its interfaces are the command line, the config and the gRPC API: this
//! library exports only the program's entry point.

mod agent;
mod api;
mod backup;
mod cli;
mod cloud;
mod config;
mod discovery;
mod disk;
mod etcd;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod host;
mod metrics;
mod net;
mod paths;
mod pki;
mod platform;
mod ring;
mod rpc;
mod status;
mod support;
mod text;

pub use cli::main;
use quorumd_core::{model, plan};

fn random() -> model::Token {
    let mut bytes = [0; 8];
    // AWS-LC aborts rather than return without randomness.
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random source");
    model::Token(u64::from_le_bytes(bytes))
}

/// The first 64 bits of a SHA-256.
fn short_hash(digest: aws_lc_rs::digest::Digest) -> model::Token {
    model::Token(
        digest
            .as_ref()
            .iter()
            .take(8)
            .fold(0, |token, byte| token << 8 | u64::from(*byte)),
    )
}

/// Hashes a value's JSON, which comes out the same in every release.
fn hash_of(value: &impl serde::Serialize) -> model::Token {
    let json = serde_json::to_vec(value).unwrap_or_default();
    short_hash(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &json))
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2379);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

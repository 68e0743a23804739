//! The libFuzzer target: it hands each input to the parsers that `$PARSER` names.

#![no_main]

use std::{env, sync::LazyLock};

use quorumd::fuzz::PARSERS;

static PARSER: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = env::var("PARSER").expect("PARSER names a parser");
    if wanted == "report" {
        return proof::reports::plan_with;
    }
    let found = PARSERS.iter().find(|(name, _)| *name == wanted);
    found.expect("there is such a parser").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| PARSER(input));

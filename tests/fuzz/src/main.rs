//! The libFuzzer target: it hands each input to every parser of quorumd.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| quorumd::fuzz::parse(input));

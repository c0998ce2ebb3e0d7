//! Tests of the judges, and of the optimizer by them.

mod interpreter;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Passes over a test that cannot run here, except in CI.
#[expect(clippy::print_stderr, reason = "a skip must be seen")]
fn skip(test: &str, need: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{test} needs {need}");
    eprintln!("skipped {test}: it needs {need}");
}

//! Tests of the judges, and of the optimizer by them.

mod costly_calls;
mod fit;
mod inlining;
mod interpreter;
mod isa;
mod optimizer;
mod planted;
mod shared_memory;
mod validator;

use ebpf_opt_oracle::smt::Solver;
use ebpf_opt_verify::testing;
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A running z3. Without one the test is skipped.
fn solver() -> Option<Solver> {
    Solver::start().inspect_err(|error| testing::skip(&format!("z3 does not start: {error}"))).ok()
}

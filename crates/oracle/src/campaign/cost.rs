//! How much more of a verifier's work an output may take than its input.

use super::{Failure, Symptom};

/// The instructions processed that an output may add to its multiple of the input's.
pub(super) const COST_ALLOWANCE: u32 = 200;

/// As [`weigh`], for an output whose calls were replaced, which may cost twice as much.
pub fn weigh_grown(before: u32, after: u32) -> Result<(), Failure> {
    at_most(2 * before, before, after)
}

/// Compares the instructions that a verifier processed for an input and for its output.
pub fn weigh(before: u32, after: u32) -> Result<(), Failure> {
    at_most(before + before / 2, before, after)
}

fn at_most(limit: u32, before: u32, after: u32) -> Result<(), Failure> {
    if after > limit + COST_ALLOWANCE {
        return Err(Symptom::Costlier.with(format!("{before} processed became {after}")));
    }
    Ok(())
}

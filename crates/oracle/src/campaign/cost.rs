//! How much more of a verifier's work an output may take than its input.

use super::{Failure, Symptom};

/// The instructions processed that an output may add to one and a half times its input's.
pub(super) const COST_ALLOWANCE: u32 = 200;

/// Compares the instructions that a verifier processed for an input and for its output.
pub fn weigh(before: u32, after: u32) -> Result<(), Failure> {
    if after > before + before / 2 + COST_ALLOWANCE {
        return Err(Symptom::Costlier.with(format!("{before} processed became {after}")));
    }
    Ok(())
}

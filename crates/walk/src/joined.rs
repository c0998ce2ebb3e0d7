//! Whether a program that was made of several fails where each of them loads.

use ebpf_ir::Target;

use crate::comparison::{growth_budget, loads};
use crate::{Conditions, Failure, Fault, Program, Walk};

/// How the whole fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excess {
    /// The load in which it does.
    pub conditions: Conditions,
    /// What none of the parts fails with.
    pub failure: Failure,
    /// What each part costs there alone.
    pub shares: Vec<u64>,
}

/// The first of the `wanted` loads in which every part gets through, and the whole does not.
pub fn excess(
    parts: &[Program],
    whole: &Program,
    target: Target,
    wanted: impl Fn(Conditions) -> bool,
) -> Option<Excess> {
    let (mut plain_cost, mut reads_settings) = (whole.slots(), None);
    for conditions in loads(whole, target).into_iter().filter(|&conditions| wanted(conditions)) {
        if conditions.any_settings && reads_settings == Some(false) {
            continue;
        }
        // Without privilege most programs do fail, and a refusal must not rest on what lies behind that.
        let conditions = Conditions { keeps_going: conditions.privileged, ..conditions };
        let walk_parts = |budget| -> Option<Vec<Walk>> {
            let conditions = Conditions { budget, ..conditions };
            let walks = parts.iter().map(|part| part.walk(conditions));
            walks.map(|walk| (!was_stopped(&walk, conditions)).then_some(walk)).collect()
        };
        let conditions = Conditions { budget: crate::MAX_PROCESSED, ..conditions };
        // Whichever side more often settles it goes first: root's load mostly succeeds, and others often fail.
        let (before, after) = if conditions.is_plain() {
            let after = whole.walk(conditions);
            plain_cost = plain_cost.max(after.processed);
            reads_settings = Some(reads_settings == Some(true) || after.reads_settings);
            if after.failures.is_empty() {
                continue;
            }
            let Some(before) = walk_parts(conditions.budget) else { continue };
            (before, after)
        } else {
            let Some(before) = walk_parts(growth_budget(plain_cost, conditions)) else { continue };
            (before, whole.walk(conditions))
        };
        let is_new = |failure: &Failure| {
            before.iter().flat_map(|walk| &walk.failures).all(|old| old.fault != failure.fault)
        };
        if let Some(failure) = after.failures.into_iter().find(is_new) {
            let shares = before.iter().map(|walk| walk.processed).collect();
            return Some(Excess { conditions, failure, shares });
        }
    }
    None
}

/// Whether a part does not load, so that nothing is promised.
fn was_stopped(walk: &Walk, conditions: Conditions) -> bool {
    walk.failures.iter().any(|failure| match failure.fault {
        // Code for newer kernels may lie behind a test of the version.
        Fault::TooNew => !failure.is_doubtful,
        fault => fault.ends_walk() || !conditions.keeps_going,
    })
}

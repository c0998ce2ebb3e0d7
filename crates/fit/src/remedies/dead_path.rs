//! Cuts the edges that no run can take, where the verifier fails on a path along one.
//!
//! ```text
//! if r1 > r2 goto out          if r1 > r2 goto out
//! if r2 > 9 goto out     ->    if r2 > 9 goto out
//! if r1 > 9 goto bad
//! ```

use ebpf_ir::Terminator;
use ebpf_opt_walk::Fault::{self, *};

use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;

pub(super) const FAULTS: &[Fault] = &[
    UnboundedIndex,
    UnboundedSize,
    OutOfBounds,
    UncheckedPacket,
    UncheckedNull,
    NotAPointer,
    UnsetRegister,
    UnsetStack,
    Result,
];

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    Vec::from_iter(cut(case))
}

fn cut(case: &Case) -> Option<Attempt> {
    let truth = case.truth(case.trouble.site.function)?;
    let (mut edit, mut steps) = (Edit::new(truth), Vec::new());
    for (block, own) in truth.cfg.blocks() {
        let Terminator::Branch { taken, next, .. } = own.terminator else { continue };
        let is_open = |to| truth.edges_to(to).any(|edge| edge.0 == block);
        if is_open(taken) != is_open(next) {
            let last = edit.last(block);
            edit.cfg[last].terminator = Terminator::Jump(if is_open(taken) { taken } else { next });
            steps.push(Step::new(
                own.terminator_line,
                "a test goes that is proven always to come out the same",
                Cost::Instructions(0),
            ));
        }
    }
    (!steps.is_empty()).then_some(())?;
    case.attempt.with(edit, steps)
}

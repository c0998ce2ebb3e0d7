//! Cuts off code that no run can reach, where the verifier goes there and fails.
//!
//! ```text
//! if r1 > r2 goto out          if r1 > r2 goto out
//! if r2 > 9 goto out     ->    if r2 > 9 goto out
//! if r1 > 9 goto bad
//! ```

use ebpf_ir::{Entity, Terminator};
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
    let (predecessors, stuck) =
        (truth.order.predecessors(&truth.cfg), truth.point(case.trouble.site.slot)?.block);
    let (mut edit, mut steps) = (Edit::new(truth), Vec::new());
    let (mut dead, mut next) = (Vec::from_iter(truth.start(stuck).is_none().then_some(stuck)), 0);
    while let Some(&block) = dead.get(next) {
        next += 1;
        for &from in &predecessors[block.index()] {
            let terminator = truth.cfg[from].terminator;
            match terminator.successors().find(|&to| truth.edges_to(to).any(|edge| edge.0 == from))
            {
                Some(open) => {
                    edit.cfg[from].terminator = Terminator::Jump(open);
                    let what = "a test goes that is proven always to come out the same";
                    steps.push(Step::new(
                        truth.cfg[from].terminator_line,
                        what,
                        Cost::Instructions(0),
                    ));
                }
                None if !dead.contains(&from) => dead.push(from),
                None => {}
            }
        }
    }
    (!steps.is_empty()).then_some(())?;
    case.attempt.with(edit, steps)
}

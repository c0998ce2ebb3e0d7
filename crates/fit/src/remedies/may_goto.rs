//! Has a loop verified once, by hiding what it carries and giving it a `may_goto` that never fires.
//!
//! ```text
//! round:                            round:
//!                           ->          r7 = be64 r7; r7 = be64 r7; r7 &= 1023
//!                                       may_goto dead
//!     r7 += 1                           r7 += 1
//!     if r7 != 1024 goto round          if r7 != 1024 goto round
//! ```
//!
//! The loop must be proven to end within so few rounds that no kernel's budget is spent.

use ebpf_ir::series::Ability;
use ebpf_ir::{Loop, Terminator};

use super::loops::{SAFE_MAY_GOTO_ROUNDS, carried, exits, hot, may_goto_rounds, runs};
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::restate::{Detail, is_statable};
use crate::truth::{FrameUse, Point, Truth};

/// What the kernel makes of a `may_goto`.
const EXPANDED: usize = 4;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    if !case.settings.target.has(Ability::MayGoto) {
        return Vec::new();
    }
    hot(case).into_iter().filter_map(|(truth, own)| convert(case, truth, own)).collect()
}

fn convert(case: &Case, truth: &Truth, own: &Loop) -> Option<Attempt> {
    let has_one = own.blocks.iter().any(|&block| {
        matches!(truth.cfg[block].terminator, Terminator::MayGoto { .. })
            && truth
                .loops
                .iter()
                .rfind(|it| it.contains(block))
                .is_some_and(|it| it.header == own.header)
    });
    let total = may_goto_rounds(truth)?.checked_add(runs(truth, own.header)?)?;
    (!has_one && total <= SAFE_MAY_GOTO_ROUNDS).then_some(())?;
    let (mut edit, point, state) =
        (Edit::new(truth), Point::start(own.header), truth.start(own.header)?);
    let added = edit.insert(point, |writer| {
        for location in carried(truth, &FrameUse::new(truth), own.header) {
            let value = state.get(location)?;
            if state.atoms.is_number(value)
                || state.any_pointer(value).is_some_and(|it| it.1.stride > 0 && is_statable(it.1))
            {
                writer.generalise(location, Detail::Bounds)?;
            }
        }
        let taken = writer.dead_end().or(exits(truth, own).pop())?;
        writer.code(|code| code.go_on(|next| Terminator::MayGoto { taken, next }));
        Some(())
    })?;
    let what = format!(
        "a loop of at most {} rounds is verified once, with `may_goto`",
        truth.rounds(own.header)?
    );
    case.attempt
        .with(edit, [Step::new(truth.line(point), what, Cost::EachRound(added + EXPANDED - 1))])
}

//! Restates the bounds of an index, a size or a result where the verifier has lost them.
//!
//! ```text
//! r1 = r6; w1 = w1                      r1 = r6; w1 = w1
//! if r1 > 3 goto out             ->     if r1 > 3 goto out
//! w6 = w6                               w6 = w6; r6 &= 3
//! r0 += r6                              r0 += r6
//! ```
//!
//! Only what is proven is stated, so an index that can truly pass its end is still refused.

use ebpf_ir::helpers::{Effect, Parameter};
use ebpf_ir::{AluOp, Op, Operand, Reg, RegSet};
use ebpf_opt_walk::Fault;

use crate::attempt::Attempt;
use crate::case::{Case, Spot};
use crate::restate::{Detail, is_statable};
use crate::truth::{Location, Point, State, Sum};

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let Some(spot) = case.spot() else { return Vec::new() };
    let details = [Detail::Mask, Detail::Bounds];
    let at_sum = |point: Point| {
        let regs = spot.truth.op(point).map_or(RegSet::EMPTY, |op| op.uses());
        details
            .into_iter()
            .filter_map(move |detail| restating(case, point, regs, RegSet::EMPTY, detail))
    };
    match spot.op {
        None => Vec::from_iter(restating(
            case,
            spot.point,
            Reg::R0.into(),
            RegSet::EMPTY,
            Detail::Bounds,
        )),
        Some(Op::Alu { .. }) => at_sum(spot.point).collect(),
        Some(op) => {
            let helper = if let Op::Call { callee, .. } = op { callee.helper() } else { None };
            let sizes = helper
                .into_iter()
                .flat_map(|it| it.signature())
                .filter(|it| it.1 == Parameter::Bounded)
                .map(|it| it.0);
            let (sizes, pointers) = (
                RegSet::from_iter(sizes),
                RegSet::from_iter(spot.truth.touches(&op, &spot.state).iter().map(|it| it.reg)),
            );
            let mut attempts =
                Vec::from_iter(restating(case, spot.point, sizes, RegSet::EMPTY, Detail::Bounds));
            attempts
                .extend(pointers.iter().filter_map(|reg| last_sum(&spot, reg)).flat_map(at_sum));
            let details =
                details.into_iter().filter(|&it| it == Detail::Bounds || sizes.is_empty());
            attempts.extend(
                details.filter_map(|detail| restating(case, spot.point, sizes, pointers, detail)),
            );
            attempts
        }
    }
}

/// The instruction of the same block that added an index to the memory that `reg` points into.
fn last_sum(spot: &Spot, reg: Reg) -> Option<Point> {
    let base = |state: &State, reg| Some(state.atoms.split_any(state.reg(reg)?)?.0);
    let wanted = base(&spot.state, reg)?;
    (0..spot.point.index).rev().map(|index| Point { index, ..spot.point }).find(|&point| {
        matches!(spot.truth.op(point), Some(Op::Alu { op: AluOp::Add, dst, src: Operand::Reg(_), .. })
            if spot.truth.at(point.next()).is_some_and(|state| base(&state, dst) == Some(wanted)))
    })
}

/// Restates the numbers among `numbers`, and forms the `pointers` again.
fn restating(
    case: &Case,
    point: Point,
    numbers: RegSet,
    pointers: RegSet,
    detail: Detail,
) -> Option<Attempt> {
    let truth = case.truth(case.trouble.site.function)?;
    let (mut state, is_hidden) = (truth.at(point)?, case.fault() == Fault::NotAPointer);
    // Most helpers take the low half of a size, and the verifier wants all of it bounded.
    let is_narrow = matches!(truth.op(point), Some(Op::Call { callee, .. }) if callee.helper().is_some_and(|it| it.has(Effect::NarrowSize)));
    let is_wide = |&reg: &Reg| {
        is_narrow && state.reg(reg).is_some_and(|it| !state.range(it).is_within(0, u32::MAX.into()))
    };
    let narrowed = Vec::from_iter(numbers.iter().filter(is_wide));
    narrowed.iter().for_each(|&reg| state.narrow(reg));
    let number = |reg| {
        Some((reg, state.range(state.reg(reg).filter(|it| state.atoms.split(it).is_none())?)))
    };
    let pointer = |reg| {
        Some((reg, state.any_pointer(state.reg(reg)?)?.1)).filter(|it| {
            reg != Reg::R10
                && (it.1.stride > 0 || is_hidden && state.reg(reg).and_then(Sum::as_atom).is_none())
        })
    };
    let numbers = Vec::from_iter(numbers.iter().filter_map(number).filter(|it| is_statable(it.1)));
    let pointers =
        Vec::from_iter(pointers.iter().filter_map(pointer).filter(|it| is_statable(it.1)));
    let what = match (pointers.first(), numbers.first()) {
        (Some((_, offset)), _) => {
            format!("the pointer is formed again, from an offset that is proven to be {offset}")
        }
        (_, number) => format!("a number is restated as {}, which is proven", number?.1),
    };
    case.inserting(truth, point, what, |writer| {
        writer.ops(narrowed.iter().map(|&reg| Op::alu32(AluOp::Mov, reg, reg)));
        numbers.iter().for_each(|&(reg, range)| writer.restate(reg, range, detail));
        pointers.iter().try_for_each(|&(reg, _)| {
            writer.in_register(Location::Reg(reg), |writer, reg| {
                writer.form_again(reg, state.reg(reg)?, detail, is_hidden)
            })
        })
    })
}

//! Propagates and folds constants.
//!
//! ```text
//! r2 = 0xffffff00 ll
//! r1 &= r2                w1 &= -256
//! r3 = 7
//! if r3 > r1 goto out     if r1 < 7 goto out
//! ```
//!
//! Only constants that the verifier knows too are used, so it learns nothing new and loses nothing.

use ebpf_ir::analysis::{Kind, State};
use ebpf_ir::series::Ability;
use ebpf_ir::{AluOp, Condition, Op, Operand, Relation, Size, Terminator, Wide, Width};

use crate::forward::{Rewrite, Rule};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, terminator };

fn insn(op: &Op, state: &State, cx: &Context) -> Option<Rewrite> {
    match *op {
        Op::Wide { dst, value: Wide::Int(value) } => {
            Some(Op::constant(dst, value)).filter(|short| short.slots() == 1)
        }
        Op::Load { size, signed, dst, from } => {
            let Kind::Data(section) = state[from.base].kind else { return None };
            let value =
                cx.env.globals.frozen(section, state.offset_of(from).as_constant()?, size)?;
            Some(Op::constant(dst, if signed { size.sign_extend(value) } else { value }))
        }
        // A move of a register is shorter in machine code than one of an immediate.
        Op::Alu { op: AluOp::Mov, .. } => None,
        Op::Alu { op, width, dst, src } => {
            let right = state.operand(src).as_constant();
            if right.is_some_and(|right| is_identity(op, width, right))
                && (width == Width::W64 || state[dst].fits(Size::B4) && cx.env.bounds_low_halves())
                && cx.env.may_drop_identity(&state[dst])
            {
                return Some(Rewrite::Delete);
            }
            match (state[dst].as_constant(), right) {
                (Some(left), Some(right)) if !op.is_division() => {
                    Some(Op::constant(dst, op.apply(width, left, right)))
                        .filter(|folded| folded.slots() == 1)
                }
                (_, Some(right)) if src.reg().is_some() => {
                    with_immediate(op, width, dst, right, state, cx)
                }
                _ => None,
            }
        }
        _ => None,
    }
    .map(Rewrite::Replace)
}

pub(super) fn is_identity(op: AluOp, width: Width, operand: u64) -> bool {
    match op {
        AluOp::Add
        | AluOp::Sub
        | AluOp::Or
        | AluOp::Xor
        | AluOp::Lsh
        | AluOp::Rsh
        | AluOp::Arsh => operand & width.mask() == 0,
        AluOp::Mul => operand & width.mask() == 1,
        _ => false,
    }
}

fn with_immediate(
    op: AluOp,
    width: Width,
    dst: ebpf_ir::Reg,
    value: u64,
    state: &State,
    cx: &Context,
) -> Option<Op> {
    // A mask without upper bits clears the upper half, as a 32-bit operation does.
    let fits_low = op == AluOp::And
        && value <= Width::W32.mask()
        && state[dst].is_scalar()
        && cx.env.may_narrow_use(dst, state);
    let width = if fits_low && width.immediate(value).is_none() { Width::W32 } else { width };
    let imm = width.immediate(value).filter(|&imm| op.accepts_immediate(width, imm))?;
    Some(Op::Alu { op, width, dst, src: imm.into() })
}

fn terminator(terminator: Terminator, state: &State, cx: &Context) -> Option<Terminator> {
    let Terminator::Branch { condition, taken, next } = terminator else { return None };
    if let Some(outcome) = state.decide(condition) {
        return Some(Terminator::Jump(if outcome { taken } else { next }));
    }
    let Condition { relation, left, right: Operand::Reg(right), .. } = condition else {
        return None;
    };
    let swapped =
        Condition { relation: relation.swapped(), left: right, right: left.into(), ..condition };
    let candidates = [Some(condition), cx.env.may_emit(Ability::LessThan).then_some(swapped)];
    let condition = candidates
        .into_iter()
        .flatten()
        .find_map(|condition| against_immediate(condition, state, cx))?;
    Some(Terminator::Branch { condition, taken, next })
}

fn against_immediate(condition: Condition, state: &State, cx: &Context) -> Option<Condition> {
    let value = state.operand(condition.right).as_constant()?;
    if let Some(imm) = condition.width.immediate(value) {
        return Some(Condition { right: imm.into(), ..condition });
    }
    let both_fit = value <= Width::W32.mask()
        && state[condition.left].fits(Size::B4)
        && cx.env.may_narrow_use(condition.left, state);
    let relation: Relation = condition.relation.unsigned();
    both_fit.then_some(Condition {
        relation,
        width: Width::W32,
        right: (value as i32).into(),
        ..condition
    })
}

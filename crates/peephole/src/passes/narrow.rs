//! Uses 32-bit arithmetic and comparisons where the upper half does not matter. They are shorter in
//! machine code, and leave the extension before them with no reader.
//!
//! ```text
//! w1 = w1                 w1 = w1
//! if r1 > 9 goto out      if w1 > 9 goto out
//! ```

use ebpf_ir::analysis::{Extension, Needs, Note, Summary};
use ebpf_ir::{AluOp, Condition, Op, Operand, Terminator, Width};

use crate::backward::{Edit, Rule, Site};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, terminator, ..Rule::NOTHING };

/// Whether the low half of the result depends only on the low halves of the operands.
pub(super) fn is_modular(op: AluOp, src: Operand) -> bool {
    use AluOp::*;
    !matches!(src, Operand::Core(_))
        && (matches!(op, Add | Sub | Mul | And | Or | Xor)
            || op == Lsh && src.imm().is_some_and(|count| count < 32))
}

fn insn(site: &Site) -> Option<Edit> {
    let Op::Alu { op, width: Width::W64, dst, src } = site.op else { return None };
    let (note, verifier) = (site.note, site.verifier());
    if !note.dst.is_scalar || !note.src.is_scalar || !verifier.may_gain_bounds(dst) {
        return None;
    }
    let is_same = match (op, src) {
        (AluOp::And, Operand::Imm(mask)) => mask >= 0,
        (AluOp::Rsh, Operand::Imm(count)) => count < 32 && note.dst.fits_32_bits(),
        // Division is much faster at 32 bits, and the verifier learns only that the result fits.
        (AluOp::Div | AluOp::Mod, Operand::Imm(divisor)) => {
            verifier.may_bound_quotient(dst)
                && divisor > 0
                && note.dst.possible_ones <= Width::W32.mask()
        }
        _ => false,
    };
    // The verifier would lose bounds and links, or gain a bound by which to tell paths apart.
    let is_unread = is_modular(op, src)
        && site.needs.bits(dst) <= Width::W32.mask()
        && verifier.may_lose_bounds(dst);
    (is_same && verifier.may_narrow(dst, note) || is_unread)
        .then(|| Edit::replace(Op::Alu { op, width: Width::W32, dst, src }))
}

fn terminator(
    terminator: Terminator,
    note: &Note,
    needs: &Needs,
    cx: &Context,
) -> Option<Terminator> {
    let Terminator::Branch { condition: old @ Condition { width: Width::W64, .. }, taken, next } =
        terminator
    else {
        return None;
    };
    let sides = [note.dst, note.src];
    let is_made_by = |extension| sides.iter().any(|side| side.extension == extension);
    let is_signed_half = |side: &Summary| match side.as_constant() {
        Some(value) => Width::W64.immediate(value).is_some(),
        // A copy would learn only about its low half, whereas its upper half can still be read.
        None => {
            side.is_scalar
                && cx.env.tests_alone(side)
                && (side.extension == Extension::Sign || side.possible_ones <= i32::MAX as u64)
        }
    };
    let keeps_bounds = cx.env.may_narrow(note)
        && cx.env.verifier(&needs.verifier).may_lose_wide_bounds(old.uses());
    let relation = if is_made_by(Extension::Zero) && sides.iter().all(|side| side.fits_32_bits()) {
        old.relation.unsigned()
    } else if is_made_by(Extension::Sign) && sides.iter().all(is_signed_half) {
        old.relation
    } else {
        return None;
    };
    let condition = Condition { relation, width: Width::W32, ..old };
    keeps_bounds.then_some(Terminator::Branch { condition, taken, next })
}

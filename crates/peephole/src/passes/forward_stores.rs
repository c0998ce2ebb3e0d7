//! Takes a value from a register that still holds it, instead of from the stack.
//!
//! ```text
//! *(u64 *)(r10 - 8) = r6      *(u64 *)(r10 - 8) = r6
//! r1 = *(u64 *)(r10 - 8)      r1 = r6
//! ```
//!
//! The move links the two registers, so a check of either still bounds the other.

use ebpf_ir::analysis::{Bounds, Region, State};
use ebpf_ir::{AluOp, Op, Reg, RegSet, Size};

use super::reuse::{copy_from, linkable};
use crate::forward::{Rewrite, Rule};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(op: &Op, state: &State, cx: &Context) -> Option<Rewrite> {
    let Op::Load { size, signed: false, dst, from } = *op else { return None };
    if state[from.base].region() != Region::Frame {
        return None;
    }
    let (bytes, exact) = state.frame_bytes(from, size);
    let reveals = |reg: Reg| {
        cx.env.forgets_number_in(bytes)
            && state[reg].bounds().truncate(size.mask()) != Bounds::within(size.mask())
    };
    let holders: RegSet =
        state.holders_of(bytes).iter().filter(|&reg| exact && !reveals(reg)).collect();
    let whole = holders.iter().filter(|&reg| size == Size::B8 || state[reg].fits(size)).collect();
    let whole = if bytes.starts_word() { whole } else { linkable(whole, state, cx) };
    copy_from(dst, whole, state, cx).or_else(|| {
        let constant =
            state.result(op, &cx.env)?.as_constant().map(|value| Op::constant(dst, value));
        let low_half = holders.iter().find(|&reg| size == Size::B4 && !state[reg].fits(size));
        let low_half = low_half.map(|src| Op::alu32(AluOp::Mov, dst, src));
        constant.filter(|op| op.slots() == 1).or(low_half).map(Rewrite::Replace)
    })
}

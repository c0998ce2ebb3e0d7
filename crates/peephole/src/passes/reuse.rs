//! Reuses what a register already holds.
//!
//! ```text
//! r6 = sym0 ll            r6 = sym0 ll
//! r2 = *(u32 *)(r6 + 0)   r2 = *(u32 *)(r6 + 0)
//! r1 = sym0 ll            r1 = r6
//! r3 = *(u32 *)(r1 + 0)   r3 = r2               ; if sym0 is read-only
//! r2 &= -1
//! ```

use ebpf_ir::analysis::{Kind, State, Value};
use ebpf_ir::{Address, AluOp, Op, Operand, Reg, RegSet, Size, Width};

use crate::forward::{Rewrite, Rule};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(op: &Op, state: &State, cx: &Context) -> Option<Rewrite> {
    if let Some(origin) = state.origin_of(op, &cx.env) {
        let dst = op.pure_result().unwrap_or(Reg::R0);
        let holders = linkable(state.holders_from(origin), state, cx);
        if let Some(rewrite) = copy_from(dst, holders, state, cx) {
            return Some(rewrite);
        }
    }
    match *op {
        Op::Alu { op: AluOp::And, width, dst, src: Operand::Imm(mask) } => {
            keeps_all(&state[dst], mask as u64 & width.mask(), cx)
        }
        Op::Alu { op: AluOp::Mov, width: Width::W32, dst, src: Operand::Reg(src) }
            if dst == src =>
        {
            keeps_all(&state[dst], Width::W32.mask(), cx)
        }
        Op::Alu { op: AluOp::Mov, dst, src, .. } => {
            let is_held = state[dst].kind != Kind::Unknown
                && state[dst].is_same_as(&state.result(op, &cx.env)?);
            (is_held && !matches!(src, Operand::Core(_))).then_some(Rewrite::Delete)
        }
        // Both take two slots.
        Op::Wide { dst, .. } => same_value(dst, &state.result(op, &cx.env)?, state, cx),
        Op::Alu { op: AluOp::Add, dst, .. } if state.source(dst) == Some(Reg::R10) => {
            same_value(dst, &state.result(op, &cx.env)?, state, cx)
        }
        Op::Load { from: at, size, .. } | Op::Store { to: at, size, .. } => {
            rebased(*op, at, size, state)
        }
        _ => None,
    }
}

/// Drops a mask that the verifier knows to clear nothing. One that cuts a link is left to `masks`.
fn keeps_all(value: &Value, mask: u64, cx: &Context) -> Option<Rewrite> {
    let is_needless = value.is_scalar() && value.bounds().possible_ones() & !mask == 0;
    (is_needless && cx.env.may_drop_identity(value)).then_some(Rewrite::Delete)
}

fn same_value(dst: Reg, value: &Value, state: &State, cx: &Context) -> Option<Rewrite> {
    copy_from(
        dst,
        RegSet::WRITABLE.iter().filter(|&reg| state[reg].is_same_as(value)).collect(),
        state,
        cx,
    )
}

/// Those of `holders` to which an instruction that makes no link may be linked.
pub(super) fn linkable(holders: RegSet, state: &State, cx: &Context) -> RegSet {
    holders.iter().filter(|&reg| cx.env.may_link_repetition(&state[reg])).collect()
}

/// Sets `dst` from one of `holders`, unless that makes a link that could do harm.
pub(super) fn copy_from(dst: Reg, holders: RegSet, state: &State, cx: &Context) -> Option<Rewrite> {
    if holders.contains(dst) {
        return Some(Rewrite::Delete);
    }
    // The highest is the likeliest to outlive the copy.
    holders
        .iter()
        .filter(|&reg| cx.env.may_copy(&state[reg]))
        .last()
        .map(|src| Rewrite::Replace(Op::mov(dst, src)))
}

/// Addresses the frame through `r10`, so that the register that pointed there may die.
fn rebased(mut op: Op, at: Address, size: Size, state: &State) -> Option<Rewrite> {
    if at.base == Reg::R10 || state[at.base].kind != Kind::Frame {
        return None;
    }
    let (bytes, exact) = state.frame_bytes(at, size);
    *op.address_mut()? = Address::new(Reg::R10, bytes.frame_offset());
    exact.then_some(Rewrite::Replace(op))
}

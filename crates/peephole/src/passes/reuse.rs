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
            keeps_all(&state[dst], mask as u64 & width.mask())
        }
        Op::Alu { op: AluOp::Mov, width: Width::W32, dst, src: Operand::Reg(src) }
            if dst == src =>
        {
            keeps_all(&state[dst], Width::W32.mask())
        }
        Op::Alu { op: AluOp::Mov, dst, src, .. } => {
            let is_held = state[dst].kind != Kind::Unknown
                && state[dst].is_same_as(&state.result(op, &cx.env)?);
            (is_held && !matches!(src, Operand::Core(_))).then_some(Rewrite::Delete)
        }
        // Both take two slots.
        Op::Wide { dst, .. } => {
            let value = state.result(op, &cx.env)?;
            let step = distance(&state[dst], &value, cx)
                .map(|step| Rewrite::Replace(Op::alu64(AluOp::Add, dst, i32::from(step))));
            same_value(dst, &value, state, cx).or(step)
        }
        Op::Alu { op: AluOp::Add, dst, .. } if state.source(dst) == Some(Reg::R10) => {
            same_value(dst, &state.result(op, &cx.env)?, state, cx)
        }
        Op::Load { from, .. } if matches!(state[from.base].kind, Kind::Data(_)) => {
            // Only an address that was just loaded is given up, and only for one that is in use already.
            let offset = from.const_offset().filter(|_| !state.was_loaded_from(from.base))?;
            let nearby = |base: Reg| {
                Some(Address::new(
                    base,
                    distance(&state[base], &state[from.base], cx)?.checked_add(offset)?,
                ))
            };
            let mut op = *op;
            *op.address_mut()? = RegSet::WRITABLE
                .iter()
                .filter(|&reg| state.was_loaded_from(reg))
                .find_map(nearby)?;
            Some(Rewrite::Replace(op))
        }
        Op::Load { from: at, size, .. } | Op::Store { to: at, size, .. } => {
            rebased(*op, at, size, state)
        }
        _ => None,
    }
}

/// Drops a mask that the verifier knows to clear nothing. One that cuts a link is left to `masks`.
fn keeps_all(value: &Value, mask: u64) -> Option<Rewrite> {
    let is_needless = value.is_scalar() && value.bounds().possible_ones() & !mask == 0;
    (is_needless && !value.is_linked()).then_some(Rewrite::Delete)
}

/// How far apart two addresses of read-only variables are, if they lie in one section.
pub(super) fn distance(from: &Value, to: &Value, cx: &Context) -> Option<i16> {
    let Kind::Data(section) = from.kind else { return None };
    let step = to.offset().as_constant()?.wrapping_sub(from.offset().as_constant()?);
    (to.kind == from.kind && cx.env.globals.is_read_only(section))
        .then_some((step as i64).try_into().ok()?)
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
    holders.iter().filter(|&reg| !(cx.offsets_repeatable && state[reg].is_scalar())).collect()
}

/// Sets `dst` from one of `holders`, unless that makes a link that could do harm.
pub(super) fn copy_from(dst: Reg, holders: RegSet, state: &State, cx: &Context) -> Option<Rewrite> {
    if holders.contains(dst) {
        return Some(Rewrite::Delete);
    }
    let can_link = |reg: &Reg| {
        let is_known = state[*reg].as_constant().is_some();
        !state[*reg].is_scalar()
            || state[*reg].copies < Value::MANY_COPIES && (is_known || !cx.env.speculates)
    };
    // The highest is the likeliest to outlive the copy.
    holders.iter().filter(can_link).last().map(|src| Rewrite::Replace(Op::mov(dst, src)))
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

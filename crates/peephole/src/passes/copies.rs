//! Uses the source of a copy in its place, so that the copy may die.
//!
//! ```text
//! r2 = r1                     r2 = r1
//! r0 = *(u8 *)(r2 + 0)        r0 = *(u8 *)(r1 + 0)
//! r1 = r2
//! ```
//!
//! Only 64-bit moves count, since only those link registers on Linux 6.1.

use ebpf_ir::analysis::State;
use ebpf_ir::{Op, Operand, Reg, Role, Terminator};

use crate::forward::{Rewrite, Rule};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, terminator };

fn original(reg: Reg, state: &State, cx: &Context) -> Reg {
    state.source(reg).filter(|_| cx.env.may_use_source(&state[reg])).unwrap_or(reg)
}

fn insn(op: &Op, state: &State, cx: &Context) -> Option<Rewrite> {
    if let Some((dst, src)) = op.as_copy()
        && state.copies(src).contains(dst)
    {
        return Some(Rewrite::Delete);
    }
    let mut new = *op;
    // `w1 = w1` is how an extension is written, and is found again only in that form.
    let written = op.defs();
    new.visit_named_regs(|reg, role| {
        if role == Role::Use && !(written.contains(*reg) && op.access().is_none()) {
            *reg = original(*reg, state, cx);
        }
    });
    let loads_into_base = |op: &Op| matches!(*op, Op::Load { dst, from, .. } if dst == from.base);
    let changes_result =
        loads_into_base(&new) != loads_into_base(op) && state.needs_base_kept(op, &cx.env);
    (new != *op && !changes_result).then_some(Rewrite::Replace(new))
}

fn terminator(terminator: Terminator, state: &State, cx: &Context) -> Option<Terminator> {
    let Terminator::Branch { condition: old, taken, next } = terminator else { return None };
    if !cx.env.may_test_source(&state[old.left]) {
        return None;
    }
    let right = old.right.reg().map_or(old.right, |reg| Operand::Reg(original(reg, state, cx)));
    let condition = ebpf_ir::Condition { left: original(old.left, state, cx), right, ..old };
    (condition != old).then_some(Terminator::Branch { condition, taken, next })
}

//! Tests bits in the branch itself.
//!
//! ```text
//! w2 = w1
//! w2 &= 4
//! if w2 != 0 goto set         if w2 & 4 goto set
//! ```
//!
//! The ISA has no opposite test, so `== 0` is taken only where exchanging the edges costs no jump.

use ebpf_ir::{AluOp, BlockId, Condition, Op, Operand, Relation, Terminator, Width};

use crate::unit::{Change, Unit};

pub(super) fn run(unit: &mut Unit) -> usize {
    let fused = |(id, _)| Some((id, fused(unit, id)?));
    let mut changes: Vec<(BlockId, (usize, Terminator))> =
        unit.cfg().blocks().filter_map(fused).collect();
    unit.cx.fuel.ration(&mut changes);
    unit.edit(|cfg, _| {
        for &(block, (mask, terminator)) in &changes {
            cfg[block].insns.remove(mask);
            cfg[block].terminator = terminator;
        }
        Change::Edges.times(changes.len())
    });
    changes.len()
}

/// The index of the mask, and the branch that does without it.
fn fused(unit: &Unit, id: BlockId) -> Option<(usize, Terminator)> {
    let block = &unit.cfg()[id];
    let Terminator::Branch { condition, taken, next } = block.terminator else { return None };
    let reg = condition.left;
    let index = block.insns.iter().rposition(|insn| insn.op.regs().contains(reg))?;
    let Op::Alu { op: AluOp::And, width, dst, src: Operand::Imm(mask) } = block.insns[index].op
    else {
        return None;
    };
    let imm = condition.right.imm()?;
    let is_set = match condition.relation {
        relation @ (Relation::Eq | Relation::Ne) if imm == 0 => relation == Relation::Ne,
        relation @ (Relation::Eq | Relation::Ne)
            if imm == mask && mask > 0 && mask.count_ones() == 1 =>
        {
            relation == Relation::Eq
        }
        _ => return None,
    };
    let can_exchange = !unit.falls_into(id, next) && !unit.order().in_loop(id);
    let (after, note) = (unit.liveness().after(unit.cfg(), id), &unit.notes().of(id)[index]);
    let is_last_use = dst == reg && !block.insns[index].frozen && !after.regs.contains(reg);
    let may_link = unit.cx.env.verifier(&after.verifier).may_test_bits(note);
    let width = if condition.width == Width::W32 { condition.width } else { width };
    let condition =
        Condition { relation: Relation::Overlaps, width, left: reg, right: mask.into() };
    let (taken, next) = if is_set { (taken, next) } else { (next, taken) };
    (is_last_use && note.dst.is_scalar && may_link && (is_set || can_exchange))
        .then_some((index, Terminator::Branch { condition, taken, next }))
}

//! Chooses a constant from the register that the branch found equal to it.
//!
//! ```text
//!     r1 = 4                      r1 = r2
//!     if r2 != 0 goto a           if r2 == 0 goto a
//!     r1 = 0                      r1 = 4
//! a:                          a:
//! ```
//!
//! The tested register must die there, so that the move can go. The verifier learns the constant from the test.

use ebpf_ir::{BlockId, Condition, Entity, Op, Relation, Terminator, Width};

use crate::unit::{Change, Unit};

/// What replaces a choice between two constants.
struct Choice {
    block: BlockId,
    /// The first constant's index in `block`.
    index: usize,
    copy: Op,
    branch: Terminator,
    /// The block that holds only the second constant, and the one that it gets.
    arm: (BlockId, Op),
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let predecessors = unit.cfg().predecessor_counts();
    let mut choices =
        Vec::from_iter(unit.cfg().blocks().filter_map(|(id, _)| choice(unit, &predecessors, id)));
    unit.cx.fuel.ration(&mut choices);
    unit.edit(|cfg, _| {
        for &Choice { block, index, copy, branch, arm } in &choices {
            (cfg[block].insns[index].op, cfg[block].terminator) = (copy, branch);
            cfg[arm.0].insns[0].op = arm.1;
        }
        Change::Instructions.times(choices.len())
    });
    choices.len()
}

fn choice(unit: &Unit, predecessors: &[u32], block: BlockId) -> Option<Choice> {
    let cfg = unit.cfg();
    let Terminator::Branch { condition, taken, next } = cfg[block].terminator else { return None };
    let (tested, imm) = (condition.left, condition.right.imm()?);
    let ([second], [.., first]) = (&cfg[next].insns[..], &cfg[block].insns[..]) else {
        return None;
    };
    let (if_equal, otherwise) = match condition.relation {
        Relation::Eq => (first.op, second.op),
        Relation::Ne => (second.op, first.op),
        _ => return None,
    };
    let (reg, value) = if_equal.as_constant()?;
    let is_choice = otherwise.as_constant()?.0 == reg
        && value == imm as u64 & condition.width.mask()
        && cfg[next].terminator == Terminator::Jump(taken)
        && predecessors[next.index()] == 1;
    if !is_choice
        || first.frozen
        || second.frozen
        || !unit.cx.env.may_learn_from_tests()
        || unit.order().in_loop(block)
        || unit.liveness().before(taken).regs.contains(tested)
    {
        return None;
    }
    let known = unit.notes().at_end(block).dst;
    let is_whole = condition.width == Width::W64 || known.fits_32_bits();
    let condition = Condition { relation: Relation::Eq, ..condition };
    (known.is_scalar && unit.cx.env.tests_alone(&known) && is_whole).then(|| Choice {
        block,
        index: cfg[block].insns.len() - 1,
        copy: Op::mov(reg, tested),
        branch: Terminator::Branch { condition, taken, next },
        arm: (next, otherwise),
    })
}

//! Moves arithmetic with a chosen constant onto the one side of the choice where it does anything.
//!
//! ```text
//!     r2 = 8
//!     if r1 > 255 goto a          if r1 <= 255 goto a
//!     r2 = 0                      r1 >>= 8
//! a:  r1 >>= r2                   r3 |= 8
//!     r3 |= r2                a:
//! ```
//!
//! The verifier knows the constant on each path, so it learns the same from the immediates.

use ebpf_ir::analysis::{Flow, Note, Summary};
use ebpf_ir::{
    AluOp, BlockId, Condition, Entity, Insn, Op, Operand, Reg, RegSet, Terminator, Width,
};

use super::constants::is_identity;
use crate::unit::{Change, Unit};

/// How many instructions after the choice are looked at.
const LOOK_AHEAD: usize = 8;

/// A branch over a block that only sets a register to a constant.
#[derive(Clone, Copy)]
struct Choice {
    block: BlockId,
    condition: Condition,
    arm: BlockId,
    join: BlockId,
    reg: Reg,
    /// What the arm sets.
    value: u64,
}

/// What becomes of a choice, in the making.
struct Plan {
    reg: Reg,
    /// The register's value on the side that is to skip the arm, and in the arm.
    values: [u64; 2],
    /// What the register is a copy of on the skipping side, once it is no constant any more.
    copy_of: Option<Reg>,
    arm: Vec<Insn>,
    /// The indices of the join's instructions that go.
    consumed: Vec<usize>,
    /// The registers that keep their links on the skipping side, and what they hold.
    linked: Vec<(Reg, Summary)>,
}

fn choice(unit: &Unit, predecessors: &[u32], block: BlockId) -> Option<Choice> {
    let cfg = unit.cfg();
    let Terminator::Branch { condition, taken: join, next: arm } = cfg[block].terminator else {
        return None;
    };
    let [only @ Insn { frozen: false, .. }] = cfg[arm].insns[..] else { return None };
    let (reg, value) = only.op.as_constant()?;
    let computes_with_it = |insn: &Insn| match insn.op {
        Op::Alu { op, src: Operand::Reg(_), .. } => {
            op != AluOp::Mov && insn.op.uses().contains(reg)
        }
        _ => false,
    };
    let is_choice = cfg[arm].terminator == Terminator::Jump(join)
        && (predecessors[arm.index()], predecessors[join.index()]) == (1, 2)
        && !condition.uses().contains(reg)
        && !unit.order().in_loop(block)
        && cfg[join].insns.iter().take(LOOK_AHEAD).any(computes_with_it);
    is_choice.then_some(Choice { block, condition, arm, join, reg, value })
}

impl Plan {
    /// Takes over an instruction that names the register, if the skipping side can do without it.
    fn absorb(&mut self, insn: &Insn, note: &Note) -> Option<()> {
        let Op::Alu { op, width, dst, src } = insn.op else { return None };
        let [skipping, working] = self.values;
        let (other, known): (Reg, Summary) = match src {
            // The verifier knows nothing of a quotient, and would start to tell the paths apart by it.
            Operand::Imm(imm) if op != AluOp::Mov && !op.is_division() => {
                self.values = self.values.map(|value| op.apply(width, value, imm as u64));
                return Some(());
            }
            Operand::Reg(src) if src != self.reg => (src, note.src),
            Operand::Reg(_) if dst != self.reg => (dst, note.dst),
            _ => return None,
        };
        // A copy that is added to would stay linked to its source.
        let commutes = matches!(op, AluOp::Or | AluOp::Xor | AluOp::Mul);
        let is_needless = is_identity(op, width, skipping)
            && known.is_scalar
            && (width == Width::W64 || known.fits_32_bits());
        self.linked.push((other, known));
        // A copy is made before the branch, where its source must have its value already.
        let is_ready = commutes && self.arm.iter().all(|insn| !insn.op.defs().contains(other));
        let imm = width.immediate(working).filter(|&imm| op.accepts_immediate(width, imm))?;
        (is_needless && (dst == other || is_ready)).then(|| {
            self.copy_of = (dst != other).then_some(other);
            self.arm.push(Insn { op: Op::Alu { op, width, dst, src: imm.into() }, ..*insn });
        })
    }
}

/// The instruction to put before the branch, if any, and the rest of the plan.
fn plan(unit: &Unit, choice: Choice, values: [u64; 2]) -> Option<(Option<Op>, Plan)> {
    let (Choice { reg, join, .. }, cfg) = (choice, unit.cfg());
    let (arm, consumed, linked) = Default::default();
    let mut plan = Plan { reg, values, copy_of: None, arm, consumed, linked };
    // What the instructions that stay name, and so what later ones cannot take past them.
    let mut passed = RegSet::EMPTY;
    let insns = || cfg[join].insns.iter().zip(unit.notes().of(join)).enumerate();
    for (index, (insn, note)) in insns().take(LOOK_AHEAD) {
        let named = insn.op.regs();
        if !named.contains(reg) {
            passed |= named;
        } else if plan.copy_of.is_none()
            && !insn.frozen
            && (named & passed).is_empty()
            && plan.absorb(insn, note).is_some()
        {
            plan.consumed.push(index);
        } else {
            break;
        }
    }
    let mut needs = unit.liveness().after(cfg, join);
    needs.step_terminator(cfg[join].terminator, unit.notes().at_end(join));
    for (_, (insn, note)) in insns().skip(plan.consumed.last()? + 1).rev() {
        needs.step(&insn.op, note, &unit.cx.env);
    }
    let start = match plan.copy_of {
        // Two live copies would be linked.
        Some(source) if needs.regs.contains(source) => return None,
        Some(source) => Some(Op::mov(reg, source)),
        None if needs.regs.contains(reg) => {
            let working = Op::constant(reg, plan.values[1]);
            plan.arm.push(Insn { op: working, ..cfg[choice.arm].insns[0] });
            Some(Op::constant(reg, plan.values[0]))
        }
        None => None,
    };
    let ops = || plan.arm.iter().map(|insn| insn.op).chain(start);
    let works = plan.arm.iter().any(|insn| insn.op.as_constant().is_none());
    let is_short = ops().map(|op| op.slots()).sum::<usize>() <= plan.consumed.len() + 2;
    // Linux 6.1 bounds the result of an immediate where it may not bound that of a register.
    let may_be_bounded = unit.verifier_before(join).may_gain_bounds(RegSet::WRITABLE);
    needs.join(unit.liveness().before(join));
    let may_link = |(reg, value): &(Reg, Summary)| {
        unit.cx.env.verifier(&needs.verifier).may_stay_linked(*reg, value)
    };
    (works && is_short && may_be_bounded && plan.linked.iter().all(may_link))
        .then_some((start, plan))
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, predecessors) = (unit.cfg(), unit.cfg().predecessor_counts());
    let choice = |block| choice(unit, &predecessors, block);
    if !unit.cx.env.may_learn_from_tests()
        || !cfg.blocks().any(|(block, _)| choice(block).is_some())
    {
        return 0;
    }
    let mut edits = Vec::new();
    Flow::walk(cfg, unit.order(), &unit.cx.env, |block, op, state| {
        let Some(choice) = op.is_none().then(|| choice(block)).flatten() else { return };
        let Some(first) = state[choice.reg].as_constant() else { return };
        let as_written = Some((choice.condition, [first, choice.value]));
        let inverted =
            choice.condition.negated().map(|condition| (condition, [choice.value, first]));
        edits.extend(as_written.into_iter().chain(inverted).find_map(|(condition, values)| {
            Some((Choice { condition, ..choice }, plan(unit, choice, values)?))
        }));
    });
    unit.cx.fuel.ration(&mut edits);
    let rewrites = edits.len();
    unit.edit(|cfg, _| {
        for (Choice { block, condition, arm, join, .. }, (start, plan)) in edits {
            let line = cfg[block].terminator_line;
            cfg[block].insns.extend(start.map(|op| Insn::new(op, line)));
            cfg[block].terminator = Terminator::Branch { condition, taken: join, next: arm };
            cfg[arm].insns = plan.arm;
            plan.consumed.iter().rev().for_each(|&index| _ = cfg[join].insns.remove(index));
        }
        Change::Instructions.times(rewrites)
    });
    rewrites
}

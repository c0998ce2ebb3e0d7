//! Forms an address where it is passed on, instead of keeping it in a saved register until then.
//!
//! ```text
//! r6 = r10
//! r6 += -16
//! call 5              call 5
//! r1 = r6             r1 = r10
//!                     r1 += -16
//! ```

use ebpf_ir::{AluOp, BlockId, Insn, Op, Operand, Reg, RegSet, Width};

use crate::unit::Unit;
use crate::webs::FIXED;

/// What the function does with one web.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// How often instructions and branches name it.
    mentions: u32,
    /// A copy of it outside loops.
    passed_at: Option<(BlockId, u32)>,
}

/// How many instructions at the start of `insns` form an address. Each names its register once.
fn forms_address(insns: &[Insn]) -> Option<usize> {
    let reg = insns[0].op.pure_result().filter(|&reg| RegSet::CALLEE_SAVED.contains(reg))?;
    match (insns[0].op, insns.get(1).map(|insn| insn.op)) {
        (Op::Wide { .. }, _) => Some(1),
        (first, Some(Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Imm(_) })) => {
            (first == Op::mov(reg, Reg::R10) && dst == reg).then_some(2)
        }
        _ => None,
    }
}

/// By web.
fn usages(unit: &Unit) -> Vec<Usage> {
    let webs = unit.webs();
    let mut usages = vec![Usage::default(); webs.webs.len()];
    for (id, block) in unit.cfg().blocks() {
        for (index, operands) in webs.of(id)[..=block.insns.len()].iter().enumerate() {
            let source = operands.regs[0];
            operands.regs.iter().for_each(|&web| usages[web as usize].mentions += 1);
            if source != FIXED
                && block.insns.get(index).is_some_and(|insn| insn.op.as_copy().is_some())
                && !unit.order().in_loop(id)
            {
                usages[source as usize].passed_at = Some((id, index as u32));
            }
        }
    }
    usages
}

/// What `insn` does to its register, done to that of `copy` and on its line.
fn in_place_of(copy: Insn, Insn { mut op, .. }: Insn) -> Insn {
    let argument = copy.op.pure_result();
    op.visit_named_regs(|reg, _| *reg = argument.filter(|_| *reg != Reg::R10).unwrap_or(*reg));
    Insn { op, ..copy }
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, mut counted, mut edits, mut rewrites) = (unit.cfg(), None, Vec::new(), 0);
    for (id, block) in cfg.blocks() {
        for start in 0..block.insns.len() {
            let Some(length) = forms_address(&block.insns[start..]) else { continue };
            let range = start..start + length;
            let usages = counted.get_or_insert_with(|| usages(unit));
            let usage = usages[unit.webs().of(id)[range.end - 1].regs[0] as usize];
            if let Some((place, index)) = usage.passed_at
                && usage.mentions as usize == length + 1
                && unit.cx.fuel.take()
            {
                let index = index as usize;
                let copy = cfg[place].insns[index];
                let moved = block.insns[range.clone()].iter().map(|&insn| in_place_of(copy, insn));
                edits.push((place, index, moved.collect()));
                edits.extend(range.map(|index| (id, index, Vec::new())));
                rewrites += 1;
            }
        }
    }
    unit.replace(edits);
    rewrites
}

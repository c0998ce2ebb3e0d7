//! Stores and copies a constant without a register, where that leaves the register unused.
//!
//! ```text
//! r1 = 0
//! *(u32 *)(r10 - 4) = r1      *(u32 *)(r10 - 4) = 0
//! ```
//!
//! An immediate makes each store longer in machine code, so for speed a register that feeds many stays.

use std::cell::LazyCell;

use ebpf_ir::analysis::{Note, VerifierNeeds};
use ebpf_ir::{AluOp, BlockId, Op, Operand, Size, Width};

use crate::Level;
use crate::unit::{Change, Context, Unit};
use crate::webs::FIXED;

/// The bytes of x86-64 code that one slot fewer is worth.
const BYTES_PER_SLOT: i32 = 14;

/// `op` with its constant source as an immediate, and the bytes that this adds on x86-64.
fn with_immediate(op: &Op, note: &Note, cx: &Context) -> Option<(Op, i32)> {
    let value = note.src.as_constant()?;
    match *op {
        Op::Store { size, to, src: Operand::Reg(_) } => {
            let is_allowed = cx.env.accepts_immediate_store(note) && !note.may_set_queue(size, to);
            // A loader may widen a relocated store.
            let width = if size == Size::B8 || to.const_offset().is_none() {
                Width::W64
            } else {
                Width::W32
            };
            let imm = width.immediate(value).filter(|_| is_allowed)?;
            Some((Op::store(size, to, imm), size.bytes().min(4) as i32))
        }
        Op::Alu { op: AluOp::Mov, width, dst, src: Operand::Reg(_) } => {
            let constant = Op::constant(dst, value & width.mask());
            (constant.slots() == 1).then_some((constant, move_bytes(value) - 3))
        }
        _ => None,
    }
}

/// What the verifier needs after each instruction of a block.
fn needs_after(unit: &Unit, id: BlockId) -> Vec<VerifierNeeds> {
    let (block, notes) = (&unit.cfg()[id], unit.notes().of(id));
    let (mut needs, mut after) =
        (unit.liveness().after(unit.cfg(), id), vec![VerifierNeeds::default(); block.insns.len()]);
    needs.step_terminator(block.terminator, unit.notes().at_end(id));
    for (index, insn) in block.insns.iter().enumerate().rev() {
        after[index] = needs.verifier;
        needs.step(&insn.op, &notes[index], &unit.cx.env);
    }
    after
}

fn move_bytes(value: u64) -> i32 {
    if value == 0 { 2 } else { 5 }
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, webs, cx) = (unit.cfg(), unit.webs(), &unit.cx);
    // For each web, how many more bytes it may cost, until a use turns up that needs the register.
    let mut budgets = vec![Some(0); webs.webs.len()];
    budgets[FIXED as usize] = None;
    let (mut candidates, mut constants) = (Vec::new(), Vec::new());
    for (id, block) in cfg.blocks() {
        let (operands, after) = (webs.of(id), LazyCell::new(|| needs_after(unit, id)));
        for (index, (insn, note)) in block.insns.iter().zip(unit.notes().of(id)).enumerate() {
            let [first, second] = operands[index].regs.map(|web| web as usize);
            let bytes = note.frame.writes;
            let stays_known = |_: &_| {
                bytes.is_empty() || cx.env.verifier(&after[index]).may_store_immediate(bytes)
            };
            let immediate = with_immediate(&insn.op, note, cx).filter(stays_known);
            let gain = match (insn.op.as_constant(), immediate) {
                (Some((_, value)), _) => {
                    constants.push((id, index, first));
                    Some(BYTES_PER_SLOT + move_bytes(value))
                }
                (_, Some((op, bytes))) => {
                    candidates.push((id, index, first, op));
                    Some(-bytes)
                }
                _ => None,
            };
            budgets[first] = budgets[first].zip(gain).map(|(budget, gain)| budget + gain);
            budgets[second] = None;
        }
        operands[block.insns.len()].regs.iter().for_each(|&web| budgets[web as usize] = None);
    }
    let is_freed =
        |web: usize| budgets[web].is_some_and(|left| left >= 0 || cx.level == Level::Size);
    candidates.retain(|candidate| is_freed(candidate.2));
    let wanted = candidates.len();
    cx.fuel.ration(&mut candidates);
    constants.retain(|constant| is_freed(constant.2) && wanted > 0 && candidates.len() == wanted);
    unit.edit(|cfg, _| {
        candidates.iter().for_each(|&(block, index, _, op)| cfg[block].insns[index].op = op);
        Change::Instructions.times(candidates.len())
    });
    unit.replace(constants.iter().map(|&(block, index, _)| (block, index, Vec::new())).collect());
    candidates.len()
}

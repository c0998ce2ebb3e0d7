//! Rewrites a function so that the moving part of its frame lies in the heap.

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    Address, AluOp, Block, Cfg, FuncId, Insn, Op, Operand, Reg, RegSet, Size, Terminator, Width,
};

use super::division::{Division, may_leave};
use crate::bodies::Body;
use crate::edit::{FRAME_END, Scratch, Stack, in_frame};
use crate::places::Places;

pub(super) fn frame_end(dst: Reg) -> Op {
    Op::load(Size::B8, dst, FRAME_END)
}

/// Moves the top of the run's stack. Changes `scratch`.
pub(super) fn step(scratch: Reg, bytes: i32) -> [Op; 3] {
    [
        frame_end(scratch),
        Op::alu64(AluOp::Add, scratch, bytes),
        Op::store(Size::B8, FRAME_END, scratch),
    ]
}

struct Relocator<'a> {
    division: &'a Division,
    /// The stack words that keep their room. Where no pointer leads to them, they close up.
    kept: u64,
    stack: Stack,
}

/// Fails for what no compiler writes, such as a store of `r10` itself.
pub(super) fn relocate(function: FuncId, body: &Body, division: &Division) -> Option<Cfg> {
    let (mut cfg, live) = (body.cfg.clone(), LiveRegisters::new(&body.cfg, &body.order));
    let accessed = cfg.insns().filter_map(|insn| insn.op.access());
    let named = accessed.fold(0, |all, (at, _)| all | Places::stack_word(at).words());
    let kept = match division.pinned.is_empty() {
        true => division.staying & named,
        false => u64::MAX.checked_shr(division.staying.leading_zeros()).unwrap_or(0),
    };
    let stack = Stack::below(8 + 8 * kept.count_ones() as usize);
    let (mut relocator, bytes) = (Relocator { division, kept, stack }, division.heap_bytes as i32);
    for (id, block) in body.cfg.blocks() {
        (!block.terminator.uses().contains(Reg::R10)).then_some(())?;
        let mut live = live.before(&body.cfg, id, block.insns.len());
        let mut backwards = Vec::new();
        if block.terminator == Terminator::Exit && bytes > 0 && !division.is_outermost {
            backwards
                .push(step(Reg::R1, -bytes).map(|op| Insn::new(op, block.terminator_line)).into());
        }
        for (index, insn) in block.insns.iter().enumerate().rev() {
            live = (live - insn.op.defs()) | insn.op.uses();
            let is_pinned = division.pinned.contains(&(function, (id, index)));
            let mut ops = relocator.rewrite(insn.op, is_pinned, live)?;
            if may_leave(&insn.op) && !division.is_outermost {
                // If the function goes on, it finds its frame as it left it.
                let scratch @ Scratch { regs: [reg], .. } =
                    Scratch::new(live, RegSet::EMPTY, &mut relocator.stack);
                ops = scratch
                    .around(step(reg, -bytes))
                    .chain(ops)
                    .chain(step(Reg::R1, bytes))
                    .collect();
            }
            let ops = ops.into_iter();
            backwards.push(Vec::from_iter(ops.map(|op| Insn::new(op, insn.line))));
        }
        cfg[id].insns = backwards.into_iter().rev().flatten().collect();
    }
    let (entry, line) = (cfg.entry(), body.cfg.insns().find_map(|insn| insn.line));
    let start = step(Reg::R0, bytes).map(|op| Insn::new(op, line));
    let start = Vec::from_iter(start.into_iter().filter(|_| bytes > 0));
    let start = cfg.add_block(Block::new(start, Terminator::Jump(entry)));
    cfg.layout.insert(0, start);
    Some(cfg)
}

impl Relocator<'_> {
    /// `live` is before `op`.
    fn rewrite(&mut self, mut op: Op, is_pinned: bool, live: RegSet) -> Option<Vec<Op>> {
        let own = op.regs();
        let mut borrow = |ops: &dyn Fn(Reg) -> [Op; 2]| {
            let scratch @ Scratch { regs: [reg], .. } = Scratch::new(live, own, &mut self.stack);
            Vec::from_iter(scratch.around(ops(reg)))
        };
        if let Op::Alu { op: alu, width, dst, src: Operand::Reg(Reg::R10) } = op {
            return match (alu, width) {
                (AluOp::Mov | AluOp::Add, Width::W64) if is_pinned => {
                    Some(vec![op, Op::alu64(AluOp::Add, dst, -8)])
                }
                (AluOp::Mov, Width::W64) => Some(vec![frame_end(dst)]),
                (AluOp::Add, Width::W64) => {
                    Some(borrow(&|end| [frame_end(end), Op::alu64(alu, dst, end)]))
                }
                _ => None,
            };
        }
        let Some((at, _)) = op.access().filter(|(at, _)| at.base == Reg::R10) else {
            return (!own.contains(Reg::R10)).then(|| vec![op]);
        };
        let (offset, word) = (at.frame_offset()?, Places::stack_word(at).words());
        let is_sound = word != 0 && !matches!(op, Op::Store { src: Operand::Reg(Reg::R10), .. });
        let in_heap = move |end: Reg| {
            let mut op = op;
            op.address_mut().into_iter().for_each(|at| *at = Address::new(end, offset));
            [frame_end(end), op]
        };
        let stays = word & self.division.staying != 0;
        let mut ops = match op {
            Op::Load { .. } | Op::Atomic { .. } if stays => Vec::new(),
            Op::Load { dst, .. } => in_heap(dst).into(),
            _ if stays && word & self.division.mirrored == 0 => Vec::new(),
            _ => borrow(&in_heap),
        };
        if stays {
            let above = (self.kept & (word - 1)).count_ones() as i16;
            *op.address_mut()? = in_frame(-8 * (above + 2) + offset.rem_euclid(8));
            ops.push(op);
        }
        is_sound.then_some(ops)
    }
}

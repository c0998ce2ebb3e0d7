//! Works out a comparison that chooses an address in the heap, as for a tree's child, without a branch.
//!
//! ```text
//!     w2 = 8                      w2 = w4
//!     if w4 < w7 goto join        w3 = w7
//!     w2 = 0                      r2 -= r3
//! join:                           r2 s>>= 63
//!                                 w2 &= 8
//!     r8 += r2                    r8 += r2
//! ```
//!
//! eBPF has no conditional move, and a processor guesses such a branch wrongly half of the time. If
//! the address is read at once, both words are read ahead, and the comparison chooses between them.

mod ahead;
mod select;

use std::borrow::Cow;

use ahead::ReadAhead;
use ebpf_ir::dataflow::{Backward, LiveRegisters};
use ebpf_ir::{AluOp, BlockId, Cfg, Entity, Insn, Op, Reg, RegSet, Terminator};
use select::Select;

use crate::bodies::Body;
use crate::kinds::{Fact, Instance};
use crate::loops::Wanted;
use crate::places::Places;

/// `cfg` is a copy of the body's, whose instructions keep their places. Returns the instance with
/// the reads that were added.
pub(crate) fn straighten<'a>(
    cfg: &mut Cfg,
    body: &Body,
    instance: &'a Instance,
    bounded: &Wanted,
) -> Cow<'a, Instance> {
    let (mut solved, mut extended) = (None, Cow::Borrowed(instance));
    let predecessors = body.order.predecessors(&body.cfg);
    for &block in body.order.blocks() {
        let Terminator::Branch { condition, taken: join, next } = body.cfg[block].terminator else {
            continue;
        };
        let is_triangle = body.cfg[next].terminator == Terminator::Jump(join)
            && predecessors[next.index()].len() == 1
            && !body.order.is_loop_header(join);
        let select = Select::of(&body.cfg, block, condition, next).filter(|_| is_triangle);
        let Some(select @ Select { dst, .. }) = select else { continue };
        let (live, offsets) = solved.get_or_insert_with(|| {
            (LiveRegisters::new(&body.cfg, &body.order), heap_offsets(body, instance))
        });
        // The verifier learns from a branch, and lets nobody compute with its pointers.
        let (compared, free) = (body.cfg[block].terminator.uses(), RegSet::WRITABLE - live[join]);
        let is_wanted = offsets[join].overlaps(dst)
            && !bounded.at[join].overlaps(compared | dst)
            && instance.numbers_at(next) & compared == compared;
        let late = set_last(&body.cfg, &predecessors, block, compared);
        let scratch = (free - compared).iter().next().filter(|_| is_wanted);
        let Some((mut ops, holds)) = scratch.and_then(|it| select.top_bit(it, late)) else {
            continue;
        };
        let (if_set, if_clear) = if holds {
            (select.if_true, select.if_false)
        } else {
            (select.if_false, select.if_true)
        };
        ops.push(Op::alu64(AluOp::Arsh, dst, 63));
        let ahead = ReadAhead::find(&cfg[join].insns, dst, [if_clear, if_set], free);
        let is_heap = |it: &ReadAhead| {
            instance.facts.get(&(join, it.index)).is_some_and(|fact| !fact.heap.is_empty())
                && instance.numbers_at(next).contains(it.base)
        };
        if let Some(ahead) = ahead.filter(|it| is_heap(it) && predecessors[join.index()].len() == 2)
        {
            let first = cfg[block].insns.len() + ops.len();
            let mut fact = Fact::default();
            fact.heap = ahead.base.into();
            extended
                .to_mut()
                .facts
                .extend([first, first + 1].map(|it| ((block, it), fact.clone())));
            ops.extend(ahead.ops(dst));
            cfg[join].insns[ahead.index].op = ahead.in_place_of_read();
        }
        ops.push(Op::alu64(AluOp::And, dst, if_set ^ if_clear));
        ops.extend((if_clear != 0).then(|| Op::alu64(AluOp::Xor, dst, if_clear)));
        let line = cfg[block].terminator_line;
        cfg[block].insns.extend(ops.into_iter().map(|op| Insn::new(op, line)));
        cfg[block].terminator = Terminator::Jump(join);
    }
    extended
}

/// The one of `regs` that is written last in `block`, or else in the only block before it.
fn set_last(cfg: &Cfg, predecessors: &[Vec<BlockId>], block: BlockId, regs: RegSet) -> Option<Reg> {
    let before = &predecessors[block.index()];
    let blocks = [block].into_iter().chain(before.iter().copied().filter(|_| before.len() == 1));
    let mut insns = blocks.flat_map(|block| cfg[block].insns.iter().rev());
    insns.find_map(|insn| (insn.op.defs() & regs).iter().next())
}

/// At the start of each block, what goes into the address of an access to the heap.
fn heap_offsets(body: &Body, instance: &Instance) -> Backward<Places> {
    Backward::solve(&body.cfg, &body.order, |block, known: &Backward<Places>| {
        let mut places = known.after(&body.cfg, block);
        for (index, insn) in body.cfg[block].insns.iter().enumerate().rev() {
            let (from, to) = Places::flow_of(&insn.op);
            places = (places - to) | if places.overlaps(to) { from } else { Places::EMPTY };
            places |= instance.facts.get(&(block, index)).map_or(RegSet::EMPTY, |fact| fact.heap);
        }
        places
    })
}

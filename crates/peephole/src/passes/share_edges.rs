//! Sets a register once on the way to a block, instead of before each branch to it.
//!
//! ```text
//!     w8 = -134
//!     if w0 s< 0 goto out         if w0 s< 0 goto fail
//!     ...                         ...
//!     w8 = -134
//!     if w0 s< 0 goto out         if w0 s< 0 goto fail
//!     ...                   fail: w8 = -134
//! out:                      out:
//! ```
//!
//! Each check that passes runs one instruction fewer, and the one that fails takes at most one jump more.

use std::collections::HashMap;

use ebpf_ir::analysis::Span;
use ebpf_ir::{Block, BlockId, Entity, Insn, Op, Reg, Terminator};

use crate::unit::{Change, Unit};

/// How many blocks a value is followed through.
const MAX_BLOCKS: usize = 16;

/// An instruction whose result only `target` and what follows it need.
struct Site {
    block: BlockId,
    index: usize,
    target: BlockId,
    /// The blocks whose edges carry the result there.
    sources: Vec<BlockId>,
    /// The slots that moving it saves.
    gain: isize,
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, predecessors) = (unit.cfg(), unit.cfg().predecessor_counts());
    let (mut groups, mut indices) = (Vec::<(Insn, Vec<Site>)>::new(), HashMap::new());
    for (id, block) in cfg.blocks().filter(|(id, _)| !unit.order().in_loop(*id)) {
        let mut touched = block.terminator.uses();
        for (index, insn) in block.insns.iter().enumerate().rev() {
            let reg = insn.op.pure_result().filter(|&reg| !touched.contains(reg) && !insn.frozen);
            if let Some(site) = reg.and_then(|reg| follow(unit, &predecessors, (id, index), reg)) {
                let group = *indices.entry((site.target, insn.op)).or_insert(groups.len());
                groups.resize_with(groups.len().max(group + 1), || (*insn, Vec::new()));
                groups[group].1.push(site);
            }
            touched |= insn.op.uses() | insn.op.defs();
        }
    }
    // An edge can be moved once in a round, so the best groups go first.
    let profit = |(insn, sites): &(Insn, Vec<Site>)| {
        sites.iter().map(|site| site.gain).sum::<isize>() - insn.op.slots() as isize - 1
    };
    groups.sort_by_key(|group| -profit(group));
    let mut is_claimed = vec![false; cfg.block_bound()];
    groups.retain_mut(|group| {
        let blocks = |site: &Site| {
            Vec::from_iter(site.sources.iter().chain([&site.block]).map(|block| block.index()))
        };
        group.1.retain(|site| blocks(site).iter().all(|&block| !is_claimed[block]));
        let is_profitable = profit(group) > 0;
        group.1.iter().flat_map(blocks).for_each(|block| is_claimed[block] |= is_profitable);
        is_profitable
    });
    unit.edit(|cfg, _| {
        for (insn, sites) in &groups {
            let stub = cfg.add_block(Block::new(vec![*insn], Terminator::Jump(sites[0].target)));
            cfg.layout.push(stub);
            for site in sites {
                cfg[site.block].insns.remove(site.index);
                for &source in &site.sources {
                    cfg[source]
                        .terminator
                        .retarget(|old| if old == site.target { stub } else { old });
                }
            }
        }
        if groups.is_empty() { Change::Nothing } else { Change::Edges }
    });
    groups.len()
}

/// Follows a constant or a fill through the blocks that only its own leads to.
fn follow(
    unit: &Unit,
    predecessors: &[u32],
    (block, index): (BlockId, usize),
    reg: Reg,
) -> Option<Site> {
    let (cfg, notes) = (unit.cfg(), unit.notes());
    let op = cfg[block].insns[index].op;
    let filled = match op {
        Op::Load { from, .. } if from.frame_offset().is_some() => {
            notes.of(block)[index].frame.reads
        }
        Op::Alu { .. } | Op::Wide { .. } if op.uses().is_empty() => Span::default(),
        _ => return None,
    };
    // A copy that was made only to get out of the way goes too.
    let frees_copy = cfg[block].insns[..index].last().is_some_and(|insn| {
        matches!(insn.op, Op::Alu { op: ebpf_ir::AluOp::Mov, src, .. } if src.reg() == Some(reg))
    });
    let mut gain = op.slots() as isize + isize::from(frees_copy);
    let (mut target, mut sources, mut pending) = (None, Vec::new(), vec![(block, index + 1)]);
    for _ in 0..MAX_BLOCKS {
        let Some((id, start)) = pending.pop() else {
            return Some(Site { block, index, target: target?, sources, gain })
                .filter(|site| site.gain > 0);
        };
        let is_disturbed = |(insn, note): (&Insn, &ebpf_ir::analysis::Note)| {
            insn.op.uses().contains(reg) || note.frame.writes.slots() & filled.slots() != 0
        };
        if cfg[id].insns.iter().zip(notes.of(id)).skip(start).any(is_disturbed)
            || cfg[id].terminator.uses().contains(reg)
        {
            return None;
        }
        for next in cfg[id]
            .terminator
            .successors()
            .filter(|&next| unit.liveness().before(next).regs.contains(reg))
        {
            if predecessors[next.index()] == 1 {
                pending.push((next, 0));
            } else if *target.get_or_insert(next) == next && !unit.order().in_loop(next) {
                sources.push(id);
                gain -= isize::from(unit.falls_into(id, next));
            } else {
                return None;
            }
        }
    }
    None
}

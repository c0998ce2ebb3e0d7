//! Follows a value that is set for the sake of one later block.

use ebpf_ir::analysis::{Note, Span};
use ebpf_ir::{BlockId, Entity, Insn, Op};

use crate::analyses::Analyses;

/// How many blocks a value is followed through.
const MAX_BLOCKS: usize = 16;

/// A constant or a fill that nothing reads before it reaches `target`, and that reaches no other join.
#[derive(Clone)]
pub(crate) struct Handover {
    pub block: BlockId,
    pub index: usize,
    pub target: BlockId,
    /// The blocks whose edges carry it there.
    pub sources: Vec<BlockId>,
}

/// The handovers outside loops, in layout order.
pub(crate) fn handovers(function: Analyses) -> Vec<Handover> {
    let (mut found, predecessors) = (Vec::new(), function.cfg.predecessor_counts());
    for (id, block) in function.cfg.blocks().filter(|(id, _)| !function.order.in_loop(*id)) {
        let mut touched = block.terminator.uses();
        for (index, insn) in block.insns.iter().enumerate().rev() {
            if insn.op.pure_result().is_some_and(|reg| !touched.contains(reg)) && !insn.frozen {
                found.extend(follow(function, &predecessors, id, index));
            }
            touched |= insn.op.regs();
        }
    }
    found
}

/// Walks through the blocks that only `block` leads to.
fn follow(
    function: Analyses,
    predecessors: &[u32],
    block: BlockId,
    index: usize,
) -> Option<Handover> {
    let (cfg, notes) = (function.cfg, function.notes);
    let op = cfg[block].insns[index].op;
    let (reg, filled) = match op {
        Op::Load { dst, from, .. } if from.frame_offset().is_some() => {
            (dst, notes.of(block)[index].frame.reads)
        }
        Op::Alu { dst, .. } | Op::Wide { dst, .. } if op.uses().is_empty() => {
            (dst, Span::default())
        }
        _ => return None,
    };
    let disturbs = |(insn, note): (&Insn, &Note)| {
        insn.op.uses().contains(reg) || note.frame.writes.words() & filled.words() != 0
    };
    let (mut target, mut sources, mut pending) = (None, Vec::new(), Vec::new());
    let mut next = Some((block, index + 1));
    for _ in 0..MAX_BLOCKS {
        let Some((id, start)) = next else {
            return Some(Handover { block, index, target: target?, sources });
        };
        if cfg[id].insns.iter().zip(notes.of(id)).skip(start).any(disturbs)
            || cfg[id].terminator.uses().contains(reg)
        {
            return None;
        }
        for successor in cfg[id]
            .terminator
            .successors()
            .filter(|&to| function.liveness.before(to).regs.contains(reg))
        {
            if predecessors[successor.index()] == 1 {
                pending.push((successor, 0));
            } else if *target.get_or_insert(successor) == successor
                && !function.order.in_loop(successor)
            {
                sources.push(id);
            } else {
                return None;
            }
        }
        next = pending.pop();
    }
    None
}

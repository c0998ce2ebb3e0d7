//! Removes what joined programs no longer need.

use ebpf_ir::dataflow::{Backward, Domain};
use ebpf_ir::{BlockId, Cfg, Insn, Op, Operand, Order, Reg, RegSet};
use rustc_hash::FxHashSet as HashSet;

use super::Surroundings;
use crate::fuel::Fuel;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Live {
    read: RegSet,
    /// Those that are stored or tested. Even a dead copy of one has an effect: on Linux 6.1 it links the
    /// register to its stack slot, and on 6.12 it cuts a sum off from what it was made of.
    watched: RegSet,
}

impl Domain for Live {
    fn join(&mut self, other: &Live) {
        self.read |= other.read;
        self.watched |= other.watched;
    }
}

impl Live {
    /// What is live after a block's last instruction.
    fn at_end(cfg: &Cfg, known: &Backward<Live>, block: BlockId) -> Live {
        let (terminator, mut live) = (cfg[block].terminator, known.after(cfg, block));
        let tested = terminator.taken().map_or(RegSet::EMPTY, |_| terminator.uses());
        live.join(&Live { read: terminator.uses(), watched: tested });
        live
    }

    fn step_back(&mut self, op: &Op) {
        let stored =
            if let Op::Store { src: Operand::Reg(reg), .. } = *op { Some(reg) } else { None };
        self.read = (self.read - op.defs()) | op.uses();
        self.watched = (self.watched - op.defs()) | stored;
    }

    fn needs(&self, insn: &Insn, around: &Surroundings) -> bool {
        insn.frozen
            || !around.is_pure(&insn.op)
            || !(insn.op.defs() & self.read).is_empty()
            || insn.op.as_copy().is_some_and(|(_, src)| self.watched.contains(src))
    }
}

/// Removes all stores to a frame that nothing reads any more, such as those of `volatile` indices.
fn remove_unread_frame(cfg: &mut Cfg, fuel: &Fuel) {
    let only_writes = |insn: &Insn| {
        !insn.frozen
            && matches!(insn.op, Op::Store { to, src, .. } if to.frame_offset().is_some() && src != Reg::R10.into())
    };
    let is_read = cfg.insns().any(|insn| insn.op.uses().contains(Reg::R10) && !only_writes(insn))
        || cfg.blocks().any(|(_, block)| block.terminator.uses().contains(Reg::R10));
    // They go together, since one may be what frees a slot for another.
    if !is_read && cfg.insns().any(only_writes) && fuel.take() {
        cfg.for_each_block(|_, block| block.insns.retain(|insn| !only_writes(insn)));
    }
}

pub(crate) fn run(
    cfg: &mut Cfg,
    around: &Surroundings,
    shared_loads: &HashSet<(BlockId, Op)>,
    fuel: &Fuel,
) {
    remove_unread_frame(cfg, fuel);
    // What only dead code reads is dead too.
    let step_over = |block, known: &Backward<Live>, dead: &mut Vec<_>| {
        let mut live = Live::at_end(cfg, known, block);
        for (index, insn) in cfg[block].insns.iter().enumerate().rev() {
            match live.needs(insn, around) || shared_loads.contains(&(block, insn.op)) {
                true => live.step_back(&insn.op),
                false => dead.push((block, index)),
            }
        }
        live
    };
    let (order, mut dead) = (Order::new(cfg), Vec::new());
    let known = Backward::solve(cfg, &order, |block, known| step_over(block, known, &mut dead));
    dead.clear();
    // Readers come before what they read, so the removal can stop anywhere, except in a loop.
    order.blocks().iter().rev().for_each(|&block| _ = step_over(block, &known, &mut dead));
    if !order.has_loops() || dead.len() <= fuel.left() {
        for (block, index) in dead.into_iter().take_while(|_| fuel.take()) {
            cfg[block].insns.remove(index);
        }
    }
}

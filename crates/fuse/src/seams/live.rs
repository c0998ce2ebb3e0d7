//! Which registers are read later, and the removal of what sets the others.

use ebpf_ir::{BlockId, Cfg, Entity, Insn, Op, Operand, Order, Reg, RegSet};
use rustc_hash::FxHashSet as HashSet;

use super::{Rewrites, SeamPass, Surroundings};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Live {
    pub read: RegSet,
    /// Those that are stored or tested. Even a dead copy of one has an effect: on Linux 6.1 it links the
    /// register to its stack slot, and on 6.12 it cuts a sum off from what it was made of.
    watched: RegSet,
}

/// What is live at the start of each block.
pub(super) struct Liveness(Vec<Live>);

impl Live {
    pub fn step_back(&mut self, op: &Op) {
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

impl Liveness {
    pub fn new(cfg: &Cfg, order: &Order) -> Liveness {
        Liveness::counting(cfg, order, |_, _, _| true)
    }

    /// The liveness if only the instructions that `counts` picks were there.
    fn counting(
        cfg: &Cfg,
        order: &Order,
        counts: impl Fn(&Live, BlockId, &Insn) -> bool,
    ) -> Liveness {
        let mut liveness = Liveness(vec![Live::default(); cfg.block_bound()]);
        loop {
            let mut is_settled = true;
            for &block in order.blocks().iter().rev() {
                let mut live = liveness.after(cfg, block);
                for insn in cfg[block].insns.iter().rev() {
                    if counts(&live, block, insn) {
                        live.step_back(&insn.op);
                    }
                }
                let before = std::mem::replace(&mut liveness.0[block.index()], live);
                is_settled &= before == live || !order.is_loop_header(block);
            }
            if is_settled {
                return liveness;
            }
        }
    }

    /// The registers that are read from the start of a block on.
    pub fn at(&self, block: BlockId) -> RegSet {
        self.0[block.index()].read
    }

    /// What is live after a block's last instruction.
    pub fn after(&self, cfg: &Cfg, block: BlockId) -> Live {
        let terminator = cfg[block].terminator;
        let both =
            |a: Live, b: Live| Live { read: a.read | b.read, watched: a.watched | b.watched };
        let tested = terminator.taken().map_or(RegSet::EMPTY, |_| terminator.uses());
        let own = Live { read: terminator.uses(), watched: tested };
        terminator.successors().map(|next| self.0[next.index()]).fold(own, both)
    }
}

/// Removes all stores to a frame that nothing reads any more, such as those of `volatile` indices.
pub(super) fn remove_unread_frame(cfg: &mut Cfg, rewrites: &mut Rewrites) {
    let only_writes = |insn: &Insn| {
        !insn.frozen
            && matches!(insn.op, Op::Store { to, src, .. } if to.frame_offset().is_some() && src != Reg::R10.into())
    };
    let is_read = cfg.insns().any(|insn| insn.op.uses().contains(Reg::R10) && !only_writes(insn))
        || cfg.blocks().any(|(_, block)| block.terminator.uses().contains(Reg::R10));
    // They go together, since one may be what frees a slot for another.
    if !is_read && cfg.insns().any(only_writes) && rewrites.take(SeamPass::DeadCode) {
        cfg.for_each_block(|_, block| block.insns.retain(|insn| !only_writes(insn)));
    }
}

pub(super) fn remove_dead_code(
    cfg: &mut Cfg,
    around: &Surroundings,
    shared_loads: &HashSet<(BlockId, Op)>,
    rewrites: &mut Rewrites,
) {
    let order = Order::new(cfg);
    let needs = |live: &Live, block, insn: &Insn| {
        live.needs(insn, around) || shared_loads.contains(&(block, insn.op))
    };
    let liveness = Liveness::counting(cfg, &order, needs);
    // Readers come before what they read, so the removal can stop anywhere, except in a loop.
    let mut dead = Vec::new();
    for &block in order.blocks().iter().rev() {
        let mut live = liveness.after(cfg, block);
        for (index, insn) in cfg[block].insns.iter().enumerate().rev() {
            match needs(&live, block, insn) {
                true => live.step_back(&insn.op),
                false => dead.push((block, index)),
            }
        }
    }
    if !order.has_loops() || dead.len() <= rewrites.left_for(SeamPass::DeadCode) {
        for (block, index) in dead.into_iter().take_while(|_| rewrites.take(SeamPass::DeadCode)) {
            cfg[block].insns.remove(index);
        }
    }
}

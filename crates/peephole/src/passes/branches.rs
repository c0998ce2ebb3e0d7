//! Skips jumps to jumps, exits at once instead of jumping to an exit, and joins blocks that always
//! follow each other.
//!
//! ```text
//!     if r1 == 0 goto a           if r1 == 0 goto b
//!     goto out                    exit
//! a:  goto b
//! out: exit
//! ```

use ebpf_ir::{BlockId, Cfg, Entity, Terminator};

use crate::fuel::Fuel;
use crate::unit::{Change, Unit};

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cx, mut rewrites) = (unit.cx, 0);
    unit.edit(|cfg, order| {
        // In postorder a block's successors are final before it is looked at.
        for &block in order.blocks().iter().rev() {
            let mut terminator = cfg[block].terminator;
            terminator.retarget(|target| match cfg[target].terminator {
                Terminator::Jump(onward)
                    if cfg[target].insns.is_empty() && !is_empty_jump(cfg, onward) =>
                {
                    onward
                }
                _ => target,
            });
            if terminator != cfg[block].terminator && cx.fuel.take() {
                cfg[block].terminator = terminator;
                rewrites += 1;
            }
        }
        cfg.remove_unreachable();
        rewrites += join_blocks(cfg, cx.fuel);
        rewrites += if cx.keeps_one_exit { 0 } else { exit_early(cfg, cx.fuel) };
        Change::Edges.times(rewrites)
    });
    rewrites
}

/// Such a block can still be the target of one only in an endless loop, or across a back edge.
fn is_empty_jump(cfg: &Cfg, block: BlockId) -> bool {
    cfg[block].insns.is_empty() && matches!(cfg[block].terminator, Terminator::Jump(_))
}

fn join_blocks(cfg: &mut Cfg, fuel: &Fuel) -> usize {
    let mut predecessors = cfg.predecessor_counts();
    let mut joined = 0;
    for position in 0..cfg.layout.len() {
        let block = cfg.layout[position];
        while let Terminator::Jump(next) = cfg[block].terminator
            && predecessors[block.index()] > 0
            && predecessors[next.index()] == 1
            && next != block
            && fuel.take()
        {
            let insns = std::mem::take(&mut cfg[next].insns);
            cfg[block].insns.extend(insns);
            (cfg[block].terminator, cfg[block].terminator_line) =
                (cfg[next].terminator, cfg[next].terminator_line);
            predecessors[next.index()] = 0;
            joined += 1;
        }
    }
    cfg.layout.retain(|block| predecessors[block.index()] > 0);
    joined
}

fn exit_early(cfg: &mut Cfg, fuel: &Fuel) -> usize {
    let mut rewrites = 0;
    for position in 0..cfg.layout.len() {
        let block = cfg.layout[position];
        if let Terminator::Jump(next) = cfg[block].terminator
            && cfg[next].insns.is_empty()
            && cfg[next].terminator == Terminator::Exit
            && cfg.layout.get(position + 1) != Some(&next)
            && fuel.take()
        {
            (cfg[block].terminator, cfg[block].terminator_line) =
                (Terminator::Exit, cfg[next].terminator_line);
            rewrites += 1;
        }
    }
    rewrites
}

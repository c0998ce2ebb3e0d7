//! Orders blocks, and inverts branches, so that fewer need a `goto`.
//!
//! ```text
//!     if r1 == 0 goto a           if r1 != 0 goto b
//!     goto b
//! a:  r0 = 1                      r0 = 1
//! ```
//!
//! Blocks that fall into each other stay together, so the compiler's idea of the hot path is kept.
//! Branches in loops keep their sense: the verifier walks the fall-through edge first, and gives up
//! when 8,192 others are waiting.

use ebpf_ir::series::Ability;
use ebpf_ir::{BlockId, Cfg, Entity, Terminator};
use petgraph::unionfind::UnionFind;

use crate::unit::{Change, Unit};

/// Runs of blocks that fall into each other.
struct Chains {
    following: Vec<Option<BlockId>>,
    is_head: Vec<bool>,
    sets: UnionFind<u32>,
}

impl Chains {
    fn link(&mut self, from: BlockId, to: BlockId, entry: BlockId) -> bool {
        let can_link = self.following[from.index()].is_none()
            && self.is_head[to.index()]
            && to != entry
            && self.sets.union(from.0, to.0);
        if can_link {
            (self.following[from.index()], self.is_head[to.index()]) = (Some(to), false);
        }
        can_link
    }
}

fn inverted(terminator: Terminator) -> Option<Terminator> {
    let Terminator::Branch { condition, taken, next } = terminator else { return None };
    Some(Terminator::Branch { condition: condition.negated()?, taken: next, next: taken })
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (can_invert, mut rewrites) = (unit.cx.env.may_emit(Ability::LessThan), 0);
    let fuel = unit.cx.fuel;
    unit.edit(|cfg, order| {
        let count = cfg.block_bound();
        let mut chains = Chains {
            following: vec![None; count],
            is_head: vec![true; count],
            sets: UnionFind::new(count),
        };
        let layout = cfg.layout.clone();
        // First what needs no change, then what needs no move, then anything.
        for (may_invert, may_move) in [(false, false), (true, false), (false, true), (true, true)] {
            for (position, &block) in layout.iter().enumerate() {
                let old = cfg[block].terminator;
                let terminator = if may_invert {
                    inverted(old).filter(|_| can_invert && !order.in_loop(block))
                } else {
                    Some(old)
                };
                let Some((terminator, next)) =
                    terminator.zip(terminator.and_then(Terminator::fall_through))
                else {
                    continue;
                };
                // A loop is closed by a jump in any case.
                let is_wanted = layout.get(position + 1) == Some(&next)
                    || may_move && !order.is_back_edge(block, next);
                let is_rewrite = may_invert || may_move;
                if is_wanted
                    && (!is_rewrite || fuel.is_left())
                    && chains.link(block, next, layout[0])
                {
                    cfg[block].terminator = terminator;
                    rewrites += usize::from(is_rewrite && fuel.take());
                }
            }
        }
        relayout(cfg, &chains);
        Change::Layout.times(rewrites)
    });
    rewrites
}

fn relayout(cfg: &mut Cfg, chains: &Chains) {
    let heads = cfg.layout.iter().filter(|block| chains.is_head[block.index()]);
    cfg.layout = heads
        .flat_map(|&head| {
            std::iter::successors(Some(head), |block| chains.following[block.index()])
        })
        .collect();
}

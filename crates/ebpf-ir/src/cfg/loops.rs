//! The loops of a function, one for each header.

use super::{Cfg, Order};
use crate::{BlockId, Entity, Op};

/// A header, and the blocks on the ways back to it.
pub struct Loop {
    /// Where the back edges lead.
    pub header: BlockId,
    /// In reverse postorder, so the header comes first.
    pub blocks: Vec<BlockId>,
    /// The blocks that lead back to the header.
    pub latches: Vec<BlockId>,
    /// The blocks outside that lead to it.
    pub entrances: Vec<BlockId>,
    members: Vec<bool>,
}

impl Loop {
    /// The loops of a function. One that holds another comes before it.
    pub fn all(cfg: &Cfg, order: &Order) -> Vec<Loop> {
        let predecessors = order.predecessors(cfg);
        let shape = |header: BlockId| {
            let (latches, entrances) = (predecessors[header.index()].iter())
                .partition(|&&from| order.is_back_edge(from, header));
            let mut members = vec![false; cfg.block_bound()];
            let mut blocks = order.mark_loop(header, &predecessors, &mut members);
            blocks.sort_by_key(|&block| order.position(block));
            Loop { header, blocks, latches, entrances, members }
        };
        order.headers().map(shape).collect()
    }

    /// Whether `block` is one of its own.
    pub fn contains(&self, block: BlockId) -> bool {
        self.members.get(block.index()) == Some(&true)
    }

    /// Its instructions.
    pub fn ops<'a>(&self, cfg: &'a Cfg) -> impl Iterator<Item = &'a Op> {
        self.blocks.iter().flat_map(|&block| &cfg[block].insns).map(|insn| &insn.op)
    }
}

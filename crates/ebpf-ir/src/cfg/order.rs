//! The order in which the verifier discovers blocks, and the loops among them.

use super::Cfg;
use crate::{BlockId, Entity};

const UNREACHED: u32 = u32::MAX;

/// A depth-first search of a graph, fall-through edge first, as in the verifier.
#[derive(Clone, Debug)]
pub struct Order {
    blocks: Vec<BlockId>,
    positions: Vec<u32>,
    headers: Vec<bool>,
    /// Empty when there is no loop.
    in_loop: Vec<bool>,
}

impl Order {
    /// Searches `cfg`.
    pub fn new(cfg: &Cfg) -> Order {
        let mut blocks = Vec::with_capacity(cfg.layout.len());
        let mut seen = vec![false; cfg.block_bound()];
        seen[cfg.entry().index()] = true;
        let mut path = vec![cfg.entry()];
        while let Some(&block) = path.last() {
            match cfg[block].terminator.successors().find(|next| !seen[next.index()]) {
                Some(next) => {
                    seen[next.index()] = true;
                    path.push(next);
                }
                None => blocks.extend(path.pop()),
            }
        }
        blocks.reverse();
        let mut positions = vec![UNREACHED; cfg.block_bound()];
        for (position, block) in blocks.iter().enumerate() {
            positions[block.index()] = position as u32;
        }
        let mut order = Order { blocks, positions, headers: Vec::new(), in_loop: Vec::new() };
        order.find_loops(cfg);
        order
    }

    fn find_loops(&mut self, cfg: &Cfg) {
        let mut headers = vec![false; cfg.block_bound()];
        for &from in &self.blocks {
            for to in cfg[from].terminator.successors() {
                headers[to.index()] |= self.is_back_edge(from, to);
            }
        }
        self.headers = headers;
        if self.headers.contains(&true) {
            let (predecessors, mut marks) =
                (self.predecessors(cfg), vec![false; cfg.block_bound()]);
            // An outer loop comes first, and marks all of its inner ones.
            self.headers().for_each(|header| _ = self.mark_loop(header, &predecessors, &mut marks));
            self.in_loop = marks;
        }
    }

    /// Marks and returns the unmarked blocks that lead back to `header` by none that comes before it.
    /// The header leads to each of those, even in a loop with several ways in.
    pub(super) fn mark_loop(
        &self,
        header: BlockId,
        predecessors: &[Vec<BlockId>],
        marks: &mut [bool],
    ) -> Vec<BlockId> {
        let (mut blocks, mut pending) = (Vec::new(), vec![header]);
        while let Some(block) = pending.pop() {
            if self.position(block) >= self.position(header)
                && !std::mem::replace(&mut marks[block.index()], true)
            {
                blocks.push(block);
                pending.extend(&predecessors[block.index()]);
            }
        }
        blocks
    }

    /// For each block, by index, the reachable blocks that lead to it, each once and in order.
    pub fn predecessors(&self, cfg: &Cfg) -> Vec<Vec<BlockId>> {
        let mut predecessors = vec![Vec::new(); cfg.block_bound()];
        for &from in &self.blocks {
            for to in cfg[from].terminator.successors() {
                if predecessors[to.index()].last() != Some(&from) {
                    predecessors[to.index()].push(from);
                }
            }
        }
        predecessors
    }

    /// The headers of the loops, in order.
    pub fn headers(&self) -> impl Iterator<Item = BlockId> {
        self.blocks.iter().copied().filter(|&block| self.is_loop_header(block))
    }

    /// The reachable blocks in reverse postorder: each stands before its successors, back edges apart.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// Where `block` stands in [`Order::blocks`]. An unreachable block comes after all others.
    pub fn position(&self, block: BlockId) -> usize {
        self.positions[block.index()] as usize
    }

    /// Whether the edge closes a loop.
    pub fn is_back_edge(&self, from: BlockId, to: BlockId) -> bool {
        self.position(to) <= self.position(from)
    }

    /// Whether a back edge leads to `block`.
    pub fn is_loop_header(&self, block: BlockId) -> bool {
        self.headers[block.index()]
    }

    /// Whether `block` lies on a cycle.
    pub fn in_loop(&self, block: BlockId) -> bool {
        self.in_loop.get(block.index()) == Some(&true)
    }

    /// Whether there is any cycle.
    pub fn has_loops(&self) -> bool {
        !self.in_loop.is_empty()
    }
}

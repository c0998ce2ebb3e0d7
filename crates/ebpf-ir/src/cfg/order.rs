//! The order in which the verifier discovers blocks, and the loops among them.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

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
        let edges = || {
            let from =
                |&block: &BlockId| cfg[block].terminator.successors().map(move |to| (block, to));
            self.blocks.iter().flat_map(from)
        };
        let mut headers = vec![false; cfg.block_bound()];
        for (_, to) in edges().filter(|&(from, to)| self.is_back_edge(from, to)) {
            headers[to.index()] = true;
        }
        if headers.contains(&true) {
            let graph = DiGraph::<(), ()>::from_edges(edges().map(|(from, to)| (from.0, to.0)));
            self.in_loop = headers.clone();
            for component in kosaraju_scc(&graph).iter().filter(|component| component.len() > 1) {
                component.iter().for_each(|node| self.in_loop[node.index()] = true);
            }
        }
        self.headers = headers;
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

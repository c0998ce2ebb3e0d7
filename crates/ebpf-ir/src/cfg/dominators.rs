//! The blocks that every path must pass.

use petgraph::algo::dominators::{self, simple_fast};
use petgraph::graph::{DiGraph, NodeIndex};

use super::{Cfg, Terminator};
use crate::{BlockId, Entity};

/// A tree of dominators. Finding it takes quadratic time at worst.
pub struct Dominators(dominators::Dominators<NodeIndex>);

impl Dominators {
    /// Those on the paths from the entry to each block.
    pub fn from_entry(cfg: &Cfg) -> Dominators {
        Dominators::of(cfg, edges(cfg), [cfg.entry()].into_iter())
    }

    /// Those on the paths from each block to an exit.
    pub fn to_exit(cfg: &Cfg) -> Dominators {
        let exits = cfg.blocks().filter(|(_, block)| block.terminator == Terminator::Exit);
        Dominators::of(cfg, edges(cfg).map(|(from, to)| (to, from)), exits.map(|(id, _)| id))
    }

    fn of(
        cfg: &Cfg,
        edges: impl Iterator<Item = (BlockId, BlockId)>,
        roots: impl Iterator<Item = BlockId>,
    ) -> Dominators {
        let (mut graph, outside) = (DiGraph::<(), ()>::new(), BlockId::new(cfg.block_bound()));
        (0..=outside.index()).for_each(|_| _ = graph.add_node(()));
        let edges = edges.chain(roots.map(|root| (outside, root)));
        graph.extend_with_edges(edges.map(|(from, to)| (from.0, to.0)));
        Dominators(simple_fast(&graph, outside.0.into()))
    }

    /// The nearest other block that all such paths pass.
    pub fn nearest(&self, block: BlockId) -> Option<BlockId> {
        let node = self.0.immediate_dominator(block.0.into())?;
        (node != self.0.root()).then(|| BlockId::new(node.index()))
    }
}

fn edges(cfg: &Cfg) -> impl Iterator<Item = (BlockId, BlockId)> {
    cfg.blocks().flat_map(|(id, block)| block.terminator.successors().map(move |to| (id, to)))
}

//! Writing code for a diagram, and for what a diagram cannot hold.

mod dispatch;
mod general;
mod graph;
mod search;

use self::dispatch::Dispatch;
use self::graph::Graph;
use crate::filter::Filter;
use crate::insn::Insn;
use crate::symbolic::{Id, Model};

/// The code for a diagram. `None` if it has anything opaque or computed, or the steps run out.
pub fn exact(model: &mut Model, verdicts: Id) -> Option<Vec<Insn>> {
    let mut graph = Graph::default();
    let entry = Dispatch::emit(model, &mut graph, verdicts, None)?;
    Some(graph.lay_out(&[entry]))
}

/// The general path, ready for a dispatch to be put before it.
pub struct General {
    graph: Graph,
    entry: graph::Label,
}

impl General {
    /// Runs `filters`, oldest first. Fails with the position of one that has no scratch word free.
    pub fn new(filters: &[&Filter]) -> Result<General, usize> {
        let mut graph = Graph::default();
        let entry = general::concatenate(&mut graph, filters)?;
        Ok(General { graph, entry })
    }

    /// The code for a diagram that leaves some calls to this path. `None` if the steps run out.
    pub fn behind(&mut self, model: &mut Model, verdicts: Id) -> Option<Vec<Insn>> {
        let entry = Dispatch::emit(model, &mut self.graph, verdicts, Some(self.entry))?;
        // The dispatch's returns must not stand amid code that reads scratch memory.
        Some(self.graph.lay_out(&[self.entry, entry]))
    }
}

//! Writing code for a diagram, and for what a diagram cannot hold.

mod dispatch;
mod general;
mod graph;
mod search;
mod tailor;

use self::dispatch::{Dispatch, numbers_left_over};
use self::graph::Graph;
use self::search::Chain;
use self::tailor::Tailored;
use crate::filter::Filter;
use crate::insn::Insn;
use crate::limits::FILTER_INSTRUCTIONS;
use crate::symbolic::{Id, Model};

/// The code for a diagram. `None` if it has anything opaque or computed, or the steps run out.
pub fn exact(model: &mut Model, verdicts: Id) -> Option<Vec<Insn>> {
    fitting(|chain| {
        let mut graph = Graph::default();
        let entry = Dispatch::emit(model, &mut graph, verdicts, None, chain)?;
        Some(graph.lay_out(&[entry]))
    })
}

/// The general path, ready for a dispatch to be put before it.
pub struct General<'a> {
    filters: &'a [&'a Filter],
    /// Its instructions, with the filters as they are.
    pub size: usize,
}

impl<'a> General<'a> {
    /// Runs `filters`, oldest first. Fails with the position of one that has no scratch word free.
    pub fn new(filters: &'a [&'a Filter]) -> Result<General<'a>, usize> {
        let mut graph = Graph::default();
        let members = Vec::from_iter(filters.iter().copied().map(Tailored::as_it_is));
        let entry = general::concatenate(&mut graph, &members, Chain::SHORT)?;
        Ok(General { filters, size: graph.lay_out(&[entry]).len() })
    }

    /// The code for a diagram that leaves some calls to this path. With `tailors`, the path is
    /// fitted to those calls. `None` if the steps run out.
    pub fn behind(&self, model: &mut Model, verdicts: Id, tailors: bool) -> Option<Vec<Insn>> {
        let numbers = tailors.then(|| numbers_left_over(&mut model.diagrams, verdicts));
        let member = |filter: &&Filter| match &numbers {
            Some(numbers) => Tailored::new(filter, numbers),
            None => Tailored::as_it_is(filter),
        };
        let members = Vec::from_iter(self.filters.iter().map(member));
        fitting(|chain| {
            let mut graph = Graph::default();
            let general = general::concatenate(&mut graph, &members, chain).ok()?;
            let entry = Dispatch::emit(model, &mut graph, verdicts, Some(general), chain)?;
            // The dispatch's returns must not stand amid code that reads scratch memory.
            Some(graph.lay_out(&[general, entry]))
        })
    }
}

/// The code with the shortest chains that let it fit in a filter, or else the smallest tried.
fn fitting(mut emit: impl FnMut(Chain) -> Option<Vec<Insn>>) -> Option<Vec<Insn>> {
    // Longer chains save one comparison in seven at best.
    const NEAR_MISS: std::ops::Range<usize> = FILTER_INSTRUCTIONS + 1..FILTER_INSTRUCTIONS * 3 / 2;
    let mut best = emit(Chain::SHORT)?;
    for chain in Chain::LONGER {
        if !NEAR_MISS.contains(&best.len()) {
            break;
        }
        best = emit(chain).filter(|code| code.len() < best.len()).unwrap_or(best);
    }
    Some(best)
}

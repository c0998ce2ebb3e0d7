//! How many tail calls a run can make, and which functions lie on a run that makes too many.
//!
//! The kernel does not count a jump. So a run that can reach its limit must make only real calls, or
//! only jumps that count for themselves. Any other run may mix the two.
//!
//! An unknown slot counts as holding any program of the object that has no known slot, other than
//! those that lead to the run's first program, which are taken for entries. What a loader brings from
//! elsewhere cannot be known.

use std::collections::{HashMap, HashSet};

use ebpf_ir::{FuncId, Object};
use petgraph::graph::{EdgeReference, NodeIndex};
use petgraph::visit::{DfsPostOrder, EdgeFiltered, EdgeRef};

use super::graph::{Edge, Graph, function, node};
use super::limit::{MAX_CALLS, TOO_MANY};

/// The runs that start in one function.
pub(super) struct Runs {
    /// The most calls that one can make, up to [`TOO_MANY`].
    pub most_calls: usize,
    /// Whether one can call an unknown slot.
    pub is_open: bool,
    /// The functions that can run, or be called in vain, in one that makes too many.
    pub at_limit: Vec<FuncId>,
}

impl Runs {
    pub fn new(object: &Object, graph: &Graph, root: FuncId) -> Runs {
        let may_be_held = |held: FuncId| {
            let types = object.program_type(root).zip(object.program_type(held));
            types.is_none_or(|(own, theirs)| own == theirs) && !graph.is_entry_to(held, root)
        };
        let is_possible = |edge: EdgeReference<Edge>| {
            *edge.weight() != Edge::Holds
                || edge.target() == graph.unknown_slot
                || may_be_held(function(edge.target()))
        };
        let edges = |from: NodeIndex| graph.edges.edges(from).filter(|&edge| is_possible(edge));
        let possible = EdgeFiltered::from_fn(&graph.edges, is_possible);
        let mut search = DfsPostOrder::new(&possible, node(root));
        let postorder: Vec<NodeIndex> = std::iter::from_fn(|| search.next(&possible)).collect();

        // The most calls from each function's start on, and up to it.
        let (mut after, mut before) = (HashMap::new(), HashMap::new());
        let mut spans_frames = false;
        for &from in &postorder {
            let (mut in_callees, mut own) = (0, graph.edges[from]);
            for edge in edges(from) {
                // What is not done yet leads here, and so lies on a cycle.
                let theirs = after.get(&edge.target()).copied().unwrap_or_else(|| {
                    before.insert(edge.target(), TOO_MANY);
                    TOO_MANY
                });
                match *edge.weight() {
                    Edge::Call => in_callees += theirs,
                    Edge::RepeatedCall => in_callees += theirs * TOO_MANY,
                    edge => own = own.max(edge.calls() + theirs),
                }
            }
            spans_frames |= in_callees > 0;
            after.insert(from, TOO_MANY.min(in_callees + own));
        }
        let mut at_limit = Vec::new();
        let most_calls = after[&node(root)];
        for &from in postorder.iter().rev().filter(|_| most_calls > MAX_CALLS) {
            let made = before.get(&from).copied().unwrap_or(0);
            for edge in edges(from) {
                let theirs = before.entry(edge.target()).or_default();
                *theirs = TOO_MANY.min(made + edge.weight().calls()).max(*theirs);
            }
            let is_at_limit = spans_frames || made + after[&from] > MAX_CALLS;
            at_limit.extend((is_at_limit && from < graph.unknown_slot).then(|| function(from)));
        }
        Runs { most_calls, is_open: after.contains_key(&graph.unknown_slot), at_limit }
    }
}

/// Each function in which a run can start, if that run can make too many calls.
pub(super) fn overlong(object: &Object, graph: &Graph) -> Vec<(FuncId, Runs)> {
    let called: HashSet<FuncId> = object
        .functions
        .values()
        .flat_map(|function| function.code.referenced_functions())
        .collect();
    let ids = object.functions.iter().map(|(id, _)| id);
    let roots =
        ids.filter(|id| (object.is_program(*id) || !called.contains(id)) && graph.makes_calls(*id));
    let runs = roots.map(|root| (root, Runs::new(object, graph, root)));
    runs.filter(|(_, runs)| runs.most_calls > MAX_CALLS).collect()
}

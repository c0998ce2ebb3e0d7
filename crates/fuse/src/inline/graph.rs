//! The tail-call graph, and what it says about the kernel's limit on calls.

use std::collections::{BTreeMap, HashMap, HashSet};

use ebpf_ir::{Callee, Cfg, Entity, FuncId, Object, Op, Order, Wide};
use petgraph::algo::{dijkstra, tarjan_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeFiltered, EdgeRef};

use super::sites::Site;

/// The tail calls that one run can make. The next falls through.
pub(super) const MAX_CALLS: usize = 33;
const TOO_MANY: usize = MAX_CALLS + 1;

/// A function that is understood, with its tail calls.
pub(super) struct Caller {
    pub cfg: Cfg,
    pub sites: Vec<Site>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Edge {
    TailCall,
    Call,
    /// A call in a loop, or a callback.
    RepeatedCall,
}

pub(super) struct Graph {
    graph: DiGraph<(), Edge>,
    /// For each function, the most tail calls to known slots that one run of it can make.
    most_calls: Vec<usize>,
}

/// The code that one function takes in.
pub(super) struct Region {
    /// The function, then its targets in depth-first order.
    pub functions: Vec<FuncId>,
    /// Those that a call may jump to. The function itself is one only if it could be any other's target.
    pub targets: HashSet<FuncId>,
    /// Those that are only reached once no call is left.
    pub exhausted: HashSet<FuncId>,
    /// Whether some path makes too many calls and another does not.
    pub counts: bool,
    pub has_cycle: bool,
}

fn node(function: FuncId) -> NodeIndex {
    NodeIndex::new(function.index())
}

fn function(node: NodeIndex) -> FuncId {
    FuncId::new(node.index())
}

fn calls(cfg: &Cfg) -> Vec<(FuncId, Edge)> {
    let order = Order::new(cfg);
    let insns =
        cfg.blocks().flat_map(|(id, block)| block.insns.iter().map(move |insn| (id, insn.op)));
    let call = |(block, op)| match op {
        Op::Call { callee: Callee::Function(callee), .. } if !order.in_loop(block) => {
            Some((callee, Edge::Call))
        }
        Op::Call { callee: Callee::Function(callee), .. }
        | Op::Wide { value: Wide::Function(callee), .. } => Some((callee, Edge::RepeatedCall)),
        _ => None,
    };
    insns.filter_map(call).collect()
}

impl Graph {
    pub fn new(object: &Object, callers: &BTreeMap<FuncId, Caller>) -> Graph {
        let mut graph = DiGraph::new();
        (0..object.functions.id_bound()).for_each(|_| _ = graph.add_node(()));
        for (id, function) in object.functions.iter() {
            let mut edges = match callers.get(&id) {
                Some(caller) => calls(&caller.cfg),
                None => function
                    .code
                    .referenced_functions()
                    .map(|callee| (callee, Edge::RepeatedCall))
                    .collect(),
            };
            let sites = callers.get(&id).into_iter().flat_map(|caller| &caller.sites);
            let mut seen = HashSet::new();
            let targets =
                sites.flat_map(|site| site.hits.iter().flatten()).filter(|hit| seen.insert(hit.1));
            edges.extend(targets.map(|hit| (hit.1, Edge::TailCall)));
            edges.into_iter().for_each(|(to, edge)| _ = graph.add_edge(node(id), node(to), edge));
        }
        let mut most_calls = vec![0; graph.node_count()];
        // Components come callees first.
        for component in tarjan_scc(&graph) {
            let is_cycle = component.len() > 1 || graph.contains_edge(component[0], component[0]);
            let (mut in_callees, mut after) = (0, 0);
            for edge in graph.edges(component[0]) {
                let theirs = most_calls[edge.target().index()];
                match edge.weight() {
                    Edge::TailCall => after = usize::max(after, theirs + 1),
                    Edge::Call => in_callees += theirs,
                    Edge::RepeatedCall => in_callees += theirs * TOO_MANY,
                }
            }
            let most = if is_cycle { TOO_MANY } else { TOO_MANY.min(in_callees + after) };
            component.iter().for_each(|member| most_calls[member.index()] = most);
        }
        Graph { graph, most_calls }
    }

    /// `root`, and all that it leads to by calls of either kind.
    pub fn closure(&self, root: FuncId) -> Vec<FuncId> {
        let mut search = Dfs::new(&self.graph, node(root));
        std::iter::from_fn(|| search.next(&self.graph)).map(function).collect()
    }

    /// The calls that `caller` makes to subprograms which make tail calls.
    fn counted_calls(&self, caller: FuncId) -> impl Iterator<Item = (FuncId, Edge)> {
        let edges =
            self.graph.edges(node(caller)).map(|edge| (function(edge.target()), *edge.weight()));
        edges
            .filter(|&(callee, edge)| edge != Edge::TailCall && self.most_calls[callee.index()] > 0)
    }

    /// Whether code can stop after the same call as the kernel. The kernel's counter is shared by
    /// all frames and ours is not, so either no run reaches the limit or one frame makes every call.
    pub fn can_count(&self, mut root: FuncId) -> bool {
        for _ in 0..self.graph.node_count() {
            let closure = self.closure(root);
            if self.most_calls[root.index()] <= MAX_CALLS
                || closure.iter().all(|&id| self.counted_calls(id).next().is_none())
            {
                return true;
            }
            let has_own = self.graph.edges(node(root)).any(|edge| *edge.weight() == Edge::TailCall);
            match self.counted_calls(root).collect::<Vec<_>>()[..] {
                [(callee, Edge::Call)] if !has_own && !self.closure(callee).contains(&root) => {
                    root = callee
                }
                _ => break,
            }
        }
        false
    }

    /// The first `limit` targets that a depth-first search from `root` finds among those that `admits`.
    pub fn region(&self, root: FuncId, limit: usize, admits: impl Fn(FuncId) -> bool) -> Region {
        let tail_calls = EdgeFiltered::from_fn(&self.graph, |edge| {
            *edge.weight() == Edge::TailCall && admits(function(edge.target()))
        });
        let distances = dijkstra(&tail_calls, node(root), None, |_| 1usize);
        let has_calls_left =
            |from: NodeIndex| distances.get(&from).is_some_and(|&calls| calls < MAX_CALLS);
        let possible = EdgeFiltered::from_fn(&tail_calls, |edge| has_calls_left(edge.source()));
        let mut search = Dfs::new(&possible, node(root));
        let found: Vec<NodeIndex> =
            std::iter::from_fn(|| search.next(&possible)).take(limit.saturating_add(1)).collect();

        let targets: HashSet<FuncId> =
            found.iter().copied().map(function).filter(|&id| admits(id)).collect();
        let positions: HashMap<NodeIndex, u32> = found.iter().copied().zip(0..).collect();
        let edges = found
            .iter()
            .filter(|&&from| has_calls_left(from))
            .flat_map(|&from| self.graph.edges(from));
        // A call that stays real is one more, and must not be made once none is left.
        let outside = found.len() as u32;
        let edges = edges.filter(|edge| *edge.weight() == Edge::TailCall);
        let inner = DiGraph::<(), ()>::from_edges(edges.map(|edge| {
            let is_jump = targets.contains(&function(edge.target()));
            (positions[&edge.source()], if is_jump { positions[&edge.target()] } else { outside })
        }));
        let mut longest = vec![0; inner.node_count()];
        let sorted = toposort(&inner, None).ok();
        let has_cycle = sorted.is_none();
        let counts = sorted.is_none_or(|order| {
            for from in order {
                inner.neighbors(from).for_each(|to| {
                    longest[to.index()] = longest[to.index()].max(longest[from.index()] + 1)
                });
            }
            longest.iter().any(|&calls| calls > MAX_CALLS)
        });
        Region {
            exhausted: found
                .iter()
                .copied()
                .filter(|&id| !has_calls_left(id))
                .map(function)
                .collect(),
            functions: found.into_iter().map(function).collect(),
            targets,
            counts,
            has_cycle,
        }
    }
}

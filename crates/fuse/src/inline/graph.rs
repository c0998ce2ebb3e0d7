//! The tail-call graph, and what it says about the kernel's limit on calls.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ebpf_ir::analysis::{Environment, Globals};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{Callee, Cfg, Entity, FuncId, Function, Object, Op, Order, Wide};
use petgraph::algo::{dijkstra, toposort};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeFiltered, EdgeRef, Reversed, Walker};

use super::limit::MAX_CALLS;
use super::sites::{self, Site};
use super::world::World;

/// A function that is understood, with its tail calls.
pub(super) struct Caller {
    pub cfg: Cfg,
    pub sites: Vec<Site>,
}

pub(super) type Callers = BTreeMap<FuncId, Caller>;

/// A tail call carries the most [`Site::calls`] that it can take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Edge {
    TailCall(usize),
    /// A tail call to one of the nodes that stand for slots.
    OpenCall(usize),
    /// From such a node to what the slot may hold.
    Holds,
    Call,
    /// A call in a loop, or a callback.
    RepeatedCall,
}

pub(super) struct Graph {
    /// A node for each function, with the most calls that it makes itself, and then those for slots.
    pub edges: DiGraph<usize, Edge>,
    /// Stands for any slot whose program is not known.
    pub unknown_slot: NodeIndex,
    /// The functions that make tail calls, or call one that does.
    makers: HashSet<FuncId>,
    /// For each of those that is a program without a known slot, all that it is known to lead to.
    unplaced: HashMap<FuncId, HashSet<FuncId>>,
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
    /// Whether calls to empty slots stay, because the kernel may count them.
    pub keeps_misses: bool,
}

impl Region {
    /// Whether a real tail call remains at a site of a function that is not exhausted.
    pub fn keeps(&self, site: &Site) -> bool {
        site.is_open
            || site.may_miss && self.keeps_misses
            || site.hits.iter().any(|hit| !self.targets.contains(&hit.1))
    }
}

impl Edge {
    pub fn calls(self) -> usize {
        if let Edge::TailCall(calls) | Edge::OpenCall(calls) = self { calls } else { 0 }
    }
}

pub(super) fn callers(object: &Object, globals: &Globals, world: World) -> Callers {
    let caller = |(id, function): (FuncId, &Function)| {
        let mut cfg = function.lift().ok()?;
        cfg.remove_unreachable();
        let env = Environment::new(object, globals, id, world.settings.target);
        let sites = match function.code.calls_helper(TAIL_CALL) {
            true => sites::find(&mut cfg, &env, world.arrays),
            false => Vec::new(),
        };
        Some((id, Caller { cfg, sites }))
    };
    object.functions.iter().filter_map(caller).collect()
}

pub(super) fn node(function: FuncId) -> NodeIndex {
    NodeIndex::new(function.index())
}

pub(super) fn function(node: NodeIndex) -> FuncId {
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
    pub fn new(object: &Object, callers: &Callers, world: World) -> Graph {
        let mut edges = DiGraph::new();
        (0..object.functions.id_bound()).for_each(|_| _ = edges.add_node(0));
        let (unknown_slot, any_slot) = (edges.add_node(0), edges.add_node(0));
        for (id, function) in object.functions.iter() {
            let (from, caller) = (node(id), callers.get(&id));
            let unseen = || function.code.referenced_functions().map(|f| (f, Edge::RepeatedCall));
            for (callee, edge) in caller.map_or_else(|| unseen().collect(), |own| calls(&own.cfg)) {
                edges.add_edge(from, node(callee), edge);
            }
            if caller.is_none() && function.code.calls_helper(TAIL_CALL) {
                edges[from] = 1;
                edges.add_edge(from, any_slot, Edge::OpenCall(1));
            }
            let mut known = HashMap::new();
            for site in caller.into_iter().flat_map(|caller| &caller.sites) {
                edges[from] = site.calls.max(edges[from]);
                for &(_, target) in &site.hits {
                    let edge = *known
                        .entry(target)
                        .or_insert_with(|| edges.add_edge(from, node(target), Edge::TailCall(0)));
                    edges[edge] = Edge::TailCall(site.calls.max(edges[edge].calls()));
                }
                if site.is_open {
                    let slot = if site.array.is_some() { unknown_slot } else { any_slot };
                    edges.add_edge(from, slot, Edge::OpenCall(site.calls));
                }
            }
        }
        let mut search = Dfs::empty(&edges);
        search.stack.extend(edges.node_indices().filter(|&id| edges[id] > 0));
        let makers = search.iter(Reversed(&edges)).map(function).collect();

        let placed: BTreeSet<FuncId> = world.arrays.programs().collect();
        let mut graph = Graph { edges, unknown_slot, makers, unplaced: HashMap::new() };
        for id in object.programs() {
            if placed.contains(&id) {
                graph.edges.add_edge(any_slot, node(id), Edge::Holds);
            } else if graph.makes_calls(id) && !world.members.contains(&id) {
                graph.edges.add_edge(unknown_slot, node(id), Edge::Holds);
                graph.unplaced.insert(id, graph.closure(id).into_iter().collect());
            }
        }
        graph.edges.add_edge(any_slot, unknown_slot, Edge::Holds);
        graph
    }

    pub fn makes_calls(&self, id: FuncId) -> bool {
        self.makers.contains(&id)
    }

    /// Whether `program` has no known slot, and is `function` or leads to it.
    pub fn is_entry_to(&self, program: FuncId, function: FuncId) -> bool {
        self.unplaced.get(&program).is_some_and(|closure| closure.contains(&function))
    }

    /// `root`, and all that it is known to lead to by calls of either kind.
    fn closure(&self, root: FuncId) -> Vec<FuncId> {
        let known = EdgeFiltered::from_fn(&self.edges, |edge| edge.target() < self.unknown_slot);
        Dfs::new(&known, node(root)).iter(&known).map(function).collect()
    }

    /// The calls that `caller` makes to subprograms which make tail calls.
    fn counted_calls(&self, caller: FuncId) -> impl Iterator<Item = (FuncId, Edge)> {
        let edges =
            self.edges.edges(node(caller)).map(|edge| (function(edge.target()), *edge.weight()));
        edges.filter(|&(callee, edge)| {
            matches!(edge, Edge::Call | Edge::RepeatedCall) && self.makes_calls(callee)
        })
    }

    /// The function in whose frame a run of `root` makes every tail call, if there is one. The
    /// kernel's counter is shared by all frames, and ours is not.
    pub fn only_frame(&self, mut root: FuncId) -> Option<FuncId> {
        loop {
            if self.closure(root).iter().all(|&id| self.counted_calls(id).next().is_none()) {
                return Some(root);
            }
            match self.counted_calls(root).collect::<Vec<_>>()[..] {
                [(callee, Edge::Call)]
                    if self.edges[node(root)] == 0 && !self.closure(callee).contains(&root) =>
                {
                    root = callee
                }
                _ => return None,
            }
        }
    }

    /// The first `limit` targets that a depth-first search from `root` finds among those that `admits`.
    pub fn region(&self, root: FuncId, limit: usize, admits: impl Fn(FuncId) -> bool) -> Region {
        let tail_calls = EdgeFiltered::from_fn(&self.edges, |edge| {
            matches!(edge.weight(), Edge::TailCall(_)) && admits(function(edge.target()))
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
            .flat_map(|&from| self.edges.edges(from));
        let jumps = edges.filter(|edge| {
            matches!(edge.weight(), Edge::TailCall(_)) && targets.contains(&function(edge.target()))
        });
        let inner = DiGraph::<(), ()>::from_edges(
            jumps.map(|edge| (positions[&edge.source()], positions[&edge.target()])),
        );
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
            keeps_misses: false,
        }
    }
}

//! Chooses where a disabled run stops: just before it first uses the heap.
//!
//! ```text
//! if (source == 666) return XDP_DROP;     this rule still applies
//! <gate>
//! heap_lock(&lock);
//! ```
//!
//! A gate moves up, out of loops and callees, as long as it passes nothing that can be observed and
//! every path below it uses the heap.

use std::collections::BTreeSet;

use ebpf_ir::dataflow::Backward;
use ebpf_ir::{BlockId, Entity, Op};

use super::table::is_releasable;
use crate::bodies::{Bodies, Body};
use crate::kinds::{Analysis, Fact, Instance, Point, Role, SiteId};

struct Uses<'a> {
    analysis: &'a Analysis,
    /// The sites whose resources a gate could not give back, and which it must therefore precede.
    unreleasable: BTreeSet<SiteId>,
    /// By instance, whether it uses the heap before it does anything else.
    at_once: Vec<bool>,
    /// By instance, whether it never returns without having used it.
    always: Vec<bool>,
}

/// What a run does at a point, as far as gates are concerned.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    Use,
    /// A call that uses the heap sooner or later, and so has gates of its own.
    UseInCallee,
    Effect,
}

/// By instance, the points before which it has a gate. One past a block's last is its terminator.
pub(crate) fn gates(bodies: &Bodies, analysis: &Analysis) -> Vec<Vec<Point>> {
    let facts = analysis.instances.iter().flat_map(|instance| instance.facts.values());
    let holdings = facts.filter(|fact| !fact.heap.is_empty()).map(|fact| &fact.holdings);
    let unreleasable = holdings
        .flat_map(|all| all.held.iter().filter(|&&site| !is_releasable(analysis, all, site)));
    let count = analysis.instances.len();
    let mut uses = Uses {
        analysis,
        unreleasable: unreleasable.copied().collect(),
        at_once: vec![false; count],
        always: vec![false; count],
    };
    let mut ahead = vec![Backward::default(); count];
    for (id, instance) in analysis.instances.iter().enumerate().rev() {
        let body = &bodies[instance.function];
        ahead[id] = uses.at_once_from(instance, body);
        uses.at_once[id] = ahead[id][body.cfg.entry()];
        uses.always[id] = !uses.walk(instance, body, &ahead[id]).returns;
    }
    let is_root = |instance: &Instance| matches!(instance.role, Role::Program | Role::Detached);
    let mut is_entered_early = Vec::from_iter(analysis.instances.iter().map(is_root));
    let mut gates = vec![Vec::new(); count];
    for (id, instance) in analysis.instances.iter().enumerate() {
        if is_entered_early[id] {
            let walk = uses.walk(instance, &bodies[instance.function], &ahead[id]);
            let callees = walk.effects.iter().filter_map(|point| instance.facts.get(point));
            callees.flat_map(|it| &it.callees).for_each(|&callee| is_entered_early[callee] = true);
            gates[id] = walk.gates;
        }
    }
    gates
}

/// What a function may do before it has used the heap.
#[derive(Default)]
struct Walk {
    gates: Vec<Point>,
    effects: Vec<Point>,
    returns: bool,
}

impl Uses<'_> {
    fn event(&self, op: &Op, fact: Option<&Fact>) -> Option<Event> {
        let is_called = |&&id: &&usize| self.analysis.instances[id].role == Role::Called;
        let callee = fact.and_then(|fact| fact.callees.iter().find(is_called));
        let is_use = |fact: &Fact| {
            !fact.heap.is_empty()
                || fact.acquires.is_some_and(|site| self.unreleasable.contains(&site))
        };
        match op {
            _ if fact.is_some_and(is_use) || callee.is_some_and(|&id| self.at_once[id]) => {
                Some(Event::Use)
            }
            _ if callee.is_some_and(|&id| self.always[id]) => Some(Event::UseInCallee),
            Op::Store { to, .. } if to.frame_offset().is_some() => None,
            _ => op.pure_result().is_none().then_some(Event::Effect),
        }
    }

    fn events(
        &self,
        instance: &Instance,
        body: &Body,
        block: BlockId,
    ) -> impl Iterator<Item = (Point, Event)> {
        body.cfg[block].insns.iter().enumerate().filter_map(move |(index, insn)| {
            Some(((block, index), self.event(&insn.op, instance.facts.get(&(block, index)))?))
        })
    }

    /// By block, whether every path from its start uses the heap before it does anything else.
    fn at_once_from(&self, instance: &Instance, body: &Body) -> Backward<bool> {
        Backward::solve(&body.cfg, &body.order, |block, ahead: &Backward<bool>| {
            let first = self.events(instance, body, block).next();
            first.map_or(is_next_on_all_paths(body, block, ahead), |it| it.1 == Event::Use)
        })
    }

    fn walk(&self, instance: &Instance, body: &Body, ahead: &Backward<bool>) -> Walk {
        let (mut walk, mut pending) = (Walk::default(), vec![body.cfg.entry()]);
        let mut seen = vec![false; body.cfg.block_bound()];
        'blocks: while let Some(block) = pending.pop() {
            if std::mem::replace(&mut seen[block.index()], true) {
                continue;
            }
            for (point, event) in self.events(instance, body, block) {
                if event == Event::Use { &mut walk.gates } else { &mut walk.effects }.push(point);
                if event != Event::Effect {
                    continue 'blocks;
                }
            }
            if is_next_on_all_paths(body, block, ahead) {
                walk.gates.push((block, body.cfg[block].insns.len()));
            } else {
                walk.returns |= body.cfg[block].terminator.successors().next().is_none();
                pending.extend(body.cfg[block].terminator.successors());
            }
        }
        walk
    }
}

fn is_next_on_all_paths(body: &Body, block: BlockId, ahead: &Backward<bool>) -> bool {
    let successors = body.cfg[block].terminator.successors();
    successors.map(|to| ahead[to]).reduce(|a, b| a && b).unwrap_or(false)
}

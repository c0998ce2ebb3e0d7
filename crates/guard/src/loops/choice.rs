//! Chooses the loops that get a cancellation point.

use std::cell::Cell;
use std::collections::BTreeSet;

use ebpf_ir::{BlockId, Entity, Loop, Object, Size, Terminator};

use super::bounds::{Assumptions, is_bounded_by_kernel, wanted_bounds};
use super::counters::{self, Counter, Home};
use crate::bodies::{Bodies, Body};
use crate::edit::FRAME_END;
use crate::kinds::{Analysis, Instance, InstanceId};
use crate::places::Places;
use crate::variables::VariableId;

/// How many instructions the verifier may spend on walking a loop that ends, before it gets a
/// cancellation point anyway. A program without a heap may have loaded as it was, and is spared.
const WALK_LIMIT: usize = 1_000_000;
const WALK_LIMIT_WITH_HEAP: usize = 4_000;
/// The same where it has been found to have too much work, as it walks such a loop anew for each way in.
const WALK_LIMIT_UNDER_STRAIN: usize = 400;
/// About how often the verifier goes round a loop that has `may_goto`.
const ROUNDS_TO_CONVERGE: usize = 2;

/// A loop that gets a cancellation point.
pub(crate) struct Cancellable<'a> {
    pub shape: &'a Loop,
    /// The rounds of the source's loop that one of its own stands for.
    pub rounds: usize,
    /// The counters that the verifier must not know, or it would count along.
    pub hidden: Vec<Counter>,
    /// Whether it must count along all the same, for what the loop indexes.
    pub must_walk: bool,
    /// A loop with a `may_goto` of its own does not, and only looks at the clock.
    pub burns_fuel: bool,
    pub clock: Clock,
}

/// When a loop looks at the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Clock {
    /// Never, as its rounds are quick.
    Spared,
    /// Never, as it cannot.
    Barred,
    /// At marks in the run's fuel, which serves if every loop heeds them.
    ByFuel,
    /// At marks in a count that its function keeps for the purpose.
    ByPasses,
}

impl Clock {
    pub fn is_read(self) -> bool {
        matches!(self, Clock::ByFuel | Clock::ByPasses)
    }
}

/// What becomes of the loops of one instance.
#[derive(Default)]
pub(crate) struct Choice<'a> {
    pub cancellable: Vec<Cancellable<'a>>,
    /// The headers of the loops that the verifier walks to their end.
    pub walked: Vec<BlockId>,
    /// The variables that are indexed in loops which are long, or not shown to end.
    pub indexed_at_length: BTreeSet<VariableId>,
    /// The arguments for which the verifier wants bounds.
    bounded_arguments: Places,
    /// A rough count of the instructions that the verifier visits.
    cost: usize,
}

/// Chooses for every instance. `uses_heap` says whether an instance's program does.
pub(crate) fn choose<'a>(
    object: &Object,
    bodies: &'a Bodies,
    analysis: &Analysis,
    uses_heap: impl Fn(InstanceId) -> bool,
    is_strained: bool,
) -> Vec<Choice<'a>> {
    let mut choices = Vec::from_iter(analysis.instances.iter().map(|_| Choice::default()));
    let bounded_results = vec![Cell::new(false); choices.len()];
    // Callees come first, so what their callers want of them takes another round.
    loop {
        let known = bounded_results.clone();
        for instance in analysis.instances.iter().enumerate().rev() {
            // Only a program without a heap can have loaded as it was, and it must still load.
            let results = (!uses_heap(instance.0)).then_some(&bounded_results[..]);
            choices[instance.0] =
                choose_for(object, bodies, instance, &choices, (results, is_strained));
        }
        if known == bounded_results {
            return choices;
        }
    }
}

fn choose_for<'a>(
    object: &Object,
    bodies: &'a Bodies,
    (id, instance): (InstanceId, &Instance),
    callees: &[Choice],
    (bounded_results, is_strained): (Option<&[Cell<bool>]>, bool),
) -> Choice<'a> {
    let body @ Body { cfg, order, loops, .. } = &bodies[instance.function];
    let limit = match (bounded_results, is_strained) {
        (Some(_), _) => WALK_LIMIT,
        (None, false) => WALK_LIMIT_WITH_HEAP,
        (None, true) => WALK_LIMIT_UNDER_STRAIN,
    };
    let unheeded = vec![Cell::new(false); callees.len()];
    let wanted = |masks_suffice, bounded_results| {
        let assumptions = Assumptions { masks_suffice, counts_loops: false, bounded_results };
        wanted_bounds(object, body, (id, instance), assumptions, |id| callees[id].bounded_arguments)
            .at
    };
    let bounded = wanted(true, bounded_results.unwrap_or(&unheeded));
    let scratch = bounded_results.map(<[_]>::to_vec);
    let through_masks = scratch.as_deref().map(|results| wanted(false, results));
    let mut costs = vec![0usize; cfg.block_bound()];
    cfg.blocks().for_each(|(id, block)| costs[id.index()] = block.insns.len() + 1);
    for (&(block, _), fact) in &instance.facts {
        for &callee in &fact.callees {
            costs[block.index()] = costs[block.index()].saturating_add(callees[callee].cost);
        }
    }
    let total = |costs: &[usize], blocks: &[BlockId]| {
        blocks.iter().fold(0usize, |sum, block| sum.saturating_add(costs[block.index()]))
    };
    let mut choice = Choice { bounded_arguments: bounded[cfg.entry()], ..Choice::default() };
    for (shape, rounds) in loops.0.iter().rev() {
        let mut counters = counters::counters(cfg, order, shape);
        // The verifier knows nothing of it as it is, and a store there has a meaning.
        counters
            .retain(|it| !body.has_heap_frame || it.home != Home::StackWord(FRAME_END, Size::B8));
        let all = counters.iter().fold(Places::EMPTY, |all, counter| all | counter.home.place());
        // What indexes the stack, the packet or a map is only safe as far as the verifier counts it.
        let indexes = all.overlaps(bounded[shape.header] | instance.pointers_at(shape.header));
        // A mask may be too wide, where it is the loop's limit that keeps an index in bounds.
        let is_masked =
            through_masks.as_ref().is_some_and(|wanted| all.overlaps(wanted[shape.header]));
        let must_walk = indexes
            || is_masked && counters::may_have_known_limit(body, instance, shape, &bodies.globals);
        let is_cheap =
            |&rounds: &usize| rounds.saturating_mul(total(&costs, &shape.blocks)) <= limit;
        let walked = rounds.filter(|rounds| must_walk || is_cheap(rounds));
        if must_walk && !rounds.as_ref().is_some_and(is_cheap) {
            let facts = instance.facts.iter().filter(|(point, _)| shape.contains(point.0));
            choice.indexed_at_length.extend(facts.flat_map(|(_, fact)| &fact.indexes));
            choice.indexed_at_length.extend(instance.variables_at(shape.header, all));
        }
        let burns_fuel = !is_bounded_by_kernel(shape, object, cfg, order);
        // The kernel would end such a loop with the heap half updated, and tell nobody.
        let needs_clock = bounded_results.is_none()
            && shape
                .blocks
                .iter()
                .any(|&it| matches!(cfg[it].terminator, Terminator::MayGoto { .. }));
        if walked.is_some() {
            choice.walked.push(shape.header);
        } else if burns_fuel || needs_clock {
            choice.cancellable.push(Cancellable {
                shape,
                rounds: body.unrolled.get(&shape.header).copied().unwrap_or(1),
                hidden: if must_walk || !burns_fuel { Vec::new() } else { counters },
                must_walk: must_walk && burns_fuel,
                burns_fuel,
                clock: Clock::Spared,
            });
        }
        for block in &shape.blocks {
            costs[block.index()] =
                costs[block.index()].saturating_mul(walked.unwrap_or(ROUNDS_TO_CONVERGE));
        }
    }
    choice.cancellable.reverse();
    choice.cost = total(&costs, order.blocks());
    choice
}

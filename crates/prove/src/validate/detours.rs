//! Code that stands in for a call of a helper, and keeps the call for what it cannot do.
//!
//! ```text
//!         if ... goto direct
//! helper: call ...
//!         goto done
//! direct: ...            may go back to `helper`, and may stand in for later calls too
//! done:
//! ```
//!
//! Each path through it is claimed to do what the first does, which makes the call. The function then goes on as
//! if it had always taken that one, so that its terms stay those of the version that has only the call.

use std::collections::BTreeSet;

use super::execute::Stop;
use super::models::Effect;
use super::pair::{Claim, Ledger};
use super::side::{Cell, Side, World};
use super::terms::{Bit, Node, Word};
use crate::function::Function;
use crate::isa::Op;
use crate::liveness::read_from;
use crate::shape::Shape;
use crate::signatures::signature;

/// How many instructions may stand between the test and the call, and between the call and `done`.
const MAX_DISTANCE: usize = 16;
const MAX_PATHS: usize = 32;

/// A state, and whether execution comes that way.
type Path = (Bit, Side);

/// Collects the conditions under which two states do not differ where it matters.
struct Comparison<'a> {
    /// Each that is set is a difference.
    differences: Vec<Bit>,
    /// The state that the function goes on with.
    kept: &'a mut Side,
}

impl Comparison<'_> {
    fn expect_same(&mut self, world: &mut World, a: Word, b: Word) {
        let terms = &mut world.terms;
        for (a, b) in terms.bits(a).into_iter().zip(terms.bits(b)) {
            // Bytes that are cleared on a fault are the same if the faults are.
            self.differences.push(match (terms.nodes[a.index()], terms.nodes[b.index()]) {
                (Node::Choice(p, x, Bit::ZERO), Node::Choice(q, y, Bit::ZERO))
                    if x == y && a.is_negated() == b.is_negated() =>
                {
                    terms.xor(p, q)
                }
                _ => terms.xor(a, b),
            });
        }
    }

    /// The cells that `matter` must agree. Others that calls leave alone become a choice.
    fn compare(
        &mut self,
        world: &mut World,
        model: &Side,
        (taken, other): &Path,
        matter: &BTreeSet<Cell>,
    ) {
        let [ours, theirs] = [model, other].map(|side| side.memory.writes());
        self.differences.push(Bit::constant(ours.len() != theirs.len()));
        for (a, b) in ours.iter().zip(&theirs).filter(|(a, b)| a != b) {
            let places = [world.sum_word(&a.0), world.sum_word(&b.0)];
            self.expect_same(world, places[0], places[1]);
            self.expect_same(world, a.1, b.1);
        }
        for &cell in BTreeSet::from_iter(model.cells.keys().chain(other.cells.keys())) {
            let (ours, theirs) = (model.get(world, cell), other.get(world, cell));
            if matter.contains(&cell) {
                self.expect_same(world, ours, theirs);
            } else if !(0..6).contains(&cell) && ours != theirs {
                let old = self.kept.get(world, cell);
                self.kept.cells.insert(cell, world.terms.choose(*taken, theirs, old));
            }
        }
    }
}

/// The instructions that follow one another from `start`, up to the first that may do something else.
fn straight_from(code: &[Op], start: usize) -> Vec<usize> {
    let next = |&at: &usize| match code.get(at)? {
        Op::Goto(target) => Some(*target),
        Op::Alu { .. } | Op::LoadWide { .. } | Op::Load { .. } | Op::Store { .. } => Some(at + 1),
        _ => None,
    };
    std::iter::successors(Some(start), next).take(MAX_DISTANCE).collect()
}

/// The way through the call, as far as it has been followed beside another.
#[derive(Clone)]
struct Reference {
    side: Side,
    /// Whether the models of all its calls hold.
    applies: Bit,
    /// The frame bytes that those wrote.
    written: BTreeSet<Cell>,
}

impl Reference {
    fn note(&mut self, world: &mut World, effect: Effect) {
        self.applies = world.terms.and(self.applies, effect.applies);
        self.written.extend(effect.written.iter().filter_map(|at| world.frame_offset(at)));
    }
}

/// A detour, whose call is that of `helper` at `call`.
struct Detour<'a> {
    function: &'a Function,
    shape: &'a Shape,
    call: usize,
    helper: i32,
}

impl Detour<'_> {
    fn leads_to_call(&self, at: usize) -> bool {
        straight_from(&self.function.code, at).last() == Some(&self.call)
    }

    /// Runs on to `end` or to a branch, and past the calls of neighbours.
    fn advance(
        &self,
        world: &mut World,
        reference: &mut Reference,
        end: Option<usize>,
    ) -> Option<Stop> {
        loop {
            let ends = |at| Some(at) == end || self.shape.heads[at];
            match reference.side.run(world, self.function, &ends, false) {
                Stop::Event(Op::Helper(helper)) => {
                    let effect = reference.side.run_case(world, helper)?;
                    reference.note(world, effect);
                }
                stop => return end.is_none_or(|end| end == reference.side.at).then_some(stop),
            }
        }
    }

    /// Follows each path from the test that `start` stands at, to the call or to where it meets other code.
    fn explore(
        &self,
        world: &mut World,
        start: &Side,
        reference: &Reference,
    ) -> Option<Vec<(Path, Reference)>> {
        let (mut pending, mut paths) =
            (vec![(Bit::ONE, start.clone(), reference.clone(), true)], Vec::new());
        let ends = |at| {
            at == self.call
                || self.shape.heads[at]
                || self.shape.joins[at] && !self.leads_to_call(at)
        };
        while let Some((taken, mut side, mut reference, is_first)) = pending.pop() {
            let (condition, target) = match side.run(world, self.function, &ends, is_first) {
                Stop::Branch(condition, target) if paths.len() + pending.len() < MAX_PATHS => {
                    (condition, target)
                }
                Stop::LoopHead => {
                    paths.push(((taken, side), reference));
                    continue;
                }
                _ => return None,
            };
            let mut beside = [reference.side.at; 2];
            // Any other branch is a copy of one between two calls.
            if ![target, side.at + 1].into_iter().any(|at| self.leads_to_call(at)) {
                let Stop::Branch(own, to) = self.advance(world, &mut reference, None)? else {
                    return None;
                };
                beside = [to, reference.side.at + 1];
                beside.rotate_left(world.terms.xor(own, condition).known()?.into());
            }
            for ((condition, at), beside) in
                [(condition, target), (!condition, side.at + 1)].into_iter().zip(beside)
            {
                let mut reference = reference.clone();
                reference.side.at = beside;
                pending.push((
                    world.terms.and(taken, condition),
                    Side { at, ..side.clone() },
                    reference,
                    false,
                ));
            }
        }
        Some(paths)
    }

    /// The cells in which a path must agree with a reference that started as `first`.
    fn results(
        &self,
        world: &World,
        first: &Side,
        Reference { side, written, .. }: &Reference,
    ) -> BTreeSet<Cell> {
        let is_read = |reg: Cell| {
            read_from(&self.function.code, side.at, 1u64 << reg, &world.environment.arguments) != 0
        };
        let matters = |&(&cell, word): &(&Cell, &Word)| match cell {
            0..6 => is_read(cell),
            _ => first.cells.get(&cell) != Some(word),
        };
        side.cells
            .iter()
            .filter(matters)
            .map(|(&cell, _)| cell)
            .chain(written.iter().copied())
            .collect()
    }

    /// The state to go on with, and for each path whether it is taken and whether it does the same.
    fn follow(&self, world: &mut World, start: &Side) -> Option<(Side, Vec<[Bit; 2]>)> {
        let mut first = Side { at: start.at + 1, ..start.clone() };
        first.run(world, self.function, &|at| at == self.call, false);
        let mut reference =
            Reference { side: first.clone(), applies: Bit::ONE, written: BTreeSet::new() };
        let whole = reference.side.run_model(world, self.helper);
        let tail = straight_from(&self.function.code, self.call + 1);
        let done = tail.into_iter().find(|&at| self.shape.joins[at]).filter(|_| whole.is_some());
        let effect = whole.or_else(|| reference.side.run_case(world, self.helper))?;
        reference.note(world, effect);
        let mut kept = first.clone();
        if done.is_some() {
            self.advance(world, &mut reference, done)?;
            kept = reference.side.clone();
        }
        let mut verdicts = Vec::new();
        for ((taken, mut side), mut reference) in
            self.explore(world, start, &reference)?.into_iter().skip(1)
        {
            let mut comparison = Comparison { differences: Vec::new(), kept: &mut kept };
            if side.at == self.call && done.is_some() {
                side.run(
                    world,
                    self.function,
                    &|at| Some(at) == done || self.shape.heads[at],
                    true,
                );
            }
            if side.at == self.call {
                let cells =
                    first.cells.keys().chain(side.cells.keys()).copied().filter(|&cell| cell < 0);
                let inputs = cells.chain(1..=signature(self.helper).len() as Cell).collect();
                comparison.compare(world, &first, &(taken, side), &inputs);
            } else {
                done.is_none_or(|done| done == side.at).then_some(())?;
                self.advance(world, &mut reference, Some(side.at))?;
                comparison.differences.push(!reference.applies);
                let results = self.results(world, &first, &reference);
                comparison.compare(world, &reference.side, &(taken, side), &results);
            }
            verdicts.push([taken, !world.terms.any(comparison.differences)]);
        }
        Some((kept, verdicts))
    }
}

/// If `side` stands at the test of a detour, returns it at the call or past it, and claims that this is as good.
pub fn cut_short(
    world: &mut World,
    ledger: &mut Ledger,
    (function, shape): (&Function, &Shape),
    side: &Side,
    (path, at): (Bit, [usize; 2]),
) -> Option<Side> {
    let way = straight_from(&function.code, side.at + 1);
    let call = *way.last().filter(|_| way.iter().all(|&at| !shape.heads[at]))?;
    let Op::Helper(helper) = *function.code.get(call)? else { return None };
    let (kept, verdicts) = Detour { function, shape, call, helper }.follow(world, side)?;
    for [taken, holds] in verdicts {
        let (path, subject) = (world.terms.and(path, taken), "the code that stands in for a call");
        ledger.claims.push(Claim {
            path,
            holds,
            subject,
            is_exact: false,
            at,
            cheaper_path: Some(taken),
        });
    }
    Some(kept)
}

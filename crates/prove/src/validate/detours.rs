//! Code that stands in for a call of a helper, and keeps the call for what it cannot do.
//!
//! ```text
//!         if ... goto direct
//! helper: call ...
//!         goto done
//! direct: ...            may go back to `helper`
//! done:
//! ```
//!
//! Each path through it is claimed to do what the first does, which makes the call. The function then goes on as
//! if it had always taken that one, so that its terms stay those of the version that has only the call.

use std::collections::BTreeSet;

use super::execute::Stop;
use super::pair::{Claim, Ledger};
use super::side::{Cell, Side, World};
use super::terms::{Bit, Node, Word};
use crate::function::Function;
use crate::isa::Op;
use crate::liveness::read_from;
use crate::signatures::signature;

/// How many instructions may stand between the test and the call, and between the call and `done`.
const MAX_DISTANCE: usize = 16;
const MAX_BRANCHES: usize = 8;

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

/// The paths from the branch that `side` stands at to any of `ends`. The first falls through.
fn explore(
    world: &mut World,
    function: &Function,
    side: &Side,
    ends: &dyn Fn(usize) -> bool,
) -> Option<Vec<Path>> {
    let (mut pending, mut paths, mut branches) =
        (vec![(Bit::ONE, side.clone(), true)], Vec::new(), 0);
    while let Some((taken, mut side, is_first)) = pending.pop() {
        match side.run(world, function, ends, is_first) {
            Stop::LoopHead => paths.push((taken, side)),
            Stop::Branch(condition, target) if branches < MAX_BRANCHES => {
                branches += 1;
                for (condition, at) in [(condition, target), (!condition, side.at + 1)] {
                    pending.push((
                        world.terms.and(taken, condition),
                        Side { at, ..side.clone() },
                        false,
                    ));
                }
            }
            _ => return None,
        }
    }
    Some(paths)
}

/// If `side` stands at the test of a detour, returns it at the call or past it, and claims that this is as good.
pub fn cut_short(
    world: &mut World,
    ledger: &mut Ledger,
    (function, heads): (&Function, &[bool]),
    side: &Side,
    (path, at): (Bit, [usize; 2]),
) -> Option<Side> {
    let call = *straight_from(&function.code, side.at + 1).last()?;
    let Op::Helper(helper) = *function.code.get(call)? else { return None };
    let tail = straight_from(&function.code, call + 1);
    let paths =
        explore(world, function, side, &|at| at == call || heads[at] || tail.contains(&at))?;
    let ((_, first), others) = paths.split_first().filter(|(first, _)| first.1.at == call)?;
    let done = others
        .iter()
        .map(|path| path.1.at)
        .find(|&at| at != call)
        .filter(|at| tail.contains(at))?;
    let finish = |world: &mut World, side: &mut Side| {
        side.run(world, function, &|at| at == done || heads[at], false);
        (side.at == done).then_some(())
    };

    let mut model = first.clone();
    let whole = model.run_model(world, helper);
    let is_whole = whole.is_some();
    let effect = whole.or_else(|| model.run_case(world, helper))?;
    let returned = model.cells.clone();
    finish(world, &mut model)?;
    let mut results =
        BTreeSet::from_iter(effect.written.iter().filter_map(|at| world.frame_offset(at)));
    let is_changed_later =
        |(cell, word): &(&Cell, &Word)| !(0..6).contains(*cell) && returned.get(cell) != Some(word);
    results.extend(model.cells.iter().filter(is_changed_later).map(|(&cell, _)| cell));
    let is_read =
        |reg: &Cell| read_from(&function.code, done, 1 << reg, &world.environment.arguments) != 0;
    results.extend((0..6).filter(|reg| model.cells.contains_key(reg)).filter(is_read));

    let (mut kept, mut claims) = (if is_whole { model.clone() } else { first.clone() }, Vec::new());
    for (taken, other) in others {
        let (mut other, mut comparison) =
            (other.clone(), Comparison { differences: Vec::new(), kept: &mut kept });
        if other.at == call && is_whole {
            other.run_model(world, helper)?;
            finish(world, &mut other)?;
        }
        if other.at == call {
            let cells =
                first.cells.keys().chain(other.cells.keys()).copied().filter(|&cell| cell < 0);
            let inputs = cells.chain(1..=signature(helper).len() as Cell).collect();
            comparison.compare(world, first, &(*taken, other), &inputs);
        } else {
            (other.at == done).then_some(())?;
            comparison.differences.push(!effect.applies);
            comparison.compare(world, &model, &(*taken, other), &results);
        }
        let holds = !world.terms.any(comparison.differences);
        let (path, subject) = (world.terms.and(path, *taken), "the code that stands in for a call");
        claims.push(Claim {
            path,
            holds,
            subject,
            is_exact: false,
            at,
            cheaper_path: Some(*taken),
        });
    }
    ledger.claims.extend(claims);
    Some(kept)
}

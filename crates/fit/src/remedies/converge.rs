//! Makes paths alike where they meet, so that the verifier follows what comes after once.
//!
//! ```text
//!     if r1 == 0 goto next              if r1 == 0 goto next
//!     r6 += 5                   ->      r6 += 5
//! next:                             next:
//!                                       r6 = be64 r6; r6 = be64 r6; r6 &= 15
//! ```
//!
//! The profile says which values keep paths apart. All the joins that such a value passes through
//! form a web. Webs are hidden whole, and then as much is taken back as the budget allows.

use std::collections::BTreeMap;

use ebpf_ir::{AluOp, BlockId, Callee, FuncId, Op, Operand, Reg};
use ebpf_opt_walk::{Holder, MAX_PROCESSED, Split};

use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::restate::{Detail, is_statable};
use crate::truth::{Atom, FrameUse, Location, Meaning, Point, Range, State, Sum, Truth};

const MAX_WEBS: usize = 12;
/// While webs are added, walks stop here. A hidden value that was needed mostly shows by then.
const PROBE: u64 = 120_000;
/// Without a budget, places are taken back while the work stays below this, or twice what it was.
const COMFORTABLE: u64 = 20_000;
/// With no more places than this, each is tried on its own.
const FEW_PLACES: usize = 40;

#[derive(Clone)]
struct Web {
    function: FuncId,
    /// In the order of the blocks.
    places: Vec<(BlockId, Location)>,
    detail: Detail,
    paths: u64,
}

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let mut plan = Vec::new();
    let work = |plan: &[Web], limit| {
        apply(case, plan).map(|attempt| case.judge.assess_within(&attempt.object, limit, limit))
    };
    let is_sound = |plan: &[Web], limit| {
        work(plan, limit).is_some_and(|it| it.is_ok() || it.is_err_and(|it| it.fault.ends_walk()))
    };
    let webs = webs(case);
    for web in &webs {
        plan.push(web.clone());
        match work(&plan, PROBE) {
            Some(Ok(work)) if work <= case.judge.budget.min(COMFORTABLE) => break,
            Some(Ok(_)) => {}
            Some(Err(trouble)) if trouble.fault.ends_walk() => {}
            _ => _ = plan.pop(),
        }
    }
    let mut outcome = None;
    while !plan.is_empty() && case.judge.has_fuel() {
        outcome = work(&plan, MAX_PROCESSED);
        if outcome
            .as_ref()
            .is_some_and(|it| it.as_ref().err().is_none_or(|it| it.fault.ends_walk()))
        {
            break;
        }
        let culprit =
            (0..plan.len()).rev().find(|&index| is_sound(&without(&plan, index), 2 * PROBE));
        plan.remove(culprit.unwrap_or(plan.len() - 1));
    }
    if let Some(Ok(least)) = outcome.filter(|_| !plan.is_empty()) {
        let budget = case.judge.budget - case.judge.budget / 32;
        let wanted = if case.judge.budget < MAX_PROCESSED {
            budget
        } else {
            COMFORTABLE.max(2 * least).min(budget)
        };
        let limit = if least <= wanted { wanted } else { least + least / 50 };
        plan = thinned(plan, |plan| {
            case.judge.has_fuel()
                && !plan.is_empty()
                && work(plan, limit).is_some_and(|it| it.is_ok())
        });
    }
    // What the heaviest web makes the verifier lose may be restated where it is needed.
    let heaviest = webs.first().filter(|first| plan.iter().all(|web| web.paths != first.paths));
    let bold = heaviest.map(|web| [&plan[..], std::slice::from_ref(web)].concat());
    [plan]
        .into_iter()
        .chain(bold)
        .filter(|plan| !plan.is_empty())
        .filter_map(|plan| apply(case, &plan))
        .collect()
}

fn without(plan: &[Web], index: usize) -> Vec<Web> {
    [&plan[..index], &plan[index + 1..]].concat()
}

/// Takes back webs, places and detail for as long as the plan `suffices`.
fn thinned(mut plan: Vec<Web>, suffices: impl Fn(&[Web]) -> bool) -> Vec<Web> {
    let try_change = |plan: &mut Vec<Web>, change: &dyn Fn(&mut Vec<Web>)| {
        let mut changed = plan.clone();
        change(&mut changed);
        changed.retain(|web| !web.places.is_empty());
        let does = suffices(&changed);
        *plan = if does { changed } else { std::mem::take(plan) };
        does
    };
    for index in (0..plan.len()).rev() {
        try_change(&mut plan, &|plan| plan[index].places.clear());
    }
    for index in 0..plan.len() {
        let halve = |plan: &mut Vec<Web>| {
            plan[index].places = plan[index].places.iter().rev().step_by(2).rev().copied().collect()
        };
        while plan[index].places.len() > FEW_PLACES / 2 && try_change(&mut plan, &halve) {}
    }
    let mut singles = Vec::new();
    for (index, web) in plan.iter().enumerate().filter(|it| it.1.places.len() <= FEW_PLACES) {
        singles.extend(web.places.iter().map(|&place| (index, web.function, place)));
    }
    for (_, function, place) in singles {
        let remove = |plan: &mut Vec<Web>| {
            plan.iter_mut()
                .filter(|web| web.function == function)
                .for_each(|web| web.places.retain(|&it| it != place))
        };
        try_change(&mut plan, &remove);
    }
    for index in 0..plan.len() {
        _ = [Detail::Mask, Detail::Length]
            .into_iter()
            .find(|&detail| try_change(&mut plan, &|plan| plan[index].detail = detail));
    }
    plan
}

fn apply(case: &Case, plan: &[Web]) -> Option<Attempt> {
    let mut attempt = case.attempt.clone();
    let mut functions = Vec::from_iter(plan.iter().map(|web| web.function));
    functions.sort_unstable();
    functions.dedup();
    for id in functions {
        let truth = case.truth(id)?;
        let (mut edit, mut steps) = (Edit::new(truth), Vec::new());
        for web in plan.iter().filter(|web| web.function == id) {
            for &(block, location) in &web.places {
                let (point, state) = (Point::start(block), truth.start(block)?);
                let added = edit.insert(point, |writer| writer.generalise(location, web.detail))?;
                let value = state.get(location)?;
                let what = match state.any_pointer(value) {
                    Some((_, offset)) => format!(
                        "where paths meet, a pointer's offset is hidden and restated as {offset}"
                    ),
                    None if is_statable(state.range(value)) => format!(
                        "where paths meet, a number is hidden and restated as {}",
                        state.range(value)
                    ),
                    None => "where paths meet, a number is hidden".to_owned(),
                };
                let cost = if truth.order.in_loop(block) {
                    Cost::EachRound(added)
                } else {
                    Cost::Instructions(added)
                };
                steps.push(Step::new(truth.line(point), what, cost));
            }
        }
        attempt.apply(edit, steps)?;
    }
    Some(attempt)
}

/// The webs that keep paths apart, from the heaviest.
fn webs(case: &Case) -> Vec<Web> {
    let mut functions = BTreeMap::<FuncId, Option<Webs>>::new();
    for split in case.profile().splits.iter().take(4000) {
        // The value may lie in the frame of a caller.
        let home = split.set_at.map(|site| site.function).filter(|&id| id != split.site.function);
        for id in [split.site.function].into_iter().chain(home) {
            if let Some(webs) = functions.entry(id).or_insert_with(|| case.truth(id).map(Webs::new))
            {
                webs.blame(split);
            }
        }
    }
    let mut webs = Vec::from_iter(functions.into_values().flatten().flat_map(Webs::finish));
    webs.sort_by_key(|web| std::cmp::Reverse(web.paths));
    webs.truncate(MAX_WEBS);
    webs
}

/// The webs of one function.
struct Webs<'a> {
    truth: &'a Truth<'a>,
    frame: FrameUse,
    /// Leads from each atom towards the one that stands for its web.
    parents: BTreeMap<Atom, Atom>,
    /// Each with whether paths bring different values there, and not just a total of earlier choices.
    places: Vec<(Atom, bool, (BlockId, Location))>,
    paths: BTreeMap<Atom, u64>,
}

impl<'a> Webs<'a> {
    fn new(truth: &'a Truth<'a>) -> Webs<'a> {
        let mut webs = Webs {
            truth,
            frame: FrameUse::new(truth),
            parents: BTreeMap::new(),
            places: Vec::new(),
            paths: BTreeMap::new(),
        };
        truth.visit(|point, op, state| {
            let Some(&Op::Alu {
                op: AluOp::Add | AluOp::Sub | AluOp::Or,
                dst,
                src: Operand::Reg(src),
                ..
            }) = op
            else {
                return;
            };
            let collapsed = truth.atoms.get(Meaning::collapsed(point, true));
            let operands = [dst, src].into_iter().filter_map(|reg| state.reg(reg));
            Vec::from_iter(operands.flat_map(|it| webs.joined_in(it)))
                .into_iter()
                .for_each(|atom| webs.unite(collapsed, atom));
        });
        for &block in truth.order.blocks() {
            let Some(state) = truth.start(block).filter(|_| truth.edges_to(block).count() > 1)
            else {
                continue;
            };
            for (location, value) in state.values() {
                let atoms = webs.joined_in(value);
                let is_own = |atom: &Atom| matches!(*truth.atoms.meaning(*atom), Meaning::Joined { block: own, .. } if own == block);
                let own = atoms.iter().copied().find(is_own);
                let is_total = atoms.len() > 1
                    || atoms
                        .iter()
                        .any(|&it| matches!(*truth.atoms.meaning(it), Meaning::Made { .. }));
                if let Some(atom) = own
                    .or(atoms.first().copied().filter(|_| is_total))
                    .filter(|_| webs.can_hide(block, location, state))
                {
                    webs.places.push((atom, own.is_some(), (block, location)));
                }
                let inputs =
                    truth.edges_to(block).filter_map(|edge| Some((own?, edge.1.get(location)?)));
                for (own, input) in inputs {
                    webs.joined_in(input).into_iter().for_each(|earlier| webs.unite(own, earlier));
                }
            }
        }
        webs
    }

    fn unite(&mut self, one: Atom, other: Atom) {
        let (one, other) = (self.web(one), self.web(other));
        self.parents.extend((one != other).then_some((one.max(other), one.min(other))));
    }

    fn can_hide(&self, block: BlockId, location: Location, state: &State) -> bool {
        let is_live = match location {
            Location::Reg(reg) => {
                reg != Reg::R10 && self.truth.live(Point::start(block)).contains(reg)
            }
            Location::Stack(offset, _) => self.frame.live(block).contains(offset),
        };
        let is_bounded = |(base, offset): (Atom, Range)| match *state.atoms.meaning(base) {
            Meaning::Context => false,
            Meaning::Packet => is_statable(offset),
            _ => is_statable(offset) && offset.stride > 0,
        };
        is_live
            && state.get(location).is_some_and(|it| {
                state.atoms.is_number(it) || state.any_pointer(it).is_some_and(is_bounded)
            })
    }

    fn joined_in(&self, value: &Sum) -> Vec<Atom> {
        let is_joined = |&atom: &Atom| {
            matches!(
                *self.truth.atoms.meaning(atom),
                Meaning::Joined { is_number: true, .. }
                    | Meaning::Made { location: Location::Stack(0, _), .. }
            ) && !self.truth.is_counter(atom)
        };
        self.truth.atoms.roots(value).into_iter().filter(is_joined).collect()
    }

    fn web(&self, mut atom: Atom) -> Atom {
        while let Some(&parent) = self.parents.get(&atom) {
            atom = parent;
        }
        atom
    }

    fn blame(&mut self, split: &Split) {
        let truth = self.truth;
        let mut points = Vec::from_iter(
            truth.point(split.site.slot).filter(|_| split.site.function == truth.id),
        );
        for (block, own) in truth.cfg.blocks().filter(|_| split.site.function != truth.id) {
            let calls = own
                .insns
                .iter()
                .enumerate()
                .filter(|it| matches!(it.1.op, Op::Call { callee: Callee::Function(_), .. }));
            points.extend(calls.map(|(index, _)| Point { block, index }).take(1));
        }
        let is_holder = |location: Location| match (location, split.holder) {
            (Location::Reg(reg), Holder::Reg(held)) => reg == held,
            (Location::Stack(offset, _), Holder::StackWord(word)) => {
                offset == -8 - 8 * i16::from(word)
            }
            _ => false,
        };
        for (point, state) in
            points.into_iter().take(8).filter_map(|point| Some((point, truth.at(point)?)))
        {
            let Some((location, value)) = state.values().find(|it| is_holder(it.0)) else {
                continue;
            };
            let mut atoms = self.joined_in(value);
            // Paths can also differ in what they have learnt of one and the same value.
            let is_join = point.index == 0
                && truth.edges_to(point.block).count() > 1
                && !truth.order.in_loop(point.block);
            if atoms.is_empty() && is_join && self.can_hide(point.block, location, &state) {
                atoms.extend(value.atoms().last());
                self.places.extend(atoms.iter().map(|&atom| (atom, true, (point.block, location))));
            }
            let mut webs = Vec::from_iter(atoms.into_iter().map(|atom| self.web(atom)));
            webs.dedup();
            webs.into_iter().for_each(|web| *self.paths.entry(web).or_default() += split.paths);
        }
    }

    fn finish(self) -> Vec<Web> {
        let web = |(atom, paths, is_choice): (Atom, u64, bool)| {
            let mut places = Vec::from_iter(
                self.places
                    .iter()
                    .filter(|it| it.1 == is_choice && self.web(it.0) == atom)
                    .map(|it| it.2),
            );
            places.sort_unstable_by_key(|&(block, location)| {
                (self.truth.order.position(block), location)
            });
            places.dedup();
            (!places.is_empty()).then_some(Web {
                function: self.truth.id,
                places,
                detail: Detail::Bounds,
                paths,
            })
        };
        // Totals come first, since it can be enough to hide one now and then.
        let both = self
            .paths
            .iter()
            .flat_map(|(&atom, &paths)| [(atom, paths, false), (atom, paths, true)]);
        both.filter_map(web).collect()
    }
}

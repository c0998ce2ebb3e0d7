//! Chooses the calls to replace, so that no verifier rejects a program or works twice as long on it.
//!
//! All are tried at once. Where the walk objects, it tries halves, quarters and so on, and keeps each part that passes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ebpf_ir::analysis::{Globals, STACK_BYTES, Stacks, TAIL_CALLER_BYTES};
use ebpf_ir::helpers::Helper;
use ebpf_ir::{Code, FuncId, Object};
use ebpf_opt_walk::{MAX_PROCESSED, Objection, Original, Program, Surroundings};

use crate::fast::{Obstacle, Price};
use crate::function::Optimizer;
use crate::replace::{Replacer, Site};
use crate::rounds::{Attempt, Restrictions};
use crate::tally::Tally;
use crate::{Calls, Error, Fate, Level, parallel};

/// The work that the search for one program may take, counted in slots that are optimized.
const SEARCH_BUDGET: usize = 400_000;
const MIN_TRIALS: usize = 4;
const MAX_TRIALS: usize = 40;
/// Programs share functions, so what one gives up changes others. This often they may search again.
const SEARCHES: usize = 2;

type Rewritten = BTreeMap<FuncId, (Code, Tally)>;

impl Optimizer<'_> {
    /// Replaces calls in `attempt`, which was made from `original`, and says what became of each.
    pub fn replace_calls(
        &self,
        original: &Object,
        attempt: &mut Attempt,
        restrictions: &Restrictions,
    ) -> Result<Vec<Calls>, Error> {
        let surveys = self.survey(&attempt.object, restrictions)?;
        let (mut sites, mut fates) = (BTreeSet::new(), BTreeMap::new());
        for (&id, survey) in &surveys {
            for (index, (row, plan)) in survey.plans.iter().enumerate() {
                let is_due = self.enabled.contains(*row)
                    && (self.options.level == Level::Fast || plan.price == Price::Free);
                if is_due && self.fuel.take() {
                    sites.insert((id, index));
                }
                fates.insert((id, index), Fate::Replaceable);
            }
        }
        if !sites.is_empty() {
            let replacer = |sites: &BTreeSet<Site>| {
                let wanted = Replacer::imports_of(&surveys, sites);
                Replacer::new(self, attempt.object.clone(), &surveys, wanted, restrictions)
            };
            let mut budget =
                Budget { replacer: replacer(&sites), original, sites, left: BTreeMap::new() };
            let mut rewritten = budget.settle()?;
            // An import that nothing uses would still be asked of the kernel.
            if Replacer::imports_of(&surveys, &budget.sites) != budget.replacer.wanted {
                budget.replacer = replacer(&budget.sites);
                rewritten = budget.rewrite(budget.functions())?;
            }
            attempt.object = budget.replacer.object.clone();
            for (id, (code, tally)) in rewritten {
                budget.replacer.install(&mut attempt.object, id, code, &budget.sites);
                attempt.work.entry(id).or_default().add(&tally);
            }
            fates.extend(budget.sites.iter().map(|&site| (site, Fate::Replaced)));
            fates.extend(budget.left.iter().map(|(&site, &obstacle)| (site, Fate::Left(obstacle))));
        }
        fates.retain(|(id, plan), _| !surveys[id].plans[*plan].1.is_for_old_kernels);
        let planned = fates.into_iter().flat_map(|((id, plan), fate)| {
            surveys[&id].plans[plan].1.edits.iter().map(move |edit| (edit.helper, fate))
        });
        let left = surveys.values().flat_map(|survey| &survey.left);
        let left = left.filter(|_| self.options.level == Level::Fast);
        let mut counts = BTreeMap::new();
        for (helper, fate) in planned.chain(left.map(|&(helper, why)| (helper, Fate::Left(why)))) {
            let name = Helper::get(helper).expect("rewrites are for known helpers").name;
            *counts.entry((name, fate)).or_insert(0) += 1;
        }
        Ok(counts
            .into_iter()
            .map(|((helper, fate), count)| Calls { helper, fate, count })
            .collect())
    }
}

struct Budget<'a> {
    replacer: Replacer<'a>,
    original: &'a Object,
    /// The plans that are still to be carried out.
    sites: BTreeSet<Site>,
    left: BTreeMap<Site, Obstacle>,
}

impl Budget<'_> {
    fn functions(&self) -> BTreeSet<FuncId> {
        self.sites.iter().map(|site| site.0).collect()
    }

    fn slots(&self, id: FuncId) -> usize {
        self.replacer.object.functions[id].code.slots.len()
    }

    /// Gives up the plans of the functions that cannot be written with them.
    fn rewrite(&mut self, functions: BTreeSet<FuncId>) -> Result<Rewritten, Error> {
        let may_fork = self.replacer.optimizer.options.fuel.is_none();
        let rewrite = |id| self.replacer.rewrite(id, &self.sites, self.replacer.optimizer.observer);
        let mut rewritten = Rewritten::new();
        for (id, result) in
            parallel::by_size(Vec::from_iter(functions), |id| self.slots(id), may_fork, rewrite)
        {
            if let Some(result) = result? {
                rewritten.insert(id, result);
            } else {
                let own = self.sites.extract_if((id, 0)..=(id, usize::MAX), |_| true);
                self.left.extend(own.map(|site| (site, Obstacle::Shape)));
            }
        }
        Ok(rewritten)
    }

    fn settle(&mut self) -> Result<Rewritten, Error> {
        let mut changed = self.functions();
        let (mut rewritten, surroundings) =
            (Rewritten::new(), Surroundings::new(&self.replacer.object));
        for round in 0.. {
            rewritten.retain(|id, _| !changed.contains(id));
            rewritten.extend(self.rewrite(changed.clone())?);
            // A bisection is to find a bad rewrite, and not to have it hidden.
            if changed.is_empty() || self.replacer.optimizer.options.fuel.is_some() {
                break;
            }
            let (base, mut output) = (&self.replacer.object, self.replacer.object.clone());
            rewritten.iter().for_each(|(&id, (code, _))| output.functions[id].code = code.clone());
            let is_due =
                |&id: &FuncId| base.reachable_functions(id).iter().any(|it| changed.contains(it));
            let slots = |id| -> usize {
                base.reachable_functions(id).into_iter().map(|it| self.slots(it)).sum()
            };
            let globals = Globals::new(base);
            let search = |program| {
                let trials = (SEARCH_BUDGET / slots(program)).clamp(MIN_TRIALS, MAX_TRIALS);
                let trials = if round < SEARCHES { trials } else { 0 };
                let original = Program::link(self.original, &surroundings, program);
                Judge::new(self, &surroundings, &globals, program, &original)
                    .give_up(&output, trials)
            };
            let due = Vec::from_iter(base.programs().filter(is_due));
            let mut given_up = BTreeMap::new();
            for (_, sites) in parallel::by_size(due, slots, true, search) {
                given_up.extend(sites?);
            }
            changed = given_up.keys().map(|site: &Site| site.0).collect();
            self.sites.retain(|site| !given_up.contains_key(site));
            self.left.extend(given_up);
        }
        Ok(rewritten)
    }
}

/// Judges outputs for one program.
struct Judge<'a> {
    budget: &'a Budget<'a>,
    surroundings: &'a Surroundings,
    globals: &'a Globals,
    program: FuncId,
    original: Original<'a>,
}

impl<'a> Judge<'a> {
    fn new(
        budget: &'a Budget<'a>,
        surroundings: &'a Surroundings,
        globals: &'a Globals,
        program: FuncId,
        original: &'a Program<'a>,
    ) -> Judge<'a> {
        let options = budget.replacer.optimizer.options;
        let original = Original::new(original, options.target);
        let original =
            if options.level == Level::Fast { original.allowing_growth() } else { original };
        Judge { budget, surroundings, globals, program, original }
    }

    /// Whether `output` passes a limit that holds for all of the code, and not only for what the walk reaches.
    fn outgrows(&self, output: &Object) -> bool {
        let Replacer { object: base, optimizer, .. } = &self.budget.replacer;
        let needs = |object: &Object| {
            let stack =
                Stacks::new(self.globals, optimizer.options.target).of(object, self.program);
            let functions = object.reachable_functions(self.program).into_iter();
            let slots = functions.map(|id| object.functions[id].code.slots.len()).sum();
            [
                stack.frame + stack.callees,
                stack.before_tail_call.map_or(0, |bytes| stack.frame + bytes),
                slots,
            ]
        };
        let (after, limits) =
            (needs(output), [STACK_BYTES, TAIL_CALLER_BYTES, MAX_PROCESSED as usize / 2]);
        (0..limits.len()).any(|it| after[it] > limits[it] && after[it] > needs(base)[it])
    }

    /// What speaks against `output`, which has the plans at `sites`.
    fn objection(&mut self, output: &Object, sites: &BTreeSet<Site>) -> Option<Obstacle> {
        let plans = sites.iter().map(|&site| self.budget.replacer.plan(site));
        let growing = Vec::from_iter(plans.filter(|plan| plan.price >= Price::ManySlots));
        let is_unmeasured = |original: &Original| {
            !growing.is_empty() && original.was_cut_short()
                || growing.iter().any(|plan| plan.may_repeat) && original.may_loop_longer()
        };
        if self.outgrows(output) {
            return Some(Obstacle::NoRoom);
        } else if is_unmeasured(&self.original) {
            return Some(Obstacle::VerifierWork);
        }
        match self.original.objection(&Program::link(output, self.surroundings, self.program)) {
            Some(Objection { conditions, .. }) if !conditions.privileged => {
                Some(Obstacle::Privilege)
            }
            Some(Objection { failure: Some(_), .. }) => Some(Obstacle::Rejection),
            Some(_) => Some(Obstacle::VerifierWork),
            None => is_unmeasured(&self.original).then_some(Obstacle::VerifierWork),
        }
    }

    /// The plans that the program must go without. `output` has them all.
    fn give_up(
        &mut self,
        output: &Object,
        mut trials: usize,
    ) -> Result<Vec<(Site, Obstacle)>, Error> {
        let replacer = &self.budget.replacer;
        let members = BTreeSet::from_iter(replacer.object.reachable_functions(self.program));
        let mut sites =
            Vec::from_iter(self.budget.sites.iter().copied().filter(|it| members.contains(&it.0)));
        let Some(obstacle) = (!sites.is_empty())
            .then(|| self.objection(output, &sites.iter().copied().collect()))
            .flatten()
        else {
            return Ok(Vec::new());
        };
        let price = |site: &Site| replacer.plan(*site).price;
        sites.sort_by_key(|site| (price(site), replacer.plan(*site).may_repeat));
        let (mut parts, mut given_up) = (VecDeque::new(), Vec::new());
        let mut refuse = |part: &[Site],
                          obstacle,
                          parts: &mut VecDeque<(Vec<Site>, Obstacle)>,
                          may_split: bool| {
            let cheap = part.partition_point(|site| price(site) < price(&part[part.len() - 1]));
            let (first, second) = part.split_at(if cheap > 0 { cheap } else { part.len() / 2 });
            match may_split && part.len() > 1 {
                true => parts.extend([first, second].map(|half| (half.to_vec(), obstacle))),
                false => given_up.extend(part.iter().map(|&site| (site, obstacle))),
            }
        };
        refuse(&sites, obstacle, &mut parts, true);
        let (mut taken, mut object) = (BTreeSet::new(), replacer.object.clone());
        while let Some((part, obstacle)) = parts.pop_front() {
            let Some(fewer) = trials.checked_sub(1) else {
                refuse(&part, obstacle, &mut parts, false);
                continue;
            };
            trials = fewer;
            let tried = BTreeSet::from_iter(taken.iter().chain(&part).copied());
            let (mut earlier, mut obstacle) = (Vec::new(), None);
            for id in BTreeSet::from_iter(part.iter().map(|site| site.0)) {
                match replacer.rewrite(id, &tried, None)? {
                    Some((code, _)) => {
                        earlier.push((id, std::mem::replace(&mut object.functions[id].code, code)))
                    }
                    None => obstacle = Some(Obstacle::Shape),
                }
            }
            let Some(obstacle) = obstacle.or_else(|| self.objection(&object, &tried)) else {
                taken = tried;
                continue;
            };
            earlier.into_iter().for_each(|(id, code)| object.functions[id].code = code);
            refuse(&part, obstacle, &mut parts, true);
        }
        Ok(given_up)
    }
}

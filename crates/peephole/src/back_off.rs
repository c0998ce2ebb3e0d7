//! Walks each program that has changed as verifiers would, and gives up rewrites until none fares worse.
//!
//! It looks for the least to give up: one pass in one function, then in all of the program's, then
//! more passes, and at last all.

use std::collections::{HashMap, HashSet};

use ebpf_ir::{FuncId, Function, Object};
use ebpf_opt_walk::{Objection, Original, Program, Surroundings};

use crate::function::Optimizer;
use crate::passes::{Body, PASSES};
use crate::pipeline::PassSet;
use crate::rounds::{Attempt, Restrictions};
use crate::tally::Tally;
use crate::{BackOff, Error, parallel};

/// The passes that change where paths meet, or what is known there, from the likeliest to cost pruning.
const SUSPECTS: [&str; 15] = [
    "block-layout",
    "hoist",
    "narrow",
    "branches",
    "coalesce",
    "reuse",
    "seam-search",
    "seam-tests",
    "seam-reuse",
    "test-bits",
    "thread-jumps",
    "share-edges",
    "merge-tails",
    "copies",
    "immediate-stores",
];

/// The work that the search for one program may take, counted in instructions walked.
const SEARCH_BUDGET: u64 = 4_000_000;
/// Optimizing a slot takes about as long as walking this many instructions.
const WORK_PER_SLOT: u64 = 30;
/// How many functions of a program are tried alone.
const FUNCTIONS_TRIED: usize = 4;

/// What to give up for one program.
struct Remedy {
    objection: Objection,
    functions: Vec<FuncId>,
    skipped: PassSet,
    /// The program without those passes, if it stands alone and the walk has taken it so.
    cured: Option<(Function, Option<Tally>)>,
}

struct Review<'a> {
    optimizer: &'a Optimizer<'a>,
    original: &'a Object,
    surroundings: &'a Surroundings,
    attempt: &'a Attempt,
    restrictions: &'a Restrictions,
}

impl Optimizer<'_> {
    /// Replaces `attempt` with one to which the walk does not object, and adds what that took to `restrictions`.
    pub fn back_off(
        &self,
        original: &Object,
        attempt: &mut Attempt,
        restrictions: &mut Restrictions,
    ) -> Result<Vec<BackOff>, Error> {
        if attempt.work.is_empty() {
            return Ok(Vec::new());
        }
        let surroundings = Surroundings::new(original);
        let members: HashMap<FuncId, Vec<FuncId>> =
            original.programs().map(|id| (id, original.reachable_functions(id))).collect();
        let slots = |program: FuncId| {
            members[&program].iter().map(|&id| original.functions[id].code.slots.len()).sum()
        };
        let (mut due, mut back_offs) = (Vec::from_iter(original.programs()), Vec::<BackOff>::new());
        // A remedy changes functions that other programs share. Each program gets one search, and is then left whole.
        loop {
            due.retain(|program| members[program].iter().any(|id| attempt.work.contains_key(id)));
            due.retain(|&id| {
                !self.options.unwalked.iter().any(|it| *it == original.function_name(id))
            });
            let searched: HashSet<FuncId> =
                back_offs.iter().map(|back_off| back_off.program).collect();
            let review = Review {
                optimizer: self,
                original,
                surroundings: &surroundings,
                attempt,
                restrictions,
            };
            let remedy =
                |program| review.remedy(program, &members[&program], !searched.contains(&program));
            let mut remedies = Vec::new();
            for (program, remedy) in parallel::by_size(due, slots, true, remedy) {
                remedies.extend(remedy?.map(|remedy| (program, remedy)));
            }
            if remedies.is_empty() {
                return Ok(back_offs);
            }
            let mut is_cured = true;
            for (program, Remedy { objection, functions, skipped, cured }) in remedies {
                is_cured &= cured.is_some();
                if let Some((function, work)) = cured {
                    attempt.object.functions[program] = function;
                    attempt.work.remove(&program);
                    attempt.work.extend(work.map(|work| (program, work)));
                }
                restrictions.add(functions.iter().copied(), skipped);
                let skipped = (skipped != PassSet::ALL)
                    .then(|| skipped.passes().map(|(_, pass)| pass.name).collect());
                back_offs.retain(|earlier| earlier.program != program);
                back_offs.push(BackOff { program, objection, functions, skipped });
            }
            if is_cured {
                return Ok(back_offs);
            }
            let earlier = std::mem::replace(attempt, self.settle(original, restrictions)?).object;
            let has_changed =
                |id: &FuncId| earlier.functions.get(*id) != attempt.object.functions.get(*id);
            due = original
                .programs()
                .filter(|program| members[program].iter().any(has_changed))
                .collect();
        }
    }
}

impl Review<'_> {
    /// `members` are the program's functions in the original.
    fn remedy(
        &self,
        program: FuncId,
        members: &[FuncId],
        may_search: bool,
    ) -> Result<Option<Remedy>, Error> {
        let link = |object: &Object| Program::link(object, self.surroundings, program);
        let linked = link(self.original);
        let mut original = Original::new(&linked, self.optimizer.options.target);
        let Some(objection) = original.objection(&link(&self.attempt.object)) else {
            return Ok(None);
        };

        let size = |id: &FuncId| self.original.functions[*id].code.slots.len() as u64;
        let mut changed =
            Vec::from_iter(members.iter().copied().filter(|id| self.attempt.work.contains_key(id)));
        changed.sort_by_key(|id| std::cmp::Reverse(size(id)));
        let fired =
            PassSet(changed.iter().fold(0, |passes, id| passes | self.attempt.fired(*id).0));
        let mut alone = self.restrictions.clone();
        let own: HashSet<&FuncId> = members.iter().collect();
        alone.add(
            self.original.functions.iter().map(|(id, _)| id).filter(|id| !own.contains(id)),
            PassSet::ALL,
        );
        let mut cure = |functions: &[FuncId], skipped: PassSet| -> Result<Option<Attempt>, Error> {
            let mut restrictions = alone.clone();
            restrictions.add(functions.iter().copied(), skipped);
            let trial = self.optimizer.settle(self.original, &restrictions)?;
            Ok(original.objection(&link(&trial.object)).is_none().then_some(trial))
        };

        let work =
            objection.processed_before + members.iter().map(size).sum::<u64>() * WORK_PER_SLOT;
        let trials = if may_search { (SEARCH_BUDGET / work.max(1)) as usize } else { 0 };
        let mut remedy =
            Remedy { objection, functions: members.to_vec(), skipped: PassSet::ALL, cured: None };
        for skipped in candidates(fired, trials) {
            if let Some(mut trial) = cure(&changed, skipped)? {
                remedy.cured = (members.len() == 1).then(|| {
                    (trial.object.functions[program].clone(), trial.work.remove(&program))
                });
                (remedy.functions, remedy.skipped) = (changed.clone(), skipped);
                break;
            }
        }
        for id in changed.iter().take(FUNCTIONS_TRIED.min(trials)).filter(|_| changed.len() > 1) {
            if cure(&[*id], remedy.skipped)?.is_some() {
                remedy.functions = vec![*id];
                break;
            }
        }
        Ok(Some(remedy))
    }
}

/// At most `trials` sets of passes to go without, from the least.
fn candidates(fired: PassSet, trials: usize) -> Vec<PassSet> {
    let rank = |pass: usize| SUSPECTS.iter().position(|&name| name == PASSES[pass].name);
    let mut singles = Vec::from_iter(fired.passes().map(|(index, _)| index));
    singles.sort_by_key(|&pass| rank(pass).unwrap_or(usize::MAX));
    let is_idle_seam =
        |pass: usize| matches!(PASSES[pass].body, Body::Seams(_)) && !fired.contains(pass);
    let groups = [
        PassSet::of(|pass| rank(pass).is_some_and(|rank| rank < 4)),
        PassSet::of(|pass| rank(pass).is_some() && !is_idle_seam(pass)),
        PassSet::of(|pass| rank(pass).is_some() || !matches!(PASSES[pass].body, Body::Backward(_))),
    ];
    let singles = singles
        .into_iter()
        .map(|pass| PassSet(1 << pass))
        .take(trials.saturating_sub(groups.len()));
    let mut candidates = Vec::from_iter(singles.chain(groups).take(trials));
    candidates.retain(|passes| passes.0 & fired.0 != 0);
    candidates
}

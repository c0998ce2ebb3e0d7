//! Looks for the rewrites that make one program fit.
//!
//! A fault of one instruction is mended where it is met, and the walk goes on to the next. For too much
//! work or stack, each remedy is tried alone first, and then the most promising ones are built upon.

use std::collections::BTreeSet;

use ebpf_opt_walk::Fault;

use crate::attempt::Attempt;
use crate::case::{Case, Settings};
use crate::judge::{Identity, Judge, Trouble};
use crate::remedies::{Body, REMEDIES, Remedy};
use crate::truth::Analysis;

/// How many faults of single instructions are mended in a row.
const MAX_MENDS: usize = 1000;
/// How many remedies against work or stack are built upon each other, and how many are followed at each step.
const MAX_DEPTH: usize = 16;
const BEAM: usize = 2;

/// How far an attempt has got.
pub(crate) struct Outcome {
    pub attempt: Attempt,
    /// The verifier's work, or what stands in the way.
    pub verdict: Result<u64, Trouble>,
}

pub(crate) struct Search<'a> {
    pub judge: &'a Judge,
    pub settings: &'a Settings,
}

/// Credits the steps that an attempt has beyond `before` to a remedy.
fn credited(mut attempt: Attempt, before: &Attempt, remedy: &Remedy) -> Attempt {
    attempt.steps[before.steps.len()..].iter_mut().for_each(|step| step.remedy = remedy.name);
    attempt
}

impl Search<'_> {
    /// Mends what a kernel refuses before it walks.
    pub fn upfront(&self, mut attempt: Attempt) -> Attempt {
        for remedy in REMEDIES {
            let Body::Upfront(run) = remedy.body else { continue };
            let analysis = Analysis::new(&attempt.object, self.judge.program, &attempt.private);
            if let Some(mended) = run(&attempt, &analysis, self.settings, self.judge.program) {
                attempt = credited(mended, &attempt, remedy);
            }
        }
        attempt
    }

    pub fn assess(&self, attempt: Attempt) -> Outcome {
        Outcome { verdict: self.judge.assess(&attempt.object), attempt }
    }

    /// Shows `take` each rewrite that is proposed against a trouble, until it has had enough.
    pub fn propose(
        &self,
        attempt: &Attempt,
        trouble: &Trouble,
        mut take: impl FnMut(&Remedy, usize, Attempt) -> bool,
    ) {
        let analysis = Analysis::new(&attempt.object, self.judge.program, &attempt.private);
        let case = Case::new(attempt, trouble, self.settings, self.judge, &analysis);
        for remedy in REMEDIES {
            let Body::Against(faults, propose) = remedy.body else { continue };
            let proposals = if faults.contains(&trouble.fault) && self.judge.has_fuel() {
                propose(&case)
            } else {
                Vec::new()
            };
            for (number, proposal) in proposals.into_iter().enumerate() {
                if take(remedy, number, credited(proposal, attempt, remedy))
                    || !self.judge.has_fuel()
                {
                    return;
                }
            }
        }
    }

    /// Mends faults of single instructions, until none is left or one cannot be mended.
    fn mend(&self, mut outcome: Outcome) -> Outcome {
        let mut tried = BTreeSet::<(Identity, Fault, &str, usize)>::new();
        for _ in 0..MAX_MENDS {
            let Some(trouble) = outcome.verdict.as_ref().err().filter(|it| it.is_local()) else {
                break;
            };
            let (identity, mut best) =
                (trouble.identity(&outcome.attempt.object), None::<(u64, _, Outcome)>);
            self.propose(&outcome.attempt, trouble, |remedy, number, proposal| {
                let key = (identity, trouble.fault, remedy.name, number);
                if tried.contains(&key) {
                    return false;
                }
                let next = self.assess(proposal);
                let progress = match &next.verdict {
                    // Inlining mends nothing by itself.
                    Err(_) if remedy.name == "inline" => Some(0),
                    Err(new) if new.is_local() => (new.identity(&next.attempt.object) != identity
                        && (new.processed >= trouble.processed
                            || new.conditions != trouble.conditions))
                        .then_some(1),
                    _ => Some(2),
                };
                let is_better =
                    progress.filter(|&progress| best.as_ref().is_none_or(|best| progress > best.0));
                best = is_better.map(|progress| (progress, key, next)).or(best.take());
                progress > Some(0)
            });
            let Some((_, key, next)) = best else { break };
            tried.insert(key);
            outcome = next;
        }
        outcome
    }

    /// The attempt that fits, or else the one that shows best what stands in the way.
    pub fn solve(&self, outcome: Outcome) -> Outcome {
        self.descend(self.mend(outcome), MAX_DEPTH)
    }

    fn descend(&self, outcome: Outcome, depth: usize) -> Outcome {
        let Some(trouble) = outcome.verdict.as_ref().err().filter(|it| !it.is_local() && depth > 0)
        else {
            return outcome;
        };
        let (mut open, mut solved, mut suspect) = (Vec::new(), None, None);
        self.propose(&outcome.attempt, trouble, |remedy, _, proposal| {
            let next = self.mend(self.assess(proposal));
            match &next.verdict {
                Ok(_) => solved = Some(next),
                // Once a loop is verified for all its rounds, a fault shows that the walk had not come to.
                Err(new) if new.fault == Fault::OutOfBounds && !trouble.is_complete && matches!(remedy.name, "may-goto" | "callback") => {
                    suspect.get_or_insert(next);
                }
                Err(new) => open.extend(promise(trouble, new, remedy).map(|rank| (rank, next))),
            }
            solved.is_some()
        });
        open.sort_by_key(|it| it.0);
        let mut others = open.into_iter().take(BEAM).map(|it| self.descend(it.1, depth - 1));
        let mut best = suspect.unwrap_or(outcome);
        solved
            .or_else(|| {
                others.find_map(|other| match (&other.verdict, &best.verdict) {
                    (Ok(_), _) => Some(other),
                    (Err(new), Err(old)) => {
                        if new.is_complete
                            && new.fault == Fault::TooMuchWork
                            && (!old.is_complete || new.processed < old.processed)
                        {
                            best = other;
                        }
                        None
                    }
                    _ => None,
                })
            })
            .unwrap_or(best)
    }
}

/// Ranks an attempt that does not fit yet, from the best, unless it has brought nothing.
fn promise(old: &Trouble, new: &Trouble, remedy: &Remedy) -> Option<(u8, u64)> {
    let bytes =
        |trouble: &Trouble| trouble.deepest_chain.iter().map(|it| u64::from(it.1)).sum::<u64>();
    match (old.fault.ends_walk(), new.fault.ends_walk()) {
        _ if new.is_local() => None,
        (true, true) if new.conditions.kernel > old.conditions.kernel && new.is_complete => {
            Some((0, new.processed))
        }
        (true, true) if new.is_complete => (!old.is_complete
            || new.processed < old.processed - old.processed / 16)
            .then_some((0, new.processed)),
        (true, true) if old.is_complete => None,
        // Nothing shows how far the limit is. A loop that is verified once is the likelier step.
        (true, true) => Some((if matches!(remedy.name, "converge" | "inline") { 3 } else { 2 }, 0)),
        (true, false) => Some((1, bytes(new))),
        (false, true) => Some((1, 0)),
        // A walk stops at the first access below a frame's limit, and has not seen the rest by then.
        (false, false) => (bytes(new) < bytes(old)
            || new.fault != old.fault
            || new.site.function != old.site.function
            || new.processed > old.processed)
            .then_some((0, bytes(new))),
    }
}

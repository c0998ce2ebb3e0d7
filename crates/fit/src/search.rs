//! Looks for the rewrites that make one program fit.
//!
//! A fault of one instruction is mended where it is met, and the walk goes on to the next. For too much
//! work or stack, each remedy is tried alone first, and then the most promising ones are built upon.

use std::collections::BTreeSet;

use ebpf_ir::series::Ability;
use ebpf_ir::{KernelVersion, Target};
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
const WITH_MAY_GOTO: KernelVersion = KernelVersion::new(6, 12);

/// How far an attempt has got.
pub(crate) struct Outcome {
    pub attempt: Attempt,
    /// The verifier's work, or what stands in the way.
    pub verdict: Result<u64, Trouble>,
    /// The limit that the walk ran into first, if this trouble showed only once that was out of the way.
    pub behind: Option<Fault>,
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
        Outcome { verdict: self.judge.assess(&attempt.object), attempt, behind: None }
    }

    /// Shows `take` each rewrite that is proposed against a trouble, until it has had enough.
    pub fn propose(
        &self,
        attempt: &Attempt,
        trouble: &Trouble,
        take: impl FnMut(&Remedy, usize, Attempt) -> bool,
    ) {
        self.propose_by(|_| true, attempt, trouble, take);
    }

    fn propose_by(
        &self,
        is_wanted: fn(&Remedy) -> bool,
        attempt: &Attempt,
        trouble: &Trouble,
        mut take: impl FnMut(&Remedy, usize, Attempt) -> bool,
    ) {
        let analysis = Analysis::new(&attempt.object, self.judge.program, &attempt.private);
        let case = Case::new(attempt, trouble, self.settings, self.judge, &analysis);
        for remedy in REMEDIES.iter().filter(|it| is_wanted(it)) {
            let Body::Against(faults, propose) = remedy.body else { continue };
            let proposals = if faults.contains(&trouble.fault) && self.judge.has_fuel() {
                propose(&case)
            } else {
                Vec::new()
            };
            self.judge.charge(&analysis);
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
        let (mut tried, mut unbounded) = (BTreeSet::<(Identity, Fault, &str, usize)>::new(), None);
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
            let before = std::mem::replace(&mut outcome, next);
            if (key.1, key.2) == (Fault::UnboundedIndex, "pointer-bits") {
                unbounded = Some(before);
            }
        }
        // A pointer that was made a number for an index's sake, to no avail, is not what is wrong.
        unbounded
            .filter(|_| outcome.verdict.as_ref().is_err_and(|it| it.fault == Fault::NotAPointer))
            .unwrap_or(outcome)
    }

    /// Less can be proven within a callback than within the loop that it was. So this hides what a loop
    /// carries, and mends what that brings to light as for a kernel with `may_goto`, which then goes again.
    fn mended_in_place(&self, attempt: &Attempt, trouble: &Trouble) -> Option<Attempt> {
        let settings = Settings {
            target: Target { kernel: WITH_MAY_GOTO, ..self.settings.target },
            ..self.settings.clone()
        };
        let judge = self.judge.for_target(settings.target);
        let (search, mut mended) = (Search { judge: &judge, settings: &settings }, None);
        search.propose_by(
            |remedy| remedy.name == "may-goto",
            attempt,
            trouble,
            |_, _, proposal| {
                mended = Some(search.mend(search.assess(proposal)))
                    .filter(|it| it.verdict.as_ref().err().is_none_or(|it| !it.is_local()));
                mended.is_some()
            },
        );
        self.judge.settle_with(&judge);
        let mut mended = mended?.attempt;
        mended.steps.remove(attempt.steps.len());
        let steps = mended.steps.clone();
        Some(Attempt { steps, ..self.upfront(mended) })
    }

    fn moved_to_callback(&self, attempt: Attempt) -> Option<Outcome> {
        let plain = self.assess(attempt);
        let (trouble, mut moved) = (plain.verdict.as_ref().err()?, None);
        self.propose_by(
            |remedy| remedy.name == "callback",
            &plain.attempt,
            trouble,
            |_, _, proposal| {
                moved = Some(self.mend(self.assess(proposal)))
                    .filter(|it| it.verdict.as_ref().err().is_none_or(|it| !it.is_local()));
                moved.is_some()
            },
        );
        moved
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
                Err(new)
                    if is_unsafe(new.fault)
                        && !trouble.is_complete
                        && matches!(remedy.name, "may-goto" | "callback") =>
                {
                    suspect.get_or_insert(Outcome { behind: Some(trouble.fault), ..next });
                }
                Err(new) => {
                    // Against the stack, each change must be worth a stack word.
                    let steps = 8 * (next.attempt.steps.len() - outcome.attempt.steps.len()) as u64;
                    let steps = if new.fault.ends_walk() { 0 } else { steps };
                    open.extend(
                        promise(trouble, new, remedy)
                            .map(|(class, left)| ((class, left + steps), next)),
                    );
                }
            }
            solved.is_some()
        });
        if solved.is_none() && suspect.is_some() && !self.settings.target.has(Ability::MayGoto) {
            // What is mended in place was no fault of the program's, whether or not the loop can then move.
            if let Some(mended) = self.mended_in_place(&outcome.attempt, trouble) {
                suspect = None;
                open.extend(self.moved_to_callback(mended).map(|next| ((0, 0), next)));
            }
        }
        open.sort_by_key(|it| it.0);
        let mut others = open.into_iter().take(BEAM).map(|it| self.descend(it.1, depth - 1));
        let mut best = suspect.unwrap_or(outcome);
        solved
            .or_else(|| {
                others.find_map(|other| match (&other.verdict, &best.verdict) {
                    (Ok(_), _) => Some(other),
                    (Err(new), Err(old)) => {
                        let is_less = new.is_complete
                            && new.fault == Fault::TooMuchWork
                            && (!old.is_complete || new.processed < old.processed);
                        if best.behind.is_none() && (is_less || other.behind.is_some()) {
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

fn is_unsafe(fault: Fault) -> bool {
    use Fault::*;
    matches!(
        fault,
        OutOfBounds
            | UnboundedIndex
            | UnboundedSize
            | UncheckedNull
            | NotAPointer
            | UncheckedPacket
    )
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
            || remedy.name == "scratch-map"
            || new.fault != old.fault
            || new.site.function != old.site.function
            || new.site.slot > 0 && new.processed > old.processed)
            .then_some((0, bytes(new))),
    }
}

//! Whether a rewritten program fares worse in some verifier than its original.

use ebpf_ir::series::Series;
use ebpf_ir::{KernelVersion, ProgramType, Target};
use rustc_hash::FxHashSet as HashSet;

use crate::walker::Walker;
use crate::{Conditions, Failure, Fault, MAX_PROCESSED, Program, Walk};

/// The series with long-term support whose verifiers the walk is tested against.
const SERIES: [KernelVersion; 4] = [
    KernelVersion::new(5, 10),
    KernelVersion::new(6, 1),
    KernelVersion::new(6, 12),
    KernelVersion::new(6, 18),
];

/// The last series that is known to reject what the one before it takes.
const LAST_STRICTER: KernelVersion = KernelVersion::new(6, 12);

/// A walk with unknown settings stands for many real loads, and may go where none does. It is cut short here.
const ANY_SETTINGS_BUDGET: u64 = 200_000;

/// Without privilege, or with unknown settings, the walk of a loop may never end. An original that
/// costs this many times more than as root is taken not to load that way.
const GROWTH_FOLLOWED: u64 = 32;

/// The fewest instructions that one of two walks processes before the other has its turn.
const TURN: u64 = 64;

/// The kernels to walk for a target: its own, and each later series that differs.
pub fn kernels(target: Target) -> Vec<KernelVersion> {
    let mut kernels = vec![target.kernel];
    kernels.extend(SERIES.into_iter().filter(|&kernel| kernel > target.kernel));
    kernels.dedup_by_key(|kernel| Series::new(*kernel));
    kernels
}

/// Each way to load `program` that `target` allows, from root's load of the object as it is.
pub(crate) fn loads(program: &Program, target: Target) -> Vec<Conditions> {
    let is_privileged =
        target.privileged || program.program_type().is_some_and(ProgramType::needs_perfmon);
    let mut loads = Vec::new();
    for any_settings in [false, true] {
        for privileged in [true, false].into_iter().filter(|&it| it || !is_privileged) {
            let budget = if any_settings { ANY_SETTINGS_BUDGET } else { MAX_PROCESSED };
            // An original that fails may do so only in our model, so the walk goes on.
            loads.extend(kernels(target).into_iter().map(|kernel| Conditions {
                privileged,
                any_settings,
                keeps_going: true,
                budget,
                ..Conditions::new(kernel)
            }));
        }
    }
    loads
}

/// How far to follow an original that costs root about `plain_cost`.
pub(crate) fn growth_budget(plain_cost: u64, conditions: Conditions) -> u64 {
    match conditions.is_plain() || conditions.privileged && conditions.may_grow {
        true => conditions.budget,
        false => conditions.budget.min(plain_cost * GROWTH_FOLLOWED),
    }
}

/// How a rewritten program fares worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Objection {
    /// The load in which it does.
    pub conditions: Conditions,
    /// What the original costs there.
    pub processed_before: u64,
    /// What the original does not fail with, or at fewer places. `None` means that it costs too much more.
    pub failure: Option<Failure>,
}

/// An original program, with its walks as far as they have been needed.
pub struct Original<'a> {
    program: &'a Program<'a>,
    /// The most that root's load of it as it is has been seen to cost.
    plain_cost: u64,
    may_loop_longer: bool,
    /// The one that objected last comes first.
    loads: Vec<(Conditions, Option<Walker<'a>>)>,
}

/// What even the shortest program may grow by, if any may.
const MIN_GROWTH: u64 = 200;

/// The most that an output may cost. Checkpoints fall where they happen to, so small changes are noise.
fn allowance(before: u64, conditions: Conditions) -> u64 {
    let slack = if conditions.any_settings { before / 2 + 200 } else { before / 16 + 32 };
    // Near the limit nothing is given away, since the walk is only an estimate.
    let usual = before + slack.min(MAX_PROCESSED.saturating_sub(before) / 16);
    let grown = (before + before.max(MIN_GROWTH)).min(MAX_PROCESSED * 3 / 4);
    if conditions.may_grow { usual.max(grown) } else { usual }
}

impl<'a> Original<'a> {
    /// Prepares to judge rewrites of `program` for every load that `target` allows.
    pub fn new(program: &'a Program<'a>, target: Target) -> Original<'a> {
        let mut loads = Vec::from_iter(loads(program, target).into_iter().map(|load| (load, None)));
        // Without privilege the newer kernels come first, since their refusal settles the older ones'.
        loads.sort_by_key(|(load, _)| {
            (load.any_settings, !load.privileged, !load.privileged && load.kernel < LAST_STRICTER)
        });
        Original { program, plain_cost: program.slots(), may_loop_longer: false, loads }
    }

    /// Lets outputs cost twice as much, as long as that is well below the limit.
    pub fn allowing_growth(mut self) -> Original<'a> {
        for (load, _) in &mut self.loads {
            (load.may_grow, load.budget) = (true, MAX_PROCESSED);
        }
        self
    }

    /// Whether some settings may cost the original more than was followed, so that growth went unmeasured there.
    pub fn was_cut_short(&self) -> bool {
        let loads = self.loads.iter().filter(|(load, _)| load.privileged && load.any_settings);
        let mut walkers = loads.filter_map(|(_, walker)| walker.as_ref());
        walkers.any(|walker| walker.outcome.failures.iter().any(|it| it.fault.ends_walk()))
    }

    /// Whether settings may send the verifier round a loop more often than was followed.
    pub fn may_loop_longer(&self) -> bool {
        self.may_loop_longer
    }

    /// The first load in which `output` fares worse, if there is one.
    pub fn objection(&mut self, output: &Program) -> Option<Objection> {
        let (mut reads_settings, mut was_simple) = (None, false);
        for index in 0..self.loads.len() {
            let conditions = self.loads[index].0;
            // From 6.12 on, verifiers only take more, and differ little on code that is walked about once.
            let is_settled = std::mem::take(&mut was_simple) && conditions.kernel > LAST_STRICTER;
            if is_settled
                || conditions.any_settings && reads_settings == Some(false)
                || self.is_refused(conditions)
            {
                continue;
            }
            let mut after = output.start(Conditions { budget: MAX_PROCESSED, ..conditions });
            after.run_until(allowance(output.slots(), conditions));
            let Walk { ref failures, processed, reached, .. } = after.outcome;
            // An output that is walked about once cannot be dearer, which spares most walks of the original.
            let is_simple = failures.is_empty() && processed <= allowance(reached, conditions);
            if after.is_over && is_simple && !conditions.may_grow {
                was_simple = conditions.kernel >= LAST_STRICTER;
            } else {
                let before = self.loads[index].1.get_or_insert_with(|| {
                    let budget = growth_budget(self.plain_cost, conditions);
                    self.program.start(Conditions { budget, ..conditions })
                });
                let objection = compare(before, &mut after);
                if conditions.is_plain() {
                    self.plain_cost = self.plain_cost.max(before.processed);
                }
                if objection.is_some() {
                    self.loads[..=index].rotate_right(1);
                    return objection;
                }
            }
            self.may_loop_longer |= after.outcome.repeats_setting_test;
            // A walk that was cut short may not have come to a setting yet.
            let may_read = after.outcome.reads_settings || conditions.is_plain() && !after.is_over;
            reads_settings = Some(reads_settings == Some(true) || may_read);
        }
        None
    }

    /// Whether the original is known to need more privilege than this load has. A loader is taken to
    /// have the privilege that the object needs with its own settings.
    fn is_refused(&self, conditions: Conditions) -> bool {
        self.loads.iter().any(|(other, walker)| {
            other.kernel >= conditions.kernel
                && !(other.privileged || conditions.privileged)
                && (conditions.any_settings || !other.any_settings)
                && walker.as_ref().is_some_and(Walker::is_refused)
        })
    }
}

/// Walks both by turns, since either may go on long after the other has settled the matter.
fn compare(before: &mut Walker, after: &mut Walker) -> Option<Objection> {
    let conditions = before.conditions;
    let is_dearer =
        |before: &Walker, after: &Walker| after.processed > allowance(before.processed, conditions);
    let objection = |before: &Walker, failure| {
        Some(Objection { conditions, processed_before: before.processed, failure })
    };
    loop {
        let failure = loop {
            let failure = new_failure(&before.outcome, &after.outcome);
            // Other loads than root's often run out of budget, and only the original need show that.
            let goes_first = !conditions.is_plain() && after.processed > conditions.budget / 8;
            let is_behind = goes_first && !after.is_over
                || is_dearer(before, after)
                || after.is_over && failure.is_some();
            if before.is_over || !is_behind {
                break failure;
            }
            before.run_until(before.processed + before.processed / 32 + TURN);
        };
        let limit = allowance(before.processed, conditions);
        match before.outcome.failures.last().filter(|_| before.is_over) {
            _ if before.is_refused() => return None,
            // The output would come to code that the original was not followed into.
            Some(last) if last.fault.ends_walk() && !conditions.is_plain() => return None,
            Some(last) if last.fault.ends_walk() => {
                after.run_until(limit);
                let failure = new_failure(&before.outcome, &after.outcome);
                // Where states are widened, a kernel's may converge though ours do not. The output
                // must then show that it is no worse, by coming to an end.
                let is_unsure = before.has_widened && !after.has_ended();
                return match failure.filter(|failure| !failure.fault.ends_walk()) {
                    None if !is_unsure => None,
                    failure => objection(before, failure),
                };
            }
            _ if before.is_over && (failure.is_some() || is_dearer(before, after)) => {
                return objection(before, failure.filter(|it| it.fault != Fault::TooMuchWork));
            }
            _ if after.is_over => return None,
            _ if before.is_over => after.run_until(limit + 1),
            _ => after.run_until(after.processed + after.processed / 4 + TURN),
        }
    }
}

/// A fault that `after` has at more instructions than `before`. One that is the model's own thus hides no other.
fn new_failure(before: &Walk, after: &Walk) -> Option<Failure> {
    let places = |walk: &Walk, fault| {
        let failures = walk.failures.iter().filter(|failure| failure.fault == fault);
        HashSet::from_iter(failures.map(|failure| failure.site)).len()
    };
    let mut seen = HashSet::default();
    let mut firsts = after.failures.iter().copied().filter(|failure| seen.insert(failure.fault));
    firsts.find(|failure| places(after, failure.fault) > places(before, failure.fault))
}

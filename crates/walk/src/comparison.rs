//! Whether a rewritten program fares worse in some verifier than its original.

use ebpf_ir::series::Series;
use ebpf_ir::{KernelVersion, ProgramType, Target};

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
            // An original that fails may do so only in our model, so a privileged walk goes on. Without
            // privilege most programs do fail, and then nothing is promised.
            loads.extend(kernels(target).into_iter().map(|kernel| Conditions {
                privileged,
                any_settings,
                keeps_going: privileged,
                budget,
                ..Conditions::new(kernel)
            }));
        }
    }
    loads
}

/// How far to follow an original that costs root about `plain_cost`.
pub(crate) fn growth_budget(plain_cost: u64, conditions: Conditions) -> u64 {
    match conditions.is_plain() {
        true => conditions.budget,
        false => conditions.budget.min(plain_cost * GROWTH_FOLLOWED),
    }
}

/// Whether an original does not load, so that nothing is promised.
pub(crate) fn was_stopped(walk: &Walk, conditions: Conditions) -> bool {
    walk.failures.iter().any(|failure| match failure.fault {
        // Code for newer kernels may lie behind a test of the version.
        Fault::TooNew => !failure.is_doubtful,
        fault => fault.ends_walk() || !conditions.keeps_going,
    })
}

/// How a rewritten program fares worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Objection {
    /// The load in which it does.
    pub conditions: Conditions,
    /// What the original costs there.
    pub processed_before: u64,
    /// What the original does not fail with. `None` means that it costs too much more.
    pub failure: Option<Failure>,
}

/// An original program, with the walks of it that have been needed so far.
pub struct Original<'a> {
    program: Program<'a>,
    /// The most that root's load of it as it is has cost so far.
    plain_cost: u64,
    /// The one that objected last comes first.
    loads: Vec<(Conditions, Option<Walk>)>,
}

/// The most that an output may cost. Checkpoints fall where they happen to, so small changes are noise.
fn allowance(before: u64, conditions: Conditions) -> u64 {
    let slack = if conditions.any_settings { before / 2 + 200 } else { before / 16 + 32 };
    // Near the limit nothing is given away, since the walk is only an estimate.
    before + slack.min(MAX_PROCESSED.saturating_sub(before) / 16)
}

impl<'a> Original<'a> {
    /// Prepares to judge rewrites of `program` for every load that `target` allows.
    pub fn new(program: Program<'a>, target: Target) -> Original<'a> {
        let loads = loads(&program, target).into_iter().map(|load| (load, None)).collect();
        Original { program, plain_cost: 0, loads }
    }

    /// The first load in which `output` fares worse, if there is one.
    pub fn objection(&mut self, output: &Program) -> Option<Objection> {
        let (mut reads_settings, mut was_simple) = (None, false);
        for index in 0..self.loads.len() {
            let (conditions, before) = &mut self.loads[index];
            // From 6.12 on, verifiers only take more, and differ little on code that is walked about once.
            let is_settled = std::mem::take(&mut was_simple) && conditions.kernel > LAST_STRICTER;
            if is_settled || conditions.any_settings && reads_settings == Some(false) {
                continue;
            }
            let conditions = *conditions;
            let mut note = |walk: &Walk| {
                reads_settings = Some(reads_settings == Some(true) || walk.reads_settings);
            };
            // An output that is walked about once cannot be dearer, which spares most walks of the original.
            if before.is_none() {
                let budget = allowance(output.slots(), conditions);
                let after = output.walk(Conditions { budget, ..conditions });
                if after.failures.is_empty()
                    && after.processed <= allowance(after.reached, conditions)
                {
                    note(&after);
                    was_simple = conditions.kernel >= LAST_STRICTER;
                    continue;
                }
            }
            let before = before.get_or_insert_with(|| {
                let budget = growth_budget(self.plain_cost.max(self.program.slots()), conditions);
                let walk = self.program.walk(Conditions { budget, ..conditions });
                if conditions.is_plain() {
                    self.plain_cost = self.plain_cost.max(walk.processed);
                }
                walk
            });
            note(before);
            if let Some(objection) = compare(before, output, conditions) {
                self.loads[..=index].rotate_right(1);
                return Some(objection);
            }
        }
        None
    }
}

fn compare(before: &Walk, output: &Program, conditions: Conditions) -> Option<Objection> {
    if was_stopped(before, conditions) {
        return None;
    }
    let budget = allowance(before.processed, conditions);
    let is_new = |failure: &Failure| before.failures.iter().all(|old| old.fault != failure.fault);
    let failure =
        output.walk(Conditions { budget, ..conditions }).failures.into_iter().find(is_new)?;
    let failure = (failure.fault != Fault::TooMuchWork).then_some(failure);
    Some(Objection { conditions, processed_before: before.processed, failure })
}

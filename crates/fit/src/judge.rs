//! Asks the walk what the verifiers of the target and of later kernels make of a program.

use std::cell::Cell;

use ebpf_ir::{FuncId, LineId, Object, Target};
use ebpf_opt_walk::{
    Conditions, Fault, MAX_PROCESSED, Profile, Program, Site, Surroundings, Walk, kernels,
};

use crate::truth::Analysis;

/// The instructions that all walks for one program may process together.
const FUEL: u64 = 30 * MAX_PROCESSED;
/// Analysing an instruction takes about as long as walking this many.
const ANALYSIS_COST: u64 = 8;
/// A profile of this many instructions shows where the rest would go.
const PROFILED: u64 = 400_000;

/// What stands in the way of a program.
#[derive(Clone, Debug)]
pub(crate) struct Trouble {
    /// [`Fault::TooMuchWork`] also stands for more work than was allowed.
    pub fault: Fault,
    pub site: Site,
    pub conditions: Conditions,
    /// Whether the kernel may never come there.
    pub is_doubtful: bool,
    /// The instructions processed until then.
    pub processed: u64,
    /// Whether the walk came to its end.
    pub is_complete: bool,
    pub deepest_chain: Vec<(FuncId, u32)>,
}

/// Names an instruction in a way that outlasts changes to others.
pub(crate) type Identity = (Option<LineId>, usize);

impl Trouble {
    /// Whether it lies in one instruction, and not in the shape of the whole program.
    pub fn is_local(&self) -> bool {
        use Fault::*;
        !matches!(
            self.fault,
            TooMuchWork | TooManyBranches | StackTooDeep | StackAboveTailCall | CallsTooDeep
        )
    }

    pub fn line(&self, object: &Object) -> Option<LineId> {
        let slots = &object.functions[self.site.function].code.slots;
        slots.get(self.site.slot).or(slots.last())?.line
    }

    pub fn identity(&self, object: &Object) -> Identity {
        let (line, slots) = (self.line(object), &object.functions[self.site.function].code.slots);
        let Some(own) = slots.get(self.site.slot) else { return (line, 0) };
        let is_twin = |slot: &&ebpf_ir::Slot| slot.line == line && slot.raw == own.raw;
        (line, slots[self.site.slot + 1..].iter().filter(is_twin).count())
    }
}

pub(crate) struct Judge {
    pub program: FuncId,
    pub target: Target,
    /// The most instructions that may be processed.
    pub budget: u64,
    /// Whether the program must also load without `CAP_PERFMON`.
    pub is_strict: bool,
    fuel: Cell<u64>,
}

impl Judge {
    pub fn new(program: FuncId, target: Target, budget: u64) -> Judge {
        Judge { program, target, budget, is_strict: false, fuel: Cell::new(FUEL) }
    }

    /// A judge for another target, with what is left of the fuel.
    pub fn for_target(&self, target: Target) -> Judge {
        Judge { target, fuel: self.fuel.clone(), ..*self }
    }

    /// Takes over what that one has left.
    pub fn settle_with(&self, other: &Judge) {
        self.fuel.set(other.fuel.get());
    }

    pub fn has_fuel(&self) -> bool {
        self.fuel.get() > 0
    }

    /// Takes the time of an analysis from the fuel too.
    pub fn charge(&self, analysis: &Analysis) {
        self.fuel.set(self.fuel.get().saturating_sub(ANALYSIS_COST * analysis.take_steps()));
    }

    fn walk(&self, program: &Program, conditions: Conditions) -> Walk {
        let walk = program.walk(conditions);
        // Getting ready for a walk takes time too, and so does each stack word of a state.
        let stack: u64 = walk.deepest_chain.iter().map(|it| u64::from(it.1)).sum();
        self.fuel.set(
            self.fuel
                .get()
                .saturating_sub((walk.processed + 20 * walk.reached) * (256 + stack) / 256),
        );
        walk
    }

    /// The most work that any kernel has, or the first trouble.
    pub fn assess(&self, object: &Object) -> Result<u64, Trouble> {
        self.assess_within(object, self.budget, MAX_PROCESSED)
    }

    /// The same for another budget. No walk goes further than `limit`.
    pub fn assess_within(&self, object: &Object, budget: u64, limit: u64) -> Result<u64, Trouble> {
        let surroundings = Surroundings::new(object);
        let (program, mut most) = (Program::link(object, &surroundings, self.program), 0);
        for privileged in [true, false].into_iter().filter(|&it| it || self.is_strict) {
            for kernel in kernels(self.target) {
                let conditions =
                    Conditions { privileged, budget: limit, ..Conditions::new(kernel) };
                let walk = self.walk(&program, conditions);
                let is_complete = walk.failures.iter().all(|it| !it.fault.ends_walk());
                let failure = walk.rejection().or(walk
                    .failures
                    .iter()
                    .copied()
                    .find(|it| it.fault.ends_walk()));
                let (fault, site, is_doubtful) = match failure {
                    Some(failure) => (failure.fault, failure.site, failure.is_doubtful),
                    None if walk.processed > budget && privileged => {
                        (Fault::TooMuchWork, Site { function: self.program, slot: 0 }, false)
                    }
                    None => {
                        most = most.max(if privileged { walk.processed } else { 0 });
                        continue;
                    }
                };
                let Walk { processed, deepest_chain, .. } = walk;
                return Err(Trouble {
                    fault,
                    site,
                    conditions,
                    is_doubtful,
                    processed,
                    is_complete,
                    deepest_chain,
                });
            }
        }
        Ok(most)
    }

    /// Where the work goes in the load that is in trouble.
    pub fn profile(&self, object: &Object, conditions: Conditions) -> Profile {
        let surroundings = Surroundings::new(object);
        let program = Program::link(object, &surroundings, self.program);
        self.walk(&program, Conditions { profiles: true, budget: PROFILED, ..conditions })
            .profile
            .unwrap_or_default()
    }
}

//! Asks the walk what verifiers make of a guarded program.

use ebpf_ir::{FuncId, KernelVersion, Object, Target};
use ebpf_opt_walk::{Conditions, Failure, Program, Surroundings, Walk, kernels};

/// The verifier that pays most for a clock, and the work that a program with one in every loop may take.
const DEAREST_KERNEL: KernelVersion = KernelVersion::new(6, 12);
pub(crate) const AFFORDABLE: u64 = 50_000;

/// Where the kernel would stop, or the walk did.
pub(crate) fn failure(walk: &Walk) -> Option<Failure> {
    walk.rejection().or(walk.failures.iter().copied().find(|it| it.fault.ends_walk()))
}

/// The first kernel of those that `target` allows to reject a program, and why it does.
pub fn rejection(
    object: &Object,
    program: FuncId,
    target: Target,
) -> Option<(Conditions, Failure)> {
    let surroundings = Surroundings::new(object);
    let program = Program::link(object, &surroundings, program);
    let mut loads = kernels(target).into_iter().map(Conditions::new);
    loads.find_map(|conditions| Some((conditions, failure(&program.walk(conditions))?)))
}

/// What a short walk shows of a program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Glance {
    /// It cannot afford a clock in every loop.
    Dear,
    Faulty,
    /// It is accepted with the object's own settings, as far as it is understood.
    Likely,
    Cheap,
}

pub(crate) fn glance(guarded: &Object) -> Vec<(FuncId, Glance)> {
    let surroundings = Surroundings::new(guarded);
    let conditions =
        Conditions { budget: AFFORDABLE, keeps_going: true, ..Conditions::new(DEAREST_KERNEL) };
    let glance = |program| match Program::link(guarded, &surroundings, program).walk(conditions) {
        walk if walk.failures.iter().any(|it| it.fault.ends_walk()) => Glance::Dear,
        walk if !walk.failures.is_empty() => Glance::Faulty,
        walk if walk.unknown.is_some() || walk.reads_settings => Glance::Likely,
        _ => Glance::Cheap,
    };
    guarded.programs().map(|program| (program, glance(program))).collect()
}

/// Walks a program on the dearest kernel, until it has taken `budget` instructions.
pub(crate) fn walk(guarded: &Object, program: FuncId, budget: u64) -> Walk {
    let conditions = Conditions { budget, ..Conditions::new(DEAREST_KERNEL) };
    let surroundings = Surroundings::new(guarded);
    Program::link(guarded, &surroundings, program).walk(conditions)
}

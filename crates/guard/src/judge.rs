//! Asks the walk what verifiers make of a guarded program.

use ebpf_ir::{FuncId, KernelVersion, Object, Target};
use ebpf_opt_walk::{Conditions, Failure, Program, Surroundings, Walk, kernels};

/// The verifier that pays most for a clock, and the work that a program with one in every loop may take.
const DEAREST_KERNEL: KernelVersion = KernelVersion::new(6, 12);
const AFFORDABLE: u64 = 50_000;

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

/// The programs that cannot afford a clock in every loop, and those that can whatever their loader sets.
pub(crate) fn dear_and_cheap(guarded: &Object) -> (Vec<FuncId>, Vec<FuncId>) {
    let (surroundings, mut dear, mut cheap) = (Surroundings::new(guarded), Vec::new(), Vec::new());
    let conditions =
        Conditions { budget: AFFORDABLE, keeps_going: true, ..Conditions::new(DEAREST_KERNEL) };
    for program in guarded.programs() {
        let walk = Program::link(guarded, &surroundings, program).walk(conditions);
        if walk.failures.iter().any(|it| it.fault.ends_walk()) {
            dear.push(program);
        } else if walk.failures.is_empty() && walk.unknown.is_none() && !walk.reads_settings {
            cheap.push(program);
        }
    }
    (dear, cheap)
}

//! Asks the walk what verifiers make of a guarded program.

use ebpf_ir::{FuncId, KernelVersion, Object, Target};
use ebpf_opt_walk::{Conditions, Failure, Program, Surroundings, Walk, kernels};

/// The verifier that pays most for a loop.
const DEAREST_KERNEL: KernelVersion = KernelVersion::new(6, 12);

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

/// The programs whose walk does not end within `budget` instructions.
pub fn dear_programs(guarded: &Object, budget: u64) -> Vec<FuncId> {
    let surroundings = Surroundings::new(guarded);
    let conditions = Conditions { budget, keeps_going: true, ..Conditions::new(DEAREST_KERNEL) };
    let is_dear = |&id: &FuncId| {
        let walk = Program::link(guarded, &surroundings, id).walk(conditions);
        walk.failures.iter().any(|it| it.fault.ends_walk())
    };
    guarded.programs().filter(is_dear).collect()
}

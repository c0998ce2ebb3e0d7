//! Shows the output to real verifiers, and goes on from where they stop.

use ebpf_ir::series::Series;
use ebpf_ir::{FuncId, KernelVersion, Object};
use ebpf_opt_fit::Fitter;
use ebpf_opt_walk::{Fault, Site};

use crate::verify::{Failure, ProgramVerdict, Verdict, Verification};

/// What a verifier says, for the faults that have a remedy. The first that matches counts.
const MESSAGES: &[(&str, Fault)] = &[
    ("modified ctx ptr", Fault::MovedContext),
    ("variable ctx access", Fault::MovedContext),
    ("_or_null", Fault::UncheckedNull),
    ("invalid access to packet", Fault::UncheckedPacket),
    ("unbounded min value", Fault::UnboundedIndex),
    ("math between", Fault::UnboundedIndex),
    ("prohibited", Fault::PointerArithmetic),
    ("zero-sized", Fault::EmptyBuffer),
    ("size=0", Fault::EmptyBuffer),
    ("min value is", Fault::OutOfBounds),
    ("max value is", Fault::OutOfBounds),
    ("unbounded", Fault::OutOfBounds),
    ("invalid access to", Fault::OutOfBounds),
    ("invalid variable-offset", Fault::OutOfBounds),
    ("misaligned", Fault::OutOfBounds),
    ("invalid mem access", Fault::NotAPointer),
    ("should have been in", Fault::Result),
    ("combined stack size", Fault::StackTooDeep),
    ("call stack of previous frames", Fault::StackAboveTailCall),
];

/// Whether the real verifier of the target's series takes a program within the budget, whatever the walk says.
pub(super) fn is_confirmed(
    answers: &[Verification],
    program: &str,
    target: KernelVersion,
    budget: Option<u64>,
) -> bool {
    let is_target = |answer: &Verification| {
        answer.kernel.parse().is_ok_and(|kernel| Series::new(kernel) == Series::new(target))
    };
    let takes = |answer: &Verification| {
        answer.programs.iter().any(|it| {
            it.name == program && it.verdict == Verdict::Accepted && excess(it, budget).is_none()
        })
    };
    answers.iter().any(is_target) && answers.iter().all(takes)
}

/// The instructions processed, if those are over the budget.
pub(super) fn excess(verdict: &ProgramVerdict, budget: Option<u64>) -> Option<u64> {
    Some(u64::from(verdict.cost?.processed))
        .filter(|&processed| budget.is_some_and(|budget| processed > budget))
}

/// Says whether `fitter` has made something new of `object` for this verdict.
pub(super) fn steer(
    fitter: &mut Fitter,
    object: &Object,
    verdict: &ProgramVerdict,
    budget: Option<u64>,
) -> bool {
    let Some(program) = object.function_named(&verdict.name) else { return false };
    let Some(failure) = verdict.failure.as_ref().filter(|it| !it.is_too_costly()) else {
        return fitter.tighten(program, excess(verdict, budget));
    };
    let fault = MESSAGES.iter().find(|it| failure.reason.contains(it.0)).map(|it| it.1);
    let site = stopped_at(object, program, failure).unwrap_or(Site { function: program, slot: 0 });
    fault.is_some_and(|fault| fitter.steer(program, fault, site))
}

/// The last instruction that a log shows, which it numbers as in the linked program.
pub(super) fn stopped_at(object: &Object, program: FuncId, failure: &Failure) -> Option<Site> {
    let mut slot: usize =
        failure.log.lines().rev().find_map(|line| line.split_once(": (")?.0.parse().ok())?;
    object.linked_functions(program).into_iter().find_map(|function| {
        let rest = slot.checked_sub(object.functions[function].code.slots.len());
        rest.map(|rest| slot = rest).is_none().then_some(Site { function, slot })
    })
}

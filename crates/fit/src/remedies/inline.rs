//! Inlines static functions: to lay frames over each other, to bring a tail call up into its program, or
//! to let another remedy see a caller and its callee as one.

use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{Callee, FuncId, KernelVersion, Op, Operand, Reg, Terminator};
use ebpf_opt_peephole::inlining::{Call, Rules, inline_calls};
use ebpf_opt_walk::Fault;

use super::loops::hot;
use super::share_stack::pack;
use crate::attempt::{Attempt, Cost, Step};
use crate::case::{Case, Settings};
use crate::truth::{Analysis, Meaning, Truth};

const TAIL_CALLS_BESIDE_SUBPROGRAMS: KernelVersion = KernelVersion::new(5, 10);

pub(super) fn beside_tail_calls(
    attempt: &Attempt,
    analysis: &Analysis,
    settings: &Settings,
    program: FuncId,
) -> Option<Attempt> {
    let functions = attempt.object.reachable_functions(program);
    let tail_calls =
        functions.iter().any(|&id| attempt.object.functions[id].code.calls_helper(TAIL_CALL));
    (settings.target.kernel < TAIL_CALLS_BESIDE_SUBPROGRAMS && tail_calls && functions.len() > 1)
        .then_some(())?;
    inlining(attempt, settings, program, false, |call| {
        functions.contains(&call.caller)
            && [call.caller, call.callee]
                .iter()
                .all(|&id| analysis.truth(id).is_some_and(|it| is_contained(&it)))
    })
}

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let (object, program, stuck) =
        (&case.attempt.object, case.judge.program, case.trouble.site.function);
    let functions = object.reachable_functions(program);
    let with = |is_boundless, choose: &dyn Fn(&Call) -> bool| {
        inlining(case.attempt, case.settings, program, is_boundless, |call| {
            functions.contains(&call.caller)
                && choose(call)
                && [call.caller, call.callee]
                    .iter()
                    .all(|&id| case.truth(id).is_some_and(is_contained))
        })
    };
    match case.fault() {
        Fault::StackTooDeep | Fault::CallsTooDeep | Fault::StackAboveTailCall => {
            let chain = &case.trouble.deepest_chain;
            let is_link =
                |call: &Call| call.callee == stuck || chain.iter().any(|it| it.0 == call.callee);
            let single = chain
                .iter()
                .skip(1)
                .map(|it| it.0)
                .chain([stuck])
                .filter_map(|id| with(false, &|call| call.callee == id));
            single
                .chain(with(false, &is_link))
                .chain(with(true, &is_link))
                .chain(with(true, &|_| true))
                .collect()
        }
        Fault::TooMuchWork | Fault::TooManyBranches => {
            let mut homes = Vec::from_iter(hot(case).iter().map(|it| it.0.id));
            for (truth, own) in hot(case) {
                homes.extend(own.ops(&truth.cfg).filter_map(|op| {
                    if let Op::Call { callee: Callee::Function(id), .. } = *op {
                        Some(id)
                    } else {
                        None
                    }
                }));
            }
            homes.extend(
                case.profile()
                    .splits
                    .iter()
                    .take(20)
                    .flat_map(|it| [Some(it.site), it.set_at])
                    .flatten()
                    .map(|it| it.function),
            );
            Vec::from_iter(with(false, &|call| homes.contains(&call.callee)))
        }
        _ => Vec::from_iter(with(false, &|call| call.callee == stuck || call.caller == stuck)),
    }
}

/// Whether a function keeps to its frame, and lets no pointer into that outlive it. The verifier would
/// see neither fault once the frame is part of another.
fn is_contained(truth: &Truth) -> bool {
    let (mut dangles, frame) = (false, truth.atoms.get(Meaning::Frame));
    truth.visit(|point, op, state| {
        let is_own = |reg| state.reg(reg).is_some_and(|value| value.factor(frame) != 0);
        dangles |= match op {
            Some(&Op::Store { to, src: Operand::Reg(src), .. }) => is_own(src) && !is_own(to.base),
            None => truth.cfg[point.block].terminator == Terminator::Exit && is_own(Reg::R0),
            _ => false,
        };
    });
    !truth.extent().may_overflow && (!dangles || truth.surroundings().0.is_program(truth.id))
}

/// With `is_boundless`, frames are first put end to end, however deep that is, and then packed.
fn inlining(
    attempt: &Attempt,
    settings: &Settings,
    program: FuncId,
    is_boundless: bool,
    choose: impl Fn(&Call) -> bool,
) -> Option<Attempt> {
    let (mut inlined, rules) =
        (attempt.clone(), Rules { target: settings.target, overlays: !is_boundless, is_boundless });
    let calls = inline_calls(&mut inlined.object, rules, |call| {
        !settings.keep.contains(&call.callee) && choose(call)
    });
    for call in &calls {
        let what = format!("`{}` is inlined", attempt.object.function_name(call.callee));
        inlined.steps.push(Step::new(
            call.line,
            what,
            Cost::Instructions((2 * call.parked).saturating_sub(2)),
        ));
    }
    if is_boundless && !calls.is_empty() {
        let unpacked = inlined.clone();
        let analysis = Analysis::new(&unpacked.object, program, &unpacked.private);
        for id in unpacked
            .object
            .reachable_functions(program)
            .into_iter()
            .filter(|&id| calls.iter().any(|it| it.caller == id))
        {
            analysis.truth(id).and_then(|truth| pack(&truth, settings.target, &mut inlined));
        }
    }
    (!calls.is_empty()).then_some(inlined)
}

//! One attempt at guarding an object, and what the next should move into the heap.

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::{FuncId, Object};
use ebpf_opt_walk::{Conditions, Fault, Program, Surroundings};

use crate::assemble::assemble;
use crate::bodies::Bodies;
use crate::frames::{Frames, move_frames};
use crate::heap::{self, Heap};
use crate::kinds::Analysis;
use crate::moves::Reasons;
use crate::report::Guarding;
use crate::settings::Settings;
use crate::stacks::Stacks;
use crate::variables::Variables;
use crate::{Error, judge};

/// Enough of a walk to have seen the frames of most functions.
const GLANCE: u64 = 50_000;

/// A guarded object, before the optimizer and the detours.
pub struct Guarded {
    /// The object.
    pub object: Object,
    /// What was done.
    pub report: Guarding,
    /// The programs that passes need not walk: one with detours to come says nothing, and a cheap one may grow.
    pub judged_last: Vec<FuncId>,
    /// Why frames stay on the stack that should have moved, in case a verifier minds.
    pub stuck_frames: Vec<String>,
}

pub(crate) fn attempt(
    input: &Object,
    mut heap: Option<Heap>,
    supplied: &[FuncId],
    reasons: Reasons,
    settings: &Settings,
) -> Result<Guarded, Error> {
    let mut input = input.clone();
    let frames = match heap {
        Some(_) => move_frames(&mut input, supplied, reasons, settings)?,
        None => Frames::default(),
    };
    let mut variables = Variables::of(&input);
    let bodies = Bodies::lift(&input, supplied, &frames.functions, settings)?;
    let analysis = match &mut heap {
        Some(heap) => {
            let analysis = variables.settle(&input, &bodies, reasons)?;
            heap.lay_out(&input, &variables, Stacks::sized_for(&frames, settings))?;
            analysis
        }
        None => Analysis::new(&input, &bodies, &variables, false)?,
    };
    analysis.refuse_faults(&input).map_err(|error| error.with_notes(&frames.stuck))?;
    let assembled = |dear: &[FuncId]| {
        let (mut object, moved) = (input.clone(), heap.as_ref().map(|heap| (heap, &variables)));
        let report =
            assemble(&mut object, &bodies, &analysis, moved, (dear, reasons.indexed), settings)?;
        Ok::<_, Error>((object, report))
    };
    let (mut object, mut report) = assembled(&[])?;
    let has_loops = !report.cancellation_points.is_empty();
    let (dear, cheap) = if has_loops { judge::dear_and_cheap(&object) } else { Default::default() };
    if !dear.is_empty() {
        (object, report) = assembled(&dear)?;
    }
    report.warnings.extend(heap.as_ref().and_then(|_| heap::unmappable(&input, &variables)));
    let judged_last = dear.into_iter().filter(|_| reasons.indexed).chain(cheap).collect();
    Ok(Guarded { object, report, judged_last, stuck_frames: frames.stuck })
}

/// The reasons that an attempt was made with, and those that its outcome adds.
pub(crate) fn reasons_for_more(
    outcome: &Result<Guarded, Error>,
    reasons: Reasons,
    settings: &Settings,
) -> Reasons {
    let object = match outcome {
        Ok(it) if it.report.heap.is_some() || !it.report.cancellation_points.is_empty() => {
            &it.object
        }
        Err(Error::FullFrame(_)) => return Reasons { large: true, ..reasons },
        _ => return reasons,
    };
    // Moving more is no cure for a sum that a kernel misreads.
    let is_rejected = |program| {
        judge::rejection(object, program, settings.target)
            .is_some_and(|it| it.1.fault != Fault::LeftoverOffset)
    };
    if !reasons.indexed && object.programs().any(is_rejected) {
        return Reasons { indexed: true, ..reasons };
    }
    let surroundings = Surroundings::new(object);
    let conditions = Conditions { budget: GLANCE, ..Conditions::new(settings.target.kernel) };
    let is_too_deep = |program| {
        let walk = Program::link(object, &surroundings, program).walk(conditions);
        walk.deepest_chain.iter().map(|frame| frame.1).sum::<u32>() > FRAME_BYTES.into()
    };
    Reasons {
        large: reasons.large || reasons.indexed && object.programs().any(is_too_deep),
        ..reasons
    }
}

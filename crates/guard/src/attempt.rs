//! One attempt at guarding an object, and what the next should move into the heap.

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::{FuncId, Object, WarningKind};
use ebpf_opt_walk::Walk;

use crate::Error;
use crate::assemble::assemble;
use crate::bodies::Bodies;
use crate::frames::{Frames, move_frames};
use crate::heap::{self, Heap};
use crate::judge::{self, AFFORDABLE, Glance};
use crate::kinds::Analysis;
use crate::moves::Reasons;
use crate::report::Guarding;
use crate::settings::Settings;
use crate::stacks::Stacks;
use crate::variables::Variables;

/// An estimate of up to this is safely below the verifier's limit.
const SAFE: u64 = 400_000;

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
    /// The programs that a short walk does not accept.
    doubtful: Vec<FuncId>,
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
    let glances = if has_loops || heap.is_some() { judge::glance(&object) } else { Vec::new() };
    let those =
        |wanted: Glance| Vec::from_iter(glances.iter().filter(|it| it.1 == wanted).map(|it| it.0));
    let dear = those(Glance::Dear);
    if !dear.is_empty() {
        (object, report) = assembled(&dear)?;
    }
    report.warnings.extend(heap.as_ref().and_then(|_| heap::unmappable(&input, &variables)));
    let (doubtful, cheap) = ([&dear[..], &those(Glance::Faulty)].concat(), those(Glance::Cheap));
    let judged_last = dear.into_iter().filter(|_| reasons.indexed).chain(cheap).collect();
    Ok(Guarded { object, report, judged_last, stuck_frames: frames.stuck, doubtful })
}

/// The reasons that an attempt was made with, and those that its outcome adds.
pub(crate) fn reasons_for_more(outcome: &Result<Guarded, Error>, reasons: Reasons) -> Reasons {
    let Guarded { object, report, doubtful, .. } = match outcome {
        Ok(guarded) => guarded,
        Err(error) => {
            return Reasons {
                large: reasons.large || matches!(error, Error::FullFrame(_)),
                ..reasons
            };
        }
    };
    let walks = |budget| doubtful.iter().map(move |&program| judge::walk(object, program, budget));
    if reasons.indexed {
        let stack_bytes = |walk: Walk| walk.deepest_chain.iter().map(|frame| frame.1).sum::<u32>();
        let large =
            reasons.large || walks(AFFORDABLE).any(|it| stack_bytes(it) > FRAME_BYTES.into());
        return Reasons { large, ..reasons };
    }
    // A kernel may take ten times our estimate for a loop that it must count as well as converge on.
    let is_fragile = report.warnings.iter().any(|it| it.kind == WarningKind::WalkedLoop);
    let mut walks = walks(if is_fragile { AFFORDABLE } else { SAFE });
    Reasons { indexed: walks.any(|walk| judge::failure(&walk).is_some()), ..reasons }
}

//! One attempt at guarding an object, and what the next should move into the heap.

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::{FuncId, Object};
use ebpf_opt_walk::{Conditions, Program, Surroundings};

use crate::bodies::Bodies;
use crate::frames::{Frames, move_frames};
use crate::heap::{self, Heap};
use crate::kinds::Analysis;
use crate::moves::Reasons;
use crate::report::Guarding;
use crate::settings::Settings;
use crate::stacks::Stacks;
use crate::variables::Variables;
use crate::{Error, assemble, judge};

/// Enough of a walk to have seen the frames of most functions.
const GLANCE: u64 = 50_000;

/// The work that a program with a clock in every loop may take.
const AFFORDABLE: u64 = 50_000;

pub(crate) struct Attempt {
    pub object: Object,
    pub report: Guarding,
    /// Whether anything that could move is followed at an offset that varies.
    has_indexes: bool,
}

impl Attempt {
    pub fn new(
        input: &Object,
        mut heap: Option<Heap>,
        supplied: &[FuncId],
        reasons: Reasons,
        settings: &Settings,
    ) -> Result<Attempt, Error> {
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
        analysis.refuse_faults(&input)?;
        let moved = heap.as_ref().map(|heap| (heap, &variables));
        let mut object = input.clone();
        let mut report = assemble::assemble(&mut object, &bodies, &analysis, moved, &[], settings)?;
        let has_loops = !report.cancellation_points.is_empty();
        let dear = if has_loops { judge::dear_programs(&object, AFFORDABLE) } else { Vec::new() };
        if !dear.is_empty() {
            object = input.clone();
            report = assemble::assemble(&mut object, &bodies, &analysis, moved, &dear, settings)?;
        }
        report.warnings.extend(heap.as_ref().and_then(|_| heap::unmappable(&input, &variables)));
        let has_indexes = analysis.indexed.iter().any(|&id| variables.is_movable(&input, id))
            || analysis.locals.uses.values().any(|usage| usage.is_indexed);
        Ok(Attempt { object, report, has_indexes })
    }
}

/// The reasons that an attempt was made with, and those that its outcome adds.
pub(crate) fn reasons_for_more(
    outcome: &Result<Attempt, Error>,
    mut reasons: Reasons,
    settings: &Settings,
) -> Reasons {
    let attempt = match outcome {
        Ok(attempt) => attempt,
        Err(error) => {
            return Reasons {
                large: reasons.large || matches!(error, Error::FullFrame { .. }),
                ..reasons
            };
        }
    };
    let (object, surroundings) = (&attempt.object, Surroundings::new(&attempt.object));
    for program in object.programs().map(|id| Program::link(object, &surroundings, id)) {
        let (whole, asks) =
            (Conditions::new(settings.target.kernel), attempt.has_indexes && !reasons.indexed);
        let walk = program.walk(if asks { whole } else { Conditions { budget: GLANCE, ..whole } });
        let stack_bytes: u32 = walk.deepest_chain.iter().map(|frame| frame.1).sum();
        let fails = judge::failure(&walk).is_some();
        match asks && fails {
            true => return Reasons { indexed: true, ..reasons },
            false => reasons.large |= stack_bytes > FRAME_BYTES.into(),
        }
    }
    reasons
}

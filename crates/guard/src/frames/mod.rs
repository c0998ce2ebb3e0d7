//! Moves frames into the heap where their use needs it, and makes loops of recursion.
//!
//! ```text
//! r1 = r10                          r1 = *(u64 *)(r10 - 8)       the end of the frame in the heap
//! r1 += -40                         r1 += -40
//! *(u64 *)(r10 - 40) = r2           r3 = *(u64 *)(r10 - 8)
//!                                   *(u64 *)(r3 - 40) = r2
//! *(u64 *)(r10 - 48) = r6  ; ctx    *(u64 *)(r10 - 16) = r6      the kernel's pointers stay
//! ```
//!
//! The result is ordinary code with heap pointers, which is then guarded like any other. An object does
//! not say where one variable ends and the next begins, so a frame keeps its offsets and moves as a whole,
//! but for what can be shown to be apart and must stay.

mod division;
mod invariants;
mod recursion;
mod relocation;

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::{FuncId, Object};

use crate::Error;
use crate::bodies::Bodies;
use crate::kinds::{Analysis, LocalUse};
use crate::loops::wanted_everywhere;
use crate::moves::Reasons;
use crate::settings::Settings;
use crate::variables::Variables;
use division::Divider;
pub(crate) use division::may_leave;

/// A frame of this size is worth moving when a chain of calls has too little stack.
const LARGE_BYTES: usize = 64;

/// The frames that lie in the heap.
#[derive(Clone, Default)]
pub(crate) struct Frames {
    pub functions: BTreeSet<FuncId>,
    /// The most that the top of a run's stack moves at once.
    pub largest_step: u64,
    /// What all of them take, each counted once.
    pub bytes: u64,
    /// The most that one level of a recursion takes, or zero if there is none.
    pub level_bytes: u64,
    /// A sentence for each that should lie there, and cannot.
    pub stuck: Vec<String>,
}

/// Changes the code of an object that has a heap.
pub(crate) fn move_frames(
    object: &mut Object,
    supplied: &[FuncId],
    reasons: Reasons,
    settings: &Settings,
) -> Result<Frames, Error> {
    let (settings, mut frames) =
        (&Settings { unroll: false, ..settings.clone() }, Frames::default());
    let mut sizes = BTreeMap::new();
    // A pointer that a moved frame held now lies in the heap, so its own frame may have to follow.
    loop {
        let bodies = Bodies::lift(object, supplied, &frames.functions, settings)?;
        let mut variables = Variables::of(object);
        let mut analysis = variables.settle(object, &bodies, Reasons::default())?;
        let cycles = recursion::cycles(object, &bodies);
        let is_due = |&function: &FuncId| {
            let mut uses = analysis.locals.uses.iter().filter(|it| it.0.0 == function);
            let is_wanted = |it: &LocalUse| it.must_move || reasons.indexed && it.is_indexed;
            !frames.functions.contains(&function)
                && (uses.any(|it| is_wanted(it.1))
                    || cycles.iter().flatten().any(|&it| it == function)
                    || reasons.large && bodies[function].stack_bytes >= LARGE_BYTES)
        };
        let due = Vec::from_iter(bodies.functions().into_iter().filter(is_due));
        let bounded = if due.is_empty() {
            BTreeMap::new()
        } else {
            bounded_words(object, &bodies, &mut analysis)
        };
        let divider = Divider::new(object, &variables, &analysis.locals);
        let mut moved = Vec::new();
        frames.stuck.clear();
        for (&function, &bounded) in bounded.iter().filter(|it| due.contains(it.0)) {
            let (body, is_recursive) =
                (&bodies[function], cycles.iter().flatten().any(|&it| it == function));
            match divider.divide(
                function,
                body,
                bounded,
                (is_recursive, object.is_program(function)),
            ) {
                Ok(division) if is_recursive || division.heap_bytes > 0 => {
                    let cfg = relocation::relocate(function, body, &division);
                    moved.extend(cfg.map(|cfg| (function, cfg, division.heap_bytes)));
                }
                Ok(_) => {}
                Err(reason) => frames.stuck.push(format!(
                    "the local variables of {} cannot move into the heap, as {reason}",
                    object.function_name(function)
                )),
            }
        }
        for (function, cfg, bytes) in &moved {
            object.functions[*function].code = cfg.lower()?;
            frames.functions.insert(*function);
            frames.note_step(*bytes);
            sizes.insert(*function, *bytes);
        }
        if moved.is_empty() {
            let is_ready =
                |cycle: &&Vec<FuncId>| cycle.iter().all(|it| frames.functions.contains(it));
            let Some(cycle) = cycles.iter().find(is_ready) else { return Ok(frames) };
            let saved = recursion::make_loop(object, &bodies, cycle)?;
            let frame = cycle.iter().map(|it| sizes[it]).max().unwrap_or(0);
            frames.note_step(saved);
            frames.level_bytes = frames.level_bytes.max(saved + frame);
        }
    }
}

impl Frames {
    fn note_step(&mut self, bytes: u64) {
        (self.largest_step, self.bytes) = (self.largest_step.max(bytes), self.bytes + bytes);
    }
}

/// For each function, the stack words with numbers whose bounds the verifier needs for more than the stack.
fn bounded_words(
    object: &Object,
    bodies: &Bodies,
    analysis: &mut Analysis,
) -> BTreeMap<FuncId, u64> {
    let facts = analysis.instances.iter_mut().flat_map(|instance| instance.facts.values_mut());
    facts.filter(|fact| fact.indexes_stack).for_each(|fact| fact.bounded = Default::default());
    let mut words = BTreeMap::new();
    for (instance, wanted) in
        analysis.instances.iter().zip(wanted_everywhere(object, bodies, analysis, false))
    {
        *words.entry(instance.function).or_default() |= wanted.ever.words();
    }
    words
}

//! Heaps, unbounded loops and cancellation, as a rewrite that a stock verifier then checks.
//!
//! A heap pointer is a plain number. Before it is followed it is masked and added to the address of
//! one large map value. A loop that cannot be shown to end counts down fuel, and leaves through a
//! pad that releases what the program holds. Safety rests on the verifier, not on anything here.
//!
//! | Step | Module |
//! |---|---|
//! | Define `strlen` and its like, where they are called | `library` |
//! | Tell heap pointers from the kernel's, along every path of calls | `kinds` |
//! | Move the globals that mix with them, and repeat | `moves`, `heap` |
//! | Choose the loops that need a cancellation point | `loops` |
//! | Mask the accesses | `guards` |
//! | Count fuel and time, stop disabled runs, track resources, and write the pads | `cancel` |
//! | Make one function of each distinct result | `assemble` |
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod assemble;
mod bodies;
mod cancel;
mod detours;
mod edit;
mod error;
mod guards;
mod heap;
mod hooks;
mod kinds;
pub mod layout;
mod library;
mod loops;
mod moves;
mod places;
pub mod report;
mod resources;
mod rewrite;
mod sections;
mod settings;
mod variables;

use ebpf_ir::Object;

pub use detours::{Standing, add_detours};
pub use error::Error;
pub use settings::{DEFAULT_FUEL, MAX_FUEL, OLDEST_KERNEL, OnCancel, Settings};

use bodies::Bodies;
use heap::Heap;
use kinds::Analysis;
use report::Guarding;
use variables::Variables;

/// The text of `ebpf_opt/heap.h`.
pub const HEADER: &str = include_str!("heap.h");

/// Rewrites `object`, and says what was done. After an error the object is of no use.
pub fn guard(object: &mut Object, settings: &Settings) -> Result<Guarding, Error> {
    check(object, settings)?;
    let mut heap = Heap::declared_in(object, settings.heap_address)?;
    let supplied = library::supply(object)?;
    let mut variables = Variables::of(object);
    let bodies = Bodies::lift(object, supplied, settings)?;
    let mut analysis = Analysis::new(object, &bodies, &variables, heap.is_some())?;
    if let Some(heap) = &mut heap {
        while variables.settle(
            object,
            &analysis,
            &loops::choose(object, &bodies, &analysis, |_| true),
        )? {
            analysis = Analysis::new(object, &bodies, &variables, true)?;
        }
        heap.lay_out(object, &variables)?;
    }
    analysis.refuse_faults(object)?;
    let moved = heap.as_ref().map(|heap| (heap, &variables));
    let unmappable = heap.as_ref().and_then(|_| heap::unmappable(object, &variables));
    let original = object.clone();
    let mut report = assemble::assemble(object, &bodies, &analysis, moved, &[], settings)?;
    let has_loops = !report.cancellation_points.is_empty();
    let dear = if has_loops { cancel::dear_programs(object) } else { Vec::new() };
    if !dear.is_empty() {
        *object = original;
        report = assemble::assemble(object, &bodies, &analysis, moved, &dear, settings)?;
    }
    report.warnings.extend(unmappable);
    Ok(report)
}

fn check(object: &Object, settings: &Settings) -> Result<(), Error> {
    if settings.target.kernel < OLDEST_KERNEL {
        return Err(Error::OldKernel(settings.target.kernel));
    }
    if !(1..=MAX_FUEL).contains(&settings.fuel) {
        return Err(Error::Fuel);
    }
    if object.section_named(layout::CONTROL_SECTION).is_some() {
        return Err(Error::AlreadyGuarded);
    }
    let mut ours = layout::Control::NAMES.into_iter().chain([sections::STAMP]);
    if let Some(name) = ours.find(|name| object.symbol_named(name).is_some()) {
        return Err(Error::NameTaken(name));
    }
    let programs: Vec<_> = object.programs().map(|id| object.function_name(id)).collect();
    let mut named = settings.on_cancel.iter().filter_map(|(name, _)| name.as_ref());
    match named.find(|name| programs.iter().all(|program| program != *name)) {
        Some(name) => Err(Error::NoProgram { name: name.clone(), programs: programs.join(", ") }),
        None => Ok(()),
    }
}

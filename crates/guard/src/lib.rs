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
//! | Move the frames that mix with them, and make loops of recursion | `frames`, `stacks` |
//! | Move the globals that mix with them, and repeat | `moves`, `heap` |
//! | Choose the loops that need a cancellation point | `loops` |
//! | Turn branches that choose an address into arithmetic | `selects` |
//! | Mask the accesses | `guards` |
//! | Bound the indexes and lengths that a verifier could not | `confine` |
//! | Count fuel and time, stop disabled runs, track resources, and write the pads | `cancel` |
//! | Make one function of each distinct result | `assemble` |
//! | Have the allocator verified once, not at each call | `allocator` |
//! | If the walk rejects that, move what is indexed or large too, and start again | `attempt` |
//! | After the optimizer, make the verifier's walk converge | `detours`, `sums` |
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod allocator;
mod assemble;
mod attempt;
mod bodies;
mod cancel;
mod confine;
mod detours;
mod edit;
mod error;
mod frames;
mod guards;
mod heap;
mod hooks;
mod judge;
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
mod selects;
mod settings;
mod stacks;
mod sums;
mod variables;

use ebpf_ir::{Object, Target};

pub use attempt::Guarded;
pub use error::Error;
pub use judge::rejection;
pub use settings::{DEFAULT_FUEL, DEFAULT_STACKS, MAX_FUEL, OLDEST_KERNEL, OnCancel, Settings};

use attempt::{attempt, reasons_for_more};
use heap::Heap;
use moves::Reasons;
use settings::MAX_STACKS;

/// The text of `ebpf_opt/heap.h`.
pub const HEADER: &str = include_str!("heap.h");

/// Rewrites `object`.
pub fn guard(mut object: Object, settings: &Settings) -> Result<Guarded, Error> {
    check(&object, settings)?;
    let heap = Heap::declared_in(&object, settings.heap_address)?;
    let supplied = library::supply(&mut object)?;
    let attempt = |reasons| attempt(&object, heap.clone(), &supplied, reasons, settings);
    let mut reasons = Reasons::default();
    let mut outcome = attempt(reasons);
    // What loads with less in the heap keeps its layout, and its speed.
    loop {
        let more = reasons_for_more(&outcome, reasons);
        if more == std::mem::replace(&mut reasons, more) {
            return outcome;
        }
        outcome = attempt(reasons).or_else(|error| outcome.or(Err(error)));
    }
}

/// The last step, after the optimizer. What it does for the verifier, passes would undo.
pub fn finish(object: &mut Object, target: Target) -> Result<(), Error> {
    sums::subtract_addresses(object, target)?;
    detours::add_detours(object, target)
}

fn check(object: &Object, settings: &Settings) -> Result<(), Error> {
    if settings.target.kernel < OLDEST_KERNEL {
        return Err(Error::OldKernel(settings.target.kernel));
    }
    if !(1..=MAX_FUEL).contains(&settings.fuel) {
        return Err(Error::Fuel);
    }
    if !(1..=MAX_STACKS.0).contains(&settings.stacks) || settings.stack_bytes > Some(MAX_STACKS.1) {
        return Err(Error::Stacks);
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

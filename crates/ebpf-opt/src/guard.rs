//! Heaps, unbounded loops and safe cancellation, on a stock kernel from Linux 6.9.
//!
//! ```no_run
//! use ebpf_opt::guard::{Guard, OnCancel};
//!
//! let bytes = std::fs::read("store.o")?;
//! let output = Guard::new(&bytes).on_cancel(OnCancel::Drop).guard(&ebpf_opt::Options::new())?;
//! println!("{} guards were placed", output.report.guarding.guards.placed);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! With the `verify` feature, `Control` and `Heap` reach a loaded object's flag and heap, and
//! [`Live`] finds those of one that another process has loaded.

mod acceptance;
#[cfg(feature = "verify")]
mod allocator;
#[cfg(feature = "verify")]
mod bitmap;
#[cfg(feature = "verify")]
mod control;
#[cfg(feature = "verify")]
mod heap;
mod live;
#[cfg(feature = "verify")]
mod maps;
mod state;

pub use ebpf_opt_guard::report::{CancellationPoint, GuardedProgram, Guarding, Guards, HeapReport};
pub use ebpf_opt_guard::{DEFAULT_FUEL, DEFAULT_STACKS, HEADER, OnCancel};
use ebpf_opt_guard::{Guarded, OLDEST_KERNEL, Settings, layout};
pub use live::Live;
use serde::Serialize;
pub use state::{Cancellation, HeapState, State};
#[cfg(feature = "verify")]
pub use {
    control::{CONTROL_MAP, Control},
    heap::{HEAP_MAP, Heap, HeapLock},
};

pub use crate::location::Location;
use crate::rescue::rescue;
use crate::rewrite::{self, Origins};
use crate::{Error, ErrorKind, KernelVersion, Level, Options, Output, Result, input};

/// An object that is to be guarded.
#[derive(Clone, Debug)]
#[must_use]
pub struct Guard<'a> {
    object: &'a [u8],
    fuel: u32,
    on_cancel: Vec<(Option<String>, OnCancel)>,
    heap_address: u64,
    check_pointers: bool,
    stacks: u32,
    stack_bytes: Option<u32>,
}

/// What was guarded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The heap, the guards and the cancellation points.
    #[serde(flatten)]
    pub guarding: Guarding,
    /// What the optimizer then did.
    pub optimization: crate::Report,
}

impl<'a> Guard<'a> {
    /// Takes an ELF object as the compiler or the linker left it.
    pub fn new(object: &'a [u8]) -> Guard<'a> {
        Guard {
            object,
            fuel: DEFAULT_FUEL,
            on_cancel: Vec::new(),
            heap_address: layout::DEFAULT_ADDRESS,
            check_pointers: false,
            stacks: DEFAULT_STACKS,
            stack_bytes: None,
        }
    }

    /// How many rounds of its loops one run may take in all, from 1 to 8,388,608.
    pub fn fuel(self, fuel: u32) -> Guard<'a> {
        Guard { fuel, ..self }
    }

    /// What a cancelled run returns. It must be chosen for a program that uses the heap and whose
    /// verdict decides something. For others, network hooks pass and security hooks deny.
    pub fn on_cancel(mut self, verdict: OnCancel) -> Guard<'a> {
        self.on_cancel.push((None, verdict));
        self
    }

    /// As [`Guard::on_cancel`], for one program.
    pub fn on_cancel_of(mut self, program: impl Into<String>, verdict: OnCancel) -> Guard<'a> {
        self.on_cancel.push((Some(program.into()), verdict));
        self
    }

    /// What heap pointers count from: a multiple of 256 MiB. Heaps that one process maps at their own
    /// addresses need different ones.
    pub fn heap_address(self, heap_address: u64) -> Guard<'a> {
        Guard { heap_address, ..self }
    }

    /// Makes every access test its pointer, and note its line if that is null or otherwise not the
    /// heap's. This is slower, and meant for finding such faults.
    pub fn check_pointers(self, check_pointers: bool) -> Guard<'a> {
        Guard { check_pointers, ..self }
    }

    /// How many runs can have local variables in the heap at once, rounded up to a power of two. Others wait.
    pub fn stacks(self, stacks: u32) -> Guard<'a> {
        Guard { stacks, ..self }
    }

    /// The room that each of those has for recursion, rounded up to a power of two. The default is 128 KiB,
    /// or 256 KiB where frames are large.
    pub fn stack_bytes(self, bytes: u32) -> Guard<'a> {
        Guard { stack_bytes: Some(bytes), ..self }
    }

    /// Guards, then optimizes. [`Options::kernel`] defaults to 6.9 here, and may not be lower.
    /// The error is [`ErrorKind::Rejected`] if our model of the verifier, or a kernel of [`Options::verify`],
    /// rejects any program.
    pub fn guard(&self, options: &Options) -> Result<Output<Report>> {
        let options =
            Options { default_kernel: Some(KernelVersion(OLDEST_KERNEL)), ..options.clone() };
        let unroll = matches!(options.level, Level::Speed | Level::Fast);
        let is_rejection = |error: &Error| !error.rejected_programs().is_empty();
        let checked = |unroll, is_careful| {
            let Attempt { guarding, output, stuck_frames } =
                self.attempt(&options, unroll, is_careful)?;
            stuck_frames.map(|stuck| acceptance::check(&output, &stuck, &options)).transpose()?;
            Ok((guarding, output))
        };
        // Unrolled loops give the verifier more paths to follow, and passes may cost it what it knew.
        let (guarding, Output { bytes, report }) = checked(unroll, false)
            .or_else(|error| if is_rejection(&error) { checked(false, true) } else { Err(error) })
            .or_else(|error| self.fitted(&error, &options).ok_or(error))?;
        Ok(Output { bytes, report: Report { guarding, optimization: report } })
    }

    /// What `fit` makes of the programs that were rejected. It has no more to offer a loop than they have had.
    fn fitted(&self, error: &Error, options: &Options) -> Option<(Guarding, Output)> {
        let programs =
            Some(error.rejected_programs()).filter(|it| !it.is_empty() && !error.is_too_costly)?;
        let unverified = Options { verifier: None, ..options.clone() };
        let Attempt { mut guarding, output, .. } = self.attempt(&unverified, false, true).ok()?;
        let mut options = options.clone().privileged(true);
        // Without a heap it may have loaded as it was, and whatever attaches to a function must still find that.
        if guarding.heap.is_none() {
            let (input, guarded) =
                (input::read(self.object, 0).ok()?, input::read(&output.bytes, 0).ok()?);
            let names = input.functions.iter().map(|(id, _)| input.function_name(id).into_owned());
            options.keep.extend(names.filter(|name| guarded.function_named(name).is_some()));
        }
        let (output, warning) = rescue(output, programs, &options, |_| true)?;
        acceptance::check(&output, &[], &options).ok()?;
        guarding.warnings.push(warning);
        Some((guarding, output))
    }

    /// Unless it `is_careful`, passes may make a program dearer to verify.
    fn attempt(&self, options: &Options, unroll: bool, is_careful: bool) -> Result<Attempt> {
        let settings = Settings {
            target: options.target(),
            fuel: self.fuel,
            on_cancel: self.on_cancel.clone(),
            heap_address: self.heap_address,
            stacks: self.stacks,
            stack_bytes: self.stack_bytes,
            unroll,
            check_pointers: self.check_pointers,
        };
        let guarded = ebpf_opt_guard::guard(input::read(self.object, 0)?, &settings);
        let Guarded { object, report: guarding, judged_last, stuck_frames, .. } =
            guarded.map_err(|cause| match cause.is_usage() {
                true => Error::new(ErrorKind::Usage, cause),
                false => Error::in_input(0)(cause),
            })?;
        // What was added takes `CAP_PERFMON`, so no load without it need be kept working.
        let has_code = object.section_named(layout::CONTROL_SECTION).is_some();
        let options = options.clone().privileged(options.privileged || has_code);
        let unwalked = judged_last.into_iter().filter(|_| !is_careful);
        let unwalked = unwalked.map(|id| object.function_name(id).into_owned()).collect();
        let output = rewrite::finish(object, Origins::Guarded { has_code, unwalked }, &options)?;
        Ok(Attempt { guarding, output, stuck_frames: has_code.then_some(stuck_frames) })
    }
}

struct Attempt {
    guarding: Guarding,
    output: Output,
    /// Why frames have not moved into the heap, unless nothing at all was added.
    stuck_frames: Option<Vec<String>>,
}

//! Turning tail calls into jumps. An inlined slot can no longer be changed at run time.
//!
//! ```no_run
//! use ebpf_opt::inline::{Inliner, Slot};
//!
//! let bytes = std::fs::read("parser.o")?;
//! let inliner = Inliner::new("parser.o", &bytes).slot(Slot::new("stages", 1, "parse_ipv6"));
//! let output = inliner.inline(&ebpf_opt::Options::new())?;
//! assert!(!output.report.tail_calls.inlined.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::collections::BTreeMap;

pub use ebpf_opt_fuse::report::{FrozenSlot, InlinedFunction, KeptCall, TailCalls};
use ebpf_opt_fuse::{Inlined, NewName, Settings};
use serde::Serialize;

pub use crate::fuse::inputs::Slot;
use crate::fuse::{Choices, Files, Member, Merge, check_placeholders, convert, renamed, whole};
use crate::rewrite::{Memory, Origins, Rewrite};
use crate::{Options, Output, Result};

/// An object whose tail calls are to be inlined.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inliner<'a> {
    object: Member<'a>,
    slots: Vec<Slot<'a>>,
    choices: Choices,
}

/// What was inlined, and what was not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What became of the tail calls.
    pub tail_calls: TailCalls,
    /// How the objects that slots name were joined to the input.
    #[serde(flatten)]
    pub merge: Merge,
    /// What may not be as the user expects.
    pub warnings: Vec<crate::Warning>,
    /// What the optimizer then did.
    pub optimization: crate::Report,
}

/// The search for the most programs that one function can hold and still be accepted.
#[derive(Clone, Copy)]
struct Search {
    accepted: usize,
    rejected: usize,
}

impl Search {
    fn next(self) -> usize {
        self.accepted.midpoint(self.rejected)
    }
}

impl<'a> Inliner<'a> {
    /// Reports call the object `file`. Its arrays hold what it initialises them with.
    pub fn new(file: &'a str, bytes: &'a [u8]) -> Inliner<'a> {
        Inliner { object: Member::new(file, bytes), slots: Vec::new(), choices: Choices::default() }
    }

    /// Adds to an array's contents, or overrides them. Calls to its other slots stay real.
    pub fn slot(mut self, slot: Slot<'a>) -> Inliner<'a> {
        self.slots.push(slot);
        self
    }

    /// Says that a program array never holds anything but its known slots, so that calls to the
    /// others fall through.
    pub fn closed(mut self, map: impl Into<String>) -> Inliner<'a> {
        self.choices.closed.push(map.into());
        self
    }

    /// Gives a map, variable or function of the input or of a slot's file another name, or with the
    /// same one lets it keep a name that clashes.
    pub fn rename(
        mut self,
        file: impl Into<String>,
        from: impl Into<String>,
        to: impl Into<String>,
    ) -> Inliner<'a> {
        self.choices.renames.push(NewName {
            member: file.into(),
            from: from.into(),
            to: to.into(),
        });
        self
    }

    /// Makes one of the maps or variables with this name in the input and in the slots' files.
    pub fn share(mut self, name: impl Into<String>) -> Inliner<'a> {
        self.choices.share.push(name.into());
        self
    }

    /// Gives the output this licence, if slots bring in other files.
    pub fn license(mut self, text: impl Into<String>) -> Inliner<'a> {
        self.choices.license = Some(text.into());
        self
    }

    /// Inlines from every program, then optimizes. It keeps just enough tail calls for our
    /// model of the verifier, and the kernels of [`Options::verify`], to accept the result.
    /// An error's [`input`](crate::Error::input) counts
    /// the object, then the slots that name a file.
    pub fn inline(&self, options: &Options) -> Result<Output<Report>> {
        let files = Files::read(&[self.object], &self.slots)?.with_placeholders(options);
        let mut settings = files.settings(&self.choices, options);
        let mut searches: BTreeMap<String, Search> = BTreeMap::new();
        let memory = Memory::default();
        loop {
            settings.target_limits =
                searches.iter().map(|(name, search)| (name.clone(), search.next())).collect();
            let (sizes, result) = attempt(&files, &settings, options, &memory)?;
            let is_blamed = |size: &Size| {
                result.as_ref().is_err_and(|error| {
                    error.rejected_programs().iter().any(|name| size.runs_in.contains(name))
                })
            };
            let mut is_settled = true;
            for (name, search) in &mut searches {
                if !sizes.get(name).is_some_and(is_blamed) {
                    search.accepted = search.next();
                    is_settled &= search.next() == search.accepted;
                }
            }
            for (name, size) in sizes.iter().filter(|(_, size)| is_blamed(size)) {
                let search = searches
                    .entry(name.clone())
                    .or_insert(Search { accepted: 0, rejected: size.programs });
                // What was accepted can fail once a subprogram has grown.
                *search = Search {
                    accepted: search.accepted.min(size.programs - 1),
                    rejected: size.programs,
                };
                is_settled = false;
            }
            if is_settled {
                return result;
            }
        }
    }
}

/// What one function has taken in.
struct Size {
    /// How many programs' code it holds, its own included.
    programs: usize,
    /// The programs that it is, or is called by.
    runs_in: Vec<String>,
}

type Attempt = (BTreeMap<String, Size>, Result<Output<Report>>);

fn attempt(
    files: &Files,
    settings: &Settings,
    options: &Options,
    memory: &Memory,
) -> Result<Attempt> {
    let Inlined { object, tail_calls, merge, made_of, mut warnings } =
        ebpf_opt_fuse::inline(&files.inputs(), settings).map_err(convert)?;
    check_placeholders(&object, options)?;
    let mut sizes: BTreeMap<String, Size> = (tail_calls.inlined.iter())
        .map(|function| {
            (
                function.name.clone(),
                Size { programs: function.targets.len() + 1, runs_in: Vec::new() },
            )
        })
        .collect();
    for program in object.programs() {
        for function in object.reachable_functions(program) {
            if let Some(size) = sizes.get_mut(&*object.function_name(function)) {
                size.runs_in.push(object.function_name(program).into_owned());
            }
        }
    }
    let mut joined = made_of.clone();
    joined.retain(|(name, _)| sizes.values().any(|size| size.runs_in.contains(name)));
    let rewrite = || Rewrite {
        object: object.clone(),
        origins: Origins::Derived { inputs: files.contents(), made_of: made_of.clone() },
    };
    // A tail call that stays costs less than a call in each round of a loop. Only the whole is worth a search.
    let is_cheap: whole::Price = |change| change.cost.calls == 0;
    let mending = settings.target_limits.is_empty().then_some(is_cheap);
    let finished = whole::finish(
        (files, &merge, &joined),
        rewrite,
        (whole::Settings::Any, mending),
        &renamed(options, &merge),
        memory,
    );
    let finished = finished.map(|(output, fitted)| {
        warnings.extend(fitted);
        output
    });
    let report = |optimization| Report { tail_calls, merge, warnings, optimization };
    Ok((
        sizes,
        finished.map(|output| Output { bytes: output.bytes, report: report(output.report) }),
    ))
}

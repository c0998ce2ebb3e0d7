//! What a verifier would make of an object's programs, by the model in `ebpf-opt-walk`.

use std::fmt;

use ebpf_ir::setting::Setting;
use ebpf_ir::{Contents, FuncId, Line, Object};
use ebpf_opt_peephole::parallel;
use ebpf_opt_walk::{Conditions, Fault, MAX_PROCESSED, Program, Site, Surroundings, Walk};
use serde::Serialize;

use crate::{KernelVersion, Result, settings};

/// The instructions that are walked for one object, in each of two rounds. Its size is no bound on that.
const OBJECT_BUDGET: u64 = 64 * MAX_PROCESSED;

/// What a model of the verifier makes of a program. Only a kernel can be sure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The series that was modelled.
    pub kernel: KernelVersion,
    /// Instructions processed, up to any rejection.
    pub processed: u64,
    /// Whether paths were left unfinished, as at an instruction that is not modelled.
    #[serde(rename = "partial")]
    pub is_partial: bool,
    /// Why it would not load.
    pub rejection: Option<Rejection>,
}

/// Why a verifier stops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Rejection {
    /// The cause, on one line.
    pub reason: String,
    /// Where, if that is known.
    pub at: Option<Location>,
}

/// An instruction of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Location {
    /// Its function.
    pub function: String,
    /// Its number there, as in a [`dump`](crate::dump).
    pub instruction: usize,
    /// What it was compiled from, if the object has line information.
    #[serde(flatten)]
    pub source: Option<Source>,
}

/// A line of source, as the object records it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Source {
    /// The file, as the compiler named it.
    pub file: String,
    /// The line's number, from 1.
    pub line: u32,
    /// Its text, which is empty if the compiler could not read the file.
    pub text: String,
}

impl Source {
    pub(crate) fn of(object: &Object, line: Line) -> Option<Source> {
        let btf = object.btf.as_ref()?;
        let (file, text) = (btf.string(line.file).into_owned(), btf.string(line.text).into_owned());
        Some(Source { file, line: line.number(), text })
    }

    /// The file without its folders, and the line: `filter.c:12`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file.rsplit('/').next().unwrap_or_default(), self.line)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.text.trim() {
            "" => f.write_str(&self.place()),
            text => write!(f, "{}: {}", self.place(), text.replace('\t', " ")),
        }
    }
}

/// Line 0 marks code that the compiler made up.
fn own_line(object: &Object, slot: &ebpf_ir::Slot) -> Option<Line> {
    Some(object.lines[slot.line?]).filter(|line| line.number() != 0)
}

/// The line of each slot. One without a line of its own goes with the code before it.
pub(crate) fn source_lines(object: &Object, id: FuncId) -> impl Iterator<Item = Option<Line>> {
    object.functions[id].code.slots.iter().scan(None, |last, slot| {
        *last = own_line(object, slot).or(*last);
        Some(*last)
    })
}

impl Location {
    pub(crate) fn of(object: &Object, Site { function, slot }: Site) -> Location {
        let before = object.functions[function].code.slots.iter().take(slot + 1);
        let line = before.rev().find_map(|slot| own_line(object, slot));
        Location {
            function: object.function_name(function).into_owned(),
            instruction: slot,
            source: line.and_then(|line| Source::of(object, line)),
        }
    }

    /// `filter.c:12`, or without line information the function and the instruction: `parse+40`.
    pub fn place(&self) -> String {
        let by_number = || format!("{}+{}", self.function, self.instruction);
        self.source.as_ref().map_or_else(by_number, Source::place)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.function, self.instruction)?;
        self.source.as_ref().map_or(Ok(()), |source| write!(f, ", {source}"))
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.at.as_ref().map_or(Ok(()), |at| write!(f, " ({at})"))
    }
}

/// An object as one loader hands it over.
pub(crate) struct Model<'a> {
    pub object: &'a Object,
    surroundings: Surroundings,
    privileged: bool,
}

impl<'a> Model<'a> {
    pub fn new(
        object: &'a Object,
        values: &[Setting],
        low_capabilities: bool,
    ) -> Result<Model<'a>> {
        let mut loaded = std::borrow::Cow::Borrowed(object);
        for setting in settings::of(object, values) {
            let given = setting.resolve(object).map_err(settings::misfit)?;
            let start = given.variable.offset.saturating_add(given.offset) as usize;
            let section = &mut loaded.to_mut().sections[given.variable.section];
            let Contents::Data { bytes, .. } = &mut section.contents else { continue };
            for (byte, (bits, mask)) in
                bytes.iter_mut().skip(start).zip(given.bytes.iter().zip(&given.mask))
            {
                *byte = *byte & !mask | bits;
            }
        }
        let (surroundings, privileged) = (Surroundings::new(&loaded), !low_capabilities);
        Ok(Model { object, surroundings, privileged })
    }

    pub fn conditions(&self, kernel: KernelVersion) -> Conditions {
        Conditions { privileged: self.privileged, ..Conditions::new(kernel.0) }
    }

    /// The walk of each program. They share a budget, and then those that ran out share another.
    pub fn walk_all(&self, programs: &[FuncId], conditions: Conditions) -> Vec<Walk> {
        let mut walks = vec![Walk::default(); programs.len()];
        let mut due = Vec::from_iter(0..programs.len());
        for _ in 0..2 {
            let Some(share) = OBJECT_BUDGET.checked_div(due.len() as u64) else { break };
            let conditions = Conditions { budget: share.min(MAX_PROCESSED), ..conditions };
            let walk = |index: usize| {
                Program::link(self.object, &self.surroundings, programs[index]).walk(conditions)
            };
            let slots = |index: usize| self.object.functions[programs[index]].code.slots.len();
            for (index, walk) in parallel::by_size(due.clone(), slots, true, walk) {
                walks[index] = walk;
            }
            due.retain(|&index| was_cut_short(&walks[index]));
        }
        walks
    }

    pub fn estimate(&self, walk: &Walk, kernel: KernelVersion) -> Estimate {
        let frames = || {
            let frame = |&(id, bytes)| format!("{} {bytes}", self.object.function_name(id));
            Vec::from_iter(walk.deepest_chain.iter().map(frame)).join(" + ")
        };
        let failure = walk.rejection().filter(|_| !was_cut_short(walk));
        let rejection = failure.map(|failure| Rejection {
            reason: match failure.fault {
                Fault::StackTooDeep => format!("{}: {}", failure.fault, frames()),
                fault => fault.to_string(),
            },
            at: Some(Location::of(self.object, failure.site)),
        });
        let is_partial = walk.unknown.is_some() || was_cut_short(walk);
        Estimate { kernel, processed: walk.processed, is_partial, rejection }
    }

    pub fn estimates(&self, programs: &[FuncId], kernel: KernelVersion) -> Vec<Estimate> {
        let walks = self.walk_all(programs, self.conditions(kernel));
        walks.iter().map(|walk| self.estimate(walk, kernel)).collect()
    }
}

/// Whether it ran into our budget, and not the kernel's.
fn was_cut_short(walk: &Walk) -> bool {
    walk.processed <= MAX_PROCESSED
        && walk.failures.iter().any(|failure| failure.fault == Fault::TooMuchWork)
}

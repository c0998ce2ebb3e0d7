//! The end that all rewrites share: run the passes, write the object, and ask the kernels.

mod attempt;
mod members;
mod memory;
mod retry;
#[cfg(test)]
mod tests;

use ebpf_ir::Object;

pub(crate) use self::members::MemberWork;
pub(crate) use self::memory::Memory;
use crate::verify::Question;
use crate::{
    Error, ErrorKind, KernelVersion, Options, Output, ProgramType, Result, input, settings,
};

/// An object that is ready for the passes.
pub(crate) struct Rewrite<'a> {
    pub object: Object,
    pub origins: Origins<'a>,
}

/// What an object was made from, which decides whether a kernel's refusal is our fault.
pub(crate) enum Origins<'a> {
    /// It is this file, as read.
    Unchanged(&'a [u8]),
    /// It is this bytecode, as read.
    Raw(&'a [u8], ProgramType),
    /// A program that is listed in `made_of` must load if all of its parts do, and any other if its
    /// namesakes in the inputs do. One with neither must load if every program of the inputs does.
    Derived {
        inputs: Vec<&'a [u8]>,
        /// A program of the output, with its parts as an input's position and a program there.
        made_of: Vec<(String, Vec<(usize, String)>)>,
    },
    /// No program may be rejected, whether or not it loaded before.
    Repaired,
}

impl<'a> Origins<'a> {
    /// The file that the object stands for until a pass changes it.
    fn same_as(&self) -> Option<&'a [u8]> {
        match *self {
            Origins::Unchanged(bytes) | Origins::Raw(bytes, _) => Some(bytes),
            Origins::Derived { .. } | Origins::Repaired => None,
        }
    }

    /// Asks about bytes in the same form as the origins.
    fn question<'b>(&self, bytes: &'b [u8], input: Option<usize>) -> Question<'b> {
        let raw = if let Origins::Raw(_, program_type) = *self { Some(program_type) } else { None };
        Question { bytes, input, output_of: None, raw, only: &[], counts_visits: false }
    }

    /// Asks about the origins of the rewrite at `position`.
    fn questions(&self, position: usize) -> Vec<Question<'a>> {
        match self {
            Origins::Derived { inputs, .. } => {
                (0..inputs.len()).map(|input| self.question(inputs[input], Some(input))).collect()
            }
            _ => Vec::from_iter(self.same_as().map(|bytes| self.question(bytes, Some(position)))),
        }
    }
}

/// Optimizes, writes and verifies. The error is `Rejected` if a program that must load does not, even
/// without the passes.
pub(crate) fn finish(object: Object, origins: Origins<'_>, options: &Options) -> Result<Output> {
    finish_attempt(Rewrite { object, origins }, options, &Memory::default())
}

/// As [`finish`], for one of several attempts at the same inputs.
pub(crate) fn finish_attempt(
    rewrite: Rewrite<'_>,
    options: &Options,
    memory: &Memory,
) -> Result<Output> {
    Ok(run(&[rewrite], options, memory)?.remove(0))
}

pub(crate) fn finish_all(rewrites: &[Rewrite<'_>], options: &Options) -> Result<Vec<Output>> {
    run(rewrites, options, &Memory::default())
}

fn run(rewrites: &[Rewrite<'_>], options: &Options, memory: &Memory) -> Result<Vec<Output>> {
    check_names(rewrites, options)?;
    let first = |(position, rewrite): (usize, &Rewrite<'_>)| {
        attempt::run(rewrite, options, &[]).map_err(|error| blame(error, rewrite, position))
    };
    let outputs = rewrites.iter().enumerate().map(first).collect::<Result<Vec<_>>>()?;
    let Some(verifier) = &options.verifier else { return Ok(outputs) };
    // The originals are judged with the values that the outputs have frozen.
    let verifier = verifier.clone().assuming(&options.values);
    let ask = |questions: &[Question<'_>]| {
        memory.ask(questions, &|new| verifier.ask(new, Some(&memory.guests)))
    };
    let mut outputs = retry::settle_all(rewrites, outputs, options, &ask)?;
    let verifier = verifier.target(KernelVersion(options.target().kernel));
    for (Rewrite { origins, .. }, Output { bytes, report }) in rewrites.iter().zip(&mut outputs) {
        let object = match *origins {
            Origins::Raw(_, program_type) => input::read_raw(bytes, program_type),
            _ => input::read(bytes, 0),
        };
        verifier.doubt(&object?, &mut report.verification)?;
    }
    Ok(outputs)
}

/// An object that was made from several inputs is none of them.
fn blame(error: Error, rewrite: &Rewrite<'_>, position: usize) -> Error {
    match &rewrite.origins {
        Origins::Derived { inputs, .. } if inputs.len() > 1 => error,
        _ if error.input().is_some() || error.kind() == ErrorKind::NoKernel => error,
        _ => error.at(position),
    }
}

/// A misspelled name would otherwise be ignored in silence.
fn check_names(rewrites: &[Rewrite<'_>], options: &Options) -> Result<()> {
    let refuse = |message: String| Err(Error::new(ErrorKind::Usage, message));
    let objects = || rewrites.iter().map(|rewrite| &rewrite.object);
    let passes: Vec<_> = crate::passes().iter().map(|pass| pass.name).collect();
    for name in options.passes.iter().flatten().chain(&options.skip) {
        if !passes.contains(&name.as_str()) {
            return refuse(format!("no pass is called {name:?}; there are {}", passes.join(", ")));
        }
    }
    for name in &options.keep {
        if objects().all(|object| object.function_named(name).is_none()) {
            return refuse(format!(
                "there is no function {name:?} to keep; if the compiler inlined it, mark it __noinline"
            ));
        }
    }
    settings::check_names(objects(), &options.values)?;
    if let (Some(setting), crate::Level::Off) = (options.values.first(), options.level) {
        return refuse(format!("{:?} cannot be frozen with the optimizer off", setting.path));
    }
    Ok(())
}

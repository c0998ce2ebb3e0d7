//! The end that all rewrites share: run the passes, write the object, and ask the kernels.

mod attempt;
mod members;
mod memory;
mod origins;
pub(crate) mod proving;
mod retry;
#[cfg(test)]
mod tests;

use ebpf_ir::Object;

pub(crate) use self::members::MemberWork;
pub(crate) use self::memory::Memory;
use self::origins::blame;
pub(crate) use self::origins::{Origins, Rewrite};
use crate::verify::Question;
use crate::{Error, ErrorKind, KernelVersion, Options, Output, Result, input, settings};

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

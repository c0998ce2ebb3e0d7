//! Walks programs that were made of several, since their parts now share the verifier's limits.

use std::collections::BTreeSet;

use ebpf_ir::Object;
use ebpf_opt_fuse::report::{Merge, NameKind};
use ebpf_opt_walk::{Conditions, Excess, Program, Surroundings, excess};

use super::Files;
use crate::fit::Change;
use crate::rescue::{has_accepted, rescue};
use crate::rewrite::{Memory, Rewrite, finish_attempt};
use crate::{Error, ErrorKind, Options, Output, Result, Warning};

/// A program of the output, with its parts as an input's position and a program there.
pub(crate) type MadeOf = (String, Vec<(usize, String)>);

/// Says whether a change is worth its cost at run time.
pub(crate) type Price = fn(&Change) -> bool;

/// Whether to fail for what only some values of the read-only variables would lead to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Settings {
    AsInObject,
    Any,
}

/// Optimizes, writes and verifies. Where that ends in a rejection of one of `joined`, the result is made to
/// fit if it can be, and if there is an `is_cheap` that takes each of the changes.
pub(crate) fn finish<'a>(
    (files, merge, joined): (&Files, &Merge, &[MadeOf]),
    rewrite: impl Fn() -> Rewrite<'a>,
    (settings, is_cheap): (Settings, Option<Price>),
    options: &Options,
    memory: &Memory,
) -> Result<(Output, Option<Warning>)> {
    let (unfit, error) = match finish_attempt(rewrite(), options, memory) {
        Ok(output) => match check(files, joined, &output, settings, options) {
            Ok(()) => return Ok((output, None)),
            Err(error) => (Some(output), error),
        },
        Err(error) => (None, error),
    };
    let programs = error.rejected_programs();
    let fitted = || {
        let (_, is_cheap) = programs.first().zip(is_cheap)?;
        let unverified = Options { verifier: None, ..options.clone() };
        let output = unfit.or_else(|| finish_attempt(rewrite(), &unverified, memory).ok())?;
        let mut careful = options.clone();
        if !options.inlines_functions() {
            careful.keep.extend(authors_functions(
                files,
                merge,
                &Object::read(&output.bytes).ok()?,
            ));
        }
        let (output, warning) = rescue(output, programs, &careful, is_cheap)?;
        check(files, joined, &output, settings, options).ok()?;
        Some((output, Some(warning)))
    };
    fitted().ok_or(error)
}

/// The subprograms of `output` that the inputs had too. Nobody asked for `fit`, so whatever attaches to
/// one must still find it. Those that joining made are free to go.
fn authors_functions(files: &Files, merge: &Merge, output: &Object) -> Vec<String> {
    let subprograms = |object: &Object| {
        let ids = object.functions.iter().map(|(id, _)| id).filter(|&id| !object.is_program(id));
        Vec::from_iter(ids.map(|id| object.function_name(id).into_owned()))
    };
    let renames = merge.renames.iter().filter(|it| it.kind == NameKind::Function);
    let mut known = BTreeSet::from_iter(renames.map(|it| it.to.clone()));
    known.extend(files.inputs().files.iter().flat_map(|file| subprograms(file.object)));
    let is_known = |name: &String| known.contains(name) && output.function_named(name).is_some();
    subprograms(output).into_iter().filter(is_known).collect()
}

/// Fails if a verifier would reject one of `joined`, and take each of its parts.
fn check(
    files: &Files,
    joined: &[MadeOf],
    output: &Output,
    settings: Settings,
    options: &Options,
) -> Result<()> {
    if joined.is_empty() {
        return Ok(());
    }
    let object =
        Object::read(&output.bytes).map_err(|cause| Error::new(ErrorKind::Input, cause))?;
    let surroundings = Surroundings::new(&object);
    let inputs = files.inputs();
    let around = Vec::from_iter(inputs.files.iter().map(|file| Surroundings::new(file.object)));
    let link_part = |(input, name): &(usize, String)| {
        let file = inputs.selections[*input].file;
        let object = inputs.files[file].object;
        Some(Program::link(object, &around[file], object.function_named(name)?))
    };

    let (mut reasons, mut rejected) = (Vec::new(), Vec::new());
    for (name, parts) in joined {
        let programs: Option<Vec<Program>> = parts.iter().map(link_part).collect();
        let Some((id, programs)) = object.function_named(name).zip(programs) else { continue };
        let is_wanted = |conditions: Conditions| {
            let settles = |answer| has_accepted(answer, name, conditions);
            (settings == Settings::Any || !conditions.any_settings)
                && !output.report.verification.iter().any(settles)
        };
        let whole = Program::link(&object, &surroundings, id);
        if let Some(excess) = excess(&programs, &whole, options.target(), is_wanted) {
            reasons.push(describe(name, parts, &excess));
            rejected.push(name.clone());
        }
    }
    if rejected.is_empty() {
        Ok(())
    } else {
        Err(Error::rejection(&reasons.join("\n"), rejected, false))
    }
}

fn describe(program: &str, parts: &[(usize, String)], excess: &Excess) -> String {
    let Excess { conditions, failure, shares } = excess;
    let loader = if conditions.privileged { "" } else { " from a loader without CAP_PERFMON" };
    let shares = parts.iter().zip(shares).map(|((_, name), share)| format!("{name} {share}"));
    format!(
        "Linux {} would reject {program}{loader}, so nothing was written: {}. \
         Split the chain. Each member's share of the instructions processed, as estimated: {}",
        conditions.kernel,
        failure.fault,
        Vec::from_iter(shares).join(", ")
    )
}

//! The campaign on `fit`: C that a stock kernel rejects must do there, once fitted, what it does here.
//!
//! An old verifier that is misled removes code as dead, which only a run on that kernel shows.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use ebpf_ir::Object;
use ebpf_opt::fit::Fit;
use ebpf_opt::{KernelVersion, Options};
use ebpf_opt_verify::{self as verify, Error};

use super::{Failure, INPUTS, Symptom, Tally, Trouble, attempt};
use crate::behaviour::Behaviour;
use crate::generate::c::{COMPILERS, compile, rejected};
use crate::generate::{Input, PROGRAM, inputs};
use crate::image::Image;
use crate::kernel;
use crate::link::link;

/// A program's number, its fitted object, and a digest of each run of the original in this kernel.
pub type Prepared = (u64, Vec<u8>, Vec<u64>);

fn image(bytes: &[u8]) -> Result<Image, Trouble> {
    Ok(link(&Object::read(bytes)?)?)
}

fn inputs_for(image: &Image, number: u64) -> Vec<Input> {
    inputs(image, number).take(INPUTS).collect()
}

/// The digests of an object's runs in this kernel, or why that rejects it.
fn run(object: &[u8], inputs: &[Input]) -> Result<Result<Vec<u64>, Failure>, Trouble> {
    let loaded = match verify::load(object, &verify::Options::new()) {
        Err(Error::NotLoaded { failure, .. }) => {
            return Ok(Err(Symptom::Rejected.with(format!("{failure}\n{}", failure.log))));
        }
        loaded => loaded?,
    };
    let digest = |input: &Input| {
        let (Behaviour { outcome, maps }, mut hasher) =
            (kernel::run(loaded.program(PROGRAM)?, loaded.maps(), input)?, DefaultHasher::new());
        (outcome.result, outcome.packet, maps).hash(&mut hasher);
        Ok::<_, Error>(hasher.finish())
    };
    Ok(Ok(inputs.iter().map(digest).collect::<Result<_, _>>()?))
}

/// Fits the program with this number for `kernel`, and compares it with its original in the interpreter.
/// With `asks_kernel`, the result says what the original does in this one.
pub fn prepare(
    number: u64,
    kernel: KernelVersion,
    asks_kernel: bool,
    tally: &mut Tally,
    mut report: impl FnMut(String),
) -> Result<Option<Prepared>, Trouble> {
    let compiler = COMPILERS[number as usize % COMPILERS.len()];
    let build = |is_unsafe| match compile(&rejected::source(number, is_unsafe), compiler) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(None),
        built => built.map(Some).map_err(|error| format!("cannot run {}: {error}", compiler.0)),
    };
    let (Some(original), Some(twin)) = (build(false)?, build(true)?) else {
        return Ok(None).inspect(|_| tally.count("programs that the compiler refuses"));
    };
    let options = Options::new().kernel(kernel).privileged(true);
    let mut fail = |tally: &mut Tally, Failure { symptom, detail }| {
        tally.is_news(symptom, "fit");
        report(format!(
            "{symptom:?}: C program {number} ({} -mcpu={}, for {kernel}): {detail}",
            compiler.0, compiler.1
        ));
        Ok(None)
    };
    tally.count("programs for fit");
    if Fit::new(&twin).fit(&options).is_ok_and(|output| output.report.changed) {
        return fail(tally, Symptom::HiddenBug.with("its unsafe twin was made to fit"));
    }
    let mut is_refused = false;
    let fitting = || {
        Fit::new(&original).fit(&options).inspect_err(|error| is_refused = error.misfit().is_some())
    };
    let output = match attempt(fitting) {
        Err(_) if is_refused => {
            return Ok(None).inspect(|_| tally.count("programs that do not fit"));
        }
        Err(failure) => return fail(tally, failure),
        Ok(output) if !output.report.changed => {
            return Ok(None).inspect(|_| tally.count("programs that fit as they are"));
        }
        Ok(output) => output,
    };
    tally.count("programs made to fit");
    for change in &output.report.changes {
        *tally.rewrites.entry(change.remedy.to_owned()).or_default() += 1;
    }
    let (before, after) = (image(&original)?, image(&output.bytes)?);
    let inputs = inputs_for(&before, number);
    for input in &inputs {
        let expected = Behaviour::interpreted(&before, PROGRAM, input)?;
        let got = Behaviour::interpreted(&after, PROGRAM, input);
        if let Some(difference) =
            got.map_or_else(|fault| Some(fault.to_string()), |got| expected.difference(&got))
        {
            return fail(tally, Symptom::Behaviour.with(difference));
        }
    }
    if !asks_kernel {
        return Ok(None);
    }
    let digests = match (run(&original, &inputs)?, run(&output.bytes, &inputs)?) {
        (Ok(old), Ok(new)) if old != new => {
            return fail(tally, Symptom::KernelBehaviour.with("in this kernel"));
        }
        (_, Err(failure)) => return fail(tally, failure),
        // Where no kernel takes the original, the interpreter has vouched for the output.
        (_, Ok(new)) => new,
    };
    Ok(Some((number, output.bytes, digests)))
}

/// Has the running kernel, which is a stock one, load and run a fitted object.
pub fn replay(
    (number, object, expected): &Prepared,
    tally: &mut Tally,
    mut report: impl FnMut(String),
) -> Result<(), Trouble> {
    let failure = match run(object, &inputs_for(&image(object)?, *number))? {
        Ok(got) if got == *expected => {
            return Ok(())
                .inspect(|()| tally.count("fitted programs that do the same in a stock kernel"));
        }
        Ok(_) => Symptom::KernelBehaviour.with("in a stock kernel"),
        Err(failure) => failure,
    };
    tally.is_news(failure.symptom, "fit");
    report(format!("{:?}: C program {number}: {}", failure.symptom, failure.detail));
    Ok(())
}

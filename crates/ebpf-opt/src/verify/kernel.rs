//! Puts questions to the running kernel, or to guests.

use std::path::Path;

use ebpf_opt_verify as kernel;

use super::{Cost, Failure, ProgramVerdict, Progress, Question, Verdict, Verification, Verifier};
use crate::{Error, ErrorKind, Result};

type Job<'a> = (&'a [u8], &'a kernel::Options);
type Answers = Vec<std::result::Result<kernel::Report, kernel::Error>>;

pub(super) fn ask(
    verifier: &Verifier,
    questions: &[Question<'_>],
) -> Result<Vec<Vec<Verification>>> {
    let common = verifier.values.iter().fold(
        kernel::Options::new().low_capabilities(verifier.low_capabilities),
        |options, (name, value)| options.set(name, *value),
    );
    let options =
        |question: &Question<'_>| question.only.iter().fold(common.clone(), kernel::Options::only);
    let options: Vec<_> = questions.iter().map(options).collect();
    let jobs: Vec<_> = questions.iter().map(|question| question.bytes).zip(&options).collect();
    let raw = questions.first().and_then(|question| question.raw);
    let raw = raw.map(|program_type| kernel::ProgramType(program_type.0.number()));
    let by_kernel = if verifier.images.is_empty() {
        let here = |&(bytes, options): &Job<'_>| match raw {
            Some(program_type) => kernel::verify_raw(bytes, program_type, options),
            None => kernel::verify(bytes, options),
        };
        vec![jobs.iter().map(here).collect()]
    } else {
        // A mistyped last image should not cost the boots before it.
        for image in &verifier.images {
            kernel::Guest::new(image).check_image().map_err(|cause| error(cause, None))?;
        }
        verifier
            .images
            .iter()
            .map(|image| boot(verifier, image, &jobs, raw))
            .collect::<Result<_>>()?
    };
    let mut answers = vec![Vec::new(); questions.len()];
    for reports in by_kernel {
        for ((report, question), answers) in reports.into_iter().zip(questions).zip(&mut answers) {
            let report = report.map_err(|cause| error(cause, question.input))?;
            answers.push(verification(report, verifier.low_capabilities));
        }
    }
    Ok(answers)
}

fn boot(
    verifier: &Verifier,
    image: &Path,
    jobs: &[Job<'_>],
    raw: Option<kernel::ProgramType>,
) -> Result<Answers> {
    let tell = |done| {
        if let Some(listener) = &verifier.listener {
            listener.0(Progress { image, done, total: jobs.len() });
        }
    };
    let guest = kernel::Guest::new(image).kvm(verifier.kvm);
    let guest = verifier.timeout.into_iter().fold(guest, kernel::Guest::timeout);
    tell(None);
    let answers = match raw {
        Some(program_type) => guest.verify_raw(jobs, program_type, |done| tell(Some(done))),
        None => guest.verify(jobs, |done| tell(Some(done))),
    };
    answers.map_err(|cause| error(cause, None))
}

/// A missing kernel is no input's fault.
pub(crate) fn error(cause: kernel::Error, input: Option<usize>) -> Error {
    match input {
        _ if cause.is_no_kernel() => Error::new(ErrorKind::NoKernel, cause),
        Some(position) => Error::in_input(position)(cause),
        None => Error::new(ErrorKind::Input, cause),
    }
}

fn verification(report: kernel::Report, low_capabilities: bool) -> Verification {
    let program = |program: kernel::ProgramReport| ProgramVerdict {
        name: program.name,
        program_type: program.program_type.map(|program_type| program_type.to_string()),
        verdict: match program.verdict {
            kernel::Verdict::Accepted(_) => Verdict::Accepted,
            kernel::Verdict::Rejected(_) => Verdict::Rejected,
            kernel::Verdict::Unverifiable(_) => Verdict::Unverifiable,
        },
        cost: program.verdict.cost().map(|cost| Cost {
            processed: cost.processed,
            total_states: cost.total_states,
            peak_states: cost.peak_states,
            jit_bytes: cost.jit_bytes,
            stack_depth: cost.stack_depth,
        }),
        failure: program.verdict.failure().map(|failure| Failure {
            reason: failure.reason.clone(),
            source: failure.source.as_ref().map(ToString::to_string),
            log: failure.log.clone(),
        }),
        cost_before: None,
        retry: None,
    };
    Verification {
        kernel: report.kernel,
        low_capabilities,
        programs: report.programs.into_iter().map(program).collect(),
        assumptions: report.assumptions,
    }
}

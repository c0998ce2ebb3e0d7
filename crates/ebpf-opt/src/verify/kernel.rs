//! Puts questions to the running kernel, or to guests.

use std::path::Path;

use ebpf_opt_verify as kernel;

use super::{Cost, Failure, ProgramVerdict, Progress, Question, Verdict, Verification, Verifier};
use crate::{Error, ErrorKind, Result};

/// For each question, the answer of each kernel.
pub(super) fn ask(
    verifier: &Verifier,
    questions: &[Question<'_>],
) -> Result<Vec<Vec<Verification>>> {
    let options = verifier.values.iter().fold(
        kernel::Options::new().low_capabilities(verifier.low_capabilities),
        |options, (name, value)| options.set(name, *value),
    );
    let jobs: Vec<_> = questions.iter().map(|question| (question.bytes, &options)).collect();
    let by_kernel = if verifier.images.is_empty() {
        vec![jobs.iter().map(|(bytes, options)| kernel::verify(bytes, options)).collect()]
    } else {
        verifier.images.iter().map(|image| boot(verifier, image, &jobs)).collect::<Result<_>>()?
    };
    let mut answers = vec![Vec::new(); questions.len()];
    for reports in by_kernel {
        for ((report, question), answers) in reports.into_iter().zip(questions).zip(&mut answers) {
            answers.push(verification(report.map_err(|cause| error(cause, Some(question.input)))?));
        }
    }
    Ok(answers)
}

type Answers = Vec<std::result::Result<kernel::Report, kernel::Error>>;

fn boot(verifier: &Verifier, image: &Path, jobs: &[(&[u8], &kernel::Options)]) -> Result<Answers> {
    let tell = |done| {
        if let Some(listener) = &verifier.listener {
            listener.0(Progress { image, done, total: jobs.len() });
        }
    };
    let guest = kernel::Guest::new(image).kvm(verifier.kvm);
    let guest = verifier.timeout.into_iter().fold(guest, kernel::Guest::timeout);
    tell(None);
    guest.verify(jobs, |done| tell(Some(done))).map_err(|cause| error(cause, None))
}

/// A missing kernel is no input's fault.
pub(crate) fn error(cause: kernel::Error, input: Option<usize>) -> Error {
    match input {
        _ if cause.is_no_kernel() => Error::new(ErrorKind::NoKernel, cause),
        Some(position) => Error::in_input(position)(cause),
        None => Error::new(ErrorKind::Input, cause),
    }
}

fn verification(report: kernel::Report) -> Verification {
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
        programs: report.programs.into_iter().map(program).collect(),
        assumptions: report.assumptions,
    }
}

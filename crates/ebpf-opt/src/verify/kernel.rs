//! Puts questions to the running kernel, or to guests.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ebpf_ir::Object;
use ebpf_opt_verify as kernel;

use super::question::{OnHang, Question};
use super::report::Work;
use super::{Cost, Failure, ProgramVerdict, Progress, Verdict, Verification, Verifier};
use crate::{Error, ErrorKind, Result, settings};

type Job<'a> = (&'a [u8], &'a kernel::Options);
type Answer = std::result::Result<kernel::Report, kernel::Error>;

/// The guests that stay up between questions, by image.
#[derive(Default)]
pub(crate) struct Guests(RefCell<HashMap<PathBuf, kernel::Session>>);

pub(super) fn ask(
    verifier: &Verifier,
    questions: &[Question<'_>],
    on_hang: OnHang,
    guests: Option<&Guests>,
) -> Result<Vec<Vec<Verification>>> {
    let options = questions.iter().map(|question| options(verifier, question));
    let options = options.collect::<Result<Vec<_>>>()?;
    let jobs: Vec<_> = questions.iter().map(|question| question.bytes).zip(&options).collect();
    let raw = questions.first().and_then(|question| question.raw);
    let raw = raw.map(|program_type| kernel::ProgramType(program_type.0.number()));
    let survey = Survey { verifier, questions, jobs: &jobs, raw, on_hang };

    // A mistyped last image should not cost the boots before it.
    for image in &verifier.images {
        kernel::Guest::new(image).check_image().map_err(|cause| error(cause, None))?;
    }
    let mut by_kernel = Vec::new();
    if verifier.images.is_empty() {
        by_kernel.push(survey.here()?);
    }
    for image in &verifier.images {
        by_kernel.push(survey.in_guest(image, guests)?);
    }
    let mut answers = vec![Vec::new(); questions.len()];
    for of_kernel in by_kernel {
        answers.iter_mut().zip(of_kernel).for_each(|(answers, answer)| answers.push(answer));
    }
    Ok(answers)
}

fn options(verifier: &Verifier, question: &Question<'_>) -> Result<kernel::Options> {
    let options = kernel::Options::new().low_capabilities(verifier.low_capabilities);
    let options = options.count_visits(question.counts_visits);
    let options = question.only.iter().fold(options, kernel::Options::only);
    if verifier.values.is_empty() || question.raw.is_some() {
        return Ok(options);
    }
    let object = Object::read(question.bytes).map_err(|cause| Error::new(ErrorKind::Input, cause));
    let options = object.and_then(|object| settings::supply(options, &object, &verifier.values));
    options.map_err(|error| question.input.into_iter().fold(error, Error::at))
}

/// The questions, ready for any kernel.
struct Survey<'a> {
    verifier: &'a Verifier,
    questions: &'a [Question<'a>],
    jobs: &'a [Job<'a>],
    raw: Option<kernel::ProgramType>,
    on_hang: OnHang,
}

impl Survey<'_> {
    fn here(&self) -> Result<Vec<Verification>> {
        let ask = |&(bytes, options): &Job<'_>| match self.raw {
            Some(program_type) => kernel::verify_raw(bytes, program_type, options),
            None => kernel::verify(bytes, options),
        };
        let answers = self.jobs.iter().map(ask).zip(self.questions);
        answers.map(|(answer, question)| self.convert(answer, question)).collect()
    }

    /// Boots once, and once more after each object that the guest does not get through.
    fn in_guest(&self, image: &Path, guests: Option<&Guests>) -> Result<Vec<Verification>> {
        let guest = kernel::Guest::new(image).kvm(self.verifier.kvm);
        let guest = self.verifier.timeout.into_iter().fold(guest, kernel::Guest::timeout);
        let kept = guests.and_then(|guests| guests.0.borrow_mut().remove(image));
        let mut session = kept.unwrap_or_else(|| guest.session(guests.is_some()));
        let mut answers = Vec::new();
        while answers.len() < self.jobs.len() {
            let start = answers.len();
            let (jobs, questions) = (&self.jobs[start..], &self.questions[start..]);
            let tell = |done| {
                if let Some(listener) = &self.verifier.listener {
                    listener.0(Progress { image, done, total: self.jobs.len() });
                }
            };
            let booted = session.verify(jobs, self.raw, |done| tell(done.map(|done| start + done)));
            let others_count = start > 0 || self.verifier.images.len() > 1;
            match booted {
                Ok(given) => {
                    for (answer, question) in given.into_iter().zip(questions) {
                        answers.push(self.convert(answer, question)?);
                    }
                }
                Err(kernel::Error::NoBoot { cause, .. })
                    if self.on_hang == OnHang::GoOn && others_count =>
                {
                    let kernel = image.display().to_string();
                    let cause = format!("{kernel} did not boot: {cause}");
                    let unasked = |question| self.unfinished(question, &kernel, &[], &cause);
                    answers.extend(questions.iter().map(unasked));
                }
                Err(cause) => return Err(error(cause, None)),
            }
        }
        if let Some(guests) = guests {
            guests.0.borrow_mut().insert(image.to_owned(), session);
        }
        Ok(answers)
    }

    fn convert(&self, answer: Answer, question: &Question<'_>) -> Result<Verification> {
        match answer {
            Ok(report) => Ok(Verification {
                kernel: report.kernel,
                low_capabilities: self.verifier.low_capabilities,
                programs: report.programs.iter().map(verdict).collect(),
                assumptions: report.assumptions,
                ..Verification::default()
            }),
            Err(ref cause @ kernel::Error::Unfinished { ref kernel, ref judged, .. }) => {
                let cause = match question.input {
                    Some(_) => cause.to_string(),
                    None => format!("the output: {cause}"),
                };
                if self.on_hang == OnHang::GoOn {
                    return Ok(self.unfinished(question, kernel, judged, &cause));
                }
                let error = Error::new(ErrorKind::NoKernel, cause);
                Err(question.input.or(question.output_of).into_iter().fold(error, Error::at))
            }
            Err(cause) => Err(error(cause, question.input)),
        }
    }

    fn unfinished(
        &self,
        question: &Question<'_>,
        kernel: &str,
        judged: &[kernel::ProgramReport],
        cause: &str,
    ) -> Verification {
        let object = Object::read(question.bytes).unwrap_or_default();
        let program = |id| {
            let name = object.function_name(id);
            let unjudged = || ProgramVerdict {
                failure: Some(Failure::new("the guest stopped before it gave a verdict")),
                ..ProgramVerdict::new(&name, Verdict::Unverifiable)
            };
            judged.iter().find(|program| program.name == name).map_or_else(unjudged, verdict)
        };
        Verification {
            kernel: kernel.to_owned(),
            low_capabilities: self.verifier.low_capabilities,
            programs: object.programs().map(program).collect(),
            unfinished: Some(cause.to_owned()),
            ..Verification::default()
        }
    }
}

/// A missing kernel is no input's fault.
pub(crate) fn error(cause: kernel::Error, input: Option<usize>) -> Error {
    match input {
        _ if cause.is_no_kernel() => Error::new(ErrorKind::NoKernel, cause),
        Some(position) => Error::in_input(position)(cause),
        None => Error::new(ErrorKind::Input, cause),
    }
}

fn verdict(program: &kernel::ProgramReport) -> ProgramVerdict {
    let verdict = match program.verdict {
        kernel::Verdict::Accepted(_) => Verdict::Accepted,
        kernel::Verdict::Rejected(_) => Verdict::Rejected,
        kernel::Verdict::Unverifiable(_) => Verdict::Unverifiable,
    };
    ProgramVerdict {
        program_type: program.program_type.map(|program_type| program_type.to_string()),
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
        work: program.work.as_ref().map_or_else(Work::default, |work| Work {
            processed: work.processed,
            stopped_at: work.stopped_at,
            visits: work.visits.iter().map(|it| (it.calls.clone(), it.counts.clone())).collect(),
        }),
        ..ProgramVerdict::new(&program.name, verdict)
    }
}

//! Showing outputs to kernels, and giving up rewrites until what loaded before loads again.
//!
//! A program that regressed is first kept as it was, which is safe. Then each pass in turn is left
//! out for it, all in one question, and the smallest result that every kernel accepts wins.

use super::attempt::{self, Concession};
use super::origins::{Origins, Rewrite, blame};
use crate::verify::{Failure, ProgramVerdict, Question, Retry, Verdict, Verification};
use crate::{Error, Options, Output, Result};

/// For each question, the answer of each kernel.
pub(super) type Ask<'a> = &'a dyn Fn(&[Question<'_>]) -> Result<Vec<Vec<Verification>>>;

pub(super) fn settle_all(
    rewrites: &[Rewrite<'_>],
    outputs: Vec<Output>,
    options: &Options,
    ask: Ask<'_>,
) -> Result<Vec<Output>> {
    let (mut questions, mut counts) = (Vec::new(), Vec::new());
    for (position, (Rewrite { origins, .. }, output)) in rewrites.iter().zip(&outputs).enumerate() {
        let originals = origins.questions(position);
        counts.push(originals.len());
        questions.extend(originals);
        let output_of = (counts[position] <= 1).then_some(position);
        let own = Question { output_of, ..origins.question(&output.bytes, None) };
        questions.extend(output.report.changed.then_some(own));
    }
    let mut answers = ask(&questions)?.into_iter();
    let settle = |(position, mut output): (usize, Output)| {
        let originals: Vec<_> = answers.by_ref().take(counts[position]).collect();
        let own = if output.report.changed { answers.next() } else { originals.first().cloned() };
        output.report.verification = own.unwrap_or_default();
        let trial = Trial { rewrite: &rewrites[position], options, originals, ask };
        trial.settle(output).map_err(|error| blame(error, trial.rewrite, position))
    };
    outputs.into_iter().enumerate().map(settle).collect()
}

struct Trial<'a> {
    rewrite: &'a Rewrite<'a>,
    options: &'a Options,
    /// For each input, the answer of each kernel.
    originals: Vec<Vec<Verification>>,
    ask: Ask<'a>,
}

struct Regression {
    program: String,
    kernel: String,
    failure: Failure,
}

impl Trial<'_> {
    fn settle(&self, mut output: Output) -> Result<Output> {
        let passes: Vec<_> = output.report.passes.iter().map(|pass| pass.name.clone()).collect();
        let mut concessions = Vec::<Concession>::new();
        loop {
            let regressions = self.regressions(&output.report.verification);
            if regressions.is_empty() {
                break;
            }
            let conceded = concessions.len();
            for Regression { program, kernel, failure } in &regressions {
                if concessions.iter().all(|concession| concession.program != *program) {
                    let reason = format!("{kernel}: {failure}");
                    concessions.push(Concession { program: program.clone(), reason, skip: None });
                }
            }
            if concessions.len() == conceded || passes.is_empty() {
                return Err(rejection(regressions));
            }
            output = self.verified(&concessions)?;
        }
        if !concessions.is_empty() {
            let milder = self.mildest(&concessions, &passes)?;
            if milder.iter().any(|concession| concession.skip.is_some()) {
                let better = self.verified(&milder)?;
                if self.regressions(&better.report.verification).is_empty() {
                    (output, concessions) = (better, milder);
                }
            }
        }
        self.annotate(&mut output.report.verification, &concessions);
        Ok(output)
    }

    fn verified(&self, concessions: &[Concession]) -> Result<Output> {
        let mut output = attempt::run(self.rewrite, self.options, concessions)?;
        let question = self.rewrite.origins.question(&output.bytes, None);
        output.report.verification = (self.ask)(&[question])?.remove(0);
        Ok(output)
    }

    /// Replaces each concession by that of the one pass whose absence is enough and costs least.
    fn mildest(&self, concessions: &[Concession], passes: &[String]) -> Result<Vec<Concession>> {
        let without = |pass: &String| {
            let one = |concession: &Concession| Concession {
                skip: Some(pass.clone()),
                ..concession.clone()
            };
            attempt::run(self.rewrite, self.options, &Vec::from_iter(concessions.iter().map(one)))
        };
        let candidates = passes.iter().map(without).collect::<Result<Vec<_>>>()?;
        let only: Vec<_> =
            concessions.iter().map(|concession| concession.program.clone()).collect();
        let questions: Vec<_> = (candidates.iter())
            .map(|output| Question {
                only: &only,
                ..self.rewrite.origins.question(&output.bytes, None)
            })
            .collect();
        let regressions: Vec<_> =
            (self.ask)(&questions)?.iter().map(|answer| self.regressions(answer)).collect();
        let mildest = |concession: &Concession| {
            let loads =
                |&index: &usize| regressions[index].iter().all(|r| r.program != concession.program);
            let slots = |&index: &usize| {
                let mut programs = candidates[index].report.programs.iter();
                programs
                    .find(|program| program.name == concession.program)
                    .map(|program| program.slots_after)
            };
            let best = (0..passes.len()).filter(loads).min_by_key(slots);
            Concession { skip: best.map(|index| passes[index].clone()), ..concession.clone() }
        };
        Ok(concessions.iter().map(mildest).collect())
    }

    /// What one kernel said of the programs that `program` was made from.
    fn parts(&self, kernel: usize, program: &str) -> Vec<&ProgramVerdict> {
        let all = |input: usize| self.originals[input][kernel].programs.iter();
        if let Origins::Derived { made_of, .. } = &self.rewrite.origins
            && let Some((_, parts)) = made_of.iter().find(|(name, _)| name == program)
        {
            return parts
                .iter()
                .flat_map(|(input, name)| all(*input).filter(|part| part.name == *name))
                .collect();
        }
        let everything = (0..self.originals.len()).flat_map(all);
        let namesakes: Vec<_> = everything.clone().filter(|part| part.name == program).collect();
        if namesakes.is_empty() { everything.collect() } else { namesakes }
    }

    fn regressions(&self, answers: &[Verification]) -> Vec<Regression> {
        let mut found = Vec::new();
        for (kernel, answer) in answers.iter().enumerate() {
            for program in &answer.programs {
                let parts = self.parts(kernel, &program.name);
                let failure = match &program.failure {
                    _ if parts.iter().any(|part| part.verdict != Verdict::Accepted) => None,
                    Some(_) if parts.is_empty() && program.verdict == Verdict::Unverifiable => None,
                    Some(failure) => Some(failure.clone()),
                    // Where the type is a guess, loading as another type is no consolation.
                    None => (parts.first())
                        .filter(|part| {
                            self.rewrite.origins.same_as().is_some()
                                && part.program_type != program.program_type
                        })
                        .map(|_| Failure::new("it loads only as another type of program")),
                };
                found.extend(failure.map(|failure| Regression {
                    program: program.name.clone(),
                    kernel: answer.kernel.clone(),
                    failure,
                }));
            }
        }
        found
    }

    fn annotate(&self, answers: &mut [Verification], concessions: &[Concession]) {
        for (kernel, answer) in answers.iter_mut().enumerate() {
            for program in &mut answer.programs {
                let parts = self.parts(kernel, &program.name);
                if self.rewrite.origins.same_as().is_some() {
                    program.cost_before = parts.first().and_then(|original| original.cost);
                }
                let failed = parts.iter().filter_map(|part| Some((part, part.failure.as_ref()?)));
                let culprit = failed.min_by_key(|(part, _)| part.verdict != Verdict::Rejected);
                if let Some((part, failure)) =
                    culprit.filter(|_| program.verdict != Verdict::Accepted)
                {
                    let reason = format!(
                        "the original {} does not load here: {}",
                        part.name, failure.reason
                    );
                    program.failure = Some(Failure { reason, ..failure.clone() });
                    (program.verdict, program.original_fails) = (part.verdict, true);
                }
                let concession =
                    concessions.iter().find(|concession| concession.program == program.name);
                program.retry = concession.map(|Concession { reason, skip, .. }| Retry {
                    reason: reason.clone(),
                    skipped: Vec::from_iter(skip.clone()),
                    kept: skip.is_none(),
                });
            }
        }
    }
}

fn rejection(regressions: Vec<Regression>) -> Error {
    let describe = |Regression { program, kernel, failure }: &Regression| {
        format!(
            "Linux {kernel} rejects {program}, so nothing was written: {failure}\n{}",
            failure.log.trim_end()
        )
    };
    let message = Vec::from_iter(regressions.iter().map(describe)).join("\n");
    let is_too_costly = regressions.iter().any(|regression| regression.failure.is_too_costly());
    let mut programs = Vec::from_iter(regressions.into_iter().map(|regression| regression.program));
    programs.sort();
    programs.dedup();
    Error::rejection(message.trim_end(), programs, is_too_costly)
}

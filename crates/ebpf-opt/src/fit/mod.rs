//! Makes a correct program load on a kernel that rejects it. An unsafe one stays rejected.
//!
//! ```no_run
//! use ebpf_opt::fit::Fit;
//!
//! let bytes = std::fs::read("firewall.o")?;
//! let output = Fit::new(&bytes).budget(100_000).fit(&ebpf_opt::Options::new().privileged(true))?;
//! for change in &output.report.changes {
//!     println!("{}, for {}", change.description, change.cost);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod report;
mod steering;

use ebpf_ir::{FuncId, Object};
use ebpf_opt_fit::{Fitter, Refusal, Settings};
pub use report::{Change, Cost, FittedProgram, Misfit, Report};

use crate::rewrite::{Memory, proving};
use crate::verify::{Question, Verdict, Verification};
use crate::{Error, ErrorKind, Options, Output, Result, input};

/// How often the kernels are shown a new output.
const MAX_QUESTIONS: usize = 12;

/// An object that is to be made to fit.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fit<'a> {
    object: &'a [u8],
    budget: Option<u64>,
    scratch_map: bool,
    optimize: bool,
    programs: Vec<String>,
}

impl<'a> Fit<'a> {
    /// Takes an ELF object as the compiler or the linker left it.
    pub fn new(object: &'a [u8]) -> Fit<'a> {
        Fit { object, budget: None, scratch_map: false, optimize: false, programs: Vec::new() }
    }

    /// Also brings each program to at most this many processed instructions.
    pub fn budget(self, instructions: u64) -> Fit<'a> {
        Fit { budget: Some(instructions), ..self }
    }

    /// Lets a buffer move from the stack into a per-CPU map. That keeps behaviour only if the program
    /// can neither nest nor be preempted.
    pub fn scratch_map(self, scratch_map: bool) -> Fit<'a> {
        Fit { scratch_map, ..self }
    }

    /// Runs the optimizer first, as the options say. Otherwise only what must change does.
    pub fn optimize(self, optimize: bool) -> Fit<'a> {
        Fit { optimize, ..self }
    }

    /// Asks this program to fit. If none is named, all must.
    pub fn program(mut self, name: impl Into<String>) -> Fit<'a> {
        self.programs.push(name.into());
        self
    }

    /// Makes the programs load on [`Options::kernel`] and later kernels. If they do already, the output
    /// is the input. With [`Options::verify`], real verifiers confirm that, and correct the search.
    ///
    /// The error for a program that cannot be made to fit is [`ErrorKind::Rejected`], with an [`Error::misfit`].
    pub fn fit(&self, options: &Options) -> Result<Output<Report>> {
        if self.budget == Some(0) {
            return Err(Error::new(ErrorKind::Usage, "no program fits a budget of 0 instructions"));
        }
        let optimize =
            || crate::optimize(self.object, &Options { verifier: None, ..options.clone() });
        let optimized = self.optimize.then(optimize).transpose()?;
        let bytes = optimized.as_ref().map_or(self.object, |output| &output.bytes);
        let mut input = input::read(bytes, 0)?;
        input.mark_placeholders(&options.placeholders);
        let (mut programs, keep) =
            (named(&input, &self.programs, true)?, named(&input, &options.keep, false)?);
        if programs.is_empty() {
            programs.extend(input.programs());
        }
        let settings = Settings {
            target: options.target(),
            budget: self.budget,
            scratch_map: self.scratch_map,
            keep,
        };
        let (mut fitter, memory) =
            (Fitter::new(input.clone(), settings.clone()), Memory::default());
        let ask = |bytes: &[u8]| -> Result<Vec<Verification>> {
            let Some(verifier) = &options.verifier else { return Ok(Vec::new()) };
            let question = Question { only: &self.programs, ..Question::about(bytes, 0) };
            Ok(memory.ask(&[question], &|new| verifier.ask(new, Some(&memory.guests)))?.remove(0))
        };
        let mut outcome = fitter.fit(&programs);
        // The walk may have been wrong about the input, too.
        if options.verifier.is_some() && (outcome.is_err() || !fitter.changes().is_empty()) {
            let (answers, kernel) = (ask(bytes)?, options.target().kernel);
            let is_confirmed = |&id: &FuncId| {
                steering::is_confirmed(&answers, &input.function_name(id), kernel, self.budget)
            };
            let is_mistaken = |id: &FuncId| {
                is_confirmed(id)
                    && fitter.standings().get(id).is_none_or(|it| it.obstacle.is_some())
            };
            if programs.iter().any(is_mistaken) {
                programs.retain(|id| !is_confirmed(id));
                fitter = Fitter::new(input.clone(), settings);
                outcome = fitter.fit(&programs);
            }
        }
        outcome.map_err(|refusal| report::refused(&input, refusal))?;
        let (bytes, verification) = self.confirm(&mut fitter, (&input, bytes), options, ask)?;
        let prove = |patience| proving::compare(&input, &fitter.object(), patience, options);
        let proof = options.proof_time.map(prove).transpose()?;
        let mut report = Report { verification, proof, ..Report::of(&input, &fitter) };
        for lack in ebpf_ir::features::missing(&fitter.object(), options.target().kernel) {
            if lack.need == ebpf_ir::features::Need::Conditional && report.verification.is_empty() {
                let message = format!(
                    "Linux {} lacks {}, so the object loads only if the verifier finds no way there",
                    options.target().kernel,
                    lack.feature.name
                );
                report.warnings.push(crate::WarningKind::MayNotFit.saying(message));
            }
        }
        if let Some(Output { report: optimization, .. }) = optimized {
            report.changed |= optimization.changed;
            report.dropped_dwarf |= optimization.dropped_dwarf;
            report.optimization = Some(optimization);
        }
        Ok(Output { bytes, report })
    }

    /// Writes the output, and goes on from where a kernel rejects it.
    fn confirm(
        &self,
        fitter: &mut Fitter,
        (input, unchanged): (&Object, &[u8]),
        options: &Options,
        ask: impl Fn(&[u8]) -> Result<Vec<Verification>>,
    ) -> Result<(Vec<u8>, Vec<Verification>)> {
        let mut questions = 0;
        loop {
            questions += 1;
            let object = fitter.object();
            let bytes = if fitter.changes().is_empty() {
                unchanged.to_vec()
            } else {
                let mut object = Object::clone(&object);
                crate::provenance::record(&mut object, options);
                object.write().map_err(Error::in_input(0))?
            };
            let answers = ask(&bytes)?;
            let verdicts = answers
                .iter()
                .flat_map(|answer| answer.programs.iter().map(move |verdict| (answer, verdict)));
            let mut objections = verdicts.filter(|it| {
                it.1.verdict == Verdict::Rejected || steering::excess(it.1, self.budget).is_some()
            });
            let Some((answer, verdict)) = objections.next() else { return Ok((bytes, answers)) };
            let program = input
                .function_named(&verdict.name)
                .or(input.programs().next())
                .unwrap_or(FuncId(0));
            let site = verdict.failure.as_ref().and_then(|failure| {
                fitter.origin(steering::stopped_at(&object, program, failure)?)
            });
            if questions == MAX_QUESTIONS || !steering::steer(fitter, &object, verdict, self.budget)
            {
                let reason = match (&verdict.failure, steering::excess(verdict, self.budget)) {
                    (Some(failure), _) => {
                        format!("Linux {} rejects it: {}", answer.kernel, failure.reason)
                    }
                    (_, processed) => format!(
                        "Linux {} processes {} instructions, which is over the budget",
                        answer.kernel,
                        processed.unwrap_or(0)
                    ),
                };
                let advice = "no exact rewrite was found for what the verifier says, so the source must change".to_owned();
                return Err(report::refused(
                    input,
                    Refusal { program, site, reason, advice, way_out: None },
                ));
            }
            // Other programs may share what has changed.
            let settled = Vec::from_iter(fitter.standings().keys().copied());
            fitter.fit(&settled).map_err(|refusal| report::refused(input, refusal))?;
        }
    }
}

fn named(object: &Object, names: &[String], are_programs: bool) -> Result<Vec<FuncId>> {
    let find = |name: &String| {
        let found =
            object.function_named(name).filter(|&id| !are_programs || object.is_program(id));
        let kind = if are_programs { "program" } else { "function" };
        found.ok_or_else(|| {
            Error::new(ErrorKind::Usage, format!("there is no {kind} {name:?}"))
                .with(crate::Remedy::ListFunctions)
                .at(0)
        })
    };
    names.iter().map(find).collect()
}

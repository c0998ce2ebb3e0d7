//! Asking the running kernel.

use crate::adapt::{Entry, adapt};
use crate::capabilities::Lowered;
use crate::device::with_device;
use crate::kernel::{check_kernel, kernel_release};
use crate::map_sizes::Purpose;
use crate::prepare::Prepared;
use crate::trace::Log;
use crate::{Error, Options, ProgramReport, ProgramType, Report, Verdict, Work, log, program};

/// The most of a full log that is counted. A million instructions take some hundreds of megabytes.
const COUNTED_BYTES: usize = 768 << 20;

/// Asks the running kernel's verifier about each program of an ELF object.
///
/// A program that fails does not hide the others, and is not an error: see [`Verdict`].
pub fn verify(object: &[u8], options: &Options) -> Result<Report, Error> {
    verify_telling(object, options, &|_| {})
}

/// Hears of each program as soon as its verdict is final.
type Listener<'a> = &'a (dyn Fn(&ProgramReport) + Sync);

/// As [`verify`]. What failed for want of something that a loader supplies is asked about again.
pub(crate) fn verify_telling(
    object: &[u8],
    options: &Options,
    tell: Listener<'_>,
) -> Result<Report, Error> {
    let mut round = Round::run(object, options, None, tell)?;
    round.retry_with_device(object, options, tell);
    round.retry_with_fresh_maps(object, options, tell)?;
    Ok(round.report)
}

/// One load of an object, and the verdicts on it.
struct Round {
    report: Report,
    /// The programs that call XDP's metadata kfuncs, and were bound to no device.
    unbound: Vec<String>,
    /// Those that may only have failed because a program of another type took a map first.
    crowded_out: Vec<String>,
}

impl Round {
    fn run(
        object: &[u8],
        options: &Options,
        device: Option<u32>,
        tell: Listener<'_>,
    ) -> Result<Self, Error> {
        let adapted = adapt(object, options, Purpose::Verifying, &[])?;
        check_kernel()?;
        let mut prepared =
            adapted.elf.and_then(|elf| Prepared::new(&elf, options, Purpose::Verifying, &[]));
        if let (Ok(prepared), Some(device)) = (&mut prepared, device) {
            prepared.bind_to_device(device);
        }
        let has_map_of_programs = prepared.as_ref().is_ok_and(Prepared::has_map_of_programs)
            || adapted.legacy_maps.iter().any(|map| map.shape().map_type.holds_programs());
        let (mut programs, mut unbound, mut crowded_out) = (Vec::new(), Vec::new(), Vec::new());
        let mut may_be_taken = false;
        for Entry { name, section } in adapted.programs {
            let (program_type, verdict) = match &mut prepared {
                Ok(prepared) => prepared.judge(&name, options)?,
                Err(reason) => (None, Verdict::unverifiable(&*reason)),
            };
            may_be_taken |= has_map_of_programs && verdict.is_accepted();
            let work = match &prepared {
                Ok(prepared) if options.counts_visits => work(prepared, &name, &verdict, options)?,
                _ => None,
            };
            let program = ProgramReport { name, section, program_type, verdict, work };
            match program.verdict.failure() {
                Some(failure) if device.is_none() && failure.reason.contains("device-bound") => {
                    unbound.push(program.name.clone());
                }
                // The kernel checks this after the verifier, and logs nothing.
                Some(failure) if may_be_taken && failure.error_number == Some(libc::EINVAL) => {
                    crowded_out.push(program.name.clone());
                }
                _ => tell(&program),
            }
            programs.push(program);
        }
        let mut assumptions = adapted.assumptions;
        assumptions.extend(prepared.map(|prepared| prepared.assumptions).unwrap_or_default());
        let unknown_variables = adapted.unset.unknown;
        let report = Report { kernel: kernel_release(), programs, assumptions, unknown_variables };
        Ok(Self { report, unbound, crowded_out })
    }

    fn retry_with_device(&mut self, object: &[u8], options: &Options, tell: Listener<'_>) {
        // One by one, so that none takes a map from another.
        for name in std::mem::take(&mut self.unbound) {
            let options = Options { only: vec![name.clone()], ..options.clone() };
            match with_device(|device| Self::run(object, &options, Some(device), tell)).flatten() {
                Ok(bound) => {
                    self.adopt(bound.report);
                    self.report.assumptions.push(format!("the loader binds {name} to a device"));
                }
                Err(cause) => {
                    for program in self.report.programs.iter_mut().filter(|one| one.name == name) {
                        program.verdict = Verdict::unverifiable(format!(
                            "it reads XDP metadata, so it must be bound to a device: {cause}"
                        ));
                        tell(program);
                    }
                }
            }
        }
    }

    /// Each round settles at least its first program, which finds every map free.
    fn retry_with_fresh_maps(
        &mut self,
        object: &[u8],
        options: &Options,
        tell: Listener<'_>,
    ) -> Result<(), Error> {
        while !self.crowded_out.is_empty() {
            let only = std::mem::take(&mut self.crowded_out);
            let fresh = Self::run(object, &Options { only, ..options.clone() }, None, tell)?;
            let loads = fresh.report.programs.iter().filter(|one| one.verdict.is_accepted());
            let names = Vec::from_iter(loads.map(|program| &*program.name)).join(", ");
            if !names.is_empty() {
                self.report.assumptions.push(format!(
                    "the loader gives each type of program a program array of its own; \
                     {names} cannot share one with the programs before"
                ));
            }
            self.crowded_out = fresh.crowded_out;
            self.adopt(fresh.report);
        }
        Ok(())
    }

    fn adopt(&mut self, later: Report) {
        for program in &mut self.report.programs {
            if let Some(newer) = later.program(&program.name) {
                program.clone_from(newer);
            }
        }
        for assumption in later.assumptions {
            if !self.report.assumptions.contains(&assumption) {
                self.report.assumptions.push(assumption);
            }
        }
    }
}

fn work(
    prepared: &Prepared,
    name: &str,
    verdict: &Verdict,
    options: &Options,
) -> Result<Option<Work>, Error> {
    let (processed, stopped_at) = match verdict {
        Verdict::Accepted(cost) => (cost.processed, None),
        Verdict::Rejected(failure) => (log::processed(&failure.log), failure.stopped_at),
        Verdict::Unverifiable(_) => return Ok(None),
    };
    let visits = prepared.trace(name, options, COUNTED_BYTES)?.visits();
    Ok(Some(Work { processed, stopped_at, visits }))
}

/// Loads each program of `object` that the running kernel can judge, and shows `read` its name and
/// at most `limit` bytes of its log.
pub fn read_logs(
    object: &[u8],
    options: &Options,
    limit: usize,
    mut read: impl FnMut(&str, &Log),
) -> Result<(), Error> {
    let adapted = adapt(object, options, Purpose::Verifying, &[])?;
    check_kernel()?;
    let prepared =
        adapted.elf.and_then(|elf| Prepared::new(&elf, options, Purpose::Verifying, &[]));
    let mut prepared = prepared.map_err(Error::Object)?;
    for program in adapted.programs {
        if !matches!(prepared.judge(&program.name, options)?.1, Verdict::Unverifiable(_)) {
            read(&program.name, &prepared.trace(&program.name, options, limit)?);
        }
    }
    Ok(())
}

/// Asks the running kernel's verifier about bare bytecode, reported as one program called `raw`.
///
/// Bytecode that uses maps or callbacks is unverifiable, because it does not describe them.
pub fn verify_raw(
    code: &[u8],
    program_type: ProgramType,
    options: &Options,
) -> Result<Report, Error> {
    check_kernel()?;
    let _lowered = Lowered::when(options.low_capabilities)?;
    let program = ProgramReport {
        name: "raw".to_owned(),
        section: String::new(),
        program_type: Some(program_type),
        verdict: program::offer_raw(code, program_type, &[])?.verdict,
        work: None,
    };
    Ok(Report {
        kernel: kernel_release(),
        programs: vec![program],
        assumptions: vec!["the loader declares the GPL".to_owned()],
        unknown_variables: options.values.iter().map(|(name, _)| name.clone()).collect(),
    })
}

//! What `fit` did, and why it could not.

use std::fmt;

use ebpf_ir::Object;
use ebpf_opt_fit::{Fitter, WayOut};
use serde::Serialize;

use crate::verify::Verification;
use crate::{Error, ErrorKind, Location, Remedy, Warning, WarningKind};

/// What was done to make an object fit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the output differs from the input.
    pub changed: bool,
    /// The programs, in the object's order.
    pub programs: Vec<FittedProgram>,
    /// The rewrites, in the order in which they were made.
    pub changes: Vec<Change>,
    /// What may not be as the user expects.
    pub warnings: Vec<Warning>,
    /// Whether the input had DWARF that the output lacks. BTF keeps the source lines.
    pub dropped_dwarf: bool,
    /// What the optimizer did beforehand, if it was asked to.
    pub optimization: Option<crate::Report>,
    /// What the validator made of the functions that `fit` changed, if it was asked. An unproved one is changed all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proof: Option<crate::Proof>,
    /// What each kernel that was asked made of the output.
    pub verification: Vec<Verification>,
}

/// One program. Its figures are estimates, for the kernel that has the most work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FittedProgram {
    /// Its name.
    pub name: String,
    /// What stood in its way, unless it fitted already.
    pub obstacle: Option<String>,
    /// The instructions processed for the input, unless that was rejected.
    pub processed_before: Option<u64>,
    /// Those for the output.
    pub processed_after: Option<u64>,
}

/// One rewrite.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// The program that needed it. Others that share the function have it too.
    pub program: String,
    /// The name of its remedy, as in the manual.
    pub remedy: &'static str,
    /// Where it was made, in the input.
    pub location: Option<Location>,
    /// What was done.
    pub description: String,
    /// What that costs at run time.
    pub cost: Cost,
}

/// What a rewrite adds to a run, each time that the run passes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// About how many instructions.
    pub instructions: usize,
    /// How many calls, of a callback or of a helper.
    pub calls: usize,
    /// Whether that is in each round of a loop.
    pub each_round: bool,
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.instructions {
            0 if self.calls == 0 => return f.write_str("nothing"),
            1 => f.write_str("1 instruction")?,
            count => write!(f, "{count} instructions")?,
        }
        match self.calls {
            0 => {}
            1 => f.write_str(" and a call")?,
            calls => write!(f, " and {calls} calls")?,
        }
        f.write_str(if self.each_round { " a round" } else { "" })
    }
}

impl Cost {
    fn of(cost: ebpf_opt_fit::Cost) -> Cost {
        use ebpf_opt_fit::Cost::*;
        let (instructions, calls, each_round) = match cost {
            Instructions(count) => (count, 0, false),
            EachRound(count) => (count, 0, true),
            CallEachRound(count) => (count, 1, true),
            Calls(calls, count) => (count, calls, false),
        };
        Cost { instructions, calls, each_round }
    }
}

impl Report {
    pub(super) fn of(input: &Object, fitter: &Fitter) -> Report {
        let name = |id| input.function_name(id).into_owned();
        let change = |change: ebpf_opt_fit::Change| Change {
            program: name(change.program),
            remedy: change.remedy,
            location: change.site.map(|site| Location::of(input, site)),
            description: change.what,
            cost: Cost::of(change.cost),
        };
        let mut report = Report {
            changes: fitter.changes().into_iter().map(change).collect(),
            ..Report::default()
        };
        for (&id, standing) in fitter.standings() {
            let ebpf_opt_fit::Standing {
                obstacle,
                processed_before,
                processed_after,
                needs_privilege,
            } = standing.clone();
            if needs_privilege {
                let message = format!("{} loads only with CAP_PERFMON", name(id));
                report
                    .warnings
                    .push(WarningKind::NeedsPrivilege.saying(message).with(Remedy::GrantPrivilege));
            }
            if let (Some(obstacle), None) = (&obstacle, processed_after) {
                let message = format!(
                    "{} is left as it was: whether it loads depends on what the loader fills in, and only a kernel can tell ({obstacle})",
                    name(id)
                );
                report.warnings.push(WarningKind::MayNotFit.saying(message));
            }
            report.programs.push(FittedProgram {
                name: name(id),
                obstacle,
                processed_before,
                processed_after,
            });
        }
        report.changed = !report.changes.is_empty();
        report.dropped_dwarf = report.changed && input.had_dwarf;
        report
    }
}

/// Why a program cannot be made to fit. [`Error::misfit`] has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[non_exhaustive]
pub struct Misfit {
    /// The program.
    pub program: String,
    /// What stands in the way, in the input.
    pub location: Option<Location>,
    /// What is wrong there.
    pub reason: String,
    /// What the author can do.
    pub advice: String,
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} cannot be made to fit, so nothing was written: {}",
            self.program, self.reason
        )?;
        self.location.iter().try_for_each(|location| write!(f, "\n  at {location}"))?;
        write!(f, "\n  What to do: {}", self.advice)
    }
}

pub(super) fn refused(input: &Object, refusal: ebpf_opt_fit::Refusal) -> Error {
    let ebpf_opt_fit::Refusal { program, site, reason, advice, way_out } = refusal;
    let (program, location) =
        (input.function_name(program).into_owned(), site.map(|site| Location::of(input, site)));
    let error = Error::new(ErrorKind::Rejected, Misfit { program, location, reason, advice }).at(0);
    match way_out {
        Some(WayOut::Guard) => error.with(Remedy::Guard),
        Some(WayOut::ScratchMap) => error.with(Remedy::AllowScratchMap),
        None => error,
    }
}

impl Error {
    /// Why [`fit`](crate::fit) gave up on a program, if that is the error.
    pub fn misfit(&self) -> Option<&Misfit> {
        self.cause().downcast_ref()
    }
}

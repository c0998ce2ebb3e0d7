//! Holds back a guarded object that a verifier would reject.

use ebpf_ir::Object;
use ebpf_opt_walk::{Conditions, Failure, Fault};

use crate::estimate::Location;
use crate::rescue::has_accepted;
use crate::{Error, Options, Output, Result, input};

/// Fails if the walk rejects a program that no kernel of that series has accepted.
pub(super) fn check(output: &Output, notes: &[String], options: &Options) -> Result<()> {
    let object = input::read(&output.bytes, 0)?;
    let (mut reasons, mut rejected, mut is_too_costly) = (Vec::new(), Vec::new(), false);
    for program in object.programs() {
        let name = object.function_name(program).into_owned();
        let is_accepted = |conditions| {
            output.report.verification.iter().any(|answer| has_accepted(answer, &name, conditions))
        };
        let rejection = ebpf_opt_guard::rejection(&object, program, options.target());
        if let Some((conditions, failure)) = rejection.filter(|it| !is_accepted(it.0)) {
            reasons.push(describe(&object, &name, conditions, failure));
            is_too_costly |= failure.fault.ends_walk();
            rejected.push(name);
        }
    }
    reasons.extend(notes.iter().map(|note| format!("  Note: {note}")));
    match rejected.is_empty() {
        true => Ok(()),
        false => Err(Error::rejection(&reasons.join("\n"), rejected, is_too_costly).at(0)),
    }
}

fn describe(object: &Object, program: &str, conditions: Conditions, failure: Failure) -> String {
    let advice = match failure.fault {
        Fault::TooMuchWork | Fault::TooManyBranches | Fault::EndlessLoop => {
            "give each loop over the packet or a map a constant bound, or copy the data into the heap first"
        }
        Fault::StackTooDeep | Fault::CallsTooDeep | Fault::StackAboveTailCall => {
            "inline some of the functions, or keep less on their stacks"
        }
        _ => {
            "the packet, maps and variables that cannot move into the heap remain the \
             verifier's, so check what indexes them, or copy the data into the heap first"
        }
    };
    format!(
        "Linux {} would reject {program}, so nothing was written: {}\n  at {}\n  What to do: {advice}",
        conditions.kernel,
        failure.fault,
        Location::of(object, failure.site)
    )
}

//! What a rewrite can still do when the walk rejects its output.

use std::collections::BTreeSet;

use ebpf_ir::series::Series;
use ebpf_ir::{KernelVersion, Object};
use ebpf_opt_walk::Conditions;

use crate::fit::{Change, Fit};
use crate::verify::{Verdict, Verification};
use crate::{Options, Output, Warning, WarningKind};

/// The walk is an estimate, so a real kernel of the same series has the last word.
pub(crate) fn has_accepted(answer: &Verification, program: &str, conditions: Conditions) -> bool {
    let is_alike = |kernel: KernelVersion| Series::new(kernel) == Series::new(conditions.kernel);
    let mut verdicts = answer.programs.iter();
    answer.kernel.parse().is_ok_and(is_alike)
        && (answer.low_capabilities || conditions.privileged)
        && !conditions.any_settings
        && verdicts.any(|it| it.name == program && it.verdict == Verdict::Accepted)
}

/// Makes `programs` fit, if that can be done with changes that are all cheap enough.
pub(crate) fn rescue(
    mut output: Output,
    programs: &[String],
    options: &Options,
    is_cheap: impl Fn(&Change) -> bool,
) -> Option<(Output, Warning)> {
    let Output { bytes, report } =
        programs.iter().fold(Fit::new(&output.bytes), Fit::program).fit(options).ok()?;
    (report.changed && report.changes.iter().all(is_cheap)).then_some(())?;
    (output.bytes, output.report.verification) = (bytes, report.verification);
    let object = Object::read(&output.bytes).ok()?;
    output.report.slots_after = object.slots();
    for program in &mut output.report.programs {
        let functions =
            object.function_named(&program.name).map(|id| object.reachable_functions(id));
        program.slots_after =
            functions.into_iter().flatten().map(|id| object.functions[id].code.slots.len()).sum();
    }
    let remedies = BTreeSet::from_iter(report.changes.iter().map(|change| change.remedy));
    let message = format!(
        "{} passed a limit of the verifier's, and was made to fit at {} places: {}",
        programs.join(", "),
        report.changes.len(),
        Vec::from_iter(remedies).join(", ")
    );
    Some((output, WarningKind::Fitted.saying(message)))
}

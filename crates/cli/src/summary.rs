//! The part of a report that all rewrites share.

use ebpf_opt::{BackOff, HelperCalls, Need, Proof, Report, printable};

use crate::failure::Failure;
use crate::table::{Cell, Table};
use crate::{console, verdicts};

/// More passes than this are only counted in a note.
const NAMED_PASSES: usize = 5;

/// Prints slots by program and by pass, and the kernels' verdicts.
pub fn print(report: &Report) -> Result<(), Failure> {
    let mut programs = Table::new(["Program", "Slots before", "After", "Change"]);
    let mut row = |name: Cell, before: usize, after: usize| {
        programs.row([
            name,
            Cell::number(before),
            Cell::number(after),
            Cell::change(before as u64, after as u64),
        ]);
    };
    for program in &report.programs {
        row(Cell::text(&program.name), program.slots_before, program.slots_after);
    }
    if !matches!(&report.programs[..], [only] if only.slots_before == report.slots_before) {
        row(Cell::word("(whole object)"), report.slots_before, report.slots_after);
    }
    console::print(programs)?;

    let mut passes = Table::new(["Pass", "Rewrites", "Slots saved"]);
    for pass in &report.passes {
        passes.row([
            Cell::word(&pass.name),
            Cell::number(pass.rewrites),
            Cell::number(pass.slots_saved),
        ]);
    }
    if !passes.is_empty() {
        console::print(format_args!("\n{passes}"))?;
    } else if !report.changed {
        console::print("\nNothing to improve: the output is a copy of the input.\n")?;
    }
    print_calls(&report.helper_calls)?;
    report.proof.iter().try_for_each(|proof| print_proof(proof, "Kept as it was"))?;
    if !report.verification.is_empty() {
        console::print("\n")?;
        verdicts::print(&report.verification)?;
    }
    Ok(())
}

/// Prints how many functions were proved, and under `heading` each of the others.
pub fn print_proof(
    Proof { proved, unproved, not_covered, .. }: &Proof,
    heading: &'static str,
) -> Result<(), Failure> {
    let total = proved.len() + unproved.len();
    let functions = if total == 1 { "function" } else { "functions" };
    console::print(format_args!(
        "\nProved {} of {total} changed {functions}. Not covered: {}.\n",
        proved.len(),
        not_covered.join("; ")
    ))?;
    let mut table = Table::new([heading, "Because"]);
    unproved.iter().for_each(|it| table.row([Cell::text(&it.name), Cell::word(&it.reason)]));
    if table.is_empty() { Ok(()) } else { console::print(format_args!("\n{table}")) }
}

/// Prints what `-O fast` would replace in one line, or else what was replaced and what was left.
fn print_calls(helpers: &[HelperCalls]) -> Result<(), Failure> {
    let open = Vec::from_iter(helpers.iter().filter(|it| it.replaceable > 0));
    if !open.is_empty() {
        let total: usize = open.iter().map(|it| it.replaceable).sum();
        let each =
            Vec::from_iter(open.iter().map(|it| format!("{} of {}", it.replaceable, it.helper)));
        let calls = if total == 1 { "call" } else { "calls" };
        return console::print(format_args!(
            "\n-O fast would replace up to {total} helper {calls}: {}.\n",
            each.join(", ")
        ));
    }
    let mut table = Table::new(["Helper", "Replaced", "Left", "Because"]);
    for HelperCalls { helper, replaced, left, .. } in helpers {
        let mut reasons = left.iter().map(|it| [Cell::number(it.calls), Cell::word(&it.reason)]);
        let [calls, reason] = reasons.next().unwrap_or([Cell::number(0), Cell::word("")]);
        table.row([Cell::word(helper), Cell::number(replaced), calls, reason]);
        reasons
            .for_each(|[calls, reason]| table.row([Cell::word(""), Cell::word(""), calls, reason]));
    }
    if table.is_empty() { Ok(()) } else { console::print(format_args!("\n{table}")) }
}

/// Tells on standard error what was kept, missing, dropped or retried. Call it for every format.
pub fn warn(report: &Report) {
    warn_with("", report);
}

/// As [`warn`], where `prefix` names the file.
pub fn warn_with(prefix: &str, report: &Report) {
    for function in &report.kept {
        console::warn(printable(&format!(
            "{prefix}{} was kept as it was: {}",
            function.name, function.reason
        )));
    }
    for feature in &report.missing_features {
        let tell = if feature.need == Need::Certain { console::warn } else { console::note };
        tell(printable(&format!("{prefix}{feature}")).into_owned());
    }
    for back_off in &report.back_offs {
        console::note(printable(&format!("{prefix}{}", held_back(back_off))));
    }
    if !report.inlined_functions.is_empty() {
        console::note(printable(&format!(
            "{prefix}inlined {}; to attach to or replace one, use --keep",
            report.inlined_functions.join(", ")
        )));
    }
    if report.passes.iter().any(|pass| pass.name == "kernel-reads") {
        console::note(format_args!(
            "{prefix}the output needs the kernel's BTF, the JIT and a loader that knows kfuncs; for aya, use --skip kernel-reads"
        ));
    }
    verdicts::warn_unread(prefix, &report.unread_variables);
    if report.dropped_dwarf {
        console::note(format_args!(
            "{prefix}DWARF was dropped, as moved code makes it wrong; the BTF of `-g` keeps the source lines"
        ));
    }
    verdicts::warn(prefix, &report.verification);
}

fn held_back(
    BackOff { program, kernel, privileged, rejection, functions, skipped, .. }: &BackOff,
) -> String {
    let what = match skipped {
        Some(passes) if passes.len() > NAMED_PASSES => {
            format!("left out {} passes in", passes.len())
        }
        Some(passes) => format!("left out {} in", passes.join(", ")),
        None => "did not optimize".to_owned(),
    };
    let loader = if *privileged { "" } else { " without CAP_PERFMON" };
    let outcome = match rejection {
        Some(reason) => format!("reject {program}{loader}: {reason}"),
        None => format!("take longer to verify {program}{loader}"),
    };
    format!("{what} {}, since Linux {kernel} would {outcome}", functions.join(", "))
}

//! Showing what kernels said.

use ebpf_opt::verify::{Cost, ProgramVerdict, Verdict, Verification};
use ebpf_opt::{Estimate, printable};

use crate::console::{self, BAD, DOUBTFUL, GOOD};
use crate::failure::{Failure, Status};
use crate::table::{Cell, Table};

pub fn cell(verdict: Verdict) -> Cell {
    Cell::word(verdict).styled(match verdict {
        Verdict::Accepted => GOOD,
        Verdict::Rejected => BAD,
        _ => DOUBTFUL,
    })
}

/// A verdict in veristat's words.
pub fn csv_cell(verdict: Option<Verdict>) -> Cell {
    let word = |verdict| if verdict == Verdict::Accepted { "success" } else { "failure" };
    verdict.map(word).map(Cell::word).unwrap_or_default()
}

/// Each verdict, with its kernel's release.
pub fn each(answers: &[Verification]) -> impl Iterator<Item = (&str, &ProgramVerdict)> {
    answers
        .iter()
        .flat_map(|answer| answer.programs.iter().map(|program| (&*answer.kernel, program)))
}

/// Prints the verdicts and their costs, and the end of the log for each rejection.
pub fn print(answers: &[Verification]) -> Result<(), Failure> {
    let mut table = Table::new(["Program", "Kernel", "Verdict", "Processed", "JIT bytes", "Stack"]);
    for (kernel, program) in each(answers) {
        let figure = |of: fn(Cost) -> u32| match (program.cost_before.map(of), program.cost.map(of))
        {
            (Some(before), Some(after)) if before != after => {
                Cell::number(format_args!("{before} -> {after}"))
            }
            (_, after) => Cell::optional(after),
        };
        table.row([
            Cell::text(&program.name),
            Cell::text(kernel),
            cell(program.verdict),
            figure(|cost| cost.processed),
            figure(|cost| cost.jit_bytes),
            figure(|cost| cost.stack_depth),
        ]);
    }
    console::print(table)?;
    for (kernel, program) in each(answers) {
        if let (Verdict::Rejected, Some(failure)) = (program.verdict, &program.failure) {
            console::print("\n")?;
            console::line(format_args!("Linux {kernel} rejects {}: {failure}", program.name))?;
            for line in failure.log.lines() {
                console::print(format_args!("    {}\n", printable(&line.replace('\t', " "))))?;
            }
        }
    }
    Ok(())
}

/// Tells on standard error what could not be judged, what was assumed, and what was retried.
/// `prefix` names the file.
pub fn warn(prefix: &str, answers: &[Verification]) {
    if !answers.is_empty() && each(answers).next().is_none() {
        console::warn(format_args!(
            "{prefix}nothing was verified: there is no program outside .text"
        ));
    }
    let mut told = std::collections::HashSet::new();
    for assumption in answers.iter().flat_map(|answer| &answer.assumptions) {
        if told.insert(assumption) {
            console::note(printable(&format!(
                "{prefix}to verify it, this was assumed: {assumption}"
            )));
        }
    }
    if let Some(answer) = answers.first() {
        warn_unread(prefix, &answer.unread_variables);
    }
    for (kernel, ProgramVerdict { name, verdict, failure, original_fails, .. }) in each(answers) {
        if let Some(failure) = failure
            && (*verdict == Verdict::Unverifiable || *original_fails)
        {
            console::warn(printable(&format!(
                "{prefix}{name} is {verdict} on {kernel}: {failure}"
            )));
        }
    }
    for program in answers.iter().take(1).flat_map(|answer| &answer.programs) {
        program.rejected_on_target.iter().for_each(|it| warn_estimate(prefix, &program.name, it));
    }
    for cause in answers.iter().flat_map(|answer| &answer.unfinished) {
        console::error(format_args!("{prefix}{cause}\n--guest-timeout gives a guest more time"));
    }
    // Every kernel's answer tells of the same retries.
    for program in answers.iter().take(1).flat_map(|answer| &answer.programs) {
        let Some(retry) = &program.retry else { continue };
        let way_out = match retry.kept {
            true => "kept as it was".to_owned(),
            false => format!("optimized without the pass {}", retry.skipped.join(", ")),
        };
        let name = &program.name;
        console::warn(printable(&format!(
            "{prefix}{name} regressed and was {way_out}; Linux {}",
            retry.reason
        )));
    }
}

/// Tells of a rejection that the model of the verifier foresees. `prefix` names the file.
pub fn warn_estimate(prefix: &str, program: &str, Estimate { kernel, rejection, .. }: &Estimate) {
    if let Some(rejection) = rejection {
        let message =
            format!("{prefix}by estimate, Linux {kernel} would reject {program}: {rejection}");
        console::warn(format_args!(
            "{}\n--kernel names the oldest kernel that matters",
            printable(&message)
        ));
    }
}

/// Tells of the variables that `--set` names in vain. `prefix` names the file.
pub fn warn_unread(prefix: &str, variables: &[String]) {
    for name in variables {
        console::warn(printable(&format!(
            "{prefix}no code reads {name}, so setting it changes nothing; \
             a constant must be `const volatile`, or the compiler uses its initial value"
        )));
    }
}

/// Fails on a rejection, and when a guest did not finish or no kernel could judge any program: that
/// is no pass.
pub fn status<'a>(all: impl IntoIterator<Item = &'a Vec<Verification>>) -> Status {
    let answers = Vec::from_iter(all.into_iter().flatten());
    if answers.iter().any(|answer| answer.unfinished.is_some()) {
        return Status::NoKernel;
    }
    let programs = answers.iter().flat_map(|answer| &answer.programs);
    let verdicts = Vec::from_iter(programs.map(|program| program.verdict));
    if !verdicts.is_empty() && verdicts.iter().all(|&verdict| verdict == Verdict::Unverifiable) {
        console::error(
            "no program could be judged; ask a kernel that can load them, with --kernel-image",
        );
        return Status::NoKernel;
    }
    Status::of_check(!verdicts.contains(&Verdict::Rejected))
}

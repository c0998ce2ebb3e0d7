//! Showing two builds side by side, for `check` and `diff`.

use ebpf_opt::check::{
    Comparison, Figure, Metric, NeedChange, Presence, ProgramComparison, VerdictChange, Violation,
};
use ebpf_opt::{Stats, printable};

use crate::console::{self, BAD};
use crate::failure::{Failure, Status};
use crate::flags::FiguresFormat;
use crate::table::{Cell, Table, markdown_code};
use crate::verdicts;

/// veristat's name for each figure, and for the last two, ours.
const CSV_COLUMNS: [(Metric, &str); 6] = [
    (Metric::Processed, "total_insns"),
    (Metric::Slots, "prog_size"),
    (Metric::JitBytes, "prog_size_jited"),
    (Metric::StackDepth, "max_stack_depth"),
    (Metric::Maps, "maps"),
    (Metric::TailCalls, "tail_calls"),
];

pub fn print(comparison: &Comparison, format: FiguresFormat) -> Result<(), Failure> {
    let (table, tally) = (changes(comparison), tally(comparison));
    match format {
        FiguresFormat::Json => console::json(comparison),
        FiguresFormat::Csv => console::print(csv(comparison).csv()),
        _ if table.is_empty() => console::line(tally),
        FiguresFormat::Table => console::print(format_args!("{table}\n{tally}\n")),
        FiguresFormat::Markdown => {
            let item = |violation: String| format!("- {}\n", markdown_code(&violation));
            let list: String = violations(comparison).chain(breaks(comparison)).map(item).collect();
            let gap = if list.is_empty() { "" } else { "\n" };
            console::print(format_args!("{tally}\n\n{list}{gap}{}", table.markdown()))
        }
    }
}

/// Names each program that failed on standard error, where a log shows it wherever the report went.
/// What breaks a deployment is an error if it `is_fatal`, and else a warning.
pub fn complain(comparison: &Comparison, is_fatal: bool) {
    violations(comparison).for_each(|violation| console::error(printable(&violation)));
    let tell = if is_fatal { console::error } else { console::warn };
    breaks(comparison).for_each(|cause| tell(printable(&cause).into_owned()));
}

/// A rejection that was known passes, but a kernel that judged nothing of the new build does not.
pub fn status(comparison: &Comparison, new_build: &[Stats]) -> Status {
    if !comparison.passed {
        return Status::CheckFailed;
    }
    match verdicts::status(new_build.iter().map(|stats| &stats.verification)) {
        Status::NoKernel => Status::NoKernel,
        _ => Status::Done,
    }
}

fn violations(comparison: &Comparison) -> impl Iterator<Item = String> {
    comparison.programs.iter().flat_map(|ProgramComparison { object, name, violations, .. }| {
        violations.iter().map(move |violation| format!("{object}: {name}: {violation}"))
    })
}

fn breaks(comparison: &Comparison) -> impl Iterator<Item = String> {
    comparison.needs.iter().filter(|change| change.breaks.is_some()).map(ToString::to_string)
}

fn status_word(status: Presence) -> &'static str {
    match status {
        Presence::Unchanged => "unchanged",
        Presence::Added => "added",
        Presence::Removed => "removed",
        _ => "changed",
    }
}

fn tally(comparison: &Comparison) -> String {
    let programs = || comparison.programs.iter();
    let statuses = [Presence::Unchanged, Presence::Changed, Presence::Added, Presence::Removed];
    let counts = statuses
        .map(|status| (programs().filter(|p| p.status == status).count(), status_word(status)));
    let failed = (programs().filter(|program| !program.violations.is_empty()).count(), "failed");
    let counts = counts.into_iter().chain([failed]).filter(|&(count, _)| count > 0);
    let counts: Vec<_> = counts.map(|(count, word)| format!("{count} {word}")).collect();
    if counts.is_empty() {
        "No programs.".to_owned()
    } else {
        format!(
            "Programs: {}.{}",
            counts.join(", "),
            largest_estimate(comparison).unwrap_or_default()
        )
    }
}

fn estimate(program: &ProgramComparison) -> Option<&Figure> {
    program.figures.iter().find(|figure| figure.metric == Metric::Estimate)
}

fn largest_estimate(comparison: &Comparison) -> Option<String> {
    let largest = comparison.programs.iter().filter_map(estimate).max_by_key(|it| it.after)?;
    let (kernel, processed) = largest.kernel.as_ref().zip(largest.after)?;
    Some(format!(" The largest estimate for {kernel} is ~{processed} instructions processed."))
}

/// A row for each figure or verdict that differs or fails, and the slots of added and removed programs.
fn changes(comparison: &Comparison) -> Table {
    let mut table =
        Table::new(["Object", "Program", "Figure", "Before", "After", "Change", "Note"]);
    for program in &comparison.programs {
        let figures = program.figures.iter().filter_map(|figure| figure_row(program, figure));
        let verdicts = program.verdicts.iter().filter_map(|change| verdict_row(program, change));
        for cells in figures.chain(verdicts) {
            table.row([&program.object, &program.name].map(Cell::text).into_iter().chain(cells));
        }
    }
    for NeedChange { object, subject, before, after, breaks, .. } in &comparison.needs {
        let [before, after] =
            [before, after].map(|it| it.as_ref().map(Cell::text).unwrap_or_default());
        let note = breaks.as_ref().map(|_| Cell::word("breaks deployments").styled(BAD));
        let (object, subject, none) = (Cell::text(object), Cell::text(subject), Cell::default);
        table.row([object, none(), subject, before, after, none(), note.unwrap_or_default()]);
    }
    table
}

fn figure_row(program: &ProgramComparison, figure: &Figure) -> Option<[Cell; 5]> {
    let is_one_sided = matches!(program.status, Presence::Added | Presence::Removed);
    let presence = (is_one_sided && figure.metric == Metric::Slots)
        .then(|| Cell::word(status_word(program.status)));
    let note = fault(program, figure).map(|fault| Cell::word(fault).styled(BAD)).or(presence);
    let on = figure.kernel.as_ref().map(|kernel| format!(" on {kernel}")).unwrap_or_default();
    let change = figure.before.zip(figure.after).map(|(before, after)| Cell::change(before, after));
    (figure.differs() || note.is_some()).then(|| {
        [
            Cell::text(format_args!("{}{on}", figure.metric)),
            Cell::optional(figure.before),
            Cell::optional(figure.after),
            change.unwrap_or_default(),
            note.unwrap_or_default(),
        ]
    })
}

fn verdict_row(program: &ProgramComparison, change: &VerdictChange) -> Option<[Cell; 5]> {
    let fails = program.violations.iter().any(|violation| {
        matches!(violation, Violation::NewlyRejected { kernel, .. } if *kernel == change.kernel)
    });
    (fails || change.before.is_some_and(|before| before != change.after)).then(|| {
        [
            Cell::text(format_args!("verdict on {}", change.kernel)),
            change.before.map(verdicts::cell).unwrap_or_default(),
            verdicts::cell(change.after),
            Cell::default(),
            if fails { Cell::word("newly rejected").styled(BAD) } else { Cell::default() },
        ]
    })
}

fn fault(program: &ProgramComparison, wanted: &Figure) -> Option<String> {
    program.violations.iter().rev().find_map(|violation| match violation {
        Violation::Grew { figure, .. } if figure == wanted => Some("grew too much".to_owned()),
        Violation::OverBudget { figure, budget, .. } if figure == wanted => {
            Some(format!("over the budget of {budget}"))
        }
        _ => None,
    })
}

/// A row for each program and kernel, with the endings that veristat's comparison gives its columns. Then
/// one for each change of needs, which names no program.
fn csv(comparison: &Comparison) -> Table {
    let figures = CSV_COLUMNS
        .iter()
        .flat_map(|(_, name)| ["base", "comp", "diff"].map(|side| format!("{name}_{side}")));
    let headings = ["file_name", "prog_name", "verdict_base", "verdict_comp"].map(String::from);
    let last = "kernel,status,passed,estimated_insns_base,estimated_insns_comp,estimated_insns_diff,\
        need,need_base,need_comp,breaks";
    let headings = Vec::from_iter(
        headings.into_iter().chain(figures).chain(last.split(',').map(String::from)),
    );
    let mut table = Table::new(&headings);
    for program in &comparison.programs {
        let unasked = program.verdicts.is_empty().then_some(None);
        for change in program.verdicts.iter().map(Some).chain(unasked) {
            let kernel = change.map(|change| &change.kernel);
            let mut cells = vec![Cell::text(&program.object), Cell::text(&program.name)];
            cells.extend(
                [change.and_then(|c| c.before), change.map(|c| c.after)].map(verdicts::csv_cell),
            );
            for (metric, _) in CSV_COLUMNS {
                let is_wanted = |f: &&Figure| {
                    f.metric == metric && (f.kernel.is_none() || f.kernel.as_ref() == kernel)
                };
                cells.extend(csv_cells(program.figures.iter().find(is_wanted)));
            }
            cells.push(kernel.map(Cell::text).unwrap_or_default());
            cells.extend([
                Cell::word(status_word(program.status)),
                Cell::word(program.violations.is_empty()),
            ]);
            cells.extend(csv_cells(estimate(program)));
            cells.resize_with(headings.len(), Cell::default);
            table.row(cells);
        }
    }
    for NeedChange { object, subject, before, after, breaks, .. } in &comparison.needs {
        let text = |text: &Option<String>| text.as_ref().map(Cell::text).unwrap_or_default();
        table.row(headings.iter().map(|heading| match heading.as_str() {
            "file_name" => Cell::text(object),
            "status" => Cell::word(match (before, after) {
                (None, _) => "added",
                (_, None) => "removed",
                _ => "changed",
            }),
            "passed" => Cell::word(comparison.passed || breaks.is_none()),
            "need" => Cell::text(subject),
            "need_base" => text(before),
            "need_comp" => text(after),
            "breaks" => text(breaks),
            _ => Cell::default(),
        }));
    }
    table
}

fn csv_cells(figure: Option<&Figure>) -> [Cell; 3] {
    let (before, after) = figure.map(|figure| (figure.before, figure.after)).unwrap_or_default();
    let difference =
        before.zip(after).map(|(before, after)| i128::from(after) - i128::from(before));
    [Cell::optional(before), Cell::optional(after), Cell::optional(difference)]
}

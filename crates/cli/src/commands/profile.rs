use std::cmp::Reverse;
use std::fmt::Display;
use std::path::PathBuf;

use clap::ValueEnum;
use ebpf_opt::profile::{Profile, Profiler, ProgramProfile};
use ebpf_opt::{KernelVersion, printable};

use crate::console::{self, BAD, BOLD};
use crate::failure::{Failure, Outcome, Status};
use crate::files::Input;
use crate::flags::{ConstantFlags, VerifyFlags};
use crate::paths::shown;
use crate::table::{Cell, Table};
use crate::verdicts;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt profile filter.o
  ebpf-opt profile tracer.o:on_exec --kernel 6.12 --set verbose=true --format source
  ebpf-opt profile filter.o --kernel-image vmlinuz-6.1 --format svg > filter.svg";

/// How many programs of an object get tables of their own.
const PROGRAMS_IN_DETAIL: usize = 3;

/// Show where the verifier's work goes, also in a rejected program; needs no kernel and no root
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The object, or one of its programs
    #[arg(value_name = "IN.o[:PROG]")]
    input: PathBuf,
    /// The kernel to estimate for [default: 6.1, or the kernel that is asked]
    #[arg(long, value_name = "X.Y")]
    kernel: Option<KernelVersion>,
    /// How to print the profile
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// The most rows in each table
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    #[command(flatten)]
    verify: VerifyFlags,
    #[command(flatten)]
    constants: ConstantFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// The dearest functions, loops and lines
    Table,
    /// Every figure
    Json,
    /// The source, or else the instructions, with a count on each line
    #[value(aliases = ["annotated", "annotate"])]
    Source,
    /// A flame graph
    #[value(aliases = ["flamegraph", "flame"])]
    Svg,
}

pub fn run(args: Args) -> Outcome {
    let input = Input::read_selection(&args.input)?;
    let profile =
        profiler(&args, &input).profile(&input.bytes).map_err(Failure::among(&[&input]))?;
    match args.format {
        Format::Table => print_tables(&profile, args.top)?,
        Format::Json => console::json(&profile)?,
        Format::Source => console::print(profile.annotated_source())?,
        Format::Svg => console::print(profile.flame_graph())?,
    }
    explain(&(shown(&input.path) + ": "), &profile);
    Ok(Status::Done)
}

fn profiler(args: &Args, input: &Input) -> Profiler {
    let mut profiler = Profiler::new().low_capabilities(args.verify.has_low_capabilities());
    profiler = args.kernel.into_iter().fold(profiler, Profiler::kernel);
    profiler = input.program.iter().fold(profiler, Profiler::program);
    profiler = args.verify.named_verifier().into_iter().fold(profiler, Profiler::verify);
    args.constants.set.iter().fold(profiler, |profiler, (name, value)| profiler.set(name, value))
}

/// Tells on standard error what the figures lack.
fn explain(prefix: &str, profile: &Profile) {
    verdicts::warn_unread(prefix, &profile.unread_variables);
    if profile.programs.is_empty() {
        console::warn(format_args!(
            "{prefix}nothing was profiled: there is no program outside .text"
        ));
    }
    for program in &profile.programs {
        let warn =
            |text: &str| console::warn(printable(&format!("{prefix}{}: {text}", program.name)));
        if let Some(reason) = &program.unmeasured {
            warn(&format!("its figures are estimates, as {reason}"));
        }
        match (program.is_partial, program.estimated) {
            (false, _) => {}
            (true, true) => warn("some paths could not be followed, so the estimate is too low"),
            (true, false) => warn("the log shows only part of the work; the total is whole"),
        }
    }
}

fn print_tables(profile: &Profile, top: usize) -> Result<(), Failure> {
    let mut programs = Vec::from_iter(&profile.programs);
    programs.sort_by_key(|program| (program.rejection.is_none(), Reverse(program.processed)));
    let mut parts = Vec::new();
    if programs.len() > 1 {
        parts.push(overview(&programs).to_string());
    }
    for program in programs.iter().take(PROGRAMS_IN_DETAIL) {
        let verdict = program.verdict().map(|text| format!("{BAD}{}{BAD:#}\n", printable(&text)));
        let (name, summary) = (printable(&program.name), program.summary());
        let verdict = verdict.unwrap_or_default();
        parts.push(format!("{BOLD}{name}{BOLD:#}: {}\n{verdict}", printable(&summary)));
        let tables = tables(program, top);
        parts.extend(tables.iter().filter(|table| !table.is_empty()).map(Table::to_string));
    }
    if programs.len() > PROGRAMS_IN_DETAIL {
        parts.push("Give IN.o:PROG to see another program in detail.\n".to_owned());
    }
    console::print(parts.join("\n"))
}

fn figure(is_estimate: bool, number: impl Display) -> Cell {
    Cell::number(format_args!("{}{number}", if is_estimate { "~" } else { "" }))
}

fn stack_bytes(program: &ProgramProfile) -> u32 {
    program.deepest_chain.iter().map(|frame| frame.bytes).sum()
}

fn overview(programs: &[&ProgramProfile]) -> Table {
    let mut table = Table::new(["Program", "Kernel", "Processed", "Stack", "Note"]);
    for program in programs {
        let verb = if program.estimated { "probably rejected" } else { "rejected" };
        let note =
            program.rejection.as_ref().map(|it| Cell::text(format_args!("{verb}: {}", it.reason)));
        table.row([
            Cell::text(&program.name),
            Cell::text(&program.kernel),
            figure(program.estimated, program.processed),
            figure(true, stack_bytes(program)),
            note.unwrap_or_default().styled(BAD),
        ]);
    }
    table
}

fn tables(program: &ProgramProfile, top: usize) -> [Table; 5] {
    let count = |number: u64| figure(program.estimated, number);
    let share = |number: u64| {
        Cell::number(format_args!(
            "{:.1}%",
            number as f64 * 100.0 / program.processed.max(1) as f64
        ))
    };

    let mut functions = Table::new(["Processed", "Share", "With callees", "Slots", "Function"]);
    for it in program.functions.iter().take(top) {
        let (slots, name) = (Cell::number(it.slots), Cell::text(&it.name));
        functions.row([
            count(it.processed),
            share(it.processed),
            count(it.with_callees),
            slots,
            name,
        ]);
    }

    let mut loops = Table::new(["Processed", "Share", "Rounds", "Loop"]);
    for it in program.loops.iter().take(top) {
        loops.row([count(it.processed), share(it.processed), count(it.rounds), Cell::text(&it.at)]);
    }

    let unit = if program.lines.is_empty() { "Instruction" } else { "Line" };
    let mut lines = Table::new(["Processed", "Share", unit, "Text"]);
    for (processed, place, text) in dearest_lines(program).take_while(|row| row.0 > 0).take(top) {
        let text = Cell::text(text.trim().replace('\t', " "));
        lines.row([count(processed), share(processed), Cell::text(place), text]);
    }

    let mut splits = Table::new(["Paths", "Meet at", "Kept apart by", "Set at"]);
    for it in program.splits.iter().take(top) {
        let set_at = it.set_at.as_ref().map(Cell::text).unwrap_or_default();
        splits.row([
            figure(true, it.paths),
            Cell::text(it.at.place()),
            Cell::word(&it.differs_in),
            set_at,
        ]);
    }

    let mut frames = Table::new(["Frame", "Of 512", "Deepest chain"]);
    let mut total = 0;
    for it in &program.deepest_chain {
        total += it.bytes;
        frames.row([figure(true, it.bytes), figure(true, total), Cell::text(&it.function)]);
    }
    [functions, loops, lines, splits, frames]
}

/// Each line's count, place and text. Without line information, each instruction's.
fn dearest_lines(program: &ProgramProfile) -> impl Iterator<Item = (u64, String, &str)> {
    let lines = program.lines.iter().map(|it| {
        let file = it.file.rsplit('/').next().unwrap_or_default();
        (it.processed, format!("{file}:{}", it.line), &*it.text)
    });
    let mut instructions =
        Vec::from_iter(program.instructions.iter().filter(|_| program.lines.is_empty()));
    instructions.sort_by_key(|it| Reverse(it.processed));
    let instructions = instructions.into_iter();
    lines.chain(
        instructions
            .map(|it| (it.processed, format!("{}+{}", it.function, it.instruction), &*it.text)),
    )
}

use std::path::{Path, PathBuf};

use ebpf_opt::verify::{Cost, ProgramVerdict, Verdict, Verifier};
use ebpf_opt::{KernelVersion, MapLayout, ProgramStats, Stats, figures_for, printable, stats_for};

use crate::failure::{Failure, Outcome};
use crate::files::{self, Input};
use crate::flags::{FiguresFlags, FiguresFormat};
use crate::paths::shown;
use crate::table::{Cell, Table};
use crate::{console, verdicts, veristat};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt stats build/*.o
  sudo ebpf-opt stats build/*.o --verify --format csv > figures.csv
  sudo ebpf-opt stats build/*.o --verify --veristat > new.csv && veristat --compare old.csv new.csv";

/// Count each program's slots, stack, maps and tail calls, and estimate the verifier's work
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The objects
    #[arg(value_name = "IN.o", required = true)]
    inputs: Vec<PathBuf>,
    /// Show each object's oldest kernel, helpers, kfuncs and maps in place of its programs
    #[arg(long)]
    needs: bool,
    /// Print only the columns that veristat reads, for its --compare and --replay
    #[arg(long, conflicts_with_all = ["needs", "format"])]
    veristat: bool,
    #[command(flatten)]
    figures: FiguresFlags,
}

/// One program on one kernel, or on none.
struct Row<'a> {
    path: &'a Path,
    program: &'a ProgramStats,
    answer: Option<(&'a str, &'a ProgramVerdict)>,
}

pub fn run(args: Args) -> Outcome {
    let inputs = Input::read_all(&args.inputs)?;
    let shows_needs = args.needs || args.figures.format == FiguresFormat::Json;
    let how: Measure = if shows_needs { stats_for } else { figures_for };
    let all = measure_with(how, &inputs, &args.figures)?;
    let by_file = || inputs.iter().map(|input| &*input.path).zip(&all);
    let rows: Vec<_> = by_file().flat_map(|(path, stats)| rows(path, stats)).collect();
    match args.figures.format {
        _ if args.veristat => console::print(veristat::table(&args.inputs, &all).csv())?,
        FiguresFormat::Table if args.needs => console::print(needs(by_file()))?,
        FiguresFormat::Markdown if args.needs => console::print(needs(by_file()).markdown())?,
        FiguresFormat::Csv if args.needs => console::print(needs(by_file()).csv())?,
        FiguresFormat::Table => console::print(table(&rows))?,
        FiguresFormat::Markdown => console::print(table(&rows).markdown())?,
        FiguresFormat::Csv => console::print(csv(&rows).csv())?,
        FiguresFormat::Json => console::json_by_file(by_file())?,
    }
    for (path, stats) in by_file() {
        for (kernel, ProgramVerdict { name, verdict, failure, .. }) in
            verdicts::each(&stats.verification)
        {
            if let (Verdict::Rejected, Some(failure)) = (verdict, failure) {
                console::error(printable(&format!(
                    "{}: Linux {kernel} rejects {name}: {failure}",
                    shown(path)
                )));
            }
        }
    }
    Ok(verdicts::status(all.iter().map(|stats| &stats.verification)))
}

/// The figures of each input, with a warning for what a kernel could not judge or would reject.
pub fn measure(inputs: &[Input], flags: &FiguresFlags) -> Result<Vec<Stats>, Failure> {
    measure_with(stats_for, inputs, flags)
}

type Measure = fn(&[&[u8]], KernelVersion, Option<&Verifier>) -> ebpf_opt::Result<Vec<Stats>>;

fn measure_with(
    how: Measure,
    inputs: &[Input],
    flags: &FiguresFlags,
) -> Result<Vec<Stats>, Failure> {
    let all =
        how(&files::contents(inputs), flags.kernel.unwrap_or_default(), flags.verifier().as_ref())
            .map_err(Failure::among(inputs))?;
    for (input, stats) in inputs.iter().zip(&all) {
        let prefix = shown(&input.path) + ": ";
        verdicts::warn(&prefix, &stats.verification);
        for program in stats.programs.iter().filter(|_| stats.verification.is_empty()) {
            verdicts::warn_estimate(&prefix, &program.name, &program.estimate);
        }
    }
    Ok(all)
}

fn rows<'a>(path: &'a Path, stats: &'a Stats) -> impl Iterator<Item = Row<'a>> {
    stats.programs.iter().flat_map(move |program| {
        let own =
            verdicts::each(&stats.verification).filter(|(_, verdict)| verdict.name == program.name);
        let answers: Vec<_> = own.map(Some).collect();
        let unasked = answers.is_empty().then_some(None);
        answers.into_iter().chain(unasked).map(move |answer| Row { path, program, answer })
    })
}

impl Row<'_> {
    fn kernel(&self) -> Cell {
        self.answer.map(|(kernel, _)| Cell::text(kernel)).unwrap_or_default()
    }

    fn verdict(&self) -> Option<Verdict> {
        self.answer.map(|(_, program)| program.verdict)
    }

    fn cost(&self, of: fn(Cost) -> u32) -> Cell {
        Cell::optional(self.answer.and_then(|(_, program)| program.cost).map(of))
    }
}

fn table(rows: &[Row<'_>]) -> Table {
    let verified = rows.iter().any(|row| row.answer.is_some());
    let series = rows.first().map(|row| format!(" for {}", row.program.estimate.kernel));
    let estimate = format!("Estimate{}", series.unwrap_or_default());
    let own = ["Object", "Program", "Slots", "Stack", "Maps", "Tail calls", &estimate];
    let kernels = verified.then_some(["Kernel", "Verdict", "Processed", "JIT bytes"]);
    let mut table = Table::new(own.into_iter().chain(kernels.into_iter().flatten()));
    for row @ Row { path, program, .. } in rows {
        table.row([
            Cell::text(path.display()),
            Cell::text(&program.name),
            Cell::number(program.slots),
            Cell::number(program.stack_depth),
            Cell::number(program.maps),
            Cell::number(program.tail_calls),
            Cell::number(format_args!("~{}", program.estimate.processed)),
            row.kernel(),
            row.verdict().map(verdicts::cell).unwrap_or_default(),
            row.cost(|cost| cost.processed),
            row.cost(|cost| cost.jit_bytes),
        ]);
    }
    table
}

fn needs<'a>(objects: impl Iterator<Item = (&'a Path, &'a Stats)>) -> Table {
    let mut table = Table::new(["Object", "Need", "Name", "Details"]);
    for (path, needs) in objects.filter_map(|(path, stats)| Some((path, stats.needs.as_ref()?))) {
        let mut row = |need: &str, name: &str, details: &str| {
            let object = Cell::text(path.display());
            table.row([object, Cell::word(need), Cell::text(name), Cell::text(details)]);
        };
        let features = Vec::from_iter(needs.newest_features.iter().map(String::as_str));
        row("oldest kernel", &needs.oldest_kernel.to_string(), &features.join(", "));
        needs.helpers.iter().for_each(|name| row("helper", name, ""));
        needs.kfuncs.iter().for_each(|name| row("kfunc", name, ""));
        for (name, map @ MapLayout { map_type, key_size, value_size, max_entries, .. }) in
            &needs.maps
        {
            let each = if map_type.contains("percpu") { " with one CPU" } else { "" };
            let details = format!(
                "{map_type}, {max_entries} x ({key_size} + {value_size}), {} bytes{each}",
                map.bytes()
            );
            row(if map.pinned { "pinned map" } else { "map" }, name, &details);
        }
    }
    table
}

/// The last four columns are ours, and the others have veristat's names.
fn csv(rows: &[Row<'_>]) -> Table {
    let headings = "file_name,prog_name,verdict,total_insns,total_states,peak_states,prog_size,\
        prog_size_jited,prog_type,stack_depth,max_stack_depth,maps,tail_calls,kernel,estimated_insns";
    let mut table = Table::new(headings.split(','));
    for row @ Row { path, program, .. } in rows {
        table.row([
            Cell::text(path.display()),
            Cell::text(&program.name),
            verdicts::csv_cell(row.verdict()),
            row.cost(|cost| cost.processed),
            row.cost(|cost| cost.total_states),
            row.cost(|cost| cost.peak_states),
            Cell::number(program.slots),
            row.cost(|cost| cost.jit_bytes),
            program.program_type.as_ref().map(Cell::word).unwrap_or_default(),
            row.cost(|cost| cost.stack_depth),
            Cell::number(program.stack_depth),
            Cell::number(program.maps),
            Cell::number(program.tail_calls),
            row.kernel(),
            Cell::number(program.estimate.processed),
        ]);
    }
    table
}

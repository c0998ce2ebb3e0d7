use std::path::PathBuf;

use ebpf_opt::fit::{Change, Fit, Report};
use ebpf_opt::printable;

use crate::failure::{Failure, Outcome, Status};
use crate::files::{self, Input};
use crate::flags::{Format, FormatFlag, RewriteFlags};
use crate::table::{Cell, Table};
use crate::{console, hints, summary};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt fit firewall.o -o out.o --privileged
  ebpf-opt fit parser.o -o out.o --kernel 6.12 --budget 50000
  ebpf-opt fit tracer.o -o out.o --kernel-image /boot/vmlinuz-6.1.0-40-amd64";

/// Make a correct program load on a kernel that rejects it; an unsafe one stays rejected
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The object
    #[arg(value_name = "IN.o")]
    input: PathBuf,
    /// Where to write the new object
    #[arg(short, long, value_name = "OUT.o")]
    output: PathBuf,
    /// Also bring each program to at most this many processed instructions
    #[arg(long, value_name = "N")]
    budget: Option<u64>,
    /// Ask only this program to fit; may be repeated
    #[arg(long, value_name = "PROG")]
    program: Vec<String>,
    /// Let a buffer move from the stack into a per-CPU map. Right only for a program that can
    /// neither nest nor be preempted
    #[arg(long)]
    scratch_map: bool,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    rewrite: RewriteFlags,
}

pub fn run(args: Args) -> Outcome {
    let inputs = [Input::read(&args.input)?];
    let mut fit = Fit::new(&inputs[0].bytes)
        .scratch_map(args.scratch_map)
        .optimize(args.rewrite.asks_for_optimizer());
    fit = args.budget.into_iter().fold(fit, Fit::budget);
    fit = args.program.iter().fold(fit, Fit::program);
    let output = fit.fit(&args.rewrite.options()).map_err(Failure::among(&inputs))?;
    files::write_output(&args.output, &args.input, &output.bytes)?;
    let report = &output.report;
    report.optimization.iter().for_each(summary::warn);
    for warning in &report.warnings {
        console::warn(hints::added(printable(warning), warning.remedy.as_ref()));
    }
    match args.format.format {
        Format::Table => print(report)?,
        Format::Json => console::json(report)?,
    }
    Ok(Status::Done)
}

fn print(report: &Report) -> Result<(), Failure> {
    let mut programs =
        Table::new(["Program", "Processed before", "After", "What stood in the way"]);
    for program in &report.programs {
        let figure = |processed: Option<u64>, otherwise| {
            Cell::word(processed.map_or(otherwise, |it| format!("~{it}")))
        };
        programs.row([
            Cell::text(&program.name),
            figure(program.processed_before, "rejected".to_owned()),
            figure(program.processed_after, "unknown".to_owned()),
            Cell::text(program.obstacle.as_deref().unwrap_or("nothing")),
        ]);
    }
    console::print(format_args!("{programs}\n"))?;
    // An unrolled loop has one line many times.
    let place = |change: &Change| change.location.as_ref().map(|it| it.place()).unwrap_or_default();
    let mut changes = Table::new(["Line", "Places", "Remedy", "Costs at each", "Change"]);
    for run in report.changes.chunk_by(|a, b| a.remedy == b.remedy && place(a) == place(b)) {
        let last = &run[run.len() - 1];
        let cost =
            run.iter().map(|it| it.cost).max_by_key(|it| it.instructions).unwrap_or(last.cost);
        changes.row([
            Cell::text(place(last)),
            Cell::number(run.len()),
            Cell::word(last.remedy),
            Cell::word(cost.to_string()),
            Cell::text(&last.description),
        ]);
    }
    match changes.is_empty() {
        true if report.changed => console::print("It fits once it is optimized.\n")?,
        true => console::print("It fits as it is, so the output is the input.\n")?,
        false => console::print(changes)?,
    }
    let optimized = report.optimization.as_ref().and_then(|report| report.proof.as_ref());
    optimized.map(|proof| summary::print_proof(proof, "Not optimized")).transpose()?;
    report
        .proof
        .as_ref()
        .map(|proof| summary::print_proof(proof, "Changed without proof"))
        .transpose()?;
    for answer in &report.verification {
        let accepted = answer
            .programs
            .iter()
            .filter(|it| it.verdict == ebpf_opt::verify::Verdict::Accepted)
            .count();
        console::print(format_args!(
            "Linux {} accepts {accepted} of {} programs, and rejects none.\n",
            printable(&answer.kernel),
            answer.programs.len()
        ))?;
    }
    Ok(())
}

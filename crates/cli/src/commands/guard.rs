use std::path::PathBuf;

use ebpf_opt::guard::{DEFAULT_FUEL, DEFAULT_STACKS, Guard, Guarding, HEADER, OnCancel};
use ebpf_opt::printable;

use crate::failure::{Failure, Outcome, Status};
use crate::files::{self, Input};
use crate::flags::{Format, FormatFlag, TransformFlags, integer};
use crate::table::{Cell, Table};
use crate::{console, summary};

const EXAMPLES: &str = "\
Examples:
  mkdir -p ebpf_opt && ebpf-opt guard --header > ebpf_opt/heap.h
  ebpf-opt guard store.o -o out.o --on-cancel pass --verify
  ebpf-opt guard firewall.o -o out.o --on-cancel drop --fuel 10000";

/// Allow a heap, plain pointers and unbounded loops, on Linux 6.9 and later
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The object
    #[arg(value_name = "IN.o", required_unless_present = "header")]
    input: Option<PathBuf>,
    /// Where to write the new object
    #[arg(short, long, value_name = "OUT.o", required_unless_present = "header")]
    output: Option<PathBuf>,
    /// Print ebpf_opt/heap.h
    #[arg(long, exclusive = true)]
    header: bool,
    /// Cancel a run after this many rounds of its loops
    #[arg(long, value_name = "N", default_value_t = DEFAULT_FUEL)]
    fuel: u32,
    /// What a cancelled run returns: pass, drop or a number. A program that uses the heap needs
    /// it, and a firewall wants drop [default without a heap: network hooks pass, security hooks deny]
    #[arg(long, value_name = "[PROG=]VERDICT", value_parser = verdict, allow_hyphen_values = true)]
    on_cancel: Vec<(Option<String>, OnCancel)>,
    /// What heap pointers count from, a multiple of 256 MiB [default: 0x60000000]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    heap_address: Option<u64>,
    /// How many runs can have local variables in the heap at once
    #[arg(long, value_name = "N", default_value_t = DEFAULT_STACKS)]
    stacks: u32,
    /// The room that each of those has for recursion [default: 131072, or twice that for large frames]
    #[arg(long, value_name = "BYTES")]
    stack_bytes: Option<u32>,
    /// Note the line of each access through null or a wild pointer, for `heap show`. Slower
    #[arg(long)]
    check_pointers: bool,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    rewrite: TransformFlags,
}

fn address(text: &str) -> Result<u64, &'static str> {
    integer(text).ok_or("write it as in 0x60000000")
}

fn verdict(text: &str) -> Result<(Option<String>, OnCancel), &'static str> {
    let (program, verdict) =
        text.split_once('=').map_or((None, text), |(name, it)| (Some(name.to_owned()), it));
    let verdict = match verdict.trim().to_lowercase().as_str() {
        "pass" | "allow" => OnCancel::Pass,
        "drop" | "deny" => OnCancel::Drop,
        number => {
            OnCancel::Return(number.parse().map_err(|_| "give pass, drop or a 32-bit number")?)
        }
    };
    Ok((program, verdict))
}

pub fn run(args: Args) -> Outcome {
    let Some((input, output_path)) = args.input.zip(args.output) else {
        console::print(HEADER)?;
        return Ok(Status::Done);
    };
    let inputs = [Input::read(&input)?];
    let mut guard =
        Guard::new(&inputs[0].bytes).fuel(args.fuel).check_pointers(args.check_pointers);
    guard = args.stack_bytes.into_iter().fold(guard.stacks(args.stacks), Guard::stack_bytes);
    guard = args.heap_address.into_iter().fold(guard, Guard::heap_address);
    guard = args.on_cancel.into_iter().fold(guard, |guard, (program, verdict)| match program {
        Some(program) => guard.on_cancel_of(program, verdict),
        None => guard.on_cancel(verdict),
    });
    let options = args.rewrite.options();

    let output = guard.guard(&options).map_err(|error| match error.program_without_verdict() {
        Some(program) => Failure::usage(format_args!(
            "{error}: --on-cancel [{}=]VERDICT takes pass, drop or a number",
            printable(program)
        )),
        None => Failure::among(&inputs)(error),
    })?;
    files::write_output(&output_path, &input, &output.bytes)?;
    let report = &output.report;
    report.guarding.warnings.iter().for_each(|warning| console::warn(printable(warning)));
    summary::warn(&report.optimization);
    match args.format.format {
        Format::Table => {
            print_heap(&report.guarding)?;
            if !report.guarding.supplied.is_empty() {
                let names = report.guarding.supplied.join(", ");
                console::print(format_args!("Supplied from the C library: {names}\n\n"))?;
            }
            print_cancellation(&report.guarding)?;
            summary::print(&report.optimization)?;
        }
        Format::Json => console::json(report)?,
    }
    Ok(Status::Done)
}

fn print_heap(report: &Guarding) -> Result<(), Failure> {
    let Some(heap) = &report.heap else {
        return console::print("No heap is declared, so no access was guarded.\n\n");
    };
    console::print(format_args!(
        "The heap has {} bytes at {:#x}, of which {} can be allocated.\n",
        heap.bytes, heap.address, heap.free_bytes
    ))?;
    for (what, names) in [("Moved into it", &heap.variables), ("Cloned functions", &report.clones)]
    {
        if !names.is_empty() {
            console::print(format_args!("{what}: {}\n", printable(&names.join(", "))))?;
        }
    }
    if !heap.frames.is_empty() {
        console::print(format_args!(
            "Frames in it, on {} stacks of {} bytes: {}\n",
            heap.stacks,
            heap.stack_bytes,
            printable(&heap.frames.join(", "))
        ))?;
    }
    let guards = report.guards;
    let (sums, dropped_sums) = (guards.accesses_after_arithmetic, guards.dropped_after_arithmetic);
    let mut table = Table::new(["Heap accesses", "Number", "Guards placed", "Dropped"]);
    for (name, [count, placed, dropped]) in [
        ("all", [guards.accesses, guards.placed, guards.dropped]),
        ("after pointer arithmetic", [sums, sums - dropped_sums, dropped_sums]),
    ] {
        table.row([
            Cell::word(name),
            Cell::number(count),
            Cell::number(placed),
            Cell::number(dropped),
        ]);
    }
    console::print(format_args!("\n{table}\n"))
}

fn print_cancellation(report: &Guarding) -> Result<(), Failure> {
    let mut points = Table::new(["Cancellation point in", "Source"]);
    for point in &report.cancellation_points {
        let source = point.source.as_ref().map_or(Cell::word("(unknown)"), Cell::text);
        points.row([Cell::text(&point.function), source]);
    }
    match points.is_empty() {
        true => console::print("No loop needs a cancellation point.\n\n")?,
        false => console::print(format_args!(
            "{points}\nEach run has fuel for {} rounds.\n\n",
            report.fuel
        ))?,
    }
    let mut programs =
        Table::new(["Program", "If cancelled, returns", "Releases with", "Afterwards"]);
    for program in &report.programs {
        programs.row([
            Cell::text(&program.name),
            Cell::word(format!(
                "{}{}",
                program.on_cancel,
                if program.fails_open { " (pass)" } else { "" }
            )),
            Cell::text(program.releases.join(", ")),
            Cell::word(if program.stays_disabled { "stays disabled" } else { "runs again" }),
        ]);
    }
    if !programs.is_empty() {
        console::print(format_args!("{programs}\n"))?;
    }
    if report.programs.iter().any(|program| program.stays_disabled) {
        console::print(
            "A disabled program returns that verdict at its first use of the heap, until `ebpf-opt heap reset`.\n",
        )?;
    }
    if report.programs.iter().any(|program| program.fails_open) {
        console::print(
            "A cancelled program lets everything pass. A firewall wants --on-cancel drop.\n",
        )?;
    }
    console::print(if report.programs.is_empty() { "" } else { "\n" })
}

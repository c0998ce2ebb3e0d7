use std::path::PathBuf;

use ebpf_opt::compare::{self, Comparison, Difference, Options};

use super::fuse::{self, RuleFlags};
use crate::console::{self, BAD, DOUBTFUL, GOOD};
use crate::failure::{Failure, Outcome, Status};
use crate::files::Input;
use crate::flags::{Format, FormatFlag};
use crate::table::{Cell, Table};

const EXAMPLES: &str = "\
Examples:
  sudo ebpf-opt compare filter.o --with filter.opt.o
  sudo ebpf-opt compare firewall.o balancer.o --with fused.o --pcap traffic.pcap";

const BYTES_PER_LINE: usize = 16;
const SHOWN_LINES: usize = 8;

/// Run originals and a new object on the same packets, and compare verdicts, packets and maps
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The original, or the members of the original chain in order
    #[arg(value_name = "OLD.o[:PROG]", required = true)]
    old: Vec<PathBuf>,
    /// The object that should behave the same
    #[arg(long, value_name = "NEW.o[:PROG]")]
    with: PathBuf,
    /// Take the packets from a pcap or pcapng file
    #[arg(long, value_name = "FILE", conflicts_with = "packets")]
    pcap: Option<PathBuf>,
    /// How many packets to generate
    #[arg(long, value_name = "N", default_value_t = 1000)]
    packets: usize,
    /// Choose other packets, and other contents for the maps
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Give a global variable its load-time value
    #[arg(long, value_name = "VAR=VALUE", value_parser = crate::flags::assignment)]
    set: Vec<(String, i128)>,
    #[command(flatten)]
    rule: RuleFlags,
    #[command(flatten)]
    format: FormatFlag,
}

pub fn run(args: Args) -> Outcome {
    let selections = args.old.iter().chain([&args.with]).map(|path| Input::read_selection(path));
    let inputs = selections.collect::<Result<Vec<_>, _>>()?;
    let mut paths: Vec<_> = inputs.iter().map(|input| &input.path).collect();
    let mut options = Options::new().packets(args.packets).seed(args.seed);
    if let Some(path) = &args.pcap {
        options = options.capture(Input::read(path)?.bytes);
        paths.push(path);
    }
    for (variable, value) in args.set {
        options = options.set(variable, value);
    }
    let names = fuse::names(&inputs);
    let count = args.old.len();
    let new = inputs[count].member(&names[count]);
    let report = if count > 1 || args.rule.are_given() {
        compare::compare_chain(&args.rule.chain(&inputs[..count], &names), new, &options)
    } else {
        compare::compare(inputs[0].member(&names[0]), new, &options)
    };
    let report = report.map_err(Failure::among(&paths))?;

    report.programs.iter().for_each(warn);
    for skipped in &report.skipped {
        console::warn(format_args!("{} was not compared: {}", skipped.name, skipped.reason));
    }
    match args.format.format {
        Format::Json => console::json(&report)?,
        Format::Table => print(&report.programs)?,
    }
    Ok(Status::of_check(
        report.programs.iter().all(|program| program.outcome != compare::Outcome::Different),
    ))
}

fn warn(program: &Comparison) {
    let name = &program.name;
    if !program.nondeterministic_helpers.is_empty() {
        let helpers = program.nondeterministic_helpers.join(", ");
        console::warn(format_args!(
            "{name} reads clocks or random numbers ({helpers}), so two runs of it need not agree"
        ));
    }
    if program.verdicts.len() == 1 && program.difference.is_none() {
        console::note(format_args!(
            "{name} gave every packet the same verdict; --pcap or --set may reach more of it"
        ));
    }
    if program.refused_packets > 0 {
        let count = program.refused_packets;
        console::note(format_args!(
            "{name}: the kernel would not run {count} packets, for their length"
        ));
    }
    if !program.not_compared.is_empty() {
        console::note(format_args!("{name}: not compared: {}", program.not_compared.join(", ")));
    }
}

fn print(programs: &[Comparison]) -> Result<(), Failure> {
    let mut table = Table::new([
        "Program",
        "Result",
        "Runs",
        "Distinct verdicts",
        "Old ns/packet",
        "New ns/packet",
    ]);
    for program in programs {
        let outcome = match program.outcome {
            compare::Outcome::Same => Cell::text("same").styled(GOOD),
            compare::Outcome::Nondeterministic => Cell::text("nondeterministic").styled(DOUBTFUL),
            _ => Cell::text("different").styled(BAD),
        };
        let counts = [program.runs, program.verdicts.len()].map(Cell::number);
        let times = program.time.iter().flat_map(|time| [time.old_ns, time.new_ns]);
        let times = times.map(|time| Cell::number(format_args!("{time:.1}")));
        table.row([Cell::text(&program.name), outcome].into_iter().chain(counts).chain(times));
    }
    console::print(table)?;
    for program in programs.iter().filter(|program| program.outcome == compare::Outcome::Different)
    {
        program.difference.iter().try_for_each(|difference| explain(&program.name, difference))?;
    }
    Ok(())
}

fn explain(program: &str, difference: &Difference) -> Result<(), Failure> {
    let Difference { number, packet, subject, old, new, .. } = difference;
    let maps =
        if difference.maps_filled { "with the maps filled" } else { "with the maps as loaded" };
    console::line("")?;
    console::line(format_args!(
        "{program}: packet {number} ({} bytes), {maps}, differs in {subject}",
        packet.len()
    ))?;
    console::line(format_args!("  old: {old}"))?;
    console::line(format_args!("  new: {new}"))?;
    for (row, bytes) in packet.chunks(BYTES_PER_LINE).enumerate().take(SHOWN_LINES) {
        let bytes: String = bytes.iter().map(|byte| format!(" {byte:02x}")).collect();
        console::line(format_args!("  {:04x} {bytes}", row * BYTES_PER_LINE))?;
    }
    Ok(())
}

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ebpf_opt::compare::{self, Comparison, Difference, Options, Progress, Stage};
use ebpf_opt::printable;

use super::compare_attached::{self, WorkloadFlags};
use super::fuse::RuleFlags;
use crate::console;
use crate::failure::{Failure, Outcome, Status};
use crate::files::Input;
use crate::flags::{Format, FormatFlag};
use crate::merging;
use crate::table::{Cell, Table};
use crate::verdicts;

const EXAMPLES: &str = "\
Examples:
  sudo ebpf-opt compare filter.o --with filter.opt.o
  sudo ebpf-opt compare firewall.o balancer.o --with fused.o --pcap traffic.pcap
  ebpf-opt compare tracer.o --with tracer.opt.o --kernel-image vmlinuz -- cat /proc/version";

const BYTES_PER_LINE: usize = 16;
const SHOWN_LINES: usize = 8;
/// A quick comparison shows no progress. A slow one counts in place on a terminal, and by lines in a log.
const QUIET_TIME: Duration = Duration::from_secs(1);
const TERMINAL_PAUSE: Duration = Duration::from_millis(200);
const LOG_PAUSE: Duration = Duration::from_secs(5);
const ERASE_LINE: &str = "\r\x1b[K";

/// Run originals and a new object on the same packets or events, and compare what they do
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
    /// Choose other packets, times and random numbers, and other contents for the maps
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Give a global variable, or an element or field of one, its load-time value
    #[arg(long, value_name = "VAR=VALUE", value_parser = crate::flags::assignment)]
    set: Vec<(String, String)>,
    /// Give a map the entries in a file from `bpftool --json map dump`; may be repeated
    #[arg(long, value_name = "MAP=FILE", value_parser = crate::flags::assignment)]
    map: Vec<(String, String)>,
    #[command(flatten)]
    rule: RuleFlags,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    workload: WorkloadFlags,
}

pub fn run(args: Args) -> Outcome {
    let selections = args.old.iter().chain([&args.with]).map(|path| Input::read_selection(path));
    let inputs = selections.collect::<Result<Vec<_>, _>>()?;
    let mut paths: Vec<_> = inputs.iter().map(|input| &input.path).collect();
    let mut options = Options::new().packets(args.packets).seed(args.seed).on_progress(progress());
    if let Some(path) = &args.pcap {
        options = options.capture(Input::read(path)?.bytes);
        paths.push(path);
    }
    let dumps = Input::read_all(&Vec::from_iter(args.map.iter().map(|it| PathBuf::from(&it.1))))?;
    for ((map, _), dump) in args.map.iter().zip(&dumps) {
        options = options.map(map, &*dump.bytes);
        paths.push(&dump.path);
    }
    for (variable, value) in args.set {
        options = options.set(variable, value);
    }
    let names = merging::names(&inputs);
    let count = args.old.len();
    let new = inputs[count].member(&names[count]);
    if let Some(workload) = args.workload.workload() {
        if count > 1 || args.rule.are_given() {
            return Err(Failure::usage(
                "tracers are compared one object against one, and not as a chain",
            ));
        }
        let report =
            compare::compare_attached(inputs[0].member(&names[0]), new, &workload, &options);
        let report = report.map_err(Failure::among(&paths))?;
        compare_attached::warn(&report);
        warn_skipped(&report.skipped);
        match args.format.format {
            Format::Json => console::json(&report)?,
            Format::Table => compare_attached::print(&report)?,
        }
        return Ok(Status::of_check(report.passed()));
    }
    let report = if count > 1 || args.rule.are_given() {
        compare::compare_chain(&args.rule.chain(&inputs[..count], &names), new, &options)
    } else {
        compare::compare(inputs[0].member(&names[0]), new, &options)
    };
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "{ERASE_LINE}");
    }
    let report = report.map_err(Failure::among(&paths))?;

    report.programs.iter().for_each(warn);
    verdicts::warn_unread("", &report.unread_variables);
    warn_skipped(&report.skipped);
    match args.format.format {
        Format::Json => console::json(&report)?,
        Format::Table => print(&report.programs)?,
    }
    Ok(Status::of_check(report.passed()))
}

fn warn_skipped(skipped: &[compare::Skipped]) {
    for compare::Skipped { name, reason, missing, .. } in skipped {
        match missing {
            true => console::error(format_args!(
                "{name} was not compared: {reason}; FILE:PROG compares only one program"
            )),
            false => console::warn(format_args!("{name} was not compared: {reason}")),
        }
    }
}

fn progress() -> impl Fn(Progress<'_>) + Send + Sync {
    let (due, is_terminal) = (Mutex::new(Instant::now() + QUIET_TIME), io::stderr().is_terminal());
    move |Progress { program, stage, done, total, .. }| {
        let Some(mut due) = due.lock().ok().filter(|due| **due <= Instant::now()) else { return };
        *due = Instant::now() + if is_terminal { TERMINAL_PAUSE } else { LOG_PAUSE };
        let step = match stage {
            Stage::Running => "run",
            Stage::Locating => "a map differs; replay",
            _ => "timing, load",
        };
        let line = format!("{}: {step} {} of {total}", printable(program), total.min(done + 1));
        let _ = match is_terminal {
            true => write!(io::stderr(), "{ERASE_LINE}{line}"),
            false => writeln!(io::stderr(), "{line}"),
        };
    }
}

fn warn(program: &Comparison) {
    let name = &program.name;
    if program.outcome == compare::Outcome::Nondeterministic {
        console::error(format_args!(
            "{name}: inconclusive, since two loads of the original do not agree with each other"
        ));
    } else if !program.nondeterministic_helpers.is_empty() {
        let helpers = program.nondeterministic_helpers.join(", ");
        console::note(format_args!(
            "{name}: both sides got the same made-up answers from {helpers}"
        ));
    }
    if program.verdicts.len() == 1 && program.difference.is_none() {
        console::note(format_args!(
            "{name} gave every packet the same verdict; other packets with --pcap, --map or --set may reach more of it"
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
        let outcome = compare_attached::outcome_cell(program.outcome);
        let counts = [program.runs, program.verdicts.len()].map(Cell::number);
        let times = program.time.iter().flat_map(|time| [time.old_ns, time.new_ns]);
        let times = times.map(|time| Cell::number(format_args!("{time:.1}")));
        table.row([Cell::text(&program.name), outcome].into_iter().chain(counts).chain(times));
    }
    console::print(table)?;
    for program in programs {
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

use std::convert::Infallible;
use std::path::PathBuf;

use ebpf_opt::inline::{Inliner, Slot, TailCalls};

use crate::failure::{Failure, Outcome, Status};
use crate::files::{self, Input};
use crate::flags::{Format, FormatFlag, TransformFlags, integer};
use crate::merging::{self, RenameFlag};
use crate::table::{Cell, Table};
use crate::{console, summary};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt inline parser.o -o out.o --closed stages --verify
  ebpf-opt inline main.o -o out.o --slot stages:0=parse --slot stages:1=policy.o:enforce";

const FEWER_CALLS: &str = "\
--slot says what a loader puts in a slot, --closed that it fills no other, and --privileged that it has CAP_PERFMON.";

/// Turn tail calls into jumps. Inlined slots can no longer be changed at run time
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The object. Every program in it is an entry, and keeps its name
    #[arg(value_name = "IN.o")]
    input: PathBuf,
    /// Where to write the new object
    #[arg(short, long, value_name = "OUT.o")]
    output: PathBuf,
    #[command(flatten)]
    slots: SlotFlags,
    /// Make one of the maps or variables with this name in IN.o and the slots' files
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    share: Vec<String>,
    #[command(flatten)]
    renames: RenameFlag,
    /// The output's licence, where those of IN.o and the slots' files differ
    #[arg(long, value_name = "TEXT")]
    license: Option<String>,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    rewrite: TransformFlags,
}

#[derive(clap::Args)]
pub struct SlotFlags {
    /// What your loader puts in a program array. Calls to slots that are not known stay real
    #[arg(long, value_name = "MAP:INDEX=[FILE:]PROG", value_parser = assignment)]
    slot: Vec<Assignment>,
    /// This program array never holds anything but its known slots
    #[arg(long, value_name = "MAP", value_delimiter = ',', value_parser = name)]
    pub closed: Vec<String>,
}

#[derive(Clone)]
struct Assignment {
    map: String,
    index: u32,
    file: Option<PathBuf>,
    program: String,
}

fn name(text: &str) -> Result<String, Infallible> {
    Ok(text.trim().to_owned())
}

fn assignment(text: &str) -> Result<Assignment, &'static str> {
    const FORM: &str = "write it as in stages:2=parse, or stages:2=other.o:parse";
    let (slot, target) = text.split_once('=').ok_or(FORM)?;
    let (map, index) = slot.rsplit_once(':').ok_or(FORM)?;
    let index = integer(index).ok_or("the index must be a number from 0 to 4294967295")?;
    let (file, program) = files::split_selection(target)
        .map_or((None, target), |(file, program)| (Some(file.into()), program));
    Ok(Assignment { map: map.to_owned(), index, file, program: program.to_owned() })
}

impl SlotFlags {
    /// The file of each slot that names one.
    pub fn read(&self) -> Result<Vec<Input>, Failure> {
        self.slot.iter().filter_map(|slot| slot.file.as_deref()).map(Input::read).collect()
    }

    /// `inputs` are what [`SlotFlags::read`] gave.
    pub fn slots<'a>(&'a self, inputs: &'a [Input], names: &'a [String]) -> Vec<Slot<'a>> {
        let mut files = inputs.iter().zip(names);
        let slot = |assignment: &'a Assignment| {
            let slot = Slot::new(&assignment.map, assignment.index, &assignment.program);
            let file = assignment.file.as_ref().and_then(|_| files.next());
            file.map_or(slot, |(input, name)| slot.from_file(name, &input.bytes))
        };
        self.slot.iter().map(slot).collect()
    }
}

pub fn run(args: Args) -> Outcome {
    let mut inputs = vec![Input::read(&args.input)?];
    inputs.extend(args.slots.read()?);
    let names = merging::names(&inputs);
    let mut inliner = Inliner::new(&names[0], &inputs[0].bytes);
    inliner = args.slots.slots(&inputs[1..], &names[1..]).into_iter().fold(inliner, Inliner::slot);
    inliner = args.slots.closed.iter().fold(inliner, Inliner::closed);
    let renames = args.renames.rename.iter();
    inliner = renames.fold(inliner, |inliner, (file, old, new)| inliner.rename(file, old, new));
    inliner = args.share.into_iter().fold(inliner, Inliner::share);
    inliner = args.license.into_iter().fold(inliner, Inliner::license);
    let options = args.rewrite.options();

    let output = inliner.inline(&options).map_err(merging::failure(&inputs))?;
    files::write_output(&args.output, &args.input, &output.bytes)?;
    let report = &output.report;
    report.warnings.iter().for_each(console::warn_with_hint);
    summary::warn(&report.optimization);
    match args.format.format {
        Format::Table => {
            merging::print_merge(&report.merge)?;
            print_tail_calls(&report.tail_calls)?;
            summary::print(&report.optimization)?;
        }
        Format::Json => console::json(report)?,
    }
    Ok(Status::Done)
}

pub fn print_tail_calls(calls: &TailCalls) -> Result<(), Failure> {
    let mut inlined = Table::new(["Inlined into", "Tail calls", "Targets", "Counts to 33"]);
    for function in &calls.inlined {
        inlined.row([
            Cell::text(&function.name),
            Cell::number(function.calls),
            Cell::number(function.targets.len()),
            Cell::word(if function.counts_calls { "yes" } else { "no need" }),
        ]);
    }
    let mut frozen = Table::new(["Array", "Slot", "Program"]);
    for slot in &calls.frozen_slots {
        let program = slot.program.as_ref().map_or(Cell::word("(empty)"), Cell::text);
        frozen.row([Cell::text(&slot.map), Cell::number(slot.index), program]);
    }
    let mut kept = Table::new(["Tail call kept in", "Array", "Reason"]);
    for call in &calls.kept {
        let array = call.map.as_ref().map_or(Cell::word("(unknown)"), Cell::text);
        kept.row([Cell::text(&call.function), array, Cell::text(&call.reason)]);
    }
    if !inlined.is_empty() {
        console::print(format_args!(
            "{inlined}\nThese slots can no longer be changed at run time:\n{frozen}\n"
        ))?;
    }
    match (kept.is_empty(), inlined.is_empty()) {
        (false, _) => console::print(format_args!("{kept}{FEWER_CALLS}\n\n")),
        (true, true) => console::print("There is no tail call to inline.\n\n"),
        (true, false) => Ok(()),
    }
}

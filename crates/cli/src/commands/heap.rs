use std::path::PathBuf;

use ebpf_opt::guard::{Cancellation, Live, Location, State};

use crate::console;
use crate::failure::{Failure, Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::table::{Cell, Table};

const EXAMPLES: &str = "\
Examples:
  sudo ebpf-opt heap show /sys/fs/bpf/firewall
  sudo ebpf-opt heap show 42 --format json
  sudo ebpf-opt heap reset /sys/fs/bpf/firewall";

/// Show or reset the heap of a guarded object that is loaded
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Say whether a run was cancelled, how full the heap is, and whether null was used
    Show(Object),
    /// Empty the heap, free its locks, and let the programs run again
    Reset {
        #[command(flatten)]
        object: Object,
        /// Only clear the flag, after you have mended the heap and its locks yourself
        #[arg(long)]
        keep_contents: bool,
    },
}

#[derive(clap::Args)]
struct Object {
    /// A pinned map or program of the object, a folder of such pins, or the id of one of its maps
    #[arg(value_name = "PIN|ID", required = true)]
    locations: Vec<PathBuf>,
    #[command(flatten)]
    format: FormatFlag,
}

pub fn run(args: Args) -> Outcome {
    let (Command::Show(object) | Command::Reset { object, .. }) = &args.command;
    let location = |path: &PathBuf| match path.to_string_lossy().parse() {
        Ok(id) => Location::MapId(id),
        Err(_) => Location::Pin(path.clone()),
    };
    let live = Live::find(&Vec::from_iter(object.locations.iter().map(location)))?;
    match args.command {
        Command::Show(_) => {}
        Command::Reset { keep_contents: true, .. } => live.clear(),
        Command::Reset { keep_contents: false, .. } => live.reset()?,
    }
    let state = live.state()?;
    match object.format.format {
        Format::Table => print(&state)?,
        Format::Json => console::json(&state)?,
    }
    Ok(Status::Done)
}

fn print(state: &State) -> Result<(), Failure> {
    let cause = match state.cancelled {
        None => "no".to_owned(),
        Some(Cancellation::OutOfFuel { line }) => format!("out of fuel, at line {line}"),
        Some(Cancellation::OutOfTime { line }) => format!("out of time, at line {line}"),
        Some(Cancellation::ForeignHeap) => "the heap was laid out for another object".to_owned(),
        Some(Cancellation::StackOverflow { line }) => format!("stack overflow, at line {line}"),
        Some(Cancellation::NoFreeStack { line }) => format!("no stack came free, at line {line}"),
        Some(_) => "a reset has not ended".to_owned(),
    };
    let mut table = Table::new(["State", if state.disabled { "disabled" } else { "running" }]);
    let mut row = |name: &str, value: String| table.row([Cell::word(name), Cell::word(value)]);
    row("Cancelled", cause);
    row("Cancellations", state.cancellations.to_string());
    row("Fuel", state.fuel.to_string());
    row("Control map", state.control_map.to_string());
    if let Some(heap) = &state.heap {
        row("Heap map", heap.map.to_string());
        row("Heap", format!("{} bytes at {:#x}", heap.bytes, heap.address));
        row("Never allocated", format!("{} bytes", heap.fresh_bytes));
        row("Written through null or wild pointers", format!("{} bytes", heap.stray_bytes));
        if let Some(line) = heap.stray_line {
            row("Last access through one", format!("line {line}"));
        }
    }
    console::print(table)?;
    if state.heap.as_ref().is_some_and(|it| it.stray_bytes > 0 && it.stray_line.is_none()) {
        console::note("to learn the line, guard the object with --check-pointers");
    }
    Ok(())
}

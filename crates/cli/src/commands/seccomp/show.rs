use std::collections::BTreeMap;
use std::path::PathBuf;

use ebpf_opt::seccomp::{self, Abi, AbiTable, CallRule, Line};

use super::stack::{blame, read_stack};
use crate::failure::{Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::table::{Cell, Table};
use crate::{console, files};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp show fused.bpf
  ebpf-opt seccomp show captured/ --only calls --abi x86-64";

/// List a stack's instructions, and what it does to each system call
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The filters or folders of filters, oldest first
    #[arg(value_name = "FILTER", required = true)]
    filters: Vec<PathBuf>,
    /// Show just this part
    #[arg(long, value_enum, value_name = "PART")]
    only: Option<Part>,
    /// Show just the calls of x86-64, i386, x32 or aarch64
    #[arg(long, value_parser = abi, value_delimiter = ',')]
    abi: Vec<Abi>,
    #[command(flatten)]
    format: FormatFlag,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Listing,
    Calls,
}

fn abi(text: &str) -> Result<Abi, String> {
    let names = || Abi::all().map(Abi::name).collect::<Vec<_>>().join(", ");
    Abi::all()
        .find(|abi| abi.name().eq_ignore_ascii_case(&text.replace('_', "-")))
        .ok_or_else(|| format!("the ABIs are {}", names()))
}

pub fn run(args: Args) -> Outcome {
    let inputs = read_stack(&args.filters)?;
    let mut description = seccomp::show(&files::contents(&inputs)).map_err(blame(&inputs))?;
    description.abis.retain(|table| args.abi.is_empty() || args.abi.contains(&table.abi));
    match args.only {
        Some(Part::Listing) => description.abis.clear(),
        Some(Part::Calls) => description.listings.clear(),
        None => {}
    }
    if args.format.format == Format::Json {
        console::json(&description)?;
        return Ok(Status::Done);
    }
    for (position, (input, lines)) in inputs.iter().zip(&description.listings).enumerate() {
        console::heading(position, &input.path)?;
        console::print(listing(lines))?;
    }
    if args.only.is_none() {
        console::line("")?;
    }
    console::print(calls(&description.abis))?;
    Ok(Status::Done)
}

fn listing(lines: &[Line]) -> String {
    let line = |(position, Line { text, note, .. }): (usize, &Line)| match note {
        Some(note) => format!("{position:4}  {text:28}  ; {note}\n"),
        None => format!("{position:4}  {text}\n"),
    };
    lines.iter().enumerate().map(line).collect()
}

/// An ABI whose calls all fare alike gets a line instead of a column.
fn calls(abis: &[AbiTable]) -> String {
    let (uniform, varied): (Vec<_>, Vec<_>) =
        abis.iter().partition(|table| table.calls.iter().all(|rule| rule.outcome == table.unnamed));
    let summary = |table: &&AbiTable| format!("Every call of {}: {}\n", table.abi, table.unnamed);
    let summaries: String = uniform.iter().map(summary).collect();
    if varied.is_empty() {
        return summaries;
    }

    let mut rows = BTreeMap::new();
    for (column, table) in varied.iter().enumerate() {
        for CallRule { name, outcome, cached, .. } in &table.calls {
            let row = rows.entry(*name).or_insert_with(|| vec![Cell::word("-"); varied.len()]);
            row[column] =
                Cell::word(format_args!("{outcome}{}", if *cached { ", cached" } else { "" }));
        }
    }
    let unnamed = varied.iter().map(|table| Cell::word(&table.unnamed)).collect();
    let mut table =
        Table::new(["System call"].into_iter().chain(varied.iter().map(|table| table.abi.name())));
    for (name, cells) in rows.into_iter().chain([("(other numbers)", unnamed)]) {
        table.row([Cell::word(name)].into_iter().chain(cells));
    }
    format!("{table}{}{summaries}", if uniform.is_empty() { "" } else { "\n" })
}

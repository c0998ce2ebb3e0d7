use std::collections::BTreeMap;

use crate::console;
use crate::failure::{Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::table::{Cell, Table};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt passes --format json";

/// List the optimizer's passes, for --passes and --skip
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    format: FormatFlag,
}

pub fn run(args: Args) -> Outcome {
    let passes = ebpf_opt::passes();
    let mut table = Table::new(["Pass", "What it does"]);
    for pass in &passes {
        table.row([Cell::word(pass.name), Cell::word(pass.summary)]);
    }
    match args.format.format {
        Format::Table => console::print(table)?,
        Format::Json => console::json(&BTreeMap::from([("passes", passes)]))?,
    }
    Ok(Status::Done)
}

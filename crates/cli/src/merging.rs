//! What the commands that make one object of several files share.

use std::collections::HashMap;

use ebpf_opt::fuse::{Merge, Unsettled};
use ebpf_opt::printable;

use crate::console;
use crate::failure::Failure;
use crate::files::Input;
use crate::paths::shown;
use crate::table::{Cell, Table};

#[derive(clap::Args)]
pub struct RenameFlag {
    /// What a map, variable or function of one input is called in the output. Where names clash, no
    /// input keeps its own unless this or --share says so
    #[arg(long, value_name = "MEMBER:OLD=NEW", value_parser = renaming)]
    pub rename: Vec<(String, String, String)>,
}

fn renaming(text: &str) -> Result<(String, String, String), &'static str> {
    const FORM: &str = "write it as in balancer.o:stats=lb_stats";
    let (item, new) = text.rsplit_once('=').ok_or(FORM)?;
    let (member, old) = item.rsplit_once(':').ok_or(FORM)?;
    Ok((member.to_owned(), old.trim().to_owned(), new.trim().to_owned()))
}

/// For `map_err`: as [`Failure::among`], with the flags that settle what the library would not.
pub fn failure(inputs: &[Input]) -> impl Fn(ebpf_opt::Error) -> Failure {
    move |error| {
        let hint = match error.unsettled() {
            Some(Unsettled::TailCallBudget { .. }) => {
                "; accept that with --share-tail-calls, or make the calls fewer or known with --inline-tail-calls and --closed MAP".to_owned()
            }
            Some(Unsettled::PinnedNamesake { name, .. }) => {
                format!("; give --share {0}, or --rename MEMBER:{0}=NEW", printable(name))
            }
            _ => return Failure::among(inputs)(error),
        };
        Failure::usage(format_args!("{}{hint}", Failure::among(inputs)(error)))
    }
}

/// A name for each input. Two spellings of one path get the first, so that they count as one file.
pub fn names(inputs: &[Input]) -> Vec<String> {
    let mut spellings = HashMap::new();
    let name = |input: &Input| {
        let path = input.path.canonicalize().unwrap_or_else(|_| input.path.clone());
        spellings.entry(path).or_insert_with(|| shown(&input.path)).clone()
    };
    inputs.iter().map(name).collect()
}

pub fn print_merge(merge: &Merge) -> Result<(), Failure> {
    let mut renames = Table::new(["Renamed", "Of", "From", "To"]);
    for rename in &merge.renames {
        renames.row([
            Cell::word(rename.kind),
            Cell::text(&rename.file),
            Cell::text(&rename.from),
            Cell::text(&rename.to),
        ]);
    }
    if !renames.is_empty() {
        console::print(format_args!("{renames}\n"))?;
    }
    for (label, names) in [("Shared", &merge.shared), ("Dropped programs", &merge.dropped_programs)]
    {
        if !names.is_empty() {
            console::print(format_args!("{label}: {}\n\n", printable(&names.join(", "))))?;
        }
    }
    Ok(())
}

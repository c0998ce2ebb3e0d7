use std::path::PathBuf;

use ebpf_opt::seccomp::{self, Method, Report};

use super::plural::counted;
use super::stack::{blame, read_stack};
use crate::failure::{Failure, Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::paths::shown;
use crate::{console, files};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp fuse container.bpf service.bpf -o fused.bpf
  ebpf-opt seccomp fuse captured/ -o fused.b64 --encoding base64";

/// Make one small filter of a stack, and prove that it gives the same verdicts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The filters or folders of filters, oldest first. One alone is optimized
    #[arg(value_name = "FILTER", required = true)]
    filters: Vec<PathBuf>,
    /// Where to write the fused filter
    #[arg(short, long, value_name = "OUT.bpf")]
    output: PathBuf,
    /// How to write it
    #[arg(long, value_enum, default_value_t = Encoding::Raw)]
    encoding: Encoding,
    #[command(flatten)]
    format: FormatFlag,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Encoding {
    /// A sock_filter array, for `seccomp exec` and bubblewrap
    Raw,
    /// For crun
    Base64,
    /// As `tcpdump -ddd` prints
    Text,
}

pub fn run(args: Args) -> Outcome {
    let inputs = read_stack(&args.filters)?;
    let output = seccomp::fuse(&files::contents(&inputs)).map_err(blame(&inputs))?;
    let encoding = match args.encoding {
        Encoding::Raw => seccomp::Encoding::Raw,
        Encoding::Base64 => seccomp::Encoding::Base64,
        Encoding::Text => seccomp::Encoding::Text,
    };
    files::write_output(&args.output, "fused.bpf", &seccomp::encode(&output.bytes, encoding)?)?;
    for warning in &output.report.warnings {
        let file = warning.filter().map(|position| shown(&inputs[position].path) + ": ");
        console::warn(format_args!("{}{warning}", file.unwrap_or_default()));
    }
    match args.format.format {
        Format::Table => print(&output.report)?,
        Format::Json => console::json(&output.report)?,
    }
    Ok(Status::Done)
}

fn print(report: &Report) -> Result<(), Failure> {
    console::line(format_args!(
        "{} of {} -> 1 filter of {}, which runs at most {} for a call.",
        counted(report.filters, "filter"),
        counted(report.instructions_before, "instruction"),
        report.instructions_after,
        report.longest_path
    ))?;
    match report.method {
        Method::General => {
            console::line("Some calls take the general path, through the filters' own code.")?
        }
        Method::Unchanged => console::line("The filter could not be improved, and is unchanged.")?,
        _ => {}
    }
    console::line(if report.proved {
        "Proved equivalent."
    } else {
        "Tested, but not proved equivalent."
    })
}

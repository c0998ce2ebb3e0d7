use std::collections::HashMap;
use std::path::{Path, PathBuf};

use clap::ArgGroup;
use ebpf_opt::Output;

use crate::console;
use crate::failure::{Failure, Outcome, Status};
use crate::files::{self, Input};
use crate::flags::{Format, FormatFlag, RawFlags, RewriteFlags};
use crate::paths::shown;
use crate::summary;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt optimize filter.o -o filter.o --verify
  ebpf-opt optimize build/*.o --out-dir dist -O size --kernel 6.6
  ebpf-opt optimize tracer.o -o quiet.o --set verbose=false
  ebpf-opt optimize --raw --type xdp code.bin -o small.bin";

/// Make objects smaller and faster
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("destination").required(true))]
pub struct Args {
    /// The objects
    #[arg(value_name = "IN.o", required = true)]
    inputs: Vec<PathBuf>,
    /// The file to write, which may be the input; or a folder, as in dist/
    #[arg(short, long, value_name = "OUT.o", group = "destination")]
    output: Option<PathBuf>,
    /// The folder to write to, under the inputs' file names
    #[arg(long, value_name = "DIR", group = "destination")]
    out_dir: Option<PathBuf>,
    #[command(flatten)]
    raw: RawFlags,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    rewrite: RewriteFlags,
}

impl Args {
    /// The folder that takes all outputs, if one was named.
    fn folder(&self) -> Option<&Path> {
        self.out_dir.as_deref().or(self.output.as_deref().filter(|path| files::names_folder(path)))
    }
}

pub fn run(args: Args) -> Outcome {
    let inputs = Input::read_all(&args.inputs)?;
    let destinations = destinations(&args)?;
    let options = args.rewrite.options();
    let outputs: Vec<Output> = match args.raw.program_type {
        None => ebpf_opt::optimize_all(&files::contents(&inputs), &options)
            .map_err(Failure::among(&inputs))?,
        Some(program_type) => (inputs.iter())
            .map(|input| {
                ebpf_opt::optimize_raw(&input.bytes, program_type, &options)
                    .map_err(Failure::among(&[input]))
            })
            .collect::<Result<_, _>>()?,
    };
    args.folder().map(files::create_folder).transpose()?;
    for (destination, output) in destinations.iter().zip(&outputs) {
        files::write(destination, &output.bytes)?;
    }

    let reports =
        || inputs.iter().zip(&outputs).map(|(input, output)| (&*input.path, &output.report));
    for (position, (path, report)) in reports().enumerate() {
        if args.format.format == Format::Table {
            if args.folder().is_some() {
                console::heading(position, path)?;
            }
            summary::print(report)?;
        }
        summary::warn_with(&(shown(path) + ": "), report);
    }
    if args.format.format == Format::Json {
        console::json_by_file(reports())?;
    }
    Ok(Status::Done)
}

fn destinations(args: &Args) -> Result<Vec<PathBuf>, Failure> {
    let Some(folder) = args.folder() else {
        return match args.inputs.len() {
            1 => Ok(Vec::from_iter(args.output.clone())),
            _ => Err(Failure::usage(
                "-o takes one input; use --out-dir for several, or `fuse` to chain them",
            )),
        };
    };
    let mut sources = HashMap::<PathBuf, &Path>::new();
    let mut destinations = Vec::new();
    for input in &args.inputs {
        let destination = folder.join(input.file_name().unwrap_or_default());
        if let Some(other) =
            sources.insert(destination.clone(), input).filter(|other| other != input)
        {
            let (other, destination) = (shown(other), shown(&destination));
            let cause = format!(
                "it and {other} would both be written to {destination}; optimize them apart"
            );
            return Err(Failure::in_file(input, cause));
        }
        destinations.push(destination);
    }
    Ok(destinations)
}

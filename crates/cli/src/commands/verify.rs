use std::collections::BTreeMap;
use std::path::PathBuf;

use ebpf_opt::KernelVersion;

use crate::failure::{Failure, Outcome};
use crate::files::{self, Input};
use crate::flags::{ConstantFlags, Format, FormatFlag, KernelFlags, RawFlags};
use crate::paths::shown;
use crate::{console, verdicts};

const EXAMPLES: &str = "\
Examples:
  sudo ebpf-opt verify filter.o
  sudo ebpf-opt verify tracer.o --set verbose=true --low-capabilities
  ebpf-opt verify *.o --kernel-image vmlinuz-6.1 --kernel-image vmlinuz-6.12";

/// Ask a kernel's verifier about each program; nothing is attached or pinned
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The objects
    #[arg(value_name = "IN.o", required = true)]
    inputs: Vec<PathBuf>,
    /// The oldest kernel that they are meant for. If only newer ones are asked, warns of what it
    /// would reject [default: 6.1]
    #[arg(long, value_name = "X.Y")]
    kernel: Option<KernelVersion>,
    #[command(flatten)]
    raw: RawFlags,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    kernels: KernelFlags,
    #[command(flatten)]
    constants: ConstantFlags,
}

pub fn run(args: Args) -> Outcome {
    let inputs = Input::read_all(&args.inputs)?;
    let verifier =
        args.constants.supply(args.kernels.verifier()).target(args.kernel.unwrap_or_default());
    let all = match args.raw.program_type {
        None => verifier.verify_each(&files::contents(&inputs)).map_err(Failure::among(&inputs))?,
        Some(program_type) => (inputs.iter())
            .map(|input| {
                verifier.verify_raw(&input.bytes, program_type).map_err(Failure::among(&[input]))
            })
            .collect::<Result<_, _>>()?,
    };
    let reports = || inputs.iter().map(|input| &*input.path).zip(&all);
    for (position, (path, answers)) in reports().enumerate() {
        if args.format.format == Format::Table {
            if inputs.len() > 1 {
                console::heading(position, path)?;
            }
            verdicts::print(answers)?;
        }
        verdicts::warn(&(shown(path) + ": "), answers);
    }
    if args.format.format == Format::Json {
        console::json_by_file(
            reports().map(|(path, answers)| (path, BTreeMap::from([("verification", answers)]))),
        )?;
    }
    Ok(verdicts::status(&all))
}

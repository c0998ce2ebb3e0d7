use std::path::{Path, PathBuf};

use clap::Command;
use clap_mangen::Man;

use crate::failure::{Failure, Outcome, Status};
use crate::{console, files};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt man | man -l -
  ebpf-opt man --out-dir ~/.local/share/man/man1";

/// Print the manual page
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Write it to this folder, with a page for each command
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
}

pub fn run(args: Args, command: Command) -> Outcome {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    match args.out_dir {
        None => console::print(String::from_utf8_lossy(&render(&Man::new(command))?))?,
        Some(folder) => {
            files::create_folder(&folder)?;
            write_pages(&command, &folder)?;
        }
    }
    Ok(Status::Done)
}

fn write_pages(command: &Command, folder: &Path) -> Result<(), Failure> {
    let page = Man::new(command.clone());
    files::write(&folder.join(page.get_filename()), &render(&page)?)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}

fn render(page: &Man) -> Result<Vec<u8>, Failure> {
    let mut roff = Vec::new();
    page.render(&mut roff).map_err(Failure::usage)?;
    Ok(roff)
}

//! One module for each of the commands under `seccomp`.

#[cfg(target_os = "linux")]
mod capture;
mod equiv;
#[cfg(target_os = "linux")]
mod exec;
mod fuse;
mod show;

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::failure::{Failure, Outcome};
use crate::files::Input;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp capture \"$(pidof redis-server)\" -o redis
  ebpf-opt seccomp fuse redis -o redis.bpf
  ebpf-opt seccomp exec redis.bpf -- redis-server

A filter is a raw sock_filter array, the same in base64, or text as `tcpdump -ddd` prints it.
A folder stands for the .bpf files in it, in the order of their numbers.";

/// Fuse, compare and show seccomp filters
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Fuse(fuse::Args),
    Equiv(equiv::Args),
    Show(show::Args),
    #[cfg(target_os = "linux")]
    Capture(capture::Args),
    #[cfg(target_os = "linux")]
    Exec(exec::Args),
}

pub fn run(args: Args) -> Outcome {
    match args.command {
        Command::Fuse(args) => fuse::run(args),
        Command::Equiv(args) => equiv::run(args),
        Command::Show(args) => show::run(args),
        #[cfg(target_os = "linux")]
        Command::Capture(args) => capture::run(args),
        #[cfg(target_os = "linux")]
        Command::Exec(args) => exec::run(args),
    }
}

/// Reads files, and the filters in folders.
fn read_stack(paths: &[PathBuf]) -> Result<Vec<Input>, Failure> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        match filters_in(path) {
            Ok(found) if found.is_empty() => {
                return Err(Failure::in_file(path, "it holds no .bpf file"));
            }
            Ok(found) => files.extend(found),
            Err(error) => {
                return Err(Failure::in_file(path, format_args!("cannot read it: {error}")));
            }
        }
    }
    Input::read_all(&files)
}

/// In the order of the numbers in their names, so that `10.bpf` follows `9.bpf`.
fn filters_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    paths.retain(|path| name(path).ends_with(".bpf") && !name(path).starts_with('.'));
    paths.sort_by_cached_key(|path| {
        let name = name(path);
        let digits = name.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        (digits.and_then(|digits| digits.parse().ok()).unwrap_or(u64::MAX), name)
    });
    Ok(paths)
}

/// "1 filter" or "2 filters".
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

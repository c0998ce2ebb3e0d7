use std::path::PathBuf;

use ebpf_opt::seccomp;
use serde::Serialize;

use super::plural::counted;
use super::stack::filters_in;
use crate::failure::{Failure, Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::table::{Cell, Table};
use crate::{console, files};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp capture 1234
  ebpf-opt seccomp capture \"$(systemctl show -P MainPID redis-server)\" -o redis";

/// Save the filters of a running process as raw files, oldest first. Needs root
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The process or thread, which stops for a moment
    pid: u32,
    /// The folder for 00.bpf, 01.bpf and so on [default: seccomp-PID]
    #[arg(short, long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
    #[command(flatten)]
    format: FormatFlag,
}

#[derive(Serialize)]
struct Report {
    pid: u32,
    filters: Vec<Saved>,
    differing_threads: Vec<u32>,
    still_installing: bool,
}

#[derive(Serialize)]
struct Saved {
    file: String,
    instructions: usize,
    logs: bool,
}

pub fn run(Args { pid, out_dir, format }: Args) -> Outcome {
    let capture = seccomp::capture(pid)?;
    let folder = out_dir.unwrap_or_else(|| format!("seccomp-{pid}").into());
    let digits = (capture.filters.len() - 1).to_string().len().max(2);
    let path = |position| folder.join(format!("{position:0digits$}.bpf"));
    let paths: Vec<_> = (0..capture.filters.len()).map(path).collect();
    if let Some(stray) = filters_in(&folder).iter().flatten().find(|old| !paths.contains(old)) {
        let cause =
            "it would be read as part of the captured stack; remove it, or choose another folder";
        return Err(Failure::in_file(stray, cause));
    }
    files::create_folder(&folder)?;
    let mut filters = Vec::new();
    for (path, filter) in paths.iter().zip(&capture.filters) {
        files::write(path, &filter.bytes)?;
        let file = path.to_string_lossy().into_owned();
        filters.push(Saved { file, instructions: filter.bytes.len() / 8, logs: filter.logs });
    }

    let seccomp::Capture { differing_threads, still_installing, .. } = capture;
    let report = Report { pid, filters, differing_threads, still_installing };
    warn(&report);
    match format.format {
        Format::Table => print(&report)?,
        Format::Json => console::json(&report)?,
    }
    Ok(Status::Done)
}

/// Tells of what the files do not record.
fn warn(Report { pid, filters, differing_threads, still_installing }: &Report) {
    if *still_installing {
        console::warn(format_args!(
            "process {pid} is still installing filters, so those saved may allow more than its finished stack; capture it again once it is ready"
        ));
    }
    match filters.iter().filter(|filter| filter.logs).count() {
        0 => {}
        all if all == filters.len() => console::warn(
            "the filters have SECCOMP_FILTER_FLAG_LOG, which their files do not record; `seccomp exec --log` sets it",
        ),
        _ => console::warn(
            "only some filters have SECCOMP_FILTER_FLAG_LOG, which one fused filter cannot keep: it logs all denials or none",
        ),
    }
    if let [first, ..] = differing_threads[..] {
        let threads = counted(differing_threads.len(), "thread");
        console::warn(format_args!(
            "the stack is another in {threads} of the process; capture {first} to see one"
        ));
    }
}

fn print(report: &Report) -> Result<(), Failure> {
    let mut table = Table::new(["File", "Instructions", "Flags"]);
    for Saved { file, instructions, logs } in &report.filters {
        table.row([
            Cell::text(file),
            Cell::number(instructions),
            Cell::word(if *logs { "LOG" } else { "" }),
        ]);
    }
    let filters = counted(report.filters.len(), "filter");
    console::print(format_args!(
        "{table}\nSaved {filters} of process {}, oldest first.\n",
        report.pid
    ))
}

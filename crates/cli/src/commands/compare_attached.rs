//! The form of `compare` that attaches tracers in a guest.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use ebpf_opt::compare::{AttachedReport, Outcome, Workload};
use ebpf_opt::printable;

use crate::console::{self, BAD, DOUBTFUL, GOOD};
use crate::failure::Failure;
use crate::table::{Cell, Table};

#[derive(clap::Args)]
#[command(next_help_heading = "Tracers")]
pub struct WorkloadFlags {
    /// Attach both objects' tracers under this kernel, booted in QEMU; needs no root
    #[arg(long, value_name = "FILE", requires = "command", conflicts_with_all = ["pcap", "packets", "map"])]
    kernel_image: Option<PathBuf>,
    /// Bring along another program that the command runs; may be repeated
    #[arg(long, value_name = "PROGRAM", value_delimiter = ',', requires = "kernel_image")]
    tool: Vec<PathBuf>,
    /// Copy this file or folder to the same path in the guest; may be repeated
    #[arg(long, value_name = "PATH", requires = "kernel_image")]
    copy: Vec<PathBuf>,
    /// Boot with KVM, and not under software emulation
    #[arg(long, requires = "kernel_image")]
    kvm: bool,
    /// Give up on a guest that takes longer [default: 300]
    #[arg(long, value_name = "SECONDS", requires = "kernel_image")]
    guest_timeout: Option<u32>,
    /// What to run in the guest while they are attached
    #[arg(last = true, value_name = "COMMAND", requires = "kernel_image")]
    command: Vec<OsString>,
}

impl WorkloadFlags {
    pub fn workload(&self) -> Option<Workload> {
        let workload = Workload::new(self.kernel_image.as_ref()?, &self.command).kvm(self.kvm);
        let timeout = self.guest_timeout.map(|seconds| Duration::from_secs(seconds.into()));
        let workload = timeout.into_iter().fold(workload, Workload::timeout);
        Some(
            self.copy.iter().fold(self.tool.iter().fold(workload, Workload::tool), Workload::share),
        )
    }
}

pub fn outcome_cell(outcome: Outcome) -> Cell {
    match outcome {
        Outcome::Same => Cell::text("same").styled(GOOD),
        Outcome::Nondeterministic => Cell::text("nondeterministic").styled(DOUBTFUL),
        _ => Cell::text("different").styled(BAD),
    }
}

pub fn warn(report: &AttachedReport) {
    if report.command_status != Some(0) {
        console::warn(format_args!("the command failed: {}", printable(&report.command_output)));
    }
    if report.runs == 0 {
        console::warn(
            "no program ran, so nothing was shown; give a command that reaches their hooks",
        );
    }
    if report.outcome == Outcome::Nondeterministic {
        console::error(
            "inconclusive, since two copies of the original do not agree with each other",
        );
    }
    if !report.not_compared.is_empty() {
        console::note(printable(&format!("not compared: {}", report.not_compared.join(", "))));
    }
}

pub fn print(report: &AttachedReport) -> Result<(), Failure> {
    let mut table = Table::new(["Result", "Programs", "Runs", "Events", "Entries"]);
    let counts =
        [report.programs.len() as u64, report.runs, report.events as u64, report.entries as u64];
    table.row([outcome_cell(report.outcome)].into_iter().chain(counts.map(Cell::number)));
    console::print(table)?;
    for difference in &report.differences {
        let doubt =
            if difference.is_nondeterministic { ", as two copies of the original do" } else { "" };
        console::line("")?;
        console::line(format_args!("They differ in {}{doubt}", difference.subject))?;
        console::line(format_args!("  old: {}", difference.old))?;
        console::line(format_args!("  new: {}", difference.new))?;
    }
    Ok(())
}

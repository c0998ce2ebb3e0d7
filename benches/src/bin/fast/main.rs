//! Measures what `-O fast` gains at run time, and prints Markdown tables. It needs root.
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "the tables are the output")]

mod attached;
mod context;
mod counting;
mod packets;
mod tracers;
mod variants;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use ebpf_opt_verify::isolated;

#[derive(Parser)]
enum Measure {
    /// Time per event of tracers, which are run without being attached
    Tracers {
        #[arg(required = true)]
        objects: Vec<PathBuf>,
        /// The compiler for the driver
        #[arg(long, default_value = "clang-19")]
        clang: String,
    },
    /// Time per packet of tc and XDP programs
    Packets {
        /// Files that name an object, its settings and maps' entries, and the packets to run
        #[arg(required = true)]
        setups: Vec<PathBuf>,
    },
    /// The time that a tracer adds to opening and closing a file, attached in a guest
    Attached {
        object: PathBuf,
        #[arg(long, value_name = "FILE")]
        kernel_image: PathBuf,
        /// Boot with KVM. Under emulation, times say little of any real CPU
        #[arg(long)]
        kvm: bool,
    },
}

fn main() -> Result<()> {
    attached::serve_guest()?;
    match Measure::parse() {
        Measure::Tracers { objects, clang } => isolated(|| tracers::measure(&objects, &clang))?,
        Measure::Packets { setups } => isolated(|| packets::measure(&setups))?,
        Measure::Attached { object, kernel_image, kvm } => {
            attached::measure(&object, &kernel_image, kvm)
        }
    }
}

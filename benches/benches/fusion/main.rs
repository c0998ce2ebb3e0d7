//! What fusing and inlining gain and cost. Needs root.
//!
//! Arguments pick among `controls`, `tail-calls`, `send`, `verifier` and `fusing`. For `verifier`,
//! `EBPF_OPT_KERNELS` names the folder of the stock kernels.
#![allow(clippy::print_stdout, reason = "the tables are the result")]

mod controls;
mod fusing;
mod members;
mod send;
mod tail_calls;
mod verifier;

use anyhow::Result;

type Table = fn() -> Result<()>;

fn main() -> Result<()> {
    ebpf_opt::verify::serve_guest();
    let tables: [(&str, Table); 5] = [
        ("controls", controls::measure),
        ("tail-calls", tail_calls::measure),
        ("send", send::measure),
        ("verifier", verifier::measure),
        ("fusing", fusing::measure),
    ];
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    for (name, measure) in tables {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            measure()?;
            println!();
        }
    }
    Ok(())
}

fn header(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

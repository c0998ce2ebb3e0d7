//! Measures `guard` on its examples, and prints Markdown tables.
#![allow(clippy::print_stdout, reason = "the tables are the output")]

mod cache;
#[path = "../../../../examples/guard/expiry.rs"]
mod expiry;
#[path = "../../../../crates/guard/tests/guard/network.rs"]
mod network;
mod redis;
#[path = "../../../../crates/guard/tests/guard/servers.rs"]
mod servers;
mod structures;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use ebpf_opt::Output;
use ebpf_opt::guard::{Guard, OnCancel, Report};
use ebpf_opt_benches::fixture;

const EXAMPLES: [&str; 6] =
    ["list", "hash_table", "red_black_tree", "skip_list", "sketches", "memcached"];

#[derive(Clone, Copy, ValueEnum)]
enum Measure {
    /// Guards placed and dropped
    Guards,
    /// Time per operation, against the same C compiled natively. Needs root and clang
    Structures,
    /// Gets per second, against memcached. Needs root, iproute2, memcached and libmemcached-tools
    Cache,
    /// Requests per second, against redis-server. Needs root, two idle cores, iproute2, libbpf-dev and redis-server
    Redis,
}

#[derive(Parser)]
struct Args {
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "guards,structures,cache,redis"
    )]
    measure: Vec<Measure>,
    /// The compiler for both sides
    #[arg(long, default_value = "clang-19")]
    clang: String,
}

fn guarded(example: &str) -> Result<Output<Report>> {
    let bytes = fixture(&format!("guard/{example}.o"))?;
    Ok(Guard::new(&bytes).on_cancel(OnCancel::Pass).guard(&Default::default())?)
}

fn guards() -> Result<()> {
    println!(
        "| Example | Accesses | Guards dropped | After arithmetic | Guards dropped |\n|---|--:|--:|--:|--:|"
    );
    let row = |name: &str, [all, dropped, sums, dropped_sums]: [usize; 4]| {
        let share = |part: usize, whole: usize| {
            format!("{part} ({:.0}%)", 100.0 * part as f64 / whole as f64)
        };
        println!(
            "| {name} | {all} | {} | {sums} | {} |",
            share(dropped, all),
            share(dropped_sums, sums)
        );
    };
    let mut total = [0; 4];
    for example in EXAMPLES {
        let it = guarded(example)?.report.guarding.guards;
        let counts =
            [it.accesses, it.dropped, it.accesses_after_arithmetic, it.dropped_after_arithmetic];
        total.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        if example == "memcached" {
            row("*the five structures*", std::array::from_fn(|index| total[index] - counts[index]));
        }
        row(example, counts);
    }
    row("*all*", total);
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    for measure in args.measure {
        match measure {
            Measure::Guards => guards()?,
            Measure::Structures => ebpf_opt_verify::isolated(|| structures::measure(&args.clang))??,
            Measure::Cache => cache::measure()?,
            Measure::Redis => redis::measure()?,
        }
        println!();
    }
    Ok(())
}

//! Running an original, or a chain of them, and a new object on the same packets.
//!
//! Both are loaded into the running kernel, in a network namespace of their own, which takes root.
//! Nothing is attached. Every packet is run with the maps as they were loaded, and then again after
//! each of three ways of filling them.
//!
//! ```no_run
//! use ebpf_opt::compare::{Options, Outcome, compare};
//! use ebpf_opt::fuse::Member;
//!
//! let old = std::fs::read("filter.o")?;
//! let new = ebpf_opt::optimize(&old, &Default::default())?.bytes;
//! let report = compare(Member::new("old", &old), Member::new("new", &new), &Options::new())?;
//! assert!(report.programs.iter().all(|program| program.outcome == Outcome::Same));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod capture;
mod fill;
mod lockstep;
mod packets;
mod plan;
mod report;
mod session;
mod timing;

pub use self::report::{Comparison, Difference, Outcome, Report, Skipped, Timing};

use self::plan::{Input, Plan};
use crate::fuse::{Chain, Member};
use crate::verify::kernel_error;
use crate::{Error, ErrorKind, Result};

/// The most packets that are generated.
const MAX_PACKETS: usize = 1_000_000;

/// What to run the programs on.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    packets: usize,
    seed: u64,
    capture: Option<Vec<u8>>,
    values: Vec<(String, i128)>,
    timed_loads: usize,
}

impl Default for Options {
    fn default() -> Options {
        Options { packets: 1000, seed: 0, capture: None, values: Vec::new(), timed_loads: 10 }
    }
}

impl Options {
    /// A thousand generated packets, timed over ten loads.
    pub fn new() -> Options {
        Options::default()
    }

    /// How many packets to generate, at most a million.
    pub fn packets(self, packets: usize) -> Options {
        Options { packets, ..self }
    }

    /// Chooses other packets and other contents for the maps.
    pub fn seed(self, seed: u64) -> Options {
        Options { seed, ..self }
    }

    /// Takes the packets from the contents of a pcap or pcapng file. An error in it is about the
    /// input after the new object.
    pub fn capture(self, file: impl Into<Vec<u8>>) -> Options {
        Options { capture: Some(file.into()), ..self }
    }

    /// Gives a global variable its load-time value, in each object that has it.
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<i128>) -> Options {
        self.values.push((variable.into(), value.into()));
        self
    }

    /// The number of fresh loads whose median time is reported. With 0, nothing is timed.
    pub fn timed_loads(self, timed_loads: usize) -> Options {
        Options { timed_loads, ..self }
    }
}

/// Compares the verdicts, packets, maps and global variables of each program of `old` with those
/// of its namesake in `new`. Errors count `old` as input 0 and `new` as input 1.
pub fn compare(old: Member<'_>, new: Member<'_>, options: &Options) -> Result<Report> {
    let inputs = read(&[old], new, options)?;
    let (plans, skipped) = plan::by_name(&inputs[0], &inputs[1], options)?;
    run(&plans, skipped, inputs.len(), options)
}

/// As [`compare`], running the members of `old` one by one, by their hook's rule. Errors count
/// `new` as the input after the members.
pub fn compare_chain(old: &Chain<'_>, new: Member<'_>, options: &Options) -> Result<Report> {
    let inputs = read(&old.members, new, options)?;
    run(&[plan::for_chain(old, &inputs, options)?], Vec::new(), inputs.len(), options)
}

fn read<'a>(old: &[Member<'a>], new: Member<'a>, options: &Options) -> Result<Vec<Input<'a>>> {
    if !(1..=MAX_PACKETS).contains(&options.packets) {
        return Err(Error::new(
            ErrorKind::Usage,
            format!("the number of packets must be from 1 to {MAX_PACKETS}"),
        ));
    }
    let inputs = old
        .iter()
        .chain([&new])
        .enumerate()
        .map(|(position, member)| Input::read(*member, position));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    plan::check_values(&inputs, options).map(|()| inputs)
}

fn run(
    plans: &[Plan<'_>],
    mut skipped: Vec<Skipped>,
    objects: usize,
    options: &Options,
) -> Result<Report> {
    let captured = options
        .capture
        .as_deref()
        .map(capture::frames)
        .transpose()
        .map_err(Error::in_input(objects))?;
    let work = || {
        let mut programs = Vec::new();
        let mut first_error = None;
        for plan in plans {
            match compare_one(plan, captured.as_deref(), options) {
                Ok(comparison) => programs.push(comparison),
                // One original that cannot be run says nothing about the others.
                Err(error) if error.kind() == ErrorKind::Input => {
                    skipped
                        .push(Skipped { name: plan.name().to_owned(), reason: error.to_string() });
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        first_error.filter(|_| programs.is_empty()).map_or(Ok(programs), Err)
    };
    let programs = ebpf_opt_verify::isolated(work).map_err(|cause| kernel_error(cause, None))??;
    Ok(Report { programs, skipped })
}

fn compare_one(
    plan: &Plan<'_>,
    captured: Option<&[Vec<u8>]>,
    options: &Options,
) -> Result<Comparison> {
    let generated;
    let packets = match captured {
        Some(packets) => packets,
        None => {
            generated = packets::generate(&plan.constants(), options.packets, options.seed);
            &generated
        }
    };
    let mut comparison = lockstep::run(plan, packets, options.seed)?;
    comparison.time = timing::measure(plan, packets, options)?;
    Ok(comparison)
}

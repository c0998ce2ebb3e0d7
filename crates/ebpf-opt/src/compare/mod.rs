//! Running an original, or a chain of them, and a new object on the same packets.
//!
//! Both are loaded into the running kernel, in a network namespace of their own, which takes root.
//! Nothing is attached. Every packet is run with the maps as they were loaded, and then again after
//! each of three ways of filling them. Both sides read the same clocks and random numbers.
//! Tracers are compared in a guest instead, by [`compare_attached`].
//!
//! ```no_run
//! use ebpf_opt::compare::{Options, compare};
//! use ebpf_opt::fuse::Member;
//!
//! let old = std::fs::read("filter.o")?;
//! let new = ebpf_opt::optimize(&old, &Default::default())?.bytes;
//! let report = compare(Member::new("old", &old), Member::new("new", &new), &Options::new())?;
//! assert!(report.passed());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod attached;
mod buffers;
mod capture;
mod dump;
mod fill;
mod gate;
mod lockstep;
mod options;
mod packets;
mod plan;
mod report;
mod session;
mod stores;
mod timing;
mod world;

pub use self::attached::{AttachedReport, StoreDifference, Workload};
pub use self::options::{Options, Progress, Stage};
pub use self::report::{Comparison, Difference, Outcome, Report, Skipped, Timing};

use self::plan::{Input, Plan};
use crate::fuse::{Chain, Member};
use crate::verify::kernel_error;
use crate::{Error, ErrorKind, Result, settings};

/// The most packets that are generated.
const MAX_PACKETS: usize = 1_000_000;

/// Compares the verdicts, packets, events, maps and global variables of each program of `old` with those
/// of its namesake in `new`. Errors count `old` as input 0 and `new` as input 1.
pub fn compare(old: Member<'_>, new: Member<'_>, options: &Options) -> Result<Report> {
    let inputs = read(&[old], new, options)?;
    let (plans, skipped) = plan::by_name(&inputs[0], &inputs[1], options)?;
    run(plans, skipped, &inputs, options)
}

/// As [`compare`], running the members of `old` one by one, by their hook's rule. Errors count
/// `new` as the input after the members.
pub fn compare_chain(old: &Chain<'_>, new: Member<'_>, options: &Options) -> Result<Report> {
    let inputs = read(&old.members, new, options)?;
    run(vec![plan::for_chain(old, &inputs, options)?], Vec::new(), &inputs, options)
}

/// Attaches the tracing programs of both objects in a guest, runs a command there, and compares their
/// events, maps and global variables. It needs no privilege. Of `options`, the values and the seed apply.
pub fn compare_attached(
    old: Member<'_>,
    new: Member<'_>,
    workload: &Workload,
    options: &Options,
) -> Result<AttachedReport> {
    let inputs = read(&[old], new, options)?;
    attached::run(&inputs[0], &inputs[1], workload, options)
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
    plans: Vec<Plan<'_>>,
    mut skipped: Vec<Skipped>,
    inputs: &[Input<'_>],
    options: &Options,
) -> Result<Report> {
    let captured = options
        .capture
        .as_deref()
        .map(capture::frames)
        .transpose()
        .map_err(Error::in_input(inputs.len()))?;
    let given = plan::given_entries(inputs, options)?;
    let plans = Vec::from_iter(plans.into_iter().map(|plan| plan.with_entries(&given)));
    let work = || {
        let mut programs = Vec::new();
        let mut first_error = None;
        for plan in &plans {
            match compare_one(plan, captured.as_deref(), options) {
                Ok(comparison) => programs.push(comparison),
                // One original that cannot be run says nothing about the others.
                Err(error) if error.kind() == ErrorKind::Input => {
                    let (name, reason) = (plan.name().to_owned(), error.to_string());
                    skipped.push(Skipped { name, reason, missing: false });
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        first_error.filter(|_| programs.is_empty()).map_or(Ok(programs), Err)
    };
    let programs = ebpf_opt_verify::isolated(work).map_err(|cause| kernel_error(cause, None))??;
    let originals = inputs[..inputs.len() - 1].iter();
    let unread = originals.flat_map(|input| settings::unread(&input.object, &options.values));
    Ok(Report { programs, skipped, unread_variables: unread.collect() })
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
    let mut comparison = lockstep::run(plan, packets, options)?;
    comparison.time = timing::measure(plan, packets, options)?;
    Ok(comparison)
}

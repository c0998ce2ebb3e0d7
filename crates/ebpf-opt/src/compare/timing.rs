//! The time per packet.
//!
//! The kernel times each run by itself, on a fresh copy of the packet. Its repeat count is of no
//! use, since each repetition would see the packet as the one before left it.

use ebpf_opt_verify::{self as kernel, Program, ProgramType};
use fastrand::Rng;

use super::fill::{Fields, Filling};
use super::plan::{Code, Plan};
use super::session::{Effect, Session, load_new, load_old};
use super::{Options, Stage, Timing};
use crate::Result;
use crate::verify::kernel_error;

const TIMED_PACKETS: usize = 64;
const RUNS_PER_PACKET: usize = 48;
/// The slowest runs are cold or were interrupted. A mean of the rest resolves less than a tick.
const RUNS_KEPT: usize = 36;
/// The longest program that is loaded only to move the next one, in slots.
const LONGEST_SPACER: usize = 2000;
/// Maps of this many bytes take a good part of a second to create, so there are fewer loads.
const LARGE_MAP_BYTES: usize = 1 << 24;
const LOADS_OF_LARGE_MAPS: usize = 3;

/// Where the JIT puts a program changes its time severalfold, hence the median over fresh loads.
pub(super) fn measure(
    plan: &Plan<'_>,
    packets: &[Vec<u8>],
    options: &Options,
) -> Result<Option<Timing>> {
    let fields = Fields::of(packets);
    let mut rng = Rng::with_seed(options.seed);
    // Without these, each load would get the addresses that the one before it gave back.
    let mut spacers = Vec::new();
    let mut space = || spacers.extend(idle_program(ProgramType::XDP, rng.usize(1..LONGEST_SPACER)));
    let (mut old, mut change) = (Vec::new(), Vec::new());
    let mut loads = options.timed_loads;
    for turn in 0.. {
        if turn >= loads {
            break;
        }
        options.tell(plan.name(), Stage::Timing, turn, loads);
        space();
        let session = if turn.is_multiple_of(2) {
            let old = load_old(plan, packets.len(), Code::AsGiven)?;
            space();
            Session::of(plan, old, load_new(plan, packets.len(), Code::AsGiven)?)?
        } else {
            let new = load_new(plan, packets.len(), Code::AsGiven)?;
            space();
            Session::of(plan, load_old(plan, packets.len(), Code::AsGiven)?, new)?
        };
        if session.map_bytes() >= LARGE_MAP_BYTES {
            loads = loads.min(LOADS_OF_LARGE_MAPS);
        }
        session.fill(&fields, Filling::Flags, options.seed);
        space();
        let empty = idle_program(session.new_program()?.program_type(), 1)?;
        let sample = packets.iter().step_by(packets.len().div_ceil(TIMED_PACKETS)).zip(turn / 2..);
        let times: Vec<_> =
            sample.filter_map(|(packet, turn)| time(&session, &empty, packet, turn).ok()).collect();
        if !times.is_empty() {
            old.push(mean(times.iter().map(|time| time.old_ns)));
            change.push(mean(times.iter().map(|time| time.new_ns - time.old_ns)));
        }
    }
    // The two sides of one load saw the same machine, so their difference is the steadier figure.
    let timing = |(old, change): (f64, f64)| Timing {
        old_ns: old.max(0.0),
        new_ns: (old + change).max(0.0),
    };
    Ok(median(old).zip(median(change)).map(timing))
}

/// The two sides take turns to go first, since the first finds the caches colder.
fn time(session: &Session<'_>, empty: &Program, packet: &[u8], turn: usize) -> Result<Timing> {
    let old = || typical(&|| session.run_old(packet));
    let new = || typical(&|| session.run_new(packet));
    let overhead = || {
        typical(&|| {
            let mut effect = Effect::from(packet);
            effect.apply(empty).map(|()| effect)
        })
    };
    let (old, (overhead, _), new) = if turn.is_multiple_of(2) {
        (old()?, overhead()?, new()?)
    } else {
        let (new, overhead) = (new()?, overhead()?);
        (old()?, overhead, new)
    };
    let net = |(time, programs): (f64, f64)| time - programs * overhead;
    Ok(Timing { old_ns: net(old), new_ns: net(new) })
}

/// The nanoseconds of a run, and how many programs it takes.
fn typical(run: &dyn Fn() -> Result<Effect>) -> Result<(f64, f64)> {
    let mut runs = (0..RUNS_PER_PACKET).map(|_| run()).collect::<Result<Vec<_>>>()?;
    runs.sort_by_key(|effect| effect.duration);
    let kept = &runs[..RUNS_KEPT];
    Ok((
        mean(kept.iter().map(|run| run.duration.as_nanos() as f64)),
        mean(kept.iter().map(|run| run.programs_run.into())),
    ))
}

/// A program that sets its result to 0 `moves` times.
fn idle_program(program_type: ProgramType, moves: usize) -> Result<Program> {
    const ZERO: [u8; 8] = [0xb7, 0, 0, 0, 0, 0, 0, 0];
    const EXIT: [u8; 8] = [0x95, 0, 0, 0, 0, 0, 0, 0];
    let code = [&ZERO.repeat(moves)[..], &EXIT].concat();
    let loaded = Program::load_raw(&code, program_type, &[], &kernel::Options::new());
    loaded.map(|(program, _)| program).map_err(|cause| kernel_error(cause, None))
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

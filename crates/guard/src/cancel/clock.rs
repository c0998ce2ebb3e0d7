//! Cancels a run before the kernel's own time budget ends it.
//!
//! From 6.15 a `may_goto` looks at the time once in 65,535 passes, and allows 250 ms from its first
//! look. Linux 7.3 then ends the program on the spot, so that no pad runs: no flag is set, and the
//! verdict is not the one that was chosen. A loop therefore looks at the clock itself, earlier and
//! more often, on a path that costs the other rounds nothing.

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::helpers::KTIME_GET_NS;
use ebpf_ir::resources::Handle;
use ebpf_ir::{
    Address, AluOp, AtomicOp, BlockId, Builder, Callee, FuncId, Op, Reg, RegSet, Relation, Size,
};

use super::canceller::{Canceller, LOOKS, STARTED};
use super::scratch::{clobbered, most_saved};
use crate::bodies::Bodies;
use crate::kinds::Analysis;
use crate::loops::{Choice, Clock};

/// Time counts in units of 2^20 ns, about a millisecond, and wraps at 16 bits.
const TICK_BITS: i32 = 20;
const LIMIT_TICKS: i32 = 200;
/// Time counts from this look, some 25,000 passes into a run. The kernel never ends a shorter one.
const FIRST_LOOK: i32 = 100;
/// What the rewrite may add to a frame without the clock, and the kernel for its `may_goto`.
const OTHER_BYTES: usize = 48;

/// By instance, whether the chains of calls through it leave room to save those registers.
fn have_room(bodies: &Bodies, analysis: &Analysis, choices: &[Choice]) -> Vec<bool> {
    let frame = |id: usize| {
        let body = &bodies[analysis.instances[id].function];
        let saved = most_saved(body, &choices[id].cancellable);
        let added = saved.map_or(OTHER_BYTES / 2, |words| words * 8 + OTHER_BYTES);
        (body.stack_bytes + added).next_multiple_of(16)
    };
    let frames = Vec::from_iter((0..choices.len()).map(frame));
    let mut have_room = vec![true; choices.len()];
    for id in 0..choices.len() {
        if analysis.callers(id).map(|it| frames[it]).sum::<usize>() > FRAME_BYTES.into() {
            analysis.callers(id).for_each(|caller| have_room[caller] = false);
        }
    }
    have_room
}

/// Gives a clock to each loop that can have one, but in the `dear` programs only to those that call
/// the kernel: a clock is a second way round, which takes 6.12 up to five times the work.
/// No helper may be called under a `bpf_spin_lock`.
pub(crate) fn give_clocks(
    bodies: &Bodies,
    analysis: &Analysis,
    choices: &mut [Choice],
    dear: &[FuncId],
) {
    let have_room = have_room(bodies, analysis, choices);
    let calls_kernel = analysis.reaching(|fact| fact.calls_kernel);
    for (id, instance) in analysis.instances.iter().enumerate() {
        let mut lineage =
            std::iter::successors(Some(instance), |it| Some(&analysis.instances[it.parent?]));
        let times_all = lineage.all(|it| !dear.contains(&it.function));
        let is_locked = |latch: &BlockId| {
            let mut held = instance.holdings.get(latch).into_iter().flat_map(|it| &it.held);
            held.any(|&site| analysis.sites[site].acquire.handle == Handle::SpinLock)
        };
        for target in &mut choices[id].cancellable {
            let mut facts = instance.facts.iter().filter(|it| target.shape.contains(it.0.0));
            let is_slow = facts.any(|(_, fact)| {
                fact.calls_kernel || fact.callees.iter().any(|&callee| calls_kernel[callee])
            });
            target.clock = match () {
                _ if !times_all && !is_slow => Clock::Spared,
                _ if !have_room[id] || target.shape.latches.iter().any(is_locked) => Clock::Barred,
                _ if times_all && target.burns_fuel => Clock::ByFuel,
                _ => Clock::ByPasses,
            };
        }
        choices[id].cancellable.retain(|target| target.burns_fuel || target.clock.is_read());
    }
}

impl Canceller {
    /// Goes to `late` if the time is up. Keeps the `live` registers.
    pub(super) fn look_at_clock(&self, cursor: &mut Builder, live: RegSet, late: BlockId) {
        let saved = Vec::from_iter(clobbered(live).iter().zip(self.saves.iter().copied()));
        // Reading the zeros keeps the optimizer from dropping the stores that make them.
        let read =
            |&(src, at): &(Reg, Address)| Op::Atomic { op: AtomicOp::Add, size: Size::B8, at, src };
        cursor.ops(saved.iter().map(read));
        cursor.ops(saved.iter().map(|&(reg, word)| Op::store(Size::B8, word, reg)));
        cursor.ops([
            Op::call(Callee::Helper(KTIME_GET_NS)),
            Op::alu64(AluOp::Rsh, Reg::R0, TICK_BITS),
        ]);
        let looks = self.field(cursor, Reg::R1, LOOKS);
        let started = self.field(cursor, Reg::R1, STARTED);
        // Without a branch, which would double the verifier's paths: while r3 is all ones, the
        // look is counted and the start moves up to now.
        cursor.ops([
            Op::load(Size::B1, Reg::R2, looks),
            Op::mov(Reg::R3, Reg::R2),
            Op::alu64(AluOp::Add, Reg::R3, -FIRST_LOOK),
            Op::alu64(AluOp::Arsh, Reg::R3, 63),
            Op::alu64(AluOp::Sub, Reg::R2, Reg::R3),
            Op::store(Size::B1, looks, Reg::R2),
            Op::load(Size::B2, Reg::R2, started),
            Op::alu64(AluOp::Sub, Reg::R0, Reg::R2),
            Op::alu64(AluOp::And, Reg::R3, Reg::R0),
            Op::alu64(AluOp::Add, Reg::R2, Reg::R3),
            Op::store(Size::B2, started, Reg::R2),
            Op::alu64(AluOp::Sub, Reg::R0, Reg::R3),
            Op::alu64(AluOp::And, Reg::R0, 0xffff),
        ]);
        cursor.branch(Reg::R0, Relation::Gt, LIMIT_TICKS, late);
        cursor.ops(saved.iter().map(|&(reg, word)| Op::load(Size::B8, reg, word)));
        // Within a loop, 6.12 tells states apart even by stack words that are never read again. What was
        // left here would multiply its work.
        cursor.ops(saved.iter().map(|&(_, word)| Op::store(Size::B8, word, 0)));
    }
}

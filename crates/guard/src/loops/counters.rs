//! A loop's counters, and whether the verifier needs to know them.
//!
//! Linux 6.12 ends its walk of a `may_goto` loop once a round starts in a state that an earlier one
//! covers. A counter that starts at a known number never gives such a state. One that starts at an
//! unknown number does at once, but can no longer index anything except the heap.

use ebpf_ir::analysis::{Globals, Kind};
use ebpf_ir::dataflow::{Backward, Forward};
use ebpf_ir::{
    Address, AluOp, BlockId, Cfg, Loop, Op, Order, Reg, RegSet, Size, Terminator, Width,
};

use crate::bodies::Body;
use crate::kinds::{Instance, Role};
use crate::places::Places;

/// A register or a stack word whose next value is computed from its last.
#[derive(Clone, Copy)]
pub(crate) struct Counter {
    pub home: Home,
    /// How much of it the loop works on. The compiler may rely on the rest being zero.
    pub size: Size,
    /// Whether a test within the loop can narrow it to one number, from which the verifier counts on.
    pub is_split: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Home {
    Register(Reg),
    StackWord(Address, Size),
}

impl Home {
    pub fn place(self) -> Places {
        match self {
            Home::Register(reg) => reg.into(),
            Home::StackWord(at, _) => Places::stack_word(at),
        }
    }
}

pub(super) fn counters(cfg: &Cfg, order: &Order, shape: &Loop) -> Vec<Counter> {
    let mut homes = Vec::from_iter(RegSet::WRITABLE.iter().map(Home::Register));
    for op in shape.ops(cfg) {
        // The verifier tracks only what is stored at the start of a stack word.
        if let Op::Store { to, size, .. } = *op
            && to.frame_offset().is_some_and(|offset| offset % 8 == 0)
            && !homes.contains(&Home::StackWord(to, size))
        {
            homes.push(Home::StackWord(to, size));
        }
    }
    homes.into_iter().filter_map(|home| counter(cfg, order, shape, home)).collect()
}

fn counter(cfg: &Cfg, order: &Order, shape: &Loop, home: Home) -> Option<Counter> {
    let (place, mut is_split) = (home.place(), false);
    // The places that depend on its value at the header, those that do so through arithmetic, and
    // those for which the last of that was 64 bits wide.
    let mut forward =
        Forward::once(cfg, order, shape.header, [place, Places::EMPTY, Places::EMPTY]);
    forward.sweep(cfg, &shape.blocks, |block, [derived, computed, wide]| {
        for op in cfg[block].insns.iter().map(|insn| &insn.op) {
            let (from, to) = Places::flow_of(op);
            let computes = matches!(op, Op::Alu { op, .. } if *op != AluOp::Mov);
            let is_narrow = matches!(op, Op::Alu { width: Width::W32, .. });
            wide.set(to, !is_narrow && from.overlaps(if computes { *derived } else { *wide }));
            computed.set(to, from.overlaps(if computes { *derived } else { *computed }));
            derived.set(to, from.overlaps(*derived));
        }
        if let Terminator::Branch { condition, taken, next } = cfg[block].terminator {
            is_split |= derived.overlaps(condition.left)
                && condition.right.imm().is_some()
                && shape.contains(taken)
                && shape.contains(next);
        }
    });
    let [_, computed, wide] = forward.enter(shape.header)?;
    let size = if wide.overlaps(place) { Size::B8 } else { Size::B4 };
    computed.overlaps(place).then_some(Counter { home, size, is_split })
}

/// Whether the loop may end at a limit that the verifier knows and we do not: a read-only
/// variable, or a static function's argument.
pub(super) fn may_have_known_limit(
    body: &Body,
    instance: &Instance,
    shape: &Loop,
    globals: &Globals,
) -> bool {
    let mut is_read_only = false;
    let tested = Backward::solve(
        &body.cfg,
        &body.order,
        |id: BlockId, tested: &Backward<Places>| {
            let (block, mut set) = (&body.cfg[id], Places::EMPTY);
            for next in block.terminator.successors() {
                set |= tested[next];
                set |= if shape.contains(id) && !shape.contains(next) {
                    block.terminator.uses()
                } else {
                    RegSet::EMPTY
                };
            }
            for op in block.insns.iter().rev().map(|insn| &insn.op) {
                let (from, to) = Places::flow_of(op);
                if set.overlaps(to) {
                    set = (set - to)
                        | from
                        | if matches!(op, Op::Load { .. }) { op.uses() } else { RegSet::EMPTY };
                    is_read_only |= matches!(*op, Op::Wide { value, .. }
                    if matches!(globals.value_of(value).kind, Kind::Data(section) if globals.is_read_only(section)));
                }
            }
            set
        },
    );
    is_read_only
        || matches!(instance.role, Role::Called)
            && tested[body.cfg.entry()].overlaps(body.arguments)
}

//! What the verifier knows of the numbers in a function, as the IR's analysis works it out.

use std::collections::HashMap;

use ebpf_ir::analysis::{Bounds, Environment, Flow, State};
use ebpf_ir::{AluOp, BlockId, Cfg, Insn, Loop, Op, Order, Reg, Size, Width};

use crate::kinds::{Instance, Point};
use crate::loops::{entry_states, walk_rounds};

/// The bounds of each register, if it is a number.
pub(super) type Ranges = [Bounds; Reg::COUNT];

/// The function with its numbers spelled out. The analysis cannot tell that an argument or a word
/// of the heap is one, and learns nothing from a test of what may be a pointer.
fn with_numbers_shown(cfg: &Cfg, instance: &Instance) -> Cfg {
    let any_number = |dst| Op::Neg { width: Width::W64, dst };
    let (mut view, entry) = (cfg.clone(), cfg.entry());
    for (&(block, index), _) in instance.facts.iter().filter(|(_, fact)| !fact.heap.is_empty()) {
        let op = &mut view[block].insns[index].op;
        *op = match *op {
            Op::Load { size: Size::B8, dst, .. } => any_number(dst),
            Op::Load { size: Size::B4, signed: false, dst, from }
                if from.const_offset().is_some() =>
            {
                Op::alu32(AluOp::Mov, dst, Reg::R10)
            }
            other => other,
        };
    }
    view[entry].insns.extend(instance.scalar_arguments().iter().map(any_number).map(Insn::from));
    view
}

/// The ranges before each instruction and terminator. `walked` are the headers of the loops that end.
pub(super) fn ranges(
    cfg: &Cfg,
    order: &Order,
    env: &Environment,
    instance: &Instance,
    loops: &[Loop],
    walked: &[BlockId],
) -> HashMap<Point, Ranges> {
    let cfg = &with_numbers_shown(cfg, instance);
    let of = |state: &State| Reg::ALL.map(|reg| state[reg].bounds());
    let (mut all, mut index) = (HashMap::new(), 0);
    Flow::walk(cfg, order, env, |block, op, state| {
        all.insert((block, index), of(state));
        index = op.map_or(0, |_| index + 1);
    });
    // The verifier knows the counter of such a loop in each round, and so do we by going round too.
    let entries = if walked.is_empty() { HashMap::new() } else { entry_states(cfg, order, env) };
    for shape in loops.iter().filter(|shape| walked.contains(&shape.header)) {
        let mut seen: HashMap<Point, Ranges> = HashMap::new();
        let visit = |point, state: &State| {
            let known = seen.entry(point).or_insert_with(|| of(state));
            known.iter_mut().zip(of(state)).for_each(|(known, now)| *known = known.join(now));
        };
        let entry = entries.get(&shape.header);
        if entry
            .and_then(|entry| walk_rounds((cfg, order), loops, shape, entry, env, visit))
            .is_none()
        {
            continue;
        }
        for (point, tight) in seen {
            for (wide, tight) in all.entry(point).or_insert(tight).iter_mut().zip(tight) {
                if tight.max() - tight.min() < wide.max() - wide.min() {
                    *wide = tight;
                }
            }
        }
    }
    all
}

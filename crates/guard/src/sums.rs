//! Adds the addresses of variables in the heap in a way that Linux 6.18 takes.
//!
//! ```text
//! r1 += 0x60020340     ->     r1 -= -0x60020340
//! ```
//!
//! It notes a constant that is added to a copy, keeps the note through the mask, and then rejects the
//! masked number as too large an offset. It takes no note of a subtraction.

use std::ops::Range;

use ebpf_ir::analysis::{Environment, Flow, Globals};
use ebpf_ir::{AluOp, Object, Op, Order, Target, Width};

use crate::Error;
use crate::layout::{CONTROL_SECTION, Control};

/// The heap's addresses. Any other large number may be one that a loader looks for.
fn addresses(object: &Object) -> Option<Range<u64>> {
    let control = object.sections[object.section_named(CONTROL_SECTION)?].bytes();
    let word = |word: Control| object.endian.read(&control[word.offset() as usize..][..8]);
    Some(word(Control::HeapAddress)..word(Control::HeapAddress) + word(Control::HeapBytes))
}

pub(crate) fn subtract_addresses(object: &mut Object, target: Target) -> Result<(), Error> {
    let Some(addresses) = addresses(object).filter(|it| !it.is_empty()) else { return Ok(()) };
    let globals = Globals::new(object);
    for id in Vec::from_iter(object.functions.iter().map(|it| it.0)) {
        let Ok(mut cfg) = object.functions[id].lift() else { continue };
        let (env, mut index, mut sums) =
            (Environment::new(object, &globals, id, target), 0, Vec::new());
        Flow::walk(&cfg, &Order::new(&cfg), &env, |block, op, state| {
            if let Some(&Op::Alu { op: AluOp::Add, width: Width::W64, dst, src }) = op
                && let Some(addend) = state.operand(src).bounds().as_constant()
                && addresses.contains(&addend)
                && let Ok(address) = i32::try_from(addend)
            {
                sums.push((block, index, Op::alu64(AluOp::Sub, dst, -address)));
            }
            index = op.map_or(0, |_| index + 1);
        });
        if !sums.is_empty() {
            sums.into_iter().for_each(|(block, index, op)| cfg[block].insns[index].op = op);
            object.functions[id].code = cfg.lower()?;
        }
    }
    Ok(())
}

//! Adds the addresses of variables in the heap in a way that Linux 6.18 takes.
//!
//! ```text
//! r1 += 0x60020340     ->     r1 -= -0x60020340
//! ```
//!
//! It notes a constant that is added to a copy, keeps the note through the mask, and then rejects the
//! masked number as too large an offset. It takes no note of a subtraction.

use ebpf_ir::{AluOp, Object, Op, Operand, Width};

/// No pointer may have this offset.
const LARGE: i32 = 1 << 29;

pub(crate) fn subtract_large_constants(object: &mut Object) {
    let slots = object.functions.iter_mut().flat_map(|(_, function)| &mut function.code.slots);
    for slot in slots.filter(|slot| slot.reloc.is_none()) {
        if let Some(Op::Alu {
            op: AluOp::Add,
            width: Width::W64,
            dst,
            src: Operand::Imm(large @ LARGE..),
        }) = Op::decode(&[*slot])
        {
            slot.raw = Op::alu64(AluOp::Sub, dst, -large).encode().0.raw;
        }
    }
}

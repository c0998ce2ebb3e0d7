//! Bounds what only the verifier could, where it has been found unable to: accesses to variables that
//! cannot move into the heap, and the lengths of buffers that lie in it.
//!
//! ```text
//! r1 = primes ll          r1 = 0x1000500000010 ll     a number, with the offset in its lower half
//! r1 += r2                r1 += r2
//! r0 = *(u32 *)(r1 + 0)   w3 = w1; w3 += -16; if w3 > 32 then w3 = 32
//!                         r4 = primes ll; r4 += r3; r0 = *(u32 *)(r4 + 0)
//! ```
//!
//! The variable stays where its loader finds it. Only an access that C leaves undefined is changed.

use ebpf_ir::{Address, AluOp, Builder, Entity, Insn, Op, Reg, RegSet, Relation, Terminator};

use crate::edit::{Scratch, Stack, address_of};
use crate::kinds::{Confined, Length};
use crate::layout::Window;
use crate::variables::{VariableId, Variables};

/// What a helper gives for a length that it cannot take.
const EINVAL: i32 = 22;

/// The number that stands for the address of a confined variable. It is neither null, nor the heap's, nor another's.
pub(crate) fn number_for((section, offset): VariableId) -> u64 {
    1 << 48 | (section.index() as u64) << 32 | offset
}

/// Writes an access through such a number. `live` is before it.
pub(crate) fn access(
    cursor: &mut Builder,
    stack: &mut Stack,
    variables: &Variables,
    (mut insn, live): (Insn, RegSet),
    Confined { variable, offset }: Confined,
) {
    let (Some((at, size)), Some(symbol)) = (insn.op.access(), variables[variable].symbol) else {
        return cursor.insns([insn]);
    };
    let Scratch { regs: [start, index], save, restore } = Scratch::new(live, insn.op.regs(), stack);
    let last = variables[variable].bytes.saturating_sub(size.bytes() as u64) as i32;
    cursor.ops(save.into_iter().chain([address_of(start, symbol, 0)]));
    // The verifier goes on knowing a read-only setting that lies at a known place.
    match offset.and_then(|it| i32::try_from(it).ok()).filter(|it| (0..=last).contains(it)) {
        Some(offset) => cursor.ops([Op::alu64(AluOp::Add, start, offset)]),
        None => {
            let (inside, first) = (cursor.label(), variable.1 as i32);
            cursor.ops([
                Op::alu32(AluOp::Mov, index, at.base),
                Op::alu32(AluOp::Add, index, i32::from(at.const_offset().unwrap_or(0)) - first),
            ]);
            let outside = cursor.label_at_end();
            cursor.branch(index, Relation::Gt, last, outside);
            cursor.fall_into(inside);
            cursor.block = outside;
            cursor.ops([Op::mov(index, last)]);
            cursor.end(Terminator::Jump(inside));
            cursor.block = inside;
            cursor.ops([Op::alu64(AluOp::Add, start, index)]);
        }
    }
    insn.op.address_mut().into_iter().for_each(|at| *at = Address::new(start, 0));
    cursor.insns([insn]);
    cursor.ops(restore);
}

/// Makes the call that `write` writes only with lengths that the verifier takes. No byte is a success, and too many fail.
pub(crate) fn with_lengths(
    cursor: &mut Builder,
    lengths: &[Length],
    write: impl FnOnce(&mut Builder),
) {
    if lengths.is_empty() {
        return write(cursor);
    }
    let done = cursor.label();
    for &Length { reg, may_be_zero } in lengths {
        let mut skip_if = |relation, limit: i32, result: i32| {
            let skip = cursor.label_at_end();
            cursor.ops((result != 0).then(|| Op::alu32(AluOp::Mov, reg, reg)));
            cursor.branch(reg, relation, limit, skip);
            let next = std::mem::replace(&mut cursor.block, skip);
            cursor.ops([Op::mov(Reg::R0, result)]);
            cursor.end(Terminator::Jump(done));
            cursor.block = next;
        };
        skip_if(Relation::Gt, Window::BUFFER_BYTES as i32, -EINVAL);
        if !may_be_zero {
            skip_if(Relation::Lt, 1, 0);
        }
    }
    write(cursor);
    cursor.fall_into(done);
}

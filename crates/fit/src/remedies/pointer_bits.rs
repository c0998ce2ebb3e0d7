//! Does on numbers what the verifier does not allow on pointers.
//!
//! ```text
//! r1 |= 4                       r1 += 4, where the bits are known to be clear
//! r7 |= r0; if r7 == 0    ->    each is tested for NULL on its own
//! r1 ^= -1                      r1 = be64 r1; r1 = be64 r1; r1 ^= -1
//! ```
//!
//! The result is no pointer to the verifier, so nothing can be reached through it that is not proven.

use ebpf_ir::{AluOp, Condition, Op, Operand, Reg, Relation, Terminator, Width};

use crate::attempt::Attempt;
use crate::case::{Case, Spot};
use crate::restate::hide;
use crate::truth::Point;
use crate::writer::Writer;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let Some(spot @ Spot { op: Some(own @ Op::Alu { op, width, dst, src }), .. }) = case.spot()
    else {
        return Vec::new();
    };
    let mut attempts = Vec::new();
    let ones = |reg| spot.state.reg(reg).map_or(u64::MAX, |value| spot.state.possible_ones(value));
    let added = src.reg().map(ones).or(src.imm().map(|imm| imm as u64)).unwrap_or(u64::MAX);
    if matches!(op, AluOp::Or | AluOp::Xor) && width == Width::W64 && ones(dst) & added == 0 {
        attempts.extend(case.replacing(
            &spot,
            "bits that are clear are set by an addition",
            |writer| {
                writer.ops([Op::alu64(AluOp::Add, dst, src)]);
                Some(())
            },
        ));
    }
    if let (AluOp::Or, Width::W64, Operand::Reg(src)) = (op, width, src) {
        let is_only_tested = is_only_tested(&spot, dst);
        attempts.extend(case.replacing(
            &spot,
            "each pointer is tested for NULL on its own",
            |writer| {
                let (is_null, done) = writer.code(|code| (code.label(), code.label()));
                writer.code(|code| code.branch(dst, Relation::Eq, 0, is_null));
                // What follows may rely on what the verifier knows of each.
                writer.code(|code| code.branch(src, Relation::Eq, 0, done));
                if is_only_tested {
                    writer.ops([Op::mov(dst, 1)])
                } else {
                    on_numbers(writer, own)
                }
                writer.give_back();
                writer.code(|code| {
                    code.end(Terminator::Jump(done));
                    code.begin(is_null);
                    code.ops([Op::mov(dst, src)]);
                    code.fall_into(done);
                });
                Some(())
            },
        ));
    }
    attempts.extend(case.replacing(
        &spot,
        "the arithmetic is done on the pointer's bits, as a number",
        |writer| {
            on_numbers(writer, own);
            Some(())
        },
    ));
    attempts
}

fn on_numbers(writer: &mut Writer, mut op: Op) {
    let Op::Alu { dst, src, .. } = &mut op else { return };
    let may_point = |writer: &Writer, reg| {
        writer.state.reg(reg).is_none_or(|it| !writer.state.atoms.is_number(it))
    };
    if let Some(reg) = src.reg().filter(|&reg| may_point(writer, reg)) {
        let copy = writer.scratch();
        writer.ops([Op::mov(copy, reg)].into_iter().chain(hide(copy)));
        *src = copy.into();
    }
    if may_point(writer, *dst) {
        writer.ops(hide(*dst));
    }
    writer.ops([op]);
}

/// Whether all that happens to the result is that its block ends by comparing it with zero.
fn is_only_tested(spot: &Spot, result: Reg) -> bool {
    let block = &spot.truth.cfg[spot.point.block];
    let is_test = matches!(block.terminator, Terminator::Branch { condition: Condition { relation: Relation::Eq | Relation::Ne, width: Width::W64, left, right: Operand::Imm(0) }, .. } if left == result);
    is_test
        && block.insns[spot.point.index + 1..].iter().all(|insn| !insn.op.regs().contains(result))
        && block
            .terminator
            .successors()
            .all(|next| !spot.truth.live(Point::start(next)).contains(result))
}

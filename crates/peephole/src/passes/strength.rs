//! Multiplies and divides by powers of two with shifts and masks.
//!
//! ```text
//! r1 /= 8         r1 >>= 3
//! r2 %= 16        r2 &= 15
//! ```

use ebpf_ir::{AluOp, Op, Operand};

use crate::backward::{Edit, Rule, Site};

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let Op::Alu { op, width, dst, src: Operand::Imm(imm @ 2..) } = site.op else { return None };
    let (op, src) = match op {
        AluOp::Mul => (AluOp::Lsh, imm.trailing_zeros() as i32),
        AluOp::Div => (AluOp::Rsh, imm.trailing_zeros() as i32),
        AluOp::Mod => (AluOp::And, imm - 1),
        _ => return None,
    };
    // The verifier follows the new forms and not the old, and what it follows it must tell apart.
    (imm.count_ones() == 1 && site.verifier().may_change_bounds(dst))
        .then(|| Edit::replace(Op::Alu { op, width, dst, src: src.into() }))
}

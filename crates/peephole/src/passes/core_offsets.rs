//! Adds CO-RE field offsets as immediates, with the relocation moved along.
//!
//! ```text
//! r1 = core0(24)
//! r3 += r1            r3 += core0(24)
//! ```
//!
//! A relocation that does not resolve poisons its instruction. The new one runs only after an old one
//! would have, so it is dead wherever that was.

use ebpf_ir::analysis::{Kind, State};
use ebpf_ir::{AluOp, Op, Operand, Size};

use crate::forward::{Rewrite, Rule};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(op: &Op, state: &State, cx: &Context) -> Option<Rewrite> {
    let offset = |kind| {
        if let Kind::FieldOffset(offset) = kind { Some(Operand::Core(offset)) } else { None }
    };
    Some(Rewrite::Replace(match *op {
        Op::Alu { op: op @ (AluOp::Add | AluOp::Mov), width, dst, src: Operand::Reg(src) } => {
            Op::Alu { op, width, dst, src: offset(state[src].kind)? }
        }
        Op::Load { size: Size::B8, dst, from, .. } if from.frame_offset().is_some() => {
            Op::mov(dst, offset(state.result(op, &cx.env)?.kind)?)
        }
        _ => return None,
    }))
}

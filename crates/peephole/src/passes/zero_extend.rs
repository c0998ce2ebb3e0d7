//! Zero-extends with a 32-bit move, and lets the instruction before do that where it can.
//!
//! ```text
//! r1 = r0
//! r1 <<= 32
//! r1 >>= 32           w1 = w0
//! ```

use ebpf_ir::{AluOp, Op, Operand, Reg, Width};

use super::narrow::is_modular;
use crate::backward::{Edit, Rule, Site};

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    match site.op {
        Op::Alu { op: AluOp::Rsh, width, dst, src: Operand::Imm(count) } => {
            shift_pair(site, dst, width, count)
        }
        Op::Alu { op: AluOp::Mov, width: Width::W32, dst, src: Operand::Reg(src) }
            if dst == src =>
        {
            absorb(site, dst)
        }
        Op::Alu { op: AluOp::Add, width: Width::W32, dst, src: Operand::Imm(0) } => {
            let is_copy = matches!(site.producer(dst)?.op, Op::Alu { op: AluOp::Mov, .. });
            absorb(site, dst).filter(|_| !is_copy)
        }
        _ => None,
    }
}

fn shift_pair(site: &Site, dst: Reg, width: Width, count: i32) -> Option<Edit> {
    let left = site
        .producer(dst)
        .filter(|left| left.op == Op::Alu { op: AluOp::Lsh, width, dst, src: count.into() })?;
    let kept = width.mask() >> count;
    let op = if kept == Width::W32.mask() {
        site.verifier()
            .may_narrow(dst, left.note)
            .then(|| site.zero_extension(dst, &left.note.dst))?
    } else {
        // Unlike the shifts, a mask forgets a lower bound.
        let mask = i32::try_from(kept)
            .ok()
            .filter(|_| site.verifier().may_change_bounds(dst) && left.note.dst.is_scalar)?;
        Op::alu32(AluOp::And, dst, mask)
    };
    Some(Edit::fuse(left, op))
}

/// Makes the instruction that feeds a zero extension a 32-bit one.
fn absorb(site: &Site, dst: Reg) -> Option<Edit> {
    let producer = site.producer(dst)?;
    let (note, verifier) = (producer.note, site.verifier());
    let narrow = match producer.op {
        Op::Alu { op: AluOp::Mov, src: Operand::Reg(src), .. } => {
            // A 64-bit move gives its source an id, which a spill on the way or later may need.
            let spills =
                |op: &Op| matches!(op, Op::Store { src: stored, .. } if stored.reg() == Some(src));
            let loses_id = producer.op.as_copy().is_some()
                && (!verifier.may_lose_id(src) || site.since(producer).any(spills));
            (!loses_id).then_some(Op::alu32(AluOp::Mov, dst, src))?
        }
        // A difference of pointers is unknown to the verifier at either width.
        Op::Alu { op: AluOp::Sub, width: Width::W64, src: src @ Operand::Reg(_), .. }
            if site.verifier().may_change_bounds(dst) =>
        {
            Op::alu32(AluOp::Sub, dst, src)
        }
        Op::Alu { op, width: Width::W64, src, .. } if note.dst.is_scalar && note.src.is_scalar => {
            let keeps_bounds = site.cx.env.bounds_narrow_result(op, src);
            (is_modular(op, src) && (keeps_bounds || site.verifier().may_change_bounds(dst)))
                .then_some(Op::Alu { op, width: Width::W32, dst, src })?
        }
        _ => return None,
    };
    Some(Edit::fuse(producer, narrow))
}

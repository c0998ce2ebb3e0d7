//! Removes masks and zero extensions that clear only bits which are zero already or never read.
//!
//! ```text
//! r1 &= 0xffff
//! *(u16 *)(r2 + 0) = r1       *(u16 *)(r2 + 0) = r1
//! ```
//!
//! A mask is also how a program shows the verifier a bound, so it stays if a bound is relied on.

use ebpf_ir::{AluOp, Op, Operand, Reg, Width};

use super::constants::is_identity;
use crate::backward::{Edit, Rule, Site};

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let Op::Alu { op, width, dst, src } = site.op else { return None };
    let kept = match (op, src) {
        (AluOp::And, Operand::Imm(mask)) => mask as u64 & width.mask(),
        (AluOp::Mov, Operand::Reg(src)) if src == dst && width == Width::W32 => width.mask(),
        // What `widen-loads` added, once the narrow store that called for it is gone.
        (AluOp::Or, Operand::Reg(src)) if src == dst && site.verifier().may_change_bounds(dst) => {
            width.mask()
        }
        (_, Operand::Imm(imm)) if is_identity(op, width, imm as u64) => width.mask(),
        (AluOp::Rsh, Operand::Imm(count)) => return shift_after_mask(site, dst, width, count),
        _ => return None,
    };
    let (value, verifier) = (site.note.dst, site.verifier());
    let is_seen = !verifier.may_lose_bounds_outside(dst, kept);
    let is_read = value.possible_ones & !kept & site.needs.bits(dst) != 0;
    if value.is_scalar
        && verifier.may_stay_linked(dst, &value)
        && (value.is_within(kept) || !is_seen && !is_read)
    {
        return Some(Edit::DELETE);
    }
    let extension = site.zero_extension(dst, &value);
    let is_extension =
        kept == Width::W32.mask() && (op == AluOp::And || op == AluOp::Add && value.is_scalar);
    (is_extension && extension != site.op).then(|| Edit::replace(extension))
}

/// `w1 &= 0xf0000000; r1 >>= 28` is `w1 >>= 28`: the shift drops the same bits.
fn shift_after_mask(site: &Site, dst: Reg, shift_width: Width, count: i32) -> Option<Edit> {
    let mask = site.producer(dst)?;
    let Op::Alu { op: AluOp::And, width, src: Operand::Imm(imm), .. } = mask.op else {
        return None;
    };
    let width = if shift_width == Width::W32 { shift_width } else { width };
    let survives =
        AluOp::Rsh.accepts_immediate(width, count) && (!(imm as u64) & width.mask()) >> count == 0;
    (survives && mask.note.dst.is_scalar)
        .then(|| Edit::fuse(mask, Op::Alu { op: AluOp::Rsh, width, dst, src: count.into() }))
}

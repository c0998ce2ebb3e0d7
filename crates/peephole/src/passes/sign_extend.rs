//! Removes a sign extension whose upper bits are never read, and shortens the others on ISA v4.
//!
//! ```text
//! r1 <<= 32
//! r1 s>>= 32
//! if w1 s< 0 goto out     if w1 s< 0 goto out
//! ```

use ebpf_ir::series::Ability;
use ebpf_ir::{AluOp, Op, Operand, Size, Width};

use crate::backward::{Edit, Rule, Site};
use crate::forward::Rewrite;

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let Op::Alu { op: AluOp::Arsh, width, dst, src: Operand::Imm(count) } = site.op else {
        return None;
    };
    let left = site
        .producer(dst)
        .filter(|left| left.op == Op::Alu { op: AluOp::Lsh, width, dst, src: count.into() })?;
    let from = Size::ALL
        .into_iter()
        .find(|size| size.bits() + count as u32 == width.bits() && count > 0)?;
    let (value, verifier) = (left.note.dst, site.verifier());
    if site.needs.bits(dst) & !from.mask() == 0
        && verifier.may_lose_bounds_outside(dst, from.mask())
        && width == Width::W64
        && verifier.may_gain_bounds(dst)
    {
        // What may be a pointer must still become a number.
        return Some(match value.is_scalar && verifier.may_stay_linked(dst, &value) {
            true => Edit::DELETE.and(left, Rewrite::Delete),
            false => Edit::fuse(left, site.zero_extension(dst, &value)),
        });
    }
    if !site.cx.env.may_emit(Ability::IsaV4) || !verifier.may_sign_extend(dst) || !value.is_scalar {
        return None;
    }
    Some(match site.producer_for(left, dst).map(|producer| (producer, producer.op)) {
        Some((copy, Op::Alu { op: AluOp::Mov, src: Operand::Reg(src), .. }))
            if verifier.may_lose_id(src) && copy.note.src.is_scalar =>
        {
            Edit::DELETE
                .and(left, Rewrite::Delete)
                .and(copy, Rewrite::Replace(Op::SignExtend { width, from, dst, src }))
        }
        Some((load, Op::Load { size, signed: false, from: at, .. }))
            if size == from
                && width == Width::W64
                && load.note.region.is_plain()
                && at.const_offset().is_some() =>
        {
            Edit::DELETE
                .and(left, Rewrite::Delete)
                .and(load, Rewrite::Replace(Op::Load { size, signed: true, dst, from: at }))
        }
        _ => Edit::fuse(left, Op::SignExtend { width, from, dst, src: dst }),
    })
}

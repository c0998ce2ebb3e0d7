//! Folds added constants into each other and into the access that uses them.
//!
//! ```text
//! r1 += 8
//! r1 += 4
//! r1 = *(u8 *)(r1 + 2)        r1 = *(u8 *)(r1 + 14)
//! ```
//!
//! Offsets only ever move towards the access, and never past a check or the addition of a variable.

use ebpf_ir::{Address, AluOp, Op, Operand, Reg, Width};

use crate::backward::{Edit, Rule, Site};
use crate::forward::Rewrite;

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    match site.op {
        Op::Alu { op: AluOp::Add, width, dst, src: Operand::Imm(second) } => {
            let producer = site.producer(dst)?;
            let Op::Alu { op: AluOp::Add, width: earlier_width, src: Operand::Imm(first), .. } =
                producer.op
            else {
                return None;
            };
            let sum = first.checked_add(second).filter(|_| width == earlier_width)?;
            // A second addition cuts a link that one would keep.
            (width == Width::W32 || site.verifier().may_link_sum(dst, &producer.note.dst)).then(
                || Edit::fuse(producer, Op::Alu { op: AluOp::Add, width, dst, src: sum.into() }),
            )
        }
        Op::Alu { op: AluOp::Add, width, dst, src: src @ Operand::Reg(_) }
            if site.note.dst.as_constant() == Some(0) && site.note.src.is_scalar =>
        {
            (site.verifier().may_link(dst, &site.note.src) && site.note.src.as_constant().is_none())
                .then(|| Edit::replace(Op::Alu { op: AluOp::Mov, width, dst, src }))
        }
        Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Reg(src) } => {
            constant_last(site, dst, src)
        }
        Op::Load { from, .. } => into_access(site, from),
        Op::Store { to, src, .. } if src.reg() != Some(to.base) => into_access(site, to),
        _ => None,
    }
}

/// `r1 = 8; r1 += r2` becomes `r1 = r2; r1 += 8`, whose move can go if `r2` dies.
fn constant_last(site: &Site, dst: Reg, src: Reg) -> Option<Edit> {
    let producer = site.producer(dst).filter(|_| src != dst && !site.needs.regs.contains(src))?;
    let Op::Alu {
        op: AluOp::Mov,
        width: Width::W64,
        src: constant @ (Operand::Imm(_) | Operand::Core(_)),
        ..
    } = producer.op
    else {
        return None;
    };
    let is_early_enough = site.since(producer).all(|op| !op.defs().contains(src));
    (is_early_enough && site.verifier().may_link_sum(dst, &site.note.src)).then(|| {
        Edit::replace(Op::alu64(AluOp::Add, dst, constant))
            .and(producer, Rewrite::Replace(Op::mov(dst, src)))
    })
}

fn into_access(site: &Site, at: Address) -> Option<Edit> {
    let is_last_use = !site.needs.regs.contains(at.base) || site.op.defs().contains(at.base);
    let producer = site.producer(at.base).filter(|_| is_last_use && site.note.region.is_plain())?;
    let Op::Alu { op: AluOp::Add, width: Width::W64, src: Operand::Imm(imm), .. } = producer.op
    else {
        return None;
    };
    let mut op = site.op;
    *op.address_mut()? =
        Address::new(at.base, imm.checked_add(at.const_offset()?.into())?.try_into().ok()?);
    Some(Edit::replace(op).and(producer, Rewrite::Delete))
}

//! Turns a load, an addition and a store into an atomic add. That is many times slower, so only
//! `-O size` does it.
//!
//! ```text
//! r1 = *(u64 *)(r0 + 0)
//! r1 += r2
//! *(u64 *)(r0 + 0) = r1       lock *(u64 *)(r0 + 0) += r2
//! ```

use ebpf_ir::analysis::Region;
use ebpf_ir::{AluOp, AtomicOp, Op, Operand, Size, Width};

use crate::backward::{Edit, Rule, Site};
use crate::forward::Rewrite;

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let Op::Store { size: size @ (Size::B4 | Size::B8), to: at, src: Operand::Reg(sum) } = site.op
    else {
        return None;
    };
    // The verifier takes atomic operations on aligned map memory only.
    let is_legal = site.note.region == Region::Shared
        && site.note.alignment >= Some(size)
        && !site.note.may_be_misaligned
        && at.const_offset().is_some();
    let add = site
        .producer(sum)
        .filter(|_| is_legal && sum != at.base && !site.needs.regs.contains(sum))?;
    let Op::Alu { op: AluOp::Add, width, src: addend, .. } = add.op else { return None };
    if size == Size::B8 && width == Width::W32 || addend.reg() == Some(sum) {
        return None;
    }
    // The counter is a number: a pointer in a map may be null, and takes no arithmetic untested.
    let is_counter = |reg| {
        let other = if reg == sum { add.note.src } else { add.note.dst };
        site.producer_for(add, reg)
            .filter(|load| other.is_scalar && load.op == Op::load(size, reg, at))
    };
    let atomic = |src| Edit::replace(Op::Atomic { op: AtomicOp::Add, size, at, src });
    let is_kept = |reg| site.since(add).all(|op| !op.defs().contains(reg));
    let (load, edit) = match (is_counter(sum), addend) {
        (Some(load), Operand::Reg(addend)) if is_kept(addend) => {
            (load, atomic(addend).and(add, Rewrite::Delete))
        }
        (Some(load), _) => (load, atomic(sum).and(add, Rewrite::Replace(Op::mov(sum, addend)))),
        (None, Operand::Reg(loaded))
            if !site.needs.regs.contains(loaded)
                && site.since(add).all(|op| !op.uses().contains(loaded)) =>
        {
            (is_counter(loaded)?, atomic(sum).and(add, Rewrite::Delete))
        }
        _ => return None,
    };
    // The load moves to the store, and may pass no other access that another CPU could see.
    let is_undisturbed = site.since(load).all(|op| {
        op.pure_result().is_some_and(|written| written != at.base)
            && op.access().is_none_or(|(from, _)| from.frame_offset().is_some())
    });
    (is_undisturbed && !load.op.defs().contains(at.base)).then(|| edit.and(load, Rewrite::Delete))
}

//! Removes instructions whose results are not used.
//!
//! ```text
//! r2 = *(u32 *)(r1 + 0)
//! r2 += 1
//! r0 = 0                  r0 = 0
//! exit                    exit
//! ```

use ebpf_ir::analysis::{Needs, Note};
use ebpf_ir::helpers::Returns;
use ebpf_ir::{Op, Reg, Terminator};

use crate::backward::{Edit, Rule, Site};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, terminator, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let result = match site.op {
        Op::Call { callee, .. } if callee.helper()?.returns == Returns::Invariant => Reg::R0,
        op => op.pure_result()?,
    };
    let is_idle_copy = site.op.as_copy().is_some_and(|(dst, src)| dst == src);
    if site.needs.regs.contains(result) && !is_idle_copy {
        return None;
    }
    let has_purpose = match site.op {
        Op::Wide { value, .. } => site.maps.is_last(value),
        op => {
            op.as_copy().is_some_and(|(_, src)| !site.verifier().may_drop_move(src, &site.note.src))
        }
    };
    (!has_purpose).then_some(Edit::DELETE)
}

fn terminator(
    terminator: Terminator,
    note: &Note,
    needs: &Needs,
    cx: &Context,
) -> Option<Terminator> {
    let Terminator::Branch { condition, taken, next } = terminator else { return None };
    let may_go = cx.env.verifier(&needs.verifier).may_drop_test(condition.uses(), note);
    (taken == next && may_go && note.dst.is_scalar).then_some(Terminator::Jump(next))
}

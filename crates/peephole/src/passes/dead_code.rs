//! Removes instructions whose results are not used.
//!
//! ```text
//! r2 = *(u32 *)(r1 + 0)
//! r2 += 1
//! r0 = 0                  r0 = 0
//! exit                    exit
//! ```

use std::collections::HashMap;

use ebpf_ir::analysis::{Kind, Needs, Note};
use ebpf_ir::helpers::Returns;
use ebpf_ir::{Cfg, Op, Reg, Terminator, Wide};

use crate::backward::{Edit, Rule, Site};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { insn, terminator, ..Rule::NOTHING };

/// How often the function loads each address that may be a map's. The last one stays even if it is
/// unused: it ties the program to the map, which an arena needs.
pub(crate) struct MapReferences(HashMap<Wide, usize>);

impl MapReferences {
    pub fn new(cfg: &Cfg, cx: &Context) -> MapReferences {
        let mut counts = HashMap::new();
        for insn in cfg.insns() {
            if let Op::Wide { value: value @ (Wide::Symbol { .. } | Wide::Pseudo { .. }), .. } =
                insn.op
                && !matches!(cx.env.globals.value_of(value).kind, Kind::Data(_))
            {
                *counts.entry(value).or_default() += 1;
            }
        }
        MapReferences(counts)
    }

    /// Whether every map that `other` refers to is referred to here.
    pub fn covers(&self, other: &MapReferences) -> bool {
        other.0.keys().all(|map| self.0.contains_key(map))
    }

    pub fn remove(&mut self, op: &Op) {
        if let Op::Wide { value, .. } = op {
            self.0.entry(*value).and_modify(|count| *count -= 1);
        }
    }
}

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
        Op::Wide { value, .. } => site.maps.0.get(&value) == Some(&1),
        op => op.as_copy().is_some_and(|(_, src)| {
            site.needs.verifier.ids.contains(src) && !site.note.src.is_pointer
        }),
    };
    (!has_purpose).then_some(Edit::DELETE)
}

/// A branch whose edges meet can still split a range into cases that the verifier needs.
fn terminator(
    terminator: Terminator,
    note: &Note,
    needs: &Needs,
    _: &Context,
) -> Option<Terminator> {
    let Terminator::Branch { condition, taken, next } = terminator else { return None };
    let is_unwatched = (needs.verifier.bounds & condition.uses()).is_empty()
        && note.dst.copies + note.src.copies == 0;
    (taken == next && is_unwatched && note.dst.is_scalar).then_some(Terminator::Jump(next))
}

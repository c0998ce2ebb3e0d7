//! Reaches a field of the context from its start, with an access of its own for each field that it can be.
//!
//! ```text
//! r1 += r2                      r1 += r2
//! r1 = *(u32 *)(r1 + 0)   ->    if r2 == 8 { r1 = ctx[8] } else { r1 = ctx[32] }
//! ```

use std::collections::BTreeSet;

use ebpf_ir::{Address, AluOp, Entity, Op, Relation, Terminator};

use crate::attempt::Attempt;
use crate::case::{Case, Spot};
use crate::truth::{Location, Meaning, State, Sum, Truth};

const MAX_FIELDS: usize = 32;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    Vec::from_iter(case.spot().and_then(|spot| choose_field(case, &spot)))
}

fn choose_field(case: &Case, spot: &Spot) -> Option<Attempt> {
    let (op, atoms) = (spot.op?, &spot.truth.atoms);
    let (at, _) = op.access()?;
    let (context, offset) = atoms
        .split(spot.state.reg(at.base)?)
        .filter(|it| *atoms.meaning(it.0) == Meaning::Context)?;
    let offsets = Vec::from_iter(values(spot.truth, &spot.state, &offset, 4)?);
    // The verifier knows the offset on each path if it is still in a register, and no more than we do if not.
    let held = spot.state.values().find_map(|(location, value)| match location {
        Location::Reg(reg) if offsets.len() > 1 => Some((reg, value.minus(&offset).as_constant()?)),
        _ => None,
    });
    case.replacing(spot, "the field is reached from the start of the context", |writer| {
        writer.reserve(held.map(|it| it.0));
        let start = writer.scratch();
        writer.base(start, context)?;
        let (index, bias) =
            held.unwrap_or_else(|| (if offsets.len() > 1 { writer.scratch() } else { start }, 0));
        if held.is_none() && offsets.len() > 1 {
            writer.ops([Op::mov(index, at.base), Op::alu64(AluOp::Sub, index, start)]);
        }
        writer.code(|code| {
            let done = code.label();
            for (position, &offset) in offsets.iter().enumerate() {
                let mut access = op;
                *access.address_mut()? = Address::new(
                    start,
                    i16::try_from(offset).ok()?.checked_add(at.const_offset()?)?,
                );
                let other = if position + 1 < offsets.len() { code.label() } else { done };
                if other != done {
                    code.branch(
                        index,
                        Relation::Ne,
                        i32::try_from(offset.checked_add(bias)?).ok()?,
                        other,
                    );
                }
                code.ops([access]);
                code.end(Terminator::Jump(done));
                code.begin(other);
            }
            Some(())
        })
    })
}

/// The few values that a sum can have. Those that paths have brought are fewer than their range holds.
fn values(truth: &Truth, state: &State, sum: &Sum, depth: usize) -> Option<BTreeSet<i64>> {
    let range = state.range(sum);
    let brought = || {
        let (&[(atom, factor)], 1..) = (sum.terms(), depth) else { return None };
        let Meaning::Joined { block, location, .. } = *truth.atoms.meaning(atom) else {
            return None;
        };
        (block.index() < truth.cfg.block_bound() && !truth.order.is_loop_header(block))
            .then_some(())?;
        let rest = truth.start(block)?.get(location)?.minus(atom);
        let mut all = BTreeSet::new();
        for (_, state) in truth.edges_to(block) {
            all.extend(values(
                truth,
                state,
                &state.get(location)?.minus(&rest).times(factor).plus(sum.constant),
                depth - 1,
            )?);
        }
        all.retain(|value| (range.min..=range.max).contains(value));
        Some(all)
    };
    let all = brought().unwrap_or_else(|| range.values().take(MAX_FIELDS + 1).collect());
    (1..=MAX_FIELDS).contains(&all.len()).then_some(all)
}

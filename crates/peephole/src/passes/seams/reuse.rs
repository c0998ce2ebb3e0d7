//! Keeps a value that a later program would load or compute again in a free register.

use std::collections::BTreeMap;

use ebpf_ir::{Cfg, Insn, Op, Reg, RegSet};

use super::available::{Available, Place};
use super::state::State;
use super::values::{Class, Value, Values};
use crate::fuel::Fuel;

const MAX_AVAILABLE: usize = 24;

/// What a round reuses. Numbers come first, as they often leave no use for the pointers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reusable {
    Numbers,
    Pointers,
    Nothing,
}

/// An instruction that computes an available value.
pub(crate) struct Repeat {
    pub(super) value: Value,
    origin: Place,
    pub(super) place: Place,
    pub(super) free: RegSet,
}

/// Looks at an instruction that has just run, and says whether it repeats an earlier program's.
pub(super) fn note(
    state: &mut State,
    insn: &Insn,
    place: Place,
    live_after: RegSet,
    reusable: Reusable,
    values: &Values,
) -> Option<Repeat> {
    let is_wanted = |&dst: &Reg| {
        let (value, info) = (state[dst], values.info(state[dst]));
        let fits_round = match info.class {
            Class::Number => reusable == Reusable::Numbers && value.as_constant().is_none(),
            Class::Data | Class::End => {
                reusable == Reusable::Pointers && matches!(insn.op, Op::Load { .. })
            }
            _ => false,
        };
        fits_round && info.is_repeatable && state.untested.contains(dst)
    };
    let result = insn
        .op
        .pure_result()
        .filter(|_| !insn.frozen && insn.op.as_copy().is_none())
        .filter(is_wanted);
    let earlier = result.and_then(|dst| {
        state.available.iter().find(|available| available.value == state[dst]).copied()
    });
    state.clobber(insn.op.defs());
    if let (Some(dst), None, ..MAX_AVAILABLE) = (result, earlier, state.available.len()) {
        let free = (RegSet::WRITABLE - live_after) | dst;
        state.available.push(Available {
            value: state[dst],
            origin: place,
            free,
            history: 0,
            is_inherited: false,
        });
    }
    earlier
        .filter(|earlier| earlier.is_inherited)
        .map(|Available { value, origin, free, .. }| Repeat { value, origin, place, free })
}

/// Replaces repeats by copies as far as there are registers, and says whether there were any.
pub(crate) fn apply(cfg: &mut Cfg, repeats: Vec<Repeat>, fuel: &Fuel) -> bool {
    let mut by_origin: BTreeMap<Place, Vec<Repeat>> = BTreeMap::new();
    repeats.into_iter().for_each(|repeat| by_origin.entry(repeat.origin).or_default().push(repeat));
    let mut taken_until: [Option<Place>; Reg::COUNT] = [None; Reg::COUNT];
    let mut saves = Vec::new();
    for (origin, mut repeats) in by_origin {
        repeats.sort_by_key(|repeat| repeat.place);
        let mut free: RegSet =
            RegSet::WRITABLE.iter().filter(|reg| taken_until[reg.index()] < Some(origin)).collect();
        repeats.retain(|repeat| {
            Some(free & repeat.free)
                .filter(|rest| !rest.is_empty())
                .map(|rest| free = rest)
                .is_some()
        });
        repeats.retain(|_| fuel.take());
        // The lowest registers need not be saved by the machine code's prologue.
        let (Some(last), Some(holder)) = (repeats.last(), free.iter().next()) else { continue };
        taken_until[holder.index()] = Some(last.place);
        for Place { block, index, .. } in repeats.iter().map(|repeat| repeat.place) {
            let op = &mut cfg[block].insns[index].op;
            *op = op.pure_result().map_or(*op, |dst| Op::mov(dst, holder));
        }
        saves.push((origin, holder));
    }
    for &(Place { block, index, .. }, holder) in saves.iter().rev() {
        let insn = cfg[block].insns[index];
        if let Some(dst) = insn.op.pure_result().filter(|&dst| dst != holder) {
            cfg[block].insns.insert(index + 1, Insn::new(Op::mov(holder, dst), insn.line));
        }
    }
    !saves.is_empty()
}

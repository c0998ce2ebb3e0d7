//! What stays true where paths meet.

use ebpf_ir::{BlockId, RegSet};

use super::range::Range;
use super::state::State;
use super::sum::{Atom, Location, Meaning, Sum};

/// How many atoms of the loops around it a joined value is related to, from the innermost.
const MAX_ANCHORS: usize = 12;

/// The least range that a sum has in all states, where `sum` gives its spelling in each.
fn hull(states: &[&State], sum: impl Fn(usize) -> Sum) -> Range {
    let ranges = states.iter().enumerate().map(|(index, state)| state.range(&sum(index)));
    ranges.reduce(Range::hull).unwrap_or(Range::ANY)
}

/// Joins the states that come to `block`. A value that differs gets an atom, which is related to
/// `anchors`: the packet's length, and then the atoms of the loops around.
pub(super) fn join(block: BlockId, states: &[&State], live: RegSet, anchors: &[Atom]) -> State {
    let (first, atoms) = (states[0], &states[0].atoms);
    let mut joined = State::new(atoms.clone());
    joined.has_escaped = states.iter().any(|state| state.has_escaped);
    for &atom in first
        .ranges
        .keys()
        .filter(|atom| states.iter().all(|state| state.ranges.contains_key(atom)))
    {
        joined.ranges.extend(
            states
                .iter()
                .map(|state| state.ranges[&atom])
                .reduce(Range::hull)
                .map(|range| (atom, range)),
        );
    }
    let mut locations =
        Vec::from_iter(states.iter().flat_map(|state| state.values().map(|it| it.0)));
    locations.sort_unstable();
    locations.dedup();
    let mut made: Vec<(Sum, Vec<Sum>)> = Vec::new();
    for location in locations {
        let values = Vec::from_iter(states.iter().filter_map(|state| state.get(location)));
        let is_everywhere = values.len() == states.len();
        if is_everywhere && values.iter().all(|value| value == &values[0]) {
            joined.put(location, Some(values[0].clone()));
            continue;
        }
        if matches!(location, Location::Reg(reg) if !live.contains(reg)) {
            continue;
        }
        let base = |value: &Sum| atoms.split_any(value).map(|it| it.0);
        let base = base(values[0]).filter(|&first| {
            is_everywhere && values.iter().all(|value| base(value) == Some(first))
        });
        let base = base.map_or(Sum::default(), Sum::from);
        let rests = Vec::from_iter(values.iter().map(|value| value.minus(&base)));
        joined.has_escaped |= rests.iter().any(|rest| atoms.is_local(rest));
        let is_number = rests.iter().all(|rest| atoms.is_number(rest));
        let meaning = Meaning::Joined { block, location, is_number };
        if !is_everywhere {
            if let Location::Reg(_) = location {
                joined.put(location, Some(atoms.get(meaning).into()));
            }
            continue;
        }
        let unwrapped = rests
            .iter()
            .zip(states)
            .map(|(rest, state)| state.unwrapped(rest).filter(|_| base.as_constant().is_some()));
        if let Some(inputs) = unwrapped.collect::<Option<Vec<_>>>().filter(|it| *it != rests)
            && let range = hull(states, |index| inputs[index].clone())
            && range.is_within(i32::MIN.into(), i32::MAX.into())
            && range.min < 0
        {
            let atom = joined.atom(meaning, range);
            let value = joined.low(&atom, 32, false);
            joined.put(location, Some(value));
            made.push((atom, inputs));
            continue;
        }
        // Values that differ alike share an atom.
        let in_step = |(atom, inputs): &(Sum, Vec<Sum>)| {
            let distance = rests[0].minus(&inputs[0]);
            let is_same = is_number
                && atoms.is_number(atom)
                && rests.iter().zip(inputs).all(|(rest, input)| rest.minus(input) == distance);
            is_same.then(|| atom.plus(distance))
        };
        let range = hull(states, |index| rests[index].clone());
        let rest = made.iter().find_map(in_step).unwrap_or_else(|| {
            made.push((atoms.get(meaning).into(), rests.clone()));
            made[made.len() - 1].0.clone()
        });
        joined.note_if_new(&rest, range);
        joined.put(location, Some(rest.plus(base)));
    }
    joined.tidy(anchors);
    let mut keys =
        Vec::from_iter(states.iter().flat_map(|state| state.relations.iter().map(|it| &it.0)));
    keys.sort_unstable();
    keys.dedup();
    for key in keys {
        joined.note_if_new(key, hull(states, |_| key.clone()));
    }
    for (atom, inputs) in made.iter().filter(|it| atoms.is_number(&it.0)) {
        for &anchor in anchors.iter().take(1).chain(anchors.iter().skip(1).rev().take(MAX_ANCHORS))
        {
            joined.note_if_new(
                &atom.minus(anchor),
                hull(states, |index| inputs[index].minus(anchor)),
            );
        }
    }
    joined.tidy(anchors);
    joined
}

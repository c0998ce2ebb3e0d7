//! What is known of the contents of program arrays.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::{FuncId, MapDefinition, Remedy, SymbolId, map_type};

use crate::error::{list, usage};
use crate::link::Linked;
use crate::{Result, Settings, Slot};

#[derive(Default)]
pub(super) struct Array {
    pub slots: BTreeMap<u32, FuncId>,
    /// Whether all other slots are empty. If not, a loader may fill them, and make the array larger.
    pub is_closed: bool,
}

/// Each program array of an object.
pub(crate) struct Arrays(BTreeMap<SymbolId, Array>);

impl Arrays {
    /// The programs of the settings' slots are the roots from `first_slot` on.
    pub fn new(linked: &Linked, first_slot: usize, settings: &Settings) -> Result<Arrays> {
        let object = &linked.object;
        let mut maps = object.maps();
        maps.retain(|map| map.is(map_type::BPF_MAP_TYPE_PROG_ARRAY));
        let initial = |map: &MapDefinition| {
            // A loader may size an array that the object leaves without a size.
            let values = map.initial_values.iter();
            let values = values.filter(|value| map.max_entries == 0 || value.0 < map.max_entries);
            let slots =
                values.filter_map(|value| Some((value.0, object.pointed_function(value.1)?)));
            (map.symbol, Array { slots: slots.collect(), is_closed: false })
        };
        let mut arrays: BTreeMap<_, _> = maps.iter().map(initial).collect();
        let names = || list(maps.iter().map(|map| object.symbol_name(map.symbol)));
        let named = |name: &str| {
            // Where the first input is the object, its own names go on meaning its own maps.
            let mut renames = linked.report.renames.iter().filter(|_| linked.new_program.is_none());
            let renamed = renames.find(|rename| rename.input == 0 && rename.from == name);
            let find = |name: &str| maps.iter().find(|map| object.symbol_name(map.symbol) == name);
            renamed.and_then(|rename| find(&rename.to)).or_else(|| find(name))
        };
        let mut given = HashMap::new();
        let programs = &linked.roots[first_slot..];
        for (Slot { map: name, index, .. }, &program) in settings.slots.iter().zip(programs) {
            let map = named(name).ok_or_else(|| {
                usage!("slot {name}:{index}: no program array has that name; there are {}", names())
                    .with(Remedy::CorrectSlot)
            })?;
            if map.max_entries != 0 && *index >= map.max_entries {
                return Err(usage!(
                    "slot {name}:{index}: the array has only {} slots, counted from 0",
                    map.max_entries
                )
                .with(Remedy::CorrectSlot));
            }
            if given.insert((map.symbol, index), program).is_some_and(|earlier| earlier != program)
            {
                return Err(usage!(
                    "slot {name}:{index} is given twice, with different programs; leave one out"
                )
                .with(Remedy::CorrectSlot));
            }
            arrays.entry(map.symbol).or_default().slots.insert(*index, program);
        }
        for name in &settings.closed {
            let map = named(name).ok_or_else(|| {
                usage!(
                    "cannot close {name:?}: no program array has that name; there are {}",
                    names()
                )
            })?;
            arrays.entry(map.symbol).or_default().is_closed = true;
        }
        Ok(Arrays(arrays))
    }

    pub(super) fn get(&self, array: SymbolId) -> Option<&Array> {
        self.0.get(&array)
    }

    /// The programs that have a known slot.
    pub(super) fn programs(&self) -> impl Iterator<Item = FuncId> {
        self.0.values().flat_map(|array| array.slots.values().copied())
    }
}

//! Which functions and externs the merged object needs.

use std::collections::{BTreeSet, HashSet};

use ebpf_ir::{DataTarget, FuncId, Place, Reloc, SymbolId};

use super::part::Part;
use super::sections::is_struct_ops;
use super::sharing::{Key, Sharing};

#[derive(Default)]
pub(super) struct Needed {
    /// Each with the number of its part.
    pub functions: BTreeSet<(usize, FuncId)>,
    pub externs: BTreeSet<(usize, SymbolId)>,
    /// The functions that something other than the chain leads to.
    pub referenced: HashSet<(usize, FuncId)>,
    maps: HashSet<Key>,
}

impl Needed {
    /// Follows calls, callbacks and the initial values of maps from the parts' roots.
    pub fn new(parts: &[Part], sharing: &Sharing) -> Needed {
        let mut needed = Needed::default();
        let mut pending: Vec<(usize, DataTarget, u64)> = Vec::new();
        for (number, part) in parts.iter().enumerate() {
            let sections = part.object.sections.values();
            let data =
                sections.filter(|section| section.name != ".maps" && !is_struct_ops(section));
            // An address within a function is of use only to that function.
            let targets = data.flat_map(|section| section.relocs()).map(|reloc| reloc.target);
            let targets = targets.filter(|target| !matches!(target, DataTarget::Slot { .. }));
            pending.extend(targets.map(|target| (number, target, 0)));
            pending.extend(part.kept.iter().map(|&id| (number, DataTarget::Function(id), 0)));
            for &member in &part.members {
                needed.add_function(parts, number, member, &mut pending);
            }
        }
        while let Some((number, target, addend)) = pending.pop() {
            let part = &parts[number];
            if let Some(function) = part.object.pointed_function(target) {
                needed.referenced.insert((number, function));
                needed.add_function(parts, number, function, &mut pending);
            }
            let DataTarget::Symbol(symbol) = target else { continue };
            match part.object.symbols[symbol].place {
                Place::Undefined => _ = needed.externs.insert((number, symbol)),
                Place::Section { section, offset } => {
                    let Some(start) = part.index.covering((section, offset.wrapping_add(addend)))
                    else {
                        continue;
                    };
                    let key @ (owner, start) = sharing.resolve((number, start));
                    if let Some(map) = &parts[owner].index.items[&start].map
                        && needed.maps.insert(key)
                    {
                        pending.extend(map.initial_values.iter().map(|value| (owner, value.1, 0)));
                    }
                }
                _ => {}
            }
        }
        needed
    }

    /// Whether a function of this part may jump through a table.
    pub fn has_jump_tables(&self, parts: &[Part], number: usize) -> bool {
        let mut own = self.functions.range((number, FuncId(0))..(number + 1, FuncId(0)));
        own.any(|&(_, id)| parts[number].object.functions[id].kept.is_some())
    }

    fn add_function(
        &mut self,
        parts: &[Part],
        number: usize,
        function: FuncId,
        pending: &mut Vec<(usize, DataTarget, u64)>,
    ) {
        if !self.functions.insert((number, function)) {
            return;
        }
        let slots = &parts[number].object.functions[function].code.slots;
        pending.extend(slots.iter().filter_map(|slot| match slot.reloc? {
            Reloc::Function(callee) => Some((number, DataTarget::Function(callee), 0)),
            Reloc::Symbol { symbol, .. } => {
                Some((number, DataTarget::Symbol(symbol), slot.raw.imm as u64))
            }
            Reloc::Core(_) | Reloc::Placeholder => None,
        }));
    }
}

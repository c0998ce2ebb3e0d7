//! Copies of functions. A jump table leads into one function, so a copy needs tables of its own.

use std::collections::{BTreeMap, HashMap};

use super::{Binding, Contents, DataReloc, DataTarget, Object, Place, Section, Symbol};
use crate::{Code, FuncId, Reloc, SectionId, SymbolId};

impl Object {
    /// Adds a static copy of a function, without its labels and its type.
    pub fn copy_function(&mut self, original: FuncId, name: &str, section: SectionId) -> FuncId {
        let code = Code { slots: self.functions[original].code.slots.clone(), labels: Vec::new() };
        let copy = self.add_function(name, Binding::Local, section, code);
        self.functions[copy].kept = self.functions[original].kept;
        if let Some(home) = self.section_named(Section::JUMP_TABLES) {
            self.copy_tables(home, original, copy);
        }
        copy
    }

    fn copy_tables(&mut self, home: SectionId, original: FuncId, copy: FuncId) {
        let suffix = self.function_name(copy).into_owned();
        let Contents::Data { bytes, relocs } = &mut self.sections[home].contents else { return };
        let entries = BTreeMap::from_iter(relocs.iter().filter_map(|entry| match entry.target {
            DataTarget::Slot { function, slot } if function == original => {
                Some((entry.offset, slot))
            }
            _ => None,
        }));
        let mut copy_table = |id: SymbolId| {
            let table = &self.symbols[id];
            let start = match table.place {
                Place::Section { section, offset } if section == home => offset,
                _ => return id,
            };
            let offset = (bytes.len() as u64).next_multiple_of(8);
            bytes.resize((offset + table.size) as usize, 0);
            relocs.extend(entries.range(start..start + table.size).map(|(at, &slot)| DataReloc {
                offset: offset + (at - start),
                kind: DataReloc::IMPLIED,
                target: DataTarget::Slot { function: copy, slot },
                addend: 0,
            }));
            let (name, place) =
                (format!("{}.{suffix}", table.name), Place::Section { section: home, offset });
            self.symbols.push(Symbol { name, place, ..*table })
        };
        let mut copies = HashMap::new();
        for slot in &mut self.functions[copy].code.slots {
            if let Some(Reloc::Symbol { symbol, .. }) = &mut slot.reloc {
                *symbol = *copies.entry(*symbol).or_insert_with_key(|&id| copy_table(id));
            }
        }
    }
}

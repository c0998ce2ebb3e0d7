//! Copies of functions. A jump table leads into one function, so a copy needs tables of its own.

use std::collections::HashMap;

use super::{Binding, Contents, DataReloc, DataTarget, Object, Place, Section, Symbol};
use crate::{Code, FuncId, Reloc, SectionId, SymbolId};

impl Object {
    /// Adds a static copy of a function, without its labels and its type.
    pub fn copy_function(&mut self, original: FuncId, name: &str, section: SectionId) -> FuncId {
        let mut slots = self.functions[original].code.slots.clone();
        let copy = self.add_function(name, Binding::Local, section, Code::default());
        let (home, mut tables) = (self.section_named(Section::JUMP_TABLES), HashMap::new());
        for slot in &mut slots {
            if let Some(Reloc::Symbol { symbol, .. }) = &mut slot.reloc
                && let Place::Section { section, offset } = self.symbols[*symbol].place
                && Some(section) == home
            {
                let old = *symbol;
                *symbol = *tables
                    .entry(old)
                    .or_insert_with(|| self.copy_table(old, (section, offset), copy));
            }
        }
        self.functions[copy].code.slots = slots;
        self.functions[copy].kept = self.functions[original].kept;
        copy
    }

    fn copy_table(
        &mut self,
        table: SymbolId,
        (section, start): (SectionId, u64),
        function: FuncId,
    ) -> SymbolId {
        let name = format!("{}.{}", self.symbols[table].name, self.function_name(function));
        let size = self.symbols[table].size;
        let Contents::Data { bytes, relocs } = &mut self.sections[section].contents else {
            return table;
        };
        let offset = (bytes.len() as u64).next_multiple_of(8);
        let entry = |old: &DataReloc| {
            let DataTarget::Slot { slot, .. } = old.target else { return None };
            let within = old.offset.checked_sub(start).filter(|&within| within < size)?;
            Some(DataReloc {
                offset: offset + within,
                target: DataTarget::Slot { function, slot },
                ..*old
            })
        };
        let entries = Vec::from_iter(relocs.iter().filter_map(entry));
        relocs.extend(entries);
        bytes.resize((offset + size) as usize, 0);
        let place = Place::Section { section, offset };
        self.symbols.push(Symbol { name, place, ..self.symbols[table] })
    }
}

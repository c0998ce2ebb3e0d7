//! Finds the addresses of code that are stored in data, so that the writer can move them with it.
//!
//! | Address | Becomes |
//! |---|---|
//! | Of a function, with a relocation | [`DataTarget::Function`], or stays the function's symbol |
//! | Within a function, with a relocation | [`DataTarget::Slot`] |
//! | An entry of a jump table | The same, though the file has no relocation for it |
//!
//! A function with an address within it keeps its body, and moves as a whole. An address that
//! cannot be placed pins its section.

use std::collections::{BTreeSet, HashSet};

use super::pointer_size;
use super::split::Unsplit;
use crate::{
    Binding, Contents, DataReloc, DataTarget, FuncId, Object, Opaque, Place, RawInsn, Result,
    Section, SymbolKind, limits,
};

/// Ranges of code for unwinding. The end of one cannot be told from the start of the next function.
const CLEANUP: &str = ".bpf_cleanup";
const ENTRY_SIZE: usize = 8;

/// The bytes of `.jumptables` that one function refers to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct JumpTable {
    start: u64,
    end: u64,
    user: FuncId,
}

impl Unsplit {
    pub(super) fn resolve_addresses(&mut self) -> Result<()> {
        self.resolve_pointers();
        self.resolve_jump_tables()?;
        let object = &mut self.object;
        for reloc in object.sections.values().flat_map(Section::relocs) {
            let DataTarget::Slot { function, .. } = reloc.target else { continue };
            let kept = &mut object.functions[function].kept;
            *kept = match reloc.kind {
                DataReloc::IMPLIED => kept.or(Some(Opaque::JumpTable)),
                _ => Some(Opaque::AddressWithin),
            };
        }
        if object.section_named(CLEANUP).is_some() {
            self.code.values_mut().for_each(|code| code.pin(Opaque::Pinned));
        } else if has_lookalike_pointer(object) {
            self.code.values_mut().for_each(|code| code.pin(Opaque::LookalikePointer));
        }
        Ok(())
    }

    fn resolve_pointers(&mut self) {
        let Object { sections, symbols, endian, .. } = &mut self.object;
        for (_, section) in sections.iter_mut() {
            let Contents::Data { bytes, relocs } = &mut section.contents else { continue };
            for reloc in relocs {
                let DataTarget::Symbol(symbol) = reloc.target else { continue };
                let symbol = &symbols[symbol];
                let Place::Section { section, offset } = symbol.place else { continue };
                let Some(code) = self.code.get_mut(&section) else { continue };
                let field = bytes[reloc.offset as usize..].get(..pointer_size(reloc.kind));
                let addend = field.map(|field| endian.read(field)).filter(|_| reloc.addend == 0);
                match addend.and_then(|addend| code.locate(offset.wrapping_add(addend))) {
                    Some((function, 0)) if symbol.kind == SymbolKind::Section => {
                        reloc.target = DataTarget::Function(function);
                    }
                    Some((_, 0)) if addend == Some(0) => {}
                    // A linker may resolve a global symbol elsewhere, so its spelling must stay.
                    Some((function, slot)) if symbol.binding == Binding::Local => {
                        reloc.target = DataTarget::Slot { function, slot };
                    }
                    _ => code.pin(Opaque::Pinned),
                }
            }
        }
    }

    /// libbpf takes a table's place and size from the symbol that a function loads, and each entry
    /// as a byte offset into that function's section.
    fn resolve_jump_tables(&mut self) -> Result<()> {
        let Some(home) = self.object.section_named(Section::JUMP_TABLES) else { return Ok(()) };
        let mut tables = BTreeSet::new();
        for (user, function) in self.object.functions.iter() {
            for symbol in function.code.referenced_symbols().map(|id| &self.object.symbols[id]) {
                if let Place::Section { section, offset: start } = symbol.place
                    && section == home
                {
                    tables.insert(JumpTable {
                        start,
                        end: start.saturating_add(symbol.size),
                        user,
                    });
                }
            }
        }
        let recorded = self.object.sections[home].relocs().iter().map(|reloc| reloc.offset);
        let recorded = HashSet::<u64>::from_iter(recorded);
        let (mut entries, mut furthest) = (Vec::new(), None::<JumpTable>);
        for table in tables {
            let overlapped = furthest.filter(|other| other.end > table.start);
            furthest = overlapped.filter(|other| other.end > table.end).or(Some(table));
            let bytes = self.object.sections[home].bytes();
            let bytes = bytes.get(table.start as usize..table.end as usize).unwrap_or_default();
            if overlapped.is_none() {
                let count = recorded.len() + entries.len() + bytes.len() / ENTRY_SIZE;
                limits::enforce(count, limits::POINTERS, limits::POINTERS_NAME)?;
                if let Some(found) = self.entries(table, bytes) {
                    entries.extend(found.into_iter().filter(|new| !recorded.contains(&new.offset)));
                    continue;
                }
            }
            for JumpTable { user, .. } in overlapped.into_iter().chain([table]) {
                let section = self.object.functions[user].section;
                self.code.entry(section).and_modify(|code| code.pin(Opaque::Pinned));
            }
        }
        if let Contents::Data { relocs, .. } = &mut self.object.sections[home].contents {
            relocs.extend(entries);
        }
        Ok(())
    }

    /// The entries of a table, if it has any and all lead into its user.
    fn entries(&self, table: JumpTable, bytes: &[u8]) -> Option<Vec<DataReloc>> {
        let (entries @ [_, ..], []) = bytes.as_chunks::<ENTRY_SIZE>() else { return None };
        let code = &self.code[&self.object.functions[table.user].section];
        let entry = |(bytes, offset): (&[u8; ENTRY_SIZE], u64)| {
            let (function, slot) = code.locate(self.object.endian.read(bytes))?;
            let (kind, target) = (DataReloc::IMPLIED, DataTarget::Slot { function, slot });
            (function == table.user).then_some(DataReloc { offset, kind, target, addend: 0 })
        };
        entries.iter().zip((table.start..).step_by(ENTRY_SIZE)).map(entry).collect()
    }
}

/// Whether moving a function could turn a number into a pointer. For `callx`, the kernel takes any
/// word of a read-only table of functions for a pointer if it equals the offset of a function.
fn has_lookalike_pointer(object: &Object) -> bool {
    let mut slots = object.functions.values().flat_map(|function| &function.code.slots);
    let code_bytes = (object.slots() * RawInsn::SIZE) as u64;
    let has_lookalike = |section: &Section| {
        let pointers = HashSet::<u64>::from_iter(section.relocs().iter().map(|reloc| reloc.offset));
        let mut words = section.bytes().as_chunks::<8>().0.iter().zip((0..).step_by(8));
        words.any(|(word, offset)| {
            let value = object.endian.read(word);
            (1..code_bytes).contains(&value)
                && value.is_multiple_of(8)
                && !pointers.contains(&offset)
        })
    };
    let is_table =
        |section: &&Section| section.is_in_family(".rodata") && !section.relocs().is_empty();
    slots.any(|slot| slot.raw.opcode == RawInsn::CALLX)
        && object.sections.values().filter(is_table).any(has_lookalike)
}

//! New variables and maps, each with its symbol and its BTF.

use super::{Binding, Contents, Object, Place, Section, Symbol, SymbolKind, map_type};
use crate::btf::{GLOBAL, Kind, Member, SectionVariable};
use crate::{SymbolId, TypeId};

impl Object {
    /// Appends a global variable to the section called `home`. Fails if that holds no data.
    pub fn add_variable(
        &mut self,
        home: &str,
        name: &str,
        ty: TypeId,
        value: &[u8],
    ) -> Option<SymbolId> {
        let section = self.section_named(home);
        let section = section.unwrap_or_else(|| self.sections.push(Section::data(home, vec![])));
        let Contents::Data { bytes, .. } = &mut self.sections[section].contents else {
            return None;
        };
        let (offset, size) = (bytes.len().next_multiple_of(8) as u32, value.len() as u32);
        bytes.resize(offset as usize, 0);
        bytes.extend(value);

        let btf = self.btf.get_or_insert_default();
        let variable = btf.add_type(name, Kind::Variable { ty, linkage: GLOBAL });
        let (total, variables) = btf.section_mut(home, offset + size);
        // A section without a size has its offsets filled in by the loader.
        let (start, end) = if *total == 0 { (0, 0) } else { (offset, offset + size) };
        variables.push(SectionVariable { variable, offset: start, size });
        *total = end;
        Some(self.symbols.push(Symbol {
            name: name.to_owned(),
            kind: SymbolKind::Object,
            binding: Binding::Global,
            visibility: 0,
            place: Place::Section { section, offset: offset.into() },
            size: size.into(),
        }))
    }

    /// Appends a struct of numbers, as `__uint(field, number)` encodes them. `int` is any integer type.
    pub fn add_definition(
        &mut self,
        home: &str,
        name: &str,
        int: TypeId,
        numbers: &[(&str, u32)],
    ) -> Option<SymbolId> {
        let (btf, size) = (self.btf.get_or_insert_default(), 8 * numbers.len());
        let member = |(&(field, length), position): (&(&str, u32), u32)| {
            let array = btf.add_type("", Kind::Array { element: int, index: int, length });
            let ty = btf.add_type("", Kind::Pointer(array));
            Member { name: btf.add_string(field), ty, offset: 64 * position }
        };
        let members = numbers.iter().zip(0..).map(member).collect();
        let ty = btf.add_type("", Kind::Struct { size: size as u32, members });
        self.add_variable(home, name, ty, &vec![0; size])
    }

    /// Defines a per-CPU array of one element.
    pub fn add_per_cpu_value(&mut self, name: &str, int: TypeId, size: u32) -> Option<SymbolId> {
        let ty = map_type::BPF_MAP_TYPE_PERCPU_ARRAY as u32;
        let numbers = [("type", ty), ("max_entries", 1), ("key_size", 4), ("value_size", size)];
        self.add_definition(".maps", name, int, &numbers)
    }
}

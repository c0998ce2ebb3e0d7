//! The limits that no header shows. Parts of a file can share a string or a type, so a small file
//! can stand for a vast one.

use super::split::Unsplit;
use crate::btf::{Btf, Kind, StringOffset};
use crate::limits::{self, enforce};
use crate::{Contents, Object, Place, Reloc, Result, SymbolKind};

/// The text that has been counted towards [`limits::TEXT_BYTES`]. Measuring a string takes as long
/// as it is, so the count must stop at the limit.
#[derive(Default)]
pub(super) struct Text(usize);

impl Text {
    fn add(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.saturating_add(bytes);
        let what = "bytes of names and source lines, each counted as often as it is used";
        enforce(self.0, limits::TEXT_BYTES, what)
    }

    fn add_string(&mut self, btf: &Btf, offset: StringOffset) -> Result<usize> {
        let length = btf.bytes(offset).len();
        self.add(length).map(|()| length)
    }

    /// Counts BTF and its records, before anything reads their strings.
    pub fn measure_btf(&mut self, Unsplit { object, ext, .. }: &Unsplit) -> Result<()> {
        let Some(btf) = &object.btf else { return Ok(()) };
        let (mut sections, mut variables, mut longest_member) = (0, 0, 0);
        for ty in &btf.types {
            let mut names = Vec::new();
            ty.clone().visit_strings(|name| names.push(*name));
            for (position, name) in names.into_iter().enumerate() {
                let length = self.add_string(btf, name)?;
                longest_member = longest_member.max(if position > 0 { length } else { 0 });
            }
            if let Kind::Section { variables: entries, .. } = &ty.kind {
                (sections, variables) = (sections + 1, variables + entries.len());
                enforce(sections, limits::SECTIONS, "sections in BTF")?;
                enforce(variables, limits::VARIABLES, "variables")?;
                for entry in entries {
                    self.add_string(btf, btf[entry.variable].name)?;
                }
            }
        }
        let record_groups = ext.lines.iter().chain(&ext.core).map(|group| group.section);
        for name in ext.functions.iter().map(|group| group.section).chain(record_groups) {
            self.add_string(btf, name)?;
        }
        let name_of = |ty: u32| btf.types.get(ty as usize).map(|ty| ty.name).unwrap_or_default();
        for &[_, ty] in ext.functions.iter().flat_map(|group| &group.records) {
            self.add_string(btf, name_of(ty))?;
        }
        for &[_, file, text, _] in ext.lines.iter().flat_map(|group| &group.records) {
            self.add_string(btf, StringOffset(file))?;
            self.add_string(btf, StringOffset(text))?;
        }
        for &[_, root, access, _] in ext.core.iter().flat_map(|group| &group.records) {
            self.add_string(btf, name_of(root))?;
            // Each step of a path such as `0:2:1` may name a member.
            let steps = self.add_string(btf, StringOffset(access))?.div_ceil(2);
            self.add(steps.saturating_mul(longest_member))?;
        }
        Ok(())
    }

    /// Counts the names that functions, symbols and instructions lead to.
    pub fn measure_references(&mut self, object: &Object) -> Result<()> {
        for function in object.functions.values() {
            self.add(object.sections[function.section].name.len())?;
            for slot in &function.code.slots {
                self.add(match slot.reloc {
                    Some(Reloc::Symbol { symbol, .. }) => object.symbol_name(symbol).len(),
                    Some(Reloc::Function(callee)) => object.function_name(callee).len(),
                    Some(Reloc::Core(_) | Reloc::Placeholder) | None => 0,
                })?;
            }
        }
        object.symbols.values().try_for_each(|symbol| match symbol.place {
            Place::Section { section, .. } => self.add(object.sections[section].name.len()),
            _ => Ok(()),
        })
    }
}

/// Counts maps, variables and externs, and what the definitions of maps hold.
pub(super) fn measure_data(object: &Object) -> Result<()> {
    let maps_section = object.section_named(".maps");
    let pointers = maps_section.map_or(&[][..], |id| object.sections[id].relocs());
    let mut pointers = Vec::from_iter(pointers.iter().map(|pointer| pointer.offset));
    pointers.sort_unstable();
    let before = |offset: u64| pointers.partition_point(|&pointer| pointer < offset);
    let (mut variables, mut maps, mut initial_values) = (0, 0, 0);
    for symbol in object.symbols.values().filter(|symbol| symbol.kind != SymbolKind::Section) {
        match symbol.place {
            Place::Undefined => variables += 1,
            Place::Section { section: id, offset } => {
                let section = &object.sections[id];
                variables += usize::from(section.contents != Contents::Code);
                maps += usize::from(section.name == ".maps" || section.holds_legacy_maps());
                // Symbols may overlap, and each is then a map with the same pointers.
                if section.name == ".maps" {
                    initial_values += before(offset.saturating_add(symbol.size)) - before(offset);
                }
            }
            _ => {}
        }
    }
    enforce(maps, limits::MAPS, "maps")?;
    enforce(variables, limits::VARIABLES, "variables")?;
    enforce(initial_values, limits::POINTERS, limits::POINTERS_NAME)?;
    let Some(btf) = &object.btf else { return Ok(()) };
    btf.section_variables(".maps").iter().try_for_each(|entry| {
        let fields = btf.variable_members(entry.variable).unwrap_or_default();
        enforce(fields.len(), limits::MAP_FIELDS, "fields in the definition of a map")
    })
}

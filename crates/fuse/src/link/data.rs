//! Copies maps and variables. Data sections of one name are laid end to end; maps go one by one.

use std::collections::HashSet;

use ebpf_ir::btf::{Btf, GLOBAL, Kind, SectionVariable};
use ebpf_ir::{
    Binding, Contents, DataReloc, DataTarget, Object, Place, Section, SectionId, Symbol,
    SymbolKind, TypeId,
};

use super::index::Location;
use super::linker::{Linker, Named};
use super::part::Part;
use super::sections::{RUN_CONFIG, is_rebuilt, is_struct_ops, size};
use crate::Result;
use crate::error::refuse;

/// Instructions address variables by a signed 32-bit offset.
const MAX_SECTION_BYTES: u64 = i32::MAX as u64;
/// Nothing that a loader maps is aligned to more than a page.
const MAX_ALIGN: u64 = 4096;

fn holds_maps(section: &Section) -> bool {
    section.name == ".maps" || section.holds_legacy_maps()
}

/// Whether the kernel manages a field of any variable of the section.
pub(super) fn holds_managed(part: &Part, section: SectionId) -> bool {
    let mut variables = part.index.in_section(section).filter_map(|(_, item)| item.btf);
    part.object.btf.as_ref().is_some_and(|btf| variables.any(|variable| is_managed(btf, variable)))
}

/// Whether a variable holds a lock, a timer, a list or a kernel pointer.
fn is_managed(btf: &Btf, variable: TypeId) -> bool {
    let (mut pending, mut seen) = (vec![variable], HashSet::new());
    while let Some(id) = pending.pop() {
        match btf[id].kind {
            _ if !seen.insert(id) => {}
            Kind::Pointer(target)
                if matches!(btf[target].kind, Kind::TypeTag(_))
                    && btf.name(target).contains("kptr") =>
            {
                return true;
            }
            Kind::Pointer(_) => {}
            Kind::Struct { .. } if ebpf_ir::btf::MANAGED_FIELDS.contains(&&*btf.name(id)) => {
                return true;
            }
            _ => btf[id].clone().visit_types(|inner| pending.push(*inner)),
        }
    }
    false
}

impl Linker<'_> {
    /// Whether the merged object gets the contents of a part's section of data.
    pub(super) fn is_copied(&self, number: usize, id: SectionId) -> bool {
        let (part, earlier) = (&self.parts[number], &self.parts[..number]);
        let section = &part.object.sections[id];
        let is_kept = |pointer: &DataReloc| {
            let function = part.object.pointed_function(pointer.target);
            function.is_none_or(|function| part.kept.contains(&function))
        };
        let has_version = |part: &Part| part.object.section_named("version").is_some();
        !(section.contents == Contents::Code
            || is_rebuilt(section)
            || is_struct_ops(section) && !section.relocs().iter().all(is_kept)
            || section.name == Section::JUMP_TABLES
                && !self.needed.has_jump_tables(self.parts, number)
            || section.name == "version" && earlier.iter().any(has_version))
    }

    pub(super) fn add_data(&mut self) -> Result<()> {
        let legacy_sizes = self.parts.iter().flat_map(|part| {
            let is_legacy = |at: &Location| part.object.sections[at.0].holds_legacy_maps();
            part.index.items.iter().filter(move |(at, _)| is_legacy(at)).map(|(_, item)| item.size)
        });
        // Loaders find the size of a legacy definition by dividing, so all must have the same.
        let legacy_size = legacy_sizes.max().unwrap_or(0);
        for (number, part) in self.parts.iter().enumerate() {
            for (id, section) in part.object.sections.iter() {
                if !self.is_copied(number, id) {
                    continue;
                }
                if holds_maps(section) {
                    self.add_maps(number, id, legacy_size)?;
                } else {
                    self.add_section(number, id)?;
                }
            }
        }
        Ok(())
    }

    /// Appends `size` bytes, which begin with `bytes`, to the section called `name`.
    fn append(
        &mut self,
        number: usize,
        like: &Section,
        name: &str,
        bytes: &[u8],
        size: u64,
    ) -> Result<Location> {
        let contents = match like.contents {
            Contents::Zeros(_) => Contents::Zeros(0),
            _ => Contents::Data { bytes: Vec::new(), relocs: Vec::new() },
        };
        let align = like.align.clamp(1, MAX_ALIGN);
        let id = self.section(&Section { name: name.to_owned(), contents, align, ..*like });
        let (section, input) = (&mut self.out.sections[id], self.parts[number].input);
        // The verifier wants some accesses aligned that the compiler does not.
        let step = match section.holds_legacy_maps() {
            true => 1,
            false if section.holds_variables() => align.max(8),
            false => align,
        };
        let start = self::size(section).next_multiple_of(step);
        let end = start.checked_add(size).filter(|&end| end <= MAX_SECTION_BYTES);
        let end = end
            .ok_or_else(|| refuse!(input, "section {name} would pass 2 GiB, which is the limit"))?;
        section.align = section.align.max(align);
        match (&mut section.contents, &like.contents) {
            (Contents::Zeros(size), Contents::Zeros(_)) => *size = end,
            (Contents::Data { bytes: all, .. }, Contents::Data { .. }) => {
                all.resize(start as usize, 0);
                all.extend(bytes);
                all.resize(end as usize, 0);
            }
            _ => {
                return Err(refuse!(
                    input,
                    "another input has a different kind of section called {name}; rename one"
                ));
            }
        }
        Ok((id, start))
    }

    fn add_maps(&mut self, number: usize, id: SectionId, legacy_size: u64) -> Result<()> {
        let part = &self.parts[number];
        let section = &part.object.sections[id];
        for (offset, item) in part.index.in_section(id) {
            if self.sharing.replacements.contains_key(&(number, (id, offset))) {
                continue;
            }
            let name = self.names[&(number, Named::Item((id, offset)))].clone();
            // In this convention the section names the map.
            let home = match section.name.strip_prefix("maps/") {
                Some(own) if own == item.name => format!("maps/{name}"),
                _ => section.name.clone(),
            };
            let bytes = section
                .bytes()
                .get(offset as usize..)
                .and_then(|rest| rest.get(..item.size as usize));
            let bytes = bytes.ok_or_else(|| {
                refuse!(part.input, "the map {name} lies outside its section; build the file again")
            })?;
            let size = if section.holds_legacy_maps() { legacy_size } else { item.size };
            let location = self.append(number, section, &home, bytes, size)?;
            self.add_item(number, (id, offset), name, location, size);
        }
        Ok(())
    }

    fn add_section(&mut self, number: usize, id: SectionId) -> Result<()> {
        let part = &self.parts[number];
        let section = &part.object.sections[id];
        let name = self.names.get(&(number, Named::Section(id))).unwrap_or(&section.name).clone();
        let as_data = Section { align: section.align, ..Section::data(&name, Vec::new()) };
        let like = if section.name == ".bss" && name != ".bss" { &as_data } else { section };
        let (home, base) = self.append(number, like, &name, section.bytes(), size(section))?;
        self.bases.insert((number, id), (home, base));
        for (offset, item) in part.index.in_section(id) {
            if !self.sharing.replacements.contains_key(&(number, (id, offset))) {
                let name = self.names[&(number, Named::Item((id, offset)))].clone();
                self.add_item(
                    number,
                    (id, offset),
                    name,
                    (home, base.wrapping_add(offset)),
                    item.size,
                );
            }
        }
        Ok(())
    }

    /// Gives the item that was at `at` its symbol and its BTF.
    fn add_item(
        &mut self,
        number: usize,
        at: Location,
        name: String,
        (section, offset): Location,
        size: u64,
    ) {
        let part = &self.parts[number];
        let item = &part.index.items[&at];
        if let (Some(variable), Some(btf)) = (item.btf, &part.object.btf) {
            let variable = self.types.declare(part.file, btf, variable, &name);
            self.list_variable(section, variable, offset, item.size);
        }
        let place = Place::Section { section, offset };
        let symbol = item.symbol.map(|id| Symbol { name, place, size, ..part.object.symbols[id] });
        let symbol = symbol.map(|symbol| self.out.symbols.push(symbol));
        self.items.insert((number, at), ((section, offset), symbol));
    }

    fn list_variable(&mut self, section: SectionId, variable: TypeId, offset: u64, size: u64) {
        let entry = SectionVariable { variable, offset: offset as u32, size: size as u32 };
        self.variables.entry(self.out.sections[section].name.clone()).or_default().push(entry);
    }

    /// Copies the pointers in data, once all that they can point to has its place.
    pub(super) fn add_pointers(&mut self) {
        for (number, part) in self.parts.iter().enumerate() {
            for (id, section) in part.object.sections.iter() {
                for &pointer in section.relocs() {
                    self.add_pointer(number, id, pointer);
                }
            }
        }
    }

    /// A pointer is left out if it lies in something that was, or leads to a dropped program.
    fn add_pointer(&mut self, number: usize, section: SectionId, pointer: DataReloc) -> Option<()> {
        let part = &self.parts[number];
        let (home, offset) = match self.bases.get(&(number, section)) {
            Some(&(home, base)) => (home, base + pointer.offset),
            None => {
                let start = part.index.covering((section, pointer.offset))?;
                let (home, base) = self.items.get(&(number, start))?.0;
                (home, base + pointer.offset - start.1)
            }
        };
        let field = |offset: u64| offset as usize..offset as usize + 8;
        let written = part.object.sections[section].bytes().get(field(pointer.offset));
        let addend = written.map_or(0, |bytes| part.object.endian.read(bytes));
        let (target, addend) = match (part.object.pointed_function(pointer.target), pointer.target)
        {
            (_, DataTarget::Slot { function, slot }) => {
                (DataTarget::Slot { function: *self.functions.get(&(number, function))?, slot }, 0)
            }
            (Some(function), spelling) => {
                let key = (number, function);
                let function =
                    self.needed.referenced.contains(&key).then(|| self.functions[&key])?;
                match (spelling, self.out.functions[function].symbol) {
                    (DataTarget::Symbol(_), Some(symbol)) => (DataTarget::Symbol(symbol), 0),
                    _ => (DataTarget::Function(function), 0),
                }
            }
            (None, DataTarget::Symbol(symbol)) => {
                let (symbol, addend) =
                    self.symbol(number, symbol, addend.wrapping_add_signed(pointer.addend))?;
                (DataTarget::Symbol(symbol), addend)
            }
            (None, DataTarget::Function(_)) => return None,
        };
        let Contents::Data { bytes, relocs } = &mut self.out.sections[home].contents else {
            return None;
        };
        self.out.endian.write(addend, bytes.get_mut(field(offset))?);
        relocs.push(DataReloc { offset, target, addend: 0, ..pointer });
        Some(())
    }

    /// Keeps libxdp's description of each program that stays one.
    pub(super) fn add_run_configs(&mut self) -> Result<()> {
        for (number, part) in self.parts.iter().enumerate() {
            let Some(id) = part.object.section_named(RUN_CONFIG) else { continue };
            for (offset, item) in part.index.in_section(id) {
                let program =
                    item.name.strip_prefix('_').and_then(|name| part.object.function_named(name));
                let Some(key) = program
                    .map(|id| (number, id))
                    .filter(|key| self.needed.referenced.contains(key))
                else {
                    continue;
                };
                let name = format!("_{}", self.out.function_name(self.functions[&key]));
                let section = &part.object.sections[id];
                let length = item.size.min(size(section));
                let location = self.append(number, section, RUN_CONFIG, &[], length)?;
                self.add_item(number, (id, offset), name, location, length);
            }
        }
        Ok(())
    }

    pub(super) fn add_license(&mut self, text: &str) {
        let bytes = [text.as_bytes(), &[0]].concat();
        let size = bytes.len() as u64;
        let section =
            self.section(&Section { align: 1, ..Section::data(Object::LICENSE_SECTION, bytes) });
        let first_name = self.parts.iter().find_map(|part| {
            let section = part.object.section_named(Object::LICENSE_SECTION)?;
            part.index.in_section(section).next().map(|(_, item)| item.name)
        });
        let name = self.free_name(&self.parts[0], first_name.unwrap_or("LICENSE"));
        let btf = &mut self.types.btf;
        let element = crate::describe::integer(btf, "char", 1);
        let index = crate::describe::integer(btf, "int", 4);
        let ty = btf.add_type("", Kind::Array { element, index, length: size as u32 });
        let variable = btf.add_type(&name, Kind::Variable { ty, linkage: GLOBAL });
        self.list_variable(section, variable, 0, size);
        let (kind, binding, place) =
            (SymbolKind::Object, Binding::Global, Place::Section { section, offset: 0 });
        self.out.symbols.push(Symbol { name, kind, binding, visibility: 0, place, size });
    }
}

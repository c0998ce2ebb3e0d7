//! Gives functions their offsets, and works out all that depends on them: the bytes and relocations of
//! each section, the values of symbols, and `.BTF.ext`.

use std::borrow::Cow;
use std::collections::HashMap;

use object::elf;

use super::{BTF, BTF_EXT, pointer_size};
use crate::btf::ext::{Ext, Group};
use crate::btf::{Btf, StringOffset};
use crate::{
    Binding, Contents, DataReloc, DataTarget, Entity, Error, FuncId, Object, Place, RawInsn, Reloc,
    Result, Section, SectionId, Symbol, SymbolId, SymbolKind,
};

pub(super) struct Relocation {
    pub offset: u64,
    pub kind: u32,
    /// An index into [`Image::symbols`].
    pub symbol: usize,
    pub addend: i64,
}

pub(super) struct ImageSection<'a> {
    /// The section that this was made from. The BTF sections have none.
    pub id: Option<SectionId>,
    pub header: Cow<'a, Section>,
    pub bytes: Cow<'a, [u8]>,
    pub relocations: Vec<Relocation>,
}

/// An object as it will stand in the file.
pub(super) struct Image<'a> {
    pub sections: Vec<ImageSection<'a>>,
    /// No symbol here is placed at a function or a label.
    pub symbols: Vec<ImageSymbol<'a>>,
}

pub(super) struct ImageSymbol<'a> {
    pub symbol: Cow<'a, Symbol>,
    pub place: Place,
    pub size: u64,
}

struct Layout<'a> {
    object: &'a Object,
    /// The functions of each section, by section index.
    members: Vec<Vec<FuncId>>,
    /// The byte offset of each function in its section, by function index.
    starts: Vec<u64>,
    symbols: Vec<ImageSymbol<'a>>,
    symbol_indices: Vec<Option<usize>>,
    section_symbols: HashMap<SectionId, usize>,
}

impl<'a> Image<'a> {
    pub fn new(object: &'a Object) -> Result<Image<'a>> {
        let mut layout = Layout::new(object)?;
        layout.place_symbols();
        let mut sections = Vec::new();
        for (id, section) in object.sections.iter() {
            let (bytes, relocations) = match section.contents {
                Contents::Code => layout.encode_code(id)?,
                _ => layout.encode_data(section)?,
            };
            sections.push(ImageSection {
                id: Some(id),
                header: Cow::Borrowed(section),
                bytes,
                relocations,
            });
        }
        for (name, bytes) in object.btf.iter().flat_map(|btf| layout.encode_btf(btf)) {
            let header =
                Cow::Owned(Section { flags: 0, align: 4, ..Section::data(name, Vec::new()) });
            sections.push(ImageSection {
                id: None,
                header,
                bytes: bytes.into(),
                relocations: Vec::new(),
            });
        }
        Ok(Image { sections, symbols: layout.symbols })
    }
}

fn removed(what: impl std::fmt::Display) -> Error {
    Error::Audit(format!("{what} was removed but is still referred to"))
}

impl<'a> Layout<'a> {
    fn new(object: &'a Object) -> Result<Layout<'a>> {
        let mut members = vec![Vec::new(); object.sections.id_bound()];
        let mut ends = vec![0; object.sections.id_bound()];
        let mut starts = vec![0; object.functions.id_bound()];
        for (id, function) in object.functions.iter() {
            object.sections.get(function.section).ok_or_else(|| removed(function.section))?;
            let section = function.section.index();
            members[section].push(id);
            starts[id.index()] = ends[section];
            ends[section] += (function.code.slots.len() * RawInsn::SIZE) as u64;
        }
        let symbol_indices = vec![None; object.symbols.id_bound()];
        Ok(Layout {
            object,
            members,
            starts,
            symbols: Vec::new(),
            symbol_indices,
            section_symbols: HashMap::new(),
        })
    }

    fn place_symbols(&mut self) {
        let object = self.object;
        let at = |function: FuncId, slot: usize| Place::Section {
            section: object.functions[function].section,
            offset: self.starts[function.index()] + (slot * RawInsn::SIZE) as u64,
        };
        let mut labels = vec![None; object.symbols.id_bound()];
        for (id, function) in object.functions.iter() {
            function
                .code
                .labels
                .iter()
                .for_each(|&(slot, label)| labels[label.index()] = Some(at(id, slot)));
        }
        for (id, symbol) in object.symbols.iter() {
            let mut size = symbol.size;
            let place = match symbol.place {
                Place::Label => labels[id.index()],
                Place::Function(id) => object.functions.get(id).map(|function| {
                    if !function.pinned && (size != 0 || symbol.kind == SymbolKind::Function) {
                        size = (function.code.slots.len() * RawInsn::SIZE) as u64;
                    }
                    at(id, 0)
                }),
                Place::Section { section, .. } => {
                    object.sections.get(section).map(|_| symbol.place)
                }
                Place::Undefined | Place::Special { .. } => Some(symbol.place),
            };
            let Some(place) = place else { continue };
            if let (SymbolKind::Section, Place::Section { section, offset: 0 }) =
                (symbol.kind, place)
            {
                self.section_symbols.entry(section).or_insert(self.symbols.len());
            }
            self.symbol_indices[id.index()] = Some(self.symbols.len());
            self.symbols.push(ImageSymbol { symbol: Cow::Borrowed(symbol), place, size });
        }
    }

    fn symbol_index(&self, id: SymbolId) -> Result<usize> {
        self.symbol_indices.get(id.index()).copied().flatten().ok_or_else(|| removed(id))
    }

    /// The symbol of a function's section, and the function's offset from it.
    fn by_section(&mut self, id: FuncId) -> Result<(usize, u64)> {
        let section = self.object.functions.get(id).ok_or_else(|| removed(id))?.section;
        let symbol = *self.section_symbols.entry(section).or_insert_with(|| {
            let place = Place::Section { section, offset: 0 };
            let (kind, binding) = (SymbolKind::Section, Binding::Local);
            let symbol =
                Symbol { name: String::new(), kind, binding, visibility: 0, place, size: 0 };
            self.symbols.push(ImageSymbol { symbol: Cow::Owned(symbol), place, size: 0 });
            self.symbols.len() - 1
        });
        Ok((symbol, self.starts[id.index()]))
    }

    /// Spells a reference as clang does, which is what every loader expects: a global function by its
    /// symbol, a static one by its section, and a static call within a section by distance alone.
    fn encode_reference(
        &mut self,
        raw: &mut RawInsn,
        (section, offset): (SectionId, u64),
        target: FuncId,
    ) -> Result<Option<(usize, u32)>> {
        let function = self.object.functions.get(target).ok_or_else(|| removed(target))?;
        let (symbol, addend) = match function.symbol {
            Some(symbol) if !self.object.is_static(target) => (Some(self.symbol_index(symbol)?), 0),
            _ if function.section == section && !raw.is_wide() => {
                (None, self.starts[target.index()] as i64 - offset as i64)
            }
            _ => self.by_section(target).map(|(symbol, start)| (Some(symbol), start as i64))?,
        };
        raw.imm = if raw.is_wide() { addend } else { addend / 8 - 1 } as i32;
        Ok(symbol.map(|symbol| {
            (symbol, if raw.is_wide() { elf::R_BPF_64_64 } else { elf::R_BPF_64_32 })
        }))
    }

    fn encode_code(&mut self, section: SectionId) -> Result<(Cow<'a, [u8]>, Vec<Relocation>)> {
        let (object, mut bytes, mut relocations) = (self.object, Vec::new(), Vec::new());
        for function in self.members[section.index()].clone() {
            for slot in &object.functions[function].code.slots {
                let (mut raw, offset) = (slot.raw, bytes.len() as u64);
                let relocation = match slot.reloc {
                    Some(Reloc::Symbol { symbol, kind }) => {
                        Some((self.symbol_index(symbol)?, kind.into()))
                    }
                    Some(Reloc::Function(target)) => {
                        self.encode_reference(&mut raw, (section, offset), target)?
                    }
                    Some(Reloc::Core(_) | Reloc::Placeholder) | None => None,
                };
                relocations.extend(relocation.map(|(symbol, kind)| Relocation {
                    offset,
                    kind,
                    symbol,
                    addend: 0,
                }));
                bytes.extend(raw.to_bytes(object.endian));
            }
        }
        Ok((bytes.into(), relocations))
    }

    fn encode_data(&mut self, section: &'a Section) -> Result<(Cow<'a, [u8]>, Vec<Relocation>)> {
        let (mut bytes, mut relocations) = (Cow::Borrowed(section.bytes()), Vec::new());
        for reloc in section.relocs() {
            let (symbol, address) = match reloc.target {
                DataTarget::Symbol(symbol) => (self.symbol_index(symbol)?, None),
                DataTarget::Function(function) => {
                    self.by_section(function).map(|(symbol, start)| (symbol, Some(start)))?
                }
                DataTarget::Slot { function, .. }
                    if self.object.functions.get(function).is_none() =>
                {
                    continue;
                }
                DataTarget::Slot { function, slot } => {
                    let (symbol, start) = self.by_section(function)?;
                    (symbol, Some(start + u64::from(slot) * RawInsn::SIZE as u64))
                }
            };
            if let Some(address) = address {
                let field =
                    &mut bytes.to_mut()[reloc.offset as usize..][..pointer_size(reloc.kind)];
                self.object.endian.write(address, field);
                if reloc.kind == DataReloc::IMPLIED {
                    continue;
                }
            }
            relocations.push(Relocation {
                offset: reloc.offset,
                kind: reloc.kind,
                symbol,
                addend: reloc.addend,
            });
        }
        Ok((bytes, relocations))
    }

    /// `.BTF`, and `.BTF.ext` if it has any records.
    fn encode_btf(&self, btf: &Btf) -> Vec<(&'static str, Vec<u8>)> {
        let object = self.object;
        let code_sections =
            || object.sections.iter().filter(|(id, _)| !self.members[id.index()].is_empty());
        let mut names: HashMap<&[u8], Option<usize>> =
            code_sections().map(|(_, s)| (s.name.as_bytes(), None)).collect();
        let mut offset = 0;
        for string in btf.strings.split(|&byte| byte == 0) {
            names.get_mut(string).into_iter().for_each(|found| *found = found.or(Some(offset)));
            offset += string.len() + 1;
        }
        let (mut ext, mut more_strings) = (Ext::default(), Vec::new());
        for (id, Section { name, .. }) in code_sections() {
            let known = names[name.as_bytes()];
            let offset = known.unwrap_or(btf.strings.len() + more_strings.len());
            if self.add_records(&mut ext, id, StringOffset(offset as u32)) && known.is_none() {
                more_strings.extend(name.bytes().chain([0]));
            }
        }
        let mut sections = vec![(BTF, btf.write_with_strings(object.endian, &more_strings))];
        sections.extend((!ext.functions.is_empty()).then(|| (BTF_EXT, ext.write(object.endian))));
        sections
    }

    /// Adds the records of one section, and says whether it has any.
    fn add_records(&self, ext: &mut Ext, id: SectionId, section: StringOffset) -> bool {
        let (mut functions, mut lines, mut core) = (Vec::new(), Vec::new(), Vec::new());
        for &id in &self.members[id.index()] {
            let (function, start) = (&self.object.functions[id], self.starts[id.index()] as u32);
            functions.extend(function.btf.map(|ty| [start, ty.0]));
            let mut previous = None;
            for (slot, offset) in function.code.slots.iter().zip((start..).step_by(RawInsn::SIZE)) {
                if let Some(line) =
                    slot.line.filter(|_| slot.line != previous).map(|id| self.object.lines[id])
                {
                    lines.push([offset, line.file.0, line.text.0, line.position]);
                }
                previous = slot.line;
                if let Some(Reloc::Core(id)) = slot.reloc {
                    let reloc = self.object.core_relocs[id];
                    core.push([offset, reloc.root.0, reloc.access.0, reloc.kind]);
                }
            }
        }
        let has_records = functions.len() + lines.len() + core.len() > 0;
        if has_records {
            ext.functions.push(Group { section, records: functions });
            ext.lines.push(Group { section, records: lines });
            ext.core.push(Group { section, records: core });
        }
        has_records
    }
}

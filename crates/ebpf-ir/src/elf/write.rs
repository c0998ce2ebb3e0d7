//! Writes the container.

use object::write::StringId;
use object::write::elf::{FileHeader, Rel, SectionHeader, SectionIndex, Sym, Writer};
use object::{Endianness, elf};

use super::audit::audit;
use super::lay_out::{Image, ImageSection, ImageSymbol, Relocation};
use crate::{Binding, Contents, Endian, Entity, Error, Object, Place, Result, SymbolKind};

/// No loader maps the file, so a section's own alignment, which may be huge, need not pad it.
const FILE_ALIGN: usize = 8;

impl Object {
    /// Encodes the object as an ELF file, and has a second parser check the result.
    pub fn write(&self) -> Result<Vec<u8>> {
        let bytes = write_image(self, &Image::new(self)?)
            .map_err(|error| Error::Audit(error.to_string()))?;
        audit(&bytes).map_err(Error::Audit)?;
        Ok(bytes)
    }
}

/// What was reserved for a section.
struct Reserved {
    index: SectionIndex,
    name: StringId,
    offset: usize,
    /// The name and offset of its relocations, if it has any.
    table: Option<(StringId, usize)>,
}

/// The writer wants every part reserved first, and then written in the same order.
fn write_image(object: &Object, image: &Image) -> object::write::Result<Vec<u8>> {
    let rela = object.header.rela;
    let table_name =
        |s: &ImageSection| format!("{}{}", if rela { ".rela" } else { ".rel" }, s.header.name);
    let table_names: Vec<String> = image.sections.iter().map(table_name).collect();

    let mut bytes = Vec::new();
    let order = if object.endian == Endian::Little { Endianness::Little } else { Endianness::Big };
    let mut writer = Writer::new(order, true, &mut bytes);
    writer.reserve_file_header();
    let mut section_indices = vec![SectionIndex(0); object.sections.id_bound()];
    let mut reserved = Vec::new();
    for (section, table_name) in image.sections.iter().zip(&table_names) {
        let place = reserve_section(&mut writer, section, table_name, rela);
        section.id.into_iter().for_each(|id| section_indices[id.index()] = place.index);
        reserved.push(place);
    }
    let (records, symbol_indices) = reserve_symbols(&mut writer, image, &section_indices);
    let symtab = writer.reserve_symtab_section_index();
    writer.reserve_symtab();
    if writer.symtab_shndx_needed() {
        writer.reserve_symtab_shndx_section_index();
    }
    writer.reserve_symtab_shndx();
    writer.reserve_strtab_section_index();
    writer.reserve_strtab();
    writer.reserve_shstrtab_section_index();
    writer.reserve_shstrtab();
    writer.reserve_section_headers();

    writer.write_file_header(&FileHeader {
        os_abi: object.header.os_abi,
        abi_version: object.header.abi_version,
        e_type: elf::ET_REL,
        e_machine: object.header.machine,
        e_entry: 0,
        e_flags: object.header.flags,
    })?;
    for section in &image.sections {
        write_contents(&mut writer, section, &symbol_indices, rela);
    }
    writer.write_null_symbol();
    records.iter().for_each(|record| writer.write_symbol(record));
    writer.write_symtab_shndx();
    writer.write_strtab();
    writer.write_shstrtab();

    writer.write_null_section_header();
    for (section, Reserved { index, name, offset, table }) in image.sections.iter().zip(reserved) {
        writer.write_section_header(&section_header(section, name, offset));
        if let Some((name, offset)) = table {
            let count = section.relocations.len();
            writer.write_relocation_section_header(name, index, symtab, offset, count, rela);
        }
    }
    let locals = records.partition_point(|record| record.st_info >> 4 == elf::STB_LOCAL);
    writer.write_symtab_section_header(locals as u32 + 1);
    writer.write_symtab_shndx_section_header();
    writer.write_strtab_section_header();
    writer.write_shstrtab_section_header();
    Ok(bytes)
}

fn reserve_section<'a>(
    writer: &mut Writer<'a>,
    section: &'a ImageSection,
    table_name: &'a str,
    rela: bool,
) -> Reserved {
    let index = writer.reserve_section_index();
    let name = writer.add_section_name(section.header.name.as_bytes());
    let offset = writer.reserve(section.bytes.len(), FILE_ALIGN);
    let table = (!section.relocations.is_empty()).then(|| {
        writer.reserve_section_index();
        let offset = writer.reserve_relocations(section.relocations.len(), rela);
        (writer.add_section_name(table_name.as_bytes()), offset)
    });
    Reserved { index, name, offset, table }
}

/// The symbol table, and the index there of each of the image's symbols.
fn reserve_symbols<'a>(
    writer: &mut Writer<'a>,
    image: &'a Image,
    section_indices: &[SectionIndex],
) -> (Vec<Sym>, Vec<u32>) {
    // ELF wants the local symbols first.
    let mut symbols: Vec<(usize, &ImageSymbol)> = image.symbols.iter().enumerate().collect();
    symbols.sort_by_key(|(_, entry)| entry.symbol.binding != Binding::Local);
    writer.reserve_null_symbol_index();
    let (mut records, mut indices) = (Vec::new(), vec![0; symbols.len()]);
    for (index, entry) in symbols {
        let name = entry.symbol.name.as_bytes();
        let name = (!name.is_empty()).then(|| writer.add_string(name));
        let record = Sym { name, ..symbol_record(entry, section_indices) };
        indices[index] = writer.reserve_symbol_index(record.section).0;
        records.push(record);
    }
    (records, indices)
}

fn write_contents(writer: &mut Writer, section: &ImageSection, symbol_indices: &[u32], rela: bool) {
    writer.write_align(FILE_ALIGN);
    writer.write(&section.bytes);
    for &Relocation { offset, kind, symbol, addend } in &section.relocations {
        let r_sym = symbol_indices[symbol];
        writer.write_align_relocation();
        writer.write_relocation(
            rela,
            &Rel { r_offset: offset, r_sym, r_type: kind, r_addend: addend },
        );
    }
}

fn section_header(section: &ImageSection, name: StringId, offset: usize) -> SectionHeader {
    let header = &section.header;
    SectionHeader {
        name: Some(name),
        sh_type: header.kind,
        sh_flags: header.flags,
        sh_addr: 0,
        sh_offset: offset as u64,
        sh_size: if let Contents::Zeros(size) = header.contents {
            size
        } else {
            section.bytes.len() as u64
        },
        sh_link: 0,
        sh_info: 0,
        sh_addralign: header.align,
        sh_entsize: header.entry_size,
    }
}

fn symbol_record(entry: &ImageSymbol, section_indices: &[SectionIndex]) -> Sym {
    let (section, st_shndx, st_value) = match entry.place {
        Place::Section { section, offset } => (Some(section_indices[section.index()]), 0, offset),
        Place::Special { index, value } => (None, index, value),
        Place::Undefined | Place::Function(_) | Place::Label => (None, elf::SHN_UNDEF, 0),
    };
    let binding = match entry.symbol.binding {
        Binding::Local => elf::STB_LOCAL,
        Binding::Global => elf::STB_GLOBAL,
        Binding::Weak => elf::STB_WEAK,
    };
    let kind = match entry.symbol.kind {
        SymbolKind::NoType => elf::STT_NOTYPE,
        SymbolKind::Object => elf::STT_OBJECT,
        SymbolKind::Function => elf::STT_FUNC,
        SymbolKind::Section => elf::STT_SECTION,
        SymbolKind::Other(kind) => kind,
    };
    let (st_info, st_other) = (binding << 4 | kind, entry.symbol.visibility);
    Sym { name: None, section, st_info, st_other, st_shndx, st_value, st_size: entry.size }
}

//! Writes the container.

use object::write::elf::{FileHeader, Rel, SectionHeader, SectionIndex, Sym, Writer};
use object::{Endianness, elf};

use super::audit::audit;
use super::lay_out::{Image, ImageSection, ImageSymbol};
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

fn write_image(object: &Object, image: &Image) -> object::write::Result<Vec<u8>> {
    let rela = object.header.rela;
    let table_name =
        |s: &ImageSection| format!("{}{}", if rela { ".rela" } else { ".rel" }, s.header.name);
    let table_names: Vec<String> = image.sections.iter().map(table_name).collect();
    // ELF wants the local symbols first.
    let mut symbols: Vec<(usize, &ImageSymbol)> = image.symbols.iter().enumerate().collect();
    symbols.sort_by_key(|(_, entry)| entry.symbol.binding != Binding::Local);
    let locals = symbols.partition_point(|(_, entry)| entry.symbol.binding == Binding::Local);

    let mut bytes = Vec::new();
    let order = if object.endian == Endian::Little { Endianness::Little } else { Endianness::Big };
    let mut writer = Writer::new(order, true, &mut bytes);
    writer.reserve_file_header();
    let mut section_indices = vec![SectionIndex(0); object.sections.id_bound()];
    let mut reserved = Vec::new();
    for (section, table_name) in image.sections.iter().zip(&table_names) {
        let index = writer.reserve_section_index();
        section.id.into_iter().for_each(|id| section_indices[id.index()] = index);
        let name = writer.add_section_name(section.header.name.as_bytes());
        let offset = writer.reserve(section.bytes.len(), FILE_ALIGN);
        let table = (!section.relocations.is_empty()).then(|| {
            writer.reserve_section_index();
            let offset = writer.reserve_relocations(section.relocations.len(), rela);
            (writer.add_section_name(table_name.as_bytes()), offset)
        });
        reserved.push((index, name, offset, table));
    }
    writer.reserve_null_symbol_index();
    let mut symbol_indices = vec![0; symbols.len()];
    let mut records = Vec::new();
    for &(index, entry) in &symbols {
        let name = entry.symbol.name.as_bytes();
        let name = (!name.is_empty()).then(|| writer.add_string(name));
        let record = Sym { name, ..symbol_record(entry, &section_indices) };
        symbol_indices[index] = writer.reserve_symbol_index(record.section).0;
        records.push(record);
    }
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
        writer.write_align(FILE_ALIGN);
        writer.write(&section.bytes);
        for relocation in &section.relocations {
            writer.write_align_relocation();
            let (r_offset, r_type, r_addend) =
                (relocation.offset, relocation.kind, relocation.addend);
            writer.write_relocation(
                rela,
                &Rel { r_offset, r_sym: symbol_indices[relocation.symbol], r_type, r_addend },
            );
        }
    }
    writer.write_null_symbol();
    records.iter().for_each(|record| writer.write_symbol(record));
    writer.write_symtab_shndx();
    writer.write_strtab();
    writer.write_shstrtab();

    writer.write_null_section_header();
    for (section, (index, name, offset, table)) in image.sections.iter().zip(reserved) {
        writer.write_section_header(&SectionHeader {
            name: Some(name),
            ..section_header(section, offset)
        });
        if let Some((name, offset)) = table {
            writer.write_relocation_section_header(
                name,
                index,
                symtab,
                offset,
                section.relocations.len(),
                rela,
            );
        }
    }
    writer.write_symtab_section_header(locals as u32 + 1);
    writer.write_symtab_shndx_section_header();
    writer.write_strtab_section_header();
    writer.write_shstrtab_section_header();
    Ok(bytes)
}

fn section_header(section: &ImageSection, offset: usize) -> SectionHeader {
    let header = &section.header;
    SectionHeader {
        name: None,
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

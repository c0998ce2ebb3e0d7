//! Reads the container: headers, sections, symbols and relocations.

use object::read::elf::{FileHeader as _, Rela as _, SectionHeader as _, Sym as _};
use object::{Endianness, SectionIndex, elf};

use super::measure::{Text, measure_data};
use super::split::{CodeSection, Unsplit};
use super::{BTF, BTF_EXT};
use crate::btf::Btf;
use crate::btf::ext::Ext;
use crate::error::malformed;
use crate::{
    Binding, Contents, DataReloc, DataTarget, Endian, Error, ForeignFormat, Header, Object, Place,
    RawInsn, Result, Section, SectionId, Slot, Symbol, SymbolId, SymbolKind, limits,
};

type FileHeader = elf::FileHeader64<Endianness>;
type SectionHeader = elf::SectionHeader64<Endianness>;

const SHT_LLVM_ADDRSIG: u32 = 0x6fff_4c03;

impl From<object::read::Error> for Error {
    fn from(error: object::read::Error) -> Error {
        Error::Malformed(error.to_string())
    }
}

impl Object {
    /// Parses an ELF file.
    pub fn read(bytes: &[u8]) -> Result<Object> {
        limits::enforce(bytes.len(), limits::FILE_BYTES, "bytes")?;
        let header = read_header(bytes)?;
        let order = header.endian()?;
        let mut reader = Reader {
            bytes,
            order,
            table: header.sections(order, bytes)?,
            name_bytes: 0,
            pointers: 0,
            section_ids: Vec::new(),
            symbol_ids: Vec::new(),
            unsplit: Unsplit::default(),
        };
        let object = &mut reader.unsplit.object;
        object.endian = if header.is_little_endian() { Endian::Little } else { Endian::Big };
        object.header = Header {
            machine: header.e_machine(order),
            os_abi: header.e_ident.os_abi,
            abi_version: header.e_ident.abi_version,
            flags: header.e_flags(order),
            rela: false,
        };
        reader.read_sections()?;
        reader.read_symbols()?;
        reader.read_relocations()?;
        measure_data(&reader.unsplit.object)?;
        let mut text = Text::default();
        text.measure_btf(&reader.unsplit)?;
        let object = reader.unsplit.split()?;
        text.measure_references(&object)?;
        let has_maps =
            object.section_named(".maps").is_some_and(|id| !object.sections[id].bytes().is_empty());
        if has_maps && object.btf.is_none() { Err(Error::MapsNeedBtf) } else { Ok(object) }
    }
}

/// Tells the usual ways of being the wrong file apart, which the ELF parser does not.
fn read_header(bytes: &[u8]) -> Result<&FileHeader> {
    if !bytes.starts_with(&elf::ELFMAG) {
        let unknown = if bytes.is_empty() { Error::Empty } else { Error::NotElf };
        return Err(ForeignFormat::of(bytes).map_or(unknown, Error::Foreign));
    }
    if bytes.len() < size_of::<FileHeader>() {
        return Err(Error::Truncated("the ELF header".into()));
    }
    // Both classes of ELF have the byte order and the machine in the same place.
    let endian = if bytes[5] == elf::ELFDATA2MSB { Endian::Big } else { Endian::Little };
    let machine = endian.read(&bytes[18..20]) as u16;
    // Before eBPF had a number of its own, compilers wrote none.
    if machine != elf::EM_BPF && machine != elf::EM_NONE {
        return Err(Error::OtherMachine(machine));
    }
    let header = FileHeader::parse(bytes)?;
    let order = header.endian()?;
    if header.e_type(order) != elf::ET_REL {
        return Err(Error::Unsupported(
            "an ELF file that is not relocatable; compile with `-c`".into(),
        ));
    }
    let table_size = u64::from(header.e_shnum(order)) * size_of::<SectionHeader>() as u64;
    if header.e_shoff(order).saturating_add(table_size) > bytes.len() as u64 {
        return Err(Error::Truncated("the table of sections".into()));
    }
    Ok(header)
}

struct Reader<'a> {
    bytes: &'a [u8],
    order: Endianness,
    table: object::read::elf::SectionTable<'a, FileHeader>,
    name_bytes: usize,
    pointers: usize,
    /// By the file's index. What is left out has no id.
    section_ids: Vec<Option<SectionId>>,
    symbol_ids: Vec<Option<SymbolId>>,
    unsplit: Unsplit,
}

impl<'a> Reader<'a> {
    fn name(&mut self, bytes: &'a [u8]) -> Result<&'a str> {
        limits::enforce(bytes.len(), limits::NAME_LENGTH, "bytes in one name")?;
        self.name_bytes += bytes.len();
        limits::enforce(self.name_bytes, limits::NAME_BYTES, "bytes of names")?;
        str::from_utf8(bytes)
            .map_err(|_| malformed!("the name \"{}\" is not UTF-8", bytes.escape_ascii()))
    }

    fn section_id(&self, index: SectionIndex) -> Result<Option<SectionId>> {
        let id = self.section_ids.get(index.0).copied();
        id.ok_or_else(|| malformed!("there is no section {index}"))
    }

    fn read_sections(&mut self) -> Result<()> {
        limits::enforce(self.table.len(), limits::SECTIONS, "sections")?;
        let (mut total_bytes, mut slots) = (0, 0);
        for header in self.table.iter() {
            let name = self.name(self.table.section_name(self.order, header)?)?;
            let data = header.data(self.order, self.bytes);
            let data = data.map_err(|_| Error::Truncated(format!("section {name:?}")))?;
            total_bytes += data.len();
            if total_bytes > self.bytes.len() {
                return Err(malformed!("its sections overlap"));
            }
            if is_code(header, self.order) {
                slots += data.len() / RawInsn::SIZE;
                limits::enforce(slots, limits::SLOTS, "slots")?;
            }
            let id = self.read_section(header, name, data)?;
            self.section_ids.push(id);
        }
        Ok(())
    }

    fn read_section(
        &mut self,
        header: &SectionHeader,
        name: &str,
        data: &[u8],
    ) -> Result<Option<SectionId>> {
        let Unsplit { object, code, ext } = &mut self.unsplit;
        let kind = header.sh_type(self.order);
        let contents = match kind {
            elf::SHT_NULL | elf::SHT_STRTAB | elf::SHT_SYMTAB | elf::SHT_SYMTAB_SHNDX => {
                return Ok(None);
            }
            elf::SHT_REL | elf::SHT_RELA | SHT_LLVM_ADDRSIG => return Ok(None),
            _ if is_code(header, self.order) => Contents::Code,
            _ if name.starts_with(".debug_")
                || name.starts_with(".zdebug_")
                || name == ".eh_frame" =>
            {
                object.had_dwarf = true;
                return Ok(None);
            }
            _ if name == BTF => {
                object.btf = Btf::read_section(data, object.endian)?;
                return Ok(None);
            }
            _ if name == BTF_EXT => {
                *ext = Ext::read(data, object.endian)?;
                return Ok(None);
            }
            _ if describes_code(header, self.order) => return Ok(None),
            _ if header.sh_link(self.order) != 0 => {
                return Err(Error::Unsupported(format!(
                    "section {name:?}, which is linked to another"
                )));
            }
            elf::SHT_NOBITS => Contents::Zeros(header.sh_size(self.order)),
            _ => Contents::Data { bytes: data.to_vec(), relocs: Vec::new() },
        };
        let id = object.sections.push(Section {
            name: name.to_owned(),
            contents,
            kind,
            flags: header.sh_flags(self.order),
            align: header.sh_addralign(self.order),
            entry_size: header.sh_entsize(self.order),
        });
        if is_code(header, self.order) {
            let slots = Slot::read_all(data, object.endian);
            let slots =
                slots.ok_or_else(|| malformed!("section {name:?} ends within an instruction"))?;
            code.insert(id, CodeSection::new(slots));
        }
        Ok(Some(id))
    }

    fn read_symbols(&mut self) -> Result<()> {
        let symbols = self.table.symbols(self.order, self.bytes, elf::SHT_SYMTAB)?;
        if symbols.is_empty() {
            return Err(Error::NoSymbols);
        }
        limits::enforce(symbols.len(), limits::SYMBOLS, "symbols")?;
        self.symbol_ids.push(None);
        for (index, symbol) in symbols.enumerate().skip(1) {
            let value = symbol.st_value(self.order);
            let place = match symbols.symbol_section(self.order, symbol, index)? {
                Some(section) => self
                    .section_id(section)?
                    .map(|section| Place::Section { section, offset: value }),
                None if symbol.is_undefined(self.order) => Some(Place::Undefined),
                None => Some(Place::Special { index: symbol.st_shndx(self.order), value }),
            };
            let Some(place) = place else {
                self.symbol_ids.push(None);
                continue;
            };
            let symbol = Symbol {
                name: self.name(symbols.symbol_name(self.order, symbol)?)?.to_owned(),
                kind: match symbol.st_type() {
                    elf::STT_NOTYPE => SymbolKind::NoType,
                    elf::STT_OBJECT => SymbolKind::Object,
                    elf::STT_FUNC => SymbolKind::Function,
                    elf::STT_SECTION => SymbolKind::Section,
                    other => SymbolKind::Other(other),
                },
                binding: match symbol.st_bind() {
                    elf::STB_LOCAL => Binding::Local,
                    elf::STB_WEAK => Binding::Weak,
                    _ => Binding::Global,
                },
                visibility: symbol.st_other(),
                place,
                size: symbol.st_size(self.order),
            };
            self.symbol_ids.push(Some(self.unsplit.object.symbols.push(symbol)));
        }
        Ok(())
    }

    fn read_relocations(&mut self) -> Result<()> {
        let order = self.order;
        for header in self.table.iter() {
            if !matches!(header.sh_type(order), elf::SHT_REL | elf::SHT_RELA) {
                continue;
            }
            let Some(section) = self.section_id(header.info_link(order))? else { continue };
            let rels = header.rel(order, self.bytes)?.map_or(&[][..], |table| table.0);
            let relas = header.rela(order, self.bytes)?.map_or(&[][..], |table| table.0);
            self.unsplit.object.header.rela |= !relas.is_empty();
            for record in rels.iter().map(|&rel| rel.into()).chain(relas.iter().copied()) {
                self.add_relocation(section, record)?;
            }
        }
        Ok(())
    }

    fn add_relocation(&mut self, id: SectionId, record: elf::Rela64<Endianness>) -> Result<()> {
        let (offset, addend) = (record.r_offset(self.order), record.r_addend(self.order));
        let (kind, symbol) = (record.r_type(self.order, false), record.symbol(self.order, false));
        let Section { name, contents, .. } = &mut self.unsplit.object.sections[id];
        let fault = |fault: &str| malformed!("the relocation at {offset:#x} in {name:?} {fault}");
        let symbol = symbol.and_then(|index| *self.symbol_ids.get(index.0)?);
        let symbol = symbol.ok_or_else(|| fault("has no symbol that a loader could use"))?;
        match (contents, self.unsplit.code.get_mut(&id)) {
            (Contents::Data { bytes, relocs }, _) if offset < bytes.len() as u64 => {
                self.pointers += 1;
                limits::enforce(self.pointers, limits::POINTERS, limits::POINTERS_NAME)?;
                relocs.push(DataReloc { offset, kind, target: DataTarget::Symbol(symbol), addend });
            }
            (_, Some(_)) if addend != 0 => {
                return Err(fault("has an addend, which loaders ignore"));
            }
            (_, Some(code)) => {
                let kind = u16::try_from(kind).map_err(|_| fault("has an unknown type"))?;
                let slot = code.slot_at(offset).ok_or_else(|| fault("is not on an instruction"))?;
                if slot.reloc.is_some() {
                    return Err(fault("is not the only one on its instruction"));
                }
                slot.reloc = Some(crate::Reloc::Symbol { symbol, kind });
            }
            _ => return Err(fault("lies outside the section")),
        }
        Ok(())
    }
}

fn is_code(header: &SectionHeader, order: Endianness) -> bool {
    header.sh_type(order) == elf::SHT_PROGBITS
        && header.sh_flags(order) & u64::from(elf::SHF_EXECINSTR) != 0
}

/// Whether it is a compiler's table about another section, as `.stack_sizes` is, that is never loaded.
fn describes_code(header: &SectionHeader, order: Endianness) -> bool {
    let flags = header.sh_flags(order) as u32;
    flags & (elf::SHF_LINK_ORDER | elf::SHF_ALLOC) == elf::SHF_LINK_ORDER
}

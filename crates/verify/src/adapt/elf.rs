//! An ELF file open for small edits. Changed sections are appended, so nothing else moves.

use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{Endian, Endianness, pod};

use crate::Error;

pub(super) struct Section {
    pub(super) name: String,
    pub(super) header: SectionHeader64<Endianness>,
}

pub(super) struct Symbol {
    pub(super) name: String,
    pub(super) entry: Sym64<Endianness>,
}

pub(super) struct Elf {
    bytes: Vec<u8>,
    header: FileHeader64<Endianness>,
    symbol_table: usize,
    pub(super) endian: Endianness,
    pub(super) sections: Vec<Section>,
    pub(super) symbols: Vec<Symbol>,
}

fn damaged(error: object::Error) -> Error {
    Error::Object(format!("the ELF file is damaged or cut short: {error}"))
}

impl Elf {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if !bytes.starts_with(&elf::ELFMAG) {
            return Err(Error::Object("not an ELF file".to_owned()));
        }
        let header = FileHeader64::<Endianness>::parse(bytes).map_err(damaged)?;
        let endian = header.endian().map_err(damaged)?;
        if !matches!(header.e_machine(endian), elf::EM_BPF | elf::EM_NONE) {
            return Err(Error::Object("an ELF file for another machine, not for eBPF".to_owned()));
        }
        let table = header.sections(endian, bytes).map_err(damaged)?;
        let symbol_table = table.symbols(endian, bytes, elf::SHT_SYMTAB).map_err(damaged)?;
        if symbol_table.is_empty() {
            let advice = "it has no symbols: strip it with `llvm-strip -g`, not `--strip-all`";
            return Err(Error::Object(advice.to_owned()));
        }
        let name = |name: object::Result<&[u8]>| {
            name.map(|name| String::from_utf8_lossy(name).into_owned()).map_err(damaged)
        };
        let sections = table.iter().map(|header| {
            header.data(endian, bytes).map_err(damaged)?;
            Ok(Section { name: name(table.section_name(endian, header))?, header: *header })
        });
        let symbols = symbol_table.iter().map(|entry| {
            Ok(Symbol { name: name(entry.name(endian, symbol_table.strings()))?, entry: *entry })
        });
        Ok(Self {
            bytes: bytes.to_vec(),
            header: *header,
            symbol_table: symbol_table.section().0,
            endian,
            sections: sections.collect::<Result<_, Error>>()?,
            symbols: symbols.collect::<Result<_, Error>>()?,
        })
    }

    pub(super) fn is_native(&self) -> bool {
        self.endian.is_big_endian() == cfg!(target_endian = "big")
    }

    pub(super) fn kind(&self, section: usize) -> u32 {
        self.sections[section].header.sh_type(self.endian)
    }

    pub(super) fn is_code(&self, section: usize) -> bool {
        self.sections.get(section).is_some_and(|Section { header, .. }| {
            header.sh_flags(self.endian) & u64::from(elf::SHF_EXECINSTR) != 0
        })
    }

    pub(super) fn data(&self, section: usize) -> &[u8] {
        self.sections[section].header.data(self.endian, &*self.bytes).unwrap_or_default()
    }

    /// The `size` bytes at `offset` of a section, if it has them.
    pub(super) fn data_mut(
        &mut self,
        section: usize,
        offset: u64,
        size: usize,
    ) -> Option<&mut [u8]> {
        let (start, length) = self.sections.get(section)?.header.file_range(self.endian)?;
        let data = self.bytes.get_mut(start as usize..)?.get_mut(..length as usize)?;
        data.get_mut(offset as usize..)?.get_mut(..size)
    }

    /// The section and offset of a symbol.
    pub(super) fn place(&self, symbol: &Symbol) -> (usize, u64) {
        (symbol.entry.st_shndx(self.endian).into(), symbol.entry.st_value(self.endian))
    }

    /// The named symbols of a section, in order of offset.
    pub(super) fn symbols_in(&self, section: usize) -> Vec<usize> {
        let mut found: Vec<_> = (0..self.symbols.len())
            .filter(|&index| {
                let symbol = &self.symbols[index];
                self.place(symbol).0 == section
                    && !symbol.name.is_empty()
                    && symbol.entry.st_type() != elf::STT_SECTION
            })
            .collect();
        found.sort_by_key(|&index| self.place(&self.symbols[index]).1);
        found
    }

    pub(super) fn replace(&mut self, section: usize, data: &[u8]) {
        let offset = self.append(data);
        let header = &mut self.sections[section].header;
        header.sh_offset.set(self.endian, offset);
        header.sh_size.set(self.endian, data.len() as u64);
    }

    pub(super) fn add_section(&mut self, name: &str, data: &[u8]) {
        let mut header = self.sections[0].header;
        let names = self.header.shstrndx(self.endian, &*self.bytes).unwrap_or_default();
        header.sh_name.set(self.endian, self.add_string(names as usize, name));
        header.sh_type.set(self.endian, elf::SHT_PROGBITS);
        self.sections.push(Section { name: name.to_owned(), header });
        self.replace(self.sections.len() - 1, data);
    }

    /// Adds a symbol of no type at the start of a section, and returns its index.
    pub(super) fn add_symbol(&mut self, name: &str, section: usize) -> usize {
        let names = self.sections[self.symbol_table].header.sh_link(self.endian);
        let mut entry = Sym64::default();
        entry.st_name.set(self.endian, self.add_string(names as usize, name));
        entry.st_shndx.set(self.endian, section as u16);
        self.symbols.push(Symbol { name: name.to_owned(), entry });
        self.symbols.len() - 1
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        let symbols: Vec<_> = self.symbols.iter().map(|symbol| symbol.entry).collect();
        self.replace(self.symbol_table, pod::bytes_of_slice(&symbols));
        let headers: Vec<_> = self.sections.iter().map(|section| section.header).collect();
        let offset = self.append(pod::bytes_of_slice(&headers));
        self.header.e_shoff.set(self.endian, offset);
        self.header.e_shnum.set(self.endian, headers.len() as u16);
        let header = pod::bytes_of(&self.header);
        self.bytes[..header.len()].copy_from_slice(header);
        self.bytes
    }

    fn add_string(&mut self, table: usize, text: &str) -> u32 {
        let old = self.data(table);
        let (offset, new) = (old.len(), [old, text.as_bytes(), &[0]].concat());
        self.replace(table, &new);
        offset as u32
    }

    fn append(&mut self, data: &[u8]) -> u64 {
        let offset = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(offset, 0);
        self.bytes.extend_from_slice(data);
        offset as u64
    }
}

//! The relocations of code that libbpf would refuse: applied here, and then removed.

use std::collections::{BTreeMap, BTreeSet};

use object::elf::{Rel64, SHT_REL, SHT_RELA, STB_LOCAL, STT_NOTYPE};
use object::{Endianness, pod};

use super::elf::Elf;

const REL_BYTES: usize = 16;
const RELA_BYTES: usize = 24;
const CALL: u8 = 0x85;
/// The register byte of a wide load whose source field says "map descriptor".
const PSEUDO_MAP_FD: u8 = if cfg!(target_endian = "little") { 0x10 } else { 0x01 };

/// The descriptor of the legacy map at each section and offset.
pub(super) type Descriptors = BTreeMap<(usize, u64), i32>;

/// Gives legacy maps their descriptors. A call of a function that is neither defined nor among
/// the `declared` becomes a call of `helper`.
pub(super) fn resolve(elf: &mut Elf, maps: &Descriptors, declared: &BTreeSet<String>, helper: u32) {
    let endian = elf.endian;
    let mut undeclared = BTreeSet::new();
    for (index, symbol) in elf.symbols.iter_mut().enumerate().skip(1) {
        if symbol.entry.st_shndx.get(endian) == 0 && !declared.contains(&symbol.name) {
            symbol.entry.set_st_info(STB_LOCAL, STT_NOTYPE);
            undeclared.insert(index);
        }
    }
    for section in 0..elf.sections.len() {
        let code = elf.sections[section].header.sh_info.get(endian) as usize;
        // One old compiler wrote addends, and left them at zero.
        let stride = match elf.kind(section) {
            SHT_REL if elf.is_code(code) => REL_BYTES,
            SHT_RELA if elf.is_code(code) => RELA_BYTES,
            _ => continue,
        };
        let entries = elf.data(section).chunks_exact(stride);
        let mut entries: Vec<Rel64<Endianness>> =
            entries.filter_map(|entry| Some(*pod::from_bytes(entry).ok()?.0)).collect();
        entries.retain(|entry| apply(elf, code, entry, maps, &undeclared, helper).is_none());
        elf.replace(section, pod::bytes_of_slice(&entries));
        let header = &mut elf.sections[section].header;
        header.sh_type.set(endian, SHT_REL);
        header.sh_entsize.set(endian, REL_BYTES as u64);
    }
}

fn apply(
    elf: &mut Elf,
    code: usize,
    entry: &Rel64<Endianness>,
    maps: &Descriptors,
    undeclared: &BTreeSet<usize>,
    helper: u32,
) -> Option<()> {
    let symbol = entry.r_sym(elf.endian) as usize;
    let (section, offset) = elf.place(elf.symbols.get(symbol)?);
    let instruction = elf.data_mut(code, entry.r_offset.get(elf.endian), 8)?;
    if instruction[0] == CALL && undeclared.contains(&symbol) {
        instruction[1] = 0;
        instruction[4..].copy_from_slice(&helper.to_ne_bytes());
    } else {
        let addend = u32::from_ne_bytes(*instruction.last_chunk()?);
        let fd = maps.get(&(section, offset.checked_add(addend.into())?))?;
        instruction[1] |= PSEUDO_MAP_FD;
        instruction[4..].copy_from_slice(&fd.to_ne_bytes());
    }
    Some(())
}

//! Legacy `maps` sections, as iproute2, aya and older programs have them, and libbpf refuses.
//!
//! The maps are created here, and the section is hidden from libbpf.

use std::os::fd::{AsFd, AsRawFd};

use object::elf::{SHT_REL, SHT_RELA};

use super::elf::Elf;
use super::references::Descriptors;
use crate::map_sizes::{self, Purpose};
use crate::{Map, MapShape, MapType, map};

/// libbpf skips a section of this type before it looks at the name, which BTF still needs.
const SHT_LLVM_ADDRSIG: u32 = 0x6fff_4c03;

/// After the five words of the shape, loaders differ. These are iproute2's, and aya shares two.
const ID: usize = 5;
const PINNING: usize = 6;
const INNER_ID: usize = 7;

struct Definition {
    name: String,
    place: (usize, u64),
    words: Vec<u32>,
}

impl Definition {
    fn word(&self, index: usize) -> u32 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn shape(&self) -> MapShape {
        let shape = MapShape::new(MapType(self.word(0)), self.word(1), self.word(2), self.word(3));
        MapShape { flags: self.word(4), ..shape }
    }

    /// The pattern for a map of maps: iproute2 names it by id, the kernel's samples by position.
    fn inner<'a>(&self, all: &'a [Self]) -> Option<&'a Self> {
        let mut plain = all.iter().filter(|other| !other.shape().map_type.holds_maps());
        let named = match self.word(INNER_ID) {
            0 => all.get(self.word(ID) as usize),
            id => all.iter().find(|other| other.word(ID) == id),
        };
        named.filter(|inner| !inner.shape().map_type.holds_maps()).or_else(|| plain.next())
    }
}

pub(super) fn create(
    elf: &mut Elf,
    purpose: Purpose<'_>,
    shared: &[&Map],
    assumptions: &mut Vec<String>,
) -> Result<(Vec<Map>, Descriptors), String> {
    let definitions = take_definitions(elf);
    let mut maps = Vec::new();
    let mut descriptors = Descriptors::new();
    for definition in &definitions {
        let name = &definition.name;
        let mut create = |definition: &Definition, inner| {
            map::create(
                map_sizes::complete(&definition.name, definition.shape(), purpose, assumptions),
                inner,
            )
        };
        let failed = |error| format!("map {name} cannot be created: {error}");
        let inner =
            definition.inner(&definitions).filter(|_| definition.shape().map_type.holds_maps());
        let inner = inner.map(|inner| create(inner, None)).transpose().map_err(failed)?;
        let fd = match shared.iter().find(|map| map.name() == name) {
            Some(map) => map.as_fd().try_clone_to_owned(),
            None => create(definition, inner.as_ref().map(AsFd::as_fd)),
        };
        let fd = fd.map_err(failed)?;
        descriptors.insert(definition.place, fd.as_raw_fd());
        maps.push(
            Map::adopt(fd, name, definition.word(PINNING) != 0)
                .map_err(|error| error.to_string())?,
        );
    }
    Ok((maps, descriptors))
}

fn take_definitions(elf: &mut Elf) -> Vec<Definition> {
    let mut definitions = Vec::new();
    for section in 0..elf.sections.len() {
        let name = &elf.sections[section].name;
        let is_legacy = name.starts_with("maps") || name.ends_with("/maps");
        if !is_legacy || elf.is_code(section) || matches!(elf.kind(section), SHT_REL | SHT_RELA) {
            continue;
        }
        let (symbols, data) = (elf.symbols_in(section), elf.data(section));
        for &symbol in &symbols {
            let symbol = &elf.symbols[symbol];
            let place = elf.place(symbol);
            let bytes = data.get(place.1 as usize..).unwrap_or_default();
            let words = bytes.as_chunks().0.iter().take(data.len() / symbols.len() / 4);
            let words = words.map(|&word| u32::from_ne_bytes(word)).collect();
            definitions.push(Definition { name: symbol.name.clone(), place, words });
        }
        elf.sections[section].header.sh_type.set(elf.endian, SHT_LLVM_ADDRSIG);
    }
    definitions
}

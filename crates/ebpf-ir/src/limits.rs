//! The largest input that is read. Anything beyond is refused before any work on it.

use crate::{Error, Result};

/// Bytes in a file.
pub const FILE_BYTES: usize = 256 << 20;
/// Slots of code in a file, which also bounds its blocks: four times what a kernel loads as one program.
pub const SLOTS: usize = 4 << 20;
/// Slots of a function that is analysed, which bounds the memory. A kernel loads a million at most.
pub const FUNCTION_SLOTS: usize = 1_500_000;
/// Programs and subprograms in a file.
pub const FUNCTIONS: usize = 1 << 16;
/// Sections in a file, and those that its BTF describes.
pub const SECTIONS: usize = 1 << 14;
/// Symbols in a file. Some compilers give one to each block.
pub const SYMBOLS: usize = 1 << 20;
/// Maps in a file.
pub const MAPS: usize = 1 << 14;
/// Fields in a map's definition. Loaders know about a dozen.
pub const MAP_FIELDS: usize = 64;
/// Variables, maps and externs in a file.
pub const VARIABLES: usize = 1 << 16;
/// Relocations in data, and entries of jump tables.
pub const POINTERS: usize = 1 << 20;
/// Bytes in `.BTF`: four times what a kernel takes.
pub const BTF_BYTES: usize = 64 << 20;
/// BTF types in a file, as in the kernel.
pub const BTF_TYPES: usize = 0xf_ffff;
/// Bytes in the name of one section or symbol. A kernel takes 512 for a function.
pub const NAME_LENGTH: usize = 4096;
/// Bytes in the names of all sections and symbols. Names can overlap in the file, so its size is no bound.
pub const NAME_BYTES: usize = 64 << 20;
/// Bytes of names and source text, each counted as often as a type, record or instruction uses it.
pub const TEXT_BYTES: usize = 128 << 20;

pub(crate) const POINTERS_NAME: &str = "pointers in data";

pub(crate) fn enforce(count: usize, limit: usize, what: &'static str) -> Result<()> {
    if count > limit { Err(Error::TooLarge { what, limit }) } else { Ok(()) }
}

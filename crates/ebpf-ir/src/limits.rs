//! The largest input that is read. Anything beyond is refused before it is parsed.

use crate::{Error, Result};

/// Bytes in a file.
pub const FILE_BYTES: usize = 256 << 20;
/// Slots of code in a file, which also bounds its blocks: four times what a kernel loads as one program.
pub const SLOTS: usize = 4 << 20;
/// Slots of a function that is analysed, which bounds the memory. A kernel loads a million at most.
pub const FUNCTION_SLOTS: usize = 1_500_000;
/// BTF types in a file, as in the kernel.
pub const BTF_TYPES: usize = 0xf_ffff;
/// Bytes in the names of all sections and symbols. Names can overlap in the file, so its size is no bound.
pub const NAME_BYTES: usize = 64 << 20;

pub(crate) fn enforce(count: usize, limit: usize, what: &'static str) -> Result<()> {
    if count > limit { Err(Error::TooLarge { what, limit }) } else { Ok(()) }
}

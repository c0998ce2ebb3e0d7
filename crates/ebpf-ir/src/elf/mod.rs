//! ELF files to objects and back.
//!
//! The tables of strings, symbols and relocations are made anew. These are left out, since no loader
//! reads them and moved code makes them wrong: DWARF, `.eh_frame`, `.llvm_addrsig`, tables such as
//! `.stack_sizes`, and the relocations of the two BTF sections.

mod addresses;
mod audit;
mod foreign;
mod lay_out;
mod measure;
mod read;
mod split;
mod write;

pub use foreign::ForeignFormat;

const BTF: &str = ".BTF";
const BTF_EXT: &str = ".BTF.ext";

/// The size of the pointer that a relocation of this type patches in a data section.
fn pointer_size(kind: u32) -> usize {
    const R_BPF_64_ABS64: u32 = 2;
    if kind <= R_BPF_64_ABS64 || kind == crate::DataReloc::IMPLIED { 8 } else { 4 }
}

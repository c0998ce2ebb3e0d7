//! The optimizer alone.

use crate::rewrite::{Origins, Rewrite, finish, finish_all};
use crate::{Options, Output, ProgramType, Result, input};

/// Optimizes an ELF object. If no pass finds anything to do, the output is the input.
///
/// ```
/// # let object = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/packed.o"))?;
/// let output = ebpf_opt::optimize(&object, &ebpf_opt::Options::new())?;
/// assert!(output.report.slots_after < output.report.slots_before);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn optimize(object: &[u8], options: &Options) -> Result<Output> {
    finish(input::read(object, 0)?, Origins::Unchanged(object), options)
}

/// As [`optimize`] for each object, with one boot of each kernel image for all of them. A function
/// or variable that the options name need only be in one.
pub fn optimize_all(objects: &[&[u8]], options: &Options) -> Result<Vec<Output>> {
    let rewrite = |position: usize| {
        let bytes = objects[position];
        Ok(Rewrite { object: input::read(bytes, position)?, origins: Origins::Unchanged(bytes) })
    };
    finish_all(&(0..objects.len()).map(rewrite).collect::<Result<Vec<_>>>()?, options)
}

/// Optimizes bare little-endian bytecode, as the `bpf` system call takes it. Its loads of maps are
/// carried through, and nothing is assumed of those maps. The report calls the program `raw`.
///
/// ```
/// let code = [
///     [0xb7, 1, 0, 0, 2, 0, 0, 0],    // r1 = 2
///     [0xbf, 0x10, 0, 0, 0, 0, 0, 0], // r0 = r1
///     [0x95, 0, 0, 0, 0, 0, 0, 0],    // exit
/// ];
/// let output = ebpf_opt::optimize_raw(code.as_flattened(), "xdp".parse()?, &Default::default())?;
/// assert_eq!(output.bytes.len(), 16);
/// # Ok::<(), ebpf_opt::Error>(())
/// ```
pub fn optimize_raw(code: &[u8], program_type: ProgramType, options: &Options) -> Result<Output> {
    finish(input::read_raw(code, program_type)?, Origins::Raw(code, program_type), options)
}

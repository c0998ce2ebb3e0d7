//! The optimizer alone.

use crate::rewrite::{Origins, Rewrite, finish_all};
use crate::{Options, Output, Result, input};

/// Optimizes an ELF object. If no pass finds anything to do, the output is the input.
pub fn optimize(object: &[u8], options: &Options) -> Result<Output> {
    Ok(optimize_all(&[object], options)?.remove(0))
}

/// As [`optimize`] for each object, with one boot of each kernel image for all of them.
pub fn optimize_all(objects: &[&[u8]], options: &Options) -> Result<Vec<Output>> {
    let rewrite = |position: usize| {
        Ok(Rewrite {
            object: input::read(objects[position], position)?,
            origins: Origins::Unchanged(objects[position]),
        })
    };
    finish_all((0..objects.len()).map(rewrite).collect::<Result<_>>()?, options)
}

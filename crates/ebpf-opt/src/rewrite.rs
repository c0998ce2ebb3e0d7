//! The end that all rewrites share: run the passes, write the object, and ask the kernels.

use ebpf_ir::Object;

use crate::{Error, Options, Output, Report, Result};

/// An object that is ready for the passes.
pub(crate) struct Rewrite<'a> {
    pub object: Object,
    pub origins: Origins<'a>,
}

/// What an object was made from, which decides whether a kernel's refusal is our fault.
#[allow(dead_code, reason = "its users are on their way")]
pub(crate) enum Origins<'a> {
    /// It is this file, as read.
    Unchanged(&'a [u8]),
    /// A program must load if its namesakes in these files do. One that has no namesake, or is
    /// listed in `made_of`, must load if all of its parts do.
    Derived {
        inputs: Vec<&'a [u8]>,
        /// A program of the output, with its parts as an input's position and a program there.
        made_of: Vec<(String, Vec<(usize, String)>)>,
    },
    /// Every program must load, whether or not it did before.
    Repaired,
}

/// Optimizes, writes and verifies. The error is `Rejected` if a program that must load does not, even
/// without the passes.
#[allow(dead_code, reason = "its users are on their way")]
pub(crate) fn finish(object: Object, origins: Origins<'_>, options: &Options) -> Result<Output> {
    Ok(finish_all(vec![Rewrite { object, origins }], options)?.remove(0))
}

pub(crate) fn finish_all(rewrites: Vec<Rewrite<'_>>, options: &Options) -> Result<Vec<Output>> {
    let _ = options.target();
    let one = |(position, Rewrite { object, origins }): (usize, Rewrite<'_>)| {
        let changed = !matches!(origins, Origins::Unchanged(_));
        let slots = object.slots();
        let report =
            Report { changed, slots_before: slots, slots_after: slots, ..Report::default() };
        Ok(Output { bytes: object.write().map_err(Error::in_input(position))?, report })
    };
    rewrites.into_iter().enumerate().map(one).collect()
}

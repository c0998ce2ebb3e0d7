//! An object that is to be rewritten, and what it was made from.

use ebpf_ir::Object;

use crate::verify::Question;
use crate::{Error, ErrorKind, ProgramType};

/// An object that is ready for the passes.
pub(crate) struct Rewrite<'a> {
    pub object: Object,
    pub origins: Origins<'a>,
}

/// What an object was made from, which decides whether a kernel's refusal is our fault.
pub(crate) enum Origins<'a> {
    /// It is this file, as read.
    Unchanged(&'a [u8]),
    /// It is this bytecode, as read.
    Raw(&'a [u8], ProgramType),
    /// A program that is listed in `made_of` must load if all of its parts do, and any other if its
    /// namesakes in the inputs do. One with neither must load if every program of the inputs does.
    Derived {
        inputs: Vec<&'a [u8]>,
        /// A program of the output, with its parts as an input's position and a program there.
        made_of: Vec<(String, Vec<(usize, String)>)>,
    },
    /// It comes from `guard`. No program may be rejected, whether or not it loaded before.
    Guarded {
        /// Whether anything was added, so that detours may be due after the passes.
        has_code: bool,
        /// The programs that are walked only after that.
        unwalked: Vec<String>,
    },
}

impl<'a> Origins<'a> {
    /// The file that the object stands for until a pass changes it.
    pub(super) fn same_as(&self) -> Option<&'a [u8]> {
        match *self {
            Origins::Unchanged(bytes) | Origins::Raw(bytes, _) => Some(bytes),
            Origins::Derived { .. } | Origins::Guarded { .. } => None,
        }
    }

    /// Asks about bytes in the same form as the origins.
    pub(super) fn question<'b>(&self, bytes: &'b [u8], input: Option<usize>) -> Question<'b> {
        let raw = if let Origins::Raw(_, program_type) = *self { Some(program_type) } else { None };
        Question { bytes, input, output_of: None, raw, only: &[], counts_visits: false }
    }

    /// Asks about the origins of the rewrite at `position`.
    pub(super) fn questions(&self, position: usize) -> Vec<Question<'a>> {
        match self {
            Origins::Derived { inputs, .. } => {
                (0..inputs.len()).map(|input| self.question(inputs[input], Some(input))).collect()
            }
            _ => Vec::from_iter(self.same_as().map(|bytes| self.question(bytes, Some(position)))),
        }
    }
}

/// An object that was made from several inputs is none of them.
pub(super) fn blame(error: Error, rewrite: &Rewrite<'_>, position: usize) -> Error {
    match &rewrite.origins {
        Origins::Derived { inputs, .. } if inputs.len() > 1 => error,
        _ if error.input().is_some()
            || matches!(error.kind(), ErrorKind::NoKernel | ErrorKind::NoSolver) =>
        {
            error
        }
        _ => error.at(position),
    }
}

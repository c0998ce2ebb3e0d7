//! What the kernels are asked.

use crate::ProgramType;

/// One object to show to the kernels.
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "there is no kernel to ask"))]
pub(crate) struct Question<'a> {
    pub bytes: &'a [u8],
    /// The input to blame if the bytes cannot be read.
    pub input: Option<usize>,
    /// The input that the bytes were made from, if they are an output.
    pub output_of: Option<usize>,
    /// The type of bare bytecode.
    pub raw: Option<ProgramType>,
    /// The programs to ask about; all if empty.
    pub only: &'a [String],
    /// Whether to count where the verifier's work goes.
    pub counts_visits: bool,
}

impl<'a> Question<'a> {
    /// About every program of the ELF object that is the input at `position`.
    pub(crate) fn about(bytes: &'a [u8], position: usize) -> Question<'a> {
        Question {
            bytes,
            input: Some(position),
            output_of: None,
            raw: None,
            only: &[],
            counts_visits: false,
        }
    }
}

/// What to do when a guest hangs or dies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnHang {
    Fail,
    GoOn,
}

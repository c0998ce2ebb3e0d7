//! What passes that do not walk forwards may know of a value.

use super::{Extension, Value};

/// The gist of a [`Value`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// The bits that can truly be one.
    pub possible_ones: u64,
    /// Whether it is sure to be a number.
    pub is_scalar: bool,
    /// Whether it is sure to be a pointer or null.
    pub is_pointer: bool,
    /// Whether it is a number, or an argument or the like that may be one.
    pub may_be_number: bool,
    /// How it was extended.
    pub extension: Extension,
    /// How often it has been copied or spilled.
    pub(super) copies: u8,
    /// See [`Value::is_linked_sum`].
    pub(super) is_linked_sum: bool,
    /// How many of its low bits the verifier takes to matter.
    seen_bits: u8,
    is_constant: bool,
}

impl Default for Summary {
    fn default() -> Summary {
        Summary::UNKNOWN
    }
}

impl Summary {
    /// The summary that claims nothing.
    pub const UNKNOWN: Summary = Summary {
        possible_ones: u64::MAX,
        is_scalar: false,
        is_pointer: false,
        may_be_number: true,
        extension: Extension::None,
        copies: Value::MANY_COPIES,
        is_linked_sum: true,
        seen_bits: 64,
        is_constant: false,
    };

    /// The number, if the verifier knows it.
    pub fn as_constant(&self) -> Option<u64> {
        self.is_constant.then_some(self.possible_ones)
    }

    /// Whether the verifier knows that it is a number of 32 bits.
    pub fn fits_32_bits(&self) -> bool {
        self.seen_bits <= 32
    }

    /// Whether the verifier knows that `mask` clears nothing.
    pub fn is_within(&self, mask: u64) -> bool {
        mask.trailing_ones() >= self.seen_bits.into()
    }
}

/// Whether their 64-bit sum may stay linked to the copies of `dst`. The verifier knows more constants than we do.
pub(super) fn adds_offset(dst: &Summary, src: &Summary) -> bool {
    let may_be_positive = src.as_constant().is_none_or(|addend| addend as i64 > 0);
    dst.may_be_number && !dst.is_constant && src.may_be_number && may_be_positive
}

impl From<&Value> for Summary {
    fn from(value: &Value) -> Summary {
        Summary {
            possible_ones: value.as_constant().unwrap_or(value.possible_ones()),
            is_scalar: value.is_scalar(),
            is_pointer: value.is_pointer(),
            may_be_number: value.may_be_number(),
            extension: value.extension,
            copies: value.copies,
            is_linked_sum: value.is_linked_sum,
            seen_bits: (64 - value.bounds().max().leading_zeros()) as u8,
            is_constant: value.as_constant().is_some(),
        }
    }
}

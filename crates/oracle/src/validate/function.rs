//! What the validator is given: a version of a function, and what is known around it.

use std::collections::BTreeMap;

use crate::image::Context;
use crate::isa::{Op, Order};

/// One version of a function. Maps, data and functions are named by keys that both versions share,
/// and every call but a helper's is an [`Op::Kfunc`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Function {
    /// Targets count from the function's start.
    pub code: Vec<Op>,
    /// The instructions whose constant or offset the loader fills in, with a key for the value.
    pub patches: BTreeMap<usize, u32>,
}

/// What is known around a function.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Environment {
    pub order: Order,
    /// Whether `r1` is known to be a context, and of which kind.
    pub context: Option<Context>,
    /// How many low bits of `r0` the caller sees.
    pub result_bits: u32,
    /// The sizes of key and value, by map.
    pub map_sizes: BTreeMap<u32, (u32, u32)>,
    /// The keys of the data that never changes.
    pub read_only: Vec<u32>,
    /// For each callee, `.` for an argument that it takes and `-` for one that it ignores. One that
    /// is not listed takes five.
    pub arguments: BTreeMap<u32, String>,
}

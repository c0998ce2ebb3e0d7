//! The ways in which a setting can be wrong.

use thiserror::Error;

/// The most bytes that one setting may cover.
pub(super) const MAX_BYTES: u64 = 1 << 20;

/// What is wrong with a setting.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Misfit {
    #[error("there is no such variable; check its spelling")]
    NoVariable,
    #[error("write an element as name[1], and a field as name.field")]
    Syntax,
    #[error("the object has no BTF for it, so it only takes one number of 1, 2, 4 or 8 bytes")]
    Untyped,
    #[error("an index needs an array, and that is none")]
    NoArray,
    #[error("the array has {0} elements, numbered from 0")]
    PastTheEnd(u32),
    #[error("a field needs a structure or a union, and that is neither")]
    NoStructure,
    #[error("there is no field {name:?}; there are {known}")]
    NoField { name: String, known: String },
    #[error("it is a structure or a union; set its fields one by one: {0}")]
    WholeStructure(String),
    #[error("it is an array; give a list such as [1,2], or set one element as in name[0]=1")]
    WholeArray,
    #[error("{given} values do not fit an array of {length}")]
    LongList { given: usize, length: u32 },
    #[error("{given} bytes of text and a final zero do not fit an array of {length}")]
    LongText { given: usize, length: u32 },
    #[error(
        "it is an array of characters; give text as '\"{0}\"', or bytes as a list such as [1,2]"
    )]
    DoubtfulText(String),
    #[error("text in quotes knows only the escapes \\\\, \\\", \\n, \\t, \\0 and \\xHH")]
    Escape,
    #[error("{0:?} does not fit a bool, which is true or false")]
    NoBool(String),
    #[error("{0:?} is neither a number such as 80 or 0x50, nor true, false or an enumerator")]
    NoNumber(String),
    #[error("{value} does not fit its type, which holds {least} to {most}")]
    OutOfRange { value: String, least: i128, most: i128 },
    #[error("{value:?} does not fit its enum, which has {known}")]
    NoEnumerator { value: String, known: String },
    #[error("it holds an address that the loader fills in")]
    Relocated,
    #[error("it is larger than {MAX_BYTES} bytes; set its elements")]
    TooLarge,
    #[error("its BTF does not describe a value that lies within the variable")]
    BadType,
}

/// Names for a message.
pub(super) fn listed(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 12;
    let mut names = Vec::from_iter(names.take(SHOWN + 1).map(|name| name.as_ref().to_owned()));
    if let Some(last) = names.get_mut(SHOWN) {
        *last = "and more".to_owned();
    }
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}

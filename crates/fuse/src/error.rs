//! Why programs cannot be joined.

use std::fmt::Display;

use ebpf_ir::text::printable;
use thiserror::Error;

/// How many names a message lists.
const LISTED: usize = 20;

/// The result of fusing or inlining.
pub type Result<T> = std::result::Result<T, Error>;

/// A refusal, with its cause and the way out.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum Error {
    /// The input at this position cannot take part. The caller puts its name in front.
    #[error("{1}")]
    Input(usize, String),
    /// An option is wrong, or does not suit the inputs.
    #[error("{0}")]
    Usage(String),
    /// No layout stays within one of the verifier's limits.
    #[error(
        "the fused program needs {needed} {what}, and the kernel's limit is {limit}; split the \
         chain. Each member's share: {}",
        shares.iter().map(|(member, share)| format!("{member} {share}")).collect::<Vec<_>>().join(", ")
    )]
    Limit {
        /// What is counted.
        what: &'static str,
        /// How many the program needs.
        needed: usize,
        /// How many the kernel takes.
        limit: usize,
        /// Each member, with how many it needs alone.
        shares: Vec<(String, usize)>,
    },
    /// The result cannot be encoded.
    #[error(transparent)]
    Encoding(#[from] ebpf_ir::Error),
}

macro_rules! refuse {
    ($input:expr, $($message:tt)*) => { $crate::Error::Input($input, format!($($message)*)) };
}

macro_rules! usage {
    ($($message:tt)*) => { $crate::Error::Usage(format!($($message)*)) };
}

pub(crate) use {refuse, usage};

/// Names for a message.
pub(crate) fn list(names: impl IntoIterator<Item = impl Display>) -> String {
    let names: Vec<_> =
        names.into_iter().map(|name| printable(&name.to_string()).into_owned()).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=LISTED => names.join(", "),
        count => format!("{} and {} more", names[..LISTED].join(", "), count - LISTED),
    }
}

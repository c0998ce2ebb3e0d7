//! Why programs cannot be joined.

use std::fmt::Display;

use ebpf_ir::Remedy;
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
    /// One of those two, and the option that is the way out.
    #[error("{0}")]
    Remediable(Box<Error>, Remedy),
    /// The input at this position needs a choice that only the user can make.
    #[error("{1}")]
    Unsettled(usize, Unsettled),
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

impl Error {
    pub(crate) fn with(self, remedy: Remedy) -> Error {
        Error::Remediable(Box::new(self), remedy)
    }
}

/// Why programs are not joined until the user has made a choice.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unsettled {
    /// Each member had 33 tail calls to itself, and the fused program has 33 in all.
    #[error(
        "the members would share one budget of 33 tail calls, and it may run out: {}",
        list(calls.iter().map(|(member, calls)| match calls {
            Some(calls @ ..=33) => format!("{member} makes up to {calls}"),
            Some(_) => format!("{member} can use it all"),
            None => format!("{member} calls a slot whose program is not known"),
        }))
    )]
    TailCallBudget {
        /// Each member that makes tail calls, with the most that one run makes if that is known.
        calls: Vec<(String, Option<usize>)>,
    },
    /// A map has the name of one that is pinned by name, and its tools would find that one.
    #[error(
        "its map {name} is not the {name} of {pinned_by}, which is pinned and so keeps that name"
    )]
    PinnedNamesake {
        /// The name of both.
        name: String,
        /// The file that pins its map.
        pinned_by: String,
    },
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

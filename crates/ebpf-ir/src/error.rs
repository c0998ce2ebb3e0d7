//! Why a file cannot be read or written.

use thiserror::Error;

/// A fault in the input, worded so that the caller need only put the file's name in front.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The file does not begin with ELF's magic number.
    #[error(
        "not an ELF file; give an object built with `clang -target bpf -c`, or read it as bare bytecode"
    )]
    NotElf,
    /// What was to be bare bytecode begins with it.
    #[error("an ELF object, not bare bytecode")]
    NotBytecode,
    /// The file has no bytes.
    #[error("not an ELF file: it is empty; copy or build it again")]
    Empty,
    /// The file is in a format that is known, and is not code as a loader takes it.
    #[error("not eBPF code: {0}")]
    Foreign(crate::ForeignFormat),
    /// The file is ELF, for the machine with this number.
    #[error(
        "an ELF file for another machine (e_machine {0}), not eBPF; build it with `-target bpf`"
    )]
    OtherMachine(u16),
    /// A header points past the end of the file.
    #[error("the file is cut short: {0} lies past its end; copy or build it again")]
    Truncated(String),
    /// The symbol table was stripped.
    #[error(
        "the symbol table was stripped, and no loader can do without it; strip with `llvm-strip -g` only"
    )]
    NoSymbols,
    /// There is a `.maps` section and no BTF to describe it.
    #[error(
        "the maps in `.maps` are defined by BTF, which is missing or has no types; compile with `-g`"
    )]
    MapsNeedBtf,
    /// The file contradicts its format.
    #[error("the file is damaged: {0}; build it again")]
    Malformed(String),
    /// The file uses something that cannot be carried through.
    #[error("not supported: {0}")]
    Unsupported(String),
    /// The input is past one of the limits in [`crate::limits`].
    #[error("more than {limit} {what}, which is the limit; make the input smaller")]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// The most that is taken.
        limit: usize,
    },
    /// A function has more distant jump targets than 16-bit jumps can be chained to.
    #[error("a function is too long for 16-bit jumps; target Linux 6.6 or later, or split it")]
    JumpTooFar,
    /// What was written failed its audit. This is a bug in the writer.
    #[error("internal error, please report it: the output failed its audit: {0}")]
    Audit(String),
}

/// The result of reading or writing.
pub type Result<T> = std::result::Result<T, Error>;

macro_rules! malformed {
    ($($message:tt)*) => { $crate::Error::Malformed(format!($($message)*)) };
}
pub(crate) use malformed;

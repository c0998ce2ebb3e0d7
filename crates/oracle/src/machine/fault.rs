//! The ways in which a run can fail.

/// Something that a program may not do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Fault {
    #[error("r{0} is read before it is set")]
    UnsetRegister(u8),
    #[error("a stack byte is read before it is set")]
    UnsetStack,
    #[error("{size} bytes at {address:#x} are out of bounds")]
    OutOfBounds { address: u64, size: usize },
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("helper {0} is not modelled")]
    UnknownHelper(i32),
    #[error("the program does not end")]
    Endless,
    #[error("no program or map is called {0}")]
    UnknownName(String),
    #[error("instruction {0}: {1}")]
    At(usize, Box<Fault>),
}

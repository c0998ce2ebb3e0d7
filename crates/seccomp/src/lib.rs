//! Seccomp filters: reading them, fusing a stack into one, and proving two stacks equivalent.
//!
//! ```text
//! bytes -> Filter -> diagram of each -> diagram of the stack -> search code -> bytes -> proof
//!                                                            \-> general path -/
//! ```
//!
//! Use it through the crate `ebpf-opt`, whose interface is stable. A stack is always given oldest
//! filter first.

mod abi;
mod call;
mod describe;
mod emit;
mod encoding;
mod equiv;
mod error;
mod filter;
mod fuse;
mod insn;
pub mod limits;
mod listing;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod procfs;
mod switch;
mod symbolic;
mod verdict;

pub use abi::Abi;
pub use call::Call;
pub use describe::{AbiTable, CallRule, Description, Outcome, describe};
pub use encoding::Encoding;
pub use equiv::{Difference, Equivalence, equiv};
pub use error::{Error, Fault, ReadError};
pub use filter::{Filter, evaluate};
pub use fuse::{Method, Report, Warning, fuse};
pub use insn::Raw;
pub use listing::Line;
#[cfg(target_os = "linux")]
pub use process::{Capture, CapturedFilter, ProcessError, capture, confine};
pub use verdict::Verdict;

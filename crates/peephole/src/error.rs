//! How optimizing can go wrong.

use ebpf_ir::setting::SettingError;
use thiserror::Error;

/// Why an object was not optimized.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("there is no pass {name:?}; the passes are {}", crate::passes().map(|pass| pass.name).collect::<Vec<_>>().join(", "))]
    UnknownPass { name: String },
    #[error("there is no function {0:?} to keep")]
    UnknownFunction(String),
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error(
        "the variable {0:?} is not read-only, so it cannot be frozen; declare it `const volatile`"
    )]
    WritableVariable(String),
    #[error(
        "internal error, please report it: {passes} broke {function:?}: {fault}; skip that to go on without"
    )]
    Broken { passes: String, function: String, fault: String },
}

//! Reading objects, and finding programs in them.

use ebpf_ir::{FuncId, Object};
use ebpf_opt_seccomp::Filter;

use crate::{Error, ErrorKind, ProgramType, Result};

/// The largest input that is taken.
pub const MAX_INPUT_BYTES: usize = ebpf_ir::limits::FILE_BYTES;

/// How many names an error lists.
const LISTED: usize = 20;

/// Reads the ELF object that is the input at `position`.
pub(crate) fn read(bytes: &[u8], position: usize) -> Result<Object> {
    Object::read(bytes).map_err(|error| match error {
        ebpf_ir::Error::NotElf if is_filter(bytes) => {
            Error::in_input(position)("a seccomp filter, not an eBPF object")
                .with(crate::Remedy::TreatAsFilter)
        }
        _ => Error::in_input(position)(error),
    })
}

/// Whether these bytes, which are not an object, were meant for [`seccomp`](crate::seccomp).
fn is_filter(bytes: &[u8]) -> bool {
    Filter::read(bytes).is_ok()
}

pub(crate) fn read_raw(code: &[u8], program_type: ProgramType) -> Result<Object> {
    Object::read_raw(code, program_type.0).map_err(Error::in_input(0))
}

/// The function called `name`, or an error that lists the programs.
pub(crate) fn function(object: &Object, name: &str) -> Result<FuncId> {
    object.function_named(name).ok_or_else(|| {
        let programs = list(object.programs().map(|id| object.function_name(id)));
        Error::new(ErrorKind::Usage, format!("no program is called {name:?}; it has {programs}"))
    })
}

/// Names for a message.
pub(crate) fn list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> =
        names.into_iter().map(|name| crate::printable(name.as_ref()).into_owned()).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=LISTED => names.join(", "),
        count => format!("{} and {} more", names[..LISTED].join(", "), count - LISTED),
    }
}

//! Which functions each program takes with it.

use ebpf_ir::index::Calls;
use ebpf_ir::{FuncId, Object};

use crate::{Error, ErrorKind, Result};

/// The most slots that an object's programs may have together, each with the functions that it
/// calls. Programs can share functions, so the size of the file is no bound.
const MAX_PROGRAM_SLOTS: usize = 64 << 20;

/// A program, and all that it leads to.
pub(crate) struct Program {
    pub id: FuncId,
    /// Each comes after its callees, unless they call it back.
    pub functions: Vec<FuncId>,
    pub slots: usize,
}

pub(crate) fn programs(object: &Object) -> Result<Vec<Program>> {
    let calls = Calls::new(object);
    let mut total = 0;
    let program = |id| {
        let functions = calls.reached_from(id);
        let slots = functions.iter().map(|&id| object.functions[id].code.slots.len()).sum();
        total += slots;
        if total > MAX_PROGRAM_SLOTS {
            let message = format!(
                "more than {MAX_PROGRAM_SLOTS} slots in all programs, each counted with the \
                     functions that it calls, which is the limit; split the input"
            );
            return Err(Error::new(ErrorKind::Input, message));
        }
        Ok(Program { id, functions, slots })
    };
    object.programs().map(program).collect()
}

//! Removes the static functions that are no longer called.

use std::collections::{BTreeSet, HashSet};

use ebpf_ir::{FuncId, Object};

/// The static subprograms that only code refers to, and that the user did not ask to keep.
pub(crate) fn removable_functions(object: &Object, keep: &HashSet<FuncId>) -> BTreeSet<FuncId> {
    let pointers = object.sections.values().flat_map(|section| section.relocs());
    let pointed_to: HashSet<FuncId> =
        pointers.filter_map(|pointer| object.pointed_function(pointer.target)).collect();
    let is_removable = |id: &FuncId| {
        object.is_static(*id)
            && !object.is_program(*id)
            && !object.functions[*id].pinned
            && !keep.contains(id)
            && !pointed_to.contains(id)
    };
    object
        .functions
        .values()
        .flat_map(|function| function.code.referenced_functions())
        .filter(is_removable)
        .collect()
}

/// Removes the removable functions that no other function leads to. The verifier rejects an uncalled one.
pub(crate) fn remove_uncalled(object: &mut Object, removable: &BTreeSet<FuncId>) {
    let mut pending: Vec<FuncId> =
        object.functions.iter().map(|(id, _)| id).filter(|id| !removable.contains(id)).collect();
    let mut uncalled = removable.clone();
    while let Some(id) = pending.pop() {
        pending.extend(
            object.functions[id]
                .code
                .referenced_functions()
                .filter(|callee| uncalled.remove(callee)),
        );
    }
    uncalled.into_iter().for_each(|id| _ = object.functions.remove(id));
}

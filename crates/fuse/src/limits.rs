//! What a program needs of the things that the verifier rations.

use std::collections::HashSet;

use ebpf_ir::analysis::{MAX_FRAMES, STACK_BYTES, Stacks, TAIL_CALLER_BYTES};
use ebpf_ir::{FuncId, Object};

/// One limit, and how much of it a program takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub what: &'static str,
    pub amount: usize,
    pub limit: usize,
}

/// So many of the first [`needs`] are those of frames.
pub(crate) const FRAME_NEEDS: usize = 3;

pub(crate) fn needs(stacks: &mut Stacks, object: &Object, id: FuncId) -> [Need; 6] {
    let stack = stacks.of(object, id);
    let functions = object.reachable_functions(id);
    let slots = || functions.iter().flat_map(|&id| &object.functions[id].code.slots);
    let maps: HashSet<_> = slots().filter_map(|slot| stacks.globals.maps.loaded_by(slot)).collect();
    let need = |what, amount, limit| Need { what, amount, limit };
    let tail_callers = stack.before_tail_call.map_or(0, |bytes| stack.frame + bytes);
    [
        need("bytes of stack", stack.frame + stack.callees, STACK_BYTES),
        need("bytes of stack above a subprogram's tail call", tail_callers, TAIL_CALLER_BYTES),
        need("nested calls", stack.depth, MAX_FRAMES),
        need("maps", maps.len(), 64),
        need("functions", functions.len(), 256),
        need("instructions", slots().count(), 1_000_000),
    ]
}

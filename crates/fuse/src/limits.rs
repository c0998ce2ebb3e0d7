//! What a program needs of the things that the verifier rations.

use std::collections::{HashMap, HashSet};

use ebpf_ir::analysis::{Environment, Globals, stack_depth};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{FuncId, KernelVersion, Object, Place, Reloc, Target};

/// The frames that call a function with a tail call must stay below 256 bytes.
pub(crate) const TAIL_CALLER_BYTES: usize = 255;
pub(crate) const STACK_BYTES: usize = 512;
const CALL_DEPTH: usize = 8;

/// What a function needs, with all that it calls.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stack {
    /// Its own frame, rounded as the kernel does.
    pub frame: usize,
    /// The most that its callees add.
    pub callees: usize,
    /// The most that its callees put between it and a callee that makes a tail call.
    pub before_tail_call: Option<usize>,
    pub tail_calls: bool,
    depth: usize,
}

/// One limit, and how much of it a program takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub what: &'static str,
    pub amount: usize,
    pub limit: usize,
}

/// Measures functions, and remembers those that it has seen.
pub(crate) struct ResourceUse<'a> {
    globals: &'a Globals,
    target: Target,
    stacks: HashMap<FuncId, Stack>,
}

impl<'a> ResourceUse<'a> {
    pub fn new(globals: &'a Globals, target: Target) -> ResourceUse<'a> {
        ResourceUse { globals, target, stacks: HashMap::new() }
    }

    /// The bytes that the kernel counts for a frame.
    pub fn round(&self, bytes: usize) -> usize {
        match self.target.kernel >= KernelVersion::new(6, 9) {
            true => bytes.next_multiple_of(16),
            false => bytes.max(1).next_multiple_of(32),
        }
    }

    /// To be called when a function has changed.
    pub fn forget(&mut self, id: FuncId) {
        self.stacks.remove(&id);
    }

    pub fn stack(&mut self, object: &Object, id: FuncId) -> Stack {
        self.stack_within(object, id, 4 * CALL_DEPTH)
    }

    fn stack_within(&mut self, object: &Object, id: FuncId, levels: usize) -> Stack {
        if let Some(&known) = self.stacks.get(&id) {
            return known;
        }
        let function = &object.functions[id];
        let env = Environment::new(object, self.globals, id, self.target);
        let direct = || {
            let accesses =
                function.code.slots.iter().filter(|slot| slot.raw.dst == 10 || slot.raw.src == 10);
            accesses.map(|slot| slot.raw.offset.min(0).unsigned_abs().into()).max().unwrap_or(0)
        };
        let frame =
            self.round(function.lift().map_or_else(|_| direct(), |cfg| stack_depth(&cfg, &env)));
        let tail_calls = function.code.calls_helper(TAIL_CALL);
        let mut stack = Stack { frame, tail_calls, depth: 1, ..Stack::default() };
        // Recursion ends at this entry.
        self.stacks.insert(id, stack);
        for callee in function.code.referenced_functions().filter(|_| levels > 0) {
            let callee = self.stack_within(object, callee, levels - 1);
            stack.callees = stack.callees.max(callee.frame + callee.callees);
            stack.before_tail_call = stack.before_tail_call.max(callee.above_tail_call());
            stack.depth = stack.depth.max(callee.depth + 1);
        }
        self.stacks.insert(id, stack);
        stack
    }

    pub fn needs(&mut self, object: &Object, id: FuncId) -> [Need; 6] {
        let stack = self.stack(object, id);
        let functions = object.reachable_functions(id);
        let slots = || functions.iter().flat_map(|&id| &object.functions[id].code.slots);
        let need = |what, amount, limit| Need { what, amount, limit };
        let tail_callers = stack.before_tail_call.map_or(0, |bytes| stack.frame + bytes);
        [
            need("bytes of stack", stack.frame + stack.callees, STACK_BYTES),
            need("bytes of stack above a subprogram's tail call", tail_callers, TAIL_CALLER_BYTES),
            need("nested calls", stack.depth, CALL_DEPTH),
            need("maps", count_maps(object, &functions), 64),
            need("functions", functions.len(), 256),
            need("instructions", slots().count(), 1_000_000),
        ]
    }
}

impl Stack {
    /// The bytes of its frames that lie above a tail call, when something else calls it.
    pub fn above_tail_call(&self) -> Option<usize> {
        self.before_tail_call.map(|bytes| self.frame + bytes).or(self.tail_calls.then_some(0))
    }
}

/// A section of variables is one map, and so are all values of the kernel's configuration.
fn count_maps(object: &Object, functions: &[FuncId]) -> usize {
    let mut maps = HashSet::new();
    let mut externs = HashSet::new();
    for slot in functions.iter().flat_map(|&id| &object.functions[id].code.slots) {
        let Some(Reloc::Symbol { symbol, .. }) = slot.reloc else { continue };
        match object.symbols[symbol].place {
            Place::Section { section, offset } => {
                let home = &object.sections[section];
                let holds_maps = home.name == ".maps" || home.holds_legacy_maps();
                maps.insert((
                    section,
                    holds_maps.then_some(offset.wrapping_add(slot.raw.imm as u64)),
                ));
            }
            _ => _ = externs.insert(object.symbol_name(symbol).as_bytes()),
        }
    }
    let reads_kconfig = object.btf.as_ref().filter(|_| !externs.is_empty()).is_some_and(|btf| {
        let values = btf.section_variables(".kconfig");
        values.iter().any(|value| externs.contains(btf.bytes(btf[value.variable].name)))
    });
    maps.len() + usize::from(reads_kconfig)
}

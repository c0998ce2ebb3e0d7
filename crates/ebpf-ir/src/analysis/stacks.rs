//! The stack that chains of calls use.

use std::collections::HashMap;

use super::{Environment, Globals, stack_depth};
use crate::helpers::TAIL_CALL;
use crate::index::callees_first;
use crate::series::Series;
use crate::{FuncId, Object, Target};

/// The most bytes that the frames of one chain of calls may count for.
pub const STACK_BYTES: usize = 512;
/// The most that the frames above a function with a tail call may count for.
pub const TAIL_CALLER_BYTES: usize = 255;
/// The most frames in one chain.
pub const MAX_FRAMES: usize = 8;

/// What a function needs, with all that it calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stack {
    /// Its own frame, rounded as the kernel does.
    pub frame: usize,
    /// The most that its callees add.
    pub callees: usize,
    /// The most that its callees put between it and a callee that makes a tail call.
    pub before_tail_call: Option<usize>,
    /// Whether it makes a tail call itself.
    pub tail_calls: bool,
    /// The frames of its longest chain.
    pub depth: usize,
    /// The bytes of its deepest chain, before the kernel rounds each frame up.
    pub used: usize,
}

impl Stack {
    /// The bytes of its frames that lie above a tail call, when something else calls it.
    pub fn above_tail_call(&self) -> Option<usize> {
        self.before_tail_call.map(|bytes| self.frame + bytes).or(self.tail_calls.then_some(0))
    }
}

/// Measures functions, and remembers those that it has seen.
pub struct Stacks<'a> {
    /// The facts about their object.
    pub globals: &'a Globals,
    target: Target,
    known: HashMap<FuncId, Stack>,
}

impl<'a> Stacks<'a> {
    /// For functions of the object that `globals` describes.
    pub fn new(globals: &'a Globals, target: Target) -> Stacks<'a> {
        Stacks { globals, target, known: HashMap::new() }
    }

    /// The bytes that the target's kernel counts for a frame.
    pub fn round(&self, bytes: usize) -> usize {
        Series::first_release(self.target.kernel).counted_frame(bytes)
    }

    /// To be called when a function, or one that it calls, has changed.
    pub fn forget(&mut self, id: FuncId) {
        self.known.remove(&id);
    }

    /// What `root` needs. A callback that leads back to its caller is a timer's, and adds nothing.
    pub fn of(&mut self, object: &Object, root: FuncId) -> Stack {
        if !self.known.contains_key(&root) {
            let is_new = |id: &FuncId| !self.known.contains_key(id);
            let callees = |id| object.functions[id].code.referenced_functions().filter(is_new);
            for id in callees_first(root, callees) {
                self.known.insert(id, self.measure(object, id));
            }
        }
        self.known[&root]
    }

    fn measure(&self, object: &Object, id: FuncId) -> Stack {
        let code = &object.functions[id].code;
        // Of code that is not understood, only the accesses through `r10` itself can be counted.
        let direct = || {
            let accesses = code.slots.iter().filter(|it| it.raw.dst == 10 || it.raw.src == 10);
            accesses.map(|slot| slot.raw.offset.min(0).unsigned_abs().into()).max().unwrap_or(0)
        };
        let env = Environment::new(object, self.globals, id, self.target);
        let own =
            object.functions[id].lift().map_or_else(|_| direct(), |cfg| stack_depth(&cfg, &env));
        let (frame, tail_calls) = (self.round(own), code.calls_helper(TAIL_CALL));
        let mut stack = Stack { frame, tail_calls, depth: 1, used: own, ..Stack::default() };
        for callee in code.referenced_functions().filter_map(|id| self.known.get(&id)) {
            stack.callees = stack.callees.max(callee.frame + callee.callees);
            stack.before_tail_call = stack.before_tail_call.max(callee.above_tail_call());
            stack.depth = stack.depth.max(callee.depth + 1);
            stack.used = stack.used.max(own + callee.used);
        }
        stack
    }
}

//! Inlines static functions. One that the compiler left may be a target of `freplace` or `fentry`, or a
//! stub that a loader replaces, so the default level does not.
//!
//! For size, a call goes only where that takes no more slots. For time, it goes wherever its caller
//! stays of a size that kernels translate without strain.

use std::collections::{BTreeSet, HashMap, HashSet};

use ebpf_ir::analysis::Globals;
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{FuncId, Object, Reloc};

use crate::Options;
use crate::fuel::Fuel;
use crate::inlining::{self, Call, Rules};
use crate::signatures::Signatures;

/// A body of up to this many slots, exit included, is no larger than the call and the moves around it.
const TINY_SLOTS: usize = 2;
/// Beside a body of more slots than this, a call costs too little to make a second copy for.
const SMALL_SLOTS: usize = 200;
/// No caller grows beyond this, which keeps its jumps short.
const CALLER_SLOTS: usize = 16_000;

pub(crate) struct Inliner<'a> {
    pub globals: &'a Globals,
    pub options: &'a Options,
    pub signatures: &'a Signatures,
    pub fuel: &'a Fuel,
    /// Whether to inline for time, and not for size.
    pub is_eager: bool,
}

impl Inliner<'_> {
    /// Returns each call that went, as its caller and its callee.
    pub fn run(
        &self,
        object: &mut Object,
        removable: &BTreeSet<FuncId>,
        leave: &HashSet<FuncId>,
    ) -> Vec<(FuncId, FuncId)> {
        let mut references = HashMap::<FuncId, usize>::new();
        for slot in object.functions.values().flat_map(|function| &function.code.slots) {
            if let Some(Reloc::Function(id)) = slot.reloc {
                *references.entry(id).or_default() += 1;
            }
        }
        let is_cheap = |id: &FuncId| {
            let code = &object.functions[*id].code;
            let is_leaf =
                code.referenced_functions().next().is_none() && !code.calls_helper(TAIL_CALL);
            let is_small = references[id] == 1 || code.slots.len() <= TINY_SLOTS;
            self.is_eager || is_leaf && is_small
        };
        let called = removable.iter().copied().filter(|id| references.contains_key(id));
        let callees = called.filter(is_cheap).collect();
        let mut added = HashMap::<FuncId, usize>::new();
        let mut choose = |object: &Object, call: &Call| {
            let [caller, callee] =
                [call.caller, call.callee].map(|id| object.functions[id].code.slots.len());
            let added = added.entry(call.caller).or_default();
            let pays = match self.is_eager {
                true => {
                    (callee <= SMALL_SLOTS || references[&call.callee] == 1)
                        && caller + *added + callee <= CALLER_SLOTS
                }
                // A frame that is used again may need stores that clear it.
                false => {
                    call.parked == 0
                        && (call.growth == 0
                            || object.is_program(call.caller) && !call.in_loop && *added == 0)
                }
            };
            *added += if pays { callee } else { 0 };
            pays && self.fuel.take()
        };
        let rules = Rules { target: self.options.target, overlays: false, is_boundless: false };
        let inliner =
            inlining::Inliner { globals: self.globals, signatures: self.signatures, rules };
        let calls = inliner.run(object, &callees, leave, &mut choose);
        calls.iter().map(|call| (call.caller, call.callee)).collect()
    }
}

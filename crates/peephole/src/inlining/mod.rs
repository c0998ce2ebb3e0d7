//! Replaces calls of static functions by their bodies. Whoever asks chooses the calls.
//!
//! The callee's `r6` to `r9` move to ones that are free at the call; if there are too few, the caller's
//! wait on the stack. Its frame goes above or below the caller's, and callees of one caller share that room.
//!
//! A function stays if it calls itself, records the stack, or has a `may_goto` or a `bpf_fastcall`. One
//! with a tail call or a packet load is inlined only where its result is returned at once.

mod body;
mod caller;

use std::collections::{BTreeSet, HashMap, HashSet};

pub use caller::{Call, Rules};
use ebpf_ir::analysis::{Environment, Globals, STACK_BYTES, Stacks, TAIL_CALLER_BYTES};
use ebpf_ir::index::Calls;
use ebpf_ir::{FuncId, Object, RegSet, Reloc, Slot};

use self::body::Body;
use crate::signatures::Signatures;
use crate::uncalled;

/// Inlines the calls that `choose` takes, callees first, and removes the functions that are no longer
/// called. Returns the calls that went. No chain of calls comes to need more stack than kernels allow.
pub fn inline_calls(
    object: &mut Object,
    rules: Rules,
    mut choose: impl FnMut(&Call) -> bool,
) -> Vec<Call> {
    let (globals, mut signatures) = (Globals::new(object), Signatures::new(object));
    signatures.refine(object, &globals, rules.target, RegSet::EMPTY);
    let removable = uncalled::removable_functions(object, &HashSet::new());
    let inliner = Inliner { globals: &globals, signatures: &signatures, rules };
    let calls = inliner.run(object, &removable, &HashSet::new(), &mut |_, call| choose(call));
    uncalled::remove_uncalled(object, &removable);
    calls
}

pub(crate) struct Inliner<'a> {
    pub globals: &'a Globals,
    pub signatures: &'a Signatures,
    pub rules: Rules,
}

impl Inliner<'_> {
    /// Inlines `callees` into all functions but those of `leave`.
    pub fn run(
        &self,
        object: &mut Object,
        callees: &BTreeSet<FuncId>,
        leave: &HashSet<FuncId>,
        choose: &mut dyn FnMut(&Object, &Call) -> bool,
    ) -> Vec<Call> {
        let (calls, mut seen) = (Calls::new(object), HashSet::new());
        let roots =
            object.functions.iter().map(|(id, _)| id).filter(|&id| calls.callers(id).is_empty());
        let reached = Vec::from_iter(roots.map(|root| (root, calls.reached_from(root))));
        let (mut bodies, mut inlined) = (HashMap::new(), Vec::new());
        for &id in reached.iter().flat_map(|it| &it.1).filter(|&&id| seen.insert(id)) {
            if !leave.contains(&id) && calls.callees(id).iter().any(|id| bodies.contains_key(id)) {
                let roots =
                    Vec::from_iter(reached.iter().filter(|it| it.1.contains(&id)).map(|it| it.0));
                inlined.extend(self.inline_into(object, id, &roots, &bodies, choose));
            }
            if callees.contains(&id)
                && let Ok(cfg) = self.signatures.lift(object, id)
            {
                let env = Environment::new(object, self.globals, id, self.rules.target);
                bodies.extend(Body::new(object, id, cfg, &env).map(|body| (id, body)));
            }
        }
        inlined
    }

    fn inline_into(
        &self,
        object: &mut Object,
        id: FuncId,
        roots: &[FuncId],
        bodies: &HashMap<FuncId, Body>,
        choose: &mut dyn FnMut(&Object, &Call) -> bool,
    ) -> Vec<Call> {
        let Ok(cfg) = self.signatures.lift(object, id) else { return Vec::new() };
        let env = Environment::new(object, self.globals, id, self.rules.target);
        let mut excess_before = None;
        // A deeper frame counts against the calls that stay, so the second try takes only what needs none.
        for may_deepen in [roots.iter().all(|&root| is_whole(object, root)), false] {
            let choose = |call: &Call| (may_deepen || call.growth == 0) && choose(object, call);
            let inlined = caller::inline((id, cfg.clone()), &env, bodies, self.rules, choose);
            let Some((Ok(code), calls)) = inlined.map(|(cfg, calls)| (cfg.lower(), calls)) else {
                break;
            };
            if self.rules.is_boundless || calls.iter().all(|call| call.growth == 0) {
                object.functions[id].code = code;
                return calls;
            }
            let before = excess_before.get_or_insert_with(|| self.excess(object, roots));
            let original = std::mem::replace(&mut object.functions[id].code, code);
            if self
                .excess(object, roots)
                .iter()
                .zip(&*before)
                .all(|(after, before)| after <= before)
            {
                return calls;
            }
            object.functions[id].code = original;
        }
        Vec::new()
    }

    /// The bytes by which each root passes each limit of the stack.
    fn excess(&self, object: &Object, roots: &[FuncId]) -> Vec<usize> {
        let mut stacks = Stacks::new(self.globals, self.rules.target);
        let excess = |&root: &FuncId| {
            let stack = stacks.of(object, root);
            let above_tail_call = stack.above_tail_call().unwrap_or(0);
            [
                (stack.frame + stack.callees).saturating_sub(STACK_BYTES),
                above_tail_call.saturating_sub(TAIL_CALLER_BYTES),
            ]
        };
        roots.iter().flat_map(excess).collect()
    }
}

/// Whether `root` is a program, and no linker adds a function to its chains of calls.
fn is_whole(object: &Object, root: FuncId) -> bool {
    let is_kfunc = |name: &str| {
        let Some(btf) = &object.btf else { return false };
        btf.section_variables(".ksyms").iter().any(|entry| btf.name(entry.variable) == name)
    };
    let calls_out = |slot: &Slot| matches!(slot.reloc, Some(Reloc::Symbol { symbol, .. }) if !slot.raw.is_wide() && !is_kfunc(object.symbol_name(symbol)));
    let mut reached = object.reachable_functions(root).into_iter();
    object.is_program(root)
        && !reached.any(|id| object.functions[id].code.slots.iter().any(calls_out))
}

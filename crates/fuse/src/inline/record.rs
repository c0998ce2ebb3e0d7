//! The account of which tail calls became jumps, and why the others did not.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{FuncId, Object, SymbolId, Warning, WarningKind};

use super::graph::{Caller, Callers, Region};
use super::limit::MAX_CALLS;
use super::sites::Site;
use crate::error::list;
use crate::report::{FrozenSlot, InlinedFunction, KeptCall, TailCalls};

/// What was inlined.
pub(crate) struct Outcome {
    pub report: TailCalls,
    /// For each program, itself and the programs whose code it now runs.
    parts: HashMap<FuncId, Vec<FuncId>>,
}

impl Outcome {
    pub fn parts(&self, program: FuncId) -> Vec<FuncId> {
        self.parts.get(&program).cloned().unwrap_or(vec![program])
    }
}

#[derive(Default)]
pub(super) struct Record {
    regions: HashMap<FuncId, Vec<FuncId>>,
    frozen: BTreeMap<(SymbolId, u32), Option<FuncId>>,
    kept: BTreeSet<KeptCall>,
    inlined: Vec<InlinedFunction>,
    /// The functions in which a cycle of calls became a loop.
    looping: Vec<FuncId>,
    /// Those in which a call to an unknown slot can follow a jump.
    undercounted: BTreeSet<FuncId>,
}

impl Record {
    /// Starts with the calls of the functions that are not understood.
    pub fn new(object: &Object, callers: &Callers) -> Record {
        let opaque = object.functions.iter().filter(|(id, function)| {
            !callers.contains_key(id) && function.code.calls_helper(TAIL_CALL)
        });
        let kept = opaque.filter_map(|(id, function)| {
            let reason = function.lift().err()?.to_string();
            Some(KeptCall { function: object.function_name(id).into_owned(), map: None, reason })
        });
        Record { kept: kept.collect(), ..Record::default() }
    }

    pub fn keep_all(&mut self, object: &Object, function: FuncId, caller: &Caller, reason: &str) {
        for site in &caller.sites {
            let is_unknown = site.is_open && site.hits.is_empty();
            self.keep(object, function, site, (!is_unknown).then(|| reason.to_owned()));
        }
    }

    /// Without a `reason`, the call stays for its unknown slots.
    fn keep(&mut self, object: &Object, function: FuncId, site: &Site, reason: Option<String>) {
        let unknown = || match (site.array, site.index) {
            (None, _) => "it is not always the same array".to_owned(),
            (_, Some(index)) => format!("slot {index} is not known, and a loader may fill it"),
            _ => "it can reach slots that are not known, and a loader may fill them".to_owned(),
        };
        self.kept.insert(KeptCall {
            function: object.function_name(function).into_owned(),
            map: site.array.map(|array| object.symbol_name(array).to_owned()),
            reason: reason.unwrap_or_else(unknown),
        });
    }

    /// `why` says what keeps a call to a target real, or one to an empty slot.
    pub fn add(
        &mut self,
        object: &Object,
        region: &Region,
        callers: &Callers,
        why: impl Fn(Option<FuncId>) -> String,
    ) {
        let (entry, mut calls) = (region.functions[0], 0);
        for &function in &region.functions {
            for site in &callers[&function].sites {
                if region.exhausted.contains(&function) {
                    calls += 1;
                    continue;
                }
                let (inlined, real): (Vec<_>, Vec<_>) =
                    site.hits.iter().partition(|hit| region.targets.contains(&hit.1));
                let stays = region.keeps(site);
                calls += usize::from(!stays || !inlined.is_empty());
                let empty = site.index.filter(|_| !stays && inlined.is_empty());
                let slots = inlined.iter().map(|&(index, target)| (index, Some(target)));
                for (index, program) in slots.chain(empty.map(|index| (index, None))) {
                    self.frozen.extend(site.array.map(|array| ((array, index), program)));
                }
                if stays {
                    let target = real.first().map(|hit: &(u32, FuncId)| hit.1);
                    let reason = (target.is_some() || !site.is_open).then(|| why(target));
                    self.keep(object, function, site, reason);
                }
                self.undercounted.extend((site.is_open && function != entry).then_some(entry));
            }
        }
        if calls > 0 {
            let mut names =
                region.functions.iter().map(|&id| object.function_name(id).into_owned());
            let name = names.next().unwrap_or_default();
            let (targets, counts_calls) = (names.collect(), region.counts);
            self.inlined.push(InlinedFunction { name, targets, calls, counts_calls });
            self.looping.extend(region.has_cycle.then_some(entry));
            self.regions.insert(entry, region.functions.clone());
        }
    }

    pub fn finish(self, object: &Object, warnings: &mut Vec<Warning>) -> Outcome {
        let slot = |(&(array, index), target): (&(SymbolId, u32), &Option<FuncId>)| FrozenSlot {
            map: object.symbol_name(array).to_owned(),
            index,
            program: target.map(|id| object.function_name(id).into_owned()),
        };
        if !self.undercounted.is_empty() {
            warnings.push(WarningKind::TailCallBudget.saying(format!(
                "in {}, a call to an unknown slot can follow inlined calls. The kernel does not count those, so if a program there makes tail calls, a run can make more than {MAX_CALLS} in all",
                list(self.undercounted.iter().map(|&id| object.function_name(id))),
            )));
        }
        if !self.looping.is_empty() {
            warnings.push(WarningKind::TailCallLoop.saying(format!(
                "a cycle of tail calls became a loop in {}. The verifier walks it up to {MAX_CALLS} times, and only for a loader with CAP_PERFMON",
                list(self.looping.iter().map(|&id| object.function_name(id))),
            )));
        }
        let parts = |program: FuncId| {
            let functions = object.reachable_functions(program).into_iter();
            let regions = functions.filter_map(|id| self.regions.get(&id));
            let targets = regions.flat_map(|region| &region[1..]).copied();
            (program, [program].into_iter().chain(targets).collect())
        };
        Outcome {
            parts: object.programs().map(parts).collect(),
            report: TailCalls {
                frozen_slots: self.frozen.iter().map(slot).collect(),
                inlined: self.inlined,
                kept: self.kept.into_iter().collect(),
            },
        }
    }
}

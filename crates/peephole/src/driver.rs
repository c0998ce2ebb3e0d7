//! Optimizes an object: its functions in parallel, and then the calls between them.

use std::collections::{BTreeSet, HashSet};

use ebpf_ir::{FuncId, Object};

use crate::function::{Observer, Optimizer, Outcome};
use crate::passes::{Body, PASSES, inline};
use crate::report::Tally;
use crate::signatures::Signatures;
use crate::{Error, FunctionReport, Options, Report, freeze, parallel, uncalled};

/// Each round carries what is learnt of a function to its callers, and a kernel takes few levels of calls.
const MAX_ROUNDS: usize = 20;
/// Below this many slots, starting threads costs more than it saves.
const PARALLEL_SLOTS: usize = 2000;

/// Optimizes `object` in place. The result does not depend on the number of threads.
pub fn optimize(object: &mut Object, options: &Options) -> Result<Report, Error> {
    run(object, options, None)
}

/// Like [`optimize`], for a validator that wants to see each step.
pub fn optimize_observed(
    object: &mut Object,
    options: &Options,
    observer: Observer,
) -> Result<Report, Error> {
    run(object, options, Some(observer))
}

fn run(
    object: &mut Object,
    options: &Options,
    observer: Option<Observer>,
) -> Result<Report, Error> {
    let mut optimizer = Optimizer::new(object, options, observer)?;
    if let Some(name) = options.keep.iter().find(|name| object.function_named(name).is_none()) {
        return Err(Error::UnknownFunction(name.clone()));
    }
    let changed = freeze::freeze(object, &mut optimizer.globals, &options.set)?;
    let describe = |(id, function): (FuncId, &ebpf_ir::Function)| {
        let (name, slots_before) =
            (object.function_name(id).into_owned(), function.code.slots.len());
        FunctionReport { id, name, slots_before, slots_after: 0, kept: None }
    };
    let mut report = Report {
        changed,
        functions: object.functions.iter().map(describe).collect(),
        passes: Vec::new(),
    };
    let tally = optimizer.settle(object, &mut report)?;
    for function in &mut report.functions {
        function.slots_after =
            object.functions.get(function.id).map_or(0, |function| function.code.slots.len());
    }
    let passes =
        tally.0.into_iter().enumerate().filter(|(index, _)| optimizer.pipeline.is_enabled(*index));
    Ok(Report { passes: passes.map(|(_, pass)| pass).collect(), ..report })
}

impl Optimizer<'_> {
    fn settle(&self, object: &mut Object, report: &mut Report) -> Result<Tally, Error> {
        let named = |names: &[String]| -> HashSet<FuncId> {
            let names: HashSet<&String> = names.iter().collect();
            report
                .functions
                .iter()
                .filter(|function| names.contains(&function.name))
                .map(|function| function.id)
                .collect()
        };
        let (keep, leave) = (named(&self.options.keep), named(&self.options.leave));
        let inlining = PASSES.iter().position(|pass| matches!(pass.body, Body::Calls));
        let inlining = inlining.filter(|&pass| self.pipeline.is_enabled(pass));
        // As with blocks that are cut off, functions count for the pass that folds branches.
        let cutting =
            PASSES.iter().position(|pass| matches!(pass.body, Body::Forward(_))).unwrap_or(0);
        let removable = uncalled::removable_functions(object, &(&keep | &leave));
        let (mut tally, mut signatures) = (Tally::default(), Signatures::new(object));
        let mut pending: BTreeSet<FuncId> =
            report.functions.iter().map(|function| function.id).collect();
        for _ in 0..MAX_ROUNDS {
            pending.retain(|id| !leave.contains(id) && object.functions.get(*id).is_some());
            if pending.is_empty() {
                break;
            }
            for (id, outcome) in self.optimize_all(object, &signatures, &pending)? {
                match outcome {
                    Outcome::Unchanged => {}
                    Outcome::Kept(reason) => {
                        let index = report.functions.partition_point(|function| function.id < id);
                        report.functions[index].kept = Some(reason);
                    }
                    Outcome::Changed(code, work) => {
                        (object.functions[id].code, report.changed) = (code, true);
                        tally.add(&work);
                    }
                }
            }
            let slots = object.slots();
            uncalled::remove_uncalled(object, &removable);
            report.changed |= object.slots() < slots;
            tally.record(cutting, 0, slots, object.slots());
            let slots = object.slots();
            pending = signatures.refine(object, &self.globals, self.options.target);
            if let Some(pass) = inlining.filter(|_| pending.is_empty() && self.has_fuel()) {
                let inliner = inline::Inliner {
                    globals: &self.globals,
                    options: self.options,
                    signatures: &signatures,
                };
                pending = inliner.run(object, &removable, &leave);
                uncalled::remove_uncalled(object, &removable);
                if !pending.is_empty() {
                    report.changed = true;
                    self.spend_fuel();
                }
                tally.record(pass, pending.len(), slots, object.slots());
            }
        }
        Ok(tally)
    }

    fn optimize_all(
        &self,
        object: &Object,
        signatures: &Signatures,
        functions: &BTreeSet<FuncId>,
    ) -> Result<Vec<(FuncId, Outcome)>, Error> {
        let size = |id: &FuncId| object.functions[*id].code.slots.len();
        let optimize = |id: FuncId| Ok((id, self.run(object, signatures, id)?));
        let mut functions = Vec::from_iter(functions.iter().copied());
        if self.options.fuel.is_some()
            || functions.len() == 1
            || functions.iter().map(size).sum::<usize>() < PARALLEL_SLOTS
        {
            return functions.into_iter().map(optimize).collect();
        }
        // The largest start first, so that none is left to finish alone.
        functions.sort_by_key(|id| std::cmp::Reverse(size(id)));
        let mut outcomes = parallel::map(&functions, |id| (id, optimize(id)));
        outcomes.sort_by_key(|outcome| outcome.0);
        outcomes.into_iter().map(|outcome| outcome.1).collect()
    }
}

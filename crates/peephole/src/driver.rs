//! Optimizes an object: its functions in parallel, and then the calls between them.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use ebpf_ir::analysis::{Environment, Globals, speculates};
use ebpf_ir::{Cfg, Code, FuncId, Object, Opaque};

use crate::passes::dead_code::MapReferences;
use crate::passes::{Body, PASSES, inline};
use crate::pipeline::Pipeline;
use crate::report::Tally;
use crate::signatures::Signatures;
use crate::unit::{Context, Unit};
use crate::{Error, FunctionReport, Options, Report, freeze, parallel};

/// Each round carries what is learnt of a function to its callers, and a kernel takes few levels of calls.
const MAX_ROUNDS: usize = 20;
/// Below this many slots, starting threads costs more than it saves.
const PARALLEL_SLOTS: usize = 2000;

/// One step that changed a function. Block ids mean the same on both sides.
pub struct Step<'a> {
    /// The function.
    pub function: FuncId,
    /// The passes that fired.
    pub passes: &'a [&'static str],
    /// What the function's surroundings were taken to be.
    pub environment: &'a Environment<'a>,
    /// The function before.
    pub before: &'a Cfg,
    /// The function after.
    pub after: &'a Cfg,
}

/// Is shown each step within a function, from any thread.
pub type Observer<'a> = &'a (dyn Fn(&Step) + Sync);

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

struct Driver<'a> {
    options: &'a Options,
    pipeline: Pipeline,
    globals: Globals,
    uses_arena: bool,
    observer: Option<Observer<'a>>,
    fuel: AtomicUsize,
}

enum Outcome {
    Kept(Opaque),
    Unchanged,
    Changed(Code, Tally),
}

fn run(
    object: &mut Object,
    options: &Options,
    observer: Option<Observer>,
) -> Result<Report, Error> {
    let pipeline = Pipeline::new(options)?;
    if let Some(name) = options.keep.iter().find(|name| object.function_named(name).is_none()) {
        return Err(Error::UnknownFunction(name.clone()));
    }
    let mut globals = Globals::new(object);
    let changed = freeze::freeze(object, &mut globals, &options.set)?;
    let driver = Driver {
        options,
        pipeline,
        globals,
        uses_arena: object
            .functions
            .values()
            .flat_map(|function| &function.code.slots)
            .any(|slot| slot.raw.is_cast()),
        observer,
        fuel: options.fuel.unwrap_or(usize::MAX).into(),
    };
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
    let tally = driver.settle(object, &mut report)?;
    for function in &mut report.functions {
        function.slots_after =
            object.functions.get(function.id).map_or(0, |function| function.code.slots.len());
    }
    let passes =
        tally.0.into_iter().enumerate().filter(|(index, _)| driver.pipeline.is_enabled(*index));
    Ok(Report { passes: passes.map(|(_, pass)| pass).collect(), ..report })
}

impl Driver<'_> {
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
        let removable = inline::removable_functions(object, &(&keep | &leave));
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
            inline::remove_uncalled(object, &removable);
            pending = signatures.refine(object, &self.globals, self.options.target);
            if let Some(pass) =
                inlining.filter(|_| pending.is_empty() && self.fuel.load(Ordering::Relaxed) > 0)
            {
                let inliner = inline::Inliner {
                    globals: &self.globals,
                    options: self.options,
                    signatures: &signatures,
                };
                pending = inliner.run(object, &removable, &leave);
                inline::remove_uncalled(object, &removable);
                report.changed |= !pending.is_empty();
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
        let optimize = |id: FuncId| Ok((id, self.optimize_function(object, signatures, id)?));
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

    fn optimize_function(
        &self,
        object: &Object,
        signatures: &Signatures,
        id: FuncId,
    ) -> Result<Outcome, Error> {
        let mut cfg = match signatures.lift(object, id) {
            Ok(cfg) => cfg,
            Err(reason) => return Ok(Outcome::Kept(reason)),
        };
        if self.fuel.load(Ordering::Relaxed) == 0 {
            return Ok(Outcome::Unchanged);
        }
        cfg.long_jumps |= self.options.target.has_isa_v4();
        let mut env = Environment::new(object, &self.globals, id, self.options.target);
        let mut unit = Unit::new(cfg, Context { env, level: self.options.level });
        env.speculates = speculates(unit.cfg(), unit.order(), &env);
        unit.cx.env = env;
        let maps = self.uses_arena.then(|| MapReferences::new(unit.cfg(), &unit.cx));
        let reads_unset = !unit.cfg().unset_reads().is_empty();
        let check = |passes: &[&str], cfg: &Cfg| {
            let unset = || cfg.unset_reads().pop().filter(|_| !reads_unset);
            let fault = cfg.check().err().map(|violation| violation.to_string());
            let fault = fault.or_else(|| {
                unset().map(|(block, op)| format!("`{op}` in {block} reads an unset register"))
            });
            let function = object.function_name(id).into_owned();
            fault.map_or(Ok(()), |fault| {
                Err(Error::Broken { passes: passes.join(", "), function, fault })
            })
        };
        let (mut tally, mut previous) =
            (Tally::default(), self.observer.map(|_| unit.cfg().clone()));
        let mut watcher = |passes: &[&'static str], after: &Cfg| {
            if self.options.check {
                check(passes, after)?;
            }
            if let (Some(observer), Some(before)) = (self.observer, &mut previous) {
                observer(&Step { function: id, passes, environment: &env, before, after });
                before.clone_from(after);
            }
            Ok(self.fuel.fetch_sub(1, Ordering::Relaxed) > 1)
        };
        self.pipeline.run(&mut unit, &mut tally, &mut watcher)?;
        // The last index may have gone, and with it the need for care.
        let carefree = Environment { speculates: false, ..env };
        let has_fuel = self.fuel.load(Ordering::Relaxed) > 0;
        if env.speculates && has_fuel && !speculates(unit.cfg(), unit.order(), &carefree) {
            unit = Unit::new(unit.cfg().clone(), Context { env: carefree, ..unit.cx });
            self.pipeline.run(&mut unit, &mut tally, &mut watcher)?;
        }
        if tally.rewrites() == 0 {
            return Ok(Outcome::Unchanged);
        }
        check(&["a pass"], unit.cfg())?;
        let old = &object.functions[id].code.slots;
        // Even unreachable code ties a program to its arena, by a reference of its own or a callee's.
        let keeps_arena = |code: &Code| {
            let callees = |code: &Code| BTreeSet::from_iter(code.referenced_functions());
            maps.as_ref().is_none_or(|maps| {
                MapReferences::new(unit.cfg(), &unit.cx).covers(maps)
                    && callees(code) == callees(&object.functions[id].code)
            })
        };
        let is_better = |code: &Code| {
            let instruction = |slot: &ebpf_ir::Slot| (slot.raw, slot.reloc);
            code.slots.len() <= old.len()
                && !code.slots.iter().map(instruction).eq(old.iter().map(instruction))
        };
        Ok(unit
            .cfg()
            .lower()
            .ok()
            .filter(is_better)
            .filter(keeps_arena)
            .map_or(Outcome::Unchanged, |code| Outcome::Changed(code, tally)))
    }
}

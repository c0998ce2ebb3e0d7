//! Optimizes one function: lifts it, runs the passes under watch, and keeps only what is better.

use std::collections::BTreeSet;

use ebpf_ir::analysis::{Environment, Globals};
use ebpf_ir::dataflow::Backward;
use ebpf_ir::series::Ability;
use ebpf_ir::{Code, FuncId, Object, Opaque, Reloc, Slot, Terminator};

use crate::fuel::Fuel;
use crate::landmarks::{Conventions, Landmarks};
use crate::map_references::MapReferences;
use crate::pipeline::{PassSet, Pipeline, Watcher};
use crate::signatures::Signatures;
use crate::tally::Tally;
use crate::unit::{Change, Context, Unit};
use crate::watch::{Observer, Watch};
use crate::{Error, Options};

pub(crate) enum Outcome {
    Kept(Opaque),
    Unchanged,
    Changed(Code, Tally),
}

/// What the functions of one object share.
pub(crate) struct Optimizer<'a> {
    pub options: &'a Options,
    pub enabled: PassSet,
    pub globals: Globals,
    pub uses_arena: bool,
    pub observer: Option<Observer<'a>>,
    pub conventions: Conventions,
    pub fuel: Fuel,
}

impl<'a> Optimizer<'a> {
    pub fn new(
        object: &Object,
        options: &'a Options,
        observer: Option<Observer<'a>>,
    ) -> Result<Optimizer<'a>, Error> {
        let mut slots = object.functions.values().flat_map(|function| &function.code.slots);
        Ok(Optimizer {
            options,
            enabled: PassSet::enabled_by(options)?,
            globals: Globals::new(object),
            uses_arena: slots.any(|slot| slot.raw.is_cast()),
            observer,
            conventions: Conventions::new(object),
            fuel: Fuel::new(options.fuel),
        })
    }

    pub fn run(
        &self,
        object: &Object,
        signatures: &Signatures,
        id: FuncId,
        skipped: PassSet,
    ) -> Result<Outcome, Error> {
        let mut cfg = match signatures.lift(object, id) {
            Ok(cfg) => cfg,
            Err(reason) => return Ok(Outcome::Kept(reason)),
        };
        if !self.fuel.is_left() {
            return Ok(Outcome::Unchanged);
        }
        cfg.long_jumps |= self.options.target.has(Ability::IsaV4);
        let env = Environment::new(object, &self.globals, id, self.options.target);
        let landmarks = Landmarks::freeze(&mut cfg, &self.conventions, &env, object.is_program(id));
        let cx = Context {
            env,
            level: self.options.level,
            fuel: &self.fuel,
            keeps_one_exit: landmarks.ends_in_only_exit,
        };
        let mut unit = Unit::new(cfg, cx);
        let maps = self.uses_arena.then(|| MapReferences::new(unit.cfg(), &unit.cx));
        let could_exit = can_always_exit(&unit);
        let mut watch = Watch::new(object, id, unit.cfg(), self.options.check, self.observer);
        let pipeline = Pipeline::new(PassSet(self.enabled.0 & !skipped.0));
        let tally =
            self.run_passes(&pipeline, &mut unit, &mut |passes, after| watch.step(passes, after))?;
        if tally.rewrites() == 0 {
            return Ok(Outcome::Unchanged);
        }
        watch.check(&["a pass"], unit.cfg())?;
        let mut is_recognised = true;
        unit.edit(|cfg, _| {
            is_recognised = landmarks.restore(cfg, &self.conventions);
            Change::Edges
        });
        // Newer kernels take some loops that never end, but only if the code has a way out.
        let keeps_exits = !could_exit || can_always_exit(&unit);
        let better = replacement(&unit, &object.functions[id].code, maps)
            // A loader would take a number that the passes happen to make for one of its placeholders.
            .filter(|code| {
                keeps_exits
                    && is_recognised
                    && code.slots_holding(&self.options.placeholders).is_empty()
            });
        if better.is_none() {
            self.fuel.refund(tally.rewrites());
        }
        Ok(better.map_or(Outcome::Unchanged, |code| Outcome::Changed(code, tally)))
    }

    fn run_passes(
        &self,
        pipeline: &Pipeline,
        unit: &mut Unit,
        watcher: Watcher,
    ) -> Result<Tally, Error> {
        let mut tally = Tally::default();
        pipeline.run(unit, &mut tally, watcher)?;
        if self.fuel.is_left() && unit.cx.env.is_too_careful(unit.cfg(), unit.order()) {
            *unit = Unit::new(unit.cfg().clone(), unit.cx);
            pipeline.run(unit, &mut tally, watcher)?;
        }
        Ok(tally)
    }
}

/// Whether some edges lead from each block to an `exit`.
fn can_always_exit(unit: &Unit) -> bool {
    let (cfg, order) = (unit.cfg(), unit.order());
    if !order.has_loops() {
        return true;
    }
    let exits = Backward::solve(cfg, order, |block, exits: &Backward<bool>| {
        cfg[block].terminator == Terminator::Exit || exits.after(cfg, block)
    });
    order.blocks().iter().all(|&block| exits[block])
}

/// The unit's code, if it is to take the place of `old`. `maps` is what `old` names, where there is an arena.
fn replacement(unit: &Unit, old: &Code, maps: Option<MapReferences>) -> Option<Code> {
    let new = unit.cfg().lower().ok()?;
    let instruction =
        |slot: &Slot| (slot.raw, slot.reloc.filter(|&reloc| reloc != Reloc::Placeholder));
    let is_better = new.slots.len() <= old.slots.len()
        && !new.slots.iter().map(instruction).eq(old.slots.iter().map(instruction));
    // Even unreachable code ties a program to its arena, by a reference of its own or a callee's.
    let callees = |code: &Code| BTreeSet::from_iter(code.referenced_functions());
    let keeps_arena = maps.is_none_or(|maps| {
        MapReferences::new(unit.cfg(), &unit.cx).covers(&maps) && callees(&new) == callees(old)
    });
    (is_better && keeps_arena).then_some(new)
}

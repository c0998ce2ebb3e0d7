//! Runs the passes across the seams of a joined function, ahead of all others.

use std::collections::BTreeSet;

use ebpf_ir::analysis::Environment;
use ebpf_ir::{Cfg, Code, FuncId, Object, Seams};

use crate::Error;
use crate::fuel::Fuel;
use crate::function::Optimizer;
use crate::landmarks::Landmarks;
use crate::passes::seams::reuse::{self, Reusable};
use crate::passes::seams::thread::{Findings, Threader};
use crate::passes::seams::{Step, Surroundings, dead_code, switch};
use crate::passes::{Body, PASSES};
use crate::pipeline::PassSet;
use crate::tally::Tally;
use crate::watch::Watch;

/// Each round makes something dead that kept a test of the next alive.
const ROUNDS: [Reusable; 5] = [
    Reusable::Numbers,
    Reusable::Numbers,
    Reusable::Pointers,
    Reusable::Nothing,
    Reusable::Nothing,
];

struct Steps<'a> {
    cfg: Cfg,
    enabled: PassSet,
    fuel: &'a Fuel,
    tally: Tally,
    watch: Watch<'a>,
}

impl Optimizer<'_> {
    /// The function's new code, if it has seams and a pass finds work there. It may be longer: a
    /// search takes more slots than a row of tests.
    pub fn run_across_seams(
        &self,
        object: &Object,
        id: FuncId,
        skipped: PassSet,
    ) -> Result<Option<(Code, Tally)>, Error> {
        let (function, enabled) = (&object.functions[id], PassSet(self.enabled.0 & !skipped.0));
        let is_on = || enabled.passes().any(|(_, pass)| pass.crosses_seams());
        let is_current = |seams: &Seams| seams.cfg.lower().is_ok_and(|code| code == function.code);
        let Some(seams) = function.seams.as_deref().filter(|seams| is_on() && is_current(seams))
        else {
            return Ok(None);
        };
        let mut cfg = seams.cfg.clone();
        let env = Environment::new(object, &self.globals, id, self.options.target);
        let mut landmarks =
            Landmarks::freeze(&mut cfg, &self.conventions, &env, object.is_program(id));
        // No loader knows where joined code ends.
        landmarks.ends_in_only_exit = false;
        let watch = Watch::new(object, id, &cfg, self.options.check, self.observer);
        let mut steps = Steps { cfg, enabled, fuel: &self.fuel, tally: Tally::default(), watch };
        steps.run_all(seams, &Surroundings::new(seams, &self.globals))?;
        let Steps { mut cfg, tally, watch, .. } = steps;
        if tally.rewrites() == 0 {
            return Ok(None);
        }
        watch.check(&["a pass across seams"], &cfg)?;
        let is_recognised = landmarks.restore(&mut cfg, &self.conventions);
        // Any reference of its own or a callee's may be what ties a program to its arena.
        let references = |code: &Code| {
            let symbols = code.referenced_symbols().filter(|it| !seams.arrays.contains(it));
            (BTreeSet::from_iter(symbols), BTreeSet::from_iter(code.referenced_functions()))
        };
        let code = cfg.lower().ok().filter(|code| {
            is_recognised
                && code.slots_holding(&self.options.placeholders).is_empty()
                && (!self.uses_arena || references(code) == references(&function.code))
        });
        if code.is_none() {
            self.fuel.refund(tally.rewrites());
        }
        Ok(code.map(|code| (code, tally)))
    }
}

impl Steps<'_> {
    fn run_all(&mut self, seams: &Seams, around: &Surroundings) -> Result<(), Error> {
        let mut threader = Threader::new(around);
        for reusable in ROUNDS {
            let Findings { repeats, shared_loads, has_changed } =
                self.run(Step::Tests, |cfg, fuel| threader.run(cfg, reusable, fuel))?;
            let has_reused = self.run(Step::Reuse, |cfg, fuel| reuse::apply(cfg, repeats, fuel))?;
            self.run(Step::DeadCode, |cfg, fuel| dead_code::run(cfg, around, &shared_loads, fuel))?;
            if !has_changed && !has_reused && reusable != Reusable::Numbers {
                break;
            }
        }
        self.run(Step::Branches, switch::straighten)?;
        if seams.speculating.is_empty() {
            self.run(Step::Search, switch::make_searches)?;
        }
        Ok(())
    }

    /// A pass that is switched off runs without fuel, as the next may need what it finds.
    fn run<T>(&mut self, step: Step, body: impl FnOnce(&mut Cfg, &Fuel) -> T) -> Result<T, Error> {
        let row = PASSES.iter().position(|pass| matches!(pass.body, Body::Seams(it) if it == step));
        let (row, slots) = (row.expect("each step has a row"), self.cfg.slots());
        let (result, rewrites) =
            self.fuel.lend(self.enabled.contains(row), |fuel| body(&mut self.cfg, fuel));
        self.tally.record(row, rewrites, slots, self.cfg.slots());
        if rewrites > 0 {
            self.watch.step(&[PASSES[row].name], &self.cfg)?;
        }
        Ok(result)
    }
}

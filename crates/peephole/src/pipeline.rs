//! Runs the passes over one function until none has anything left to do.

use ebpf_ir::Cfg;

use crate::passes::{Body, PASSES, Pass};
use crate::report::Tally;
use crate::unit::Unit;
use crate::{Error, Options, backward, forward};

/// Every rule lowers the cost or points one way, so this only bounds the time on awkward input.
const MAX_ROUNDS: usize = 64;

/// Passes that share a walk.
enum Stage {
    Forward(Vec<(usize, forward::Rule)>),
    Backward(Vec<(usize, backward::Rule)>),
    Whole(usize, fn(&mut Unit) -> usize),
}

/// The passes that are switched on.
pub(crate) struct Pipeline {
    enabled: Vec<bool>,
    /// Run until they settle.
    stages: Vec<Stage>,
    /// Run only then, as they hide facts from the others.
    late_stages: Vec<Stage>,
}

/// Is told of each step that changed the function, and says whether to go on.
pub(crate) type Watcher<'a> = &'a mut dyn FnMut(&[&'static str], &Cfg) -> Result<bool, Error>;

impl Pipeline {
    pub fn new(options: &Options) -> Result<Pipeline, Error> {
        let mut named = options.only.iter().flatten().chain(&options.skip);
        if let Some(name) = named.find(|name| PASSES.iter().all(|pass| pass.name != *name)) {
            return Err(Error::UnknownPass { name: name.clone() });
        }
        let is_enabled = |pass: &Pass| {
            let is_in = |names: &Vec<String>| names.iter().any(|name| name == pass.name);
            options.only.as_ref().is_none_or(is_in) && !is_in(&options.skip) && pass.suits(options)
        };
        let enabled = PASSES.iter().map(is_enabled).collect();
        let mut pipeline = Pipeline { enabled, stages: Vec::new(), late_stages: Vec::new() };
        for (index, pass) in PASSES.iter().enumerate().filter(|(_, pass)| is_enabled(pass)) {
            match (pass.body, pipeline.stages.last_mut()) {
                (Body::Forward(rule), Some(Stage::Forward(rules))) => rules.push((index, rule)),
                (Body::Forward(rule), _) => {
                    pipeline.stages.push(Stage::Forward(vec![(index, rule)]))
                }
                (Body::Backward(rule), Some(Stage::Backward(rules))) => rules.push((index, rule)),
                (Body::Backward(rule), _) => {
                    pipeline.stages.push(Stage::Backward(vec![(index, rule)]))
                }
                (Body::Whole(run), _) => pipeline.stages.push(Stage::Whole(index, run)),
                (Body::Late(run), _) => pipeline.late_stages.push(Stage::Whole(index, run)),
                (Body::Calls, _) => {}
            }
        }
        Ok(pipeline)
    }

    pub fn is_enabled(&self, pass: usize) -> bool {
        self.enabled[pass]
    }

    pub fn run(&self, unit: &mut Unit, tally: &mut Tally, watcher: Watcher) -> Result<(), Error> {
        // The stages go round until each has seen the function and left it alone.
        let (mut next, mut idle) = (0, 0);
        for _ in 0..MAX_ROUNDS * (self.stages.len() + 1) {
            let fired = if idle < self.stages.len() {
                next += 1;
                self.stages[(next - 1) % self.stages.len()].run(unit, tally)
            } else {
                let mut outcomes = self.late_stages.iter().map(|stage| stage.run(unit, tally));
                let Some(fired) = outcomes.find(|fired| !fired.is_empty()) else { break };
                next = 0;
                fired
            };
            idle = if fired.is_empty() { idle + 1 } else { 0 };
            if !fired.is_empty() && !watcher(&fired, unit.cfg())? {
                break;
            }
        }
        Ok(())
    }
}

impl Stage {
    /// Returns the passes that changed something.
    fn run(&self, unit: &mut Unit, total: &mut Tally) -> Vec<&'static str> {
        let (mut tally, before) = (Tally::default(), unit.cfg().slots());
        match self {
            Stage::Forward(rules) => forward::sweep(unit, rules, &mut tally),
            Stage::Backward(rules) => backward::sweep(unit, rules, &mut tally),
            Stage::Whole(pass, run) => tally.record(*pass, run(unit), 0, 0),
        }
        // Blocks that a stage cut off count for its first pass, which is the one that folds branches.
        if let Some(first) = tally.0.iter().position(|pass| pass.rewrites > 0) {
            let counted: isize = tally.0.iter().map(|pass| pass.slots_saved).sum();
            tally.0[first].slots_saved += before as isize - unit.cfg().slots() as isize - counted;
        }
        total.add(&tally);
        tally.0.iter().filter(|pass| pass.rewrites > 0).map(|pass| pass.name).collect()
    }
}

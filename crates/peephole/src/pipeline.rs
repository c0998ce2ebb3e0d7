//! Runs the passes over one function until none has anything left to do.

use ebpf_ir::Cfg;

use crate::passes::{Body, PASSES, Pass};
use crate::tally::Tally;
use crate::unit::{Change, Unit};
use crate::{Error, Options, backward, forward};

/// Every rule lowers the cost or points one way, so this only bounds the time on awkward input.
const MAX_ROUNDS: usize = 64;

/// A round that rewrites less than one slot in this many has left little for the next, so the late
/// passes need not wait for it.
const SETTLED_SLOTS: usize = 10;

/// Passes that share a walk.
enum Stage {
    Forward(Vec<(usize, forward::Rule)>),
    Backward(Vec<(usize, backward::Rule)>),
    Whole(usize, fn(&mut Unit) -> usize),
}

/// The passes that are switched on.
pub(crate) struct Pipeline {
    stages: Vec<Stage>,
    /// How many of the stages are not late.
    early: usize,
}

/// Is told of each step that changed the function.
pub(crate) type Watcher<'a> = &'a mut dyn FnMut(&[&'static str], &Cfg) -> Result<(), Error>;

/// Some of the passes, by their places in the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PassSet(pub u64);

impl PassSet {
    pub const ALL: PassSet = PassSet(u64::MAX);

    /// The passes that the options switch on.
    pub fn enabled_by(options: &Options) -> Result<PassSet, Error> {
        let mut named = options.only.iter().flatten().chain(&options.skip);
        if let Some(name) = named.find(|name| PASSES.iter().all(|pass| pass.name != *name)) {
            return Err(Error::UnknownPass { name: name.clone() });
        }
        let is_enabled = |pass: &Pass| {
            let is_in = |names: &Vec<String>| names.iter().any(|name| name == pass.name);
            options.only.as_ref().is_none_or(is_in) && !is_in(&options.skip) && pass.suits(options)
        };
        Ok(PassSet::of(|index| is_enabled(&PASSES[index])))
    }

    pub fn of(is_member: impl Fn(usize) -> bool) -> PassSet {
        PassSet((0..PASSES.len()).filter(|&index| is_member(index)).map(|index| 1 << index).sum())
    }

    pub fn contains(self, pass: usize) -> bool {
        self.0 >> pass & 1 == 1
    }

    pub fn passes(self) -> impl Iterator<Item = (usize, &'static Pass)> {
        PASSES.iter().enumerate().filter(move |(index, _)| self.contains(*index))
    }
}

impl Pipeline {
    pub fn new(enabled: PassSet) -> Pipeline {
        let mut pipeline = Pipeline { stages: Vec::new(), early: 0 };
        for (index, pass) in enabled.passes() {
            match (pass.body, pipeline.stages.last_mut()) {
                (Body::Forward(rule), Some(Stage::Forward(rules))) => rules.push((index, rule)),
                (Body::Forward(rule), _) => {
                    pipeline.stages.push(Stage::Forward(vec![(index, rule)]))
                }
                (Body::Backward(rule), Some(Stage::Backward(rules))) => rules.push((index, rule)),
                (Body::Backward(rule), _) => {
                    pipeline.stages.push(Stage::Backward(vec![(index, rule)]))
                }
                (Body::Whole(run) | Body::Late(run), _) => {
                    pipeline.stages.push(Stage::Whole(index, run))
                }
                (Body::Seams(_) | Body::Calls | Body::Replaces(_), _) => {}
            }
            if !matches!(pass.body, Body::Late(_) | Body::Calls | Body::Replaces(_)) {
                pipeline.early = pipeline.stages.len();
            }
        }
        pipeline
    }

    /// The stages go round until each has seen the function and left it alone.
    pub fn run(&self, unit: &mut Unit, tally: &mut Tally, watcher: Watcher) -> Result<(), Error> {
        let mut is_due = vec![true; self.stages.len()];
        for _ in 0..MAX_ROUNDS {
            let rewrites = tally.rewrites();
            for (index, stage) in self.stages.iter().enumerate() {
                if index == self.early
                    && (tally.rewrites() - rewrites) * SETTLED_SLOTS > unit.slots()
                {
                    break;
                }
                if !std::mem::take(&mut is_due[index]) {
                    continue;
                }
                let fired = stage.run(unit, tally);
                let change = unit.take_change();
                for (is_due, stage) in is_due.iter_mut().zip(&self.stages) {
                    *is_due |= stage.is_affected_by(change);
                }
                if !fired.is_empty() {
                    watcher(&fired, unit.cfg())?;
                }
                if !unit.cx.fuel.is_left() {
                    return Ok(());
                }
            }
            if !is_due.contains(&true) {
                break;
            }
        }
        Ok(())
    }
}

impl Stage {
    fn is_affected_by(&self, change: Change) -> bool {
        change > Change::Layout || change == Change::Layout && matches!(self, Stage::Whole(..))
    }

    /// Returns the passes that changed something.
    fn run(&self, unit: &mut Unit, total: &mut Tally) -> Vec<&'static str> {
        let (mut tally, before) = (Tally::default(), unit.slots());
        match self {
            Stage::Forward(rules) => forward::sweep(unit, rules, &mut tally),
            Stage::Backward(rules) => backward::sweep(unit, rules, &mut tally),
            Stage::Whole(pass, run) => tally.record(*pass, run(unit), 0, 0),
        }
        // Blocks that a stage cut off count for its first pass, which is the one that folds branches.
        if let Some(first) = tally.0.iter().position(|pass| pass.rewrites > 0) {
            let counted: isize = tally.0.iter().map(|pass| pass.slots_saved).sum();
            tally.0[first].slots_saved += before as isize - unit.slots() as isize - counted;
        }
        total.add(&tally);
        PASSES
            .iter()
            .zip(tally.0)
            .filter(|(_, work)| work.rewrites > 0)
            .map(|(pass, _)| pass.name)
            .collect()
    }
}

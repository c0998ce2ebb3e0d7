//! Validates each step that the passes take on a real object.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ebpf_ir::{Cfg, FuncId, Object};
use ebpf_opt_peephole::{Options, Step, optimize_observed};

use super::Trouble;
use crate::isa::listing;
use crate::smt::{Solver, Verdict};
use crate::validate::{Doubt, Translator, validate};

/// The number of changed blocks, by the verdict on the step that changed them.
pub type Blocks = BTreeMap<Verdict, usize>;

/// A step that was not proved.
#[allow(missing_docs)]
pub struct Unproved {
    pub function: String,
    pub passes: String,
    pub doubt: Doubt,
    /// The function before and after.
    pub listings: [String; 2],
}

/// Steps that follow one another, with one more version than there are steps.
struct History {
    versions: Vec<Cfg>,
    passes: Vec<String>,
}

fn record(histories: &mut Vec<History>, step: &Step) {
    // Inlining changes a function between steps.
    if histories.last().and_then(|history| history.versions.last()) != Some(step.before) {
        histories.push(History { versions: vec![step.before.clone()], passes: Vec::new() });
    }
    let history = histories.last_mut().expect("there is one now");
    history.versions.push(step.after.clone());
    history.passes.push(step.passes.join("+"));
}

fn changed_blocks(before: &Cfg, after: &Cfg) -> usize {
    let new: BTreeMap<_, _> = after.blocks().collect();
    before.blocks().filter(|(id, block)| new.get(id) != Some(block)).count()
}

/// Optimizes an object and validates what changed. `report` hears of each step that is not proved.
pub fn validate_object(
    solver: &mut Solver,
    mut object: Object,
    options: &Options,
    mut report: impl FnMut(Unproved),
) -> Result<Blocks, Trouble> {
    let histories = Mutex::new(BTreeMap::<FuncId, Vec<History>>::new());
    let observer = |step: &Step| {
        record(histories.lock().expect("no panic").entry(step.function).or_default(), step);
    };
    optimize_observed(&mut object.clone(), options, &observer)?;
    let histories = histories.into_inner()?;
    // A callee takes the arguments that its last version reads, and that version is validated too.
    for (&id, histories) in &histories {
        let last = histories.iter().flat_map(|history| &history.versions).next_back();
        object.functions[id].code = last.expect("a step has versions").lower()?;
    }
    let (translator, mut blocks) = (Translator::new(&object), Blocks::new());
    for (&id, histories) in &histories {
        let environment = translator.environment(id);
        let mut judge = |versions: [&Cfg; 2]| -> Result<_, Trouble> {
            let [before, after] = versions.map(|cfg| translator.function(&cfg.lower().ok()?));
            let (Some(before), Some(after)) = (before, after) else {
                let doubt = Doubt {
                    verdict: Verdict::Undecided,
                    subject: "an unknown instruction",
                    at: [0; 2],
                };
                return Ok(Some((doubt, Default::default())));
            };
            let doubt = validate(solver, &environment, &before, &after)?;
            Ok(doubt.map(|doubt| (doubt, [before, after].map(|version| listing(&version.code)))))
        };
        for History { versions, passes } in histories {
            // One proof from first to last settles all the steps, and usually goes through.
            let is_proved =
                passes.len() > 1 && judge([&versions[0], &versions[passes.len()]])?.is_none();
            for (step, passes) in versions.windows(2).zip(passes) {
                let unproved = if is_proved { None } else { judge([&step[0], &step[1]])? };
                let verdict = unproved.as_ref().map_or(Verdict::Proved, |(doubt, _)| doubt.verdict);
                *blocks.entry(verdict).or_default() += changed_blocks(&step[0], &step[1]);
                if let Some((doubt, listings)) = unproved {
                    let (function, passes) =
                        (object.function_name(id).into_owned(), passes.clone());
                    report(Unproved { function, passes, doubt, listings });
                }
            }
        }
    }
    Ok(blocks)
}

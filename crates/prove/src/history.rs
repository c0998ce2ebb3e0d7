//! The versions that a function went through, by which a long proof is cut into short ones.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use ebpf_ir::{Cfg, Code, FuncId, Object};
use indexmap::IndexMap;

use crate::function::Function;
use crate::translate::Translator;

/// How a version was made from the one before.
#[derive(Clone)]
pub struct Step {
    pub before: Arc<Function>,
    pub after: Arc<Function>,
    /// Empty where the optimizer showed no step, as when it inlines.
    pub passes: String,
    pub replaces_calls: bool,
}

/// Each step that was shown, of all attempts. Any thread may add to it.
pub struct Record<'a> {
    pub(crate) translator: Translator<'a>,
    /// In order, by what they made.
    steps: Mutex<HashMap<FuncId, IndexMap<Arc<Function>, Step>>>,
}

impl<'a> Record<'a> {
    /// All later versions must keep the ids of `original`.
    pub fn new(original: &'a Object) -> Self {
        Self { translator: Translator::new(original), steps: Mutex::default() }
    }

    /// Notes a step that the optimizer shows.
    pub fn observe(&self, step: &ebpf_ir::Step) {
        if let [Ok(before), Ok(after)] = [step.before, step.after].map(Cfg::lower) {
            self.add(
                step.object,
                step.function,
                [&before, &after],
                step.passes,
                step.replaces_calls,
            );
        }
    }

    /// Notes a step of a function in `object`. One that `replaces_calls` of helpers does nothing else.
    pub fn add(
        &self,
        object: &Object,
        id: FuncId,
        code: [&Code; 2],
        passes: &[&str],
        replaces_calls: bool,
    ) {
        let [Some(before), Some(after)] = code.map(|code| self.translator.function(object, code))
        else {
            return;
        };
        if before != after {
            let mut steps = self.steps.lock().unwrap_or_else(PoisonError::into_inner);
            let (steps, after) = (steps.entry(id).or_default(), Arc::new(after));
            let before =
                steps.get(&before).map_or_else(|| Arc::new(before), |step| step.after.clone());
            steps.entry(after.clone()).or_insert(Step {
                before,
                after,
                passes: passes.join("+"),
                replaces_calls,
            });
        }
    }

    /// The last version that was shown.
    pub(crate) fn last(&self, id: FuncId) -> Option<Arc<Function>> {
        let steps = self.steps.lock().unwrap_or_else(PoisonError::into_inner);
        Some(steps.get(&id)?.last()?.0.clone())
    }

    /// Steps that lead from `first` to `last`, each starting where the one before ends.
    pub(crate) fn path(
        &self,
        id: FuncId,
        first: &Arc<Function>,
        last: &Arc<Function>,
    ) -> Vec<Step> {
        let mut steps = self.steps.lock().unwrap_or_else(PoisonError::into_inner);
        let steps = steps.entry(id).or_default();
        let (mut path, mut after, mut earlier) = (Vec::new(), last.clone(), steps.len());
        while after != *first {
            let step = match steps.get_full(&after).filter(|found| found.0 < earlier) {
                Some((index, _, step)) => {
                    earlier = index;
                    step.clone()
                }
                None => {
                    let before =
                        earlier.checked_sub(1).map_or(first, |index| &steps[index].after).clone();
                    Step { before, after, passes: String::new(), replaces_calls: false }
                }
            };
            after = step.before.clone();
            path.push(step);
        }
        path.reverse();
        path
    }
}

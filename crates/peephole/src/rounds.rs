//! One attempt at an object: its functions in parallel, and then the calls between them, until nothing changes.

use std::collections::{BTreeSet, HashMap, HashSet};

use ebpf_ir::{FuncId, Object, Opaque, RegSet};

use crate::function::{Optimizer, Outcome};
use crate::passes::{Body, PASSES, inline};
use crate::pipeline::PassSet;
use crate::signatures::Signatures;
use crate::tally::Tally;
use crate::{Error, Level, parallel, uncalled};

/// Each round carries what is learnt of a function to its callers, and a kernel takes few levels of calls.
const MAX_ROUNDS: usize = 20;

/// What some functions are spared.
#[derive(Clone)]
pub(crate) struct Restrictions {
    /// The functions that are neither inlined nor removed.
    pub keep: HashSet<FuncId>,
    pub skipped: HashMap<FuncId, PassSet>,
}

impl Restrictions {
    pub fn of(&self, id: FuncId) -> PassSet {
        self.skipped.get(&id).copied().unwrap_or_default()
    }

    pub fn add(&mut self, functions: impl IntoIterator<Item = FuncId>, passes: PassSet) {
        functions.into_iter().for_each(|id| self.skipped.entry(id).or_default().0 |= passes.0);
    }

    fn without(&self, is_skipped: impl Fn(PassSet) -> bool) -> HashSet<FuncId> {
        self.skipped
            .iter()
            .filter(|(_, skipped)| is_skipped(**skipped))
            .map(|(&id, _)| id)
            .collect()
    }
}

/// An optimized object.
pub(crate) struct Attempt {
    pub object: Object,
    /// What the passes did to each function that has changed.
    pub work: HashMap<FuncId, Tally>,
    /// The slots that went with whole functions.
    pub removals: Tally,
    pub kept: HashMap<FuncId, Opaque>,
    pub inlined: HashSet<FuncId>,
}

impl Attempt {
    /// The passes that changed a function.
    pub fn fired(&self, id: FuncId) -> PassSet {
        PassSet::of(|pass| self.work.get(&id).is_some_and(|work| work.0[pass].rewrites > 0))
    }

    /// Takes a function that calls no other from another attempt.
    pub fn adopt(&mut self, id: FuncId, other: &Attempt) {
        self.object.functions[id] = other.object.functions[id].clone();
        self.work.remove(&id);
        self.work.extend(other.work.get(&id).map(|work| (id, work.clone())));
    }
}

impl Optimizer<'_> {
    pub fn settle(&self, original: &Object, restrictions: &Restrictions) -> Result<Attempt, Error> {
        let (mut object, mut removals) = (original.clone(), Tally::default());
        let (mut work, mut kept, mut inlined) =
            (HashMap::<_, Tally>::new(), HashMap::new(), HashSet::new());
        let inlining = self
            .enabled
            .passes()
            .find(|(_, pass)| matches!(pass.body, Body::Calls))
            .map(|(index, _)| index);
        // As with blocks that are cut off, functions count for the pass that folds branches.
        let cutting =
            PASSES.iter().position(|pass| matches!(pass.body, Body::Forward(_))).unwrap_or(0);
        let leave = restrictions.without(|skipped| skipped == PassSet::ALL);
        let removable = uncalled::removable_functions(&object, &(&restrictions.keep | &leave));
        let undeclared =
            if self.options.level == Level::Size { RegSet::EMPTY } else { RegSet::ARGUMENTS };
        for (id, _) in original.functions.iter() {
            if let Some((code, tally)) = self.run_across_seams(original, id, restrictions.of(id))? {
                (object.functions[id].code, object.functions[id].seams) = (code, None);
                work.insert(id, tally);
            }
        }
        let mut signatures = Signatures::new(&object);
        let mut pending: BTreeSet<FuncId> = object.functions.iter().map(|(id, _)| id).collect();
        for _ in 0..MAX_ROUNDS {
            pending.retain(|id| !leave.contains(id) && object.functions.get(*id).is_some());
            if pending.is_empty() {
                break;
            }
            let size = |id: FuncId| object.functions[id].code.slots.len();
            let optimize = |id: FuncId| self.run(&object, &signatures, id, restrictions.of(id));
            for (id, outcome) in parallel::by_size(
                Vec::from_iter(pending),
                size,
                self.options.fuel.is_none(),
                optimize,
            ) {
                match outcome? {
                    Outcome::Unchanged => {}
                    Outcome::Kept(reason) => _ = kept.insert(id, reason),
                    Outcome::Changed(code, tally) => {
                        object.functions[id].code = code;
                        work.entry(id).or_default().add(&tally);
                    }
                }
            }
            let slots = object.slots();
            uncalled::remove_uncalled(&mut object, &removable);
            removals.record(cutting, 0, slots, object.slots());
            let slots = object.slots();
            pending = signatures.refine(&object, &self.globals, self.options.target, undeclared);
            if let Some(pass) = inlining.filter(|_| pending.is_empty() && self.fuel.is_left()) {
                let inliner = inline::Inliner {
                    globals: &self.globals,
                    options: self.options,
                    signatures: &signatures,
                    fuel: &self.fuel,
                    is_eager: self.options.level == Level::Fast,
                };
                let calls = inliner.run(
                    &mut object,
                    &removable,
                    &restrictions.without(|skipped| skipped.contains(pass)),
                );
                uncalled::remove_uncalled(&mut object, &removable);
                for &(caller, callee) in &calls {
                    pending.insert(caller);
                    work.entry(caller).or_default().record(pass, 1, 0, 0);
                    inlined.insert(callee);
                }
                removals.record(pass, 0, slots, object.slots());
            }
        }
        Ok(Attempt { object, work, removals, kept, inlined })
    }
}

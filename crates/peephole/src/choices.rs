//! Lets the walk choose where a pass is as likely to cost the verifier as to spare it.

use ebpf_ir::{FuncId, Object};
use ebpf_opt_walk::{Conditions, Program, Surroundings};

use crate::Error;
use crate::function::Optimizer;
use crate::passes::PASSES;
use crate::pipeline::PassSet;
use crate::rounds::{Attempt, Restrictions};

/// The passes that decide which path is walked first, and where paths meet.
const CHOICES: [&str; 2] = ["hoist", "block-layout"];
/// Each choice optimizes a program once more, so only short ones get any.
const MAX_SLOTS: usize = 400;

impl Optimizer<'_> {
    /// Goes without each of the choices in the programs that are cheaper to verify for it, and no longer.
    pub fn choose(
        &self,
        original: &Object,
        attempt: &mut Attempt,
        restrictions: &mut Restrictions,
    ) -> Result<(), Error> {
        let is_single = |id: &FuncId| {
            let code = &original.functions[*id].code;
            code.slots.len() <= MAX_SLOTS
                && code.referenced_functions().next().is_none()
                && attempt.work.contains_key(id)
        };
        let programs = Vec::from_iter(original.programs().filter(is_single));
        if programs.is_empty() {
            return Ok(());
        }
        let surroundings = Surroundings::new(original);
        let conditions = Conditions {
            budget: 20 * MAX_SLOTS as u64,
            ..Conditions::new(self.options.target.kernel)
        };
        let walk = |object: &Object, id| Program::link(object, &surroundings, id).walk(conditions);
        // A program that is walked about once has nothing to gain.
        let cost_if_repeated = |id| {
            Some(walk(&attempt.object, id))
                .filter(|walk| walk.processed > walk.reached * 9 / 8)
                .map(|walk| (id, walk.processed))
        };
        let costs = Vec::from_iter(programs.into_iter().filter_map(cost_if_repeated));
        for choice in CHOICES.map(|name| PassSet::of(|pass| PASSES[pass].name == name)) {
            let open = Vec::from_iter(costs.iter().filter(|(id, _)| {
                restrictions.of(*id) == PassSet::default() && attempt.fired(*id).0 & choice.0 != 0
            }));
            if open.is_empty() {
                continue;
            }
            let mut trial = restrictions.clone();
            trial.add(original.functions.iter().map(|(id, _)| id), PassSet::ALL);
            trial.skipped.extend(open.iter().map(|(id, _)| (*id, choice)));
            let other = self.settle(original, &trial)?;
            for &(id, cost) in open {
                let slots = |attempt: &Attempt| attempt.object.functions[id].code.slots.len();
                if slots(&other) <= slots(attempt) && walk(&other.object, id).processed < cost {
                    restrictions.add([id], choice);
                    attempt.adopt(id, &other);
                }
            }
        }
        Ok(())
    }
}

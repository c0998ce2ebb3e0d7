//! Follows the functions that a call gives to the kernel.

use std::collections::BTreeSet;

use ebpf_ir::helpers::{ELEMENT, Given, Parameter};
use ebpf_ir::{Callee, FuncId, Reg, RegSet, kfuncs};

use super::analysis::{Fact, Role};
use super::analyzer::Analyzer;
use super::ids::InstanceId;
use super::value::{Kinds, State, Value};
use crate::Error;
use crate::resources::kfunc_name;

const UNLIKE: &str = "this call is given one of several callbacks, and one of them cannot be \
    guarded; make each call in a function of its own";

/// The state in which a callback starts that gets `given`.
fn entry(given: &[Given], state: &State) -> State {
    let kinds = if given.contains(&Given::Value) { Kinds::MEMORY } else { Kinds::OBJECT };
    let mut entry = state.entered();
    for (index, reg) in RegSet::ARGUMENTS.iter().enumerate() {
        let is_number = given.get(index) == Some(&Given::Number);
        entry[reg] = Value::of(if is_number { Kinds::NUMBER } else { kinds });
    }
    entry
}

impl Analyzer<'_> {
    /// A compiler merges calls that differ only in their callbacks, so one call may have several.
    pub(super) fn call_back(
        &mut self,
        id: InstanceId,
        callee: Callee,
        args: RegSet,
        state: &mut State,
        fact: &mut Fact,
    ) -> Result<(), Error> {
        let given: BTreeSet<_> =
            args.iter().flat_map(|reg| &state[reg].functions).copied().collect();
        let (lifted, opaque): (Vec<_>, Vec<_>) =
            given.into_iter().partition(|&(_, function)| self.bodies.get(function).is_some());
        if lifted.is_empty() {
            return Ok(());
        }
        let defers = kfuncs::effect(kfunc_name(self.object, callee)) == kfuncs::Effect::Defers;
        let gets = callee.helper().map_or(if defers { ELEMENT } else { &[] }, |it| it.gives());
        let argument = callee.helper().and_then(|it| it.register_of(Parameter::CallbackArgument));
        if argument.is_some() && !opaque.is_empty() {
            fact.fault = Some(UNLIKE);
        }
        // A callback gets the argument last.
        let parameter = Reg::ALL[gets.len()];
        let role = if argument.is_some() { Role::Callback(parameter) } else { Role::Detached };
        for (taker, function) in lifted {
            let Some(callback) = self.callback(id, function, role)? else { continue };
            self.found.instances[taker].addressed.entry(function).or_default().insert(callback);
            let Some(argument) = argument else {
                self.run(callback, &entry(gets, &State::default()))?;
                continue;
            };
            fact.callees.insert(callback);
            fact.callback_argument = Some(argument);
            fact.boxes_argument = self.has_heap && state[argument].may_be_heap_buffer();
            // Each round may leave more in the frames for the next to find.
            loop {
                let mut entry = entry(gets, state);
                entry[parameter] = state[argument].clone();
                let Some(exit) = self.run(callback, &entry)? else { break };
                let (before, mut after) = (state.clone(), state.clone());
                (after.frames, after.holdings) = (exit.frames, exit.holdings);
                state.join(&after);
                if *state == before {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The instance for a callback of `id`. A timer's callback that names itself needs no other.
    fn callback(
        &mut self,
        id: InstanceId,
        function: FuncId,
        role: Role,
    ) -> Result<Option<InstanceId>, Error> {
        let instances = &self.found.instances;
        let mut lineage = std::iter::successors(Some(id), |&id| instances[id].parent);
        if lineage.any(|it| instances[it].function == function) {
            return Ok(None);
        }
        let callback = match instances[id].callbacks.get(&function) {
            Some(&known) => known,
            None => self.add_instance(function, role, Some(id))?,
        };
        self.found.instances[id].callbacks.insert(function, callback);
        Ok(Some(callback))
    }
}

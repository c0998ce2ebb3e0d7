//! Follows the functions that a call gives to the kernel.

use std::collections::BTreeSet;

use ebpf_ir::helpers::Argument;
use ebpf_ir::{Callee, FuncId, Reg, RegSet};

use super::{Analyzer, Fact, InstanceId, Kinds, Role, State, Value};
use crate::Error;
use crate::bodies::name_of;

const UNLIKE: &str = "this call is given one of several callbacks, and one of them cannot be \
    guarded; make each call in a function of its own";

/// The register in which a callback gets the argument that the helper was given for it.
fn callback_parameter(helper: &str) -> Reg {
    match helper {
        "bpf_for_each_map_elem" => Reg::R4,
        "bpf_find_vma" => Reg::R3,
        _ => Reg::R2,
    }
}

/// The state in which the helper or kfunc with this name starts its callback.
fn entry(name: &str, state: &State) -> State {
    let gets_elements = ["bpf_for_each_map_elem", "bpf_timer_", "bpf_wq_", "bpf_task_work_"]
        .iter()
        .any(|it| name.starts_with(it));
    let kinds = if gets_elements { Kinds::MEMORY } else { Kinds::OBJECT };
    let mut entry = state.entered();
    RegSet::ARGUMENTS.iter().for_each(|reg| entry[reg] = Value::of(kinds));
    if name == "bpf_loop" {
        entry[Reg::R1] = Value::of(Kinds::NUMBER);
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
        let name = name_of(self.object, callee);
        let mut parameters = callee.helper().into_iter().flat_map(|helper| helper.parameters());
        let argument = parameters.find(|it| it.1 == Argument::CallbackArgument).map(|it| it.0);
        if argument.is_some() && !opaque.is_empty() {
            fact.fault = Some(UNLIKE);
        }
        let parameter = callback_parameter(&name);
        let role = if argument.is_some() { Role::Callback(parameter) } else { Role::Detached };
        for (taker, function) in lifted {
            let Some(callback) = self.callback(id, function, role)? else { continue };
            self.found.instances[taker].addressed.entry(function).or_default().insert(callback);
            let Some(argument) = argument else {
                self.run(callback, &entry(&name, &State::default()))?;
                continue;
            };
            fact.callees.insert(callback);
            fact.callback_argument = Some(argument);
            // Each round may leave more in the frames for the next to find.
            loop {
                let mut entry = entry(&name, state);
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

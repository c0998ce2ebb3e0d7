//! Calls of helpers, and the callbacks that they run.

use ebpf_ir::helpers::{
    Effect, GET_SMP_PROCESSOR_ID, Given, Helper, LOOP, MAX_ERRNO, Parameter, Returns, TAIL_CALL,
};
use ebpf_ir::resources::Handle;
use ebpf_ir::series::Ability;
use ebpf_ir::{MapId, Reg, map_type};

use super::arithmetic::MAX_OFFSET;
use super::calls::{DYNPTR_BYTES, enter};
use crate::failure::{Fault, require};
use crate::range::Range;
use crate::state::{Entry, State};

use crate::value::{Kind, Pc, Value};
use crate::walker::{Next, Root, Walker};

/// The most CPUs that a kernel is built for. A verifier goes by its own machine's.
const MAX_CPUS: i32 = 8192;

const ARRAYS: [map_type; 2] = [map_type::BPF_MAP_TYPE_ARRAY, map_type::BPF_MAP_TYPE_PERCPU_ARRAY];

/// What a helper's arguments say about its result.
struct Arguments {
    map: MapId,
    /// The most that its last size or count can be.
    size: u64,
    /// An array's key, if the verifier reads it and finds a constant.
    key: Option<u64>,
    callback: Option<u32>,
    handed_on: Value,
}

impl Walker<'_> {
    pub(super) fn call_helper(&mut self, number: i32) -> Next {
        let Some(helper) = Helper::get(number) else { return self.call_unknown() };
        if helper.has(Effect::NeedsPerfmon) {
            self.need_privilege()?;
        }
        let mut arguments = Arguments {
            map: MapId::UNKNOWN,
            size: 0,
            key: None,
            callback: None,
            handed_on: Value::UNSET,
        };
        for (reg, parameter) in helper.signature() {
            self.pass(reg, parameter, &mut arguments, number == TAIL_CALL)?;
            if parameter == Parameter::Bounded && helper.has(Effect::NeedsBytes) {
                let size = self.state[reg];
                require(size.range.wide.umin > 0 || size.is_guess, Fault::EmptyBuffer)?;
            }
        }
        if let Some(callback) = arguments.callback
            && let Some(start) = self.run_callback(helper, number == LOOP, callback, &arguments)?
        {
            return Ok(Some(start));
        }
        if helper.has(Effect::MovesPacket) {
            self.state.revise_all(|value| {
                value.is_packet().then_some(Value { set_at: value.set_at, ..Value::UNKNOWN })
            });
        }
        let result = match number {
            GET_SMP_PROCESSOR_ID if self.series.has(Ability::BoundedCpus) => {
                Value::scalar(Range::between(0, MAX_CPUS - 1, self.series))
            }
            _ => self.result_of(helper, &arguments),
        };
        self.return_with(result);
        Ok(Some(self.pc + 1))
    }

    fn pass(
        &mut self,
        reg: Reg,
        parameter: Parameter,
        arguments: &mut Arguments,
        is_tail_call: bool,
    ) -> Result<(), Fault> {
        // A format's arguments need not all be set.
        if parameter == Parameter::Optional {
            return Ok(());
        }
        let (value, map) = (self.read(reg)?, &self.program.surroundings.maps[arguments.map]);
        // Where the loader supplies a size, one byte stands for it.
        let element = |size: u32| {
            (Value { is_guess: value.is_guess || size == 0, ..value }, u64::from(size.max(1)))
        };
        let is_number = value.is_scalar() && !value.may_point && !value.is_guess;
        match parameter {
            Parameter::Context | Parameter::Map if is_number && value.as_constant().is_none() => {
                return Err(Fault::NotAPointer);
            }
            Parameter::Anything if !value.is_scalar() => self.need_privilege()?,
            Parameter::Map => {
                arguments.map = if let Kind::Map(map) = value.kind { map } else { MapId::UNKNOWN }
            }
            Parameter::Bounded => {
                if !is_tail_call || value.as_constant().is_some() {
                    self.rely_on(reg);
                }
                arguments.size = value.range.wide.umax;
            }
            Parameter::Key | Parameter::Value | Parameter::ValueOut
                if value.as_constant() != Some(0) =>
            {
                if parameter == Parameter::Key
                    && map.is(&ARRAYS)
                    && self.series.has(Ability::CertainLookups)
                {
                    arguments.key = self.constant_at(&value);
                }
                let (pointer, size) = element(if parameter == Parameter::Key {
                    map.key_size
                } else {
                    map.value_size
                });
                self.lend(&pointer, size, parameter != Parameter::ValueOut)?;
            }
            Parameter::Reads | Parameter::Updates | Parameter::Writes | Parameter::Fills => {
                let size = self.read(Reg::ALL[reg.index() + 1])?;
                let is_bounded =
                    size.range.wide.smin >= 0 && size.range.wide.umax < MAX_OFFSET as u64;
                require(is_bounded || size.is_guess, Fault::UnboundedSize)?;
                // Only a buffer of a known size may be one that was never written.
                let is_read = matches!(parameter, Parameter::Reads | Parameter::Updates)
                    || size.as_constant().is_none();
                self.lend(
                    &Value { is_guess: value.is_guess || size.is_guess, ..value },
                    size.range.wide.umax,
                    is_read,
                )?;
            }
            Parameter::Word(size) => {
                self.lend(&Value { is_guess: true, ..value }, size.bytes() as u64, true)?
            }
            Parameter::Dynptr => _ = self.read_object(&value),
            Parameter::NewDynptr => {
                self.place_object(&value, DYNPTR_BYTES, Some(Value::pointer(Kind::Dynptr)))?
            }
            Parameter::Released if value.resource != 0 => {
                self.state.resources.retain(|&resource| resource != value.resource);
                self.state.revise_all(|other| {
                    (other.resource == value.resource)
                        .then_some(Value { set_at: other.set_at, ..Value::UNKNOWN })
                });
            }
            Parameter::Callback if let Kind::Callback(function) = value.kind => {
                arguments.callback = Some(function)
            }
            Parameter::CallbackArgument => arguments.handed_on = value,
            _ => {}
        }
        Ok(())
    }

    fn result_of(&mut self, helper: &Helper, arguments: &Arguments) -> Value {
        use map_type::*;
        let map = &self.program.surroundings.maps[arguments.map];
        let sockets = [BPF_MAP_TYPE_SOCKMAP, BPF_MAP_TYPE_SOCKHASH];
        let kind = match helper.returns {
            Returns::Scalar if helper.has(Effect::ReturnsLength) => {
                let longest = i32::try_from(arguments.size).unwrap_or(i32::MAX);
                return Value::scalar(Range::between(-MAX_ERRNO, longest, self.series));
            }
            Returns::Scalar | Returns::Invariant => return Value::UNKNOWN,
            Returns::Lookup if let Some(inner) = map.inner => Kind::Map(inner),
            Returns::Lookup if map.is(&sockets) || map.is(&[BPF_MAP_TYPE_XSKMAP]) => Kind::Object,
            Returns::Memory if helper.has(Effect::ReturnsSized) => {
                Kind::Memory(arguments.size.try_into().unwrap_or(0))
            }
            Returns::Lookup | Returns::Memory => Kind::MapValue(arguments.map),
            Returns::Pointer => Kind::Object,
        };
        let is_certain = helper.returns == Returns::Lookup
            && arguments.key.is_some_and(|key| key < map.max_entries.into());
        if is_certain || helper.has(Effect::NeverNull) {
            // The kernel does not take each of its own pointers to be other than null.
            return if kind == Kind::Object { Value::FOREIGN } else { Value::pointer(kind) };
        }
        let mut result = self.or_null(Value::pointer(kind));
        let acquires = matches!(helper.acquires(), Some((Handle::Result, _)));
        if acquires || helper.returns == Returns::Lookup && map.is(&sockets) {
            result.resource = result.id;
            self.state.resources.push(result.id);
        }
        result
    }

    /// Returns the callback's first instruction, if the present path goes there.
    fn run_callback(
        &mut self,
        helper: &Helper,
        is_counted: bool,
        function: u32,
        arguments: &Arguments,
    ) -> Result<Option<Pc>, Fault> {
        let (start, map) = (self.program.functions[function as usize].start, arguments.map);
        if !helper.calls_back() {
            let map = if let Kind::MapValue(map) = self.state[Reg::R1].kind { map } else { map };
            let element =
                [Kind::Map(map), Kind::Memory(0), Kind::MapValue(map)].map(Value::pointer);
            self.schedule(function, Root::Asynchronous, element.into());
            return Ok(None);
        }
        let key_size = self.program.surroundings.maps[map].key_size;
        let passed = Vec::from_iter(helper.gives().iter().map(|given| match given {
            Given::Number => Value::UNKNOWN,
            Given::Map => Value::pointer(Kind::Map(map)),
            Given::Key => Value::pointer(Kind::Memory(key_size)),
            Given::Value => Value::pointer(Kind::MapValue(map)),
            Given::Object => Value::FOREIGN,
            Given::Argument => arguments.handed_on,
        }));
        if !self.series.has(Ability::IteratedCallbacks) {
            return enter(&mut self.state, function, Entry::Callback(self.pc), &passed)
                .map(|()| Some(start));
        }
        let rounds = std::mem::take(&mut self.state.top_mut().callback_rounds);
        if !is_counted || u64::from(rounds) < self.state[Reg::R1].range.wide.umax {
            let mut round = State { rounds: self.state.rounds + 1, ..self.state.clone() };
            round.top_mut().callback_rounds = rounds + 1;
            let caller = round.top().clone();
            enter(&mut round, function, Entry::Callback(self.pc), &passed)?;
            // The helper is called again with the same arguments.
            let depth = round.depth();
            round.frames[depth - 1] = caller;
            self.defer(round, start)?;
        }
        Ok(None)
    }

    pub(super) fn return_from_callback(&mut self, site: Pc) -> Next {
        if !self.series.has(Ability::IteratedCallbacks) {
            self.return_with(Value::UNKNOWN);
            return Ok(Some(site + 1));
        }
        let mut state = self.state.clone();
        self.pc = site;
        self.widen(&mut state, 0);
        self.state = state;
        Ok(Some(site))
    }
}

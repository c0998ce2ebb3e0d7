//! What a call does.

use ebpf_ir::helpers::{self, Effect, Given, Helper, Parameter, Returns};
use ebpf_ir::{Callee, FuncId, Op, Reg, RegSet, Wide, kfuncs, map_type};

use super::effects::{Arguments, Effects, Passed, Surroundings, Touch, Usage};
use super::range::Range;
use super::state::State;
use super::sum::{Location, Meaning, Point};

const ONWARD: (i64, i64) = (0, i64::MAX);
const DYNPTR: (i64, i64) = (0, 16);

/// What a call does in some state.
#[derive(Default)]
pub(super) struct Call {
    pub touches: Vec<Touch>,
    /// The function that it runs, with its arguments.
    pub runs: Option<(FuncId, Arguments)>,
    pub leaks: bool,
    result: Option<Passed>,
}

/// Whether pointers into the packet may be void after an instruction, or after the callback that it names.
pub(super) fn moves_packet(op: &Op, around: &dyn Surroundings) -> bool {
    let callee = match *op {
        Op::Call { callee, .. } => callee,
        Op::Wide { value: Wide::Function(callback), .. } => Callee::Function(callback),
        _ => return false,
    };
    match callee {
        Callee::Helper(number) => Helper::get(number)
            .is_none_or(|helper| helper.has(Effect::MovesPacket) || number == helpers::TAIL_CALL),
        Callee::Function(function) => around.moves_packet(function),
        Callee::Extern(symbol) => !around.object().symbol_name(symbol).starts_with("bpf_iter_"),
        Callee::Kfunc { .. } => true,
    }
}

impl State {
    pub(super) fn plan_call(
        &self,
        callee: Callee,
        args: RegSet,
        around: &dyn Surroundings,
    ) -> Call {
        let mut call = Call { result: Some(Passed::Unknown), ..Call::default() };
        match callee {
            Callee::Helper(number) if let Some(helper) = Helper::get(number) => {
                self.plan_helper(&mut call, number, helper, around)
            }
            Callee::Function(function) => {
                let sources = std::array::from_fn(|index| {
                    Some(Reg::ALL[index + 1]).filter(|&reg| args.contains(reg))
                });
                let arguments = sources.map(|reg| self.passed(reg.and_then(|reg| self.reg(reg))));
                call.result = self.plan_function(&mut call, function, arguments, sources, around);
            }
            Callee::Extern(symbol) => {
                let name = around.object().symbol_name(symbol);
                let btf = around.object().btf.iter();
                let is_kfunc = btf.into_iter().any(|btf| {
                    btf.section_variables(".ksyms").iter().any(|it| btf.name(it.variable) == name)
                });
                let bytes = if name.starts_with("bpf_iter_num_") { (0, 8) } else { ONWARD };
                call.touches
                    .extend(args.iter().filter_map(|reg| self.lent(reg, bytes, Usage::Lent)));
                call.leaks = !is_kfunc && args.iter().any(|reg| self.is_local(reg));
                call.result =
                    call.result.filter(|_| kfuncs::effect(name) != kfuncs::Effect::NeverReturns);
            }
            _ => call
                .touches
                .extend(args.iter().filter_map(|reg| self.lent(reg, ONWARD, Usage::Lent))),
        }
        call.leaks |=
            call.touches.iter().any(|&touch| touch.usage.reads() && self.holds_local(touch));
        call
    }

    fn is_local(&self, reg: Reg) -> bool {
        self.reg(reg).is_some_and(|value| self.atoms.is_local(value))
    }

    /// Like [`State::touch`], for an argument that may be a number.
    fn lent(&self, reg: Reg, bytes: (i64, i64), usage: Usage) -> Option<Touch> {
        self.touch(reg, bytes, usage)
            .filter(|_| self.reg(reg).is_some_and(|value| !self.atoms.is_number(value)))
    }

    /// `sources` holds the register of the caller's from which each argument comes.
    fn plan_function(
        &self,
        call: &mut Call,
        function: FuncId,
        arguments: Arguments,
        sources: [Option<Reg>; 5],
        around: &dyn Surroundings,
    ) -> Option<Passed> {
        call.runs = Some((function, arguments));
        let given = || sources.into_iter().flatten();
        let Some(effects) = around.effects(function, arguments) else {
            call.touches.extend(given().filter_map(|reg| self.lent(reg, ONWARD, Usage::Updated)));
            if around.object().is_verified_alone(function) {
                return Some(Passed::Number(Range::ANY));
            }
            call.leaks |= given().any(|reg| self.is_local(reg));
            call.touches.push(Touch {
                reg: Reg::R1,
                base: None,
                bytes: ONWARD,
                usage: Usage::Updated,
            });
            return Some(Passed::Unknown);
        };
        let Effects { result, touches, wild, leaks } = &*effects;
        for &(own, bytes, usage) in touches {
            call.touches
                .extend(sources[own.index() - 1].and_then(|reg| self.touch(reg, bytes, usage)));
        }
        let is_unseen = |(reg, passed): (Option<Reg>, Passed)| {
            passed != Passed::Pointer && reg.is_some_and(|reg| self.is_local(reg))
        };
        call.leaks |= *leaks && given().any(|reg| self.is_local(reg))
            || sources.into_iter().zip(arguments).any(is_unseen);
        call.touches.extend(wild.map(|usage| Touch {
            reg: Reg::R1,
            base: None,
            bytes: ONWARD,
            usage,
        }));
        result.map(|result| if result == Passed::Pointer { Passed::Unknown } else { result })
    }

    fn plan_helper(
        &self,
        call: &mut Call,
        number: i32,
        helper: &Helper,
        around: &dyn Surroundings,
    ) {
        let meaning = |parameter| {
            Some(self.atoms.meaning(self.reg(helper.register_of(parameter)?)?.as_atom()?))
        };
        let map = match meaning(Parameter::Map).as_deref() {
            Some(&Meaning::Map(id)) => around.globals().maps.definition(id),
            _ => None,
        };
        let element = |size: Option<u32>| {
            size.filter(|&size| size > 0).map_or(ONWARD, |size| (0, size.into()))
        };
        let mut longest = i64::MAX;
        for (reg, parameter) in helper.signature() {
            let size =
                self.reg(Reg::ALL[reg.index() + 1]).map_or(Range::ANY, |size| self.range(size));
            let buffer = if size.min >= 0 { (0, size.max) } else { ONWARD };
            let (bytes, usage) = match parameter {
                Parameter::Bounded
                | Parameter::Context
                | Parameter::Map
                | Parameter::Callback
                | Parameter::CallbackArgument => continue,
                Parameter::Anything | Parameter::Optional => (ONWARD, Usage::Read),
                Parameter::Key => (element(map.map(|map| map.key_size)), Usage::Read),
                Parameter::Value => (element(map.map(|map| map.value_size)), Usage::Read),
                Parameter::ValueOut => (element(map.map(|map| map.value_size)), Usage::Written),
                Parameter::Reads => (buffer, Usage::Read),
                Parameter::Updates => (buffer, Usage::Updated),
                Parameter::Fills if size.stride == 0 => (buffer, Usage::Replaced),
                Parameter::Fills | Parameter::Writes => (buffer, Usage::Written),
                Parameter::Word(size) => ((0, size.bytes() as i64), Usage::Updated),
                Parameter::Dynptr | Parameter::NewDynptr => (DYNPTR, Usage::Lent),
                Parameter::Released | Parameter::Object => (ONWARD, Usage::Lent),
            };
            if bytes == buffer && usage.writes() {
                longest = buffer.1;
            }
            // Only a frame's address matters where a helper takes any number.
            let is_number = matches!(parameter, Parameter::Anything | Parameter::Optional)
                && !self.is_local(reg)
                && !self.has_escaped;
            call.touches.extend(self.lent(reg, bytes, usage).filter(|_| !is_number));
        }
        if let Some(&Meaning::Function(callback)) = meaning(Parameter::Callback).as_deref() {
            self.plan_callback(call, number, helper, callback, around);
        } else if let Some(reg) = helper.register_of(Parameter::CallbackArgument) {
            call.leaks |= self.is_local(reg);
            call.touches.push(Touch { reg, base: None, bytes: ONWARD, usage: Usage::Updated });
        }
        use map_type::*;
        let special = [
            BPF_MAP_TYPE_ARRAY_OF_MAPS,
            BPF_MAP_TYPE_HASH_OF_MAPS,
            BPF_MAP_TYPE_SOCKMAP,
            BPF_MAP_TYPE_SOCKHASH,
            BPF_MAP_TYPE_XSKMAP,
        ];
        call.result = Some(match helper.returns {
            Returns::Scalar if helper.has(Effect::ReturnsLength) && longest <= i32::MAX.into() => {
                Passed::Number(Range::between((-helpers::MAX_ERRNO).into(), longest))
            }
            Returns::Scalar | Returns::Invariant => Passed::Number(Range::ANY),
            Returns::Lookup if map.is_some_and(|map| special.iter().any(|&ty| map.is(ty))) => {
                Passed::Unknown
            }
            Returns::Lookup | Returns::Memory => Passed::Pointer,
            Returns::Pointer => Passed::Unknown,
        });
    }

    fn plan_callback(
        &self,
        call: &mut Call,
        number: i32,
        helper: &Helper,
        callback: FuncId,
        around: &dyn Surroundings,
    ) {
        let (mut arguments, mut sources) = ([Passed::Unset; 5], [None; 5]);
        let handed_on = helper.register_of(Parameter::CallbackArgument);
        for (index, given) in helper.gives().iter().enumerate() {
            arguments[index] = match given {
                Given::Number if number == helpers::LOOP => {
                    let count = self
                        .reg(Reg::R1)
                        .map_or(Range::ANY, |count| self.range(count))
                        .truncated(32, false);
                    Passed::Number(Range::between(0, (count.max - 1).max(0)))
                }
                Given::Argument => {
                    sources[index] = handed_on;
                    self.passed(handed_on.and_then(|reg| self.reg(reg)))
                }
                _ => Passed::Unknown,
            };
        }
        if helper.calls_back() {
            self.plan_function(call, callback, arguments, sources, around);
        }
    }

    /// Fails if the call never returns.
    pub(super) fn call(
        &mut self,
        at: Point,
        callee: Callee,
        call: &Call,
        around: &dyn Surroundings,
    ) -> Option<()> {
        self.has_escaped |= call.leaks;
        if call.leaks && call.runs.is_some() {
            self.stack.clear();
        }
        call.touches.iter().for_each(|&touch| self.overwrite(touch));
        RegSet::CALLER_SAVED.iter().for_each(|reg| self.put(Location::Reg(reg), None));
        let made = |location, is_number| Meaning::Made { at: Some(at), location, is_number };
        if moves_packet(&Op::call(callee), around)
            || call.runs.is_some_and(|(function, _)| around.moves_packet(function))
        {
            self.forget_packet(made);
        }
        match call.result? {
            Passed::Pointer => self.regs[0] = Some(self.atom(Meaning::Memory(at), Range::ANY)),
            result => {
                self.receive(Reg::R0, result, |is_number| made(Location::Reg(Reg::R0), is_number))
            }
        }
        Some(())
    }
}

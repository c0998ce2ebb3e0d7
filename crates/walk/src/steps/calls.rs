//! Calls of functions and kfuncs, and returns.

use ebpf_ir::kfuncs::Effect;
use ebpf_ir::series::Ability;
use ebpf_ir::{Reg, RegSet};

use crate::failure::{Fault, require};
use crate::state::{Entry, Frame, Holder, MAX_FRAMES, State};
use crate::surroundings::{Kfunc, Passed};
use crate::value::{Kind, Value};
use crate::walker::{Next, Root, Walker};

pub(super) const DYNPTR_BYTES: u64 = 16;

/// Adds a frame for `function` to `state`.
pub(super) fn enter(
    state: &mut State,
    function: u32,
    entry: Entry,
    arguments: &[Value],
) -> Result<(), Fault> {
    require(state.frames.len() < MAX_FRAMES, Fault::CallsTooDeep)?;
    let mut frame = Frame::new(state.frames.len(), entry, function);
    frame.regs[1..][..arguments.len()].copy_from_slice(arguments);
    let caller = state.top_mut();
    caller.regs[..RegSet::CALLER_SAVED.len()].fill(Value::UNSET);
    caller.written.regs |= RegSet::CALLER_SAVED;
    state.frames.push(frame);
    Ok(())
}

impl Walker<'_> {
    pub(super) fn call(&mut self, function: u32) -> Next {
        let start = self.program.functions[function as usize].start;
        for reg in (self.program.live_before(start) & RegSet::ARGUMENTS).iter() {
            self.mark_read(self.state.depth(), Holder::Reg(reg).into());
        }
        let arguments: [Value; 5] = std::array::from_fn(|index| self.state.top().regs[index + 1]);
        enter(&mut self.state, function, Entry::Call(self.pc), &arguments)?;
        Ok(Some(start))
    }

    pub(super) fn call_global(&mut self, function: u32) -> Result<(), Fault> {
        let parameters = self.program.functions[function as usize]
            .prototype
            .into_iter()
            .flat_map(|it| &it.parameters);
        for (reg, passed) in RegSet::ARGUMENTS.iter().zip(parameters) {
            let value = self.read(reg)?;
            match *passed {
                Passed::Memory { size: Some(size), .. } if value.as_constant() != Some(0) => {
                    self.lend(&Value { is_nullable: false, ..value }, size.into(), true)?;
                }
                Passed::Dynptr => _ = self.read_object(&value),
                _ => {}
            }
        }
        self.schedule_global(function);
        self.return_with(Value::UNKNOWN);
        Ok(())
    }

    pub(super) fn exit(&mut self) -> Next {
        let result = self.state[Reg::R0];
        match self.state.top().entry {
            Entry::Root => self.check_result().map(|()| None),
            Entry::Call(site) => {
                require(!matches!(result.kind, Kind::Stack(_)), Fault::EscapingStack)?;
                if self.program.live_before(site + 1).contains(Reg::R0) {
                    self.mark_read(self.state.depth(), Holder::Reg(Reg::R0).into());
                }
                self.state.frames.pop();
                self.put(Reg::R0, result);
                Ok(Some(site + 1))
            }
            Entry::Callback(site) => {
                self.read(Reg::R0)?;
                self.rely_on(Reg::R0);
                require(
                    result.is_guess || result.is_scalar() && result.range.wide.umax <= 1,
                    Fault::Result,
                )?;
                self.state.frames.pop();
                self.return_from_callback(site)
            }
        }
    }

    fn check_result(&mut self) -> Result<(), Fault> {
        let is_program = self.state.top().function == 0;
        let program_type = self.program.program_type.filter(|_| is_program);
        if self.state[Reg::R0].kind == Kind::Unset
            && is_program
            && program_type.is_none_or(|it| it.may_return_nothing())
        {
            return Ok(());
        }
        let result = self.read_number(Reg::R0)?;
        let Some(greatest) = program_type.and_then(|it| it.greatest_result()) else {
            return Ok(());
        };
        if self.series.has(Ability::PreciseResults) {
            self.rely_on(Reg::R0);
        }
        require(result.is_guess || result.range.wide.umax <= greatest, Fault::Result)
    }

    pub(super) fn call_kfunc(&mut self, kfunc: &Kfunc) -> Next {
        let Some(prototype) = &kfunc.prototype else { return self.call_unknown() };
        let first = self.state[Reg::R1];
        if kfunc.effect == Effect::CastsNumber {
            [Reg::R1, Reg::R2].into_iter().try_for_each(|reg| self.read(reg).map(drop))?;
            self.rely_on(Reg::R2);
            self.return_with(Value::pointer(Kind::Object));
            return Ok(Some(self.pc + 1));
        }
        let own_bytes = match prototype.parameters.first() {
            Some(Passed::Memory { size: Some(size), .. }) => u64::from(*size),
            _ => 8,
        };
        for (reg, &passed) in RegSet::ARGUMENTS.iter().zip(&prototype.parameters) {
            let value = self.read(reg)?;
            if let Kind::Callback(function) = value.kind {
                self.schedule(
                    function,
                    Root::Asynchronous,
                    vec![Value::GUESS; RegSet::ARGUMENTS.len()],
                );
            }
            if !matches!(value.kind, Kind::Stack(_)) || self.read_object(&value).is_some() {
                continue;
            }
            let size_reg = Reg::ALL[reg.index() + 1];
            match passed {
                _ if kfunc.effect == Effect::StartsIterator && reg == Reg::R1 => {}
                Passed::Dynptr => {
                    self.place_object(&value, DYNPTR_BYTES, Some(Value::pointer(Kind::Dynptr)))?
                }
                Passed::Memory { size: Some(size), .. } => {
                    self.lend(&Value { is_guess: true, ..value }, size.into(), true)?
                }
                _ => {
                    self.rely_on(size_reg);
                    self.lend(
                        &Value { is_guess: true, ..value },
                        self.state[size_reg].range.wide.umax,
                        true,
                    )?;
                }
            }
        }
        let mut result = match kfunc.effect {
            Effect::NeverReturns => return Ok(None),
            Effect::Slices => {
                self.rely_on(Reg::R4);
                Value::pointer(Kind::Memory(self.state[Reg::R4].as_constant().unwrap_or(0) as u32))
            }
            Effect::StartsIterator => {
                let iterator =
                    Value { resource: self.new_id(), ..Value::pointer(Kind::Iterator(true)) };
                self.place_object(&first, own_bytes, Some(iterator)).map(|()| Value::UNKNOWN)?
            }
            Effect::EndsIterator => {
                self.place_object(&first, own_bytes, None).map(|()| Value::UNKNOWN)?
            }
            Effect::AdvancesIterator => return self.advance(&first),
            _ if prototype.returns_pointer => Value::pointer(Kind::Object),
            _ => Value::UNKNOWN,
        };
        if !result.is_scalar() {
            result = self.or_null(result);
        }
        self.return_with(result);
        Ok(Some(self.pc + 1))
    }

    /// A call of something that only the loader knows.
    pub(super) fn call_unknown(&mut self) -> Next {
        for reg in RegSet::ARGUMENTS.iter() {
            if let Ok(value @ Value { kind: Kind::Stack(_), .. }) = self.read(reg) {
                self.lend(&Value { is_guess: true, ..value }, u32::MAX.into(), true)?;
            }
        }
        self.return_with(Value::GUESS);
        Ok(Some(self.pc + 1))
    }

    /// The end of the iteration is walked first, and the next round waits.
    fn advance(&mut self, pointer: &Value) -> Next {
        require(self.series.has(Ability::Iterators), Fault::TooNew)?;
        let iterator = self.read_object(pointer);
        self.return_with(Value::pointer(Kind::Object));
        if iterator.is_none_or(|(.., iterator)| iterator.kind == Kind::Iterator(true)) {
            let mut round = State { rounds: self.state.rounds + 1, ..self.state.clone() };
            self.widen(&mut round, 1);
            self.defer(round, self.pc + 1)?;
        }
        if let Some((depth, holder, iterator)) = iterator {
            self.state.frames[depth]
                .revise(holder, Value { kind: Kind::Iterator(false), ..iterator });
        }
        self.set(Reg::R0, Value::constant(0));
        Ok(Some(self.pc + 1))
    }

    /// Lends `length` bytes at `pointer` to a call.
    pub(super) fn lend(
        &mut self,
        pointer: &Value,
        length: u64,
        is_read: bool,
    ) -> Result<(), Fault> {
        match pointer.kind {
            Kind::Stack(depth) => self.lend_stack(depth, pointer, 0, length, is_read),
            Kind::Context => Ok(()),
            _ if length == 0 && pointer.as_constant() == Some(0) => Ok(()),
            _ => self.check_bounds(pointer, 0, length),
        }
    }
}

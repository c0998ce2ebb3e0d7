//! One run of a program, instruction by instruction.

use std::collections::BTreeSet;

use super::context::{self, Packet};
use super::fault::Fault;
use super::loaded::Machine;
use super::outcome::{Event, Outcome};
use super::surroundings::{KERNEL_MEMORY, USER_LIMIT};
use super::trace::{Step, Trace};
use crate::image::{Context, Program};
use crate::isa::{Access, Atomic, FRAME, Op, Operand, Order, Reg, Wide, low_mask, sign_extend};
use ebpf_opt_prove::helpers::TAIL_CALL;

const MAX_STEPS: u32 = 4_000_000;
const MAX_FRAMES: usize = 8;
const MAX_TAIL_CALLS: u32 = 33;
pub const MAP_HANDLES: u64 = 0x7ffe_0000_0000_0000;
pub const FUNCTION_HANDLES: u64 = 0x7ffd_0000_0000_0000;
/// The most that is loaded through a cast, which is the size of the type.
const VIEW_BYTES: i16 = 144;

#[derive(Clone, Copy, Default)]
pub struct Registers([Option<u64>; 11]);

impl Registers {
    pub fn with_arguments(arguments: &[u64]) -> Self {
        let mut registers = Self::default();
        for (register, &argument) in registers.0[1..].iter_mut().zip(arguments) {
            *register = Some(argument);
        }
        registers
    }

    pub fn get(&self, reg: Reg) -> Result<u64, Fault> {
        self.0[usize::from(reg)].ok_or(Fault::UnsetRegister(reg))
    }

    fn operand(&self, operand: Operand) -> Result<u64, Fault> {
        match operand {
            Operand::Reg(reg) => self.get(reg),
            Operand::Imm(imm) => Ok(imm as u64),
        }
    }

    fn set(&mut self, reg: Reg, value: u64) -> Result<(), Fault> {
        if reg == FRAME {
            return Err(Fault::Forbidden("the frame pointer is written"));
        }
        self.0[usize::from(reg)] = Some(value);
        Ok(())
    }

    fn return_from_call(&mut self, result: Option<u64>) {
        self.0[..6].fill(None);
        self.0[0] = result;
    }
}

enum Flow {
    Next,
    Jump(usize),
    Return(Option<u64>),
}

pub struct Run<'m, 'a> {
    pub machine: &'m mut Machine<'a>,
    pub packet: Packet,
    pub events: Vec<Event>,
    /// The addresses that were cast. A load through one gives zero where it faults.
    pub casts: BTreeSet<u64>,
    steps: u32,
    frames: usize,
    tail_calls: u32,
}

impl Machine<'_> {
    /// Runs the program called `name` on a packet, or on the bytes of its context.
    pub fn run(&mut self, name: &str, input: &[u8]) -> Result<Outcome, Fault> {
        self.trace = Trace::default();
        let program = self.image.programs.iter().find(|program| program.name == name);
        run(self, program.ok_or_else(|| Fault::UnknownName(name.into()))?, input)
    }
}

fn run(machine: &mut Machine, program: &Program, input: &[u8]) -> Result<Outcome, Fault> {
    let paged_bytes =
        if program.context == Context::Memory { 0 } else { machine.circumstances.paged_bytes };
    let packet =
        Packet::new(program.context, machine.image.order, input, paged_bytes, &mut machine.memory);
    let (registers, result_bits) = match program.context {
        Context::Memory => (Registers::with_arguments(&[packet.data, input.len() as u64]), 64),
        _ => (Registers::with_arguments(&[context::ADDRESS]), 32),
    };
    let mut run = Run {
        machine,
        packet,
        events: Vec::new(),
        casts: BTreeSet::new(),
        steps: 0,
        frames: 0,
        tail_calls: 0,
    };
    let result = run.call(&program.code, 0, registers)?.ok_or(Fault::UnsetRegister(0))?;
    Ok(Outcome {
        result: result & low_mask(result_bits),
        packet: [run.machine.memory.release(run.packet.data), run.packet.paged].concat(),
        context: run.packet.fields,
        events: run.events,
    })
}

impl Run<'_, '_> {
    /// Runs the function at `at` in a new frame. A static function may leave `r0` unset.
    pub fn call(
        &mut self,
        code: &[Op],
        mut at: usize,
        mut registers: Registers,
    ) -> Result<Option<u64>, Fault> {
        if self.frames == MAX_FRAMES {
            return Err(Fault::Forbidden("calls nest too deeply"));
        }
        self.frames += 1;
        let frame = self.machine.memory.allocate_frame();
        registers.0[usize::from(FRAME)] = Some(frame);
        let result = loop {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return Err(Fault::Endless);
            }
            let op = *code.get(at).ok_or(Fault::Forbidden("control runs off the end"))?;
            match self.step(code, op, &mut registers) {
                Ok(Flow::Next) => at += 1,
                Ok(Flow::Jump(target)) => at = target,
                Ok(Flow::Return(result)) => break result,
                Err(fault) => return Err(Fault::At(at, Box::new(fault))),
            }
        };
        self.machine.memory.release(frame);
        self.frames -= 1;
        Ok(result)
    }

    fn step(&mut self, code: &[Op], op: Op, registers: &mut Registers) -> Result<Flow, Fault> {
        match op {
            Op::Alu { op, wide, dst, src } => {
                let old = if op.reads_destination() { registers.get(dst)? } else { 0 };
                registers.set(dst, op.apply(wide, old, registers.operand(src)?))?;
            }
            Op::Swap { to, bits, dst } => {
                let value = registers.get(dst)? & low_mask(bits.into());
                let in_order = to == Some(self.machine.image.order);
                registers
                    .set(dst, if in_order { value } else { value.swap_bytes() >> (64 - bits) })?;
            }
            Op::LoadWide { dst, value } => registers.set(dst, self.wide(value)?)?,
            Op::Load { dst, from, signed } => {
                let value = self.load(registers.get(from.base)?, from)?;
                let extended = sign_extend(value, u32::from(from.size) * 8) as u64;
                registers.set(dst, if signed { extended } else { value })?;
            }
            Op::Store { to, src } => match registers.get(to.base)? {
                context::ADDRESS => self.packet.store(to, registers.operand(src)?)?,
                base => self.store(base, to, registers.operand(src)?)?,
            },
            Op::Atomic { op, at, src } => self.atomic(op, at, src, registers)?,
            Op::LoadPacket { size, index, offset } => {
                expect_context(registers.get(6)?)?;
                let index = index.map_or(Ok(0), |index| registers.get(index))?;
                let start = offset.wrapping_add(index as i32) as u32 as usize;
                let packet = self.packet.bytes(&self.machine.memory);
                let Some(bytes) = packet.get(start..start + usize::from(size)) else {
                    return Ok(Flow::Return(Some(0)));
                };
                registers.return_from_call(Some(Order::Big.read(bytes)));
            }
            Op::Goto(target) => return Ok(Flow::Jump(target)),
            // Its budget of rounds outlasts `MAX_STEPS`.
            Op::MayGoto(_) => {}
            Op::Branch { cond, wide, left, right, target } => {
                if cond.holds(wide, registers.get(left)?, registers.operand(right)?) {
                    return Ok(Flow::Jump(target));
                }
            }
            Op::Helper(TAIL_CALL) => return self.tail_call(registers),
            Op::Helper(number) => {
                let result = self.helper(code, number, registers)?;
                registers.return_from_call(Some(result));
            }
            Op::Kfunc(id) => registers.return_from_call(self.kfunc(id, registers)?),
            Op::Call(target) => {
                let mut callee = Registers::default();
                callee.0[1..6].copy_from_slice(&registers.0[1..6]);
                registers.return_from_call(self.call(code, target, callee)?);
            }
            Op::Exit => return Ok(Flow::Return(registers.0[0])),
        }
        Ok(Flow::Next)
    }

    fn wide(&mut self, value: Wide) -> Result<u64, Fault> {
        match value {
            Wide::Number(number) => Ok(number),
            Wide::Map(map) => Ok(MAP_HANDLES + u64::from(map)),
            Wide::Function(target) => Ok(FUNCTION_HANDLES + target as u64),
            Wide::MapValue(map, offset) => {
                let Machine { maps, memory, .. } = self.machine;
                let value = maps.get_mut(map as usize).and_then(|map| map.lookup(memory, &[0; 4]));
                Ok(value.ok_or(Fault::Forbidden("the map has no first value"))? + u64::from(offset))
            }
        }
    }

    fn address(&self, base: u64, access: Access) -> Result<u64, Fault> {
        let address = base.wrapping_add(access.offset as u64);
        if self.machine.memory.is_stack(address) && !address.is_multiple_of(access.size.into()) {
            return Err(Fault::Forbidden("a stack access is misaligned"));
        }
        Ok(address)
    }

    fn load(&mut self, base: u64, access: Access) -> Result<u64, Fault> {
        let (order, size) = (self.machine.image.order, usize::from(access.size));
        let is_cast =
            self.casts.contains(&base) && (0..=VIEW_BYTES - size as i16).contains(&access.offset);
        if is_cast || base >= KERNEL_MEMORY && !self.casts.contains(&base) {
            let address = base.wrapping_add(access.offset as u64);
            let bytes = self.probe(address, size)?.filter(|_| address >= USER_LIMIT);
            return Ok(bytes.map_or(0, |bytes| order.read(&bytes)));
        }
        let (address, memory) = (self.address(base, access)?, &self.machine.memory);
        self.machine.trace.steps.extend(memory.shared_span(address, size).map(Step::Load));
        match base {
            context::ADDRESS => self.packet.load(access, memory),
            _ => Ok(order.read(memory.read(address, size)?)),
        }
    }

    fn store(&mut self, base: u64, access: Access, value: u64) -> Result<(), Fault> {
        let address = self.address(base, access)?;
        let shared = self.machine.memory.shared_span(address, access.size.into());
        self.machine.trace.steps.extend(shared.map(Step::Store));
        self.machine.trace.writes_packet |= address >> 32 == self.packet.data >> 32;
        let bytes = self.machine.memory.write(address, access.size.into())?;
        self.machine.image.order.write(bytes, value);
        Ok(())
    }

    fn atomic(
        &mut self,
        op: Atomic,
        at: Access,
        src: Reg,
        registers: &mut Registers,
    ) -> Result<(), Fault> {
        let (base, operand) = (registers.get(at.base)?, registers.get(src)?);
        if !self.address(base, at)?.is_multiple_of(at.size.into()) {
            return Err(Fault::Forbidden("an atomic access is misaligned"));
        }
        let old = self.load(base, at)?;
        let (new, fetched_into) = match op {
            Atomic::Update(op, fetch) => (op.apply(true, old, operand), fetch.then_some(src)),
            Atomic::Exchange => (operand, Some(src)),
            Atomic::CompareExchange => {
                let expected = registers.get(0)? & low_mask(u32::from(at.size) * 8);
                (if old == expected { operand } else { old }, Some(0))
            }
        };
        self.store(base, at, new)?;
        fetched_into.map_or(Ok(()), |reg| registers.set(reg, old))
    }

    /// The target replaces the calling function alone, and returns to that function's caller.
    fn tail_call(&mut self, registers: &mut Registers) -> Result<Flow, Fault> {
        expect_context(registers.get(1)?)?;
        let (map, image) = (self.map_index(registers.get(2)?)?, self.machine.image);
        let key = image.order.word(registers.get(3)? as u32);
        let Machine { maps, memory, .. } = self.machine;
        let slot = maps[map].lookup(memory, &key).map(|at| image.order.read(memory.whole(at)));
        let target = slot.and_then(|index| image.programs.get(index as usize));
        let Some(target) = target.filter(|_| self.tail_calls < MAX_TAIL_CALLS) else {
            registers.return_from_call(None);
            return Ok(Flow::Next);
        };
        self.tail_calls += 1;
        let frames = std::mem::take(&mut self.frames);
        let result = self.call(&target.code, 0, Registers::with_arguments(&[context::ADDRESS]))?;
        self.frames = frames;
        Ok(Flow::Return(result))
    }

    pub fn map_index(&self, handle: u64) -> Result<usize, Fault> {
        let index = handle.wrapping_sub(MAP_HANDLES) as usize;
        let exists = index < self.machine.maps.len();
        exists.then_some(index).ok_or(Fault::Forbidden("a helper is passed no map"))
    }
}

pub fn expect_context(value: u64) -> Result<(), Fault> {
    (value == context::ADDRESS).then_some(()).ok_or(Fault::Forbidden("the context is not passed"))
}

//! One version of a function, executed symbolically up to the next thing that both must do.

use std::collections::BTreeMap;
use std::ops::Range;

use super::function::{Environment, Function};
use super::memory::{self, Memory};
use super::terms::{self, Atom, Bit, CONTEXT, KERNEL, MAP, PACKET, Sum, Terms, Word};
use crate::image::Context;
use crate::isa::{Access, Alu, Atomic, Cond, FRAME, Op, Operand, Order, Reg, Wide};
use crate::machine::helper::{CURRENT_TASK, PID_TGID, PROCESSOR_ID, UID_GID};

/// A register, or at a negative number the frame's byte at that offset.
pub type Cell = i64;

/// What both versions of a function are executed with.
pub struct World<'a> {
    pub terms: Terms,
    pub environment: &'a Environment,
    pub frame: Word,
    /// Stands for every register that is not set, and its low byte for every such stack byte.
    pub unset: Word,
    pub unset_byte: Word,
    /// The starts of the sections that never change.
    pub read_only: Vec<Word>,
    /// No frame byte below this offset is ever named.
    pub floor: i64,
}

#[derive(Clone)]
pub struct Side {
    pub at: usize,
    pub cells: BTreeMap<Cell, Word>,
    pub memory: Memory,
}

/// Where [`Side::run`] stops.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// With the condition for going to the target.
    Branch(Bit, usize),
    LoopHead,
    /// A call, an exit, or anything else that the other side must do too.
    Event(Op),
}

impl World<'_> {
    pub fn unset_value(&self, cell: Cell) -> Word {
        if cell < 0 { self.unset_byte } else { self.unset }
    }

    /// The offset of an address that is a fixed place in the frame.
    pub fn frame_offset(&self, address: &Sum) -> Option<i64> {
        let offset = address.constant as i64;
        (address.terms == [(self.frame, 1)] && (-4096..0).contains(&offset)).then_some(offset)
    }

    /// The frame bytes that an access of `size` bytes may touch.
    pub fn frame_extent(&self, address: &Sum, size: u64) -> Range<i64> {
        let others = address.terms.iter().filter(|&&term| term != (self.frame, 1));
        let slack =
            others.map(|&(word, multiple)| self.terms.range(word).1.saturating_mul(multiple));
        let (start, slack) = (address.constant as i64, slack.fold(0, u64::saturating_add));
        if !address.terms.contains(&(self.frame, 1)) || slack > 4096 || !(-4096..0).contains(&start)
        {
            return self.floor..0;
        }
        start..(start + (slack + size.min(4096)) as i64).min(0)
    }

    pub fn sum_word(&mut self, sum: &Sum) -> Word {
        let bits = self.terms.sum_bits(sum, 64);
        self.terms.word(bits)
    }

    fn patched(&mut self, key: u32, bits: u32) -> Word {
        self.terms.atom(Atom::Input("relocation", key.into()), bits, 0)
    }

    /// Whether a four-byte load at this offset of the context gives a whole pointer.
    fn is_packet_field(&self, offset: u64) -> bool {
        matches!(
            (self.environment.context, offset),
            (Some(Context::Xdp), 0 | 4 | 8) | (Some(Context::Skb), 76 | 80 | 140)
        )
    }
}

impl Side {
    pub fn get(&self, world: &World, cell: Cell) -> Word {
        self.cells.get(&cell).copied().unwrap_or_else(|| world.unset_value(cell))
    }

    pub fn register(&self, world: &World, reg: Reg) -> Word {
        if reg == FRAME { world.frame } else { self.get(world, reg.into()) }
    }

    fn operand(&self, world: &mut World, operand: Operand) -> Word {
        match operand {
            Operand::Reg(reg) => self.register(world, reg),
            Operand::Imm(imm) => world.terms.number(imm as u64),
        }
    }

    pub fn condition(
        &self,
        world: &mut World,
        cond: Cond,
        wide: bool,
        left: Reg,
        right: Operand,
    ) -> Bit {
        let (left, right) = (self.register(world, left), self.operand(world, right));
        world.terms.condition(cond, wide, left, right)
    }

    fn address(&self, world: &mut World, access: Access, patch: Option<u32>) -> Sum {
        let (mut base, mut offset) = (self.register(world, access.base), access.offset as u64);
        if let Some(key) = patch {
            let distance = world.patched(key, 15);
            (base, offset) = (world.terms.alu(Alu::Add, true, base, distance), 0);
        }
        let mut address = world.terms.as_sum(base, 64);
        address.constant = address.constant.wrapping_add(offset);
        address
    }

    /// The address of each byte, the least significant first.
    fn bytes(world: &World, address: &Sum, size: u8) -> Vec<Sum> {
        let is_big = world.environment.order == Order::Big;
        let distances = (0..size).map(|index| if is_big { size - 1 - index } else { index });
        let at = |distance: u8| address.constant.wrapping_add(distance.into());
        distances.map(|distance| Sum { constant: at(distance), ..address.clone() }).collect()
    }

    fn load_byte(&self, world: &mut World, address: Sum, size: u8) -> Word {
        if let Some(offset) = world.frame_offset(&address) {
            return self.get(world, offset);
        }
        let targets = memory::targets(&world.terms, &address);
        // A pointer that is loaded from anywhere but the frame is one of the kernel's.
        let mut loaded = if size == 8 { terms::OUTSIDE_FRAME } else { 0 };
        if address.terms.iter().any(|term| world.read_only.contains(&term.0)) {
            return Memory::new(world.unset).load(&mut world.terms, address, loaded);
        }
        let outside = self.memory.load(&mut world.terms, address.clone(), loaded);
        if targets & terms::FRAME == 0 {
            return outside;
        }
        let mut inputs = vec![world.sum_word(&address)];
        inputs.extend(world.frame_extent(&address, 1).map(|offset| self.get(world, offset)));
        inputs.extend((targets != terms::FRAME).then_some(outside));
        for &input in inputs.iter().skip(1).filter(|_| size == 8) {
            loaded |= world.terms.bit_targets(world.terms.bits(input)[7]);
        }
        world.terms.atom(Atom::Vague("byte at a variable offset", inputs), 8, loaded)
    }

    fn load(&self, world: &mut World, from: Access, patch: Option<u32>) -> Word {
        let address = self.address(world, from, patch);
        let in_context = memory::targets(&world.terms, &address) == CONTEXT;
        if in_context && from.size == 4 && world.is_packet_field(address.constant) {
            let field = self.memory.load(&mut world.terms, address, 0);
            return world.terms.atom(Atom::Vague("packet pointer", vec![field]), 64, PACKET);
        }
        let places = Self::bytes(world, &address, from.size);
        let bytes: Vec<Word> =
            places.into_iter().map(|at| self.load_byte(world, at, from.size)).collect();
        let value = world.terms.assemble(&bytes);
        match patch {
            // The loader may resize the access, so its size bounds nothing.
            Some(_) => world.terms.atom(Atom::Vague("relocated load", vec![value]), 64, KERNEL),
            None => value,
        }
    }

    fn store(&mut self, world: &mut World, to: Access, patch: Option<u32>, mut value: Word) {
        let address = self.address(world, to, patch);
        let targets = memory::targets(&world.terms, &address);
        if patch.is_some() {
            value = world.terms.atom(Atom::Vague("relocated store", vec![value]), 64, 0);
        }
        for (index, place) in (0..).zip(Self::bytes(world, &address, to.size)) {
            let byte = world.terms.slice(value, index * 8, 8);
            if let Some(offset) = world.frame_offset(&place) {
                self.cells.insert(offset, byte);
                continue;
            }
            if targets & terms::FRAME != 0 {
                let at = world.sum_word(&place);
                for offset in world.frame_extent(&place, 1) {
                    let (old, cell) = (self.get(world, offset), world.terms.number(offset as u64));
                    let top = |word| world.terms.bit_targets(world.terms.bits(word)[7]);
                    let targets = top(old) | top(byte);
                    let atom = Atom::Vague("byte perhaps overwritten", vec![cell, at, byte, old]);
                    self.cells.insert(offset, world.terms.atom(atom, 8, targets));
                }
            }
            if targets != terms::FRAME {
                self.memory.store(&world.terms, place, byte);
            }
        }
    }

    /// One thread's view: the value that is fetched, and where to.
    fn atomic(
        &mut self,
        world: &mut World,
        op: Atomic,
        at: Access,
        src: Reg,
    ) -> Option<(Reg, Word)> {
        let (old, operand) = (self.load(world, at, None), self.register(world, src));
        let (new, fetched_into) = match op {
            Atomic::Update(op, fetch) => {
                (world.terms.alu(op, true, old, operand), fetch.then_some(src))
            }
            Atomic::Exchange => (operand, Some(src)),
            Atomic::CompareExchange => {
                let expected =
                    world.terms.slice(self.register(world, 0), 0, u32::from(at.size) * 8);
                let differs = world.terms.differ(old, expected);
                (world.terms.choose(differs, old, operand), Some(0))
            }
        };
        self.store(world, at, None, new);
        fetched_into.map(|reg| (reg, old))
    }

    fn wide(world: &mut World, value: Wide, patch: Option<u32>) -> Word {
        match (value, patch) {
            (_, Some(key)) => world.patched(key, 64),
            (Wide::Number(number), _) => world.terms.number(number),
            (Wide::Map(key), _) => world.terms.atom(Atom::Input("map", key.into()), 64, 0),
            (Wide::Function(key), _) => {
                world.terms.atom(Atom::Input("function", key as u64), 64, 0)
            }
            (Wide::MapValue(key, offset), _) => {
                let start = world.terms.atom(Atom::Input("data", key.into()), 64, MAP);
                let offset = world.terms.number(offset.into());
                world.terms.alu(Alu::Add, true, start, offset)
            }
        }
    }

    /// Executes up to a stop. A loop's head does not stop it if it is `leaving` that head.
    pub fn run(
        &mut self,
        world: &mut World,
        function: &Function,
        heads: &[bool],
        mut leaving: bool,
    ) -> Stop {
        loop {
            if !std::mem::take(&mut leaving) && heads[self.at] {
                return Stop::LoopHead;
            }
            let (op, patch) = (function.code[self.at], function.patches.get(&self.at).copied());
            let assigned = match op {
                Op::Alu { op, wide, dst, src } => {
                    let src = match patch {
                        Some(key) => world.patched(key, 31),
                        None => self.operand(world, src),
                    };
                    Some((dst, world.terms.alu(op, wide, self.register(world, dst), src)))
                }
                Op::Swap { to, bits, dst } => {
                    let old = self.register(world, dst);
                    let byte = |index| world.terms.slice(old, index * 8, 8);
                    let mut bytes: Vec<Word> = (0..u32::from(bits) / 8).map(byte).collect();
                    if to != Some(world.environment.order) {
                        bytes.reverse();
                    }
                    Some((dst, world.terms.assemble(&bytes)))
                }
                Op::LoadWide { dst, value } => Some((dst, Self::wide(world, value, patch))),
                Op::Load { dst, from, signed } => {
                    let (value, bits) = (self.load(world, from, patch), u32::from(from.size) * 8);
                    Some((dst, if signed { world.terms.sign_extend(value, bits) } else { value }))
                }
                Op::Store { to, src } => {
                    let value = self.operand(world, src);
                    self.store(world, to, patch, value);
                    None
                }
                Op::Atomic { op, at, src } => self.atomic(world, op, at, src),
                Op::Helper(number @ (PROCESSOR_ID | PID_TGID | UID_GID | CURRENT_TASK)) => {
                    self.cells.retain(|cell, _| !(1..6).contains(cell));
                    Some((0, world.terms.atom(Atom::Input("answer", number as u64), 64, KERNEL)))
                }
                Op::Goto(target) => {
                    self.at = target;
                    continue;
                }
                Op::Branch { cond, wide, left, right, target } => {
                    let taken = self.condition(world, cond, wide, left, right);
                    let Some(taken) = taken.known() else { return Stop::Branch(taken, target) };
                    self.at = if taken { target } else { self.at + 1 };
                    continue;
                }
                _ => return Stop::Event(op),
            };
            self.cells.extend(assigned.map(|(dst, value)| (Cell::from(dst), value)));
            self.at += 1;
        }
    }
}

//! The symbolic state of one version of a function, and its loads and stores.

use std::collections::BTreeMap;
use std::ops::Range;

use super::memory::{self, Memory};
use super::names::Names;
use super::terms::{self, Atom, Bit, CONTEXT, KERNEL, Node, PACKET, Sum, Terms, Word};
use crate::function::{Context, Environment, Patch, Series, TaskField};
use crate::isa::{Access, Alu, Cond, FRAME, Operand, Order, Reg};

const PAGE_BITS: u32 = 12;

/// A register, or at a negative number the frame's byte at that offset.
pub type Cell = i64;

/// The current task.
pub struct Task {
    pub address: Word,
    /// What the two helpers for its ids return.
    pub pids: Word,
    pub owners: Word,
    /// The address of its name.
    pub name: Word,
    /// The address of its credentials, which is not null.
    credentials: Word,
}

impl Task {
    pub fn new(terms: &mut Terms) -> Self {
        let [address, pids, owners, name, other] =
            [0, 1, 2, 3, 4].map(|index| terms.atom(Atom::Input("task", index), 64, KERNEL));
        let bits = terms.bits(other);
        let credentials = terms.build(|_, index| if index == 63 { Bit::ONE } else { bits[index] });
        Self { address, pids, owners, name, credentials }
    }
}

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
    pub task: Task,
    pub names: Names,
    /// The series whose helpers are modelled, if any are.
    pub helpers_of: Option<Series>,
    /// Whether the function may write to the memory of a process, which is otherwise taken not to change.
    pub writes_process: bool,
}

#[derive(Clone)]
pub struct Side {
    pub at: usize,
    pub cells: BTreeMap<Cell, Word>,
    /// A bit for each register that holds the result of a cast.
    pub views: u64,
    pub memory: Memory,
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

    pub fn patched(&mut self, patch: Patch, bits: u32) -> Word {
        match (patch, self.helpers_of) {
            (Patch::Since(first), Some(series)) => self.terms.number((series >= first).into()),
            _ => self.terms.atom(Atom::Input("relocation", patch.key()), bits, 0),
        }
    }

    /// The key by which the environment knows a map.
    pub fn map_key(&self, map: Word) -> Option<u32> {
        let Node::Part(atom, _) = self.terms.nodes[self.terms.bits(map)[63].index()] else {
            return None;
        };
        let Atom::Input("map", key) = self.terms.atoms[atom as usize].0 else { return None };
        Some(key as u32)
    }

    /// Turns bytes in memory into those of a number from the lowest on, or back.
    pub fn in_order(&self, mut bytes: Vec<Word>) -> Vec<Word> {
        if self.environment.order == Order::Big {
            bytes.reverse();
        }
        bytes
    }

    /// Whether all of `size` bytes, which are less than a page, lie in mapped `pages`.
    pub fn are_mapped(
        &mut self,
        pages: &'static str,
        version: Word,
        start: &Sum,
        size: u64,
    ) -> Bit {
        let table = self.terms.atom(Atom::Vague(pages, vec![version]), 64, 0);
        let [first, last] = [0, size - 1].map(|distance| {
            let address = self.sum_word(&start.offset_by(distance));
            let page = self.terms.slice(address, PAGE_BITS, 64 - PAGE_BITS);
            let page = self.terms.as_sum(page, 64);
            self.terms.flag(Atom::Byte(table, page), 0)
        });
        self.terms.and(first, last)
    }

    fn task_field(&mut self, base: Word, size: u8, patch: Option<Patch>) -> Option<Word> {
        let Patch::Offset(field) = patch? else { return None };
        let Task { address, pids, owners, credentials, .. } = self.task;
        let (holder, word, low, bytes) = match field {
            TaskField::Pid => (address, pids, 0, 4),
            TaskField::Tgid => (address, pids, 32, 4),
            TaskField::Credentials => (address, credentials, 0, 8),
            TaskField::Uid => (credentials, owners, 0, 4),
            TaskField::Gid => (credentials, owners, 32, 4),
            TaskField::Name => return None,
        };
        (base == holder && size == bytes).then(|| self.terms.slice(word, low, u32::from(size) * 8))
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

    pub fn operand(&self, world: &mut World, operand: Operand) -> Word {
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

    fn address(&self, world: &mut World, access: Access, patch: Option<Patch>) -> Sum {
        let (mut base, mut offset) = (self.register(world, access.base), access.offset as u64);
        if let Some(key) = patch {
            let distance = world.patched(key, if world.helpers_of.is_some() { 31 } else { 15 });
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

    pub fn load_byte(&self, world: &mut World, address: Sum, size: u8) -> Word {
        if let Some(offset) = world.frame_offset(&address) {
            return self.get(world, offset);
        }
        let targets = memory::targets(&world.terms, &address);
        // A pointer that is loaded from anywhere but the frame is one of the kernel's.
        let mut loaded = if size == 8 { terms::OUTSIDE_FRAME } else { 0 };
        if address.terms == [(world.task.name, 1)] {
            return world.terms.atom(Atom::Byte(self.memory.version, address), 8, 0);
        }
        let section = world.read_only.iter().position(|&start| address.terms == [(start, 1)]);
        let place = section.map(|index| (world.environment.read_only[index], address.constant));
        if let Some(&byte) = place.and_then(|place| world.environment.frozen.get(&place)) {
            return world.terms.number(byte.into());
        }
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

    /// A load through a cast or a typed pointer, which gives zero where it faults.
    fn probe(&self, world: &mut World, address: &Sum, size: u8) -> Word {
        let (version, zero) = (self.memory.version, world.terms.number(0));
        let succeeds = world.are_mapped("kernel's pages", version, address, size.into());
        let places = Self::bytes(world, address, size).into_iter();
        let bytes = Vec::from_iter(places.map(|place| match world.helpers_of {
            Some(_) => world.terms.atom(Atom::Byte(version, place), 8, 0),
            None => self.load_byte(world, place, 1),
        }));
        let value = world.terms.assemble(&bytes);
        world.terms.choose(succeeds, value, zero)
    }

    pub fn load(&self, world: &mut World, from: Access, patch: Option<Patch>) -> Word {
        if let Some(field) = world.task_field(self.register(world, from.base), from.size, patch) {
            return field;
        }
        let address = self.address(world, from, patch);
        let may_be_frame = memory::targets(&world.terms, &address) & terms::FRAME != 0;
        // Where calls are replaced, a new load of a field is through a typed pointer, and of the field's own size.
        let may_fault =
            patch.map_or(self.views >> from.base & 1 == 1, |_| world.helpers_of.is_some());
        if may_fault && !may_be_frame {
            return self.probe(world, &address, from.size);
        }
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

    pub fn store(&mut self, world: &mut World, to: Access, patch: Option<Patch>, mut value: Word) {
        let address = self.address(world, to, patch);
        if patch.is_some() {
            value = world.terms.atom(Atom::Vague("relocated store", vec![value]), 64, 0);
        }
        for (index, place) in (0..).zip(Self::bytes(world, &address, to.size)) {
            let byte = world.terms.slice(value, index * 8, 8);
            let byte = world.names.exchange(&place, byte);
            self.store_byte(world, place, byte);
        }
    }

    pub fn store_byte(&mut self, world: &mut World, place: Sum, byte: Word) {
        if let Some(offset) = world.frame_offset(&place) {
            self.cells.insert(offset, byte);
            return;
        }
        let targets = memory::targets(&world.terms, &place);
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

    /// Sets a register. `is_view` tells whether it now holds the result of a cast.
    pub fn assign(&mut self, reg: Reg, value: Word, is_view: bool) {
        self.cells.insert(reg.into(), value);
        self.views = self.views & !(1 << reg) | u64::from(is_view) << reg;
    }

    pub fn return_from_call(&mut self, result: Word) {
        self.cells.retain(|cell, _| !(1..6).contains(cell));
        self.views &= !0x3f;
        self.cells.insert(0, result);
    }
}

//! What a register or a stack word may hold, and the state of all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{BitOr, Index, IndexMut};

use ebpf_ir::{FuncId, Reg};

use super::ids::{InstanceId, Local, SiteId};
use super::origin::Origins;
use crate::variables::VariableId;

/// A set of kinds of value. The empty set stands for a value that no path has set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Kinds(u16);

impl Kinds {
    /// Made of the code's own constants, as null is. It goes with any other kind.
    pub const LITERAL: Kinds = Kinds(1);
    /// Any other number, and so any heap pointer.
    pub const NUMBER: Kinds = Kinds(1 << 1);
    /// A number or one of the kernel's pointers: only its verifier can tell.
    pub const UNKNOWN: Kinds = Kinds(1 << 2);
    pub const VARIABLE: Kinds = Kinds(1 << 3);
    pub const STACK: Kinds = Kinds(1 << 4);
    pub const CONTEXT: Kinds = Kinds(1 << 5);
    /// A pointer to memory that holds only numbers: the packet, or a map's value.
    pub const MEMORY: Kinds = Kinds(1 << 6);
    /// A pointer to something that may hold more pointers.
    pub const OBJECT: Kinds = Kinds(1 << 7);
    pub const MAP: Kinds = Kinds(1 << 8);
    /// A map of sockets, or one whose values hold kptrs.
    pub const OBJECT_MAP: Kinds = Kinds(1 << 9);
    pub const FUNCTION: Kinds = Kinds(1 << 10);

    /// Pointers to what cannot move into the heap.
    pub const FIXED: Kinds = Kinds(0x3f << 5);
    /// Those, and pointers into the stack.
    pub const KERNEL: Kinds = Kinds(0x7f << 4);
    pub const POINTER: Kinds = Kinds(0xff << 3);
}

impl BitOr for Kinds {
    type Output = Kinds;

    fn bitor(self, other: Kinds) -> Kinds {
        Kinds(self.0 | other.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Value {
    pub kinds: Kinds,
    /// For a number: where it may have come from.
    pub origins: Origins,
    /// A literal, or a pointer's offset, if there is just one.
    pub exact: Option<i64>,
    /// For a pointer into the stack: the frame, and the last offset that was exact.
    pub stack: Option<(usize, i64)>,
    pub locals: BTreeSet<Local>,
    pub variables: BTreeSet<VariableId>,
    /// Whether that variable's address is a number to the verifier.
    pub is_confined: bool,
    /// The calls that may have acquired it.
    pub sites: BTreeSet<SiteId>,
    /// Whether it may be null although what was acquired is not, as the result of a cast may.
    pub is_cast: bool,
    /// For a map: the size of its keys, and of its values.
    pub key_bytes: u32,
    pub value_bytes: u32,
    /// The functions that it may point to, each with the instance that took the address.
    pub functions: BTreeSet<(InstanceId, FuncId)>,
}

impl Value {
    pub fn of(kinds: Kinds) -> Value {
        Value { kinds, ..Value::default() }
    }

    pub fn number(origins: Origins) -> Value {
        Value { origins, ..Value::of(Kinds::NUMBER) }
    }

    pub fn at(kinds: Kinds, exact: i64) -> Value {
        Value { exact: Some(exact), ..Value::of(kinds) }
    }

    pub fn may_be(&self, kinds: Kinds) -> bool {
        self.kinds.0 & kinds.0 != 0
    }

    pub fn is_unset(&self) -> bool {
        self.kinds.0 == 0
    }

    /// Whether it is sure to be a number to the verifier.
    pub fn is_scalar(&self) -> bool {
        !self.is_unset() && !self.may_be(Kinds::POINTER | Kinds::UNKNOWN)
    }

    /// Whether, given for a buffer, it may lead into the heap. Null stays null.
    pub fn may_be_heap_buffer(&self) -> bool {
        self.may_be(Kinds::NUMBER) || self.is_scalar() && self.literal() != Some(0)
    }

    pub fn literal(&self) -> Option<i64> {
        self.exact.filter(|_| self.kinds == Kinds::LITERAL)
    }

    /// The pointer after something has been added to it.
    pub fn moved(&self, by: Option<i64>) -> Value {
        let exact = self.exact.zip(by).map(|(exact, by)| exact.wrapping_add(by));
        let stack = self.stack.map(|(frame, near)| (frame, exact.unwrap_or(near)));
        Value { exact, stack, ..self.clone() }
    }

    pub fn join(&mut self, other: &Value) {
        if other.is_unset() || self == other {
            return;
        }
        // Null says nothing about the offset of the pointer that it stands in for.
        let yields_to = |a: &Value, b: &Value| {
            a.is_unset() || a.kinds == Kinds::LITERAL && b.may_be(Kinds::POINTER)
        };
        if yields_to(self, other) {
            self.exact = other.exact;
        } else if !yields_to(other, self) && self.exact != other.exact {
            self.exact = None;
        }
        self.kinds = self.kinds | other.kinds;
        self.origins = self.origins | other.origins;
        self.stack = self.stack.or(other.stack);
        self.is_confined |= other.is_confined;
        self.is_cast |= other.is_cast;
        self.key_bytes = self.key_bytes.max(other.key_bytes);
        self.locals.extend(&other.locals);
        self.value_bytes = self.value_bytes.max(other.value_bytes);
        self.variables.extend(&other.variables);
        self.sites.extend(&other.sites);
        self.functions.extend(&other.functions);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Frame {
    /// By offset divided by eight.
    pub words: BTreeMap<i64, Value>,
    /// What has been stored at offsets that are not known.
    pub scattered: Value,
    /// By offset, the bytes that are known, for the sake of formats.
    pub bytes: BTreeMap<i64, u8>,
}

/// What the program has taken and not given back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holdings {
    /// The sites that have run with no release since, even if they gave null.
    pub unreleased: BTreeSet<SiteId>,
    /// Those of them whose result has not been found to be null.
    pub held: BTreeSet<SiteId>,
    /// Those that ran again while they were held.
    pub held_twice: BTreeSet<SiteId>,
}

impl Holdings {
    pub fn join(&mut self, other: &Holdings) {
        self.unreleased.extend(&other.unreleased);
        self.held.extend(&other.held);
        self.held_twice.extend(&other.held_twice);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct State {
    regs: [Value; Reg::COUNT],
    /// The program's frame first.
    pub frames: Vec<Frame>,
    pub holdings: Holdings,
}

impl State {
    /// The state at the start of a function that is called in this one. No register is set yet.
    pub fn entered(&self) -> State {
        let mut state = State { regs: Default::default(), ..self.clone() };
        state[Reg::R10] =
            Value { stack: Some((self.frames.len(), 0)), ..Value::at(Kinds::STACK, 0) };
        state.frames.push(Frame::default());
        state
    }

    pub fn join(&mut self, other: &State) {
        self.regs.iter_mut().zip(&other.regs).for_each(|(mine, theirs)| mine.join(theirs));
        for (mine, theirs) in self.frames.iter_mut().zip(&other.frames) {
            mine.scattered.join(&theirs.scattered);
            mine.bytes.retain(|offset, byte| theirs.bytes.get(offset) == Some(byte));
            for (&word, value) in &theirs.words {
                mine.words.entry(word).or_default().join(value);
            }
        }
        self.holdings.join(&other.holdings);
    }

    /// Joins `state` into `target`, and says whether that changed it.
    pub fn merge(target: &mut Option<State>, state: &State) -> bool {
        let before = target.clone();
        target.get_or_insert_with(|| state.clone()).join(state);
        *target != before
    }

    /// What the stack word holds that a pointer into the stack leads to. An array's elements are
    /// alike, so where the offset is not known, the last one that was stands for it.
    pub fn read_stack(&self, pointer: &Value) -> Value {
        let Some((frame, near)) = pointer.stack else { return Value::default() };
        let Some(frame) = self.frames.get(frame) else { return Value::default() };
        let mut value = frame.words.get(&near.div_euclid(8)).unwrap_or(&frame.scattered).clone();
        let may_be_stale = value.literal() == Some(0) && frame.scattered.may_be(Kinds::NUMBER);
        if pointer.exact.is_none() || value.is_unset() || may_be_stale {
            value.join(&Value::of(Kinds::LITERAL));
        }
        value
    }

    /// Notes the bytes that are written to the stack, or that they are not known.
    pub fn spell(&mut self, pointer: &Value, bytes: impl IntoIterator<Item = Option<u8>>) {
        let Some(frame) = pointer.stack.and_then(|it| self.frames.get_mut(it.0)) else { return };
        for (offset, byte) in pointer.exact.into_iter().flat_map(|at| at..i64::MAX).zip(bytes) {
            match byte {
                Some(byte) => frame.bytes.insert(offset, byte),
                None => frame.bytes.remove(&offset),
            };
        }
    }

    pub fn write_stack(&mut self, pointer: &Value, value: Value) {
        let Some((frame, near)) = pointer.stack else { return };
        let Some(frame) = self.frames.get_mut(frame) else { return };
        let word = frame.words.entry(near.div_euclid(8)).or_default();
        if pointer.exact.is_some() {
            *word = value;
        } else {
            word.join(&value);
            frame.scattered.join(&value);
        }
    }
}

impl Index<Reg> for State {
    type Output = Value;

    fn index(&self, reg: Reg) -> &Value {
        &self.regs[reg.index()]
    }
}

impl IndexMut<Reg> for State {
    fn index_mut(&mut self, reg: Reg) -> &mut Value {
        &mut self.regs[reg.index()]
    }
}

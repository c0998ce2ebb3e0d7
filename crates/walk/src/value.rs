//! What a register or a spill holds on one path.

use ebpf_ir::MapId;
use ebpf_ir::series::{Ability, Series};

use crate::range::Range;

/// Where an instruction lies in a linked program, counted in slots.
pub(crate) type Pc = u32;

/// Whether what was added to a linked number counts where the link does not: in a pointer's offset, and against
/// a state without the link. So it is in 6.18. Debian's 6.12 has the mends, and so has 7.3.
pub(crate) fn minds_sums(series: Series) -> bool {
    series.has(Ability::Negation) && !series.has(Ability::CombinedCopies)
}

/// What a value is: the kernel's `bpf_reg_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Unset,
    Scalar,
    Context,
    /// A pointer into the frame at this depth.
    Stack(u8),
    Map(MapId),
    MapValue(MapId),
    /// A pointer to this many bytes, such as a record of a ring buffer.
    Memory(u32),
    Packet(Reach),
    PacketMeta(Reach),
    PacketEnd,
    /// A socket or another structure of the kernel's, whose layout is not modelled.
    Object,
    /// A pointer into an arena, which takes any arithmetic and any access.
    Arena,
    /// One of the program's functions.
    Callback(u32),
    /// Only in a stack word: an iterator, and whether it may have more to give.
    Iterator(bool),
    /// Only in a stack word.
    Dynptr,
}

/// What tests have shown about a pointer into the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// This many bytes lie within the packet, counted without the pointer's constant offset.
    Bytes(u16),
    AtOrPastEnd,
    PastEnd,
}

/// A value, with all that the verifier knows of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    pub kind: Kind,
    /// Whether a pointer may be null.
    pub is_nullable: bool,
    /// Whether what we take for a number may be a pointer to the kernel, whose BTF we do not have.
    pub may_point: bool,
    /// Whether the kernel will know more, once the loader has done its part. No failure is blamed on it.
    pub is_guess: bool,
    /// Whether that guess is a number which the kernel will know exactly.
    pub is_setting: bool,
    /// Whether a number is precise already, until the next checkpoint. So is whatever is combined with it.
    pub is_precise: bool,
    /// Whether a number is that of its link plus `offset`.
    pub is_sum: bool,
    /// Whether a number once had an `offset` that no pointer may have. Linux 6.18 keeps it when the link ends.
    pub had_large_offset: bool,
    /// Values with the same id, other than zero, learn from each other's tests.
    pub id: u32,
    /// The acquired resource that it stands for, or zero.
    pub resource: u32,
    /// The constant part of a pointer's offset.
    pub offset: i32,
    /// The instruction that made it.
    pub set_at: Pc,
    /// A number, or the variable part of a pointer's offset.
    pub range: Range,
}

impl Value {
    pub const UNSET: Value = Value { kind: Kind::Unset, ..Value::UNKNOWN };
    pub const UNKNOWN: Value = Value::scalar(Range::ANY);
    /// What may be a number or a kernel's pointer.
    pub const FOREIGN: Value = Value { may_point: true, ..Value::UNKNOWN };
    /// What only the loader or the kernel knows.
    pub const GUESS: Value = Value { is_guess: true, ..Value::FOREIGN };
    /// An undefined symbol: a number that the loader fills in, or the address of one.
    pub const EXTERN: Value = Value { is_setting: true, ..Value::GUESS };

    pub const fn scalar(range: Range) -> Value {
        Value {
            kind: Kind::Scalar,
            is_nullable: false,
            may_point: false,
            is_guess: false,
            is_setting: false,
            is_precise: false,
            is_sum: false,
            had_large_offset: false,
            id: 0,
            resource: 0,
            offset: 0,
            set_at: 0,
            range,
        }
    }

    pub const fn constant(value: u64) -> Value {
        Value::scalar(Range::constant(value))
    }

    pub const fn pointer(kind: Kind) -> Value {
        Value { kind, ..Value::scalar(Range::ZERO) }
    }

    pub fn is_scalar(&self) -> bool {
        self.kind == Kind::Scalar
    }

    pub fn is_packet(&self) -> bool {
        matches!(self.kind, Kind::Packet(_) | Kind::PacketMeta(_) | Kind::PacketEnd)
    }

    pub fn as_constant(&self) -> Option<u64> {
        self.range.as_constant().filter(|_| self.is_scalar())
    }

    /// A number with this range that is made from this value alone.
    pub fn turned_into(&self, range: Range) -> Value {
        Value {
            is_guess: self.is_guess,
            is_setting: self.is_setting,
            is_precise: self.is_precise,
            ..Value::scalar(range)
        }
    }

    /// Whether the kernel will know the number exactly.
    pub fn is_fixed_by_load(&self) -> bool {
        self.is_setting || self.as_constant().is_some()
    }

    pub fn unlink(&mut self) {
        (self.id, self.is_sum, self.offset, self.had_large_offset) = (0, false, 0, false);
    }

    /// Whether both are the same to the verifier, their ids apart.
    pub fn is_like(&self, other: &Value) -> bool {
        (self.kind, self.is_nullable, self.is_sum, self.offset)
            == (other.kind, other.is_nullable, other.is_sum, other.offset)
            && self.range == other.range
    }

    pub fn is_identical(&self, other: &Value) -> bool {
        (self.id, self.resource) == (other.id, other.resource) && self.is_like(other)
    }
}

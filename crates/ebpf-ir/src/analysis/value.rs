//! What one register or stack word holds.

use super::bounds::{Bounds, smear};
use crate::{AluOp, CoreValue, MapId, SectionId, Size, Width};

/// What a value is to the verifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A number.
    Scalar,
    /// A number that is this CO-RE field offset.
    FieldOffset(CoreValue<i32>),
    /// The unmodified context.
    Context,
    /// A pointer into this function's frame. Its offset counts from the frame's lowest byte.
    Frame,
    /// Anything, a pointer into this function's frame included.
    MaybeFrame,
    /// A pointer into this section of global variables.
    Data(SectionId),
    /// A map. One that the code names by a descriptor or an index has that for its offset.
    Map {
        /// Which, if that is known.
        id: MapId,
        /// Whether a lookup gives plain memory.
        plain: bool,
    },
    /// A number, or a pointer to plain memory that others may share, such as a map's value.
    Memory,
    /// A number, or a pointer into the packet or to its end.
    Packet,
    /// Anything but a pointer into this function's frame.
    Unknown,
}

/// The memory that an access goes to. No two of the first four overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Region {
    /// This function's frame.
    Frame,
    /// The packet.
    Packet,
    /// A map's value, or the like. Others may change it at any time.
    Shared,
    /// The context.
    Context,
    /// Anywhere but this function's frame.
    Outside,
    /// Anywhere.
    #[default]
    Anywhere,
}

impl Region {
    /// Whether the verifier takes accesses of any size there, and gives them no special meaning.
    pub fn is_plain(self) -> bool {
        matches!(self, Region::Frame | Region::Packet | Region::Shared)
    }

    /// Whether an access to one region can touch the other.
    pub fn may_overlap(self, other: Region) -> bool {
        match (self, other) {
            (Region::Outside, Region::Frame) | (Region::Frame, Region::Outside) => false,
            (Region::Outside | Region::Anywhere, _) | (_, Region::Outside | Region::Anywhere) => {
                true
            }
            _ => self == other,
        }
    }
}

/// Whether an instruction that only extends 32 bits to 64 made a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extension {
    /// No.
    #[default]
    None,
    /// Its upper half is zero.
    Zero,
    /// Its upper half repeats bit 31.
    Sign,
}

/// Everything that a register may hold at one point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// What it is.
    pub kind: Kind,
    /// How it was extended.
    pub extension: Extension,
    /// How often it has been copied or spilled, up to a few. The verifier links such copies.
    pub(super) copies: u8,
    /// Whether it may be a copy plus a constant. See `Quirk::SumsWipeBounds`.
    pub(super) is_linked_sum: bool,
    /// Whether it is the result of a lookup, which a test for null turns into the number zero.
    is_looked_up: bool,
    /// The bounds of a number, or of a pointer's offset.
    seen: Bounds,
    /// The bits that can truly be one, which may be fewer than the verifier thinks.
    possible_ones: u64,
}

impl Value {
    /// Copies beyond this many need not be counted: see `Quirk::SixLinks`.
    pub(super) const MANY_COPIES: u8 = 4;

    /// A value of which only the kind is known.
    pub const fn of(kind: Kind) -> Value {
        Value::pointer(kind, Bounds::ANY)
    }

    /// A pointer with an offset.
    pub const fn pointer(kind: Kind, offset: Bounds) -> Value {
        Value {
            kind,
            extension: Extension::None,
            copies: 0,
            is_linked_sum: false,
            is_looked_up: false,
            seen: offset,
            possible_ones: u64::MAX,
        }
    }

    pub(super) fn looked_up() -> Value {
        Value { is_looked_up: true, ..Value::pointer(Kind::Memory, Bounds::constant(0)) }
    }

    pub(super) fn is_looked_up(&self) -> bool {
        self.is_looked_up
    }

    pub(super) fn become_null(&mut self) {
        *self = Value { copies: self.copies, ..Value::constant(0) };
    }

    /// A number.
    pub fn scalar(seen: Bounds) -> Value {
        Value { possible_ones: seen.possible_ones(), ..Value::pointer(Kind::Scalar, seen) }
    }

    /// A known number.
    pub fn constant(value: u64) -> Value {
        Value::scalar(Bounds::constant(value))
    }

    /// A number of which the verifier knows nothing, although it has no bit outside `mask`.
    pub(super) fn unseen(mask: u64) -> Value {
        Value { possible_ones: mask, ..Value::of(Kind::Scalar) }
    }

    /// Whether this is sure to be a number.
    pub fn is_scalar(&self) -> bool {
        matches!(self.kind, Kind::Scalar | Kind::FieldOffset(_))
    }

    /// Whether this is a pointer or null, in any program that loads and goes on to use it.
    pub fn is_pointer(&self) -> bool {
        matches!(
            self.kind,
            Kind::Context | Kind::Frame | Kind::Data(_) | Kind::Map { .. } | Kind::Memory
        )
    }

    /// Whether this may point into the function's frame.
    pub fn may_be_frame(&self) -> bool {
        matches!(self.kind, Kind::Frame | Kind::MaybeFrame)
    }

    /// Whether this is a number, or an argument or the like that may be one.
    pub fn may_be_number(&self) -> bool {
        self.is_scalar() || self.kind == Kind::Unknown
    }

    /// Whether this may be a number that the verifier links to another.
    pub(super) fn is_linked(&self) -> bool {
        self.may_be_number() && (self.copies > 0 || self.is_linked_sum)
    }

    /// What the verifier knows of the number.
    pub fn bounds(&self) -> Bounds {
        if self.is_scalar() { self.seen } else { Bounds::ANY }
    }

    /// What the verifier knows of the pointer's offset.
    pub fn offset(&self) -> Bounds {
        if self.is_scalar() { Bounds::ANY } else { self.seen }
    }

    /// The number, if the verifier knows it.
    pub fn as_constant(&self) -> Option<u64> {
        self.bounds().as_constant()
    }

    /// The bits that can truly be one.
    pub fn possible_ones(&self) -> u64 {
        self.possible_ones
    }

    /// Whether the verifier knows that the value is a number of this size.
    pub fn fits(&self, size: Size) -> bool {
        self.bounds().max() <= size.mask()
    }

    /// Whether both are sure to be the same number or address.
    pub fn is_same_as(&self, other: &Value) -> bool {
        let exact =
            matches!(self.kind, Kind::Scalar | Kind::Frame | Kind::Data(_) | Kind::Map { .. });
        exact
            && self.kind == other.kind
            && self.seen == other.seen
            && self.seen.as_constant().is_some()
    }

    /// Where an access through this value goes. A number is not dereferenced in a program that loads.
    pub fn region(&self) -> Region {
        match self.kind {
            Kind::Frame => Region::Frame,
            Kind::MaybeFrame => Region::Anywhere,
            Kind::Packet => Region::Packet,
            Kind::Memory | Kind::Data(_) => Region::Shared,
            Kind::Context => Region::Context,
            Kind::Scalar | Kind::FieldOffset(_) | Kind::Map { .. } | Kind::Unknown => {
                Region::Outside
            }
        }
    }

    pub(super) fn narrow_to(&mut self, seen: Bounds) {
        self.seen = seen;
        self.possible_ones &= seen.possible_ones();
    }

    /// Drops what the verifier may drop when it widens a loop's state: all but constants.
    pub(super) fn forget_range(&mut self) {
        if self.is_scalar() && self.seen.as_constant().is_none() {
            self.seen = Bounds::ANY;
        }
    }

    /// A value that stands for both.
    pub fn join(&self, other: &Value) -> Value {
        use Kind::*;
        let both = self.seen.join(other.seen);
        let (kind, seen) = match (self.kind, other.kind) {
            (mine, theirs) if mine == theirs => (mine, both),
            (Scalar | FieldOffset(_), Scalar | FieldOffset(_)) => (Scalar, both),
            (Frame | MaybeFrame, _) | (_, Frame | MaybeFrame) => (MaybeFrame, Bounds::ANY),
            (Map { plain, .. }, Map { plain: theirs, .. }) if plain == theirs => {
                (Map { id: MapId::UNKNOWN, plain }, Bounds::ANY)
            }
            (Memory | Data(_), Memory | Data(_)) => (Memory, both),
            (Memory | Data(_), Scalar) => (Memory, self.seen),
            (Scalar, Memory | Data(_)) => (Memory, other.seen),
            (Packet, Scalar) => (Packet, self.seen),
            (Scalar, Packet) => (Packet, other.seen),
            _ => (Unknown, Bounds::ANY),
        };
        Value {
            kind,
            extension: if self.extension == other.extension {
                self.extension
            } else {
                Extension::None
            },
            copies: self.copies.max(other.copies),
            is_linked_sum: self.is_linked_sum || other.is_linked_sum,
            is_looked_up: kind == Kind::Memory
                && [self, other].iter().all(|value| value.is_looked_up || value.is_scalar()),
            seen,
            possible_ones: self.possible_ones | other.possible_ones,
        }
    }

    /// Like [`Value::join`], but repeating it soon stops changing anything.
    pub(super) fn widen(&self, other: &Value) -> Value {
        let mut wide = self.join(other);
        let half = |bits: u64| if bits <= Width::W32.mask() { Width::W32.mask() } else { u64::MAX };
        if wide.seen != self.seen {
            wide.seen = Bounds::within(half(wide.seen.possible_ones()));
        }
        if wide.possible_ones != self.possible_ones {
            wide.possible_ones = half(wide.possible_ones);
        }
        if wide.copies != self.copies {
            wide.copies = Value::MANY_COPIES;
        }
        wide
    }

    /// The result of an operation other than a 64-bit move.
    pub fn apply(&self, op: AluOp, width: Width, src: &Value) -> Value {
        let scalars = self.is_scalar() && src.is_scalar();
        if width == Width::W64 && !scalars {
            match op {
                AluOp::Add if self.is_scalar() => return src.moved(op, self),
                AluOp::Add | AluOp::Sub => return self.moved(op, src),
                _ if self.may_be_frame() || src.may_be_frame() => {
                    return Value::of(Kind::MaybeFrame);
                }
                _ => {}
            }
        }
        // The difference of two pointers is unknown in all 64 bits.
        let unseen = op == AluOp::Sub && !scalars;
        let seen = if unseen { Bounds::ANY } else { self.bounds().apply(op, width, src.bounds()) };
        let (a, b) = (self.possible_ones & width.mask(), src.possible_ones & width.mask());
        let count = src.as_constant().filter(|_| op.is_shift());
        let possible_ones = match (op, count) {
            (AluOp::Mov, _) => b,
            (AluOp::And, _) => a & b,
            (AluOp::Or | AluOp::Xor, _) => a | b,
            (AluOp::Add, _) => a.checked_add(b).map_or(u64::MAX, smear),
            (AluOp::Mul, _) => a.checked_mul(b).map_or(u64::MAX, smear),
            (_, Some(count)) => op.apply(width, a, count),
            (AluOp::Div | AluOp::Mod | AluOp::Rsh, _) => smear(a),
            _ => u64::MAX,
        };
        let extension = match (op, width, count) {
            (AluOp::Mov, ..) => Extension::Zero,
            (AluOp::Add, Width::W32, _) if b == 0 => Extension::Zero,
            (AluOp::Arsh, Width::W64, Some(32..64)) => Extension::Sign,
            _ => Extension::None,
        };
        let possible_ones = possible_ones & seen.possible_ones() & width.mask();
        Value { extension, possible_ones, ..Value::scalar(seen) }
    }

    /// The sum or difference, when either side may be a pointer.
    fn moved(&self, op: AluOp, by: &Value) -> Value {
        match self.kind {
            Kind::Frame | Kind::Data(_) | Kind::Memory | Kind::Packet if by.is_scalar() => {
                let offset = match by.seen.as_constant() {
                    Some(addend) if op == AluOp::Add => self.seen.plus(addend),
                    _ => self.seen.apply(op, Width::W64, by.seen),
                };
                Value::pointer(self.kind, offset)
            }
            _ if self.may_be_frame() || by.may_be_frame() => Value::of(Kind::MaybeFrame),
            Kind::Packet if by.kind == Kind::Packet => Value::of(Kind::Packet),
            // Two pointers cannot be added, so one that is sure to be a pointer decides the kind.
            Kind::Data(_) if op == AluOp::Add => Value::of(self.kind),
            _ => Value::of(Kind::Unknown),
        }
    }
}

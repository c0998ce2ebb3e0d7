//! What calls are given, and what they and other instructions do to memory.

use std::rc::Rc;

use ebpf_ir::analysis::Globals;
use ebpf_ir::{FuncId, Object, ProgramType, Reg, Size};

use super::range::Range;
use super::state::State;
use super::sum::{Atom, Location, Meaning, Sum};

/// No packet is as long.
pub(super) const LENGTHS: Range = Range::between(0, i32::MAX as i64);

/// What a function may assume of an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Passed {
    Unset,
    Number(Range),
    Context,
    /// `left` bytes are sure to lie there.
    Packet {
        offset: Range,
        left: i64,
    },
    PacketEnd,
    /// A pointer to other memory, or null.
    Pointer,
    Unknown,
}

/// The arguments of a call, from `r1`.
pub type Arguments = [Passed; 5];

impl Passed {
    /// What holds for both.
    pub fn join(self, other: Passed) -> Passed {
        match (self, other) {
            (Passed::Number(one), Passed::Number(other)) => Passed::Number(one.hull(other)),
            (
                Passed::Packet { offset, left },
                Passed::Packet { offset: other, left: other_left },
            ) => Passed::Packet { offset: offset.hull(other), left: left.min(other_left) },
            _ if self == other => self,
            _ => Passed::Unknown,
        }
    }

    /// The same kind of thing, without bounds.
    pub(super) fn loosened(self) -> Passed {
        match self {
            Passed::Number(_) => Passed::Number(Range::ANY),
            Passed::Packet { .. } => Passed::Packet { offset: Range::ANY, left: i64::MIN },
            _ => self,
        }
    }
}

/// Bytes that an instruction may read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touch {
    /// The register that points there.
    pub reg: Reg,
    /// What they lie in, if that is known.
    pub base: Option<Atom>,
    /// The offset of the first, and of the one after the last, which is `i64::MAX` if they may go on and on.
    pub bytes: (i64, i64),
    /// What happens to them.
    pub usage: Usage,
}

/// What happens to bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    /// They may be read.
    Read,
    /// They may be written, and are not read.
    Written,
    /// All of them are written, and not read.
    Replaced,
    /// They may be read and written.
    Updated,
    /// The same, and the kernel may keep an object of its own there.
    Lent,
}

impl Usage {
    /// Whether what was there may matter.
    pub fn reads(self) -> bool {
        !matches!(self, Usage::Written | Usage::Replaced)
    }

    /// Whether they may change.
    pub fn writes(self) -> bool {
        self != Usage::Read
    }
}

/// What a call of a function does, for given arguments.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    /// What it gives back, unless it never returns.
    pub result: Option<Passed>,
    /// What it does through its arguments: the register, the offsets from there, and the use.
    pub touches: Vec<(Reg, (i64, i64), Usage)>,
    /// The most that it does through other pointers.
    pub wild: Option<Usage>,
    /// Whether it may keep or return a pointer that it was given, or reach one in a way that is not seen.
    pub leaks: bool,
}

/// What the analysis of a function needs to know of the others.
pub(super) trait Surroundings {
    fn object(&self) -> &Object;
    fn globals(&self) -> &Globals;
    fn program_type(&self) -> Option<ProgramType>;
    /// Nothing is known of a function that may be replaced.
    fn effects(&self, function: FuncId, arguments: Arguments) -> Option<Rc<Effects>>;
    fn moves_packet(&self, function: FuncId) -> bool;
    /// Is told of the instructions that have been analysed.
    fn count_steps(&self, steps: usize);
}

impl State {
    /// What a callee may assume of a value.
    pub fn passed(&self, value: Option<&Sum>) -> Passed {
        let Some(value) = value else { return Passed::Unset };
        let Some((base, offset)) = self.pointer(value) else {
            return if self.atoms.is_number(value) {
                Passed::Number(self.range(value))
            } else {
                Passed::Unknown
            };
        };
        match *self.atoms.meaning(base) {
            Meaning::Context if offset == Range::constant(0) => Passed::Context,
            Meaning::Context => Passed::Unknown,
            Meaning::Packet if *value == self.packet_end() => Passed::PacketEnd,
            Meaning::Packet => Passed::Packet { offset, left: self.bytes_left(value) },
            _ => Passed::Pointer,
        }
    }

    /// Puts what was passed into a register. `made` gives the meaning of a number, or of anything.
    pub(super) fn receive(&mut self, reg: Reg, passed: Passed, made: impl Fn(bool) -> Meaning) {
        let value = match passed {
            Passed::Unset => None,
            Passed::Number(range) if range.stride == 0 => Some(range.min.into()),
            Passed::Number(range) => Some(self.atom(made(true), range)),
            Passed::Context => Some(self.atom(Meaning::Context, Range::ANY)),
            Passed::Packet { offset, left } => {
                let pointer = self.atom(made(true), offset).plus(self.atoms.get(Meaning::Packet));
                self.note(
                    &self.packet_end().minus(&pointer),
                    Range::between(left, if left == i64::MIN { i64::MAX } else { 1 << 62 }),
                );
                Some(pointer)
            }
            Passed::PacketEnd => Some(self.packet_end()),
            Passed::Pointer => Some(self.atom(Meaning::Argument(reg), Range::ANY)),
            Passed::Unknown => Some(self.atom(made(false), Range::ANY)),
        };
        self.put(Location::Reg(reg), value);
    }

    /// What is touched from `bytes.0` to `bytes.1` past the pointer in `reg`.
    pub(super) fn touch(&self, reg: Reg, bytes: (i64, i64), usage: Usage) -> Option<Touch> {
        let pointer = self.reg(reg)?;
        let Some((base, offset)) = self.pointer(pointer) else {
            return pointer.as_constant().is_none().then_some(Touch {
                reg,
                base: None,
                bytes,
                usage,
            });
        };
        let usage =
            if usage == Usage::Replaced && offset.stride > 0 { Usage::Written } else { usage };
        let end = if bytes.1 == i64::MAX { bytes.1 } else { offset.max.saturating_add(bytes.1) };
        let bytes = (offset.min.saturating_add(bytes.0), end);
        Some(Touch { reg, base: Some(base), bytes, usage })
    }

    /// Forgets what the stack held where this writes.
    pub(super) fn overwrite(&mut self, touch: Touch) {
        let (start, end) = match touch.base {
            _ if !touch.usage.writes() => return,
            Some(base) if *self.atoms.meaning(base) == Meaning::Frame => touch.bytes,
            None if self.has_escaped => (i64::MIN, i64::MAX),
            _ => return,
        };
        let mut zeros = Vec::new();
        self.stack.retain(|&offset, (size, value)| {
            let (first, after) = (i64::from(offset), i64::from(offset) + size.bytes() as i64);
            let is_hit = first < end && start < after;
            let may_stay = touch.usage != Usage::Replaced || touch.base.is_none();
            self.has_escaped |= is_hit && may_stay && self.atoms.is_local(value);
            if is_hit && *size == Size::B8 && value.as_constant() == Some(0) {
                zeros.extend(
                    [offset, offset.saturating_add(4)]
                        .into_iter()
                        .filter(|&half| i64::from(half) + 4 <= start || end <= half.into()),
                );
            }
            !is_hit
        });
        self.stack.extend(zeros.into_iter().map(|offset| (offset, (Size::B4, Sum::default()))));
    }

    /// Whether these bytes hold a pointer into a frame.
    pub(super) fn holds_local(&self, touch: Touch) -> bool {
        let is_within = |offset: i16| {
            touch.bytes.0 < i64::from(offset) + 8 && i64::from(offset) < touch.bytes.1
        };
        touch.base.is_some_and(|base| *self.atoms.meaning(base) == Meaning::Frame)
            && self
                .stack
                .iter()
                .any(|(&offset, (_, value))| is_within(offset) && self.atoms.is_local(value))
    }

    /// The packet has moved. Pointers into it are void, and numbers that came from its length are only numbers.
    pub(super) fn forget_packet(&mut self, made: impl Fn(Location, bool) -> Meaning) {
        let old = [Meaning::Packet, Meaning::Length].map(|meaning| self.atoms.get(meaning));
        let is_stale = |sum: &Sum| self.atoms.roots(sum).iter().any(|atom| old.contains(atom));
        let stale = self.values().filter(|it| is_stale(it.1));
        let stale = Vec::from_iter(
            stale.map(|(location, sum)| (location, self.atoms.is_number(sum), self.range(sum))),
        );
        self.retain(|atom| !old.contains(&atom));
        for (location, is_number, range) in stale {
            let value = self.atom(made(location, is_number), range);
            self.put(location, Some(value));
        }
        self.atom(Meaning::Length, LENGTHS);
    }
}

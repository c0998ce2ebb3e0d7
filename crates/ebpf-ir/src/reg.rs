//! Registers and sets of them.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

/// One of `r0` to `r10`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Reg {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    /// The read-only frame pointer.
    R10,
}

impl Reg {
    /// How many registers there are.
    pub const COUNT: usize = 11;
    /// Every register, in order.
    pub const ALL: [Reg; Reg::COUNT] = {
        use Reg::*;
        [R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, R10]
    };

    /// The register with this number, if there is one.
    pub fn new(number: u8) -> Option<Reg> {
        Reg::ALL.get(usize::from(number)).copied()
    }

    /// The register's number.
    pub fn index(self) -> usize {
        self as usize
    }
}

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.index())
    }
}

impl fmt::Debug for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A set of registers. It iterates from the lowest.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RegSet(u16);

impl RegSet {
    /// No register.
    pub const EMPTY: RegSet = RegSet(0);
    /// `r1` to `r5`.
    pub const ARGUMENTS: RegSet = RegSet(0b11_1110);
    /// `r0` to `r5`, which no call preserves.
    pub const CALLER_SAVED: RegSet = RegSet(0b11_1111);
    /// `r6` to `r9`.
    pub const CALLEE_SAVED: RegSet = RegSet(0b11_1100_0000);
    /// `r0` to `r9`.
    pub const WRITABLE: RegSet = RegSet(0b11_1111_1111);

    /// The registers that carry the first `count` arguments of a call.
    pub fn arguments(count: usize) -> RegSet {
        RegSet(((1 << count.min(5)) - 1) << 1)
    }

    /// Whether `reg` is a member.
    pub fn contains(self, reg: Reg) -> bool {
        self.0 & (1 << reg.index()) != 0
    }

    /// Adds `reg`.
    pub fn insert(&mut self, reg: Reg) {
        self.0 |= 1 << reg.index();
    }

    /// Takes `reg` out.
    pub fn remove(&mut self, reg: Reg) {
        self.0 &= !(1 << reg.index());
    }

    /// Adds `reg` or takes it out.
    pub fn set(&mut self, reg: Reg, member: bool) {
        if member { self.insert(reg) } else { self.remove(reg) }
    }

    /// Whether there is no member.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// A bit for each member.
    pub fn bits(self) -> u16 {
        self.0
    }

    /// The number of members.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// The members, from the lowest.
    pub fn iter(self) -> impl Iterator<Item = Reg> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let reg = Reg::new(rest.trailing_zeros() as u8)?;
            rest &= rest - 1;
            Some(reg)
        })
    }
}

impl From<Reg> for RegSet {
    fn from(reg: Reg) -> RegSet {
        RegSet(1 << reg.index())
    }
}

impl From<Option<Reg>> for RegSet {
    fn from(reg: Option<Reg>) -> RegSet {
        reg.map_or(RegSet::EMPTY, RegSet::from)
    }
}

impl FromIterator<Reg> for RegSet {
    fn from_iter<I: IntoIterator<Item = Reg>>(regs: I) -> RegSet {
        regs.into_iter().fold(RegSet::EMPTY, |set, reg| set | reg)
    }
}

impl<T: Into<RegSet>> BitOr<T> for RegSet {
    type Output = RegSet;

    fn bitor(self, other: T) -> RegSet {
        RegSet(self.0 | other.into().0)
    }
}

impl<T: Into<RegSet>> BitOrAssign<T> for RegSet {
    fn bitor_assign(&mut self, other: T) {
        self.0 |= other.into().0;
    }
}

impl BitAnd for RegSet {
    type Output = RegSet;

    fn bitand(self, other: RegSet) -> RegSet {
        RegSet(self.0 & other.0)
    }
}

impl<T: Into<RegSet>> Sub<T> for RegSet {
    type Output = RegSet;

    fn sub(self, other: T) -> RegSet {
        RegSet(self.0 & !other.into().0)
    }
}

impl fmt::Debug for RegSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

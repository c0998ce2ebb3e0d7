//! What a filter reads.

use std::fmt;

use serde::Serialize;

use crate::abi::Abi;

/// A system call as a filter sees it: the kernel's `struct seccomp_data`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Call {
    /// An `AUDIT_ARCH_` value.
    pub arch: u32,
    /// The call's number. Those of x32 have bit 30 set.
    pub number: u32,
    /// Where it was made.
    pub instruction_pointer: u64,
    /// Its arguments.
    pub args: [u64; 6],
}

impl Call {
    /// Stands for a pointer whose value cannot be known yet.
    pub(crate) const SOME_ADDRESS: u64 = 0x10_0000;

    /// The call of this name, with every argument 0.
    pub fn named(abi: Abi, name: &str) -> Option<Call> {
        let (number, _) = abi.calls().find(|&(_, other)| other == name)?;
        Some(Call { arch: abi.arch(), number, ..Call::default() })
    }

    /// Its ABI, if that is one whose names are known.
    pub fn abi(&self) -> Option<Abi> {
        Abi::of(self.arch, self.number)
    }

    /// Its name, if it has one.
    pub fn name(&self) -> Option<&'static str> {
        self.abi()?.call_name(self.number)
    }

    pub(crate) fn word(&self, word: Word) -> u32 {
        let half = |whole: u64| (whole >> (32 * (word.0 % 2))) as u32;
        match word.0 {
            0 => self.number,
            1 => self.arch,
            2 | 3 => half(self.instruction_pointer),
            index => half(self.args[usize::from(index) / 2 - 2]),
        }
    }

    pub(crate) fn from_words(words: [u32; Word::COUNT]) -> Call {
        let whole = |index: usize| u64::from(words[index + 1]) << 32 | u64::from(words[index]);
        Call {
            number: words[0],
            arch: words[1],
            instruction_pointer: whole(2),
            args: std::array::from_fn(|arg| whole(4 + 2 * arg)),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name)?,
            None => write!(f, "syscall {}", Number(self.number.into()))?,
        }
        write!(f, "({})", self.args.map(|arg| Number(arg).to_string()).join(", "))?;
        match self.abi() {
            Some(abi) => write!(f, " on {abi}")?,
            None => write!(f, " on architecture {:#x}", self.arch)?,
        }
        match self.instruction_pointer {
            0 => Ok(()),
            address => write!(f, " from address {address:#x}"),
        }
    }
}

/// Decimal if it is small enough to be a count or a call's number.
pub(crate) struct Number(pub u64);

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 1024 { write!(f, "{}", self.0) } else { write!(f, "{:#x}", self.0) }
    }
}

/// One of the 32-bit words of a [`Call`], by its position in memory on a little-endian machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Word(u8);

impl Word {
    pub const COUNT: usize = 16;
    pub const BYTES: u32 = 4 * Word::COUNT as u32;
    pub const NUMBER: Word = Word(0);
    pub const ARCH: Word = Word(1);

    /// The order in which diagrams test words. The kernel's cache needs the first two first, and a
    /// high half usually decides whether the low half matters.
    const ORDER: [u8; Word::COUNT] = [1, 0, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14, 3, 2];

    pub fn at(offset: u32) -> Option<Word> {
        (offset < Word::BYTES && offset.is_multiple_of(4)).then_some(Word((offset / 4) as u8))
    }

    pub fn all() -> impl Iterator<Item = Word> {
        Word::ORDER.into_iter().map(Word)
    }

    pub fn offset(self) -> u32 {
        4 * u32::from(self.0)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Its place in the order of testing.
    pub fn rank(self) -> u32 {
        Word::all().take_while(|&word| word != self).count() as u32
    }

    pub fn of_rank(rank: u32) -> Word {
        Word(Word::ORDER[rank as usize])
    }

    /// The field that it is part of.
    pub fn field(self) -> &'static str {
        const WIDE: [&str; 7] = ["ip", "arg0", "arg1", "arg2", "arg3", "arg4", "arg5"];
        match self {
            Word::NUMBER => "nr",
            Word::ARCH => "arch",
            _ => WIDE[self.index() / 2 - 1],
        }
    }
}

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let half = if self.0 < 2 { "" } else { [".low", ".high"][self.index() % 2] };
        write!(f, "{}{half}", self.field())
    }
}

/// A set of words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words(u16);

impl Words {
    pub fn of(word: Word) -> Words {
        Words(1 << word.0)
    }

    pub fn union(self, other: Words) -> Words {
        Words(self.0 | other.0)
    }

    pub fn contains(self, word: Word) -> bool {
        self.0 >> word.0 & 1 == 1
    }

    /// Whether it holds no word but the architecture and the number.
    pub fn only_dispatch(self) -> bool {
        self.0 < 4
    }
}

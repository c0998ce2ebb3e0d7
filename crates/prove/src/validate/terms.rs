//! Symbolic values as 64 separate bits, each a node of one hash-consed graph.
//!
//! Shifts, masks, extensions, swaps and byte-wise assembly only rearrange bits, so however a value
//! was put together it comes out as the same [`Word`].

use std::ops::Not;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::isa::Alu;

pub type Interned<T> = indexmap::IndexSet<T, FxBuildHasher>;

/// A node, with the lowest bit set if it is negated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bit(u32);

impl Bit {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(1);

    pub fn constant(value: bool) -> Self {
        Self(value.into())
    }

    pub fn known(self) -> Option<bool> {
        (self.0 < 2).then_some(self == Self::ONE)
    }

    pub fn is_negated(self) -> bool {
        self.0 & 1 == 1
    }

    pub fn plain(self) -> Self {
        Self(self.0 & !1)
    }

    pub fn flipped_if(self, flip: bool) -> Self {
        Self(self.0 ^ u32::from(flip))
    }

    pub fn index(self) -> usize {
        self.0 as usize / 2
    }
}

impl Not for Bit {
    type Output = Self;

    fn not(self) -> Self {
        self.flipped_if(true)
    }
}

pub type Bits = [Bit; 64];

/// An interned [`Bits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Word(pub u32);

/// The kinds of memory that a value may point to, as a set.
pub type Targets = u8;
pub const FRAME: Targets = 1;
pub const PACKET: Targets = 2;
pub const MAP: Targets = 4;
pub const CONTEXT: Targets = 8;
pub const KERNEL: Targets = 16;
pub const OUTSIDE_FRAME: Targets = PACKET | MAP | CONTEXT | KERNEL;

/// A sum of multiples of words, and a constant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Sum {
    pub terms: Vec<(Word, u64)>,
    pub constant: u64,
}

/// A value whose bits are not taken apart any further.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Atom {
    /// An input, which may be anything. The tag says what the number counts.
    Input(&'static str, u64),
    /// A value of which we merely know too little, such as one that changes in a loop.
    Vague(&'static str, Vec<Word>),
    /// The byte at an address, in a version of memory.
    Byte(Word, Sum),
    Sum(u32, Sum),
    Operation(Alu, bool, Word, Word),
    /// Whether any of the bits is set.
    Any(Vec<Bit>),
    Below(Word, Word),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Zero,
    Part(u32, u8),
    And(Bit, Bit),
    Xor(Bit, Bit),
    /// The second if the first is set, or else the third.
    Choice(Bit, Bit, Bit),
}

pub struct Terms {
    pub atoms: Interned<(Atom, Targets)>,
    pub nodes: Interned<Node>,
    words: Interned<Bits>,
    /// By word, what [`Terms::range`] gives.
    ranges: Vec<(u64, u64)>,
    numbers: FxHashMap<u64, Word>,
    slices: FxHashMap<(Word, u32, u32), Word>,
    /// By node.
    targets: Vec<Targets>,
    /// What a word is the sum of, modulo a power of two.
    pub sums: FxHashMap<(Word, u32), Sum>,
}

impl Terms {
    pub fn new() -> Self {
        Self {
            atoms: Interned::default(),
            nodes: Interned::from_iter([Node::Zero]),
            words: Interned::default(),
            ranges: Vec::new(),
            numbers: FxHashMap::default(),
            slices: FxHashMap::default(),
            targets: vec![0],
            sums: FxHashMap::default(),
        }
    }

    pub fn word(&mut self, bits: Bits) -> Word {
        let (index, is_new) = self.words.insert_full(bits);
        if is_new {
            let append = |(min, max): (u64, u64), &bit: &Bit| {
                (min << 1 | u64::from(bit == Bit::ONE), max << 1 | u64::from(bit != Bit::ZERO))
            };
            self.ranges.push(bits.iter().rev().fold((0, 0), append));
        }
        Word(index as u32)
    }

    pub fn bits(&self, word: Word) -> Bits {
        self.words[word.0 as usize]
    }

    pub fn build(&mut self, mut bit: impl FnMut(&mut Self, usize) -> Bit) -> Word {
        let bits = std::array::from_fn(|index| bit(self, index));
        self.word(bits)
    }

    pub fn number(&mut self, value: u64) -> Word {
        self.numbers.get(&value).copied().unwrap_or_else(|| {
            let word = self.build(|_, index| Bit::constant(value >> index & 1 == 1));
            *self.numbers.entry(value).or_insert(word)
        })
    }

    /// The least and greatest unsigned values that the known bits allow.
    pub fn range(&self, word: Word) -> (u64, u64) {
        self.ranges[word.0 as usize]
    }

    pub fn known(&self, word: Word) -> Option<u64> {
        let (min, max) = self.range(word);
        (min == max).then_some(min)
    }

    /// `count` bits from bit `low` on, zero-extended.
    pub fn slice(&mut self, word: Word, low: u32, count: u32) -> Word {
        self.slices.get(&(word, low, count)).copied().unwrap_or_else(|| {
            let (mut bits, range) = ([Bit::ZERO; 64], low as usize..(low + count) as usize);
            bits[..range.len()].copy_from_slice(&self.words[word.0 as usize][range]);
            let slice = self.word(bits);
            *self.slices.entry((word, low, count)).or_insert(slice)
        })
    }

    /// Bytes as one word, the first being least significant.
    pub fn assemble(&mut self, bytes: &[Word]) -> Word {
        self.build(|terms, index| {
            bytes.get(index / 8).map_or(Bit::ZERO, |byte| terms.words[byte.0 as usize][index % 8])
        })
    }

    pub fn sign_extend(&mut self, word: Word, from: u32) -> Word {
        let bits = self.bits(word);
        self.build(|_, index| bits[index.min(from as usize - 1)])
    }

    pub fn bit_targets(&self, bit: Bit) -> Targets {
        self.targets[bit.index()]
    }

    /// Only a whole register holds a pointer, so its top bit tells.
    pub fn targets(&self, word: Word) -> Targets {
        self.bit_targets(self.words[word.0 as usize][63])
    }

    pub fn node(&mut self, node: Node) -> Bit {
        let (index, is_new) = self.nodes.insert_full(node);
        if is_new {
            self.targets.push(match node {
                Node::Part(atom, _) => self.atoms[atom as usize].1,
                Node::Choice(_, a, b) => self.bit_targets(a) | self.bit_targets(b),
                _ => 0,
            });
        }
        Bit(index as u32 * 2)
    }

    pub fn intern(&mut self, atom: Atom, targets: Targets) -> u32 {
        self.atoms.insert_full((atom, targets)).0 as u32
    }

    /// The low `count` bits of an atom.
    pub fn atom(&mut self, atom: Atom, count: u32, targets: Targets) -> Word {
        let atom = self.intern(atom, targets);
        self.build(|terms, index| match index < count as usize {
            true => terms.node(Node::Part(atom, index as u8)),
            false => Bit::ZERO,
        })
    }

    pub fn flag(&mut self, atom: Atom, targets: Targets) -> Bit {
        let atom = self.intern(atom, targets);
        self.node(Node::Part(atom, 0))
    }

    pub fn and(&mut self, a: Bit, b: Bit) -> Bit {
        match (a.min(b), a.max(b)) {
            (a, b) if a == Bit::ZERO || a == !b => Bit::ZERO,
            (a, b) if a == Bit::ONE || a == b => b,
            (a, b) => self.node(Node::And(a, b)),
        }
    }

    pub fn or(&mut self, a: Bit, b: Bit) -> Bit {
        // The two sides of a branch meet again, which leaves the condition out of the path.
        if let (Node::And(p, q), Node::And(r, s)) = (self.nodes[a.index()], self.nodes[b.index()])
            && !a.is_negated()
            && !b.is_negated()
        {
            let arrangements = [(p, q, r, s), (p, q, s, r), (q, p, r, s), (q, p, s, r)];
            if let Some(same) = arrangements.iter().find(|(p, q, r, s)| p == r && *q == !*s) {
                return same.0;
            }
        }
        !self.and(!a, !b)
    }

    pub fn xor(&mut self, a: Bit, b: Bit) -> Bit {
        let plain = match (a.plain().min(b.plain()), a.plain().max(b.plain())) {
            (a, b) if a == b => Bit::ZERO,
            (Bit::ZERO, b) => b,
            (a, b) => self.node(Node::Xor(a, b)),
        };
        plain.flipped_if(a.is_negated() != b.is_negated())
    }

    pub fn choose(&mut self, condition: Bit, then: Word, otherwise: Word) -> Word {
        if let Some(holds) = condition.known().or((then == otherwise).then_some(true)) {
            return if holds { then } else { otherwise };
        }
        let (a, b) = (self.bits(then), self.bits(otherwise));
        self.build(|terms, i| match a[i] == b[i] {
            true => a[i],
            false => terms.node(Node::Choice(condition, a[i], b[i])),
        })
    }

    pub fn any(&mut self, bits: impl IntoIterator<Item = Bit>) -> Bit {
        let mut bits: Vec<Bit> = bits.into_iter().filter(|&bit| bit != Bit::ZERO).collect();
        bits.sort_unstable();
        bits.dedup();
        match bits[..] {
            [] => Bit::ZERO,
            [only] | [only @ Bit::ONE, ..] => only,
            _ => self.flag(Atom::Any(bits), 0),
        }
    }

    pub fn differ(&mut self, a: Word, b: Word) -> Bit {
        if a == b {
            return Bit::ZERO;
        }
        let (a, b) = (self.bits(a), self.bits(b));
        let differences: Bits = std::array::from_fn(|index| self.xor(a[index], b[index]));
        self.any(differences)
    }

    /// The nodes whose values follow plainly from `fact` being set.
    pub fn consequences(&self, fact: Bit) -> FxHashMap<Bit, Bit> {
        let mut zeros = vec![!fact];
        if let Node::Part(atom, _) = self.nodes[fact.index()] {
            match (&self.atoms[atom as usize].0, fact.is_negated()) {
                (Atom::Any(bits), true) => zeros.extend(bits),
                (&Atom::Below(small, large), false) | (&Atom::Below(large, small), true) => {
                    let free = 64 - self.range(large).1.leading_zeros() as usize;
                    zeros.extend(&self.bits(small)[free..]);
                }
                _ => {}
            }
        }
        let unknown = zeros.into_iter().filter(|bit| bit.known().is_none());
        unknown.map(|bit| (bit.plain(), Bit::constant(bit.is_negated()))).collect()
    }

    pub fn substitute(&mut self, word: Word, values: &FxHashMap<Bit, Bit>) -> Word {
        let (min, max) = self.range(word);
        let (mut unknown, mut new) = (min ^ max, None);
        while unknown != 0 {
            let index = unknown.trailing_zeros() as usize;
            let bit = self.words[word.0 as usize][index];
            if let Some(to) = values.get(&bit.plain()) {
                new.get_or_insert_with(|| self.bits(word))[index] = to.flipped_if(bit.is_negated());
            }
            unknown &= unknown - 1;
        }
        new.map_or(word, |bits| self.word(bits))
    }
}

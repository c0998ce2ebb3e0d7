//! The two versions side by side, and what must hold when they call, return or meet.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::memory;
use super::side::{Cell, Side, World};
use super::terms::{Atom, Bit, CONTEXT, FRAME, MAP, OUTSIDE_FRAME, Sum, Targets, Word};
use crate::helpers::{MAP_LOOKUP, RINGBUF_RESERVE};
use crate::isa::{Alu, Op};
use crate::signatures::signature;

/// The cells that hold the versions of memory while states are merged.
const VERSION: Cell = 1000;
const CONTEXT_VERSION: Cell = 1001;

/// Something that must hold whenever `path` does.
pub struct Claim {
    pub path: Bit,
    pub holds: Bit,
    pub subject: &'static str,
    /// Whether its failure would show a difference, rather than a limit of this validator.
    pub is_exact: bool,
    pub at: [usize; 2],
    /// A part of `path` that is usually enough.
    pub cheaper_path: Option<Bit>,
}

/// What a walk over the function collects.
#[derive(Default)]
pub struct Ledger {
    pub claims: Vec<Claim>,
    inputs: u64,
}

impl Ledger {
    pub fn input(&mut self, world: &mut World, bits: u32, targets: Targets) -> Word {
        self.inputs += 1;
        world.terms.atom(Atom::Input("effect", self.inputs), bits, targets)
    }
}

#[derive(Clone)]
pub struct Pair {
    /// Set exactly when execution comes this way.
    pub path: Bit,
    pub sides: [Side; 2],
}

/// Frame bytes that a call can reach, from a start on each side.
struct Reach {
    starts: [i64; 2],
    length: i64,
    is_written: bool,
}

impl Pair {
    pub fn at(&self) -> [usize; 2] {
        [self.sides[0].at, self.sides[1].at]
    }

    pub fn claim(&self, ledger: &mut Ledger, holds: Bit, subject: &'static str, is_exact: bool) {
        if holds != Bit::ONE {
            ledger.claims.push(Claim {
                path: self.path,
                holds,
                subject,
                is_exact,
                at: self.at(),
                cheaper_path: None,
            });
        }
    }

    fn same(world: &mut World, values: impl IntoIterator<Item = [Word; 2]>) -> Bit {
        let differences: Vec<Bit> =
            values.into_iter().map(|[a, b]| world.terms.differ(a, b)).collect();
        !world.terms.any(differences)
    }

    fn register(&self, world: &World, reg: u8) -> [Word; 2] {
        self.sides.each_ref().map(|side| side.register(world, reg))
    }

    /// Takes one side of a branch.
    pub fn assume(&mut self, world: &mut World, fact: Bit) {
        self.path = world.terms.and(self.path, fact);
        let values = world.terms.consequences(fact);
        let mut done = FxHashMap::default();
        for word in self.sides.iter_mut().flat_map(|side| side.cells.values_mut()) {
            *word = *done.entry(*word).or_insert_with(|| world.terms.substitute(*word, &values));
        }
    }

    /// Every cell that either side has set, with the version of memory.
    pub fn cells(&self) -> BTreeSet<(usize, Cell)> {
        let of = |side: usize| self.sides[side].cells.keys().map(move |&cell| (side, cell));
        let versions =
            [VERSION, CONTEXT_VERSION].into_iter().flat_map(|cell| [(0, cell), (1, cell)]);
        of(0).chain(of(1)).chain(versions).collect()
    }

    /// The cells that may hold something else in `other`.
    fn differing_cells(&self, other: &Self) -> Vec<(usize, Cell)> {
        let mut cells = Vec::new();
        for (side, (ours, theirs)) in self.sides.iter().zip(&other.sides).enumerate() {
            let changed =
                ours.cells.iter().filter(|(cell, word)| theirs.cells.get(cell) != Some(word));
            let added = theirs.cells.iter().filter(|(cell, _)| !ours.cells.contains_key(cell));
            let own = changed.chain(added).map(|(&cell, _)| cell).chain([VERSION, CONTEXT_VERSION]);
            cells.extend(own.map(|cell| (side, cell)));
        }
        cells
    }

    pub fn get(&self, world: &World, (side, cell): (usize, Cell)) -> Word {
        let side = &self.sides[side];
        match cell {
            VERSION => side.memory.version,
            CONTEXT_VERSION => side.memory.context_version,
            _ => side.get(world, cell),
        }
    }

    pub fn set(&mut self, (side, cell): (usize, Cell), word: Word) {
        match cell {
            VERSION => self.sides[side].memory.version = word,
            CONTEXT_VERSION => self.sides[side].memory.context_version = word,
            _ => drop(self.sides[side].cells.insert(cell, word)),
        }
    }

    /// The state that is `other` if execution came its way, and else `self`.
    pub fn merge(mut self, other: &Self, world: &mut World) -> Self {
        let mut done = FxHashMap::default();
        for cell in self.differing_cells(other) {
            let (theirs, ours) = (other.get(world, cell), self.get(world, cell));
            let choose = || world.terms.choose(other.path, theirs, ours);
            self.set(cell, *done.entry((theirs, ours)).or_insert_with(choose));
        }
        self.sides
            .iter_mut()
            .zip(&other.sides)
            .for_each(|(ours, theirs)| ours.views &= theirs.views);
        self.path = world.terms.or(self.path, other.path);
        self
    }

    fn renew_memory(&mut self, world: &mut World, atom: Atom, changes_context: bool) {
        let version = world.terms.atom(atom, 1, 0);
        self.sides.iter_mut().for_each(|side| side.memory.renew(version, changes_context));
    }

    /// Claims that both sides have written the same since they last did, and starts afresh.
    pub fn settle_memory(&mut self, world: &mut World, ledger: &mut Ledger) {
        if !self.sides.iter().any(|side| side.memory.is_written()) {
            return;
        }
        let [before, after] = self.sides.each_ref().map(|side| side.memory.writes());
        if before != after {
            let same_places =
                before.iter().map(|write| &write.0).eq(after.iter().map(|write| &write.0));
            let mut pairs = Vec::new();
            if before.len() == after.len() && (same_places || before[0].0.terms != after[0].0.terms)
            {
                for (a, b) in before.iter().zip(&after) {
                    pairs.extend([[world.sum_word(&a.0), world.sum_word(&b.0)], [a.1, b.1]]);
                }
            } else {
                // A write that only one side makes must leave the byte as it was.
                for (address, _) in before.into_iter().chain(after) {
                    let load = |side: &Side| side.memory.load(&mut world.terms, address.clone(), 0);
                    pairs.push(self.sides.each_ref().map(load));
                }
            }
            let same = Self::same(world, pairs);
            self.claim(ledger, same, "the memory that is written", same_places);
        }
        let name = ledger.input(world, 1, 0);
        let changes_context = self.sides.iter().any(|side| side.memory.may_have_written_context());
        self.renew_memory(world, Atom::Vague("memory after writes", vec![name]), changes_context);
    }

    /// Claims that each byte of a name was exchanged for its equal.
    pub fn settle_names(&self, world: &mut World, ledger: &mut Ledger) {
        world.names.forget();
        for bytes in std::mem::take(&mut world.names.exchanged).chunks(16) {
            let (path, at, cheaper_path) = (self.path, self.at(), Some(Bit::ONE));
            let holds = Self::same(world, bytes.iter().copied());
            ledger.claims.push(Claim {
                path,
                holds,
                subject: "the task's name",
                is_exact: false,
                at,
                cheaper_path,
            });
        }
    }

    pub fn exit(&mut self, world: &mut World, ledger: &mut Ledger) {
        self.settle_memory(world, ledger);
        let results = self.register(world, 0);
        if results[0] != world.unset {
            let bits = world.environment.result_bits;
            let results = results.map(|result| world.terms.slice(result, 0, bits));
            let same = Self::same(world, [results]);
            self.claim(ledger, same, "the result", true);
        }
    }

    /// The most bytes that a helper touches through the argument in `reg`, if they are bounded.
    fn extent(&self, world: &World, letters: &str, reg: u8) -> Option<u64> {
        let size_in = |reg| world.terms.range(self.sides[0].register(world, reg)).1;
        let sizes = || {
            let key = world.map_key(self.sides[0].register(world, letters.find('m')? as u8 + 1))?;
            world.environment.map_sizes.get(&key).copied()
        };
        match letters.as_bytes()[usize::from(reg) - 1] {
            b'k' => Some(sizes().map_or(u64::MAX, |(key, _)| key.into())),
            b'v' | b'V' => Some(sizes().map_or(u64::MAX, |(_, value)| value.into())),
            b'r' | b'w' | b'o' => Some(size_in(reg + 1)),
            b's' => Some(size_in(2)),
            b'8' => Some(8),
            _ => None,
        }
    }

    /// What a call reaches through a pointer that may be into the frame, and whether the two
    /// pointers may differ because only the bytes behind them matter.
    fn reach(&self, world: &mut World, letters: &str, reg: u8) -> (Reach, bool) {
        let is_written = !b"kvrs".contains(&letters.as_bytes()[usize::from(reg) - 1]);
        let addresses: [Sum; 2] =
            self.register(world, reg).map(|word| world.terms.as_sum(word, 64));
        let size = self.extent(world, letters, reg);
        let bytes = size.map_or(world.floor..0, |size| world.frame_extent(&addresses[0], size));
        let (length, starts) = (bytes.end - bytes.start, [bytes.start; 2]);
        match (size, addresses.map(|address| world.frame_offset(&address))) {
            (Some(_), [Some(a), Some(b)]) => (Reach { starts: [a, b], length, is_written }, true),
            _ => (Reach { starts, length, is_written }, false),
        }
    }

    fn call(&mut self, world: &mut World, ledger: &mut Ledger, letters: &str, result: Targets) {
        self.settle_memory(world, ledger);
        let (mut reaches, mut escaped, mut changes_context) = (Vec::new(), 0, false);
        for (reg, letter) in (1..).zip(letters.bytes()).filter(|(_, letter)| *letter != b'-') {
            let values = self.register(world, reg);
            let address = world.terms.as_sum(values[0], 64);
            // An address of the context can be in the frame too.
            changes_context |=
                letter == b'.' && world.terms.targets(values[0]) & (CONTEXT | FRAME) != 0;
            if memory::targets(&world.terms, &address) & FRAME != 0 {
                let (reach, may_differ) = self.reach(world, letters, reg);
                let size = self.extent(world, letters, reg);
                let bytes = (0..reach.length).map(|index| {
                    [0, 1].map(|side| self.sides[side].get(world, reach.starts[side] + index))
                });
                let has_fixed_size =
                    || world.terms.known(self.sides[0].register(world, reg + 1)).is_some();
                let is_read = !(letter == b'o' && may_differ && has_fixed_size());
                let set: Vec<_> =
                    bytes.filter(|bytes| is_read && bytes[0] != world.unset_byte).collect();
                let same = Self::same(world, set);
                let is_exact = may_differ && size.is_some_and(|size| size == reach.length as u64);
                self.claim(ledger, same, "the stack that a call is given", is_exact);
                escaped |= if size.is_none() { FRAME } else { 0 };
                reaches.push(reach);
                if may_differ {
                    continue;
                }
            }
            if values[0] != world.unset {
                let same = Self::same(world, [values]);
                self.claim(
                    ledger,
                    same,
                    "the arguments of a call",
                    world.terms.targets(values[0]) & FRAME == 0,
                );
            }
        }
        for reach in reaches.iter().filter(|reach| reach.is_written) {
            for index in 0..reach.length {
                let byte = ledger.input(world, 8, OUTSIDE_FRAME | escaped);
                let cells = [0, 1].map(|side| (side, reach.starts[side] + index));
                cells.into_iter().filter(|cell| cell.1 < 0).for_each(|cell| self.set(cell, byte));
            }
        }
        let result = ledger.input(world, 64, result | escaped);
        self.sides.iter_mut().for_each(|side| side.return_from_call(result));
        let name = ledger.input(world, 1, 0);
        self.renew_memory(world, Atom::Vague("memory after a call", vec![name]), changes_context);
    }

    /// Lets both sides make the call that they stand at, or returns `false` if these differ.
    pub fn event(&mut self, world: &mut World, ledger: &mut Ledger, ops: [Op; 2]) -> bool {
        match ops {
            [Op::Helper(a), Op::Helper(b)] if a == b => {
                let result =
                    if matches!(a, MAP_LOOKUP | RINGBUF_RESERVE) { MAP } else { OUTSIDE_FRAME };
                self.call(world, ledger, signature(a), result);
            }
            [Op::Kfunc(a), Op::Kfunc(b)] if a == b => {
                let letters = world.environment.arguments.get(&(a as u32));
                self.call(world, ledger, letters.map_or(".....", String::as_str), OUTSIDE_FRAME);
            }
            [Op::LoadPacket { size: a, .. }, Op::LoadPacket { size: b, .. }] if a == b => {
                for (side, op) in self.sides.iter_mut().zip(ops) {
                    let Op::LoadPacket { index, offset, .. } = op else { continue };
                    let (offset, zero) = (world.terms.number(offset as u64), world.terms.number(0));
                    let index = index.map_or(zero, |index| side.register(world, index));
                    side.cells.insert(2, world.terms.alu(Alu::Add, false, index, offset));
                    side.cells.insert(1, side.register(world, 6));
                }
                self.call(world, ledger, "..", 0);
                let loaded = ledger.input(world, u32::from(a) * 8, 0);
                (0..2).for_each(|side| self.set((side, 0), loaded));
            }
            _ => return false,
        }
        self.sides.iter_mut().for_each(|side| side.at += 1);
        true
    }
}

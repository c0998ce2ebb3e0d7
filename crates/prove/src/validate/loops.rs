//! Loop invariants of the form "these bits keep their values, and those stay equal to each other".
//!
//! The first guess is that nothing changes. Each time a way back to the head contradicts the guess,
//! bits are told apart by what they hold there, and the function is walked again.

use rustc_hash::FxHashMap;

use super::pair::Pair;
use super::side::{Cell, World};
use super::terms::{Atom, Interned, Targets, Word};

/// Bits with the same mark and the same value on entry are taken to be equal in every round.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Mark {
    /// Zero for a bit that never changes.
    group: u32,
    targets: Targets,
}

#[derive(Default)]
pub struct Invariant {
    marks: FxHashMap<(usize, Cell), [Mark; 64]>,
    groups: u32,
}

impl Invariant {
    /// Turns the state on entry into that of any round. `name` is unique to the loop.
    pub fn generalize(&self, world: &mut World, pair: &mut Pair, name: Word) {
        let mut variables = Interned::default();
        for (&cell, marks) in &self.marks {
            let entry = world.terms.bits(pair.get(world, cell));
            let word = world.terms.build(|terms, index| {
                let (mark, entry) = (marks[index], entry[index]);
                if mark.group == 0 {
                    return entry;
                }
                let number = variables.insert_full((mark, entry)).0;
                let number = terms.number(number as u64);
                let targets = mark.targets | terms.bit_targets(entry);
                terms.flag(Atom::Vague("loop variable", vec![name, number]), targets)
            });
            pair.set(cell, word);
        }
    }

    /// Checks a state that comes back to the head, and returns whether the guess had to weaken.
    pub fn weaken(&mut self, world: &mut World, head: &Pair, back: &Pair) -> bool {
        let cells: Vec<_> = head.cells().union(&back.cells()).copied().collect();
        let (mut first_seen, mut groups) = (FxHashMap::default(), FxHashMap::default());
        let mut weakened = false;
        for cell in cells {
            let (old, new) = (head.get(world, cell), back.get(world, cell));
            if old == new && !self.marks.contains_key(&cell) {
                continue;
            }
            let (old, new) = (world.terms.bits(old), world.terms.bits(new));
            let marks = self.marks.entry(cell).or_insert([Mark::default(); 64]);
            for (index, mark) in marks.iter_mut().enumerate() {
                let (old, new) = (old[index], new[index]);
                let holds = match mark.group {
                    0 => old == new,
                    _ => *first_seen.entry(old).or_insert(new) == new,
                };
                let targets = world.terms.bit_targets(new);
                if !holds {
                    mark.group = *groups.entry((old, new)).or_insert_with(|| {
                        self.groups += 1;
                        self.groups
                    });
                }
                let gains_targets = targets & !world.terms.bit_targets(old) != 0;
                mark.targets |= if mark.group == 0 { 0 } else { targets };
                weakened |= !holds || gains_targets && mark.group != 0;
            }
        }
        weakened
    }
}

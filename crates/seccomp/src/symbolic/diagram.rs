//! Reduced, ordered decision diagrams over the bits of a call.
//!
//! Equal functions of the same variables have the same [`Id`]. Work is counted in steps. Once they
//! run out, operations give [`Id::UNKNOWN`], which spreads to whatever depends on it, so callers
//! need look only at their last result.

use rustc_hash::{FxHashMap, FxHashSet};

use super::term::Term;
use crate::call::Word;

/// With more values than this to select, one pass over all ranges is cheaper.
const FEW_SELECTIONS: usize = 8;

/// What a node tests. Lower variables are nearer the root: first the bits of each word in the
/// order of [`Word::rank`], highest bit first, and then the opaque conditions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Variable(pub u32);

impl Variable {
    /// The first that is not a bit of the architecture or the number.
    pub const ARGUMENTS: Variable = Variable(64);
    /// The first that is not a bit of the call.
    pub const OPAQUE: Variable = Variable(32 * Word::COUNT as u32);
    const LEAF: Variable = Variable(u32::MAX);

    pub fn of(word: Word, bit: u32) -> Variable {
        Variable(32 * word.rank() + 31 - bit)
    }

    pub fn word(self) -> Option<Word> {
        (self < Variable::OPAQUE).then(|| Word::of_rank(self.0 / 32))
    }

    /// Its bit within its word.
    pub fn mask(self) -> u32 {
        0x8000_0000 >> (self.0 % 32)
    }
}

/// A diagram: a truth value, or a verdict, for each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u32);

impl Id {
    const FIRST_LEAF: u32 = 1 << 31;
    pub const FALSE: Id = Id(u32::MAX);
    pub const TRUE: Id = Id(u32::MAX - 1);
    /// The steps ran out.
    pub const UNKNOWN: Id = Id(u32::MAX - 2);
    /// The verdict is left to the general path.
    pub const GENERAL: Id = Id(u32::MAX - 3);

    pub const fn leaf(term: Term) -> Id {
        Id(Id::FIRST_LEAF + term.0)
    }

    pub fn truth(holds: bool) -> Id {
        if holds { Id::TRUE } else { Id::FALSE }
    }

    pub fn is_leaf(self) -> bool {
        self.0 >= Id::FIRST_LEAF
    }

    pub fn term(self) -> Option<Term> {
        (Id::FIRST_LEAF..Id::GENERAL.0).contains(&self.0).then(|| Term(self.0 - Id::FIRST_LEAF))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Node {
    pub variable: Variable,
    pub clear: Id,
    pub set: Id,
}

#[derive(Default)]
pub struct Diagrams {
    nodes: Vec<Node>,
    ids: FxHashMap<Node, Id>,
    selections: FxHashMap<[Id; 3], Id>,
    pub steps_left: usize,
}

impl Diagrams {
    /// Takes steps, or says that there are too few.
    #[must_use]
    pub fn spend(&mut self, steps: usize) -> bool {
        self.steps_left = self.steps_left.saturating_sub(steps);
        self.steps_left > 0
    }

    /// A leaf reads as a node that tests nothing.
    pub fn node(&self, id: Id) -> Node {
        if id.is_leaf() {
            return Node { variable: Variable::LEAF, clear: id, set: id };
        }
        self.nodes[id.0 as usize]
    }

    pub fn top(&self, id: Id) -> Variable {
        self.node(id).variable
    }

    /// What `id` is with `variable` clear and set. It must test no earlier variable.
    pub fn cases(&self, id: Id, variable: Variable) -> [Id; 2] {
        let node = self.node(id);
        if node.variable == variable { [node.clear, node.set] } else { [id, id] }
    }

    pub fn variable(&mut self, variable: Variable) -> Id {
        self.branch(variable, Id::FALSE, Id::TRUE)
    }

    /// `set` where the variable is set, and `clear` elsewhere.
    pub fn branch(&mut self, variable: Variable, clear: Id, set: Id) -> Id {
        if clear == set {
            return clear;
        }
        if clear == Id::UNKNOWN || set == Id::UNKNOWN {
            return Id::UNKNOWN;
        }
        if self.top(clear).min(self.top(set)) <= variable {
            let condition = self.variable(variable);
            return self.select(condition, set, clear);
        }
        let node = Node { variable, clear, set };
        *self.ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            Id(self.nodes.len() as u32 - 1)
        })
    }

    /// `yes` where the condition holds, and `no` elsewhere.
    pub fn select(&mut self, condition: Id, yes: Id, no: Id) -> Id {
        let key = [condition, yes, no];
        match key {
            [Id::TRUE, ..] => return yes,
            [Id::FALSE, ..] => return no,
            [_, Id::TRUE, Id::FALSE] => return condition,
            _ if yes == no => return yes,
            _ if key.contains(&Id::UNKNOWN) => return Id::UNKNOWN,
            _ => {}
        }
        if let Some(&known) = self.selections.get(&key) {
            return known;
        }
        if !self.spend(1) {
            return Id::UNKNOWN;
        }
        let variable = self.top(condition).min(self.top(yes)).min(self.top(no));
        let [condition, yes, no] = key.map(|id| self.cases(id, variable));
        let clear = self.select(condition[0], yes[0], no[0]);
        let set = self.select(condition[1], yes[1], no[1]);
        let result = self.branch(variable, clear, set);
        if result != Id::UNKNOWN {
            self.selections.insert(key, result);
        }
        result
    }

    pub fn not(&mut self, id: Id) -> Id {
        self.select(id, Id::FALSE, Id::TRUE)
    }

    pub fn and(&mut self, left: Id, right: Id) -> Id {
        self.select(left, right, Id::FALSE)
    }

    pub fn or(&mut self, left: Id, right: Id) -> Id {
        self.select(left, Id::TRUE, right)
    }

    pub fn xor(&mut self, left: Id, right: Id) -> Id {
        if left == Id::FALSE {
            return right;
        }
        let inverse = self.not(right);
        self.select(left, inverse, right)
    }

    /// The function that has each value from its start to the next one's. The starts ascend from 0.
    pub fn ranges(&mut self, word: Word, ranges: &[(u32, Id)]) -> Id {
        let first = Variable::of(word, 31);
        // A value that tests this word or an earlier one cannot simply hang below the word's bits,
        // and moving it past them one at a time costs 32 times as much as one selection.
        let is_early = |id: Id| self.top(id) <= Variable::of(word, 0);
        let mut values = ranges.iter().map(|&(_, id)| id);
        let mut early = Vec::from_iter(values.clone().filter(|&id| is_early(id)));
        early.sort_unstable_by_key(|id| id.0);
        early.dedup();
        if early.is_empty() || early.len() > FEW_SELECTIONS {
            return self.ranges_within(first, 0, ranges);
        }
        let filler = values.find(|&id| !is_early(id)).unwrap_or(early[0]);
        let mut mapped = |to: &dyn Fn(Id) -> Id| {
            let mut ranges = Vec::from_iter(ranges.iter().map(|&(start, id)| (start, to(id))));
            ranges.dedup_by_key(|&mut (_, id)| id);
            self.ranges_within(first, 0, &ranges)
        };
        let rest = mapped(&|id| if early.contains(&id) { filler } else { id });
        let chosen = early.iter().filter(|&&value| value != filler);
        let chosen =
            Vec::from_iter(chosen.map(|&value| (mapped(&|id| Id::truth(id == value)), value)));
        chosen.into_iter().fold(rest, |rest, (holds, value)| self.select(holds, value, rest))
    }

    /// The same for the values that share with `base` all bits before `variable`.
    fn ranges_within(&mut self, variable: Variable, base: u32, ranges: &[(u32, Id)]) -> Id {
        if let [(_, only)] = ranges {
            return *only;
        }
        if !self.spend(1) {
            return Id::UNKNOWN;
        }
        let (middle, next) = (base | variable.mask(), Variable(variable.0 + 1));
        let lower = ranges.partition_point(|&(start, _)| start < middle);
        let upper = ranges.partition_point(|&(start, _)| start <= middle) - 1;
        let clear = self.ranges_within(next, base, &ranges[..lower]);
        let set = self.ranges_within(next, middle, &ranges[upper..]);
        self.branch(variable, clear, set)
    }

    /// What `id` is once `word` has this value. It must test no earlier word.
    pub fn given(&self, mut id: Id, word: Word, value: u32) -> Id {
        while self.top(id).word() == Some(word) {
            let Node { variable, clear, set } = self.node(id);
            id = if value & variable.mask() == 0 { clear } else { set };
        }
        id
    }

    /// Every node and leaf of a diagram.
    pub fn parts(&self, root: Id) -> Vec<Id> {
        let (mut parts, mut seen) = (vec![root], FxHashSet::from_iter([root]));
        let mut next = 0;
        while let Some(&id) = parts.get(next) {
            let Node { clear, set, .. } = self.node(id);
            parts.extend([clear, set].into_iter().filter(|&child| seen.insert(child)));
            next += 1;
        }
        parts
    }
}

//! From a diagram to code that loads each word once, and decides on it as a whole.
//!
//! It uses only instructions that the kernel's cache follows, and a diagram tests the architecture
//! and the number first. So every call that is allowed whatever its arguments is cached.

use rustc_hash::FxHashMap;

use super::graph::{Graph, Label};
use super::search::{Chain, PATH_WEIGHT, Range, search};
use crate::call::{Word, Words};
use crate::insn::{Insn, Operand, Operation, Register, Source, Test};
use crate::limits::FILTER_INSTRUCTIONS;
use crate::symbolic::{Diagrams, Id, Model, Node, Variable};

/// With more ranges than this, a word is a number or a code, and tests of its bits will not do better.
const FEW_RANGES: usize = 16;

/// What searching one range costs in steps.
const RANGE_STEPS: usize = 16;

/// Code that decides on the word in A.
#[derive(Clone, Copy)]
struct Plan {
    entry: Label,
    /// Without the code for later words.
    size: usize,
}

/// The part of a diagram that tests one word.
struct Shape {
    nodes: usize,
    /// The bits that it tests.
    tested: u32,
    /// What it gives when all bits are set.
    saturated: Id,
    /// The bits of which any one is enough for that.
    decisive: u32,
}

pub struct Dispatch<'a> {
    model: &'a mut Model,
    graph: &'a mut Graph,
    general: Option<Label>,
    chain: Chain,
    plans: FxHashMap<Id, Plan>,
}

impl Dispatch<'_> {
    /// The code for a diagram whose leaves are constants, or lead to `general`. `None` if the steps
    /// run out.
    pub fn emit(
        model: &mut Model,
        graph: &mut Graph,
        verdicts: Id,
        general: Option<Label>,
        chain: Chain,
    ) -> Option<Label> {
        Dispatch { model, graph, general, chain, plans: FxHashMap::default() }.entry(verdicts)
    }

    fn entry(&mut self, id: Id) -> Option<Label> {
        if id == Id::GENERAL {
            return self.general;
        }
        if id.is_leaf() {
            return Some(self.graph.exit(Insn::Return(self.model.verdict(id)?.value())));
        }
        let word = self.model.diagrams.top(id).word()?;
        let plan = self.plan(word, id)?;
        Some(self.graph.sequence(&[Insn::Load(Register::A, Source::Word(word))], plan.entry))
    }

    fn plan(&mut self, word: Word, id: Id) -> Option<Plan> {
        if self.model.diagrams.top(id).word() != Some(word) {
            return Some(Plan { entry: self.entry(id)?, size: 0 });
        }
        if let Some(&plan) = self.plans.get(&id) {
            return Some(plan);
        }
        let plan = self.choose(word, id)?;
        self.plans.insert(id, plan);
        Some(plan)
    }

    fn choose(&mut self, word: Word, id: Id) -> Option<Plan> {
        let shape = shape(&self.model.diagrams, word, id);
        self.spend(shape.nodes)?;
        // Beyond this many ranges, even one test for each node is smaller.
        let limit = (2 * shape.nodes + 1).min(4 * FILTER_INSTRUCTIONS);
        let mut plans = Vec::new();

        let whole = ranges(&self.model.diagrams, word, id, u32::MAX, limit);
        let is_settled = whole.as_ref().is_some_and(|ranges| ranges.len() > FEW_RANGES);
        if let Some(ranges) = whole {
            plans.push(self.search(word, &ranges)?);
        }
        if shape.tested != u32::MAX
            && let Some(ranges) = ranges(&self.model.diagrams, word, id, shape.tested, limit)
        {
            let Plan { entry, size } = self.search(word, &ranges)?;
            let mask = Insn::Compute(Operation::And, Operand::Constant(shape.tested));
            plans.push(Plan { entry: self.graph.sequence(&[mask], entry), size: size + 1 });
        }
        if shape.decisive != 0 && !is_settled {
            let rest = without(
                &mut self.model.diagrams,
                word,
                id,
                shape.decisive,
                &mut FxHashMap::default(),
            );
            plans.push(self.test_bits(word, shape.decisive, shape.saturated, rest)?);
        }
        if plans.is_empty() {
            let Node { variable, clear, set } = self.model.diagrams.node(id);
            plans.push(self.test_bits(word, variable.mask(), set, clear)?);
        }
        let score = |plan: &Plan| plan.size + PATH_WEIGHT * self.graph.height(plan.entry) as usize;
        plans.into_iter().min_by_key(score)
    }

    fn search(&mut self, word: Word, ranges: &[Range<Id>]) -> Option<Plan> {
        self.spend(RANGE_STEPS * ranges.len())?;
        let resolve = |&Range { first, last, target }| {
            Some(Range { first, last, target: self.entry(target)? })
        };
        let ranges = ranges.iter().map(resolve).collect::<Option<Vec<_>>>()?;
        // Every call would pay for long chains on its number.
        let chain = if Words::of(word).only_dispatch() { Chain::SHORT } else { self.chain };
        let (entry, size) = search(self.graph, &ranges, chain);
        Some(Plan { entry, size })
    }

    fn test_bits(&mut self, word: Word, bits: u32, any: Id, none: Id) -> Option<Plan> {
        let (any, none) = (self.plan(word, any)?, self.plan(word, none)?);
        let entry = self.graph.branch(Test::AnyBit, Operand::Constant(bits), any.entry, none.entry);
        Some(Plan { entry, size: (1 + any.size + none.size).min(4 * FILTER_INSTRUCTIONS) })
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.model.diagrams.spend(steps).then_some(())
    }
}

/// The numbers of all calls that `verdicts` can leave to the general path, and perhaps of more.
pub fn numbers_left_over(diagrams: &mut Diagrams, verdicts: Id) -> Vec<Range<()>> {
    fn reaches(diagrams: &mut Diagrams, id: Id, done: &mut FxHashMap<Id, Id>) -> Id {
        if id.is_leaf() {
            return Id::truth(id == Id::GENERAL);
        }
        if let Some(&known) = done.get(&id) {
            return known;
        }
        let Node { variable, clear, set } = diagrams.node(id);
        let [clear, set] = [clear, set].map(|child| reaches(diagrams, child, done));
        let result = match variable.word() {
            Some(Word::NUMBER) => diagrams.branch(variable, clear, set),
            _ => diagrams.or(clear, set),
        };
        done.insert(id, result);
        result
    }
    let numbers = reaches(diagrams, verdicts, &mut FxHashMap::default());
    let ranges = ranges(diagrams, Word::NUMBER, numbers, u32::MAX, FILTER_INSTRUCTIONS)
        .unwrap_or_else(|| vec![Range { first: 0, last: u32::MAX, target: Id::UNKNOWN }]);
    let reached = ranges.into_iter().filter(|range| range.target != Id::FALSE);
    reached.map(|Range { first, last, .. }| Range { first, last, target: () }).collect()
}

fn shape(diagrams: &Diagrams, word: Word, root: Id) -> Shape {
    /// The bits, from the node's own downwards, that can be set in a value which does not saturate.
    fn survivors(
        diagrams: &Diagrams,
        word: Word,
        id: Id,
        shape: &mut Shape,
        done: &mut FxHashMap<Id, u32>,
    ) -> u32 {
        if let Some(&bits) = done.get(&id) {
            return bits;
        }
        let Node { variable, clear, set } = diagrams.node(id);
        let (own, mut bits) = (variable.mask(), 0);
        shape.tested |= own;
        shape.nodes += 1;
        for (child, taken) in [(clear, 0), (set, own)] {
            let next = diagrams.top(child);
            if next.word() == Some(word) {
                let skipped = own - 2 * next.mask();
                bits |= taken | skipped | survivors(diagrams, word, child, shape, done);
            } else if child != shape.saturated {
                bits |= taken | (own - 1);
            }
        }
        done.insert(id, bits);
        bits
    }
    let saturated = diagrams.given(root, word, u32::MAX);
    let mut shape = Shape { nodes: 0, tested: 0, saturated, decisive: 0 };
    let survivors = survivors(diagrams, word, root, &mut shape, &mut FxHashMap::default());
    Shape { decisive: shape.tested & !survivors, ..shape }
}

/// The diagram as ranges of the word's value under `mask`, if there are at most `limit`.
fn ranges(
    diagrams: &Diagrams,
    word: Word,
    root: Id,
    mask: u32,
    limit: usize,
) -> Option<Vec<Range<Id>>> {
    let mut ranges: Vec<Range<Id>> = Vec::new();
    // A diagram, the bits that are fixed on the way to it, and those that are still free.
    let mut pending = vec![(root, 0, mask)];
    while let Some((id, first, free)) = pending.pop() {
        if diagrams.top(id).word() == Some(word) {
            let bit = free.ilog2();
            let [clear, set] = diagrams.cases(id, Variable::of(word, bit));
            let rest = free & !(1 << bit);
            pending.extend([(set, first | 1 << bit, rest), (clear, first, rest)]);
        } else if let Some(previous) = ranges.last_mut().filter(|range| range.target == id) {
            previous.last = first | free;
        } else if ranges.len() == limit {
            return None;
        } else {
            ranges.push(Range { first, last: first | free, target: id });
        }
    }
    Some(ranges)
}

/// The diagram for the values that have none of `bits`.
fn without(
    diagrams: &mut Diagrams,
    word: Word,
    id: Id,
    bits: u32,
    done: &mut FxHashMap<Id, Id>,
) -> Id {
    let Node { variable, clear, set } = diagrams.node(id);
    if variable.word() != Some(word) {
        return id;
    }
    if let Some(&known) = done.get(&id) {
        return known;
    }
    let mut result = without(diagrams, word, clear, bits, done);
    if variable.mask() & bits == 0 {
        let set = without(diagrams, word, set, bits, done);
        result = diagrams.branch(variable, result, set);
    }
    done.insert(id, result);
    result
}

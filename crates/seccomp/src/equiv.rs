//! Whether two stacks agree on every call.

use std::fmt;

use fastrand::Rng;
use serde::Serialize;

use crate::abi::{Abi, TABLE_END};
use crate::call::{Call, Word};
use crate::error::Error;
use crate::filter::{Filter, check_stack, evaluate};
use crate::insn::{Insn, Operand, Source, Test};
use crate::limits::SAMPLES;
use crate::symbolic::{Diagrams, Id, Model, Node, Precision};
use crate::verdict::Verdict;

/// What comparing two stacks found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Equivalence {
    /// They are proved to give the same verdict, data included, on every call.
    Equivalent,
    /// They differ.
    Different(Difference),
    /// Neither a proof nor a difference was found.
    Undecided {
        /// On how many calls they were tried, and agreed.
        samples: usize,
    },
}

/// A call on which both stacks were run, with different results.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The call.
    pub call: Call,
    /// Its ABI, if that is one whose names are known.
    pub abi: Option<Abi>,
    /// Its name, if it has one.
    pub name: Option<&'static str>,
    /// The verdict of the first stack.
    pub first: Verdict,
    /// That of the second.
    pub second: Verdict,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} gets {} from the first and {} from the second",
            self.call, self.first, self.second
        )
    }
}

/// Compares two stacks, each given oldest filter first.
pub fn equiv(first: &[Filter], second: &[Filter]) -> Result<Equivalence, Error> {
    check_stack(first)?;
    check_stack(second)?;
    let attempt = |precision| {
        let mut model = Model::new(precision);
        let verdicts = model.lift_stack(first);
        decide(&mut model, (first, verdicts), second)
    };
    Ok(match attempt(Precision::Bits) {
        Equivalence::Undecided { .. } => attempt(Precision::Dispatch),
        decided => decided,
    })
}

/// Compares a stack that is lifted already with one that is not.
pub(crate) fn decide(
    model: &mut Model,
    (first, verdicts): (&[Filter], Id),
    second: &[Filter],
) -> Equivalence {
    if first == second {
        return Equivalence::Equivalent;
    }
    let mut suspects = Id::UNKNOWN;
    if verdicts != Id::UNKNOWN {
        model.begin_stage();
        let others = model.lift_stack(second);
        suspects = model.differ(verdicts, others);
    }
    if suspects == Id::FALSE {
        return Equivalence::Equivalent;
    }
    // With opaque conditions, a path to a difference may be one that no call takes.
    let confirm = |call: Call| {
        let (first, second) = (evaluate(first, &call), evaluate(second, &call));
        (first != second).then(|| Difference {
            call,
            abi: call.abi(),
            name: call.name(),
            first,
            second,
        })
    };
    let mut rng = Rng::with_seed(0);
    let diagrams = &model.diagrams;
    let sample = |round: usize| match round % 4 {
        0 | 1 if suspects != Id::UNKNOWN => random_path(diagrams, suspects, &mut rng),
        0 | 2 => steered(first, &mut rng),
        _ => steered(second, &mut rng),
    };
    let found =
        plainest_calls(diagrams, suspects).chain((0..SAMPLES).map(sample)).find_map(confirm);
    found.map_or(Equivalence::Undecided { samples: SAMPLES }, Equivalence::Different)
}

/// Calls in a set, with as few bits set as is easy. Those with names come first.
fn plainest_calls(diagrams: &Diagrams, set: Id) -> impl Iterator<Item = Call> {
    let named = Abi::all().flat_map(|abi| abi.calls().map(move |(number, _)| (abi.arch(), number)));
    let named = named.filter_map(move |(arch, number)| {
        let rest = diagrams.given(diagrams.given(set, Word::ARCH, arch), Word::NUMBER, number);
        (rest != Id::FALSE).then(|| Call { arch, number, ..path(diagrams, rest, [0; _], || false) })
    });
    let unnamed = Abi::all().filter_map(move |abi| {
        let rest = diagrams.given(set, Word::ARCH, abi.arch());
        (rest != Id::FALSE)
            .then(|| Call { arch: abi.arch(), ..path(diagrams, rest, [0; _], || false) })
    });
    named.chain(unnamed).chain([path(diagrams, set, [0; _], || false)])
}

/// Follows a path to `TRUE`, and gives `words` the bits that it asks for.
fn path(
    diagrams: &Diagrams,
    mut id: Id,
    mut words: [u32; Word::COUNT],
    mut prefers_set: impl FnMut() -> bool,
) -> Call {
    while !id.is_leaf() {
        let Node { variable, clear, set } = diagrams.node(id);
        let is_set = clear == Id::FALSE || set != Id::FALSE && prefers_set();
        if let Some(word) = variable.word() {
            let bit = if is_set { variable.mask() } else { 0 };
            words[word.index()] = words[word.index()] & !variable.mask() | bit;
        }
        id = if is_set { set } else { clear };
    }
    Call::from_words(words)
}

fn random_path(diagrams: &Diagrams, set: Id, rng: &mut Rng) -> Call {
    path(diagrams, set, random_words(rng), || rng.bool())
}

/// Small and equal values satisfy more conditions than uniform ones do.
fn random_words(rng: &mut Rng) -> [u32; Word::COUNT] {
    let shared = rng.u32(..) >> rng.u32(..32);
    std::array::from_fn(|_| match rng.u8(..4) {
        0 => 0,
        1 => shared,
        2 => rng.u32(..),
        _ => rng.u32(..) >> rng.u32(..32),
    })
}

/// A call that tends to take a random path through one of the filters.
fn steered(stack: &[Filter], rng: &mut Rng) -> Call {
    let mut words = random_words(rng);
    words[Word::ARCH.index()] =
        Abi::all().nth(rng.usize(..Abi::all().count())).map_or(0, Abi::arch);
    words[Word::NUMBER.index()] = rng.u32(..TABLE_END / 2);
    let insns = &stack[rng.usize(..stack.len())].insns;
    let (mut pc, mut loaded) = (0, Word::NUMBER);
    // A long list of equality tests is left early unless few of them hold.
    let odds = 1 << rng.u32(1..8);
    loop {
        pc += 1 + match insns[pc] {
            Insn::Return(_) | Insn::ReturnA => return Call::from_words(words),
            Insn::Jump(skip) => skip as usize,
            Insn::Load(_, Source::Word(word)) => {
                loaded = word;
                0
            }
            Insn::Branch { test, operand: Operand::Constant(k), yes, no } => {
                let value = &mut words[loaded.index()];
                if rng.u32(..odds) == 0 {
                    *value = k.wrapping_add(u32::from(test == Test::Above));
                }
                usize::from(if test.holds(*value, k) { yes } else { no })
            }
            Insn::Branch { yes, no, .. } => usize::from(if rng.bool() { yes } else { no }),
            _ => 0,
        };
    }
}

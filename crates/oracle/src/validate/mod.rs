//! Proves that two versions of a function behave the same, knowing nothing of how one was made
//! from the other.
//!
//! Both are executed symbolically, in step, from the same inputs. They must branch alike, make the
//! same calls with the same arguments and the same stack bytes behind them, write the same to
//! memory outside the frame, and return the same. Registers and frames are never compared, so they
//! may be used in any way. Where paths meet, each value becomes a choice by the path taken; where
//! a loop starts, bits that change become unknowns, shared by the bits that stay equal.
//!
//! Most claims hold by the shape of their terms. z3 gets the rest.
//!
//! The model has one thread, takes packet, map and context memory to be apart, and takes every
//! call to change all memory outside the frame, but for read-only data and a context that it is not
//! given. The processor and the current task stay the same throughout.

mod arithmetic;
mod function;
mod loops;
mod memory;
mod pair;
mod query;
mod shape;
mod side;
mod signatures;
mod terms;
mod translate;
mod walk;

use std::{fmt, io};

use ebpf_ir::{Entity, FuncId};

use crate::generate::object;
use crate::image::Image;
use crate::isa::{Op, Operand};
use crate::smt::{Solver, Verdict};
pub use function::{Environment, Function};
use memory::Memory;
use pair::Pair;
use side::{Side, World};
use terms::{Atom, Bit, Terms};
pub use translate::Translator;
use walk::Walk;

/// A claim that was not proved.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Doubt {
    pub verdict: Verdict,
    pub subject: &'static str,
    /// The instruction that each version stands at.
    pub at: [usize; 2],
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verdict, subject, at: [before, after] } = self;
        write!(f, "{verdict:?}: {subject}, at instruction {before} before and {after} after")
    }
}

/// The lowest frame offset that any constant in the code could stand for.
fn floor(functions: [&Function; 2]) -> i64 {
    let constants =
        functions.iter().flat_map(|function| &function.code).filter_map(|op| match *op {
            Op::Load { from: at, .. } | Op::Store { to: at, .. } | Op::Atomic { at, .. } => {
                Some(at.offset.into())
            }
            Op::Alu { src: Operand::Imm(imm), .. } => Some(i64::from(imm)),
            _ => None,
        });
    constants.filter(|constant| (-2048..0).contains(constant)).min().unwrap_or(0) & !7
}

/// The first claim that is refuted, or failing that the first that is undecided.
pub fn validate(
    solver: &mut Solver,
    environment: &Environment,
    before: &Function,
    after: &Function,
) -> io::Result<Option<Doubt>> {
    let mut terms = Terms::new();
    let mut input =
        |name, number, bits, targets| terms.atom(Atom::Input(name, number), bits, targets);
    let first = if environment.context.is_some() { terms::CONTEXT } else { terms::OUTSIDE_FRAME };
    let targets = |reg| if reg == 1 { first } else { terms::OUTSIDE_FRAME };
    let cells = (1..6).map(|reg| (reg, input("argument", reg as u64, 64, targets(reg)))).collect();
    let side = Side { at: 0, cells, memory: Memory::new(input("memory", 0, 1, 0)) };
    let entry = Pair { path: Bit::ONE, sides: [side.clone(), side] };
    let frame = input("frame", 0, 64, terms::FRAME);
    let (unset, unset_byte) = (input("unset", 0, 64, 0), input("unset", 1, 8, 0));
    let read_only = environment
        .read_only
        .iter()
        .map(|&key| input("data", key.into(), 64, terms::MAP))
        .collect();
    let world = World {
        terms,
        environment,
        frame,
        unset,
        unset_byte,
        read_only,
        floor: floor([before, after]),
    };
    let Some(mut walk) = Walk::new(world, solver, [before, after]) else {
        return Ok(Some(Doubt {
            verdict: Verdict::Undecided,
            subject: "end of the code",
            at: [0; 2],
        }));
    };
    let mut doubt = None;
    for claim in walk.claims(&entry)? {
        let found = |verdict| Doubt { verdict, subject: claim.subject, at: claim.at };
        match walk.prove(claim.path, claim.holds)? {
            Verdict::Proved => {}
            Verdict::Refuted if claim.is_exact => return Ok(Some(found(Verdict::Refuted))),
            _ => doubt = doubt.or(Some(found(Verdict::Undecided))),
        }
    }
    Ok(doubt)
}

/// As [`validate`], for the entry functions of two generated images.
pub fn validate_entries(
    solver: &mut Solver,
    before: &Image,
    after: &Image,
) -> io::Result<Option<Doubt>> {
    let (objects, entry) = ([before, after].map(object), FuncId::new(0));
    let translator = Translator::new(&objects[0]);
    let translate = |object: &ebpf_ir::Object| translator.function(&object.functions[entry].code);
    let [before, after] =
        objects.each_ref().map(|object| translate(object).expect("it was encoded here"));
    validate(solver, &translator.environment(entry), &before, &after)
}

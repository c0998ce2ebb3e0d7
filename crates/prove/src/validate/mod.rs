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
//! given. The processor and the current task stay the same throughout. Where calls are replaced,
//! `models` and `detours` come in; a read that may fault is then taken not to see what the function has just written.

mod arithmetic;
mod detours;
mod execute;
mod loops;
mod memory;
mod models;
mod names;
mod pair;
mod query;
mod side;
mod terms;
mod walk;

use std::io;

use crate::flatten::FRAME_BYTES;
use crate::function::{Environment, Function, Series};
use crate::helpers::PROBE_WRITE_USER;
use crate::isa::{Op, Operand};
use crate::smt::{Solver, Verdict};
use memory::Memory;
use pair::Pair;
use side::{Side, Task, World};
use terms::{Atom, Bit, Terms};
use walk::Walk;

/// How two versions are compared.
#[derive(Clone, Copy)]
pub struct Manner {
    /// For a step that replaces calls, the series whose helpers are modelled.
    pub helpers_of: Option<Series>,
    /// Past this many questions to z3, the rest go unasked.
    pub questions: usize,
}

/// A claim that was not proved.
#[derive(Clone, Debug)]
pub struct Doubt {
    pub verdict: Verdict,
    pub subject: &'static str,
    /// The instruction that each version stands at.
    pub at: [usize; 2],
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
    let depths = functions.iter().flat_map(|function| function.returns.values());
    let frames = depths.map(|&depth| -FRAME_BYTES * (i64::from(depth) + 2));
    constants.filter(|constant| (-2048..0).contains(constant)).chain(frames).min().unwrap_or(0) & !7
}

/// The first claim that is not proved.
pub fn validate(
    solver: &mut Solver,
    environment: &Environment,
    [before, after]: [&Function; 2],
    manner: Manner,
) -> io::Result<Option<Doubt>> {
    let mut terms = Terms::new();
    let mut input =
        |name, number, bits, targets| terms.atom(Atom::Input(name, number), bits, targets);
    let first = if environment.context.is_some() { terms::CONTEXT } else { terms::OUTSIDE_FRAME };
    let targets = |reg| if reg == 1 { first } else { terms::OUTSIDE_FRAME };
    let cells = (1..6).map(|reg| (reg, input("argument", reg as u64, 64, targets(reg)))).collect();
    let side = Side { at: 0, cells, views: 0, memory: Memory::new(input("memory", 0, 1, 0)) };
    let entry = Pair { path: Bit::ONE, sides: [side.clone(), side] };
    let frame = input("frame", 0, 64, terms::FRAME);
    let (unset, unset_byte) = (input("unset", 0, 64, 0), input("unset", 1, 8, 0));
    let read_only = environment
        .read_only
        .iter()
        .map(|&key| input("data", key.into(), 64, terms::MAP))
        .collect();
    let task = Task::new(&mut terms);
    let world = World {
        task,
        names: Default::default(),
        helpers_of: manner.helpers_of,
        writes_process: before
            .code
            .iter()
            .any(|op| matches!(op, Op::Helper(PROBE_WRITE_USER) | Op::Kfunc(0..))),
        terms,
        environment,
        frame,
        unset,
        unset_byte,
        read_only,
        floor: floor([before, after]),
    };
    let Some(mut walk) = Walk::new(world, solver, [before, after], manner.questions) else {
        return Ok(Some(Doubt {
            verdict: Verdict::Undecided,
            subject: "where the code ends",
            at: [0; 2],
        }));
    };
    for claim in walk.claims(&entry)? {
        let found = |verdict| Doubt { verdict, subject: claim.subject, at: claim.at };
        if claim.cheaper_path.map(|path| walk.prove(path, claim.holds)).transpose()?
            == Some(Verdict::Proved)
        {
            continue;
        }
        match walk.prove(claim.path, claim.holds)? {
            Verdict::Proved => {}
            Verdict::Refuted if claim.is_exact => return Ok(Some(found(Verdict::Refuted))),
            _ => return Ok(Some(found(Verdict::Undecided))),
        }
    }
    Ok(None)
}

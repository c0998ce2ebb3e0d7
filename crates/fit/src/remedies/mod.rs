//! The remedies: one file and one row for each.

mod callback;
mod context;
mod converge;
mod dead_path;
mod ends;
mod global;
mod inline;
mod instructions;
mod leftover;
mod length;
mod loops;
mod may_goto;
mod null_test;
mod outline;
mod pointer_bits;
mod range;
mod result_type;
mod scratch_map;
mod share_stack;
mod split_frame;
mod stack_objects;

pub(crate) use callback::MAX_ROUNDS as MAX_CALLBACK_ROUNDS;
use ebpf_opt_walk::Fault::{self, *};
pub(crate) use loops::hot as hot_loops;

use crate::attempt::Attempt;
use crate::case::{Case, Settings};
use crate::truth::Analysis;

/// One way to make a program fit.
pub(crate) struct Remedy {
    pub name: &'static str,
    pub body: Body,
}

pub(crate) enum Body {
    /// Mends what a kernel refuses before it walks a program, wherever that is found.
    Upfront(fn(&Attempt, &Analysis, &Settings, ebpf_ir::FuncId) -> Option<Attempt>),
    /// Proposes rewrites against these faults, from the cheapest. The search judges them.
    Against(&'static [Fault], fn(&Case) -> Vec<Attempt>),
}

const WORK: &[Fault] = &[TooMuchWork, TooManyBranches];
const STACK: &[Fault] = &[StackTooDeep, StackAboveTailCall];
const LOOPS: &[Fault] = &[TooMuchWork, TooManyBranches, EndlessLoop];
const BOUNDS: &[Fault] =
    &[UnboundedIndex, UnboundedSize, EmptyBuffer, OutOfBounds, NotAPointer, Result];
const INLINABLE: &[Fault] = &[
    StackTooDeep,
    StackAboveTailCall,
    CallsTooDeep,
    TooMuchWork,
    TooManyBranches,
    UnboundedIndex,
    UnboundedSize,
    OutOfBounds,
    UncheckedPacket,
    MovedContext,
    EscapingStack,
];

/// Of two remedies that both help, the earlier is taken.
#[rustfmt::skip]
pub(crate) static REMEDIES: &[Remedy] = &[
    Remedy { name: "end-function",    body: Body::Upfront(ends::run) },
    Remedy { name: "older-isa",       body: Body::Upfront(instructions::run) },
    Remedy { name: "inline",          body: Body::Upfront(inline::beside_tail_calls) },
    Remedy { name: "result-type",     body: Body::Upfront(result_type::run) },
    Remedy { name: "test-null-first", body: Body::Against(&[UncheckedNull], null_test::propose) },
    Remedy { name: "context-field",   body: Body::Against(&[MovedContext], context::propose) },
    Remedy { name: "restate-range",   body: Body::Against(BOUNDS, range::propose) },
    Remedy { name: "restate-length",  body: Body::Against(&[UncheckedPacket], length::propose) },
    Remedy { name: "pointer-bits",    body: Body::Against(&[PointerArithmetic, UnboundedIndex], pointer_bits::propose) },
    Remedy { name: "forget-sum",      body: Body::Against(&[LeftoverOffset], leftover::propose) },
    Remedy { name: "dead-path",       body: Body::Against(dead_path::FAULTS, dead_path::propose) },
    Remedy { name: "global-function", body: Body::Against(WORK, global::propose) },
    Remedy { name: "converge",        body: Body::Against(&[TooMuchWork], converge::propose) },
    Remedy { name: "may-goto",        body: Body::Against(LOOPS, may_goto::propose) },
    Remedy { name: "callback",        body: Body::Against(LOOPS, callback::propose) },
    Remedy { name: "share-stack",     body: Body::Against(STACK, share_stack::propose) },
    Remedy { name: "inline",          body: Body::Against(INLINABLE, inline::propose) },
    Remedy { name: "split-frame",     body: Body::Against(STACK, split_frame::propose) },
    Remedy { name: "scratch-map",     body: Body::Against(STACK, scratch_map::propose) },
];

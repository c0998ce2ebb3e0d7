//! Finds what a recursion need not save: the arguments that it only hands down, and constant addresses.
//! These are the only pointers of the kernel's that can last across a recursive call.

use std::collections::BTreeMap;

use ebpf_ir::dataflow::{Domain, Forward};
use ebpf_ir::{AluOp, Callee, Entity, FuncId, Op, Operand, Reg, RegSet, Size, Wide, Width};

use crate::bodies::Bodies;
use crate::kinds::Point;
use crate::loops::Home;

/// A value, and what has been added to it.
pub(super) type Invariant = (Base, i32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    /// What the outermost call was given in this register.
    Argument(Reg),
    Wide(Wide),
}

/// What registers and stack words hold on every path.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Invariants(Vec<(Home, Invariant)>);

impl Domain for Invariants {
    fn join(&mut self, other: &Invariants) {
        self.0.retain(|it| other.0.contains(it));
    }
}

impl Invariants {
    pub fn get(&self, home: Home) -> Option<Invariant> {
        self.0.iter().find(|it| it.0 == home).map(|it| it.1)
    }

    fn step(&mut self, op: &Op) {
        let copy = |to: Home, from: Home| Some((to, self.get(from)?));
        let new = match *op {
            Op::Wide { dst, value } => Some((Home::Register(dst), (Base::Wide(value), 0))),
            Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Imm(more) } => {
                let sum = |(base, added): Invariant| Some((base, added.checked_add(more)?));
                self.get(Home::Register(dst)).and_then(sum).map(|it| (Home::Register(dst), it))
            }
            Op::Load { size: size @ Size::B8, dst, from, .. } => {
                copy(Home::Register(dst), Home::StackWord(from, size))
            }
            Op::Store { size: size @ Size::B8, to, src: Operand::Reg(src) }
                if to.base == Reg::R10 =>
            {
                copy(Home::StackWord(to, size), Home::Register(src))
            }
            _ => op.as_copy().and_then(|(dst, src)| copy(Home::Register(dst), Home::Register(src))),
        };
        let stored = op.access().filter(|_| !matches!(op, Op::Load { .. }));
        let stored = stored.map(|(at, size)| Home::StackWord(at, size).place()).unwrap_or_default();
        self.0.retain(|it| !it.0.place().overlaps(stored | op.defs()));
        self.0.extend(new);
    }
}

/// What holds before each call from one function of `cycle` to another, when it is entered at `entry`.
pub(super) fn at_calls(
    bodies: &Bodies,
    cycle: &[FuncId],
    entry: FuncId,
) -> BTreeMap<(FuncId, Point), (FuncId, Invariants)> {
    let arguments =
        RegSet::ARGUMENTS.iter().map(|it| (Home::Register(it), (Base::Argument(it), 0)));
    let mut entries = BTreeMap::from([(entry, Invariants(arguments.collect()))]);
    loop {
        let (before, mut calls) = (entries.clone(), BTreeMap::new());
        for (&function, start) in &before {
            let (cfg, order) = (&bodies[function].cfg, &bodies[function].order);
            let states = Forward::solve(cfg, order, start.clone(), |block, known| {
                cfg[block].insns.iter().for_each(|insn| known.step(&insn.op));
            });
            for (id, block) in cfg.blocks() {
                let mut known = states[id.index()].clone();
                for (index, insn) in block.insns.iter().enumerate() {
                    if let Op::Call { callee: Callee::Function(callee), .. } = insn.op
                        && cycle.contains(&callee)
                    {
                        let mut given = known.clone();
                        given.0.retain(|it| it.0.place().overlaps(RegSet::ARGUMENTS));
                        entries.entry(callee).and_modify(|it| it.join(&given)).or_insert(given);
                        calls.insert((function, (id, index)), (callee, known.clone()));
                    }
                    known.step(&insn.op);
                }
            }
        }
        if entries == before {
            return calls;
        }
    }
}

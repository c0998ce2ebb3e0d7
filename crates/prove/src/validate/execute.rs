//! Executes one version of a function symbolically, up to the next thing that both must do.

use super::side::{Cell, Side, World};
use super::terms::{Atom, Bit, KERNEL, MAP, Word};
use crate::flatten::{FRAME_BYTES, own};
use crate::function::{CAST, Function, Patch, TaskField};
use crate::helpers::{CURRENT_TASK, PID_TGID, PROCESSOR_ID, TYPED_TASK, UID_GID};
use crate::isa::{Access, Alu, Atomic, FRAME, Op, Operand, Reg, Wide};

/// Where [`Side::run`] stops.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// With the condition for going to the target.
    Branch(Bit, usize),
    LoopHead,
    /// A call, an exit, or anything else that the other side must do too.
    Event(Op),
}

impl Side {
    /// One thread's view: the value that is fetched, and where to.
    fn atomic(
        &mut self,
        world: &mut World,
        op: Atomic,
        at: Access,
        src: Reg,
    ) -> Option<(Reg, Word)> {
        let (old, operand) = (self.load(world, at, None), self.register(world, src));
        let (new, fetched_into) = match op {
            Atomic::Update(op, fetch) => {
                (world.terms.alu(op, true, old, operand), fetch.then_some(src))
            }
            Atomic::Exchange => (operand, Some(src)),
            Atomic::CompareExchange => {
                let expected =
                    world.terms.slice(self.register(world, 0), 0, u32::from(at.size) * 8);
                let differs = world.terms.differ(old, expected);
                (world.terms.choose(differs, old, operand), Some(0))
            }
        };
        self.store(world, at, None, new);
        fetched_into.map(|reg| (reg, old))
    }

    fn wide(world: &mut World, value: Wide, patch: Option<Patch>) -> Word {
        match (value, patch) {
            (_, Some(key)) => world.patched(key, 64),
            (Wide::Number(number), _) => world.terms.number(number),
            (Wide::Map(key), _) => world.terms.atom(Atom::Input("map", key.into()), 64, 0),
            (Wide::Function(key), _) => {
                world.terms.atom(Atom::Input("function", key as u64), 64, 0)
            }
            (Wide::MapValue(key, offset), _) => {
                let start = world.terms.atom(Atom::Input("data", key.into()), 64, MAP);
                let offset = world.terms.number(offset.into());
                world.terms.alu(Alu::Add, true, start, offset)
            }
        }
    }

    /// Executes up to a stop. One of the `heads` does not stop it if it is `leaving` that.
    pub fn run(
        &mut self,
        world: &mut World,
        function: &Function,
        heads: &dyn Fn(usize) -> bool,
        mut leaving: bool,
    ) -> Stop {
        loop {
            if !std::mem::take(&mut leaving) && heads(self.at) {
                return Stop::LoopHead;
            }
            let (op, patch) = (function.code[self.at], function.patches.get(&self.at).copied());
            if let Some(&depth) = function.returns.get(&self.at) {
                let (lowest, last) =
                    (-FRAME_BYTES * (i64::from(depth) + 1), Cell::from(own(FRAME, depth)));
                self.cells
                    .retain(|cell, _| (lowest..=last).contains(cell) && !(1..6).contains(cell));
            }
            let is_view = matches!(op, Op::Alu { op: Alu::Mov, wide: true, src: Operand::Reg(src), .. } if self.views >> src & 1 == 1);
            let assigned = match op {
                Op::Alu { op: Alu::Add, wide: true, dst, .. }
                    if patch == Some(Patch::Offset(TaskField::Name))
                        && self.register(world, dst) == world.task.address =>
                {
                    world.names.open();
                    Some((dst, world.task.name))
                }
                Op::Alu { op, wide, dst, src } => {
                    let src = match patch {
                        Some(key) => world.patched(key, 31),
                        None => self.operand(world, src),
                    };
                    Some((dst, world.terms.alu(op, wide, self.register(world, dst), src)))
                }
                Op::Swap { to, bits, dst } => {
                    let old = self.register(world, dst);
                    let byte = |index| world.terms.slice(old, index * 8, 8);
                    let mut bytes: Vec<Word> = (0..u32::from(bits) / 8).map(byte).collect();
                    if to != Some(world.environment.order) {
                        bytes.reverse();
                    }
                    Some((dst, world.terms.assemble(&bytes)))
                }
                Op::LoadWide { dst, value } => Some((dst, Self::wide(world, value, patch))),
                Op::Load { dst, from, signed } => {
                    let (value, bits) = (self.load(world, from, patch), u32::from(from.size) * 8);
                    Some((dst, if signed { world.terms.sign_extend(value, bits) } else { value }))
                }
                Op::Store { to, src } => {
                    let value = self.operand(world, src);
                    self.store(world, to, patch, value);
                    None
                }
                Op::Atomic { op, at, src } => self.atomic(world, op, at, src),
                Op::Helper(
                    number @ (PROCESSOR_ID | PID_TGID | UID_GID | CURRENT_TASK | TYPED_TASK),
                ) => {
                    self.return_from_call(match number {
                        PID_TGID => world.task.pids,
                        UID_GID => world.task.owners,
                        PROCESSOR_ID => world.terms.atom(Atom::Input("processor", 0), 64, KERNEL),
                        _ => world.task.address,
                    });
                    None
                }
                Op::Helper(number) if self.run_model(world, number).is_some() => continue,
                Op::Kfunc(CAST) => {
                    self.return_from_call(self.register(world, 1));
                    self.views |= 1;
                    None
                }
                Op::Goto(target) => {
                    self.at = target;
                    continue;
                }
                Op::Branch { cond, wide, left, right, target } => {
                    let taken = self.condition(world, cond, wide, left, right);
                    let Some(taken) = taken.known() else { return Stop::Branch(taken, target) };
                    self.at = if taken { target } else { self.at + 1 };
                    continue;
                }
                _ => return Stop::Event(op),
            };
            assigned.into_iter().for_each(|(dst, value)| self.assign(dst, value, is_view));
            self.at += 1;
        }
    }
}

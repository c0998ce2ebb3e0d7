//! A program as a loader hands it to the kernel: its functions end to end, with relocations resolved.

use std::sync::OnceLock;

use ebpf_ir::helpers::{Helper, TAIL_CALL};
use ebpf_ir::kfuncs::Effect;
use ebpf_ir::{
    AluOp, Callee, Code, Condition, Control, CoreId, CoreReloc, FuncId, KernelVersion, MapId,
    Object, Op, Operand, ProgramType, Reg, RegSet, Wide, Width,
};
use rustc_hash::FxHashMap as HashMap;

use crate::site::Site;
use crate::surroundings::{Kfunc, Prototype, Surroundings};
use crate::value::{Kind, Pc, Value};

/// What one slot does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    /// Arithmetic or an access.
    Op(Op),
    /// A wide load of one of [`Program::values`].
    Set {
        dst: Reg,
        value: u32,
        is_setting: bool,
    },
    /// Arithmetic with an answer of CO-RE's other than an offset, or with a placeholder.
    Relocated {
        op: AluOp,
        width: Width,
        dst: Reg,
        local: i32,
        /// The first kernel for which the answer is 1, if it is a test of the kernel's age.
        since: Option<KernelVersion>,
    },
    Helper(i32),
    /// A call of one of [`Program::kfuncs`].
    Kfunc(u32),
    /// A call of one of [`Program::functions`] that is walked in place.
    Call(u32),
    /// A call of one that is verified on its own.
    Global(u32),
    Goto(Pc),
    If(Condition, Pc),
    MayGoto(Pc),
    Exit,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    pub action: Action,
    /// Whether states are compared and saved here.
    pub is_prune_point: bool,
    /// Whether a jump or a return leads here.
    pub is_jump_point: bool,
    pub follows_goto: bool,
    /// The registers whose precision depends on it. With `r10`, that of any number may.
    pub affected: RegSet,
}

pub(crate) struct Function<'a> {
    pub id: FuncId,
    pub start: Pc,
    /// Set if it is verified on its own.
    pub prototype: Option<&'a Prototype>,
    /// The functions that it calls or names as callbacks.
    pub callees: Vec<u32>,
    pub has_tail_call: bool,
}

/// A program with all that it calls.
pub struct Program<'a> {
    pub(crate) surroundings: &'a Surroundings,
    pub(crate) program_type: Option<ProgramType>,
    pub(crate) nodes: Vec<Node>,
    /// The program itself comes first.
    pub(crate) functions: Vec<Function<'a>>,
    pub(crate) values: Vec<Value>,
    pub(crate) kfuncs: Vec<&'a Kfunc>,
    live: OnceLock<Vec<RegSet>>,
}

static UNDESCRIBED: Kfunc = Kfunc { prototype: None, effect: Effect::None };

impl<'a> Program<'a> {
    /// Links the program `root` of `object`, which `surroundings` describes.
    pub fn link(object: &Object, surroundings: &'a Surroundings, root: FuncId) -> Program<'a> {
        let ids = object.reachable_functions(root);
        let indices: HashMap<FuncId, u32> = ids.iter().copied().zip(0..).collect();
        let (mut functions, mut start) = (Vec::new(), 0);
        for &id in &ids {
            let code = &object.functions[id].code;
            let mut callees =
                Vec::from_iter(code.referenced_functions().map(|callee| indices[&callee]));
            callees.sort_unstable();
            callees.dedup();
            let prototype = surroundings.global_functions.get(&id).filter(|_| id != root);
            functions.push(Function {
                id,
                start,
                prototype,
                callees,
                has_tail_call: code.calls_helper(TAIL_CALL),
            });
            start += code.slots.len() as Pc + 1;
        }
        let mut program = Program {
            surroundings,
            program_type: object.probable_type(root),
            nodes: Vec::with_capacity(start as usize),
            functions,
            values: Vec::new(),
            kfuncs: Vec::new(),
            live: OnceLock::new(),
        };
        ids.iter().for_each(|&id| program.append(&object.functions[id].code, &indices));
        program.mark_points();
        program
    }

    /// The type that it is walked as, if any is known.
    pub fn program_type(&self) -> Option<ProgramType> {
        self.program_type
    }

    pub(crate) fn slots(&self) -> u64 {
        self.nodes.len() as u64
    }

    fn append(&mut self, code: &Code, indices: &HashMap<FuncId, u32>) {
        let start = self.nodes.len() as i64;
        // One more slot catches a function that runs past its end.
        for index in 0..=code.slots.len() {
            let rest = &code.slots[index..];
            let target = rest
                .first()
                .and_then(|slot| slot.raw.jump_distance())
                .map(|distance| index as i64 + 1 + distance);
            let target = target
                .filter(|&target| (target as usize) < code.slots.len())
                .map(|target| (start + target) as Pc);
            let action = match (rest.first().and_then(Control::decode), target) {
                (Some(Control::Exit), _) => Action::Exit,
                (Some(Control::Goto | Control::LongGoto), Some(target)) => Action::Goto(target),
                (Some(Control::If(condition)), Some(target)) => Action::If(condition, target),
                (Some(Control::MayGoto), Some(target)) => Action::MayGoto(target),
                _ => Op::decode(rest).map_or(Action::Unknown, |op| self.resolve(op, indices)),
            };
            let affected = match action {
                Action::Op(Op::Store { to, .. }) => RegSet::from(to.base) & Reg::R10.into(),
                Action::Op(op) => op.defs(),
                Action::Set { dst, .. } | Action::Relocated { dst, .. } => dst.into(),
                Action::If(condition @ Condition { right: Operand::Reg(_), .. }, _) => {
                    condition.uses()
                }
                Action::If(..) | Action::Goto(_) | Action::MayGoto(_) => RegSet::EMPTY,
                _ => Reg::R10.into(),
            };
            self.nodes.push(Node {
                affected,
                action,
                is_prune_point: false,
                is_jump_point: false,
                follows_goto: false,
            });
        }
    }

    fn resolve(&mut self, op: Op, indices: &HashMap<FuncId, u32>) -> Action {
        let is_offset = |reloc: CoreId| {
            self.surroundings
                .core_relocs
                .get(reloc)
                .is_some_and(|reloc| reloc.kind == CoreReloc::FIELD_OFFSET)
        };
        match op {
            Op::Alu { op, width, dst, src: Operand::Core(core) } if is_offset(core.reloc) => {
                Action::Op(Op::Alu { op, width, dst, src: core.local.into() })
            }
            Op::Alu { op, width, dst, src: Operand::Core(core) } => {
                let since = self.surroundings.kernel_tests.get(&core.reloc).copied();
                Action::Relocated { op, width, dst, local: core.local, since }
            }
            Op::Wide { dst, value } => {
                self.values.push(match value {
                    Wide::Int(value) => Value::constant(value),
                    Wide::Core(core) => Value::constant(core.local),
                    Wide::Symbol { symbol, addend } => self.surroundings.address(symbol, addend),
                    Wide::Function(id) => Value::pointer(Kind::Callback(indices[&id])),
                    Wide::Pseudo { source: 1 | 5, .. } => Value::pointer(Kind::Map(MapId::UNKNOWN)),
                    Wide::Pseudo { source: 2 | 6, value } => Value {
                        offset: (value >> 32) as i32,
                        ..Value::pointer(Kind::MapValue(MapId::UNKNOWN))
                    },
                    Wide::Pseudo { .. } => Value::GUESS,
                });
                Action::Set {
                    dst,
                    value: self.values.len() as u32 - 1,
                    is_setting: matches!(value, Wide::Core(_)),
                }
            }
            Op::Call { callee: Callee::Helper(number), .. } => Action::Helper(number),
            Op::Call { callee: Callee::Function(id), .. } => match indices[&id] {
                index if self.functions[index as usize].prototype.is_some() => {
                    Action::Global(index)
                }
                index => Action::Call(index),
            },
            Op::Call { callee, .. } => {
                let kfunc = if let Callee::Extern(symbol) = callee {
                    self.surroundings.kfuncs.get(&symbol)
                } else {
                    None
                };
                self.kfuncs.push(kfunc.unwrap_or(&UNDESCRIBED));
                Action::Kfunc(self.kfuncs.len() as u32 - 1)
            }
            op => Action::Op(op),
        }
    }

    /// The kernel's `check_cfg` marks the places where paths may meet.
    fn mark_points(&mut self) {
        for pc in 0..self.nodes.len() as Pc {
            let start = |function: u32| Some(self.functions[function as usize].start);
            let (is_prune_point, entered) = match self.nodes[pc as usize].action {
                Action::Goto(target) => (false, [Some(target), None]),
                Action::If(_, target) | Action::MayGoto(target) => (true, [Some(target), None]),
                Action::Call(function) | Action::Global(function) => {
                    (true, [Some(pc + 1), start(function)])
                }
                Action::Helper(_) => (false, [Some(pc + 1), None]),
                Action::Kfunc(kfunc) => (self.advances_iterator(kfunc), [Some(pc + 1), None]),
                Action::Set { value, .. }
                    if let Kind::Callback(function) = self.values[value as usize].kind =>
                {
                    (true, [Some(pc + 2), start(function)])
                }
                _ => continue,
            };
            self.nodes[pc as usize + 1].follows_goto =
                matches!(self.nodes[pc as usize].action, Action::Goto(_));
            self.nodes[pc as usize].is_prune_point |= is_prune_point;
            for target in entered.into_iter().flatten() {
                let node = &mut self.nodes[target as usize];
                (node.is_prune_point, node.is_jump_point) = (true, true);
            }
        }
    }

    pub(crate) fn site(&self, pc: Pc) -> Site {
        let function =
            &self.functions[self.functions.partition_point(|function| function.start <= pc) - 1];
        Site { function: function.id, slot: (pc - function.start) as usize }
    }

    pub(crate) fn advances_iterator(&self, kfunc: u32) -> bool {
        self.kfuncs[kfunc as usize].effect == Effect::AdvancesIterator
    }

    /// Whether a helper that is called here runs a callback before it returns.
    pub(crate) fn runs_callback(&self, pc: Pc) -> bool {
        matches!(self.nodes[pc as usize].action, Action::Helper(number) if Helper::get(number).is_some_and(Helper::calls_back))
    }

    /// Whether an older verifier gives up here when it traces a number back.
    pub(crate) fn hides_precision(&self, pc: Pc) -> bool {
        matches!(self.nodes[pc as usize].action, Action::Call(_) | Action::Global(_) | Action::Exit)
            || self.runs_callback(pc)
    }

    /// The registers that some path from here reads before it writes them.
    pub(crate) fn live_before(&self, pc: Pc) -> RegSet {
        self.live.get_or_init(|| self.live_registers())[pc as usize]
    }

    fn live_registers(&self) -> Vec<RegSet> {
        let (mut live, mut has_grown) = (vec![RegSet::EMPTY; self.nodes.len() + 1], true);
        while std::mem::take(&mut has_grown) {
            for (pc, node) in self.nodes.iter().enumerate().rev() {
                let at = |target: Pc| live[target as usize];
                let called = |arguments: RegSet| (live[pc + 1] - RegSet::CALLER_SAVED) | arguments;
                let declared = |prototype: Option<&Prototype>| {
                    prototype.map_or(RegSet::ARGUMENTS, |it| RegSet::arguments(it.parameters.len()))
                };
                let regs = match node.action {
                    Action::Op(op) => (live[pc + 1] - op.defs()) | op.uses(),
                    Action::Set { dst, .. } => live[pc + 2] - dst,
                    Action::Relocated { op: AluOp::Mov, dst, .. } => live[pc + 1] - dst,
                    Action::Relocated { dst, .. } => live[pc + 1] | dst,
                    Action::Helper(number) => called(Op::call(Callee::Helper(number)).uses()),
                    Action::Kfunc(kfunc) => {
                        called(declared(self.kfuncs[kfunc as usize].prototype.as_ref()))
                    }
                    Action::Global(function) => {
                        called(declared(self.functions[function as usize].prototype))
                    }
                    Action::Call(function) => {
                        called(at(self.functions[function as usize].start) & RegSet::ARGUMENTS)
                    }
                    Action::Goto(target) => at(target),
                    Action::If(condition, target) => live[pc + 1] | at(target) | condition.uses(),
                    Action::MayGoto(target) => live[pc + 1] | at(target),
                    Action::Exit => Reg::R0.into(),
                    Action::Unknown => RegSet::EMPTY,
                };
                has_grown |= std::mem::replace(&mut live[pc], regs) != regs;
            }
        }
        live
    }
}

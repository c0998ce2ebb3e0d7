//! How a program sees `skb->tstamp`.
//!
//! If the verifier meets a read of `skb->tstamp_type` anywhere in a program, `tstamp` is the raw field
//! in all of it. If not, at ingress a delivery time reads as 0, and a store clears the type.

use std::collections::{HashMap, HashSet};

use ebpf_ir::analysis::{Environment, Flow, Globals, Kind, State};
use ebpf_ir::context::Timestamp;
use ebpf_ir::dataflow::Forward;
use ebpf_ir::{
    BlockId, Callee, CoreId, FuncId, Object, Offset, Op, Order, Place, ProgramType, Reg, Reloc,
    Size, Slot, Target, Wide,
};

/// The deepest that calls nest on any kernel.
const MAX_DEPTH: usize = 32;

/// What a function, with all that it calls, does with the two fields.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timestamps {
    pub may_read_type: bool,
    pub may_use_time: bool,
    surely_reads_type: bool,
    /// Whether some path comes to the time without a read of the type.
    may_use_time_first: bool,
    /// Whether what a loader fills in may hide code from the verifier.
    has_settings: bool,
}

impl Timestamps {
    const UNKNOWN: Timestamps = Timestamps {
        may_read_type: true,
        may_use_time: true,
        surely_reads_type: false,
        may_use_time_first: true,
        has_settings: true,
    };

    /// Looks at a program and its subprograms. What it reaches by a tail call is verified apart.
    pub fn of(object: &Object, globals: &Globals, program: FuncId, target: Target) -> Timestamps {
        if !is_named_by(object, program, |_| true) {
            return Timestamps::default();
        }
        Search { object, globals, target, known: HashMap::new() }.visit(program, true, MAX_DEPTH)
    }

    /// Whether it could behave otherwise in one program with a read of the type.
    pub fn minds_type(self) -> bool {
        self.may_use_time_first && (self.has_settings || !self.surely_reads_type)
    }
}

/// A quick test that errs on the side of yes.
pub(crate) fn may_read_type(object: &Object, function: FuncId) -> bool {
    is_named_by(object, function, |field| field == Timestamp::Type)
}

fn is_named_by(object: &Object, function: FuncId, wanted: impl Fn(Timestamp) -> bool) -> bool {
    let has_fields = |kind| matches!(kind, ProgramType::SchedCls | ProgramType::SchedAct);
    let names = |slot: &Slot| {
        let field = match (slot.raw.opcode & 7, slot.reloc) {
            (1..=3, Some(Reloc::Core(reloc))) => relocated_field(object, reloc),
            (1..=3, _) => Timestamp::at(slot.raw.offset),
            _ => None,
        };
        let is_byte_load = slot.raw.opcode & 0x1f == 0x11;
        field.is_some_and(|field| wanted(field) && (field == Timestamp::Time || is_byte_load))
    };
    let code = |id: FuncId| &object.functions[id].code.slots;
    object.program_type(function).is_none_or(has_fields)
        && object.reachable_functions(function).into_iter().flat_map(code).any(names)
}

fn relocated_field(object: &Object, reloc: CoreId) -> Option<Timestamp> {
    object.relocated_field(reloc).and_then(Timestamp::named)
}

struct Search<'a> {
    object: &'a Object,
    globals: &'a Globals,
    target: Target,
    /// By function, and whether its first argument is sure to be the context.
    known: HashMap<(FuncId, bool), Timestamps>,
}

impl Search<'_> {
    fn visit(&mut self, id: FuncId, has_context: bool, depth: usize) -> Timestamps {
        if let Some(&known) = self.known.get(&(id, has_context)) {
            return known;
        }
        let (Ok(cfg), Some(depth)) = (self.object.functions[id].lift(), depth.checked_sub(1))
        else {
            let may_read_type = may_read_type(self.object, id);
            let may_use_time = is_named_by(self.object, id, |field| field == Timestamp::Time);
            let may_use_time_first = may_use_time;
            return Timestamps {
                may_read_type,
                may_use_time,
                may_use_time_first,
                ..Timestamps::UNKNOWN
            };
        };
        // Recursion ends at this entry.
        self.known.insert((id, has_context), Timestamps::UNKNOWN);
        let mut env = Environment::new(self.object, self.globals, id, self.target);
        env.is_entry = has_context;
        let order = Order::new(&cfg);
        let mut all = Timestamps::default();
        let (mut readers, mut users) = (HashSet::<BlockId>::new(), HashSet::new());
        Flow::walk(&cfg, &order, &env, |block, op, state| {
            let Some(op) = op else { return };
            let one = self.step(op, state, depth);
            all.may_read_type |= one.may_read_type;
            all.may_use_time |= one.may_use_time;
            all.surely_reads_type |= one.surely_reads_type;
            all.has_settings |= one.has_settings;
            readers.extend((one.surely_reads_type && !one.has_settings).then_some(block));
            users.extend(one.may_use_time_first.then_some(block));
        });
        Forward::assuming(&cfg, &order, true).sweep(&cfg, order.blocks(), |block, is_unread| {
            *is_unread &= !readers.contains(&block);
            all.may_use_time_first |= *is_unread && users.contains(&block);
        });
        all.has_settings |= self.has_settings(id);
        self.known.insert((id, has_context), all);
        all
    }

    fn step(&mut self, op: &Op, state: &State, depth: usize) -> Timestamps {
        let is_context = |reg: Reg| state[reg].kind == Kind::Context;
        match (*op, op.access()) {
            (Op::Call { callee: Callee::Function(id), .. }, _) => {
                self.visit(id, is_context(Reg::R1), depth)
            }
            (Op::Wide { value: Wide::Function(id), .. }, _) => {
                Timestamps { surely_reads_type: false, ..self.visit(id, false, depth) }
            }
            (_, Some((at, size)))
                if matches!(
                    state[at.base].kind,
                    Kind::Context | Kind::Unknown | Kind::MaybeFrame
                ) =>
            {
                let field = match at.offset {
                    Offset::Const(offset) => Timestamp::at(offset),
                    Offset::Core(value) => relocated_field(self.object, value.reloc),
                };
                let uses_time = field == Some(Timestamp::Time);
                let reads_type = field == Some(Timestamp::Type)
                    && size == Size::B1
                    && matches!(op, Op::Load { .. });
                Timestamps {
                    may_read_type: reads_type,
                    may_use_time: uses_time,
                    surely_reads_type: reads_type && is_context(at.base),
                    may_use_time_first: uses_time,
                    has_settings: false,
                }
            }
            _ => Timestamps::default(),
        }
    }

    fn has_settings(&self, id: FuncId) -> bool {
        self.object.functions[id].code.slots.iter().any(|slot| match slot.reloc {
            Some(Reloc::Symbol { symbol, .. }) => match self.object.symbols[symbol].place {
                Place::Section { section, .. } => self.globals.is_read_only(section),
                _ => slot.raw.is_wide(),
            },
            Some(Reloc::Core(_)) => !matches!(slot.raw.opcode & 7, 1..=3),
            _ => false,
        })
    }
}

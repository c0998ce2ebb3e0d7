//! The functions that programs lead to, lifted once, with what does not depend on their callers.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use ebpf_ir::analysis::{Environment, Globals, stack_depth};
use ebpf_ir::btf::{self, Btf, Parameter};
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    BlockId, Callee, Cfg, FuncId, Loop, Object, Op, Opaque, Order, Place, RegSet, SymbolId, Target,
    TypeId,
};

use crate::Error;
use crate::loops::{Loops, unroll};
use crate::settings::Settings;

/// Twice what Linux allows.
const MAX_CALL_DEPTH: usize = 32;

pub(crate) struct Body {
    /// Each call in it reads no more than it has to, so that liveness finds every free register.
    pub cfg: Cfg,
    pub order: Order,
    pub loops: Loops,
    pub arguments: RegSet,
    pub stack_bytes: usize,
    /// Whether it has a frame in the heap too, whose end is in [`FRAME_END`](crate::edit::FRAME_END).
    pub has_heap_frame: bool,
    /// How many rounds each unrolled loop takes at once, by header.
    pub unrolled: HashMap<BlockId, usize>,
    /// The indices of the blocks that unrolling made.
    pub copies: Range<usize>,
}

pub(crate) struct Bodies {
    pub globals: Globals,
    lifted: HashMap<FuncId, Body>,
    /// The functions that are not understood.
    pub opaque: Vec<(FuncId, Opaque)>,
    /// Those of the C library that were added to the object.
    pub supplied: Vec<FuncId>,
    /// The BTF function type of each kfunc.
    externs: HashMap<SymbolId, TypeId>,
}

struct Shaping {
    target: Target,
    unroll: bool,
    prepare: fn(&mut Cfg),
}

impl Bodies {
    pub fn lift(
        object: &Object,
        supplied: &[FuncId],
        with_heap_frames: &BTreeSet<FuncId>,
        settings: &Settings,
    ) -> Result<Bodies, Error> {
        let shaping = Shaping { target: settings.target, unroll: settings.unroll, prepare: |_| {} };
        let mut bodies = Bodies { supplied: supplied.into(), ..Bodies::shaped(object, &shaping)? };
        for (id, body) in &mut bodies.lifted {
            body.has_heap_frame = with_heap_frames.contains(id);
        }
        Ok(bodies)
    }

    /// Lifts each function as it is, but for what `prepare` does to its graph.
    pub fn lift_prepared(
        object: &Object,
        target: Target,
        prepare: fn(&mut Cfg),
    ) -> Result<Bodies, Error> {
        Bodies::shaped(object, &Shaping { target, unroll: false, prepare })
    }

    fn shaped(object: &Object, settings: &Shaping) -> Result<Bodies, Error> {
        let mut bodies = Bodies {
            globals: Globals::new(object),
            lifted: HashMap::new(),
            opaque: Vec::new(),
            supplied: Vec::new(),
            externs: object.btf.as_ref().map(|btf| externs(object, btf)).unwrap_or_default(),
        };
        for program in object.programs() {
            bodies.add(object, program, settings, &mut Vec::new())?;
        }
        Ok(bodies)
    }

    pub fn get(&self, id: FuncId) -> Option<&Body> {
        self.lifted.get(&id)
    }

    pub fn functions(&self) -> BTreeSet<FuncId> {
        self.lifted.keys().copied().collect()
    }

    /// The result and parameters that BTF gives a function or a kfunc.
    pub fn signature<'a>(
        &self,
        object: &'a Object,
        callee: Callee,
    ) -> Option<(TypeId, &'a [Parameter])> {
        let ty = match callee {
            Callee::Function(id) => object.functions[id].btf?,
            Callee::Extern(symbol) => *self.externs.get(&symbol)?,
            Callee::Helper(_) | Callee::Kfunc { .. } => return None,
        };
        object.btf.as_ref()?.signature(ty)
    }

    fn declared_arguments(&self, object: &Object, callee: Callee) -> Option<RegSet> {
        let btf = object.btf.as_ref()?;
        let registers =
            |parameter: &Parameter| Some(btf.size_of(parameter.ty)?.div_ceil(8) as usize);
        let count = self.signature(object, callee)?.1.iter().map(registers).sum::<Option<usize>>();
        count.map(RegSet::arguments)
    }

    fn add(
        &mut self,
        object: &Object,
        id: FuncId,
        settings: &Shaping,
        callers: &mut Vec<FuncId>,
    ) -> Result<(), Error> {
        if self.lifted.contains_key(&id) || self.opaque.iter().any(|known| known.0 == id) {
            return Ok(());
        }
        if callers.len() > MAX_CALL_DEPTH {
            return Err(Error::TooComplex);
        }
        let mut cfg = match object.functions[id].lift() {
            Ok(cfg) => cfg,
            Err(why) => {
                self.opaque.push((id, why));
                return Ok(());
            }
        };
        callers.push(id);
        for callee in object.functions[id].code.referenced_functions() {
            // A timer's callback may name itself. So may a recursion that is not yet a loop.
            if !callers.contains(&callee) {
                self.add(object, callee, settings, callers)?;
            }
        }
        callers.pop();
        cfg.remove_unreachable();
        cfg.long_jumps = true;
        (settings.prepare)(&mut cfg);
        cfg.for_each_block(|_, block| {
            for insn in &mut block.insns {
                if let Op::Call { callee, args } = &mut insn.op {
                    let own = if let Callee::Function(id) = *callee { self.get(id) } else { None };
                    let declared = || self.declared_arguments(object, *callee);
                    *args = own.map(|body| body.arguments).or_else(declared).unwrap_or(*args);
                }
            }
        });
        let (mut order, env) =
            (Order::new(&cfg), Environment::new(object, &self.globals, id, settings.target));
        let mut arguments = LiveRegisters::new(&cfg, &order)[cfg.entry()] & RegSet::ARGUMENTS;
        if !object.is_static(id) {
            arguments |= self.declared_arguments(object, Callee::Function(id)).unwrap_or_default();
        }
        let (mut loops, stack_bytes) = (Loops::find(&cfg, &order, &env), stack_depth(&cfg, &env));
        let first_copy = cfg.block_bound();
        let unrolled =
            if settings.unroll { unroll(&mut cfg, &order, &loops) } else { HashMap::new() };
        if !unrolled.is_empty() {
            order = Order::new(&cfg);
            let counted: HashMap<_, _> =
                loops.0.iter().map(|(shape, rounds)| (shape.header, *rounds)).collect();
            let with_rounds = |shape: Loop| {
                let rounds = counted.get(&shape.header).copied().flatten();
                (shape, rounds)
            };
            loops = Loops(Loop::all(&cfg, &order).into_iter().map(with_rounds).collect());
        }
        let copies = first_copy..cfg.block_bound();
        self.lifted.insert(
            id,
            Body {
                cfg,
                order,
                loops,
                arguments,
                stack_bytes,
                has_heap_frame: false,
                unrolled,
                copies,
            },
        );
        Ok(())
    }
}

impl std::ops::Index<FuncId> for Bodies {
    type Output = Body;

    fn index(&self, id: FuncId) -> &Body {
        &self.lifted[&id]
    }
}

fn externs(object: &Object, btf: &Btf) -> HashMap<SymbolId, TypeId> {
    let functions = btf.iter().filter(|(_, ty)| matches!(ty.kind, btf::Kind::Function { .. }));
    let by_name: HashMap<_, _> = functions.map(|(id, ty)| (btf.bytes(ty.name), id)).collect();
    let undefined = object.symbols.iter().filter(|(_, symbol)| symbol.place == Place::Undefined);
    undefined.filter_map(|(id, symbol)| Some((id, *by_name.get(symbol.name.as_bytes())?))).collect()
}

/// The name of a helper or a kfunc, as C spells it.
pub(crate) fn name_of(object: &Object, callee: Callee) -> String {
    match (callee, callee.helper()) {
        (_, Some(helper)) => format!("bpf_{}", helper.name),
        (Callee::Extern(symbol), _) => object.symbol_name(symbol).to_owned(),
        _ => String::new(),
    }
}

//! The functions of an object, each analysed when it is asked for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use ebpf_ir::analysis::Globals;
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::index::Calls;
use ebpf_ir::{Callee, Cfg, FuncId, Object, Op, Order, ProgramType, RegSet, Wide, btf};
use rustc_hash::FxHashMap as HashMap;

use super::calls::moves_packet;
use super::effects::{Arguments, Effects, Passed, Surroundings};
use super::function::Truth;

/// A function is analysed for this many different arguments. For more, their bounds are dropped.
const MAX_VARIANTS: usize = 8;

type Variants = Vec<(Arguments, Option<Rc<Effects>>)>;

/// What is true of the functions of one program, whatever a loader sets and whoever else calls them.
pub struct Analysis<'a> {
    /// The object.
    pub object: &'a Object,
    /// The facts about it.
    pub globals: Globals,
    /// Its calls.
    pub calls: Calls,
    /// The type of the program. The context of a program of another type is not taken for one.
    pub program_type: Option<ProgramType>,
    /// The global functions that were static, so that all their callers are known.
    private: &'a BTreeSet<FuncId>,
    graphs: RefCell<HashMap<FuncId, Option<Rc<Cfg>>>>,
    arguments: RefCell<HashMap<FuncId, Arguments>>,
    movers: RefCell<HashMap<FuncId, bool>>,
    effects: RefCell<HashMap<FuncId, Variants>>,
    /// The functions whose effects are being worked out.
    open: RefCell<Vec<FuncId>>,
    steps: Cell<u64>,
}

impl<'a> Analysis<'a> {
    /// For the functions that `program` leads to.
    pub fn new(object: &'a Object, program: FuncId, private: &'a BTreeSet<FuncId>) -> Analysis<'a> {
        Analysis {
            object,
            globals: Globals::new(object),
            calls: Calls::new(object),
            program_type: object.probable_type(program),
            private,
            graphs: RefCell::default(),
            arguments: RefCell::default(),
            movers: RefCell::default(),
            effects: RefCell::default(),
            open: RefCell::default(),
            steps: Cell::new(0),
        }
    }

    /// How many instructions have been analysed since this was last asked.
    pub fn take_steps(&self) -> u64 {
        self.steps.take()
    }

    /// Whether nothing can replace a function, or call it from outside.
    pub fn is_private(&self, id: FuncId) -> bool {
        (self.object.is_static(id) || self.private.contains(&id)) && !self.object.is_program(id)
    }

    /// What is true of a function, unless it is not understood.
    pub fn truth(&self, id: FuncId) -> Option<Truth<'_>> {
        Some(Truth::new(id, self.graph(id)?, self.arguments_of(id), self))
    }

    /// A function's graph, in which each call reads no more than it has to.
    pub fn graph(&self, id: FuncId) -> Option<Rc<Cfg>> {
        if let Some(known) = self.graphs.borrow().get(&id) {
            return known.clone();
        }
        self.graphs.borrow_mut().insert(id, None);
        let mut cfg = self.object.functions[id].lift().ok()?;
        cfg.for_each_block(|_, block| {
            for insn in &mut block.insns {
                if let Op::Call { callee, args } = &mut insn.op {
                    *args = self.registers_read(*callee).unwrap_or(*args);
                }
            }
        });
        let cfg = Some(Rc::new(cfg));
        self.graphs.borrow_mut().insert(id, cfg.clone());
        cfg
    }

    fn registers_read(&self, callee: Callee) -> Option<RegSet> {
        let declared = match callee {
            Callee::Function(id)
                if !self.object.is_verified_alone(id) && self.object.is_static(id) =>
            {
                let cfg = self.graph(id)?;
                return Some(
                    LiveRegisters::new(&cfg, &Order::new(&cfg))[cfg.entry()] & RegSet::ARGUMENTS,
                );
            }
            Callee::Function(id) => self.object.functions[id].btf?,
            Callee::Extern(symbol) => {
                let (btf, name) = (self.object.btf.as_ref()?, self.object.symbol_name(symbol));
                btf.iter()
                    .find(|(_, ty)| {
                        matches!(ty.kind, btf::Kind::Function { .. })
                            && btf.bytes(ty.name) == name.as_bytes()
                    })?
                    .0
            }
            _ => return None,
        };
        let btf = self.object.btf.as_ref()?;
        let registers = btf
            .signature(declared)?
            .1
            .iter()
            .map(|it| Some(btf.size_of(it.ty)?.div_ceil(8) as usize));
        registers.sum::<Option<usize>>().map(RegSet::arguments)
    }

    /// What all callers pass.
    fn arguments_of(&self, id: FuncId) -> Arguments {
        let unknown = [Passed::Unknown; 5];
        if let Some(&known) = self.arguments.borrow().get(&id) {
            return known;
        }
        self.arguments.borrow_mut().insert(id, unknown);
        let arguments = match self.calls.callers(id) {
            [] if self.object.is_program(id) => {
                let has_context = self.object.probable_type(id) == self.program_type
                    && self.program_type.is_some();
                std::array::from_fn(|index| match index {
                    0 if has_context => Passed::Context,
                    _ if index == 0 || self.object.program_type(id) == Some(ProgramType::Ext) => {
                        Passed::Unknown
                    }
                    _ => Passed::Unset,
                })
            }
            _ if self.is_private(id) => self.passed_to(id).unwrap_or(unknown),
            _ => unknown,
        };
        self.arguments.borrow_mut().insert(id, arguments);
        arguments
    }

    fn passed_to(&self, id: FuncId) -> Option<Arguments> {
        let pointers = self.object.sections.values().flat_map(|section| section.relocs());
        if pointers
            .into_iter()
            .any(|pointer| self.object.pointed_function(pointer.target) == Some(id))
        {
            return None;
        }
        let (mut joined, mut is_known) = (None::<Arguments>, true);
        for &caller in self.calls.callers(id) {
            let (truth, mut unused_addresses) = (self.truth(caller)?, 0);
            truth.visit(|_, op, state| {
                unused_addresses += i32::from(matches!(op, Some(&Op::Wide { value: Wide::Function(own), .. }) if own == id));
                let (Some(op), callback) = (op, op.is_some_and(|op| matches!(op, Op::Call { callee: Callee::Helper(_), .. }))) else { return };
                match truth.runs(op, state) {
                    Some((callee, passed)) if callee == id => {
                        unused_addresses -= i32::from(callback);
                        joined = Some(joined.map_or(passed, |known| std::array::from_fn(|index| known[index].join(passed[index]))));
                    }
                    // A helper gets a callback that is not known here.
                    None => is_known &= !matches!(op, Op::Call { callee, .. } if callee.helper().is_some_and(|it| it.calls_back())),
                    _ => {}
                }
            });
            is_known &= unused_addresses <= 0;
        }
        joined.filter(|_| is_known)
    }
}

impl Surroundings for Analysis<'_> {
    fn object(&self) -> &Object {
        self.object
    }

    fn globals(&self) -> &Globals {
        &self.globals
    }

    fn program_type(&self) -> Option<ProgramType> {
        self.program_type
    }

    fn effects(&self, id: FuncId, mut arguments: Arguments) -> Option<Rc<Effects>> {
        if !self.is_private(id) || self.open.borrow().contains(&id) {
            return None;
        }
        let known = |arguments: Arguments| {
            self.effects
                .borrow()
                .get(&id)?
                .iter()
                .find(|it| it.0 == arguments)
                .map(|it| it.1.clone())
        };
        if known(arguments).is_none()
            && self.effects.borrow().get(&id).is_some_and(|it| it.len() >= MAX_VARIANTS)
        {
            arguments = arguments.map(Passed::loosened);
        }
        known(arguments).unwrap_or_else(|| {
            self.open.borrow_mut().push(id);
            let effects =
                self.graph(id).map(|cfg| Rc::new(Truth::new(id, cfg, arguments, self).effects()));
            self.open.borrow_mut().pop();
            self.effects.borrow_mut().entry(id).or_default().push((arguments, effects.clone()));
            effects
        })
    }

    fn count_steps(&self, steps: usize) {
        self.steps.set(self.steps.get() + steps as u64);
    }

    fn moves_packet(&self, id: FuncId) -> bool {
        if let Some(&known) = self.movers.borrow().get(&id) {
            return known;
        }
        self.movers.borrow_mut().insert(id, true);
        let moves = !self.is_private(id)
            || self
                .graph(id)
                .is_none_or(|cfg| cfg.insns().any(|insn| moves_packet(&insn.op, self)));
        self.movers.borrow_mut().insert(id, moves);
        moves
    }
}

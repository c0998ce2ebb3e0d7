//! Which registers each call reads.
//!
//! A function that can be replaced reads what its prototype says, whatever its body does. A static one
//! reads that and what its body does, since compilers may pass it more than its prototype shows.

use std::collections::{BTreeSet, HashMap, HashSet};

use ebpf_ir::analysis::{Environment, Globals, Liveness, Notes};
use ebpf_ir::btf::{Btf, Kind};
use ebpf_ir::{Callee, Cfg, FuncId, Object, Op, Opaque, Order, Place, RegSet, Target, TypeId};

/// What is known of the callees of one object. Any other reads five arguments.
pub(crate) struct Signatures {
    arguments: HashMap<Callee, RegSet>,
    /// The callees that return a value in `r0` and `r2`.
    wide_results: HashSet<Callee>,
}

/// The registers of a prototype, unless it is variadic.
fn declared_arguments(btf: &Btf, function: TypeId) -> Option<RegSet> {
    let registers = btf
        .signature(function)?
        .1
        .iter()
        .map(|parameter| Some(btf.size_of(parameter.ty)?.div_ceil(8) as usize));
    registers.sum::<Option<usize>>().map(RegSet::arguments)
}

impl Signatures {
    pub fn new(object: &Object) -> Signatures {
        let mut signatures = Signatures { arguments: HashMap::new(), wide_results: HashSet::new() };
        let Some(btf) = &object.btf else { return signatures };
        let functions = btf.iter().filter(|(_, ty)| matches!(ty.kind, Kind::Function { .. }));
        let by_name: HashMap<&[u8], TypeId> =
            functions.map(|(id, ty)| (btf.bytes(ty.name), id)).collect();
        let externs =
            (object.symbols.iter().filter(|(_, symbol)| symbol.place == Place::Undefined))
                .filter_map(|(id, symbol)| {
                    Some((Callee::Extern(id), *by_name.get(symbol.name.as_bytes())?))
                });
        let own = object
            .functions
            .iter()
            .filter_map(|(id, function)| Some((Callee::Function(id), function.btf?)));
        for (callee, ty) in externs.chain(own) {
            if btf
                .signature(ty)
                .and_then(|(result, _)| btf.size_of(result))
                .is_some_and(|size| size > 8)
            {
                signatures.wide_results.insert(callee);
            }
            if !matches!(callee, Callee::Function(id) if object.is_static(id)) {
                signatures
                    .arguments
                    .extend(declared_arguments(btf, ty).map(|arguments| (callee, arguments)));
            }
        }
        signatures
    }

    /// A function's graph, in which each call reads no more than it has to.
    pub fn lift(&self, object: &Object, id: FuncId) -> Result<Cfg, Opaque> {
        let mut cfg = object.functions[id].lift()?;
        let mut is_wide = self.wide_results.contains(&Callee::Function(id));
        cfg.for_each_block(|_, block| {
            for insn in &mut block.insns {
                if let Op::Call {
                    callee: callee @ (Callee::Function(_) | Callee::Extern(_)),
                    args,
                } = &mut insn.op
                {
                    *args = self.arguments.get(callee).copied().unwrap_or(*args);
                    is_wide |= self.wide_results.contains(callee);
                }
            }
        });
        if is_wide { Err(Opaque::WideResult) } else { Ok(cfg) }
    }

    /// Looks at the bodies of the static functions again, and returns the callers of those that now read
    /// less. One without a prototype is passed `undeclared`, since a loader may give it another body.
    pub fn refine(
        &mut self,
        object: &Object,
        globals: &Globals,
        target: Target,
        undeclared: RegSet,
    ) -> BTreeSet<FuncId> {
        let called: BTreeSet<FuncId> =
            object.functions.values().flat_map(|f| f.code.referenced_functions()).collect();
        let mut refined = HashSet::new();
        for id in called.into_iter().filter(|&id| object.is_static(id)) {
            let Ok(cfg) = self.lift(object, id) else { continue };
            let (order, env) = (Order::new(&cfg), Environment::new(object, globals, id, target));
            let liveness = Liveness::new(&cfg, &order, &Notes::new(&cfg, &order, &env), &env);
            let declared = object
                .btf
                .as_ref()
                .zip(object.functions[id].btf)
                .and_then(|(btf, ty)| declared_arguments(btf, ty));
            let arguments = liveness.before(cfg.entry()).regs & RegSet::ARGUMENTS
                | declared.unwrap_or(undeclared);
            if self.arguments.insert(Callee::Function(id), arguments).unwrap_or(RegSet::ARGUMENTS)
                != arguments
            {
                refined.insert(id);
            }
        }
        let callers = object
            .functions
            .iter()
            .filter(|(_, f)| f.code.referenced_functions().any(|id| refined.contains(&id)));
        callers.map(|(id, _)| id).collect()
    }
}

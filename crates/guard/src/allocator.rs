//! The slow paths of `heap.h`'s allocator, which are long and which every allocation may take.
//!
//! They become global functions, so that the verifier checks each once and not at every call. Their
//! rounds are short and many, so eight burn one unit of fuel.

use std::collections::BTreeMap;

use ebpf_ir::btf::{Btf, GLOBAL, Kind, Parameter};
use ebpf_ir::resources::Handle;
use ebpf_ir::{
    Binding, Block, Builder, FuncId, Insn, Object, Op, Reg, Relation, Terminator, TypeId,
};

use crate::Error;
use crate::bodies::{Bodies, name_of};
use crate::cancel::{Channel, FIRST_RESOURCE};
use crate::kinds::{Analysis, Instance, InstanceId};
use crate::layout::is_allocators;
use crate::loops::{Choice, Clock};

const DISCOUNT_BITS: i32 = 3;

/// By instance, whether it is one of those functions.
pub(crate) struct Allocator(Vec<bool>);

impl Allocator {
    pub fn find(object: &Object, analysis: &Analysis) -> Allocator {
        let is_one = |it: &Instance| is_allocators(&object.function_name(it.function));
        Allocator(analysis.instances.iter().map(is_one).collect())
    }

    pub fn has(&self, id: InstanceId) -> bool {
        self.0[id]
    }

    /// The instance and its callees take two to this power of rounds for a unit of fuel.
    pub fn discount(&self, analysis: &Analysis, id: InstanceId) -> i32 {
        let is_outermost = analysis.instances[id].parent.is_some_and(|caller| !self.has(caller));
        if self.has(id) && is_outermost { DISCOUNT_BITS } else { 0 }
    }

    /// Their work is bounded, and a clock would take stack from every program that allocates. Their
    /// tests narrow their counters, which are therefore hidden anew in each round.
    pub fn adjust_loops(&self, choices: &mut [Choice]) {
        let own = choices.iter_mut().zip(&self.0).filter(|it| *it.1);
        for target in own.flat_map(|it| &mut it.0.cancellable) {
            target.clock = Clock::Spared;
            target.hidden.iter_mut().for_each(|counter| counter.is_split = true);
        }
    }

    /// Makes global what the instances have become, which is in `functions`.
    pub fn verify_once(
        &self,
        object: &mut Object,
        bodies: &Bodies,
        analysis: &Analysis,
        functions: &[FuncId],
        uses_record: &[bool],
    ) -> Result<(), Error> {
        let mut records = BTreeMap::new();
        for (id, instance) in analysis.instances.iter().enumerate().filter(|it| self.has(it.0)) {
            let record = match Channel::beside(bodies[instance.function].arguments) {
                Channel::Spare(reg) if uses_record[id] => Some(reg),
                _ => None,
            };
            let arguments = bodies[instance.function].arguments;
            let record = record.filter(|&reg| {
                arguments.iter().all(|it| it < reg)
                    && instance.scalar_arguments() & arguments == arguments
                    && may_call_global(object, analysis, instance)
            });
            let known = records.entry(functions[id]).or_insert(record);
            *known = known.and(record);
        }
        for (function, record) in records {
            record.map_or(Ok(()), |record| make_global(object, function, record))?;
        }
        Ok(())
    }
}

/// Linux forbids that under a lock, and with preemption or interrupts off.
fn may_call_global(object: &Object, analysis: &Analysis, instance: &Instance) -> bool {
    let mut held = instance.facts.values().flat_map(|fact| &fact.holdings.held);
    held.all(|&site| {
        let site = &analysis.sites[site];
        site.acquire.handle == Handle::Result
            || name_of(object, site.callee).starts_with("bpf_iter_")
    })
}

/// Its arguments are numbers, and then the record of the run in `record`.
fn make_global(object: &mut Object, id: FuncId, record: Reg) -> Result<(), Error> {
    let function = &object.functions[id];
    let (Some(symbol), Some(ty), Ok(mut cfg)) = (function.symbol, function.btf, function.lift())
    else {
        return Ok(());
    };
    // Sources that were linked have a copy each, under the same name.
    let stem = object.function_name(id).into_owned();
    let mut names =
        [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}_{number}")));
    let is_free =
        |name: &String| object.symbols.iter().all(|it| it.0 == symbol || it.1.name != *name);
    let name = names.find(is_free).expect("there is no last number");
    let Some(btf) = &mut object.btf else { return Ok(()) };
    let returns_nothing = btf.signature(ty).is_some_and(|it| btf[it.0].kind == Kind::Void);
    let kind = Kind::Function { prototype: prototype(btf, record), linkage: GLOBAL };
    let is_shared = object.functions.iter().any(|it| it.0 != id && it.1.btf == Some(ty));
    if is_shared {
        object.functions[id].btf = Some(btf.add_type(&name, kind));
    } else {
        (btf[ty].name, btf[ty].kind) = (btf.add_string(&name), kind);
    }
    (object.symbols[symbol].name, object.symbols[symbol].binding) = (name, Binding::Global);

    // A global function must return a number, where C's may leave anything.
    if returns_nothing {
        cfg.for_each_block(|_, block| {
            let zero = Insn::new(Op::mov(Reg::R0, 0), block.terminator_line);
            block.insns.extend((block.terminator == Terminator::Exit).then_some(zero));
        });
    }
    let (body, line) = (cfg.entry(), cfg.insns().find_map(|insn| insn.line));
    let entry = cfg.add_block(Block::new(Vec::new(), Terminator::Exit));
    cfg.layout.insert(0, entry);
    let mut cursor = Builder::at(&mut cfg, entry);
    cursor.line = line;
    let null = cursor.label_at_end();
    cursor.branch(record, Relation::Eq, 0, null);
    cursor.end(Terminator::Jump(body));
    cursor.block = null;
    cursor.ops([Op::mov(Reg::R0, 0)]);
    cfg.long_jumps = true;
    object.functions[id].code = cfg.lower()?;
    Ok(())
}

fn prototype(btf: &mut Btf, record: Reg) -> TypeId {
    let number = btf.add_type("unsigned long long", Kind::Int { size: 8, encoding: 64 });
    let words = Kind::Array { element: number, index: number, length: FIRST_RESOURCE as u32 / 8 };
    let words = btf.add_type("", words);
    let pointer = btf.add_type("", Kind::Pointer(words));
    let numbers = ["first", "second", "third", "fourth"][..record.index() - 1].iter();
    let parameters = numbers.map(|&name| (name, number)).chain([("record", pointer)]);
    let parameters = parameters.map(|(name, ty)| Parameter { name: btf.add_string(name), ty });
    let parameters = parameters.collect();
    btf.add_type("", Kind::Prototype { result: number, parameters })
}

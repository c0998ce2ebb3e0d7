//! From an object's code to what the validator reads.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::{
    Code, CoreId, CoreReloc, Entity, FuncId, MapDefinition, Object, Place, ProgramType, Reloc,
    SymbolId, map_type,
};

use crate::flatten::Callees;
use crate::function::{CAST, Context, Environment, Function, Patch, TaskField};
use crate::isa::{Op, Wide, decode};
use crate::liveness::{ARGUMENTS, read_from};
use crate::loading::{Referent, context, order, referent};
use crate::question::{first_series, subject};

/// Keys of externs start here, above those of functions and sections.
const EXTERNS: u32 = 1 << 30;

const TASK_FIELDS: [(&str, TaskField); 6] = [
    ("task_struct.pid", TaskField::Pid),
    ("task_struct.tgid", TaskField::Tgid),
    ("task_struct.cred", TaskField::Credentials),
    ("task_struct.comm", TaskField::Name),
    ("cred.uid.val", TaskField::Uid),
    ("cred.gid.val", TaskField::Gid),
];

/// Names the maps, data and functions of one object, for all versions of its functions.
pub struct Translator<'a> {
    pub original: &'a Object,
    maps: Vec<MapDefinition>,
    /// The keys of the original's questions to the loader.
    questions: HashMap<CoreReloc, u32>,
}

impl<'a> Translator<'a> {
    pub fn new(original: &'a Object) -> Self {
        let questions = original.core_relocs.iter().map(|(id, reloc)| (*reloc, id.index() as u32));
        Self { original, maps: original.maps(), questions: questions.collect() }
    }

    /// The letters of each callee. One of `bodies` takes what it reads, and any other what its prototype says.
    pub fn arguments(&self, bodies: &Callees) -> BTreeMap<u32, String> {
        let (object, mut arguments) = (self.original, BTreeMap::new());
        if let Some(btf) = &object.btf {
            let declared = |ty| {
                let registers =
                    btf.signature(ty)?.1.iter().map(|it| Some(btf.size_of(it.ty)?.div_ceil(8)));
                Some(".".repeat(registers.sum::<Option<u32>>()?.min(5) as usize))
            };
            let types = btf.iter().filter(|&(id, _)| btf.signature(id).is_some());
            let by_name: HashMap<_, _> = types.map(|(id, _)| (btf.name(id), id)).collect();
            for (id, symbol) in object.symbols.iter().filter(|it| it.1.place == Place::Undefined) {
                let letters = by_name.get(symbol.name.as_str()).and_then(|&ty| declared(ty));
                arguments.extend(letters.map(|letters| (extern_key(id), letters)));
            }
            for (id, function) in object.functions.iter().filter(|it| !object.is_static(it.0)) {
                arguments.extend(
                    function.btf.and_then(declared).map(|letters| (id.index() as u32, letters)),
                );
            }
        }
        // Each round carries what is learnt of a function to its callers.
        loop {
            let mut has_changed = false;
            for (&key, body) in bodies {
                let read = read_from(&body.code, 0, ARGUMENTS, &arguments);
                let letters = String::from_iter(
                    (1..6).map(|reg| if read & 1 << reg == 0 { '-' } else { '.' }),
                );
                has_changed |= arguments.insert(key as u32, letters.clone()) != Some(letters);
            }
            if !has_changed {
                return arguments;
            }
        }
    }

    /// What is known around one of the object's functions.
    pub fn environment(&self, id: FuncId) -> Environment {
        let context = context(self.original, id);
        let is_extension = self.original.program_type(id).is_none_or(|ty| ty == ProgramType::Ext);
        let sizes = (0..).zip(&self.maps).filter(|(_, map)| map.key_size > 0 && map.value_size > 0);
        let read_only = self
            .original
            .sections
            .iter()
            .filter(|(_, section)| section.name.starts_with(".rodata"));
        let is_array = |map: &MapDefinition| {
            map.is(map_type::BPF_MAP_TYPE_ARRAY) || map.is(map_type::BPF_MAP_TYPE_PERCPU_ARRAY)
        };
        Environment {
            read_only: read_only.map(|(id, _)| id.index() as u32).collect(),
            order: order(self.original),
            context: (!is_extension).then_some(context),
            result_bits: if context == Context::Memory { 64 } else { 32 },
            map_sizes: sizes.map(|(key, map)| (key, (map.key_size, map.value_size))).collect(),
            arrays: (0..).zip(&self.maps).filter(|it| is_array(it.1)).map(|it| it.0).collect(),
            frozen: BTreeMap::new(),
            arguments: BTreeMap::new(),
        }
    }

    /// What a record of `object` asks. Of those that the original lacks, only the known ones are modelled.
    fn patch(&self, object: &Object, id: CoreId) -> Option<Patch> {
        let reloc = object.core_relocs.get(id)?;
        if self.original.core_relocs.get(id) == Some(reloc) {
            return Some(Patch::Unknown(self.questions[reloc]));
        }
        let subject = subject(object, reloc)?;
        match reloc.kind {
            CoreReloc::FIELD_OFFSET => {
                Some(Patch::Offset(TASK_FIELDS.iter().find(|it| it.0 == subject)?.1))
            }
            CoreReloc::KERNEL_TYPE_ID => Some(Patch::View),
            CoreReloc::ENUMERATOR_EXISTS => first_series(&subject).map(Patch::Since),
            _ => None,
        }
    }

    /// One version of a function in `object`, unless it holds an instruction that is not modelled.
    pub fn function(&self, object: &Object, code: &Code) -> Option<Function> {
        let mut raw: Vec<_> = code.slots.iter().map(|slot| slot.raw).collect();
        let (mut patches, mut functions, mut index) = (BTreeMap::new(), Vec::new(), 0);
        for (at, slot) in code.slots.iter().enumerate().filter(|(_, slot)| slot.raw.opcode != 0) {
            match (slot.reloc, slot.raw.is_wide()) {
                (Some(Reloc::Placeholder) | None, _) => {}
                (Some(Reloc::Function(function)), true) => functions.push((index, function)),
                (Some(Reloc::Function(function)), false) => {
                    (raw[at].src, raw[at].imm) = (2, function.index() as i32);
                }
                (Some(Reloc::Symbol { symbol, .. }), false) => {
                    let is_cast = object.symbol_name(symbol) == "bpf_rdonly_cast";
                    (raw[at].src, raw[at].imm) =
                        (2, if is_cast { CAST } else { extern_key(symbol) as i32 });
                }
                (Some(Reloc::Symbol { symbol, .. }), true) => {
                    let (kind, key, offset) =
                        match referent(object, &self.maps, symbol, slot.raw.imm) {
                            Referent::Map(map) => (1, map as u32, 0),
                            Referent::Data(section, offset) => (2, section.index() as u32, offset),
                            Referent::Extern => (2, extern_key(symbol), slot.raw.imm as u32),
                        };
                    (raw[at].src, raw[at].imm, raw.get_mut(at + 1)?.imm) =
                        (kind, key as i32, offset as i32);
                }
                (Some(Reloc::Core(id)), _) => _ = patches.insert(index, self.patch(object, id)?),
            }
            index += 1;
        }
        let bytes: Vec<u8> =
            raw.iter().flat_map(|raw| raw.to_bytes(self.original.endian)).collect();
        let mut code = decode(&bytes, order(self.original)).ok()?;
        for (index, function) in functions {
            if let Op::LoadWide { value, .. } = &mut code[index] {
                *value = Wide::Function(function.index());
            }
        }
        Some(Function { code, patches, returns: BTreeMap::new() })
    }
}

fn extern_key(symbol: SymbolId) -> u32 {
    EXTERNS + symbol.index() as u32
}

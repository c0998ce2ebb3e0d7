//! From an object's code to what the validator reads.

use std::collections::BTreeMap;

use ebpf_ir::{Code, Entity, FuncId, MapDefinition, Object, ProgramType, Reloc, SymbolId};

use super::function::{Environment, Function};
use super::shape::successors;
use crate::image::Context;
use crate::isa::{Op, Operand, Wide, decode};
use crate::link::{Referent, context, order, referent};

/// Keys of externs start here, above those of functions and sections.
const EXTERNS: u32 = 1 << 30;
const ARGUMENTS: u16 = 0b11_1110;

/// Names the maps, data and functions of one object, for all versions of its functions.
pub struct Translator<'a> {
    object: &'a Object,
    maps: Vec<MapDefinition>,
    arguments: BTreeMap<u32, String>,
}

impl<'a> Translator<'a> {
    /// `object` is the original, whose ids all later versions must keep.
    pub fn new(object: &'a Object) -> Self {
        let mut translator = Self { object, maps: object.maps(), arguments: BTreeMap::new() };
        for (id, _) in object.functions.iter() {
            translator.learn_arguments(id);
        }
        for (id, ty) in object.btf.iter().flat_map(|btf| btf.iter()) {
            let btf = object.btf.as_ref().expect("it has types");
            let Some((_, parameters)) = btf.signature(id) else { continue };
            if let Some(symbol) = object.symbol_named(&btf.string(ty.name)) {
                translator
                    .arguments
                    .insert(extern_key(symbol), ".".repeat(parameters.len().min(5)));
            }
        }
        translator
    }

    /// A static function takes what it reads, and any other what its prototype says.
    fn learn_arguments(&mut self, id: FuncId) {
        let (function, key) = (&self.object.functions[id], id.index() as u32);
        if self.arguments.contains_key(&key) {
            return;
        }
        let signature =
            self.object.btf.as_ref().zip(function.btf).and_then(|(btf, ty)| btf.signature(ty));
        let declared =
            signature.filter(|_| !self.object.is_static(id)).map(|signature| signature.1.len());
        self.arguments.insert(key, ".".repeat(declared.unwrap_or(5).min(5)));
        function.code.referenced_functions().for_each(|callee| self.learn_arguments(callee));
        if let Some(body) = self.function(&function.code).filter(|_| self.object.is_static(id)) {
            let read = self.arguments_read(&body.code);
            let letter = |reg: u8| if read & 1 << reg == 0 { '-' } else { '.' };
            self.arguments.insert(key, (1..6).map(letter).collect());
        }
    }

    /// The argument registers that some path reads before it sets them, as a bit for each.
    fn arguments_read(&self, code: &[Op]) -> u16 {
        let bit = |reg: u8| 1u16 << reg;
        let of = |operand| if let Operand::Reg(reg) = operand { bit(reg) } else { 0 };
        let passed = |letters: &str| {
            (1..).zip(letters.bytes()).filter(|l| l.1 != b'-').map(|l| bit(l.0)).sum()
        };
        let (mut read, mut visited, mut pending) = (0, vec![0; code.len()], vec![(0, ARGUMENTS)]);
        while let Some((at, intact)) = pending.pop() {
            if visited.get(at).is_none_or(|seen| intact & !seen == 0) {
                continue;
            }
            visited[at] |= intact;
            let (reads, sets) = match code[at] {
                Op::Alu { op, dst, src, .. } => {
                    (of(src) | if op.reads_destination() { bit(dst) } else { 0 }, bit(dst))
                }
                Op::Swap { dst, .. } => (bit(dst), 0),
                Op::LoadWide { dst, .. } => (0, bit(dst)),
                Op::Load { dst, from, .. } => (bit(from.base), bit(dst)),
                Op::Store { to, src } => (bit(to.base) | of(src), 0),
                Op::Atomic { at, src, .. } => (bit(at.base) | bit(src), 0),
                Op::LoadPacket { index, .. } => (index.map_or(0, bit), ARGUMENTS),
                Op::Branch { left, right, .. } => (bit(left) | of(right), 0),
                Op::Helper(number) => (passed(super::signatures::signature(number)), ARGUMENTS),
                Op::Kfunc(key) => {
                    (self.arguments.get(&(key as u32)).map_or(ARGUMENTS, |l| passed(l)), ARGUMENTS)
                }
                Op::Goto(_) | Op::MayGoto(_) | Op::Call(_) | Op::Exit => (0, 0),
            };
            read |= reads & intact;
            pending.extend(successors(code, at).into_iter().map(|next| (next, intact & !sets)));
        }
        read
    }

    /// What is known around one of the object's functions.
    pub fn environment(&self, id: FuncId) -> Environment {
        let context = context(self.object, id);
        let is_extension = self.object.program_type(id).is_none_or(|ty| ty == ProgramType::Ext);
        let sizes = (0..).zip(&self.maps).filter(|(_, map)| map.key_size > 0 && map.value_size > 0);
        let read_only =
            self.object.sections.iter().filter(|(_, section)| section.name.starts_with(".rodata"));
        Environment {
            read_only: read_only.map(|(id, _)| id.index() as u32).collect(),
            order: order(self.object),
            context: (!is_extension).then_some(context),
            result_bits: if context == Context::Memory { 64 } else { 32 },
            map_sizes: sizes.map(|(key, map)| (key, (map.key_size, map.value_size))).collect(),
            arguments: self.arguments.clone(),
        }
    }

    /// One version of a function, unless it holds an instruction that is not modelled.
    pub fn function(&self, code: &Code) -> Option<Function> {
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
                    (raw[at].src, raw[at].imm) = (2, extern_key(symbol) as i32);
                }
                (Some(Reloc::Symbol { symbol, .. }), true) => {
                    let (kind, key, offset) =
                        match referent(self.object, &self.maps, symbol, slot.raw.imm) {
                            Referent::Map(map) => (1, map as u32, 0),
                            Referent::Data(section, offset) => (2, section.index() as u32, offset),
                            Referent::Extern => (2, extern_key(symbol), slot.raw.imm as u32),
                        };
                    (raw[at].src, raw[at].imm, raw.get_mut(at + 1)?.imm) =
                        (kind, key as i32, offset as i32);
                }
                (Some(Reloc::Core(id)), _) => {
                    let relocations = &self.object.core_relocs;
                    let first = relocations.iter().find(|(_, other)| **other == relocations[id])?.0;
                    patches.insert(index, first.index() as u32);
                }
            }
            index += 1;
        }
        let bytes: Vec<u8> = raw.iter().flat_map(|raw| raw.to_bytes(self.object.endian)).collect();
        let mut code = decode(&bytes, order(self.object)).ok()?;
        for (index, function) in functions {
            if let Op::LoadWide { value, .. } = &mut code[index] {
                *value = Wide::Function(function.index());
            }
        }
        Some(Function { code, patches })
    }
}

fn extern_key(symbol: SymbolId) -> u32 {
    EXTERNS + symbol.index() as u32
}

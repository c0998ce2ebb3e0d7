//! Wraps a generated program as a compiler would, so that the optimizer knows its maps.

use std::collections::BTreeSet;

use ebpf_ir::btf::{self, Btf, Kind, Member, SectionVariable};
use ebpf_ir::{
    Binding, Code, Endian, Entity, FuncId, Object, Place, RawInsn, Reloc, Section, SectionId, Slot,
    Symbol, SymbolId, SymbolKind, TypeId, map_type,
};

use super::declarations::WHOLE_PAGE;
use super::task_types;
use crate::image::{Context, Image, MapKind, MapSpec};
use crate::isa::{Alu, Op, Operand, Order, Wide, encode, slot_starts};
use crate::machine::PAGE;

const R_BPF_64_64: u16 = 1;
const ADD_OFFSET: Op = Op::Alu { op: Alu::Add, wide: true, dst: 3, src: Operand::Reg(1) };
const DEFINITION_SIZE: u32 = 32;

fn symbol(name: &str, section: SectionId, offset: u32, size: u32) -> Symbol {
    Symbol {
        name: name.into(),
        kind: SymbolKind::Object,
        binding: Binding::Global,
        visibility: 0,
        place: Place::Section { section, offset: offset.into() },
        size: size.into(),
    }
}

fn bytes(btf: &mut Btf, int: TypeId, length: usize) -> TypeId {
    let element = btf.add_type("unsigned char", Kind::Int { size: 1, encoding: 8 });
    btf.add_type("", Kind::Array { element, index: int, length: length as u32 })
}

fn definition(btf: &mut Btf, int: TypeId, map: &MapSpec) -> TypeId {
    let kind = match map.kind {
        MapKind::Array => map_type::BPF_MAP_TYPE_ARRAY,
        MapKind::Hash => map_type::BPF_MAP_TYPE_HASH,
        MapKind::Programs => map_type::BPF_MAP_TYPE_PROG_ARRAY,
        MapKind::Stream => map_type::BPF_MAP_TYPE_RINGBUF,
    };
    let names = ["type", "key_size", "value_size", "max_entries"];
    let numbers = [kind as usize, map.key_size, map.value_size, map.max_entries];
    let members = (0..).zip(names).zip(numbers).map(|((index, name), number)| {
        let array =
            btf.add_type("", Kind::Array { element: int, index: int, length: number as u32 });
        // Only a type tells that a value holds nothing of the kernel's.
        let (name, pointee) = match (map.kind, name) {
            (MapKind::Array, "key_size") => ("key", int),
            (MapKind::Array, "value_size") => ("value", bytes(btf, int, number)),
            _ => (name, array),
        };
        let ty = btf.add_type("", Kind::Pointer(pointee));
        Member { name: btf.add_string(name), ty, offset: index * 64 }
    });
    let members = members.collect();
    let ty = btf.add_type("", Kind::Struct { size: DEFINITION_SIZE, members });
    btf.add_type(&map.name, Kind::Variable { ty, linkage: btf::GLOBAL })
}

/// Returns a symbol for each map.
fn add_maps(object: &mut Object, maps: &[MapSpec]) -> Vec<SymbolId> {
    let mut btf = Btf::default();
    let int = btf.add_type("int", Kind::Int { size: 4, encoding: 1 << 24 | 32 });
    let size = maps.len() as u32 * DEFINITION_SIZE;
    let definitions = object.sections.push(Section::data(".maps", vec![0; size as usize]));
    let mut variables = Vec::new();
    let symbols = maps.iter().map(|map| {
        let symbol = if let Some(name) = map.name.strip_prefix('.') {
            let section = object.sections.push(match name {
                "bss" => Section::zeros(&map.name, map.value_size as u64),
                _ => Section::data(&map.name, vec![0; map.value_size]),
            });
            let (name, size) = (name.replace('.', "_"), map.value_size as u32);
            // libbpf gives pages of their own to the sections that have a global variable.
            if u64::from(size) == PAGE {
                let ty = bytes(&mut btf, int, map.value_size);
                let variable = btf.add_type(&name, Kind::Variable { ty, linkage: btf::GLOBAL });
                let variables = vec![SectionVariable { variable, offset: 0, size }];
                btf.add_type(&map.name, Kind::Section { size, variables });
            }
            symbol(&name, section, 0, size)
        } else {
            let (variable, offset) =
                (definition(&mut btf, int, map), variables.len() as u32 * DEFINITION_SIZE);
            variables.push(SectionVariable { variable, offset, size: DEFINITION_SIZE });
            symbol(&map.name, definitions, offset, DEFINITION_SIZE)
        };
        object.symbols.push(symbol)
    });
    let symbols = symbols.collect();
    btf.add_type(".maps", Kind::Section { size, variables });
    object.btf = Some(btf);
    symbols
}

fn add_function_types(object: &mut Object) {
    for id in Vec::from_iter(object.functions.iter().map(|(id, _)| id)) {
        let (name, is_global) = (object.function_name(id).into_owned(), !object.is_static(id));
        let btf = object.btf.get_or_insert_default();
        let result = btf.add_type("long", Kind::Int { size: 8, encoding: 1 << 24 | 64 });
        let prototype = btf.add_type("", Kind::Prototype { result, parameters: Vec::new() });
        let function = Kind::Function { prototype, linkage: is_global.into() };
        object.functions[id].btf = Some(btf.add_type(&name, function));
    }
}

/// An object that holds the image's first program, and whose maps link to the same indices.
pub fn object(image: &Image) -> Object {
    let endian = if image.order == Order::Big { Endian::Big } else { Endian::Little };
    let mut object = Object { endian, ..Object::default() };
    let (program, maps) = (&image.programs[0], add_maps(&mut object, &image.maps));
    object.sections.push(Section::data("license", b"GPL\0".to_vec()));
    let (bytes, starts) = (encode(&program.code, image.order), slot_starts(&program.code));
    let raw = bytes.as_chunks().0.iter().map(|&slot| RawInsn::from_bytes(slot, endian));
    let mut slots: Vec<Slot> = raw.map(Slot::from).collect();
    let callees =
        program.code.iter().filter_map(|op| if let Op::Call(at) = op { Some(*at) } else { None });
    let entries = Vec::from_iter(callees.chain([0, program.code.len()]).collect::<BTreeSet<_>>());
    for (index, (op, &at)) in program.code.iter().zip(&starts).enumerate() {
        let (map, addend) = match *op {
            Op::Call(target) => {
                let callee = FuncId::new(entries.partition_point(|&entry| entry < target));
                (slots[at].reloc, slots[at].raw.imm) = (Some(Reloc::Function(callee)), -1);
                continue;
            }
            // So a tracer finds a field.
            Op::Alu { op: Alu::Mov, dst: 1, src: Operand::Imm(offset), .. }
                if program.context == Context::Memory
                    && program.code.get(index + 1) == Some(&ADD_OFFSET) =>
            {
                slots[at].reloc = task_types::relocation(&mut object, offset).map(Reloc::Core);
                continue;
            }
            Op::LoadWide { value: Wide::Map(map), .. } => (map, 0),
            Op::LoadWide { value: Wide::MapValue(map, offset), .. } => (map, offset as i32),
            _ => continue,
        };
        slots[at].reloc = Some(Reloc::Symbol { symbol: maps[map as usize], kind: R_BPF_64_64 });
        (slots[at].raw.src, slots[at].raw.imm, slots[at + 1].raw.imm) = (0, addend, 0);
    }
    let hook = match program.context {
        Context::Xdp => "xdp",
        Context::Skb => "tc",
        Context::Memory => "raw_tp",
    };
    let [main, text] = [hook, Section::TEXT].map(|name| object.sections.push(Section::code(name)));
    for (index, ends) in entries.windows(2).enumerate() {
        let code =
            Code { slots: slots[starts[ends[0]]..starts[ends[1]]].to_vec(), labels: Vec::new() };
        match index {
            0 => object.add_function(&program.name, Binding::Global, main, code),
            _ => object.add_function(&format!("function{index}"), Binding::Local, text, code),
        };
    }
    // Only a program of costly calls has that map, and needs what goes with types: kfuncs and CO-RE.
    if image.maps.len() > WHOLE_PAGE as usize {
        add_function_types(&mut object);
    }
    object
}

//! Objects survive reading and writing, and what points into code moves with it.

use ebpf_ir::{Endian, Insn, Object, Op, ProgramType, Reg, Reloc, Section, text};

use crate::{fixture, fixtures};

/// Each instruction that a loader patches or that starts a source line, free of ids and offsets.
fn annotations(object: &Object) -> Vec<String> {
    let mut found = Vec::new();
    for (id, function) in object.functions.iter() {
        let mut line = None;
        for slot in &function.code.slots {
            let target = slot.reloc.map(|reloc| match reloc {
                Reloc::Function(callee) => object.function_name(callee).into_owned(),
                Reloc::Symbol { symbol, .. } => {
                    format!("{}+{}", object.symbol_name(symbol), slot.raw.imm)
                }
                Reloc::Placeholder => format!("{:?}", slot.raw),
                Reloc::Core(core) => format!("{:?} {:?}", object.core_relocs[core], slot.raw),
            });
            let position = slot.line.map(|line| object.lines[line].position);
            if std::mem::replace(&mut line, position) != position || target.is_some() {
                found.push(format!("{} {position:?} {target:?}", object.function_name(id)));
            }
        }
    }
    found
}

fn pointers(object: &Object) -> Vec<(u64, Option<String>)> {
    let relocs = object.sections.values().flat_map(|section| section.relocs());
    let name = |function| object.function_name(function).into_owned();
    relocs.map(|reloc| (reloc.offset, object.pointed_function(reloc.target).map(name))).collect()
}

fn rewritten(object: &Object) -> Object {
    Object::read(&object.write().unwrap()).unwrap()
}

#[test]
fn writing_loses_nothing() {
    for (name, bytes) in fixtures() {
        let object = Object::read(&bytes).unwrap();
        let again = rewritten(&object);
        let code = |object: &Object| {
            let slots = object.functions.values().flat_map(|function| &function.code.slots);
            Vec::from_iter(slots.map(|slot| slot.raw))
        };
        let data = |object: &Object| {
            Vec::from_iter(object.sections.values().map(|s| (s.name.clone(), s.bytes().to_vec())))
        };
        assert_eq!(code(&again), code(&object), "{name}");
        assert_eq!(data(&again), data(&object), "{name}");
        assert_eq!(annotations(&again), annotations(&object), "{name}");
        assert_eq!(again.btf, object.btf, "{name}");
        assert_eq!(again.write().unwrap(), object.write().unwrap(), "{name}");
    }
}

#[test]
fn relocations_lines_and_pointers_move_with_the_code() {
    for (name, bytes) in fixtures() {
        let original = Object::read(&bytes).unwrap();
        let mut object = original.clone();
        for id in original.functions.iter().map(|(id, _)| id) {
            let mut cfg = object.functions[id].lift().unwrap();
            cfg.for_each_block(|_, block| {
                let line = block.insns.first().map_or(block.terminator_line, |insn| insn.line);
                block.insns.insert(0, Insn::new(Op::mov(Reg::R9, 0), line));
            });
            object.functions[id].code = cfg.lower().unwrap();
        }
        let moved = rewritten(&object);
        assert!(moved.slots() > original.slots(), "{name}");
        assert_eq!(annotations(&moved), annotations(&object), "{name}");
        assert_eq!(pointers(&moved), pointers(&original), "{name}");
        for function in moved.functions.values() {
            let size = moved.symbols[function.symbol.unwrap()].size;
            assert_eq!(size, 8 * function.code.slots.len() as u64, "{name}");
        }
    }
}

#[test]
fn aya_parses_what_it_parsed_before() {
    let mut parsed = 0;
    for (name, bytes) in fixtures() {
        let Ok(before) = aya_obj::Object::parse(&bytes) else { continue };
        let after = aya_obj::Object::parse(&Object::read(&bytes).unwrap().write().unwrap());
        let names = |object: &aya_obj::Object| {
            let names = object.programs.keys().chain(object.maps.keys()).cloned();
            std::collections::BTreeSet::from_iter(names)
        };
        assert_eq!(names(&after.unwrap()), names(&before), "{name}");
        parsed += 1;
    }
    assert!(parsed >= 10);
}

#[test]
fn aya_links_each_callee_of_any_text_section() {
    let linked = |object: &Object| {
        let mut parsed = aya_obj::Object::parse(&object.write().unwrap()).unwrap();
        let sections = parsed.functions.keys().map(|&(section, _)| section).collect();
        parsed.relocate_calls(&sections).unwrap();
        parsed.functions[&parsed.programs["by_port"].function_key()].instructions.len()
    };
    let original = Object::read(&fixture("functions.o")).unwrap();
    // Each subprogram now lies at offset 0, as after `-ffunction-sections`.
    let mut scattered = original.clone();
    for (id, _) in original.functions.iter().filter(|&(id, _)| !original.is_program(id)) {
        let section = Section::code(&format!(".text.{}", original.function_name(id)));
        scattered.functions[id].section = scattered.sections.push(section);
    }
    assert_eq!(scattered.programs().count(), 2);
    assert_ne!(linked(&scattered), linked(&original));
    assert_eq!(linked(&rewritten(&scattered)), linked(&original));
}

#[test]
fn both_byte_orders_read_alike() {
    let [little, big] =
        ["functions.o", "functions.big-endian.o"].map(|name| Object::read(&fixture(name)).unwrap());
    let outline = |object: &Object| {
        let maps =
            object.maps().into_iter().map(|map| (map.map_type, map.key_size, map.value_size));
        let functions =
            object.functions.iter().map(|(id, _)| object.function_name(id).into_owned());
        (Vec::from_iter(maps), Vec::from_iter(functions))
    };
    assert_eq!((little.endian, big.endian), (Endian::Little, Endian::Big));
    assert_eq!(outline(&little), outline(&big));
}

#[test]
fn legacy_maps_are_found_in_any_section_that_aya_takes() {
    let mut object = Object::read(&fixture("legacy.o")).unwrap();
    let [program, section] = ["socket1", "maps"].map(|name| object.section_named(name).unwrap());
    object.sections[program].name = "socket".to_owned();
    for name in ["maps/counts", "maps_counts"] {
        object.sections[section].name = name.to_owned();
        let theirs = aya_obj::Object::parse(&object.write().unwrap()).unwrap().maps;
        assert_eq!((object.maps().len(), theirs.len()), (1, 1), "{name}");
    }
}

#[test]
fn dwarf_is_dropped_and_noted() {
    let object = Object::read(&fixture("functions.dwarf.o")).unwrap();
    assert!(object.had_dwarf && !rewritten(&object).had_dwarf);
}

#[test]
fn every_function_prints_and_parses_back() {
    for (name, bytes) in fixtures() {
        for function in Object::read(&bytes).unwrap().functions.values() {
            let cfg = function.lift().unwrap();
            let instructions = |code: ebpf_ir::Code| {
                Vec::from_iter(code.slots.into_iter().map(|slot| (slot.raw, slot.reloc)))
            };
            let parsed = text::assemble(&cfg.to_string()).unwrap();
            assert_eq!(instructions(parsed), instructions(cfg.lower().unwrap()), "{name}");
        }
    }
}

#[test]
fn bare_bytecode_keeps_its_calls_and_descriptors() {
    let slots: [[u8; 8]; 7] = [
        [0x18, 0x11, 0, 0, 42, 0, 0, 0], // r1 = the map with descriptor 42
        [0; 8],
        [0x85, 0x10, 0, 0, 2, 0, 0, 0], // call +2
        [0xbf, 0x00, 0, 0, 0, 0, 0, 0], // r0 = r0
        [0x95, 0, 0, 0, 0, 0, 0, 0],
        [0xb7, 0, 0, 0, 2, 0, 0, 0],
        [0x95, 0, 0, 0, 0, 0, 0, 0],
    ];
    let mut object = Object::read_raw(slots.as_flattened(), ProgramType::Xdp).unwrap();
    assert_eq!(object.write_raw(), slots.as_flattened());

    let program = object.programs().next().unwrap();
    object.functions[program].code.slots.remove(3);
    let mut shorter = Vec::from(slots);
    shorter.remove(3);
    shorter[2][4] = 1;
    assert_eq!(object.write_raw(), shorter.as_flattened());
}

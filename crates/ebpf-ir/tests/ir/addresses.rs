//! Addresses of code that are stored in data follow it, or hold it in place.

use ebpf_ir::{Contents, DataReloc, DataTarget, Object, Opaque, RawInsn, Section};

use crate::fixture;

fn rewritten(object: &Object) -> Object {
    Object::read(&object.write().unwrap()).unwrap()
}

fn add_pointer(object: &mut Object, target: DataTarget, next_word: u64) {
    let relocs = vec![DataReloc { offset: 0, kind: 2, target, addend: 0 }];
    let contents = Contents::Data { bytes: [[0; 8], next_word.to_le_bytes()].concat(), relocs };
    object.sections.push(Section { contents, ..Section::data(".rodata.table", Vec::new()) });
}

fn fault(object: &Object, function: &str) -> Option<Opaque> {
    object.functions[object.function_named(function).unwrap()].lift().err()
}

/// Makes a function one slot longer.
fn grow(object: &mut Object, function: &str) {
    let id = object.function_named(function).unwrap();
    let slots = &mut object.functions[id].code.slots;
    slots.insert(0, slots[0]);
}

#[test]
fn entries_of_jump_tables_are_offsets_into_the_section() {
    let entries = |object: &Object| {
        let bytes = object.sections[object.section_named(Section::JUMP_TABLES).unwrap()].bytes();
        Vec::from_iter(bytes.as_chunks().0.iter().map(|&entry| u64::from_le_bytes(entry)))
    };
    let original = Object::read(&fixture("input/jump_tables.o")).unwrap();
    let mut object = original.clone();
    grow(&mut object, "same_section");
    let moved = entries(&rewritten(&object)).into_iter().zip(entries(&original));
    assert_eq!(Vec::from_iter(moved.map(|(new, old)| new - old)), [[8; 15], [0; 15]].concat());
    let names_relocations = |window: &[u8]| window == b".rel.jumptables";
    assert!(!object.write().unwrap().windows(15).any(names_relocations));
}

#[test]
fn an_entry_outside_its_function_pins_only_that_section() {
    let mut object = Object::read(&fixture("input/jump_tables.o")).unwrap();
    let tables = object.section_named(Section::JUMP_TABLES).unwrap();
    let Contents::Data { bytes, relocs } = &mut object.sections[tables].contents else { panic!() };
    relocs.clear();
    bytes[..8].fill(0);
    let object = rewritten(&object);
    assert_eq!(fault(&object, "same_section"), Some(Opaque::Pinned));
    assert_eq!(fault(&object, "other_section"), None);
}

#[test]
fn a_pointer_into_a_function_moves_with_it() {
    let mut object = Object::read(&fixture("functions.o")).unwrap();
    let function = object.function_named("by_port").unwrap();
    add_pointer(&mut object, DataTarget::Slot { function, slot: 2 }, 0);
    let mut object = rewritten(&object);
    assert_eq!(fault(&object, "by_port"), Some(Opaque::AddressWithin));
    assert_eq!(fault(&object, "by_protocol"), None);
    grow(&mut object, "by_protocol");
    let moved = rewritten(&object);
    let table = &moved.sections[moved.section_named(".rodata.table").unwrap()];
    assert_eq!(table.relocs()[0].target, DataTarget::Slot { function, slot: 2 });
}

#[test]
fn a_number_that_could_pass_for_a_function_pins_the_code() {
    for (number, expected) in [(64, Some(Opaque::LookalikePointer)), (65, None)] {
        let mut object = Object::read(&fixture("functions.o")).unwrap();
        let caller = object.function_named("by_port").unwrap();
        let callee = object.reachable_functions(caller)[1];
        object.functions[caller].code.slots[0].raw = RawInsn { opcode: 0x8d, ..RawInsn::default() };
        add_pointer(&mut object, DataTarget::Function(callee), number);
        assert_eq!(fault(&rewritten(&object), "by_protocol"), expected);
    }
}

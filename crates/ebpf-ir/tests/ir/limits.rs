//! An object just past each limit is refused by that limit's name.

use ebpf_ir::btf::{Kind, Member, StringOffset, Type};
use ebpf_ir::{
    Binding, Contents, DataReloc, DataTarget, Error, Line, Object, Place, Section, Symbol,
    SymbolKind, TypeId, limits, text,
};

use crate::fixture;

#[track_caller]
fn refuses(words: &str, edit: impl FnOnce(&mut Object)) {
    let mut object = Object::read(&fixture("xdp_ports.o")).unwrap();
    edit(&mut object);
    let error = Object::read(&object.write().unwrap()).err();
    assert!(
        matches!(error, Some(Error::TooLarge { what, .. }) if what.starts_with(words)),
        "{error:?}"
    );
}

fn add_symbols(object: &mut Object, place: Place, count: usize) {
    let (kind, binding) = (SymbolKind::Object, Binding::Local);
    let symbol = Symbol { name: String::new(), kind, binding, visibility: 0, place, size: 0 };
    (0..count).for_each(|_| _ = object.symbols.push(symbol.clone()));
}

fn start_of(object: &Object, section: &str) -> Place {
    Place::Section { section: object.section_named(section).unwrap(), offset: 0 }
}

#[test]
fn too_many_things() {
    refuses("sections", |object| {
        (0..limits::SECTIONS).for_each(|_| _ = object.sections.push(Section::zeros("s", 1)));
    });
    refuses("symbols", |object| add_symbols(object, Place::Undefined, limits::SYMBOLS));
    refuses("maps", |object| add_symbols(object, start_of(object, ".maps"), limits::MAPS));
    refuses("variables", |object| {
        add_symbols(object, start_of(object, ".rodata"), limits::VARIABLES)
    });
    refuses("pointers", |object| {
        let target = DataTarget::Symbol(object.symbol_named("closed_port").unwrap());
        let relocs =
            vec![DataReloc { offset: 0, kind: 2, target, addend: 0 }; limits::POINTERS + 1];
        let contents = Contents::Data { bytes: vec![0; 8], relocs };
        object.sections.push(Section { contents, ..Section::data(".data", Vec::new()) });
    });
    refuses("fields", |object| {
        let btf = object.btf.as_mut().unwrap();
        let variable = btf.section_variables(".maps")[0].variable;
        let member = Member { name: StringOffset(0), ty: TypeId(0), offset: 0 };
        let ty = btf
            .add_type("", Kind::Struct { size: 8, members: vec![member; limits::MAP_FIELDS + 1] });
        btf[variable].kind = Kind::Variable { ty, linkage: 1 };
    });
}

#[test]
fn one_string_that_is_used_too_often() {
    const LONG: usize = 2 << 20;
    let uses = limits::TEXT_BYTES / LONG + 1;
    refuses("bytes in one name", |object| {
        object.sections.push(Section::zeros(&"s".repeat(limits::NAME_LENGTH + 1), 1));
    });
    refuses("bytes of names and source lines", |object| {
        let btf = object.btf.as_mut().unwrap();
        let name = btf.add_string("f".repeat(LONG));
        let kind = Kind::Function { prototype: TypeId(0), linkage: 0 };
        btf.types.extend(vec![Type { name, kind, flag: false }; uses]);
    });
    refuses("bytes of names and source lines", |object| {
        let text = object.btf.as_mut().unwrap().add_string("l".repeat(LONG));
        let program = object.programs().next().unwrap();
        let slots = &mut object.functions[program].code.slots;
        slots.splice(..0, vec![slots[0]; uses]);
        for slot in slots {
            slot.line = Some(object.lines.push(Line { file: text, text, position: 0 }));
        }
    });
    refuses("bytes of names and source lines", |object| {
        let (xdp, name) = (object.section_named("xdp").unwrap(), "f".repeat(limits::NAME_LENGTH));
        let callee =
            object.add_function(&name, Binding::Local, xdp, text::assemble("exit").unwrap());
        let calls = format!("call {callee}\n").repeat(limits::TEXT_BYTES / name.len());
        object.add_function(
            "caller",
            Binding::Global,
            xdp,
            text::assemble(&(calls + "exit")).unwrap(),
        );
    });
}

//! Keeps BTF in step with functions that are made, copied and removed.
//!
//! The kernel wants a type and a source line for every function of a program, or for none.

use std::collections::HashSet;

use ebpf_ir::btf::{Btf, EXTERN, GLOBAL, Kind, Parameter, STATIC};
use ebpf_ir::{Contents, Entity, FuncId, Line, Object, Section, SectionId, TypeId};

const SIGNED: u32 = 1 << 24;

/// The signed integer type with this name.
pub(crate) fn integer(btf: &mut Btf, name: &str, size: u32) -> TypeId {
    let is_it = |id: &TypeId| {
        matches!(btf[*id].kind, Kind::Int { size: s, .. } if s == size) && btf.name(*id) == name
    };
    let found = btf.iter().map(|(id, _)| id).find(is_it);
    found.unwrap_or_else(|| btf.add_type(name, Kind::Int { size, encoding: SIGNED | (size * 8) }))
}

/// `int (parameter)`, where no parameter stands for the context.
pub(crate) fn prototype(btf: &mut Btf, parameter: Option<TypeId>) -> TypeId {
    let result = integer(btf, "int", 4);
    let name = btf.add_string(if parameter.is_some() { "value" } else { "ctx" });
    let ty = parameter.unwrap_or_else(|| btf.add_type("", Kind::Pointer(TypeId(0))));
    btf.add_type("", Kind::Prototype { result, parameters: vec![Parameter { name, ty }] })
}

pub(crate) fn prototype_of(object: &Object, id: FuncId) -> Option<TypeId> {
    let kind = &object.btf.as_ref()?[object.functions[id].btf?].kind;
    if let Kind::Function { prototype, .. } = *kind { Some(prototype) } else { None }
}

/// Gives a function a type under its own name.
pub(crate) fn set_type(object: &mut Object, id: FuncId, prototype: TypeId, is_global: bool) {
    let name = identifier(&object.function_name(id));
    let linkage = if is_global { GLOBAL } else { STATIC };
    let ty =
        object.btf.get_or_insert_default().add_type(&name, Kind::Function { prototype, linkage });
    object.functions[id].btf = Some(ty);
}

/// The nearest thing to `name` that C and the kernel take.
pub(crate) fn identifier(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if name.starts_with(|c: char| !c.is_ascii_digit()) { name } else { format!("_{name}") }
}

/// `wanted`, or the like if a symbol has that name.
pub(crate) fn unused_name(object: &Object, wanted: &str) -> String {
    let mut name = identifier(wanted);
    while object.symbol_named(&name).is_some() {
        name.push('_');
    }
    name
}

pub(crate) fn text_section(object: &mut Object) -> SectionId {
    let existing = object.section_named(Section::TEXT);
    existing.unwrap_or_else(|| object.sections.push(Section::code(Section::TEXT)))
}

/// Describes the functions that came without BTF, if the object has any.
pub(crate) fn complete(object: &mut Object) {
    if object.btf.is_none() {
        return;
    }
    let (mut any_prototype, has_lines) = (None, object.lines.id_bound() > 0);
    for id in object.functions.iter().map(|(id, _)| id).collect::<Vec<_>>() {
        let name = object.function_name(id).into_owned();
        let (btf, function) = (object.btf.get_or_insert_default(), &mut object.functions[id]);
        if has_lines && function.code.slots.first().is_some_and(|slot| slot.line.is_none()) {
            let text = btf.add_string(name);
            let line = object.lines.push(Line { file: text, text, position: 0 });
            function.code.slots.iter_mut().for_each(|slot| slot.line = slot.line.or(Some(line)));
        }
        if function.btf.is_none() {
            let prototype = *any_prototype.get_or_insert_with(|| prototype(btf, None));
            // Without BTF the verifier took every subprogram to be static.
            set_type(object, id, prototype, object.is_program(id));
        }
    }
}

/// Removes the functions among `candidates` that nothing else leads to, and what described them.
pub(crate) fn remove_unused(object: &mut Object, candidates: &HashSet<FuncId>) {
    let pointers = object.sections.values().flat_map(Section::relocs);
    let mut pending: Vec<FuncId> = (pointers
        .filter_map(|pointer| object.pointed_function(pointer.target)))
    .chain(object.functions.iter().map(|(id, _)| id).filter(|id| !candidates.contains(id)))
    .collect();
    let mut used = HashSet::new();
    while let Some(id) = pending.pop() {
        if used.insert(id) {
            pending.extend(object.functions[id].code.referenced_functions());
        }
    }
    candidates.difference(&used).for_each(|&id| _ = object.functions.remove(id));
    let occupied: HashSet<SectionId> =
        object.functions.values().map(|function| function.section).collect();
    let code_sections =
        object.sections.iter().filter(|(_, section)| section.contents == Contents::Code);
    for id in
        code_sections.map(|(id, _)| id).filter(|id| !occupied.contains(id)).collect::<Vec<_>>()
    {
        object.sections.remove(id);
    }
    remove_unused_function_types(object);
}

/// The linker puts functions after the types that CO-RE refers to, so those keep their ids.
fn remove_unused_function_types(object: &mut Object) {
    let Some(btf) = &mut object.btf else { return };
    let used: HashSet<TypeId> =
        object.functions.values().filter_map(|function| function.btf).collect();
    let is_stale = |id: TypeId| {
        matches!(btf[id].kind, Kind::Function { linkage, .. } if linkage != EXTERN)
            && !used.contains(&id)
    };
    let (mut renumbered, mut types) = (Vec::new(), Vec::new());
    for (id, ty) in btf.iter() {
        let is_gone =
            is_stale(id) || matches!(ty.kind, Kind::DeclTag { target, .. } if is_stale(target));
        renumbered.push(TypeId::new(if is_gone { 0 } else { types.len() }));
        types.extend((!is_gone).then(|| ty.clone()));
    }
    let renumber = |id: &mut TypeId| *id = renumbered[id.index()];
    types.iter_mut().for_each(|ty| ty.visit_types(renumber));
    btf.types = types;
    object.functions.iter_mut().flat_map(|(_, function)| &mut function.btf).for_each(renumber);
}

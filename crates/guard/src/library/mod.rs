//! Supplies the C library's string functions, which eBPF lacks.
//!
//! They become static functions of the object, and are then guarded like any other: cloned for each
//! mix of pointers, and cancelled if they do not end.

mod inline;
mod source;

use std::collections::{BTreeMap, HashSet};

use ebpf_ir::btf::{Btf, Kind, Parameter, STATIC};
use ebpf_ir::{Binding, FuncId, LineId, Object, Place, Reloc, Section, Slot, SymbolId, TypeId};

use crate::Error;
use source::Source;

/// Defines every function that is called, and is neither defined nor the kernel's. Returns them.
pub(crate) fn supply(object: &mut Object) -> Result<Vec<FuncId>, Error> {
    let mut supplied = Vec::new();
    for (symbol, (caller, line)) in undefined(object) {
        let name = object.symbol_name(symbol).to_owned();
        let Some(source) = Source::of(&name) else {
            let reason = format!(
                "{name} is called, but is neither defined nor declared with __ksym; define it or \
                 link first. If the compiler made the call up, build with -fno-builtin"
            );
            return Err(Error::refusal(object, caller, line, reason));
        };
        let mut code = source.code();
        // The kernel wants a line for each function, if any has one.
        code.slots.iter_mut().for_each(|slot| slot.line = line);
        let text = object.section_named(Section::TEXT);
        let text = text.unwrap_or_else(|| object.sections.push(Section::code(Section::TEXT)));
        object.symbols.remove(symbol);
        let function = object.add_function(&name, Binding::Local, text, code);
        if object.functions[caller].btf.is_some() {
            object.functions[function].btf =
                object.btf.as_mut().map(|btf| describe(btf, &name, source.parameters));
        }
        let slots = object.functions.iter_mut().flat_map(|(_, it)| &mut it.code.slots);
        for slot in slots.filter(|slot| referred(slot) == Some(symbol)) {
            slot.reloc = Some(Reloc::Function(function));
        }
        inline::where_needed(object, function, &source);
        supplied.push(function);
    }
    Ok(supplied)
}

fn referred(slot: &Slot) -> Option<SymbolId> {
    if let Some(Reloc::Symbol { symbol, .. }) = slot.reloc { Some(symbol) } else { None }
}

/// The functions that no loader would find, each with its first call.
fn undefined(object: &Object) -> BTreeMap<SymbolId, (FuncId, Option<LineId>)> {
    let kfuncs: HashSet<_> = (object.btf.iter())
        .flat_map(|btf| btf.section_variables(".ksyms").iter().map(|it| btf.name(it.variable)))
        .collect();
    let is_missing = |&symbol: &SymbolId| {
        object.symbols[symbol].place == Place::Undefined
            && !kfuncs.contains(object.symbol_name(symbol))
    };
    let mut calls = BTreeMap::new();
    for (id, function) in object.functions.iter() {
        for slot in function.code.slots.iter().filter(|slot| slot.raw.is_function_call()) {
            if let Some(symbol) = referred(slot).filter(is_missing) {
                calls.entry(symbol).or_insert((id, slot.line));
            }
        }
    }
    calls
}

/// The function's type. It takes the place of a declaration, which the kernel would reject.
fn describe(btf: &mut Btf, name: &str, parameters: usize) -> TypeId {
    let ty = btf.add_type("unsigned long long", Kind::Int { size: 8, encoding: 64 });
    let parameter = |name: &&str| Parameter { name: btf.add_string(name), ty };
    let parameters = ["first", "second", "third"][..parameters].iter().map(parameter).collect();
    let prototype = btf.add_type("", Kind::Prototype { result: ty, parameters });
    let kind = Kind::Function { prototype, linkage: STATIC };
    let mut functions = btf.iter().filter(|(_, it)| matches!(it.kind, Kind::Function { .. }));
    let declared = functions.find(|&(id, _)| btf.name(id) == name).map(|(id, _)| id);
    drop(functions);
    let Some(declared) = declared else { return btf.add_type(name, kind) };
    btf[declared].kind = kind;
    declared
}

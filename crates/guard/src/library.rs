//! Supplies the C library's functions that compilers call of their own accord, and that eBPF lacks.
//!
//! They become static functions of the object, and are then guarded like any other: cloned for each
//! mix of pointers, and cancelled if they do not end.

use std::collections::{BTreeMap, HashSet};

use ebpf_ir::btf::{Btf, Kind, Parameter, STATIC};
use ebpf_ir::text::assemble;
use ebpf_ir::{Binding, FuncId, LineId, Object, Place, Reloc, Section, Slot, SymbolId, TypeId};

use crate::Error;

/// How many bytes `memcpy` and `memset` handle for one unit of fuel.
const STRIDE: usize = 8;

/// The function's number of parameters, and its code.
fn source(name: &str) -> Option<(usize, String)> {
    let copy = |at: usize| format!("w4 = *(u8 *)(r2 + {at})\n*(u8 *)(r1 + {at}) = r4\n");
    let fill = |at: usize| format!("*(u8 *)(r1 + {at}) = r2\n");
    let comparison = |before: &str, after: &str| {
        format!(
            "w0 = 0\nnext:\n{before}w0 = *(u8 *)(r1 + 0)\nw4 = *(u8 *)(r2 + 0)\nw0 -= w4
             if w0 != 0 goto done\n{after}r1 += 1\nr2 += 1\ngoto next\ndone:\nexit"
        )
    };
    let (counted, terminated) = ("if r3 == 0 goto done\nr3 += -1\n", "if w4 == 0 goto done\n");
    Some(match name {
        "memcpy" => (3, upwards(copy, &["r1", "r2"])),
        "memset" => (3, upwards(fill, &["r1"])),
        "memmove" => {
            let downwards = format!(
                "down:\nr0 = r1\nr1 += r3\nr2 += r3\nlower:\nif r3 == 0 goto done
                 r3 += -1\nr1 += -1\nr2 += -1\n{}goto lower",
                copy(0)
            );
            (3, format!("if r1 > r2 goto down\n{}\n{downwards}", upwards(copy, &["r1", "r2"])))
        }
        "memcmp" | "bcmp" => (3, comparison(counted, "")),
        "strcmp" => (2, comparison("", terminated)),
        "strncmp" => (3, comparison(counted, terminated)),
        "strlen" => {
            let text = "r0 = 0\nnext:\nw2 = *(u8 *)(r1 + 0)\nif w2 == 0 goto done
                        r0 += 1\nr1 += 1\ngoto next\ndone:\nexit";
            (1, text.to_owned())
        }
        _ => return None,
    })
}

/// Does `step` to `r3` bytes. Bytes go one by one, as a pointer need not be aligned.
fn upwards(step: impl Fn(usize) -> String, pointers: &[&str]) -> String {
    let round = |label: &str, bytes: usize, exit: &str| {
        let steps = String::from_iter((0..bytes).map(&step));
        let advance = String::from_iter(pointers.iter().map(|it| format!("{it} += {bytes}\n")));
        format!(
            "{label}:\nif r3 < {bytes} goto {exit}\n{steps}{advance}r3 += -{bytes}\ngoto {label}\n"
        )
    };
    format!("r0 = r1\n{}{}done:\nexit", round("many", STRIDE, "one"), round("one", 1, "done"))
}

/// Defines every function that is called, and is neither defined nor the kernel's. Returns them.
pub(crate) fn supply(object: &mut Object) -> Result<Vec<FuncId>, Error> {
    let mut supplied = Vec::new();
    for (symbol, (caller, line)) in undefined(object) {
        let name = object.symbol_name(symbol).to_owned();
        let Some((parameters, text)) = source(&name) else {
            let reason = format!(
                "{name} is called, but is neither defined nor declared with __ksym; define it or \
                 link first. If the compiler made the call up, build with -fno-builtin"
            );
            return Err(Error::refusal(object, caller, line, reason));
        };
        let mut code = assemble(&text).expect("the text is ours");
        // The kernel wants a line for each function, if any has one.
        code.slots.iter_mut().for_each(|slot| slot.line = line);
        let text = object.section_named(Section::TEXT);
        let text = text.unwrap_or_else(|| object.sections.push(Section::code(Section::TEXT)));
        object.symbols.remove(symbol);
        let function = object.add_function(&name, Binding::Local, text, code);
        if object.functions[caller].btf.is_some() {
            object.functions[function].btf =
                object.btf.as_mut().map(|btf| describe(btf, &name, parameters));
        }
        let slots = object.functions.iter_mut().flat_map(|(_, it)| &mut it.code.slots);
        for slot in slots.filter(|slot| referred(slot) == Some(symbol)) {
            slot.reloc = Some(Reloc::Function(function));
        }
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

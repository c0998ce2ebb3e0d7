//! Builds objects from one line of text.

use ebpf_ir::{Binding, Object, Place, Section, Symbol, SymbolKind, text};

/// Leaves an unknown number in `r6`, and a value or null in `r0`.
const LOOK_UP: &str =
    "call 7; r6 = r0; *(u32 *)(r10 - 4) = r0; r2 = r10; r2 += -4; r1 = sym0 ll; call 1";

/// A program that ends at `out`. `;` ends a line, and `|` begins a static function. `sym0` is a hash map
/// and `sym1` an array, both with values of 64 bytes.
pub fn program(section: &str, code: &str) -> Object {
    let mut object = Object::default();
    let definitions = [1u32, 4, 64, 16, 0, 2, 4, 64, 16, 0].map(u32::to_le_bytes).concat();
    let maps = object.sections.push(Section::data("maps", definitions));
    for (name, offset) in [("table", 0), ("array", 20)] {
        object.symbols.push(Symbol {
            name: name.to_owned(),
            kind: SymbolKind::Object,
            binding: Binding::Global,
            visibility: 0,
            place: Place::Section { section: maps, offset },
            size: 20,
        });
    }
    let code = code.replace("LOOK_UP", LOOK_UP).replace(';', "\n");
    let (main, callee) =
        code.split_once(" | ").map_or((&*code, None), |(main, callee)| (main, Some(callee)));
    let main = format!("{main}\n out:\n r0 = 0\n exit");
    for (name, binding, body) in
        [(section, Binding::Global, Some(&*main)), (Section::TEXT, Binding::Local, callee)]
    {
        let Some(body) = body else { continue };
        let section = object.sections.push(Section::code(name));
        let code = text::assemble(body).unwrap_or_else(|error| panic!("{error} in {body}"));
        object.add_function(name.trim_start_matches('.'), binding, section, code);
    }
    object
}

//! Functions as people read them: with names and source lines, as text or as a Graphviz graph.

use std::borrow::Cow;

use crate::btf::Kind;
use crate::encoding::Control;
use crate::{CoreReloc, Endian, FuncId, LineId, Object, Op, RawInsn, Reloc, Slot, Terminator};

const CORE_KINDS: [&str; 13] = [
    "offset of",
    "size of",
    "existence of",
    "signedness of",
    "left shift of",
    "right shift of",
    "local id of",
    "target id of",
    "existence of",
    "size of",
    "existence of",
    "value of",
    "match of",
];

/// `text` with control characters escaped, so that a name from a file cannot steer a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let escape =
        |c: char| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// The disassembly of a function, with slot numbers as in the verifier's log. It works on any code.
pub fn listing(object: &Object, id: FuncId) -> String {
    let function = &object.functions[id];
    let (slots, section) = (&function.code.slots, &object.sections[function.section].name);
    let heading =
        format!("{}:  ; section {section}, {} slots", object.function_name(id), slots.len());
    let mut lines = vec![heading];
    let mut source = Source::default();
    for (index, text) in instructions(object, id) {
        let comment = source.comment(object, slots[index].line);
        lines.extend(comment.map(|comment| format!("        {comment}")));
        lines.push(format!("{index:6}: {text}"));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// Each instruction of a function, as its first slot and its text. Names are not made [`printable`].
pub fn instructions(object: &Object, id: FuncId) -> impl Iterator<Item = (usize, String)> {
    let (slots, mut next) = (&object.functions[id].code.slots, 0);
    std::iter::from_fn(move || {
        let (index, slot) = (next, slots.get(next)?);
        let op = Op::decode(&slots[index..]);
        next += op.map_or(1, |op| op.slots());
        Some((index, op.map_or_else(|| jump_or_unknown(index, slot), |op| annotated(object, op))))
    })
}

/// The control-flow graphs of functions, in Graphviz's language. An opaque function is one node.
pub fn dot(object: &Object, functions: &[FuncId]) -> String {
    let quoted = |text: &str| {
        printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    let mut out = String::from("digraph {\n  node [shape=box, fontname=monospace];\n");
    for &id in functions {
        out += &format!(
            "  subgraph cluster_{id} {{\n    label=\"{}\";\n",
            quoted(&object.function_name(id))
        );
        let mut node = |name: &str, lines: Vec<String>, terminator: Terminator| {
            let label: String = lines.iter().map(|line| quoted(line) + "\\l").collect();
            out += &format!("    {id}_{name} [label=\"{label}\"];\n");
            for (edge, next) in terminator.successors().enumerate() {
                out +=
                    &format!("    {id}_{name} -> {id}_{next}{};\n", ["", " [label=taken]"][edge]);
            }
        };
        match crate::Cfg::lift(&object.functions[id].code) {
            Err(_) => node(
                "code",
                listing(object, id).lines().map(String::from).collect(),
                Terminator::Exit,
            ),
            Ok(cfg) => cfg.blocks().for_each(|(name, block)| {
                let (mut lines, mut source) = (vec![format!("{name}:")], Source::default());
                for insn in &block.insns {
                    lines.extend(source.comment(object, insn.line));
                    lines.push(annotated(object, insn.op));
                }
                lines.extend(source.comment(object, block.terminator_line));
                lines.extend(block.terminator.lines(block.terminator.fall_through()));
                node(&name.to_string(), lines, block.terminator);
            }),
        }
        out += "  }\n";
    }
    out + "}\n"
}

/// The source line that was shown last.
#[derive(Default)]
struct Source(Option<(crate::btf::StringOffset, u32)>);

impl Source {
    fn comment(&mut self, object: &Object, line: Option<LineId>) -> Option<String> {
        let (line, btf) = (object.lines[line?], object.btf.as_ref()?);
        let place = (line.file, line.number());
        if line.number() == 0 || self.0.replace(place) == Some(place) {
            return None;
        }
        let (path, text) = (btf.string(line.file), btf.string(line.text).replace('\t', " "));
        Some(format!("; {}:{}: {}", path.rsplit('/').next()?, line.number(), text.trim()))
    }
}

fn jump_or_unknown(index: usize, slot: &Slot) -> String {
    let target = index as i64 + 1 + slot.raw.jump_distance().unwrap_or(0);
    match Control::decode(slot) {
        Some(Control::Goto) => format!("goto {target}"),
        Some(Control::LongGoto) => format!("gotol {target}"),
        Some(Control::If(condition)) => format!("if {condition} goto {target}"),
        Some(Control::MayGoto) => format!("may_goto {target}"),
        Some(Control::Exit) => "exit".to_owned(),
        None => format!(
            ".8byte {:#018x}",
            u64::from_le_bytes(RawInsn::to_bytes(slot.raw, Endian::Little))
        ),
    }
}

/// An instruction with the name of what it refers to.
fn annotated(object: &Object, op: Op) -> String {
    let text = op.to_string();
    match (op.encode().0.reloc, op) {
        (Some(Reloc::Symbol { symbol, .. }), _) => {
            text.replace(&symbol.to_string(), object.symbol_name(symbol))
        }
        (Some(Reloc::Function(id)), _) => text.replace(&id.to_string(), &object.function_name(id)),
        (Some(Reloc::Core(id)), _) => {
            format!("{text}  ; {}", describe(object, object.core_relocs[id]))
        }
        (None, Op::Call { callee, .. }) => {
            callee.helper().map_or(text.clone(), |helper| format!("{text}  ; bpf_{}", helper.name))
        }
        (Some(Reloc::Placeholder) | None, _) => text,
    }
}

/// A CO-RE relocation in words, as in `offset of task_struct.mm`.
fn describe(object: &Object, reloc: CoreReloc) -> String {
    let Some(btf) = &object.btf else { return String::new() };
    let (mut ty, mut path) = (reloc.root, btf.name(reloc.root).into_owned());
    let access = btf.string(reloc.access);
    for (step, index) in
        access.split(':').map_while(|index| index.parse::<usize>().ok()).enumerate()
    {
        let name = match &btf[btf.resolve(ty)].kind {
            Kind::Enum { values, .. } if step == 0 => values.get(index).map(|value| value.0),
            Kind::Enum64 { values, .. } if step == 0 => values.get(index).map(|value| value.0),
            Kind::Struct { members, .. } | Kind::Union { members, .. } if step > 0 => {
                members.get(index).inspect(|member| ty = member.ty).map(|member| member.name)
            }
            Kind::Array { element, .. } if step > 0 => {
                (ty, path) = (*element, format!("{path}[{index}]"));
                None
            }
            _ => None,
        };
        path.extend(name.filter(|name| name.0 != 0).map(|name| format!(".{}", btf.string(name))));
    }
    format!("{} {path}", CORE_KINDS.get(reloc.kind as usize).unwrap_or(&"relocation of"))
}

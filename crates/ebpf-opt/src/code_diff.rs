//! What changed in the code, under each source line.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::{FuncId, Object, Reloc, text};
use similar::{Algorithm, ChangeTag, capture_diff_slices};

use crate::{Result, input};

/// A source line's file and number, and its text. Code without one comes first.
type Source = Option<(String, u32, String)>;

/// The instructions of each source line, by function.
type Code = BTreeMap<String, BTreeMap<Source, Vec<String>>>;

/// Lists the instructions that differ between two ELF objects, or nothing if none does. They are grouped
/// by source line, and jumps name the line that they go to, so code that only moved does not show.
pub fn diff_code(old: &[u8], new: &[u8]) -> Result<String> {
    let (old, new) = (code(&input::read(old, 0)?), code(&input::read(new, 1)?));
    let mut lines = Vec::new();
    for (function, old, new) in side_by_side(&old, &new) {
        let heading = lines.len();
        for (source, old, new) in side_by_side(&old, &new).filter(|(_, old, new)| old != new) {
            lines.extend(
                source.as_ref().map(|(file, line, text)| format!("; {file}:{line}: {text}")),
            );
            for operation in capture_diff_slices(Algorithm::Myers, &old, &new) {
                lines.extend(operation.iter_changes(&old, &new).filter_map(|change| {
                    (change.tag() != ChangeTag::Equal)
                        .then(|| format!("{}   {}", change.tag(), change.value()))
                }));
            }
        }
        if lines.len() > heading {
            lines.insert(heading, format!("{function}:"));
        }
    }
    Ok(lines.iter().map(|line| text::printable(line) + "\n").collect())
}

/// Each key of either map, with its values. One that is missing is empty.
fn side_by_side<'a, K: Ord, V: Clone + Default>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, V, V)> {
    let value = |map: &BTreeMap<K, V>, key: &K| map.get(key).cloned().unwrap_or_default();
    let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
    keys.into_iter().map(move |key| (key, value(old, key), value(new, key)))
}

fn code(object: &Object) -> Code {
    let mut code = Code::new();
    for (id, function) in object.functions.iter() {
        let by_source = code.entry(object.function_name(id).into_owned()).or_default();
        let sources = sources(object, id);
        for (index, mut text) in text::instructions(object, id) {
            if let Some((jump, target)) = text.rsplit_once(' ')
                && jump.contains("goto")
                && function.code.slots[index].raw.jump_distance().is_some()
            {
                let source =
                    target.parse().ok().and_then(|target: usize| sources.get(target)?.as_ref());
                text = source
                    .map_or(format!("{jump} ..."), |(_, line, _)| format!("{jump} line {line}"));
            }
            // The number of a relocation means nothing in another object.
            if let Some(Reloc::Core(reloc)) = function.code.slots[index].reloc {
                text = text.replacen(&reloc.to_string(), "core", 1);
            }
            by_source.entry(sources[index].clone()).or_default().push(text);
        }
    }
    code
}

/// By slot. What a compiler gave no line counts with the line before.
fn sources(object: &Object, id: FuncId) -> Vec<Source> {
    let mut last = None;
    let source = |slot: &ebpf_ir::Slot| {
        let line = slot.line.map(|line| object.lines[line]).filter(|line| line.number() > 0);
        if let Some((line, btf)) = line.zip(object.btf.as_ref()) {
            let (path, text) = (btf.string(line.file), btf.string(line.text).replace('\t', " "));
            let file = path.rsplit('/').next().unwrap_or_default().to_owned();
            last = Some((file, line.number(), text.trim().to_owned()));
        }
        last.clone()
    };
    object.functions[id].code.slots.iter().map(source).collect()
}

//! Which version made an output, and with which options. It stands in the name of a file symbol,
//! which loaders pass over and `readelf -s` shows.

use ebpf_ir::{Object, Symbol, SymbolKind};

use crate::{Options, settings};

const PREFIX: &str = "ebpf-opt ";
const STT_FILE: u8 = 4;
/// Far below the limit on names.
const MAX_CHARACTERS: usize = 1000;

/// Nothing here depends on the time, the machine or a path, so outputs stay reproducible.
pub(crate) fn record(object: &mut Object, options: &Options) {
    let level = format!("{:?}", options.level).to_lowercase();
    let kernel = options.target().kernel;
    let mut words =
        vec![format!("{PREFIX}{} level={level} kernel={kernel}", env!("CARGO_PKG_VERSION"))];
    let switches = [
        ("strict-alignment", options.strict_alignment),
        ("privileged", options.privileged),
        ("strip", options.strip),
    ];
    words.extend(switches.iter().filter(|it| it.1).map(|it| it.0.to_owned()));
    let kept = options.keep.iter().filter(|name| object.function_named(name).is_some());
    words.extend(options.placeholders.iter().map(|number| format!("placeholder={number:#x}")));
    words.extend(kept.map(|name| format!("keep={name}")));
    words.extend(options.passes.iter().map(|names| format!("passes={}", names.join(","))));
    words.extend(options.skip.iter().map(|name| format!("skip={name}")));
    // The values are in the object itself.
    words.extend(settings::of(object, &options.values).map(|it| format!("set={}", it.path)));
    words.extend(options.fuel.map(|most| format!("max-rewrites={most}")));
    let name: String = words.join(" ").replace('\0', "").chars().take(MAX_CHARACTERS).collect();
    if object.symbol_named(&name).is_none() {
        object.symbols.push(Symbol::absolute(name, SymbolKind::Other(STT_FILE), 0));
    }
}

/// Each rewrite that the object records, the earliest first.
pub(crate) fn read(object: &Object) -> Vec<String> {
    let files = object.symbols.values().filter(|it| it.kind == SymbolKind::Other(STT_FILE));
    files.filter(|it| it.name.starts_with(PREFIX)).map(|it| it.name.clone()).collect()
}

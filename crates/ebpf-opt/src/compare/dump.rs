//! Reads the contents of a map from what `bpftool --json map dump` prints.

use serde_json::Value;

/// Keys, each with its value.
pub(super) type Entries = Vec<(Vec<u8>, Vec<u8>)>;

const WAY: &str = "make it with `bpftool --json map dump`, for one map";

fn bytes(list: &Value) -> Option<Vec<u8>> {
    let byte = |text: &Value| u8::from_str_radix(text.as_str()?.strip_prefix("0x")?, 16).ok();
    list.as_array()?.iter().map(byte).collect()
}

/// Of a per-CPU map, the first processor's values stand for all: the dump may be another machine's.
pub(super) fn entries(file: &[u8]) -> Result<Entries, String> {
    let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let elements: Vec<Value> = serde_json::from_slice(text)
        .map_err(|cause| format!("it is no map's dump ({cause}); {WAY}"))?;
    let entry = |(element, number): (&Value, usize)| {
        let value = element.get("value").unwrap_or(&element["values"][0]["value"]);
        let entry = bytes(&element["key"]).zip(bytes(value));
        entry.ok_or_else(|| {
            format!("entry {number} does not give its key and value as bytes; {WAY}")
        })
    };
    elements.iter().zip(1..).map(entry).collect()
}

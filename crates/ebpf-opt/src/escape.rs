//! Names that are safe to show on a terminal.

use std::borrow::Cow;

use ebpf_ir::text;

/// Escapes control characters. Reports hold names as the object spells them, so pass those through
/// this before they reach a terminal.
///
/// ```
/// assert_eq!(ebpf_opt::printable("\x1b[2Jfilter"), r"\u{1b}[2Jfilter");
/// ```
pub fn printable(text: &str) -> Cow<'_, str> {
    text::printable(text)
}

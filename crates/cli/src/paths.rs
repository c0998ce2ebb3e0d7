//! How messages spell a path.

use std::path::Path;

use ebpf_opt::printable;

/// A path for a message.
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

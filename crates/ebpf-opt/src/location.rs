//! How a loaded object is named.

use std::path::PathBuf;

/// Where to look for a loaded object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// A pinned map or program of it, or a folder of such pins.
    Pin(PathBuf),
    /// The id of one of its maps.
    MapId(u32),
    /// The id of one of its programs.
    ProgramId(u32),
}

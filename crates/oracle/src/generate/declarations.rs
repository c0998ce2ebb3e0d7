//! The name and the maps that every generated program has.

use crate::image::{MapKind, MapSpec};

/// The name of the one program in a generated image.
pub const PROGRAM: &str = "generated";

// The indices of the maps.
pub const DATA: u32 = 0;
pub const RESULTS: u32 = 1;
pub const ARRAY: u32 = 2;
pub const HASH: u32 = 3;
pub const PAIRS: u32 = 4;
pub const RING: u32 = 5;
/// The index of the program array.
pub const JUMPS: u32 = 6;
pub const SETTINGS: u32 = 7;
pub const WHOLE_PAGE: u32 = 8;
pub const CELLS: u32 = 9;

/// The maps of every generated program.
pub fn maps() -> Vec<MapSpec> {
    vec![
        MapSpec::new(".data", MapKind::Array, 64, 1),
        MapSpec::new(".bss", MapKind::Array, 512, 1),
        MapSpec::new("array", MapKind::Array, 48, 4),
        MapSpec::new("hash", MapKind::Hash, 16, 64),
        MapSpec { key_size: 12, ..MapSpec::new("pairs", MapKind::Hash, 8, 64) },
        MapSpec { key_size: 0, ..MapSpec::new("ring", MapKind::Stream, 0, 4096) },
        MapSpec::new("jumps", MapKind::Programs, 4, 2),
        MapSpec::new(".rodata", MapKind::Array, 32, 1),
    ]
}

/// The same, with two for programs of costly calls: a page that no other follows, and an array of an odd size.
pub fn maps_with_page() -> Vec<MapSpec> {
    let more = [
        MapSpec::new(".data.page", MapKind::Array, 4096, 1),
        MapSpec::new("cells", MapKind::Array, 13, 3),
    ];
    maps().into_iter().chain(more).collect()
}

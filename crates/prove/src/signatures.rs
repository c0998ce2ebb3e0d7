//! What each helper does with its arguments.

/// One letter for each argument of helpers 1, 2, 3 and so on.
///
/// | Letter | Argument |
/// |---|---|
/// | `m` | a map |
/// | `k`, `v` | a key or value of that map, which is read |
/// | `V` | a value of that map, which is written |
/// | `r`, `w` | a buffer that is read, or read and written, whose size comes next |
/// | `o` | a buffer that is overwritten even on failure, whose size comes next |
/// | `s` | a buffer that is read, whose size is the second argument |
/// | `8` | eight bytes that are written |
/// | `.` | anything else; if it points into the frame, the call may reach all of the frame |
#[rustfmt::skip]
const SIGNATURES: &[&str] = &[
    "mk", "mkv.", "mk", "o.s", "", "r....", "", "", "..r..", ".....", // 1
    ".....", "...", "...", "", "", "o.", ".", "...", ".", ".w..", // 11
    ".r..", "..", "..", ".", "...r.", "..o.", "...", "r.r..", ".w.", ".r.", // 21
    "...", "..", "...", ".", "", ".r.", "..", "...", "..", "..", // 31
    ".", "", "...", "..", "w.s", ".", ".", "..", "...r.", "....", // 41
    "...", "....", ".mk.", "..", "..w.", ".w.", "...w.", "..", "..", "....", // 51
    "..", "..", "....", ".r.", "..", "..w..", ".w..", "..w..", ".w..", ".mk.", // 61
    ".mk.", ".mk.", "..r.", "..r.", "...", "..r.", ".", "....", ".", "", // 71
    "..", ".mk.", "..", ".r...", ".r...", ".", "mv.", "mV", "mV", "....", // 81
    "....", "...", ".", ".", ".", ".", ".", ".", ".r...", ".r.r.", // 91
    ".w..", ".w.", ".w.", ".r.", "r..8", "r..8", "m.v.", "..", ".", ".r.r.", // 101
    "...r.", "o..", "o.s", "w..", "w.s", "..", ".", "", ".w..", "..w.", // 111
    "...r.", ".", ".", "...", "", ".r.r.", ".r.", ".", "..", ".r..", // 121
    "...", "..", "..", "..", "..", ".", ".", ".", ".", ".", // 131
    ".w..", ".w..", ".r..", "...", "m.v.", "..", ".w.", "w..", "w.r..", ".r..", // 141
    ".", ".r..", "..", ".", "..", "m.v.", "..", "", "..", "", // 151
    ".w.", ".", ".....", "....", "w..r.", "...", "....", ".", "...", "..", // 161
    "...", ".", ".", ".", ".", "w..", "r.r.", ".", "r..8", ".....", // 171
    "....", "r..", "..8", ".8", ".", "", ".", ".", "..w.", "..r.", // 181
    "w....", "...", ".w.", "..", "mk.", ".", "....", "....", "..", "..", // 191
    ".....", ".....", "...", "...", "...", "..", "..", "", "....", "m.v.", // 201
    "..", // 211
];

pub fn signature(helper: i32) -> &'static str {
    SIGNATURES.get((helper as usize).wrapping_sub(1)).copied().unwrap_or(".....")
}

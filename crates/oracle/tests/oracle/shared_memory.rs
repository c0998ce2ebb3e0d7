//! Rewrites that leave the same bytes behind, and what another processor sees of them meanwhile.

use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, inputs};

use crate::planted::image;

/// A name, the original and its rewrite, in the setting of the planted rewrites.
type Rewrite = (&'static str, &'static str, &'static str);

const UNSEEN: &[Rewrite] = &[
    ("neighbours merged", "*(u32 *)(r6 + 20) = 0 | *(u32 *)(r6 + 16) = 0", "*(u64 *)(r6 + 16) = 0"),
    (
        "bytes merged without alignment",
        "*(u8 *)(r6 + 17) = 0 | *(u8 *)(r6 + 18) = 0",
        "*(u16 *)(r6 + 17) = 0",
    ),
    (
        "halves loaded at once",
        "r2 = *(u32 *)(r6 + 20) | r3 = *(u32 *)(r6 + 16) | r2 <<= 32 | r2 += r3",
        "r2 = *(u64 *)(r6 + 16)",
    ),
    (
        "an unused load dropped from between two stores",
        "*(u32 *)(r6 + 16) = 0 | r3 = *(u8 *)(r6 + 40) | *(u32 *)(r6 + 20) = 0",
        "*(u64 *)(r6 + 16) = 0",
    ),
    ("a load narrowed", "r2 = *(u64 *)(r6 + 16) | r2 &= 255", "r2 = *(u8 *)(r6 + 16)"),
    (
        "a store passing one to the stack",
        "*(u8 *)(r6 + 16) = 1 | *(u8 *)(r10 - 8) = 2",
        "*(u8 *)(r10 - 8) = 2 | *(u8 *)(r6 + 16) = 1",
    ),
];

const SEEN: &[Rewrite] = &[
    (
        "stores merged past a store",
        "*(u32 *)(r6 + 16) = 0 | *(u8 *)(r6 + 24) = 1 | *(u32 *)(r6 + 20) = 0",
        "*(u64 *)(r6 + 16) = 0 | *(u8 *)(r6 + 24) = 1",
    ),
    (
        "stores merged past a load",
        "*(u32 *)(r6 + 16) = 0 | r2 = *(u8 *)(r6 + 24) | *(u32 *)(r6 + 20) = 0",
        "*(u64 *)(r6 + 16) = 0 | r2 = *(u8 *)(r6 + 24)",
    ),
    (
        "loads merged past a load",
        "r2 = *(u32 *)(r6 + 20) | r4 = *(u64 *)(r6 + 24) | r3 = *(u32 *)(r6 + 16) | r2 <<= 32 | r2 += r3 | r2 += r4",
        "r2 = *(u64 *)(r6 + 16) | r4 = *(u64 *)(r6 + 24) | r2 += r4",
    ),
    (
        "aligned stores merged into an unaligned one",
        "*(u32 *)(r6 + 20) = 0 | *(u32 *)(r6 + 24) = 0",
        "*(u64 *)(r6 + 20) = 0",
    ),
    (
        "aligned loads merged into an unaligned one",
        "r2 = *(u16 *)(r6 + 20) | r3 = *(u16 *)(r6 + 18) | r2 <<= 16 | r2 += r3",
        "r2 = *(u32 *)(r6 + 18)",
    ),
    ("a store split", "*(u64 *)(r6 + 16) = 0", "*(u32 *)(r6 + 16) = 0 | *(u32 *)(r6 + 20) = 0"),
    (
        "an overwritten store dropped",
        "*(u8 *)(r6 + 16) = 1 | *(u8 *)(r6 + 16) = 2",
        "*(u8 *)(r6 + 16) = 2",
    ),
    (
        "a load repeated",
        "r2 = *(u8 *)(r6 + 16) | r2 += r2",
        "r2 = *(u8 *)(r6 + 16) | r3 = *(u8 *)(r6 + 16) | r2 += r3",
    ),
    (
        "a store passing a change to a map",
        "*(u8 *)(r6 + 16) = 1 | r1 = r9 | r2 = r6 | call 3 | r2 = r0",
        "r1 = r9 | r2 = r6 | call 3 | *(u8 *)(r6 + 16) = 1 | r2 = r0",
    ),
];

#[test]
fn the_interpreter_sees_order_and_alignment() {
    for (rewrites, is_seen) in [(UNSEEN, false), (SEEN, true)] {
        for (name, before, after) in rewrites {
            let input = inputs(&image(before), 0).next().unwrap();
            let [before, after] = [before, after]
                .map(|text| Behaviour::traced(&image(text), PROGRAM, &input).unwrap());
            assert_eq!(before.0, after.0, "{name}");
            assert_eq!(before.1.difference(&after.1).is_some(), is_seen, "{name}");
        }
    }
}

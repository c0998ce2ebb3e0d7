//! Wrong rewrites, most of them made by published optimizers, and the judges that must see each.

use ebpf_ir::{Endian, text::assemble};
use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, inputs, maps};
use ebpf_opt_oracle::image::{Context, Image, Program};
use ebpf_opt_oracle::isa::{Op, Order, Wide, decode};
use ebpf_opt_oracle::kernel::Kernel;
use ebpf_opt_oracle::smt::Verdict;
use ebpf_opt_oracle::window::prove_equivalent;
use ebpf_opt_verify::testing;

use crate::validator::verdict;

/// A name, the original, a right rewrite and a wrong one.
///
/// At the start `r2` and `r3` hold anything, `r6` points to data and `r9` to a hash map. At the end
/// `r2` is stored.
type Planted = (&'static str, &'static str, &'static str, &'static str);

/// No call, loop or context is in these, so z3 can judge them directly too.
const PLAIN: &[Planted] = &[
    (
        "a 32-bit -1 stored as 64 bits (Merlin)",
        "w3 = -1 | *(u64 *)(r6 + 16) = r3",
        "*(u32 *)(r6 + 16) = -1 | *(u32 *)(r6 + 20) = 0",
        "*(u64 *)(r6 + 16) = -1",
    ),
    ("a shift pair on two registers (Merlin)", "r3 <<= 32 | r2 >>= 32", "r2 >>= 32", "w2 = w2"),
    (
        "the mask 0xffff0000 before a shift (Merlin)",
        "r3 = 0xffff0000 ll | r2 &= r3 | r2 >>= 8",
        "w2 >>= 16 | w2 <<= 8",
        "w2 >>= 8",
    ),
    ("a signed division as a shift", "r2 s/= 4", "r3 = 4 | r2 s/= r3", "r2 s>>= 2"),
    (
        "bytes joined in the wrong order",
        "r2 = *(u8 *)(r6 + 0) | r2 <<= 8 | r3 = *(u8 *)(r6 + 1) | r2 += r3",
        "r2 = *(u16 *)(r6 + 0) | r2 = be16 r2",
        "r2 = *(u16 *)(r6 + 0)",
    ),
    (
        "an overlapping copy made wide",
        "r3 = *(u8 *)(r6 + 0) | *(u8 *)(r6 + 1) = r3 | r3 = *(u8 *)(r6 + 1) | *(u8 *)(r6 + 2) = r3",
        "r3 = *(u8 *)(r6 + 0) | *(u8 *)(r6 + 2) = r3 | *(u8 *)(r6 + 1) = r3",
        "r3 = *(u16 *)(r6 + 0) | *(u16 *)(r6 + 1) = r3",
    ),
    (
        "a mask dropped after a 32-bit test",
        "if w2 > 255 goto end | r2 &= 255 | end:",
        "if w2 > 255 goto end | w2 = w2 | end:",
        "if w2 > 255 goto end | end:",
    ),
    (
        "a jump threaded to the wrong side",
        "r4 = 0 | if r2 > r3 goto test | r4 = 1 | test: | if r4 == 0 goto end | r2 = 7 | end:",
        "if r2 > r3 goto end | r2 = 7 | end:",
        "if r2 <= r3 goto end | r2 = 7 | end:",
    ),
    (
        "a slot kept in a register past a narrow store",
        "*(u64 *)(r10 - 8) = r2 | *(u8 *)(r10 - 8) = 0 | r2 = *(u64 *)(r10 - 8)",
        "r2 &= -256",
        "r2 = r2",
    ),
];

const INTRICATE: &[Planted] = &[
    (
        "a store dropped that a helper reads",
        "*(u32 *)(r10 - 4) = 9 | r2 &= 3 | *(u32 *)(r10 - 4) = r2 | r2 = r10 | r2 += -4 | r1 = r9 | call 3 | r2 = r0",
        "r2 &= 3 | *(u32 *)(r10 - 8) = r2 | r2 = r10 | r2 += -8 | r1 = r9 | call 3 | r2 = r0",
        "*(u32 *)(r10 - 4) = 9 | r2 = r10 | r2 += -4 | r1 = r9 | call 3 | r2 = r0",
    ),
    (
        "a load forwarded past a store that may alias it",
        "r3 &= 1 | r3 += r6 | *(u8 *)(r6 + 0) = 1 | *(u8 *)(r3 + 0) = 2 | r2 = *(u8 *)(r6 + 0)",
        "r3 &= 1 | r3 += r6 | r4 = 1 | *(u8 *)(r6 + 0) = r4 | *(u8 *)(r3 + 0) = 2 | r2 = *(u8 *)(r6 + 0)",
        "r3 &= 1 | r3 += r6 | *(u8 *)(r6 + 0) = 1 | *(u8 *)(r3 + 0) = 2 | r2 = 1",
    ),
    (
        "the clock asked once, as the processor may be",
        "call 8 | r7 = r0 | call 8 | r7 += r0 | call 5 | r7 += r0 | call 5 | r2 = r7 | r2 += r0",
        "call 8 | r7 = r0 | r7 += r0 | call 5 | r7 += r0 | call 5 | r2 = r7 | r2 += r0",
        "call 8 | r7 = r0 | r7 += r0 | call 5 | r7 += r0 | r2 = r7 | r2 += r0",
    ),
    (
        "a store dropped with the empty branch before it",
        "if r2 > 5 goto on | on: | *(u8 *)(r6 + 16) = 1 | if r2 > 5 goto end | r2 = 7 | end:",
        "*(u8 *)(r6 + 16) = 1 | if r2 > 5 goto end | r2 = 7 | end:",
        "if r2 > 5 goto end | r2 = 7 | end:",
    ),
    (
        "a counter taken for a constant",
        "r4 = 0 | again: | r5 = r4 | r2 += r5 | r4 += 1 | if r4 < 3 goto again",
        "r5 = 0 | again: | r2 += r5 | r5 += 1 | if r5 < 3 goto again",
        "r4 = 0 | again: | r4 += 1 | if r4 < 3 goto again",
    ),
];

/// These keep the arithmetic, and break a rule of the verifier (EPSO).
const UNVERIFIABLE: &[(&str, &str, &str)] = &[
    ("an unset register read", "r2 = 0", "r4 ^= r4 | r2 = r4"),
    (
        "a context access widened",
        "r2 = *(u32 *)(r1 + 16) | r2 <<= 32 | r3 = *(u32 *)(r1 + 12) | r2 += r3",
        "r2 = *(u64 *)(r1 + 12)",
    ),
    (
        "a stack access misaligned",
        "*(u32 *)(r10 - 12) = 0 | *(u32 *)(r10 - 8) = 0",
        "*(u64 *)(r10 - 12) = 0",
    ),
];

pub fn image(window: &str) -> Image {
    let text = format!(
        "r2 = *(u64 *)(r6 + 0) | r3 = *(u64 *)(r6 + 8) | {window} | *(u64 *)(r6 + 32) = r2 | r0 = 0 | exit"
    );
    let slots = assemble(&text.replace(" | ", "\n")).unwrap().slots;
    let bytes: Vec<u8> = slots.iter().flat_map(|slot| slot.raw.to_bytes(Endian::Little)).collect();
    let mut code = vec![Op::LoadWide { dst: 6, value: Wide::MapValue(0, 0) }];
    let hash = Wide::Map(maps().iter().position(|map| map.name == "hash").unwrap() as u32);
    code.extend(window.contains("r9").then_some(Op::LoadWide { dst: 9, value: hash }));
    let (mut body, start) = (decode(&bytes, Order::Little).unwrap(), code.len());
    body.iter_mut().filter_map(Op::target_mut).for_each(|target| *target += start);
    code.extend(body);
    let program = Program { name: PROGRAM.into(), context: Context::Xdp, code };
    Image { order: Order::Little, maps: maps(), programs: vec![program], ..Image::default() }
}

fn runs_differ(before: &Image, after: &Image) -> bool {
    inputs(before, 0).take(200).any(|input| {
        let expected = Behaviour::interpreted(before, PROGRAM, &input).unwrap();
        Behaviour::interpreted(after, PROGRAM, &input) != Ok(expected)
    })
}

#[test]
fn the_interpreter_catches_each() {
    for (name, before, right, wrong) in PLAIN.iter().chain(INTRICATE) {
        assert!(!runs_differ(&image(before), &image(right)), "{name}");
        assert!(runs_differ(&image(before), &image(wrong)), "{name}");
    }
    for (name, before, wrong) in UNVERIFIABLE {
        assert!(runs_differ(&image(before), &image(wrong)), "{name}");
    }
}

#[test]
fn the_validator_proves_each_right_rewrite_and_no_wrong_one() {
    let Some(_) = crate::solver() else { return };
    for (rows, at_least) in [(PLAIN, Verdict::Refuted), (INTRICATE, Verdict::Undecided)] {
        for (name, before, right, wrong) in rows {
            assert_eq!(verdict(&image(before), &image(right)), Verdict::Proved, "{name}");
            assert!(verdict(&image(before), &image(wrong)) >= at_least, "{name}");
        }
    }
}

#[test]
fn z3_proves_each_right_rewrite_and_refutes_each_wrong_one() {
    let Some(mut solver) = crate::solver() else { return };
    for (name, before, right, wrong) in PLAIN {
        for (after, expected) in [(right, Verdict::Proved), (wrong, Verdict::Refuted)] {
            let [before, after] = [before, after].map(|text| image(text).programs.remove(0).code);
            let verdict = prove_equivalent(&mut solver, Order::Little, &before, &after).unwrap();
            assert_eq!(verdict, expected, "{name}");
        }
    }
}

#[test]
fn the_kernel_rejects_each_that_breaks_its_rules() {
    if !testing::has_kernel() {
        return;
    }
    let kernel = Kernel::new().unwrap();
    for (name, before, wrong) in UNVERIFIABLE {
        let loads = |text| kernel.load(&image(text).programs[0], false).unwrap().is_ok();
        assert!(loads(before) && !loads(wrong), "{name}");
    }
}

//! Chains at the edges of what the verifier takes.

use ebpf_ir::Object;
use ebpf_opt::fuse::{Chain, Layout, Member};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{ErrorKind, Level, Options};
use ebpf_opt_verify::testing;

use crate::support::*;

/// Uses a frame of this many bytes, where no optimizer can take it away.
fn using_stack(bytes: u32) -> String {
    format!("*(u64 *)(r10 - {bytes}) = 0; r1 = sym2 ll; r2 = r10; r2 += -{bytes}; call 1")
}

#[test]
fn stock_members_share_one_frame() {
    let full = format!("r6 = 1; r7 = 2; r8 = 3; r9 = 4; {}; r0 = r7; exit", using_stack(488));
    let nested = format!("{}; call fn0; r0 = 2; exit", using_stack(32));
    let bytes = assembled(&[
        (".text", "deep", &format!("{}; r0 = 0; exit", using_stack(400))),
        ("xdp", "wide", &format!("{}; r0 = 2; exit", using_stack(400))),
        ("xdp", "nested", &nested),
        ("xdp", "full", &full),
    ]);
    for (members, first) in
        [(["full", "full"], Layout::Flat), (["wide", "nested"], Layout::Subprogram)]
    {
        let output = fuse(chain_of(&bytes, &members));
        assert_eq!(output.report.members[0].layout, first);
        if testing::has_kernel() {
            assert_eq!(verdict(&load(&output.bytes), "fused", &datagram(1)), 2);
        }
    }
}

#[test]
fn a_limit_is_named_with_each_members_share() {
    let ports = fixture("xdp_ports.o");
    let copies = |count| Chain::new(vec![Member::new("ports.o", &ports); count]);
    // Each has a map of its own, beside the one that is pinned and the one of read-only data.
    fuse(copies(62));
    let error = assert_refused(copies(63), &["65 maps", "limit is 64", "port_filter 3"]);
    assert_eq!(error.kind(), ErrorKind::Rejected);
    fuse(copies(63).share("blocked_ports"));

    let busy = format!("r6 = 1; r7 = 2; r8 = 3; r9 = 4; {}; r0 = r7; exit", using_stack(512));
    let full = format!("r1 = r10; r1 += -512; r2 = 512; r3 = 0; call 113; {busy}");
    let bytes = assembled(&[("xdp", "sparse", &busy), ("xdp", "busy", &full)]);
    // A frame with holes is packed before the chain is given up.
    let packed = chain_of(&bytes, &["sparse", "sparse"]).fuse(&ebpf_opt::Options::new()).unwrap();
    assert!(packed.report.warnings.iter().any(|warning| warning.contains("share-stack")));
    assert_refused(chain_of(&bytes, &["busy", "busy"]), &["bytes of stack", "512", "busy 512"]);
}

#[test]
fn stock_no_jump_passes_16_bits() {
    // The kernel lengthens each load from the context, and with it every jump across.
    let bulk =
        ("lock *(u64 *)(r6 + 0) += r0; ".repeat(200) + "r0 = *(u32 *)(r1 + 16); ").repeat(60);
    let is_ipv4 = "r2 = *(u32 *)(r1 + 0); r3 = *(u32 *)(r1 + 4); r4 = r2; r4 += 14; r0 = 1; \
        if r4 > r3 goto out; r2 = *(u8 *)(r2 + 12); if r2 != 8 goto out";
    let long = format!("{is_ipv4}; r6 = sym1 ll; {bulk}r0 = 2; out:; exit");
    let choose =
        "r3 = *(u32 *)(r1 + 4); r4 = *(u32 *)(r1 + 0); r3 -= r4; r3 &= 3; r2 = sym6 ll; call 12";
    let bytes = assembled(&[
        ("xdp", "a", &long),
        ("xdp", "b", &long),
        ("xdp", "c", &long),
        ("xdp", "last", "r0 = 3; exit"),
        ("xdp", "choose", &format!("{choose}; r0 = 0; exit")),
    ]);
    let names = ["a", "b", "c", "last"];
    let fused = fuse(chain_of(&bytes, &names)).bytes;
    let slots = names.iter().zip(0..).map(|(name, index)| Slot::new("jumps", index, name));
    let inliner = slots.fold(Inliner::new("in.o", &bytes), Inliner::slot);
    let inlined = inliner.inline(&Options::new().level(Level::Off)).unwrap().bytes;
    assert!(Object::read(&fused).unwrap().slots() > 1 << 15);
    if testing::has_kernel() {
        let loaded = load(&fused);
        assert_eq!(
            [datagram(1), vec![0; 64]].map(|packet| verdict(&loaded, "fused", &packet)),
            [3, 1]
        );
        let loaded =
            ebpf_opt_verify::load(&inlined, &ebpf_opt_verify::Options::new().only("choose"))
                .unwrap();
        let verdicts =
            [60, 61, 62, 63].map(|length| verdict(&loaded, "choose", &datagram(1)[..length]));
        assert_eq!(verdicts, [2, 2, 2, 3]);
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_a_search_leaves_each_case_its_constant() {
    let cases = String::from_iter((8..16).map(|size| format!("if r2 == {size} goto reserve; ")));
    let reserve = "r1 = sym5 ll; r3 = 0; call 131; if r0 == 0 goto out; r1 = r0; r2 = 0; call 132";
    let text =
        format!("r2 = *(u32 *)(r1 + 16); {cases}goto out; reserve:; {reserve}; out:; r0 = 2; exit");
    let bytes = assembled(&[("xdp", "a", &text)]);
    if testing::in_guest() {
        assert_eq!(verdict(&load(&bytes), "a", &datagram(1)), 2);
        assert_eq!(
            verdict(&load(&fuse(chain_of(&bytes, &["a", "a"])).bytes), "fused", &datagram(1)),
            2
        );
    }
}

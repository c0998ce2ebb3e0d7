//! Inlined programs against the kernel's own tail calls.

use std::os::fd::{AsFd, AsRawFd};

use ebpf_ir::Object;
use ebpf_opt::fuse::Unsettled;
use ebpf_opt::inline::{Inliner, Report, Slot};
use ebpf_opt::{Options, Output};
use ebpf_opt_verify::{Loaded, testing};

use crate::support::*;

const COUNT_RUN: &str = "r2 = sym1 ll; r3 = *(u64 *)(r2 + 0); r3 += 1; *(u64 *)(r2 + 0) = r3";

fn call(index: usize) -> String {
    format!("r2 = sym6 ll; r3 = {index}; call 12")
}

/// `programs` are those of `jumps`, from slot 0.
fn inliner<'a>(bytes: &'a [u8], programs: &[&'a str]) -> Inliner<'a> {
    let slots = programs.iter().zip(0..).map(|(name, index)| Slot::new("jumps", index, name));
    slots.fold(Inliner::new("in.o", bytes), Inliner::slot)
}

fn inline(bytes: &[u8], programs: &[&str]) -> ebpf_opt::Result<Output<Report>> {
    inliner(bytes, programs).inline(&Options::new())
}

fn filled(bytes: &[u8], programs: &[&str]) -> Loaded {
    let loaded = load(bytes);
    for (name, index) in programs.iter().zip(0u32..) {
        let descriptor = loaded.program(name).unwrap().as_fd().as_raw_fd();
        loaded
            .map("jumps")
            .unwrap()
            .update(&index.to_ne_bytes(), &descriptor.to_ne_bytes())
            .unwrap();
    }
    loaded
}

/// The verdict, and how many programs ran.
fn run(loaded: &Loaded, entry: &str) -> (u32, u8) {
    let counter = loaded.map(".bss").unwrap();
    counter.update(&[0; 4], &[0; 512]).unwrap();
    (verdict(loaded, entry, &datagram(1)), counter.lookup(&[0; 4]).unwrap().unwrap()[0])
}

#[test]
fn stock_a_cycle_stops_after_33_calls() {
    let bytes = assembled(&[("xdp", "again", &format!("{COUNT_RUN}; {}; r0 = 1; exit", call(0)))]);
    let unprivileged = inline(&bytes, &["again"]).unwrap();
    let calls = &unprivileged.report.tail_calls;
    assert!(calls.inlined.is_empty() && calls.kept[0].reason.contains("CAP_PERFMON"));
    let output = inliner(&bytes, &["again"]).inline(&Options::new().privileged(true)).unwrap();
    assert!(output.report.tail_calls.inlined[0].counts_calls);
    assert!(output.report.warnings[0].contains("CAP_PERFMON"));
    if testing::has_kernel() {
        assert_eq!(run(&filled(&bytes, &["again"]), "again"), (1, 34));
        assert_eq!(run(&load(&output.bytes), "again"), (1, 34));
        assert_eq!(run(&filled(&unprivileged.bytes, &["again"]), "again"), (1, 34));
    }
    let traces = assembled(&[("kprobe", "again", &format!("{}; r0 = 1; exit", call(0)))]);
    assert!(inline(&traces, &["again"]).unwrap().report.tail_calls.inlined[0].counts_calls);
}

#[test]
fn stock_a_slot_that_the_loader_fills_is_still_called() {
    let entry =
        "r3 = *(u32 *)(r1 + 4); r4 = *(u32 *)(r1 + 0); r3 -= r4; r3 &= 3; r2 = sym6 ll; call 12";
    let bytes = assembled(&[
        ("xdp", "entry", &format!("{entry}; r0 = 2; exit")),
        ("xdp", "builtin", "r0 = 3; exit"),
        ("xdp", "plugin", "r0 = 1; exit"),
    ]);
    let open = inliner(&bytes, &["builtin"]);
    for (inliner, kept, verdicts) in
        [(open.clone(), 1, [3, 1, 2]), (open.closed("jumps"), 0, [3, 2, 2])]
    {
        let output = inliner.inline(&Options::new()).unwrap();
        assert_eq!(output.report.tail_calls.kept.len(), kept);
        if testing::has_kernel() {
            let loaded = filled(&output.bytes, &["plugin", "plugin"]);
            assert_eq!(
                [60, 61, 62].map(|n| verdict(&loaded, "entry", &datagram(1)[..n])),
                verdicts
            );
        }
    }
}

/// Each run would be longer if some of its calls were jumps that the kernel does not count.
#[test]
fn stock_a_run_that_reaches_the_limit_is_left_to_the_kernel() {
    let link = |index| format!("{COUNT_RUN}; {}; r0 = 1; exit", call(index));
    let choose = |one, other| {
        format!(
            "r0 = *(u32 *)(r1 + 16); if r0 == 7 goto other; {}; other:; {}",
            link(one),
            link(other)
        )
    };
    let bytes = assembled(&[
        ("xdp", "entry", &choose(0, 1)),
        ("xdp", "known", &link(2)),
        ("xdp", "leaf", "r0 = 2; exit"),
        ("xdp", "plugin", &link(0)),
    ]);
    let output =
        inliner(&bytes, &["known", "leaf"]).inline(&Options::new().privileged(true)).unwrap();
    assert!(output.report.tail_calls.inlined.is_empty());
    // Where the cycle is known, the call that no long run makes is still inlined.
    let calls = inline(&bytes, &["known", "leaf", "plugin"]).unwrap().report.tail_calls;
    assert_eq!((calls.inlined.len(), &*calls.inlined[0].targets[0]), (1, "leaf"), "{calls:?}");
    if testing::has_kernel() {
        assert_eq!(run(&filled(&output.bytes, &["known", "leaf", "plugin"]), "entry"), (1, 34));
    }
}

/// Linux 6.1 counts the calls that miss, and 6.12 does not.
#[test]
fn stock_misses_count_as_they_did() {
    let text = format!("r6 = r1; {COUNT_RUN}; {}; r1 = r6; {}; r0 = 1; exit", call(1), call(0));
    let bytes = assembled(&[("xdp", "again", &text)]);
    let inliner = inliner(&bytes, &["again"]).closed("jumps");
    let output = inliner.inline(&Options::new().privileged(true)).unwrap();
    assert!(output.report.tail_calls.inlined.is_empty());
    if testing::has_kernel() {
        let [before, after] = [&bytes, &output.bytes].map(|bytes| filled(bytes, &["again"]));
        assert_eq!(run(&after, "again"), run(&before, "again"));
    }
}

#[test]
fn members_share_a_budget_only_if_it_lasts_or_the_user_says_so() {
    let bytes = fixture("tail_calls.o");
    let twice = chain_of(&bytes, &["dispatch"; 2]).share("handlers");
    let error = assert_refused(twice.clone(), &["33 tail calls", "dispatch calls a slot"]);
    assert!(matches!(error.unsettled(), Some(Unsettled::TailCallBudget { .. })));
    assert!(fuse(twice.share_tail_calls(true)).report.warnings[0].contains("budget of 33"));

    let many =
        |count| chain_of(&bytes, &["dispatch"; 34][..count]).share("handlers").closed("handlers");
    let shared = ["packets", "ipv4_packets", "ipv6_packets"];
    let many = |count| shared.into_iter().fold(many(count), ebpf_opt::fuse::Chain::share);
    assert_eq!(fuse(many(33)).report.warnings, []);
    assert_refused(many(34), &["dispatch makes up to 1"]);
    assert_eq!(fuse(many(34).inline_tail_calls(true)).report.tail_calls.unwrap().kept, []);
}

#[test]
fn a_constant_call_that_stays_keeps_its_three_instructions_together() {
    let entry = format!("r6 = r1; {}; r1 = r6; {}; r0 = 1; exit", call(5), call(0));
    let target = format!("{}; r0 = 2; exit", call(6));
    let bytes = assembled(&[("xdp", "entry", &entry), ("xdp", "target", &target)]);
    let object = Object::read(&inline(&bytes, &["target"]).unwrap().bytes).unwrap();
    let slots = &object.functions[object.function_named("entry").unwrap()].code.slots;
    let calls = slots.windows(4).filter(|four| four[3].raw.calls_helper(12));
    let triples = calls.map(|four| (four[0].raw.is_wide(), four[2].raw.dst, four[2].raw.imm));
    assert_eq!(Vec::from_iter(triples), [(true, 3, 5), (true, 3, 6)]);
}

#[test]
fn a_long_chain_is_cut_off_where_the_kernel_cuts_it() {
    let text = |n: usize| format!("{COUNT_RUN}; {}; r0 = {n}; exit", call(n + 1));
    let links = Vec::from_iter((0..40).map(|n| (format!("link{n}"), text(n))));
    let bytes =
        assembled(&Vec::from_iter(links.iter().map(|(name, text)| ("xdp", &**name, &**text))));
    let names = Vec::from_iter(links.iter().map(|link| &*link.0));
    let output = inliner(&bytes, &names).closed("jumps").inline(&Options::new()).unwrap();
    assert_eq!(output.report.tail_calls.kept, []);
    if testing::has_kernel() {
        let (before, after) = (filled(&bytes, &names), load(&output.bytes));
        assert_eq!(run(&after, "link0"), (33, 34));
        names.iter().for_each(|name| assert_eq!(run(&after, name), run(&before, name)));
    }
}

#[test]
fn a_call_from_a_subprogram_returns_to_its_caller() {
    let bytes = assembled(&[
        (".text", "inner", &format!("{}; r0 = 1; exit", call(0))),
        (
            "xdp",
            "outer",
            "*(u64 *)(r10 - 8) = 20; call fn0; r1 = *(u64 *)(r10 - 8); r0 += r1; exit",
        ),
        (
            "xdp",
            "target",
            &format!("{COUNT_RUN}; *(u64 *)(r10 - 8) = 3; r0 = *(u64 *)(r10 - 8); exit"),
        ),
    ]);
    let output = inline(&bytes, &["target"]).unwrap();
    if testing::has_kernel() {
        assert_eq!(run(&load(&output.bytes), "outer"), (23, 1));
    }
}

#[test]
fn stock_the_verdict_outlives_the_array() {
    let bytes = fixture("tail_calls.o");
    let output = Inliner::new("in.o", &bytes).inline(&Options::new()).unwrap();
    let slots = output.report.tail_calls.frozen_slots.iter();
    let slots = Vec::from_iter(slots.map(|slot| (slot.index, slot.program.as_deref())));
    assert_eq!(slots[..2], [(0, Some("on_ipv4")), (1, Some("on_ipv6"))]);
    let names = |bytes| {
        let object = Object::read(bytes).unwrap();
        let maps = object.maps().into_iter().map(|map| object.symbol_name(map.symbol).to_owned());
        Vec::from_iter(maps.chain(object.programs().map(|id| object.function_name(id).into())))
    };
    assert_eq!(names(&output.bytes), names(&bytes));
    if testing::has_kernel() {
        let loaded = load(&output.bytes);
        assert!(loaded.map("handlers").unwrap().delete(&[0; 4]).unwrap());
        assert_eq!(
            [datagram(1), vec![0; 64]].map(|packet| verdict(&loaded, "dispatch", &packet)),
            [3, 2]
        );
    }
}

#[test]
fn an_array_without_known_contents_keeps_its_calls() {
    let bytes = assembled(&[("xdp", "entry", &format!("{}; r0 = 1; exit", call(0)))]);
    let calls = inline(&bytes, &[]).unwrap().report.tail_calls;
    assert!(calls.inlined.is_empty() && calls.frozen_slots.is_empty());
    assert!(calls.kept[0].reason.contains("slot 0 is not known"));
}

#[test]
fn a_target_reached_twice_is_there_once() {
    let twice = format!(
        "r0 = *(u32 *)(r1 + 16); if r0 == 0 goto other; {}; r0 = 1; exit; other:; {}; r0 = 1; exit",
        call(0),
        call(1)
    );
    let bytes = assembled(&[("xdp", "entry", &twice), ("xdp", "target", "call 5; r0 &= 3; exit")]);
    let object = Object::read(&inline(&bytes, &["target", "target"]).unwrap().bytes).unwrap();
    let code = &object.functions[object.function_named("entry").unwrap()].code;
    assert_eq!(code.slots.iter().filter(|slot| slot.raw.calls_helper(5)).count(), 1);
}

#[test]
fn an_index_is_followed_through_the_stack_and_through_merged_calls() {
    let branch = "r4 = *(u32 *)(r1 + 16); if r4 == 0 goto call";
    let volatile =
        format!("*(u32 *)(r10 - 4) = 1; {branch}; r4 = 0; call:; r3 = *(u32 *)(r10 - 4)");
    let merged = format!("r3 = 1; {branch}; r3 = 2; call:");
    for index in [volatile, merged] {
        let entry = format!("{index}; r2 = sym6 ll; call 12; r0 = 1; exit");
        let bytes = assembled(&[("xdp", "entry", &entry), ("xdp", "target", "r0 = 2; exit")]);
        let report = inline(&bytes, &["entry", "target", "target", "entry"]).unwrap().report;
        assert!(!report.tail_calls.inlined[0].counts_calls, "{index}");
        assert!(report.tail_calls.frozen_slots.iter().all(|slot| [1, 2].contains(&slot.index)));
    }
}

#[test]
fn a_program_of_another_type_is_not_inlined() {
    let bytes = assembled(&[
        ("xdp", "entry", &format!("r6 = r1; {}; r1 = r6; {}; r0 = 1; exit", call(1), call(0))),
        ("xdp", "target", "r0 = 2; exit"),
        ("tc", "stranger", "r0 = 2; exit"),
    ]);
    let report = inline(&bytes, &["target", "stranger"]).unwrap().report;
    assert!(report.tail_calls.kept[0].reason.contains("another type"));
    assert_eq!(report.tail_calls.inlined[0].targets, ["target"]);
}

#[test]
fn slots_that_cannot_be() {
    let bytes = fixture("tail_calls.o");
    let error = |slots: &[Slot]| {
        let inliner = slots.iter().copied().fold(Inliner::new("in.o", &bytes), Inliner::slot);
        inliner.inline(&Options::new()).map(drop).unwrap_err().to_string()
    };
    assert!(error(&[Slot::new("packets", 0, "on_ipv4")]).contains("there are handlers"));
    let closed = Inliner::new("in.o", &bytes).closed("packets").inline(&Options::new());
    assert!(closed.unwrap_err().to_string().contains("there are handlers"));
    assert!(error(&[Slot::new("handlers", 3, "on_ipv4")]).contains("only 3 slots"));
    assert!(error(&[Slot::new("handlers", 0, "on_arp")]).contains("on_ipv4, on_ipv6, dispatch"));
    assert!(
        error(&["on_ipv4", "on_ipv6"].map(|name| Slot::new("handlers", 2, name))).contains("twice")
    );
}

#[test]
fn a_target_with_may_goto_keeps_its_frame() {
    let looping = "top:; may_goto out; call 7; goto top; out:; r0 = 2; exit";
    let entry = format!("{}; r0 = 1; exit", call(0));
    let bytes = assembled(&[("xdp", "entry", &entry), ("xdp", "looping", looping)]);
    let again = format!("r6 = r1; top:; may_goto out; call 7; goto top; out:; r1 = r6; {entry}");
    for bytes in [bytes, assembled(&[("xdp", "looping", &again)])] {
        let calls = inline(&bytes, &["looping"]).unwrap().report.tail_calls;
        assert!(calls.inlined.is_empty() && calls.kept[0].reason.contains("may_goto"));
    }
}

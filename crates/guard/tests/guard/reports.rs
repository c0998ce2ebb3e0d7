//! What is reported and what is refused, with no kernel.

use ebpf_ir::{Contents, Object, Reloc, SymbolKind};
use ebpf_opt::guard::{Guard, OnCancel};
use ebpf_opt::{ErrorKind, KernelVersion, Options};

use crate::support::*;

#[track_caller]
fn refusal(guard: Guard, kind: ErrorKind) -> String {
    let error = guard.guard(&Options::new()).map(|output| output.report).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

#[test]
fn what_cannot_be_made_safe_is_refused_with_its_line() {
    for (program, parts) in [
        (
            "stores_kernel_pointer",
            ["refused.c:17 ", "kernel pointer is stored in the heap", "*(void **)a = ctx;"],
        ),
        (
            "mixes_packet_and_heap",
            ["refused.c:26 ", "into the heap on one path", "return *either;"],
        ),
        (
            "holds_unknown_object",
            ["refused.c:31 ", "what bpf_kptr_xchg takes", "nothing is known to release it"],
        ),
        ("holds_two_from_one_call", ["refused.c:43 ", "bpf_ringbuf_reserve", "hold one at a time"]),
        ("recurses", ["refused.c:56 ", "(depth)", "kept across a recursive call"]),
        ("shares_a_callback", ["refused.c:74 ", "(clear)", "a callback of its own"]),
        ("follows_task", ["refused.c:102 ", "comes from the kernel", "bpf_probe_read_kernel"]),
        ("follows_argument", ["refused.c:107 ", "comes from the kernel", "heap_pointer()"]),
        ("follows_probed_word", ["refused.c:115 ", "comes from the kernel", "return *inner;"]),
        ("follows_stored_task", ["refused.c:123 ", "comes from the kernel", "->pid"]),
        ("prints_from_heap_array", ["refused.c:130 ", "no kernel address", "local array"]),
        ("calls_undefined", ["refused.c:137 ", "strdup is called", "-fno-builtin"]),
    ] {
        let message = refusal(passing(&only("refused", program)), ErrorKind::Input);
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn what_the_walk_rejects_is_not_written() {
    for (program, parts) in [
        ("indexes_the_packet", ["would reject indexes_the_packet", "refused.c:142"]),
        (
            "indexes_beside_the_context",
            ["refused.c:149", "of indexes_beside_the_context cannot move"],
        ),
    ] {
        let message = refusal(passing(&only("refused", program)), ErrorKind::Rejected);
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn a_full_frame_moves_into_the_heap_if_there_is_one() {
    let object = only("refused", "fills_the_stack");
    let heap = passing(&object).guard(&Options::new()).unwrap().report.guarding.heap.unwrap();
    assert_eq!(heap.frames, ["fills_the_stack"]);

    let mut object = Object::read(&object).unwrap();
    object.sections.remove(object.section_named(".heap").unwrap());
    object.symbols.remove(object.symbol_named("heap_allocator").unwrap());
    let message = refusal(passing(&object.write().unwrap()), ErrorKind::Input);
    assert!(message.contains("refused.c:64 ") && message.contains("bytes of stack"), "{message}");
}

#[test]
fn bad_settings_and_declarations_are_refused() {
    let list = fixture("list");
    let usage = |guard| refusal(guard, ErrorKind::Usage);
    assert!(usage(Guard::new(&list).fuel(0)).contains("from 1 to 8388608"));
    assert!(usage(Guard::new(&list).stacks(0)).contains("from 1 to 4096 stacks"));
    assert!(usage(Guard::new(&list).heap_address(0x1000)).contains("multiple of 256 MiB"));
    assert!(usage(Guard::new(&list).on_cancel_of("sever", OnCancel::Drop)).contains("has serve"));
    let old =
        Guard::new(&list).guard(&Options::new().kernel(KernelVersion::new(6, 8))).unwrap_err();
    assert!(old.to_string().contains("needs Linux 6.9"));

    let input = |bytes: Vec<u8>| refusal(Guard::new(&bytes), ErrorKind::Input);
    let declaring = |name, version: u64, size: u64| {
        edited(name, |object| {
            let (section, bytes) =
                (object.section_named(".heap"), [version, size].map(u64::to_le_bytes).concat());
            object.sections[section.unwrap()].contents =
                Contents::Data { bytes, relocs: Vec::new() };
        })
    };
    assert!(input(declaring("list", 2, 1 << 20)).contains("version 2 of heap.h"));
    assert!(input(declaring("list", 1, u64::MAX)).contains("the limit is 256 MiB"));
    assert!(input(declaring("memcached", 1, 1 << 16)).contains("no room for cache"));
    assert!(input(fixture("exposed")).contains("defaults mixes with heap pointers"));
    assert!(input(guarded("list").bytes).contains("guarded already"));

    let unnamed = edited("list", |object| {
        let section = object.section_named("xdp").unwrap();
        object.sections[section].name = "filter".to_owned();
    });
    assert!(usage(Guard::new(&unnamed)).contains("give it a number"));
    assert!(Guard::new(&unnamed).on_cancel(OnCancel::Return(2)).guard(&Options::new()).is_ok());
}

#[test]
fn network_hooks_pass_and_security_hooks_deny() {
    let hooks = fixture("hooks");
    let verdicts = |guard: Guard| {
        let programs = guard.guard(&Options::new()).unwrap().report.guarding.programs;
        Vec::from_iter(programs.iter().map(|program| program.on_cancel))
    };
    assert_eq!(verdicts(Guard::new(&hooks)), [2, 0, -1, 1, 0, 1, 0, -1, 0]);
    assert_eq!(
        verdicts(Guard::new(&hooks).on_cancel(OnCancel::Pass)),
        [2, 0, -1, 1, 1, 1, 1, 0, 0]
    );
    let guard =
        Guard::new(&hooks).on_cancel_of("at_tc", OnCancel::Return(3)).on_cancel(OnCancel::Drop);
    assert_eq!(verdicts(guard), [1, 3, 0, 0, 0, 1, 0, -1, 0]);
}

#[test]
fn only_what_needs_it_is_changed() {
    let counted = only("loops", "counted");
    let output = Guard::new(&counted).guard(&Options::new()).unwrap();
    let report = output.report.guarding;
    assert_eq!((report.bounded_loops, report.cancellation_points.len()), (1, 0));
    assert!(Object::read(&output.bytes).unwrap().section_named(".data.guard").is_none());
    assert_eq!(guarded("loops").report.guarding.guards.accesses, 0);

    let report = guarded("pointers").report.guarding;
    let moved = report.heap.unwrap().variables;
    for (name, moves) in [
        ("first", true),
        ("second", true),
        ("fallback", true),
        ("accounts", true),
        ("outside", false),
    ] {
        assert_eq!(moved.iter().any(|it| it == name), moves, "{name} in {moved:?}");
    }
    assert!(report.clones.iter().any(|name| name.starts_with("add_to")));
    assert!(report.warnings.iter().any(|warning| warning.starts_with("global_read is now static")));
    assert!(report.guards.spills > 0);
    let roomy = passing(&only("pointers", "scribble")).guard(&Options::new()).unwrap();
    assert_eq!(roomy.report.guarding.guards.spills, 0);
}

#[test]
fn deferred_callbacks_follow_the_heap_pointers_in_their_values() {
    for program in ["timer", "work_queue"] {
        let output = passing(&only("deferred", program)).guard(&Options::new()).unwrap();
        assert_eq!(output.report.guarding.guards.placed, 1, "{program}");
    }
}

#[test]
fn statics_of_one_name_keep_their_own_types() {
    let output = guarded("linked");
    let report = output.report.guarding;
    assert_eq!(report.heap.unwrap().variables, ["lock"]);
    let btf = Object::read(&output.bytes).unwrap().btf.unwrap();
    let locks = btf.section_variables(".bss").iter().filter(|it| btf.name(it.variable) == "lock");
    let members = locks.map(|it| btf.string(btf.variable_members(it.variable).unwrap()[0].name));
    assert_eq!(Vec::from_iter(members), ["val", "held"]);
    assert!(matches!(&report.warnings[..], [only] if only.contains(r#"SEC(".data.lock")"#)));
}

#[test]
fn ranges_drop_guards() {
    let guards = |name| guarded(name).report.guarding.guards;
    let (tree, sketches) = (guards("red_black_tree"), guards("sketches"));
    assert_eq!(tree.placed + tree.dropped, tree.accesses);
    for guards in [tree, sketches] {
        assert!(
            guards.dropped_after_arithmetic * 4 >= guards.accesses_after_arithmetic * 3,
            "{guards:?}"
        );
    }
    // `scribble` adds an unbounded number to a pointer, and that sum must be masked.
    let wild = passing(&only("pointers", "scribble"))
        .guard(&Options::new())
        .unwrap()
        .report
        .guarding
        .guards;
    assert!(wild.dropped_after_arithmetic < wild.accesses_after_arithmetic, "{wild:?}");
}

#[test]
fn output_is_deterministic() {
    for name in ["pointers", "holding"] {
        assert!(guarded(name).bytes == guarded(name).bytes, "{name}");
    }
}

/// cilium/ebpf ignores the addend of any other.
#[test]
fn offsets_count_from_the_symbols_of_sections() {
    let object = Object::read(&guarded("pointers").bytes).unwrap();
    for slot in object.functions.values().flat_map(|function| &function.code.slots) {
        if let Some(Reloc::Symbol { symbol, .. }) = slot.reloc
            && slot.raw.is_wide()
        {
            let symbol = &object.symbols[symbol];
            assert!(slot.raw.imm == 0 || symbol.kind == SymbolKind::Section, "{}", symbol.name);
        }
    }
}

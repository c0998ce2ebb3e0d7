//! Null, the kernel's addresses, the C library, and the globals that a loader writes.

use ebpf_opt::Options;
use ebpf_opt::guard::{Guard, HEAP_MAP, OnCancel};
use ebpf_opt_verify::Input;

use crate::support::*;

#[test]
fn kernel_keeps_writes_through_null_out_of_live_blocks() {
    need_kernel!();
    for options in each_way() {
        let program = Running::with("null", &options);
        let (heap, mut blocks) = (program.heap(), Vec::new());
        for size in [1000, 8] {
            while let Some(block) = heap.malloc(size).unwrap() {
                heap.write(block, &vec![0xee; size]).unwrap();
                blocks.push((block, size));
            }
        }
        let state = || program.live().state().unwrap().heap.unwrap();
        assert!(state().stray_bytes == 0 && state().fresh_bytes < 16);
        for name in ["fields", "literal", "helper", "element", "by_way_of_memory"] {
            for offset in [0, 5000, 40_000, 1 << 16 | 9000, -20_000i64 as u64] {
                program.call(name, offset, 0x42);
            }
            assert!(name == "helper" || state().stray_bytes > 0, "{name}");
            for &(block, size) in &blocks {
                assert!(heap.read(block, size).unwrap() == vec![0xee; size], "{name}");
            }
        }
        assert_eq!(heap.malloc(8).unwrap(), None, "the allocator is whole");
        assert_eq!(state().stray_line, None);
    }
}

#[test]
fn checked_pointers_name_the_line() {
    need_kernel!();
    let checking = |name| {
        let (bytes, options) = (fixture(name), Options::new());
        let guard = Guard::new(&bytes).on_cancel(OnCancel::Pass).check_pointers(true);
        Running::of(guard.guard(&options).unwrap().bytes)
    };
    let line = |program: &Running| program.live().state().unwrap().heap.unwrap().stray_line;
    let null = checking("null");
    null.call("reads", 0, 0);
    assert_eq!(line(&null), None);
    null.call("reads", 1, 0);
    assert_eq!(line(&null), Some(51));
    null.call("element", 9000, 1);
    assert_eq!(line(&null), Some(29));

    let sound = checking("pointers");
    assert_eq!(sound.call("churn", 20, 1), 0);
    assert_eq!(sound.call("through_map", 0, 100), 41 + 100);
    sound.call("crowded", sound.call("allocate", 16, 0), 40);
    assert_eq!(line(&sound), None);
}

#[test]
fn kernel_reads_through_heap_pointers_that_it_takes_for_its_own() {
    need_kernel!();
    for options in each_way() {
        let program = Running::with("addresses", &options);
        let heap = program.heap();
        let text = heap.calloc(1, 8).unwrap().unwrap();
        heap.write(text, b"hi").unwrap();
        heap.write_u64(program.variable("word"), text).unwrap();
        assert_eq!(program.call("printed", text, 0), word(b"1hi!\0\0\0\0"));
        let digits = word(format!("{text:x}").as_bytes());
        assert_eq!(program.call("printed_as_number", text, 0), digits);
        assert_eq!(program.call("probed", text, 9), word(b"hi\0\0\0\0\0\0"));
        assert_eq!(program.call("probed", 8, 9), 0);

        let arguments = [1, text].map(u64::to_ne_bytes).concat();
        let input = Input::new(&[]).context(&arguments);
        let run = program.loaded.program("indexed_by_argument").unwrap().run_with(input).unwrap();
        assert_eq!(run.verdict, u32::from(b'i' + b'h'));
        // The trace buffer is the whole machine's.
        if ebpf_opt_verify::testing::in_guest() {
            let run = program.loaded.program("traced").unwrap().run_with(input).unwrap();
            assert_eq!(run.verdict, 2);
        }
    }
}

#[test]
fn kernel_keeps_what_a_loader_writes_to_globals() {
    need_kernel!();
    for maps_first in [false, true] {
        let program = Running::new("settings");
        assert!(program.loaded.variables().any(|it| it == ("chosen", HEAP_MAP)));
        program.loaded.set_variable("chosen", &9u64.to_ne_bytes()).unwrap();
        if maps_first {
            program.heap();
        }
        assert_eq!([0, 1, 2].map(|which| program.call("limit", which, 0)), [105, 109, 107]);
        program.loaded.set_variable("options", &[0; 16]).unwrap();
        assert_eq!(program.call("limit", 1, 0), 9);
    }
}

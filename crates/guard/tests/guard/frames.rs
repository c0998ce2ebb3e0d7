//! Frames in the heap: recursion, and the stacks that runs take and give back.

use std::sync::LazyLock;
use std::thread;

use ebpf_ir::{KernelVersion, Object};
use ebpf_opt::Options;
use ebpf_opt::guard::Cancellation;
use ebpf_opt_walk::{Conditions, Program, Surroundings};

use crate::support::*;

/// With one small stack, so that a run which kept it would stop the next.
pub static GUARDED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    prepared("frames").unwrap_or_else(|| {
        let object = fixture("frames");
        passing(&object).stacks(1).stack_bytes(16 << 10).guard(&Options::new()).unwrap().bytes
    })
});

#[test]
fn kernel_cancels_a_recursion_that_overflows() {
    need_kernel!();
    let program = Running::of(GUARDED.clone());
    let expected =
        |depth| (0..depth).fold(24u64, |below, _| below.wrapping_mul(3).wrapping_add(24));
    for _ in 0..2 {
        assert_eq!(
            [0, 1, 300].map(|depth| program.call("recurses", depth, 0)),
            [0, 1, 300].map(expected)
        );
        assert_eq!(program.try_call("recurses", 100_000, 0), Err(XDP_PASS));
        assert_eq!(program.control().cancelled(), Some(Cancellation::StackOverflow { line: 24 }));
        assert_eq!(program.try_call("keeps_its_own", 1, 1), Err(XDP_PASS));
        program.control().clear();
    }
    assert_eq!(program.live().state().unwrap().heap.unwrap().stray_bytes, 0);
}

#[test]
fn runs_on_two_processors_keep_their_own_locals() {
    need_kernel!();
    let object = only("frames", "keeps_its_own");
    for stacks in [1, 64] {
        let guard = passing(&object).stacks(stacks).fuel(1 << 23);
        let program = &Running::of(guard.guard(&Options::new()).unwrap().bytes);
        thread::scope(|scope| {
            for mark in [1, 2] {
                scope.spawn(move || {
                    for _ in 0..300 {
                        // The one stack's holder may lose its processor for longer than another waits.
                        let others = program.try_call("keeps_its_own", mark, 20_000);
                        assert!(others == Ok(0) || stacks == 1 && others.is_err(), "{others:?}");
                    }
                });
            }
        });
    }
}

#[test]
fn kernel_takes_the_stack_back_before_a_tail_call() {
    need_kernel!();
    let program = Running::of(GUARDED.clone());
    let run = || program.loaded.program("leaves").unwrap().run(&[0; 24]).unwrap().verdict;
    assert_eq!([run(), run()], [XDP_DROP; 2]);
    let target = program.loaded.program("keeps_its_own").unwrap();
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(&target));
    program.loaded.map("next").unwrap().update(&[0; 4], &descriptor.to_ne_bytes()).unwrap();
    assert_eq!([run(), run()], [XDP_TX; 2]);
}

#[test]
fn kernel_hands_moved_locals_to_helpers() {
    need_kernel!();
    let program = Running::of(GUARDED.clone());
    assert_eq!([0, 1, 2, 3].map(|at| program.call("sorts_in_callback", 4, at)), [0, 5, 7, 14]);
    let print = |number: u64| {
        let packet = [number, 0].map(u64::to_ne_bytes).concat();
        let run = program.loaded.program("prints").unwrap().run(&packet).unwrap();
        (run.verdict, word(&run.packet[8..]))
    };
    assert_eq!(print(40_711), (XDP_TX, word(b"40711\0\0\0")));
    assert_eq!([print(0), print(u64::MAX)], [(XDP_TX, 0), (XDP_DROP, 0)]);
}

#[test]
fn kernel_runs_nested_loops_that_it_finds_cheap() {
    let object = Object::read(&GUARDED).unwrap();
    let (surroundings, id) =
        (Surroundings::new(&object), object.function_named("pops_all").unwrap());
    let walk =
        Program::link(&object, &surroundings, id).walk(Conditions::new(KernelVersion::new(6, 12)));
    assert!(walk.failures.is_empty() && walk.processed < 20_000, "{walk:?}");

    need_kernel!();
    let program = Running::of(GUARDED.clone());
    let bytes =
        |items: &mut dyn Iterator<Item = u32>| Vec::from_iter(items.flat_map(u32::to_ne_bytes));
    let (heap, items) = (program.heap(), program.heap().malloc(400).unwrap().unwrap());
    heap.write(items, &bytes(&mut (0..100))).unwrap();
    program.call("pops_all", items, 100);
    assert_eq!(heap.read(items, 400).unwrap(), bytes(&mut (0..100).rev()));
}

#[test]
fn a_frame_moves_only_where_it_must() {
    let frames = |object: &[u8]| {
        passing(object).guard(&Options::new()).unwrap().report.guarding.heap.unwrap().frames
    };
    assert_eq!(frames(&only("frames", "recurses")), ["descend"]);
    assert_eq!(frames(&fixture("skip_list")), [""; 0]);
}

#[test]
fn kernel_allocates_under_seven_frames() {
    need_kernel!();
    let program = Running::of(GUARDED.clone());
    let block = program.call("allocates_deep_down", 100, 0);
    assert_eq!(program.heap().read(block, 100).unwrap().len(), 100);
}

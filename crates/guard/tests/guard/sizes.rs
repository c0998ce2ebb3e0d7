//! Freed memory serves blocks of other sizes.

use std::thread;

use ebpf_opt::guard::{HEAP_MAP, Heap};
use ebpf_opt_verify::testing;
use fastrand::Rng;

use crate::network::run;
use crate::support::*;

const CHAINS: u64 = 64;
/// As many blocks as one run can allocate on its fuel.
const BATCH: u64 = 400_000;

fn fill(program: &Running, size: u64) -> u64 {
    let mut total = 0;
    loop {
        let count = program.call("fill", size, BATCH);
        total += count;
        if count < BATCH {
            return total;
        }
    }
}

/// Frees all but `kept` blocks of each chain.
fn release(program: &Running, kept: u64) {
    (0..CHAINS).for_each(|chain| _ = program.call("release", chain, kept));
}

/// What a block of that size takes, for the sizes of these tests.
fn with_overhead(size: u64) -> u64 {
    let step = ((size + 8).next_power_of_two() / 8).max(16);
    (size + 8).next_multiple_of(step)
}

fn fresh_bytes(program: &Running) -> u64 {
    program.live().state().unwrap().heap.unwrap().fresh_bytes
}

fn fill_from_here(heap: &Heap, size: u64) -> Vec<u64> {
    std::iter::from_fn(|| heap.malloc(size as usize).unwrap()).collect()
}

#[test]
fn kernel_gives_freed_memory_to_any_size() {
    need_kernel!();
    for options in each_way() {
        let program = Running::with("sizes", &options);
        let bytes = fresh_bytes(&program);
        for size in [24, 32, 4000, 24, 300_000, 600, 8, 70_000, 1000, 900_000, 200] {
            let (count, most) = (fill(&program, size), bytes / with_overhead(size));
            assert!(count <= most && count >= most * 97 / 100, "{size}: {count} of {most}");
            release(&program, 0);
        }
        assert!(program.call("grow", 0, 0) > bytes / 4);
    }
}

#[test]
fn kernel_fills_the_gaps_between_blocks_in_use() {
    need_kernel!();
    let program = Running::new("sizes");
    let (heap, bytes) = (program.heap(), fresh_bytes(&program));
    let mut blocks = fill_from_here(&heap, 248);
    Rng::with_seed(1).shuffle(&mut blocks);
    let (kept, freed) = blocks.split_at_mut(100);
    freed.iter().for_each(|&block| heap.free(block).unwrap());
    kept.iter().for_each(|&block| heap.write(block, &[0x5a; 248]).unwrap());
    kept.sort_unstable();
    let first = blocks.iter().min().unwrap();
    let starts = [*first].into_iter().chain(blocks[..100].iter().map(|block| block + 256));
    let ends = blocks[..100].iter().copied().chain([first + bytes]);
    let gaps = Vec::from_iter(starts.zip(ends).map(|(start, end)| end - start));
    for size in [4000, 600, 20_000, 100] {
        let most: u64 = gaps.iter().map(|gap| gap / with_overhead(size)).sum();
        let count = fill(&program, size);
        assert!(count <= most && count >= most * 9 / 10, "{size}: {count} of {most}");
        release(&program, 0);
        let from_here = fill_from_here(&heap, size);
        assert!((most * 9 / 10..=most).contains(&(from_here.len() as u64)), "{size}");
        from_here.into_iter().for_each(|block| heap.free(block).unwrap());
    }
    assert!(blocks[..100].iter().all(|&block| heap.read(block, 248).unwrap() == [0x5a; 248]));
}

#[test]
fn the_largest_heap_recovers_on_the_default_fuel() {
    need_kernel!();
    let program = Running::new("sizes.largest");
    let bytes = fresh_bytes(&program);
    assert!(program.call("grow", 0, 0) > bytes / 4);
    assert!(fill(&program, 100) >= bytes / 112 * 97 / 100);
    // Half of the blocks go, which leaves many short runs and no long one.
    (0..CHAINS / 2).for_each(|chain| _ = program.call("release", chain, 0));
    for size in [10_000, 1 << 20, 200 << 20] {
        assert_eq!(program.call("insist", size, 1000), 1000);
    }
    release(&program, 0);
    assert_eq!(fill(&program, 200 << 20), 1);
    release(&program, 0);
    assert!(fill(&program, 4000) >= bytes / 4096 * 97 / 100);
}

#[test]
fn kernel_and_user_space_merge_blocks_at_once() {
    need_kernel!();
    let program = Running::new("sizes");
    let (heap, bytes) = (program.heap(), fresh_bytes(&program));
    let rounds = if testing::in_guest() { 10 } else { 1000 };
    thread::scope(|scope| {
        for first in [0, rounds] {
            let program = &program;
            scope.spawn(move || {
                (first..first + rounds)
                    .for_each(|seed| assert_eq!(program.call("churn", seed << 40, 2000), 0));
            });
        }
        let mut random = Rng::with_seed(2);
        for _ in 0..rounds / 10 {
            let size = random.usize(8..1 << 14);
            let blocks = Vec::from_iter((0..50).filter_map(|_| heap.malloc(size).unwrap()));
            let last = |block: u64| block + (size as u64 - 8) / 8 * 8;
            blocks.iter().for_each(|&block| heap.write_u64(last(block), block).unwrap());
            for block in blocks {
                assert_eq!(heap.read_u64(last(block)).unwrap(), block);
                heap.free(block).unwrap();
            }
        }
    });
    // One refusal merges what lies on the lists.
    assert_eq!(fill(&program, bytes - 8), 0);
    assert_eq!(fill(&program, 8), bytes / 16, "no unit is lost, or given twice");
}

#[test]
fn native_threads_share_a_heap() {
    let (root, folder) = (env!("CARGO_MANIFEST_DIR"), tempfile::tempdir().unwrap());
    let binary = folder.path().join("threads").display().to_string();
    let flags = format!("-O2 -Wall -Wextra -Werror -pthread -I{root}/../../include");
    run(&format!("cc {flags} {root}/tests/guard/threads.c -o {binary}"));
    run(&format!("{binary} 200000"));
}

#[test]
fn a_heap_without_a_bitmap_goes_on_serving() {
    need_kernel!();
    let (old, new) = (Running::new("layout-1/sizes"), Running::new("sizes"));
    let count = fill(&old, 40);
    let [from, to] = [&old, &new].map(|it| it.loaded.map(HEAP_MAP).unwrap());
    to.update(&[0; 4], &from.lookup(&[0; 4]).unwrap().unwrap()).unwrap();
    assert_eq!(fill(&new, 8), fill(&old, 8));
    for size in [40, 24] {
        release(&new, 0);
        assert_eq!(fill(&new, size), count, "the old blocks serve their own size or a smaller one");
    }
    release(&new, 0);
    assert_eq!(fill_from_here(&new.heap(), 24).len() as u64, count);

    new.heap().reset().unwrap();
    fill(&new, 24);
    release(&new, 0);
    assert!(fill(&new, 40) > count * 9 / 10, "a reset heap has a bitmap");
}

#[test]
fn an_object_from_the_first_header_is_guarded_as_before() {
    need_kernel!();
    let now = Running::new("layout-1/sizes");
    let count = fill(&now, 24);
    assert!(count > fill(&Running::new("sizes"), 24), "it pays for no bitmap");
    release(&now, 0);
    // User space must not move its blocks to where it would never look.
    assert_eq!(now.heap().malloc(4000).unwrap(), None);
    assert_eq!(fill(&now, 24), count);
}

#[test]
fn the_allocator_brings_no_variable_into_the_heap() {
    for name in ["red_black_tree", "red_black_tree.clang-14", "red_black_tree.clang-22"] {
        let heap = guarded(name).report.guarding.heap.unwrap();
        assert_eq!(heap.variables, ["leaf", "lock", "root"], "{name}");
    }
}

#[test]
fn kernel_merges_blocks_under_a_spin_lock() {
    need_kernel!();
    let program = Running::new("locked");
    for size in [1000, 40_000, 24, 50_000] {
        assert_eq!(program.call("borrow", size, 0), 1, "{size}");
    }
}

//! Guards, the allocator and locks, from both sides.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;

use ebpf_opt::guard::{CONTROL_MAP, Cancellation, Control, HEAP_MAP, Heap};
use fastrand::Rng;

use crate::network::run;
use crate::support::*;

const ADDRESS: u64 = 0x6000_0000;
const BYTES: u64 = 256 << 10;

fn block(heap: &Heap, words: &[u64]) -> u64 {
    let pointer = heap.malloc(words.len() * 8).unwrap().unwrap();
    heap.write(pointer, &Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()))).unwrap();
    pointer
}

/// The two words that `crowded` writes, and its result.
fn crowded(address: u64, rounds: u64) -> [u64; 3] {
    let (mut registers, mut sum) = ([0, 1, 2, 3, 4, 5, 6, 7, address], 0u64);
    for _ in 0..rounds {
        (0..8).for_each(|index| {
            registers[index] = registers[index].wrapping_add(registers[index + 1])
        });
        sum = sum.wrapping_add(registers[1]);
    }
    [registers[0], sum, registers[7]]
}

#[test]
fn kernel_follows_every_kind_of_pointer() {
    need_kernel!();
    for options in each_way() {
        let program = Running::with("pointers", &options);
        // Before anything is mapped, so that the program lays out the fresh heap itself.
        assert_eq!(program.call("initialised", 4, 1), 10 + u64::from(b'i'));
        assert_eq!(program.call("initialised", 7, 5), 20 + u64::from(b'd'));
        let heap = program.heap();
        assert_eq!(program.call("kinds", block(&heap, &[100]), 5), 117 + 105 + 117);
        assert_eq!(program.call("mixed", 0, 3), 5);
        assert_eq!(program.call("mixed", block(&heap, &[8, 9]), 1), 9);
        assert_eq!(program.call("through_callback", block(&heap, &[1, 2, 3, 4]), 0), 10);
        assert_eq!(program.call("handed_on", block(&heap, &[10]), 0), 16);
        assert_eq!(program.call("handed_on_with_stack", 10, 9), 16 * 3);
        assert_eq!(program.call("long_array", 3, 16383), 3 * 16383);
        assert_eq!(program.call("length", block(&heap, &[block(&heap, &[0])]), 0), 201);
        assert_eq!(program.call("literals", word(b"wanted\0\0"), 0), word(b"printed\0"));
        let pair = block(&heap, &[77, 0]);
        assert_eq!((program.call("buffers", pair, 88), heap.read_u64(pair + 8).unwrap()), (88, 88));
        assert_eq!(program.call("through_map", 0, 100), 41 + 100);
        assert_eq!(program.call("scattered_buffer", block(&heap, &[0]), 6), 6);
        assert_eq!(program.call("dynptr_in_heap", pair, 0), 77);
        assert_eq!(program.call("parse", block(&heap, &[0, word(b"9123    ")]), 0), 123);
        let words = block(&heap, &[0, 0]);
        let result = program.call("crowded", words, 40);
        assert_eq!(
            [heap.read_u64(words).unwrap(), heap.read_u64(words + 8).unwrap(), result],
            crowded(words, 40)
        );

        heap.control().set_fuel(10).unwrap();
        assert_eq!(program.try_call("initialised", 100, 0), Err(XDP_PASS));
        assert_eq!(program.try_call("peek", pair, 0), Err(XDP_PASS));
        assert_eq!(program.try_call("heapless", 4, 0), Ok(2), "only the heap's users are disabled");
    }
}

#[test]
fn kernel_keeps_wild_pointers_inside_the_heap() {
    need_kernel!();
    let program = Running::new("pointers");
    let (heap, mut random) = (program.heap(), Rng::with_seed(5));
    let known = block(&heap, &[0xfeed]);
    for high in [0, BYTES, 0xffff_8880_0000_0000, !(BYTES - 1)] {
        assert_eq!(program.call("peek", high | known & (BYTES - 1), 0), 0xfeed);
    }
    assert_eq!(program.call("peek", 0, 0), 0);
    let maps = || {
        // A queue cannot be listed.
        let others =
            program.loaded.maps().iter().filter(|map| ![HEAP_MAP, "links"].contains(&map.name()));
        (
            Vec::from_iter(others.map(|map| map.entries().unwrap())),
            program.loaded.variable("lengths").unwrap(),
        )
    };
    let before = maps();
    let edges = [0, 1, u64::MAX, ADDRESS - 1, ADDRESS + BYTES - 1, 0xffff_ffff_8100_0000];
    for pointer in edges.into_iter().chain((0..300).map(|_| random.u64(..))) {
        program.call("scribble", pointer, pointer.rotate_left(17));
        assert_eq!(heap.read_u64(known).unwrap(), 0xfeed, "{pointer:#x}");
    }
    assert_eq!(heap.read(ADDRESS + BYTES - 1, 1).unwrap(), [0x55]);
    assert_eq!(maps(), before);
}

#[test]
fn kernel_and_user_space_share_one_allocator() {
    need_kernel!();
    let program = Running::new("pointers");
    let (heap, mut random, mut blocks) = (program.heap(), Rng::with_seed(11), BTreeMap::new());
    let mut bytes_when_full = None;
    for _ in 0..3000 {
        let (size, in_kernel) = (random.u64(..1 << 13) >> random.u32(..13), random.bool());
        if random.u8(..5) < 2 && !blocks.is_empty() {
            let pointer = *blocks.keys().nth(random.usize(..blocks.len())).unwrap();
            let size = blocks.remove(&pointer).unwrap();
            assert_eq!(heap.read(pointer, size as usize).unwrap(), vec![0xff; size as usize]);
            if in_kernel {
                _ = program.call("release", pointer, 0)
            } else {
                heap.free(pointer).unwrap()
            }
            assert!(heap.free(pointer).unwrap_err().to_string().contains("free already"));
            program.call("release", pointer, 0);
            continue;
        }
        let pointer = match in_kernel {
            true => program.call("allocate_zeros", size, 1),
            false => heap.calloc(1, size as usize).unwrap().unwrap_or(0),
        };
        if pointer == 0 {
            bytes_when_full.get_or_insert_with(|| blocks.values().sum::<u64>());
            continue;
        }
        assert_eq!((pointer % 16, blocks.insert(pointer, size)), (0, None));
        assert_eq!(heap.read(pointer, size as usize).unwrap(), vec![0; size as usize]);
        heap.write(pointer, &vec![0xff; size as usize]).unwrap();
    }
    assert!(bytes_when_full > Some(BYTES / 3), "{bytes_when_full:?}");
    for size in [BYTES, 256 << 20, u64::MAX] {
        assert_eq!(
            (program.call("allocate", size, 0), heap.malloc(size as usize).unwrap()),
            (0, None)
        );
    }
    assert_eq!(program.call("allocate_zeros", 1 << 32, 1 << 32), 0);
    assert_eq!(heap.control().cancelled(), None);
}

#[test]
fn allocator_and_locks_hold_on_two_processors() {
    need_kernel!();
    let program = Running::new("pointers");
    let (heap, accounts) = (program.heap(), program.variable("accounts"));
    heap.control().set_fuel(1 << 23).unwrap();
    thread::scope(|scope| {
        for mark in [1, 2] {
            let program = &program;
            scope.spawn(move || {
                for _ in 0..100 {
                    assert_eq!(program.call("churn", 2000, mark), 0);
                    program.call("transfer", 1000, mark);
                }
            });
        }
        for round in 0..50_000 {
            let pointer = block(&heap, &[round, round]);
            assert_eq!(heap.read_u64(pointer + 8).unwrap(), round);
            heap.free(pointer).unwrap();
        }
    });
    assert_eq!(heap.read_u64(accounts + 24).unwrap(), 300_000);

    let held = heap.lock(accounts).unwrap();
    assert_eq!(program.call("try_lock", accounts, 0), 0);
    drop(held);
    assert_eq!(program.call("try_lock", accounts, 0), 1);
    assert!(heap.try_lock(accounts).unwrap().is_none());
}

#[test]
fn pointers_are_addresses_in_a_heap_that_is_mapped_in_place() {
    need_kernel!();
    let original = fixture("pointers");
    let guard = passing(&original).heap_address(0x2345_0000_0000);
    let program = Running::of(guard.guard(&Default::default()).unwrap().bytes);
    let map = || {
        Heap::map_in_place(
            program.loaded.map(CONTROL_MAP).unwrap(),
            program.loaded.map(HEAP_MAP).unwrap(),
        )
    };
    let heap = map().unwrap();
    let pointer = program.call("allocate", 8, 0);
    heap.write_u64(pointer, 42).unwrap();
    assert_eq!(program.call("kinds", pointer, 1), 51 + 43 + 51);
    assert_eq!(pointer >> 28, 0x2345_0000_0000 >> 28);
    let start = format!("{:x}-", 0x2345_0000_0000u64 - (128 << 10));
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(mappings.lines().any(|line| line.starts_with(&start) && line.contains("bpf-map")));
    assert!(map().is_err(), "the address is taken");
}

#[test]
fn maps_of_other_objects_are_refused() {
    need_kernel!();
    let (tree, loops) = (Running::new("red_black_tree"), Running::new("loops"));
    let map = |program: &Running, name: &str| program.loaded.map(name).unwrap().mmap().unwrap();
    let refusal = |control: &Running, heap: &Running| {
        let (control, heap) = (control.loaded.map(CONTROL_MAP), heap.loaded.map(HEAP_MAP));
        Heap::map(control.unwrap(), heap.unwrap()).unwrap_err().to_string()
    };
    assert!(refusal(&loops, &tree).contains("has no heap"));
    assert!(refusal(&Running::new("list"), &tree).contains("of the same object"));
    assert!(Control::map(tree.loaded.map(HEAP_MAP).unwrap()).is_err());
    map(&loops, CONTROL_MAP).write(0, &(0x6761_7264_0000_0002u64).to_ne_bytes()).unwrap();
    let error = Control::map(loops.loaded.map(CONTROL_MAP).unwrap()).unwrap_err();
    assert!(error.to_string().contains("version 2 of the layout"));
    assert!(tree.heap().read_u64(8).unwrap_err().to_string().contains("not in the heap"));

    // As if a loader had reused the tree's map for a skip list.
    let skip_list = Running::new("skip_list");
    map(&skip_list, HEAP_MAP).write(0, &map(&tree, HEAP_MAP).read(0, 8).unwrap()).unwrap();
    let run = skip_list.loaded.program("serve").unwrap().run(&datagram(1, &[0; 24])).unwrap();
    assert_eq!(
        (run.verdict, skip_list.control().cancelled()),
        (XDP_PASS, Some(Cancellation::ForeignHeap))
    );
    assert!(refusal(&skip_list, &tree).contains("laid out for another object"));
}

#[test]
fn a_c_program_shares_the_heap_through_the_header() {
    need_kernel!();
    let (program, folder) = (Running::new("pointers"), tempfile::tempdir().unwrap());
    let (root, binary) = (env!("CARGO_MANIFEST_DIR"), folder.path().join("attach"));
    run(&format!(
        "cc -O2 -Wall -Werror -I{root}/../../include {root}/tests/guard/attach.c -o {}",
        binary.display()
    ));
    let attach = |lock: u64| {
        let map = |name| program.loaded.map(name).unwrap().as_fd().try_clone_to_owned().unwrap();
        let status = Command::new(&binary)
            .arg(lock.to_string())
            .stdin(map(CONTROL_MAP))
            .stderr(map(HEAP_MAP))
            .status();
        assert!(status.unwrap().success());
    };
    // The first time, it finds a fresh heap.
    let unused = ADDRESS + 64;
    attach(unused);
    let heap = program.heap();
    assert_eq!(heap.read(heap.read_u64(unused + 8).unwrap(), 7).unwrap(), b"from C\0");

    let from_kernel = program.call("allocate", 100, 0);
    let shared = block(&heap, &[0, from_kernel]);
    attach(shared);
    assert_eq!(
        program.call("peek", shared + 8, 0),
        from_kernel,
        "it reuses the block that it freed"
    );
    assert_eq!(program.call("peek", from_kernel, 0).to_ne_bytes()[..7], *b"from C\0");
}

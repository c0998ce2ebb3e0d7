//! The example structures against models.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::thread;

use ebpf_opt::guard::{CONTROL_MAP, Cancellation, Guard, HEAP_MAP, Heap, OnCancel};
use ebpf_opt_verify::{isolated, testing};
use fastrand::Rng;

use crate::support::*;

const GET: u32 = 0;
const PUT: u32 = 1;
const DELETE: u32 = 2;
const DONE: u32 = 0;
const MISSING: u32 = 1;
const PORT: u16 = 7000;

pub const STORES: [&str; 4] = ["list", "hash_table", "red_black_tree", "skip_list"];
pub const OTHER_COMPILERS: [&str; 4] = [
    "red_black_tree.clang-14",
    "red_black_tree.clang-22",
    "skip_list.clang-14",
    "skip_list.clang-22",
];

/// The status and the value, or the verdict if there is no reply.
fn ask(store: &Running, operation: u32, key: u64, value: u64) -> Result<(u32, u64), u32> {
    let request = [&operation.to_ne_bytes()[..], &[9; 4], &key.to_ne_bytes(), &value.to_ne_bytes()];
    let run =
        store.loaded.program("serve").unwrap().run(&datagram(PORT, &request.concat())).unwrap();
    let status = u32::from_ne_bytes(*run.packet[46..].first_chunk().unwrap());
    if run.verdict == XDP_TX { Ok((status, word(&run.packet[58..]))) } else { Err(run.verdict) }
}

/// Runs `work` in a namespace of its own where a socket listens, as the list wants.
fn listening<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    isolated(|| UdpSocket::bind(("0.0.0.0", PORT)).map(|_socket| work()).unwrap()).unwrap()
}

/// Works on the keys that leave `residue` when halved, and returns what the store should hold of them.
fn exercise(store: &Running, name: &str, operations: usize, residue: u64) -> BTreeMap<u64, u64> {
    let (mut random, mut model) = (Rng::with_seed(7 + residue), BTreeMap::new());
    for step in 0..operations {
        // Keys that differ only in their top bits share buckets.
        let key = (random.u64(..20) << 58 | random.u64(..20) << 1) + residue;
        let (operation, value) = ([GET, PUT, PUT, DELETE][random.usize(..4)], random.u64(..));
        let expected = match operation {
            GET => model.get(&key).map_or((MISSING, value), |&found| (DONE, found)),
            PUT => (model.insert(key, value).map_or(DONE, |_| DONE), value),
            _ => (model.remove(&key).map_or(MISSING, |_| DONE), value),
        };
        assert_eq!(ask(store, operation, key, value), Ok(expected), "{name}, step {step}");
    }
    model
}

#[test]
fn kernel_rejects_each_example_as_written() {
    need_kernel!();
    for name in STORES.iter().chain(&["sketches"]) {
        let report = ebpf_opt_verify::verify(&fixture(name), &Default::default()).unwrap();
        assert!(
            matches!(report.programs[0].verdict, ebpf_opt_verify::Verdict::Rejected(_)),
            "{name}"
        );
    }
}

#[test]
fn kernel_stores_agree_with_a_model() {
    need_kernel!();
    for options in each_way() {
        for name in STORES.iter().chain(&OTHER_COMPILERS) {
            let store = Running::with(name, &options);
            let operations = if testing::in_guest() && name.contains('.') { 200 } else { 2000 };
            let model = listening(|| exercise(&store, name, operations, 0));
            if name.starts_with("red_black_tree") {
                let (root, mut found) = (store.heap().read_u64(store.variable("root")), Vec::new());
                black_height(&store.heap(), root.unwrap(), store.variable("leaf"), &mut found);
                assert_eq!(found, Vec::from_iter(model), "{name}");
            }
        }
    }
}

/// Walks the tree from user space, and checks that it is balanced.
fn black_height(heap: &Heap, node: u64, leaf: u64, found: &mut Vec<(u64, u64)>) -> usize {
    if node == leaf {
        return 0;
    }
    let field = |node: u64, index: u64| heap.read_u64(node + index * 8).unwrap();
    let is_red = |node: u64| heap.read(node + 40, 4).unwrap() != [0; 4];
    assert!(!is_red(node) || !is_red(field(node, 2)));
    let left = black_height(heap, field(node, 0), leaf, found);
    found.push((field(node, 3), field(node, 4)));
    assert_eq!(left, black_height(heap, field(node, 1), leaf, found));
    left + usize::from(!is_red(node))
}

#[test]
fn kernel_sketches_agree_with_a_model() {
    need_kernel!();
    let mix = |key: u64| key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let cell = |key: u64, row: u64| {
        let hash = mix(mix(key + row) ^ mix(key + row) >> (29 + row));
        ((row, hash >> 53), (hash >> 32 & 2) as i32 - 1)
    };
    for options in each_way() {
        let (store, mut random) = (Running::with("sketches", &options), Rng::with_seed(3));
        let mut model: BTreeMap<(u64, u64), (u32, i32)> = BTreeMap::new();
        for step in 0..3000 {
            if step % 2000 == 0 {
                model.clear();
                assert_eq!(ask(&store, DELETE, 0, 0), Ok((DONE, 0)));
                assert_eq!(ask(&store, GET, 0, 0), Ok((MISSING, 0)));
            }
            let (key, amount) = (random.u64(..1500), random.u32(..100));
            assert_eq!(ask(&store, PUT, key, amount.into()), Ok((DONE, amount.into())));
            let (mut least, mut votes) = (u32::MAX, Vec::new());
            for (place, sign) in (0..3).map(|row| cell(key, row)) {
                let (count_min, count) = model.entry(place).or_default();
                (*count_min, *count) = (*count_min + amount, *count + sign * amount as i32);
                least = least.min(*count_min);
                votes.push(sign * *count);
            }
            votes.sort_unstable();
            assert_eq!(
                ask(&store, GET, key, 0),
                Ok((DONE, (votes[1] as u64) << 32 | u64::from(least)))
            );
        }
    }
}

#[test]
fn stores_serve_two_processors_at_once() {
    need_kernel!();
    for name in &STORES[1..] {
        let store = Running::new(name);
        // A virtual processor can be descheduled while it holds the lock.
        store.control().set_fuel(1 << 23).unwrap();
        let [even, odd] = thread::scope(|scope| {
            let store = &store;
            let workers =
                [0, 1].map(|residue| scope.spawn(move || exercise(store, name, 20_000, residue)));
            workers.map(|worker| worker.join().unwrap())
        });
        for (key, value) in even.into_iter().chain(odd) {
            assert_eq!(ask(&store, GET, key, 0), Ok((DONE, value)), "{name}");
        }
    }
}

#[test]
fn kernel_cancels_a_cycle_and_stays_disabled_until_it_is_mended() {
    need_kernel!();
    let original = fixture("list");
    let guard = Guard::new(&original).fuel(5000).on_cancel(OnCancel::Drop);
    let store = Running::of(guard.guard(&Default::default()).unwrap().bytes);
    let (heap, head, lock) = (store.heap(), store.variable("head"), store.variable("lock"));
    listening(|| {
        (1..=3).for_each(|key| assert_eq!(ask(&store, PUT, key, key * 10), Ok((DONE, key * 10))));
        let first = heap.read_u64(head).unwrap();
        let last = heap.read_u64(heap.read_u64(first).unwrap()).unwrap();
        heap.write_u64(last, first).unwrap();
        assert_eq!(ask(&store, GET, 2, 0), Ok((DONE, 20)));
        assert_eq!(heap.control().cancelled(), None);

        assert_eq!(ask(&store, GET, 4, 0), Err(XDP_DROP));
        assert_eq!(heap.control().cancelled(), Some(Cancellation::OutOfFuel { line: 19 }));
        assert_eq!(ask(&store, GET, 2, 0), Err(XDP_DROP));
        assert_eq!(heap.control().cancellations(), 1);
        assert!(heap.lock(lock).unwrap_err().to_string().contains("a run was cancelled"));

        heap.write_u64(last, 0).unwrap();
        heap.write_u64(lock, 0).unwrap();
        heap.control().clear();
        assert_eq!(ask(&store, GET, 4, 0), Ok((MISSING, 0)));
        assert_eq!(ask(&store, GET, 1, 0), Ok((DONE, 10)));

        heap.reset().unwrap();
        assert_eq!(ask(&store, GET, 1, 0), Ok((MISSING, 0)));
        assert_eq!(ask(&store, PUT, 1, 5), Ok((DONE, 5)));
    });
}

#[test]
fn a_heap_that_the_first_release_filled_is_taken_over_whole() {
    need_kernel!();
    let old = Running::of(fixture("layout-1/red_black_tree"));
    let model = exercise(&old, "the first release", 500, 0);
    assert!(!old.live().state().unwrap().disabled);

    let new = Running::new("red_black_tree");
    for name in [CONTROL_MAP, HEAP_MAP] {
        let [from, to] = [&old, &new].map(|it| it.loaded.map(name).unwrap());
        to.update(&[0; 4], &from.lookup(&[0; 4]).unwrap().unwrap()).unwrap();
    }
    for (&key, &value) in &model {
        assert_eq!(ask(&new, GET, key, 0), Ok((DONE, value)));
    }
    let (root, mut found) = (new.heap().read_u64(new.variable("root")).unwrap(), Vec::new());
    black_height(&new.heap(), root, new.variable("leaf"), &mut found);
    assert_eq!(found, Vec::from_iter(model.clone()));

    // Its blocks are freed and used again, along with those that it had freed itself.
    model.keys().for_each(|&key| assert_eq!(ask(&new, DELETE, key, 0), Ok((DONE, 0))));
    let fresh_bytes = || new.live().state().unwrap().heap.unwrap().fresh_bytes;
    let before = fresh_bytes();
    assert_eq!(exercise(&new, "its successor", 500, 0), model);
    assert_eq!(fresh_bytes(), before);
}

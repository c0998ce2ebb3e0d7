//! `-O fast` against the helpers that it replaces, on real kernels.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use ebpf_ir::Object;
use ebpf_opt::{KernelVersion, Level, Options, Output, optimize};
use ebpf_opt_benches::fixture;
use ebpf_opt_verify::{self as kernel, Input, Loaded, attach, testing};

fn input(name: &str) -> Vec<u8> {
    fixture(&format!("fast/{name}.o")).unwrap()
}

fn fast(name: &str, options: Options) -> Output {
    optimize(&input(name), &options.level(Level::Fast)).unwrap()
}

/// The calls that stay, as helper and reason.
fn left(output: &Output) -> Vec<String> {
    let helpers = output.report.helper_calls.iter();
    let each = helpers.flat_map(|it| {
        it.left.iter().map(|left| format!("{} {}: {}", left.calls, it.helper, left.reason))
    });
    each.collect()
}

#[test]
fn all_calls_go_but_those_that_must_stay() {
    assert_eq!(
        left(&fast("tracer", Options::new())),
        [
            "1 bpf_map_update_elem: its flags ask for more than a copy",
            "1 bpf_probe_read_kernel: it copies too much to gain"
        ]
    );
    assert_eq!(
        left(&fast("packets", Options::new().privileged(true))),
        [
            "1 bpf_csum_diff: its sum is used unfolded, which differs between kernels",
            "1 bpf_skb_store_bytes: a direct write would make the kernel unclone every packet"
        ]
    );
}

#[test]
fn the_walk_gives_up_only_what_costs_too_much() {
    let output = fast("budget", Options::new());
    assert_eq!(
        left(&output),
        [
            "1 bpf_get_current_comm: verifying would cost too much",
            "1 bpf_get_current_uid_gid: verifying would cost too much",
            "1 bpf_probe_read_kernel: a verifier would reject the program"
        ]
    );
    assert_eq!(output.report.helper_calls.iter().map(|it| it.replaced).sum::<usize>(), 2);
}

#[test]
fn the_default_level_only_says_what_could_go() {
    let (usual, fast) =
        (optimize(&input("tracer"), &Options::new()).unwrap(), fast("tracer", Options::new()));
    let object = Object::read(&usual.bytes).unwrap();
    assert_eq!(object.btf, Object::read(&input("tracer")).unwrap().btf);
    let names = |output: &Output| {
        let mut helpers = output.report.helper_calls.iter();
        helpers
            .find(|it| it.helper == "bpf_get_current_comm")
            .map(|it| (it.replaced, it.replaceable))
    };
    assert_eq!((names(&usual), names(&fast)), (Some((0, 7)), Some((7, 0))));
}

#[test]
fn a_second_run_leaves_the_fallbacks_alone() {
    for name in ["tracer", "packets"] {
        let options = Options::new().privileged(true);
        let once = fast(name, options.clone()).bytes;
        assert!(!optimize(&once, &options.level(Level::Fast)).unwrap().report.changed, "{name}");
    }
}

#[test]
fn the_kernel_is_asked_only_for_what_is_used() {
    let imports = |options: Options| {
        let output = fast("tracer", options);
        let object = Object::read(&output.bytes).unwrap();
        assert_eq!(output.report.missing_features, []);
        object.symbol_named("bpf_rdonly_cast").map(|id| object.symbols[id].binding)
    };
    assert_eq!(
        imports(Options::new().kernel(KernelVersion::new(6, 12))),
        Some(ebpf_ir::Binding::Global)
    );
    assert_eq!(imports(Options::new().skip("kernel-reads")), None);
    assert_eq!(imports(Options::new().strict_alignment(true)), None);
    assert_eq!(imports(Options::new()), Some(ebpf_ir::Binding::Weak));
}

/// The result of a tracer, and what it leaves in `out`.
fn trace(loaded: &Loaded, name: &str, address: u64) -> (u32, Vec<u8>) {
    loaded.set_variable("out", &[0xa5; 160]).unwrap();
    let run =
        loaded.program(name).unwrap().run_with(Input::new(&[]).context(&address.to_ne_bytes()));
    (run.unwrap().verdict, loaded.variable("out").unwrap())
}

#[test]
#[ignore = "it faults on purpose"]
fn in_guest_tracers_read_the_same_at_good_and_bad_addresses() {
    let old = kernel::load(&input("tracer"), &kernel::Options::new()).unwrap();
    let pages = old.map("pages").unwrap();
    let output = fast("tracer", Options::new()).bytes;
    let new = kernel::load_sharing(&output, &kernel::Options::new(), &[pages]).unwrap();
    // The first page stays zero but for its end.
    for index in 500..1024u32 {
        let word = u64::from(index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        pages.update(&index.to_ne_bytes(), &word.to_ne_bytes()).unwrap();
    }
    let end = u64::from_ne_bytes(*trace(&old, "end_of_pages", 0).1.first_chunk().unwrap());
    let mapping = pages.mmap_at(0x7000_0000).unwrap();
    let near = |end: u64| [8192, 4100, 4096, 200, 32, 16, 12, 8, 4, 1, 0].map(|back| end - back);
    let wild = [0, 40, 0xdead_0000_0000_0100, 0xffff_ffff_ff60_0000, u64::MAX - 3];
    assert_ne!(trace(&old, "check_8", end - 4).0, 0, "the pages end there");
    for address in near(end).into_iter().chain(near(0x7000_2000)).chain(wild) {
        for name in old.programs().iter().map(|program| program.name()) {
            assert_eq!(
                trace(&new, name, address),
                trace(&old, name, address),
                "{name} at {address:#x}"
            );
        }
    }
    drop(mapping);
    for length in (0..16).rev() {
        fs::write("/proc/thread-self/comm", &b"a\x80c\x7fe\x01gh\xffjklmno"[..length]).unwrap();
        for name in ["names", "name_over_zeros"] {
            assert_eq!(trace(&new, name, 0), trace(&old, name, 0), "{name} with {length} letters");
        }
    }
}

#[test]
#[ignore = "the host's kernel takes them without privilege too"]
fn in_guest_packet_programs_do_the_same_with_and_without_privilege() {
    let old = kernel::load(&input("packets"), &kernel::Options::new()).unwrap();
    let mut random = 1u32;
    let mut byte = |_| {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        // Sums of zeros and ones are where checksums have two forms.
        [0, 0xff, (random >> 24) as u8][(random >> 16) as usize % 3]
    };
    let lengths = (14..70).chain([300, 6000]);
    let packets = lengths.flat_map(|length| {
        [vec![0; length], vec![0xff; length], (0..length).map(&mut byte).collect()]
    });
    let packets = Vec::from_iter(packets);
    for is_privileged in [true, false] {
        let output = fast("packets", Options::new().privileged(is_privileged)).bytes;
        // These subtract pointers, which takes privilege.
        let takes =
            |name: &&str| is_privileged || !(name.ends_with("fragments") || *name == "on_the_wire");
        let names =
            Vec::from_iter(old.programs().iter().map(|program| program.name()).filter(takes));
        let options = kernel::Options::new().low_capabilities(!is_privileged);
        let new =
            kernel::load(&output, &names.iter().copied().fold(options, kernel::Options::only))
                .unwrap();
        for (name, packet) in names.iter().flat_map(|name| packets.iter().map(move |it| (name, it)))
        {
            let run = |loaded: &Loaded| {
                loaded.program(name).unwrap().run(packet).ok().map(|it| (it.verdict, it.packet))
            };
            assert_eq!(run(&new), run(&old), "{name} on {packet:02x?}");
        }
    }
}

#[test]
fn cloned_and_non_linear_packets_read_the_same() {
    if !testing::has_kernel() {
        return;
    }
    let objects = [input("packets"), fast("packets", Options::new()).bytes];
    let run = || {
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let loaded = objects
            .each_ref()
            .map(|it| kernel::load(it, &kernel::Options::new().only("on_the_wire")).unwrap());
        for (loaded, priority) in loaded.iter().zip(1..) {
            attach::classic_tc(loaded.program("on_the_wire").unwrap(), "lo", priority);
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut server = listener.accept().unwrap().0;
        for length in [1, 3, 340, 342, 3000] {
            let mut payload = Vec::from_iter((0..length).map(|index| (index * 7) as u8));
            client.write_all(&payload).unwrap();
            server.read_exact(&mut payload).unwrap();
        }
        assert!(Command::new("ip").args(["link", "set", "lo", "down"]).status().unwrap().success());
        loaded.map(|it| ["digest", "runs"].map(|name| it.variable(name).unwrap()))
    };
    let [old, new] = kernel::isolated(run).unwrap();
    assert_ne!(old[1], [0; 8], "some packets are not linear");
    assert_eq!(new, old);
}

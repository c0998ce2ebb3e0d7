use ebpf_opt_verify::testing::has_kernel;
use serde_json::Value;

use crate::support::{Folder, Run};

fn udp_to(port: u16) -> Vec<u8> {
    let mut frame = vec![0; 60];
    frame[12..15].copy_from_slice(&[0x08, 0x00, 0x45]);
    frame[23] = 17;
    frame[26] = 10;
    frame[36..38].copy_from_slice(&port.to_be_bytes());
    frame
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn pcap(link_type: u32, packets: &[Vec<u8>]) -> Vec<u8> {
    let record = |packet: &Vec<u8>| {
        [words(&[0, 0, packet.len() as u32, packet.len() as u32]), packet.clone()].concat()
    };
    [
        words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, link_type]),
        packets.iter().flat_map(record).collect(),
    ]
    .concat()
}

/// The packets' lengths must be multiples of 4.
fn pcapng(packets: &[Vec<u8>]) -> Vec<u8> {
    let block = |kind, body: Vec<u8>| {
        let length = body.len() as u32 + 12;
        [words(&[kind, length]), body, words(&[length])].concat()
    };
    let mut file =
        [block(0x0a0d_0d0a, words(&[0x1a2b_3c4d, 1, !0, !0])), block(1, words(&[1, 0]))].concat();
    for packet in packets {
        file.extend(block(
            6,
            [words(&[0, 0, 0, packet.len() as u32, packet.len() as u32]), packet.clone()].concat(),
        ));
    }
    file
}

fn against(folder: &Folder, program: &str, flags: &str) -> Run {
    folder.run(format!("compare planted.o:right --with planted.o:{program} {flags}").trim())
}

fn first(run: &Run) -> Value {
    run.json()["programs"][0].take()
}

#[test]
fn two_compilers_agree_program_by_program() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["functions.o", "functions.clang-22.o"]);
    let report = folder
        .run("compare functions.o --with functions.clang-22.o --packets 50 --format json")
        .exits(0)
        .json();
    for (program, name) in
        [(&report["programs"][0], "by_protocol"), (&report["programs"][1], "by_port")]
    {
        assert_eq!(
            (&program["name"], &program["outcome"], &program["runs"]),
            (&name.into(), &"same".into(), &200.into())
        );
        assert_eq!(program["verdicts"].as_object().unwrap().len(), 2);
        assert!(program["time"]["old_ns"].is_f64() && program["time"]["new_ns"].is_f64());
    }
}

#[test]
fn generated_packets_find_each_planted_fault() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/planted.o"]);
    against(&folder, "wrong_on_hit", "").exits(1).prints(&[
        "different",
        "with the maps filled, differs in the verdict",
        "old: 1",
        "new: 0",
    ]);
    for (program, subject) in [
        ("wrong_map", "map by_port, key 35000000, from byte 0"),
        ("wrong_packet", "the packet, from byte"),
        ("wrong_variable", "variable last_port"),
    ] {
        let difference = &first(&against(&folder, program, "--format json").exits(1))["difference"];
        assert!(difference["subject"].as_str().unwrap().starts_with(subject), "{difference}");
        assert!(difference["packet"].as_str().unwrap().contains("0035"), "{difference}");
    }
}

#[test]
fn the_first_differing_packet_of_a_capture_is_named() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/planted.o"]);
    let frames: Vec<_> = (1..=100).rev().map(udp_to).collect();
    let with_header =
        |header: &[u8]| Vec::from_iter(frames.iter().map(|frame| [header, &frame[14..]].concat()));
    let mut cooked = [0; 20];
    cooked[0] = 8;
    for capture in [
        pcap(1, &frames),
        pcapng(&frames),
        pcap(101, &with_header(&[])),
        pcap(12, &with_header(&[])),
        pcap(0, &with_header(&[2, 0, 0, 0])),
        pcap(108, &with_header(&[0, 0, 0, 2])),
        pcap(276, &with_header(&cooked)),
    ] {
        folder.write("traffic", capture);
        against(&folder, "wrong_map", "--pcap traffic")
            .exits(1)
            .prints(&["packet 48 (60 bytes)", "map by_port"]);
    }
}

#[test]
fn both_sides_read_the_same_clocks_and_random_numbers() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/clocks.o"]);
    let compare = |old: &str, new: &str| {
        folder.run(&format!("compare clocks.o:{old} --with clocks.o:{new} --format json"))
    };
    for program in ["verdict", "clock", "burst", "silence", "rare", "draws", "cookie"] {
        compare(program, program).exits(0);
        let run = compare(program, &format!("{program}_wrong")).exits(1);
        assert_eq!(first(&run)["outcome"], "different", "{program}");
    }
    let chain = "clocks.o:draws clocks.o:burst clocks.o:draws";
    folder.run(&format!("fuse {chain} -o out.o")).exits(0);
    folder.run(&format!("compare {chain} --with out.o")).exits(0);
}

#[test]
fn timers_are_held_and_what_cannot_be_is_no_pass() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/unsteady.o"]);
    let compare = |name| folder.run(&format!("compare unsteady.o:{name} --with unsteady.o:{name}"));
    compare("timed").exits(0).says(&["not compared: timers"]);
    compare("by_address").exits(1).prints(&["nondeterministic"]).says(&["inconclusive"]);
}

#[test]
fn one_stray_write_to_a_huge_map_is_found() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/large_maps.o"]);
    let compare = |new| {
        folder.run(&format!("compare large_maps.o:right --with large_maps.o:{new} --packets 4"))
    };
    compare("right").exits(0);
    compare("wrong_ring").exits(1).prints(&["packet 1 ", "map ring, key 7fc3c901"]);
    compare("wrong_counters").exits(1).prints(&["packet 1 ", "map counters, key 3f0d0300"]);
    compare("wrong_flows").exits(1).prints(&["packet 1 ", "map flows, key 7fc3c901"]);
}

#[test]
fn a_program_that_the_new_object_lacks_is_no_pass() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["functions.o"]);
    folder.copy("functions.o", "new.o");
    folder.edit("new.o", |object| {
        let symbol = object.symbol_named("by_port").unwrap();
        object.symbols[symbol].name = "other".to_owned();
    });
    let compare = |new| folder.run(&format!("compare functions.o --with {new} --packets 10"));
    compare("new.o").exits(1).prints(&["same"]).says(&["error: by_port was not compared"]);
    compare("new.o:by_protocol").exits(0);
}

#[test]
fn a_new_object_that_does_not_load_fails_the_check() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/mixed_verdicts.o"]);
    let run = folder.run("compare mixed_verdicts.o:privileged --with mixed_verdicts.o:unchecked");
    run.exits(1).says(&["unchecked does not load", "mixed_verdicts.c:11"]);
}

#[test]
fn a_chain_is_run_by_its_rule() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&[
        "xdp_blocklist.o",
        "xdp_ports.o",
        "functions.o",
        "tc_rewrite.o",
        "externs.o",
    ]);
    let compare = |chain: &str| {
        folder.run(&format!("compare {chain} --with out.o --packets 200 --format json"))
    };
    for (chain, other) in [
        ("xdp_blocklist.o xdp_ports.o", "xdp_ports.o xdp_blocklist.o"),
        ("xdp_ports.o --continue-on 1=PASS,DROP", "xdp_ports.o"),
        ("xdp_ports.o xdp_ports.o --continue-on 1=PASS,DROP", "xdp_ports.o xdp_ports.o"),
        (
            "functions.o:by_port functions.o:by_protocol functions.o:by_port",
            "functions.o:by_port functions.o:by_protocol",
        ),
        ("tc_rewrite.o externs.o --hook tcx", "tc_rewrite.o externs.o --hook tc"),
    ] {
        folder.run(&format!("fuse {chain} -o out.o")).exits(0);
        let program = first(&compare(chain).exits(0));
        assert_eq!(program["not_compared"], Value::Array(Vec::new()), "{chain}");
        compare(other).exits(1);
    }
}

#[test]
fn unusable_input_is_named() {
    let folder = Folder::with(&["verify/planted.o", "core.o"]);
    let whole = pcap(1, &[udp_to(1), udp_to(2)]);
    for (capture, cause) in [
        (b"10.0.0.1 > 10.0.0.2: UDP, length 18".to_vec(), "not a pcap"),
        (pcap(1, &[]), "no packets"),
        (whole[..whole.len() - 5].to_vec(), "cut short after 1 packets"),
        (pcap(105, &[udp_to(1)]), "link type"),
    ] {
        folder.write("traffic", capture);
        against(&folder, "right", "--pcap traffic").exits(2).says(&["error: traffic: ", cause]);
    }
    against(&folder, "absent", "").exits(2).says(&["no program is called \"absent\""]);
    against(&folder, "right", "--set absent=1").exits(2).says(&["\"absent\""]);
    against(&folder, "right", "--packets 0").exits(2).says(&["from 1 to"]);
    folder
        .run("compare core.o --with core.o")
        .exits(2)
        .says(&["core.o: ", "cannot be run on packets"]);
}

#[test]
fn events_are_compared_and_maps_can_be_given() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/events.o"]);
    let against = |program: &str| {
        folder.run(&format!("compare events.o:right --packets 20 --with events.o:{program}"))
    };
    against("wrong_ring").exits(1).prints(&["event 1 of ring"]);
    against("wrong_perf").exits(1).prints(&["event 1 of perf"]);
    against("wrong_with_secret").exits(0);
    let entry = r#"[{"key":["0x88","0x77","0x66","0x55","0x44","0x33","0x22","0x11"],"value":["0xcc","0xbb","0xaa","0x99"]}]"#;
    folder.write("dump.json", format!("\u{feff}{entry}\r\n"));
    against("wrong_with_secret --map secrets=dump.json").exits(1).prints(&["the verdict"]);
    against("right --map secret=dump.json").exits(2).says(&["no original has a map"]);
    folder.write("typed.json", r#"[{"key": 1, "value": 2}]"#);
    against("right --map secrets=typed.json").exits(2).says(&["typed.json", "--json"]);
    folder.write("short.json", r#"[{"key": ["0x01"], "value": ["0x02"]}]"#);
    against("right --map secrets=short.json").exits(2).says(&["short.json", "key"]);
}

#[test]
fn attached_tracers_are_told_apart_by_their_events_and_not_by_the_clock() {
    let Some(image) = ebpf_opt_verify::testing::stock_kernels().pop() else { return };
    let folder = Folder::with(&["verify/events.o"]);
    folder.run("optimize events.o -o other.o --set mark=8").exits(0);
    let line = format!(
        "compare events.o --with other.o --format json --kernel-image {} -- true",
        image.display()
    );
    let report = folder.run(&line).exits(1).json();
    assert_eq!(
        (&report["outcome"], &report["runs"], &report["events"]),
        (&"different".into(), &1.into(), &2.into())
    );
    let subjects =
        Vec::from_iter(report["differences"].as_array().unwrap().iter().map(|it| &it["subject"]));
    assert_eq!(subjects, ["event 1 of ring, from byte 0"]);
}

//! What becomes of the members' maps, variables, programs and licences.

use ebpf_ir::{Contents, Object};
use ebpf_opt::fuse::{Chain, Member, NameKind, Report};
use ebpf_opt::{ErrorKind, Level, Options, Output, compare};
use ebpf_opt_verify::testing;

use crate::support::*;

const DROP: u32 = 1;
const PASS: u32 = 2;

fn renames(report: &Report, kind: NameKind) -> Vec<(&str, &str)> {
    let of_kind = report.merge.renames.iter().filter(|rename| rename.kind == kind);
    of_kind.map(|rename| (&*rename.from, &*rename.to)).collect()
}

fn programs(bytes: &[u8]) -> Vec<String> {
    let object = Object::read(bytes).unwrap();
    object.programs().map(|id| object.function_name(id).into_owned()).collect()
}

/// The names of the maps, sorted, each with whether it is pinned.
fn maps(bytes: &[u8]) -> Vec<(String, bool)> {
    let object = Object::read(bytes).unwrap();
    let maps = object.maps().into_iter();
    let mut maps =
        Vec::from_iter(maps.map(|m| (object.symbol_name(m.symbol).into(), m.pinning != 0)));
    maps.sort();
    maps
}

/// Changes the `max_entries` of every map that has `from`.
fn resized(bytes: &[u8], from: u32) -> Vec<u8> {
    edited(bytes, |object| {
        for ty in &mut object.btf.as_mut().unwrap().types {
            if let ebpf_ir::btf::Kind::Array { length, .. } = &mut ty.kind {
                *length += u32::from(*length == from);
            }
        }
    })
}

#[track_caller]
fn assert_same(chain: &Chain, fused: &[u8]) {
    let options = compare::Options::new().packets(200).timed_loads(0);
    let report = compare::compare_chain(chain, Member::new("out.o", fused), &options).unwrap();
    assert_eq!(report.programs[0].outcome, compare::Outcome::Same, "{report:#?}");
}

#[test]
fn the_last_verdict_of_classic_tc_is_left_to_the_kernel() {
    let bytes = assembled(&[("tc", "pipe", "r0 = 3; exit")]);
    let chain = chain_of(&bytes, &["pipe", "pipe"]);
    let output = fuse(chain.clone());
    if testing::has_kernel() {
        assert_eq!(verdict(&load(&output.bytes), "fused", &datagram(1)), 3);
        assert_same(&chain, &output.bytes);
    }
}

#[test]
fn two_of_libxdps_filters() {
    let read = |name| std::fs::read(format!("{}/xdpfilt_alw_{name}.o", libxdp_objects()));
    let (Ok(tcp), Ok(udp)) = (read("tcp"), read("udp")) else {
        return testing::skip("libxdp1 is not installed");
    };
    let chain = chain_of_files(&[&tcp, &udp]);
    let output = fuse(chain.clone());
    assert_eq!(programs(&output.bytes), ["fused"]);
    assert_eq!(
        maps(&output.bytes),
        ["filter_ports", "xdp_stats_map"].map(|map| (map.into(), true))
    );
    let slots = |bytes: &[u8]| Object::read(bytes).unwrap().slots();
    assert!(slots(&output.bytes) < slots(&tcp) + slots(&udp));
    if !testing::has_kernel() {
        return;
    }
    assert_same(&chain, &output.bytes);
    let (loaded, mut segment) = (load(&output.bytes), datagram(53));
    (segment[23], segment[46]) = (6, 0x50);
    let key = u32::from(53u16.to_be()).to_ne_bytes();
    for (tcp_or_udp, verdicts) in [(4u64, [DROP, PASS]), (8, [PASS, DROP])] {
        let destination = 2;
        let ports = loaded.map("filter_ports").unwrap();
        ports.update(&key, &(tcp_or_udp | destination).to_ne_bytes()).unwrap();
        assert_eq!(
            [&segment, &datagram(53)].map(|packet| verdict(&loaded, "fused", packet)),
            verdicts
        );
    }
}

#[test]
fn a_map_that_is_pinned_by_name_becomes_one() {
    let (blocklist, ports) = (fixture("xdp_blocklist.o"), fixture("xdp_ports.o"));
    let output = fuse(chain_of_files(&[&blocklist, &ports]));
    let names = Vec::from_iter(maps(&output.bytes).into_iter().map(|map| map.0));
    assert_eq!(names, ["blocked_ipv4", "blocked_ipv6", "blocked_ports", "verdict_counts"]);
    assert_eq!(output.report.merge.shared, ["verdict_counts"]);
    assert_eq!(output.report.merge.renames, []);

    let larger = resized(&ports, 5);
    let parts = ["verdict_counts is pinned by name", "1.o", "max_entries is 6, not 5"];
    assert_eq!(assert_refused(chain_of_files(&[&blocklist, &larger]), &parts).input(), Some(1));
}

#[test]
fn stock_a_repeated_program_gets_its_own_maps_and_variables() {
    let ports = fixture("xdp_ports.o");
    let output = fuse(Chain::new([Member::new("ports.o", &ports); 2]));
    let new_names = |kind| Vec::from_iter(renames(&output.report, kind).into_iter().map(|r| r.1));
    assert_eq!(
        new_names(NameKind::Map),
        ["port_filter_1_blocked_ports", "port_filter_2_blocked_ports"]
    );
    assert_eq!(
        new_names(NameKind::Variable),
        ["port_filter_1_closed_port", "port_filter_2_closed_port"]
    );
    if testing::has_kernel() {
        let options = ebpf_opt_verify::Options::new().set("port_filter_2_closed_port", 80);
        let loaded = ebpf_opt_verify::load(&output.bytes, &options).unwrap();
        loaded
            .map("port_filter_2_blocked_ports")
            .unwrap()
            .update(&443u16.to_ne_bytes(), &[0; 14])
            .unwrap();
        let verdicts = [23, 80, 443, 22].map(|port| verdict(&loaded, "fused", &datagram(port)));
        assert_eq!(verdicts, [DROP, DROP, DROP, PASS]);
        assert!(loaded.map("port_filter_1_blocked_ports").unwrap().entries().unwrap().is_empty());
    }
}

#[test]
fn a_variable_is_not_frozen_with_the_optimizer_off() {
    let ports = fixture("xdp_ports.o");
    let options = Options::new().level(Level::Off).set("closed_port", 80);
    let error = chain_of_files(&[&ports, &ports]).share("closed_port").fuse(&options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
    assert!(error.to_string().contains("closed_port"), "{error}");
}

#[test]
fn share_joins_what_agrees() {
    let ports = fixture("xdp_ports.o");
    let output =
        fuse(chain_of_files(&[&ports, &ports]).share("blocked_ports").share("closed_port"));
    assert_eq!(output.report.merge.shared, ["blocked_ports", "closed_port", "verdict_counts"]);
    assert_eq!(output.report.merge.renames, []);
    let both_ways = fuse(chain_of_files(&[&ports, &ports]).share(".rodata").share("closed_port"));
    assert_eq!(both_ways.report.merge.shared, ["closed_port", "verdict_counts"]);

    let larger = resized(&ports, 1024);
    let chain = chain_of_files(&[&ports, &larger]);
    assert_eq!(
        assert_refused(
            chain.clone().share("blocked_ports"),
            &["max_entries is 1025", "keep them apart"],
        )
        .remedy(),
        Some(&ebpf_opt::Remedy::LeaveOutSharing)
    );
    let error = assert_refused(chain.share("ports"), &["no map or variable", "blocked_ports"]);
    assert_eq!(error.kind(), ErrorKind::Usage);
}

#[test]
fn programs_of_one_file_go_on_sharing() {
    for file in ["functions.o", "functions.clang-14.o", "functions.clang-22.o"] {
        let bytes = fixture(file);
        let chain =
            chain_of(&bytes, &["by_protocol", "by_port"]).continue_on("1", ["PASS", "DROP"]);
        let output = fuse(chain.clone());
        assert_eq!(output.report.merge.renames, []);
        if testing::has_kernel() {
            assert_same(&chain, &output.bytes);
            let loaded = load(&output.bytes);
            verdict(&loaded, "fused", &datagram(1));
            assert_eq!(loaded.variable("seen").unwrap(), [1u64.to_ne_bytes(); 2].concat());
        }
    }
}

#[test]
fn stock_copies_of_a_file_keep_their_data_and_functions_apart() {
    let bytes = fixture("functions.o");
    let members = ["a.o", "b.o"].map(|name| Member::new(name, &bytes).program("by_protocol"));
    let output = fuse(Chain::new(members).continue_on("1", ["PASS", "DROP"]));
    assert!(renames(&output.report, NameKind::Function).contains(&("score_of", "b_score_of")));
    if testing::has_kernel() {
        let loaded = load(&output.bytes);
        loaded.set_variable("b_scale", &1000u32.to_ne_bytes()).unwrap();
        assert_eq!(verdict(&loaded, "fused", &datagram(1)), DROP);
        let score = |name| u64::from_ne_bytes(loaded.variable(name).unwrap().try_into().unwrap());
        assert_eq!([score("a_last_score"), score("b_last_score")], [4 * 7, 4 * 1000]);
    }
}

#[test]
fn programs_are_dropped_unless_an_array_needs_them() {
    let (functions, tail_calls) = (fixture("functions.o"), fixture("tail_calls.o"));
    let chain = Chain::new([
        Member::new("tail_calls.o", &tail_calls).program("dispatch"),
        Member::new("functions.o", &functions).program("by_port"),
    ]);
    let output = fuse(chain.clone().name("ingress"));
    assert_eq!(programs(&output.bytes), ["ingress", "on_ipv4", "on_ipv6"]);
    assert_eq!(output.report.merge.dropped_programs, ["by_protocol"]);
    let kept = chain.fuse(&Options::new().keep("by_protocol")).unwrap();
    assert!(programs(&kept.bytes).contains(&"by_protocol".to_owned()));
}

#[test]
fn licences() {
    let with = |text: &str| {
        edited(&assembled(&[("xdp", "pass", "r0 = 2; exit")]), |object| {
            let (section, bytes) = (object.section_named("license").unwrap(), format!("{text}\0"));
            object.sections[section].contents =
                Contents::Data { bytes: bytes.into(), relocs: vec![] };
        })
    };
    let license = |chain: Chain| {
        let object = Object::read(&fuse(chain).bytes).unwrap();
        object.sections[object.section_named("license").unwrap()].bytes().to_vec()
    };
    let [mit, bsd, own] = ["Dual MIT/GPL", "Dual BSD/GPL", "Proprietary"].map(with);
    assert_eq!(license(chain_of_files(&[&mit, &mit])), b"Dual MIT/GPL\0");
    assert_eq!(license(chain_of_files(&[&own, &own])), b"Proprietary\0");
    assert_eq!(license(chain_of_files(&[&mit, &bsd, &mit])), b"GPL\0");
    assert_eq!(license(chain_of_files(&[&mit, &own]).license("Mine")), b"Mine\0");
    assert_eq!(
        assert_refused(chain_of_files(&[&mit, &own]), &["Proprietary", "Dual MIT/GPL"]).remedy(),
        Some(&ebpf_opt::Remedy::ChooseLicense)
    );
}

#[test]
fn stock_externs_callbacks_and_objects_without_btf() {
    let bare = edited(&assembled(&[("tc", "bare", "r0 = -1; exit")]), |object| {
        object.sections.remove(object.section_named(".maps").unwrap());
        object.btf = None;
    });
    let [externs, callbacks, core] = ["externs.o", "callbacks.o", "core.o"].map(fixture);
    let outputs = [
        chain_of_files(&[&bare, &externs, &externs]).continue_on("2", ["OK"]),
        chain_of_files(&[&callbacks, &callbacks]),
        chain_of_files(&[&core, &core]),
    ]
    .map(fuse);
    if testing::has_kernel() {
        let loaded = outputs.map(|output| load(&output.bytes));
        assert_eq!(verdict(&loaded[0], "fused", &datagram(1)), 0);
        let [first, second] =
            ["_2_ticks", "_3_ticks"].map(|name| loaded[0].variable(name).unwrap());
        assert!(first == second && first != [0; 8]);
    }
}

#[test]
fn byte_orders() {
    let (little, big) = (fixture("packed.o"), fixture("packed.big-endian.o"));
    let output = fuse(chain_of_files(&[&big, &big]));
    assert_eq!(Object::read(&output.bytes).unwrap().endian, ebpf_ir::Endian::Big);
    assert_refused(chain_of_files(&[&little, &big]), &["byte order", "1.o"]);
}

#[test]
fn the_output_is_always_the_same() {
    let bytes = fixture("functions.o");
    let output = || fuse(chain_of(&bytes, &["by_port", "by_protocol", "by_port"]));
    assert!(output().bytes == output().bytes && output().report == output().report);
}

#[test]
fn names_that_loaders_and_the_kernel_go_by() {
    let [one, two] = ["chains/namesakes_1.o", "chains/namesakes_2.o"].map(fixture);
    let Output { bytes, report, .. } = fuse(chain_of_files(&[&one, &two]));
    assert_eq!(
        renames(&report, NameKind::Section),
        [(".bss", ".data._1.bss"), (".bss", ".data._2.bss")]
    );
    assert_eq!(renames(&report, NameKind::Type), [("task_struct___mine", "task_struct___mine_2")]);
    assert_eq!(maps(&bytes), [("__bpf_usdt_specs".into(), false)]);
    if testing::has_kernel() {
        assert_eq!(verdict(&load(&bytes), "fused", &datagram(1)), PASS);
    }
    let [one, two] = ["chains/nodes_1.o", "chains/nodes_2.o"].map(fixture);
    assert_refused(chain_of_files(&[&one, &two]), &["struct node", "rename one"]);
}

//! `fuse` and `inline`: their reports, and bad input.

use ebpf_ir::{Binding, Object, Section, text};
use serde_json::json;

use crate::support::Folder;

fn folder() -> Folder {
    Folder::with(&["xdp_blocklist.o", "xdp_ports.o", "functions.o", "tc_rewrite.o", "tail_calls.o"])
}

#[test]
fn the_report_names_the_rule_and_what_changed_its_name() {
    let folder = folder();
    let line = "fuse xdp_ports.o ./xdp_ports.o xdp_blocklist.o -o out.o";
    let run = folder.run(line).exits(0).prints(&[
        "Fused into fused, in section xdp, by the xdp rule",
        "port_filter_2_blocked_ports",
        "Shared: verdict_counts\n",
    ]);
    assert!(!run.stdout.contains('\\'), "{}", run.stdout);
    let report = folder.run(&format!("{line} --format json --by-priority")).exits(0).json();
    assert_eq!(report["members"][0]["program"], "blocklist");
    let rename = json!({"input": 1, "file": "xdp_ports.o", "kind": "map", "from": "blocked_ports", "to": "port_filter_2_blocked_ports"});
    assert!(report["renames"].as_array().unwrap().contains(&rename), "{report}");
}

#[test]
fn flags_settle_what_is_refused() {
    let folder = folder();
    let line = "fuse xdp_ports.o xdp_ports.o -o out.o --rename";
    folder.run(&format!("{line} 2:blocked_ports=more_ports")).exits(0).prints(&["more_ports"]);
    folder.run(&format!("{line} blocked_ports=x")).exits(2).says(&["balancer.o:stats=lb_stats"]);

    let line = "fuse tail_calls.o:dispatch tail_calls.o:dispatch --share handlers -o out.o";
    folder.run(line).exits(2).says(&["33 tail calls", "--share-tail-calls"]);
    folder.run(&format!("{line} --share-tail-calls")).exits(0).says(&["budget of 33"]);
    folder.run(&format!("{line} --closed handlers")).exits(0);
}

#[test]
fn a_path_may_have_a_colon() {
    let folder = folder();
    folder.write("v1:2.o", folder.read("functions.o"));
    folder.run("fuse v1:2.o:by_port -o out.o").exits(0);
    folder
        .run("fuse v1:2.o:uprobe/sh:main -o out.o")
        .exits(2)
        .says(&["v1:2.o: no program is called"]);
    for member in ["v1:3.o", "v1:3.o:by_port"] {
        folder.run(&format!("fuse {member} -o out.o")).exits(2).says(&["v1:3.o: cannot read it"]);
    }
}

#[test]
fn bad_input_names_the_file_and_leaves_the_output_alone() {
    let folder = folder();
    let good = folder.read("xdp_ports.o");
    folder.write("text.o", "int main() {}\n");
    folder.write("short.o", &good[..good.len() / 2]);
    folder.write("x86.o", [&good[..18], &[62, 0], &good[20..]].concat());
    folder.shell("llvm-strip --strip-all xdp_ports.o -o stripped.o").exits(0);
    folder.write("out.o", "precious");
    for (member, cause) in [
        ("missing.o", "No such file"),
        ("text.o", "ELF"),
        ("short.o", "cut short"),
        ("x86.o", "machine"),
        ("stripped.o", "symbol"),
        ("tc_rewrite.o", "different types"),
        ("functions.o", "choose one of by_protocol, by_port (write FILE:PROG)"),
        ("functions.o:by_colour", "it has by_protocol, by_port"),
    ] {
        let file = member.split(':').next().unwrap();
        let run = folder.run(&format!("fuse xdp_blocklist.o {member} -o out.o"));
        let run = run.exits(2).says(&[&format!("error: {file}"), cause]);
        assert_eq!((run.stderr.lines().count(), &*run.stdout), (1, ""), "{}", run.stderr);
        assert_eq!(folder.read("out.o"), b"precious");
    }
    folder
        .run("inline tail_calls.o -o out.o --slot handlers:2=text.o:main")
        .exits(2)
        .says(&["text.o"]);
    folder
        .run("inline tail_calls.o -o out.o --slot handlers=on_ipv4")
        .exits(2)
        .says(&["stages:2=parse"]);
    assert_eq!(folder.read("out.o"), b"precious");
}

#[test]
fn an_unreachable_member_is_a_warning() {
    let folder = Folder::with(&["chains/hazards.o"]);
    let line = "fuse hazards.o:vendor_0 hazards.o:classic_0 --hook tcx -o out.o";
    folder
        .run(line)
        .exits(0)
        .says(&["warning: classic_0 is unreachable", "--continue-on vendor_0="]);
    assert!(
        !folder
            .run(&format!("{line} --continue-on vendor_0=OK"))
            .exits(0)
            .stderr
            .contains("unreachable")
    );
}

#[test]
fn inlining_says_that_slots_are_frozen() {
    let (folder, frozen) = (folder(), "can no longer be changed at run time");
    folder.run("inline --help").exits(0).prints(&[frozen]);
    let line = "inline tail_calls.o -o out.o --slot handlers:2=xdp_ports.o:port_filter";
    folder.run(line).exits(0).prints(&[frozen, "on_ipv6", "port_filter"]);
    let report = folder.run(&format!("{line} --format json")).exits(0).json();
    let slot = json!({"map": "handlers", "index": 2, "program": "port_filter"});
    assert_eq!(report["tail_calls"]["frozen_slots"][2], slot);
    let line = "fuse tail_calls.o:dispatch xdp_ports.o -o out.o";
    folder.run(line).exits(0).prints(&["subprogram: it makes a tail call"]);
    assert!(
        !folder
            .run(&format!("{line} --inline-tail-calls --closed handlers"))
            .exits(0)
            .prints(&[frozen])
            .stdout
            .contains("subprogram")
    );
}

#[test]
fn a_placeholder_stays_and_is_never_needed_for_joining() {
    let (folder, mut object) = (Folder::new(), Object::default());
    let section = object.sections.push(Section::code("xdp"));
    let code = text::assemble("r0 = 0x5eed0000\n r0 >>= 29\n exit").unwrap();
    object.add_function("patched", Binding::Global, section, code);
    folder.write("in.o", object.write().unwrap());
    let places = || {
        let object = Object::read(&folder.read("out.o")).unwrap();
        object
            .functions
            .values()
            .map(|it| it.code.slots_holding(&[0x5eed_0000]).len())
            .sum::<usize>()
    };
    folder.run("optimize in.o -o out.o").exits(0);
    assert_eq!(places(), 0);
    folder.run("optimize in.o -o out.o --placeholder 0x5eed0000").exits(0);
    assert_eq!(places(), 1);
    let line = "fuse in.o in.o -o out.o --placeholder";
    folder.run(&format!("{line} 0x5eed0000")).exits(0);
    assert_eq!(places(), 2);
    // The chain goes on after `XDP_PASS`.
    folder.run(&format!("{line} 2")).exits(2).says(&["needs the number 0x2"]);
}

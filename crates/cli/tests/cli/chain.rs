//! Operating a fused chain: its section, its members' state, and what `chain` refuses.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use ebpf_ir::Object;
use ebpf_ir::btf::Kind;
use ebpf_opt_verify::{Options, load, load_sharing, testing};

use crate::support::Folder;

#[test]
fn the_section_can_be_chosen() {
    let folder = Folder::with(&["xdp_blocklist.o", "xdp_ports.o"]);
    let fuse = "fuse xdp_blocklist.o xdp_ports.o -o out.o";
    folder.run(fuse).exits(0);
    let usual = folder.run("dump out.o").stdout;
    folder.run(&format!("{fuse} --section xdp_prog")).exits(0).prints(&["in section xdp_prog"]);
    assert_eq!(folder.run("dump out.o").stdout, usual.replace("section xdp,", "section xdp_prog,"));
    for (name, cause) in [
        ("tc", "another type"),
        ("xdp.frags", "otherwise"),
        ("xdp/devmap", "otherwise"),
        ("license", "data"),
        ("maps", "data"),
        (".text", "dot"),
    ] {
        folder.run(&format!("{fuse} --section {name}")).exits(2).says(&[cause]);
    }
}

#[test]
fn a_members_variables_outlast_a_change_of_another() {
    let folder = Folder::new();
    folder.copy("xdp_blocklist.o", "first.o");
    folder.copy("xdp_ports.o", "second.o");
    let add = |file: &str, name: &str| {
        folder.edit(file, |object: &mut Object| {
            let long = Kind::Int { size: 8, encoding: 64 };
            let long = object.btf.as_mut().unwrap().add_type("unsigned long", long);
            object.add_variable(".data", name, long, &[0; 8]).unwrap();
        });
    };
    add("first.o", "old");
    add("second.o", "state");
    let fuse = "fuse first.o second.o --separate-variables -o";
    folder.run(&format!("{fuse} before.o")).exits(0).prints(&[".data.second"]);
    add("first.o", "new");
    folder.run(&format!("{fuse} after.o")).exits(0);
    if !testing::has_kernel() {
        return;
    }
    let before = load(&folder.read("before.o"), &Options::new()).unwrap();
    before.set_variable("state", &[7; 8]).unwrap();
    let kept = before.map(".data.second").unwrap();
    let after = load_sharing(&folder.read("after.o"), &Options::new(), &[kept]).unwrap();
    assert_eq!(after.variable("state").unwrap(), [7; 8]);
}

/// A skeleton spells each dot of a section's name as `_`.
#[test]
fn sections_of_members_stay_apart_in_a_skeleton() {
    let folder = Folder::new();
    for (file, section) in [("x.o", ".bss"), ("x_bss.o", ".data")] {
        folder.copy("packed.o", file);
        folder.edit(file, |object: &mut Object| {
            let long = Kind::Int { size: 8, encoding: 64 };
            let long = object.btf.as_mut().unwrap().add_type("unsigned long", long);
            object.add_variable(section, "state", long, &[0; 8]).unwrap();
        });
    }
    folder.run("fuse x.o x_bss.o --separate-variables -o out.o").exits(0);
    let object = Object::read(&folder.read("out.o")).unwrap();
    let sections = object.sections.values().filter(|section| section.name.starts_with(".data"));
    let fields = Vec::from_iter(sections.map(|section| section.name.replace('.', "_")));
    assert!(matches!(&fields[..], [first, second] if first != second), "{fields:?}");
}

#[test]
fn a_chain_with_controls_takes_no_second_set() {
    let folder = Folder::with(&["xdp_blocklist.o", "xdp_ports.o"]);
    folder.run("fuse xdp_blocklist.o -o inner.o --counters").exits(0);
    folder.run("fuse inner.o xdp_ports.o -o out.o --switches").exits(2).says(&["give its members"]);
}

#[test]
fn a_chain_without_switches_is_read_and_cannot_be_switched() {
    if !testing::has_kernel() {
        return;
    }
    let folder = Folder::with(&["xdp_blocklist.o", "xdp_ports.o"]);
    folder.run("fuse xdp_blocklist.o xdp_ports.o -o out.o --counters").exits(0);
    let loaded = load(&folder.read("out.o"), &Options::new()).unwrap();
    let program = loaded.program("fused").unwrap();
    program.run(&[0; 64]).unwrap();
    let info =
        fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd())).unwrap();
    let id = info.lines().find_map(|line| line.strip_prefix("prog_id:")).unwrap().trim();
    let report = folder.run(&format!("chain show {id} --format json")).exits(0).json();
    assert_eq!(report["members"][1]["verdicts"], serde_json::json!({"XDP_PASS": 1}));
    folder.run(&format!("chain off {id} 1")).exits(2).says(&["without switches"]);
}

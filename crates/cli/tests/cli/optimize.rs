use ebpf_ir::{Object, RawInsn};
use serde_json::Value;

use crate::support::Folder;

const EXIT: [u8; 8] = [0x95, 0, 0, 0, 0, 0, 0, 0];

fn report(folder: &Folder, line: &str) -> Value {
    folder.run(&format!("{line} --format json")).exits(0).json()["objects"][0].take()
}

fn slots(folder: &Folder, name: &str) -> usize {
    Object::read(&folder.read(name)).unwrap().slots()
}

#[test]
fn reports_the_slots_that_the_files_have() {
    let folder = Folder::with(&["functions.o"]);
    let report = report(&folder, "optimize functions.o -o out.o");
    let (before, after) = (slots(&folder, "functions.o"), slots(&folder, "out.o"));
    assert!(after != before);
    assert_eq!([&report["slots_before"], &report["slots_after"]], [before, after]);
    let saved = report["passes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|pass| pass["slots_saved"].as_i64().unwrap());
    assert_eq!(saved.sum::<i64>(), before as i64 - after as i64);
    for (file, figure) in [("functions.o", "slots_before"), ("out.o", "slots_after")] {
        let stats = self::report(&folder, &format!("stats {file}"));
        assert_eq!(report["programs"][1][figure], stats["programs"][1]["slots"]);
    }
    let pass = report["passes"][0]["name"].as_str().unwrap();
    folder.run("optimize functions.o -o out.o").exits(0).prints(&[
        "by_protocol",
        "by_port",
        pass,
        &after.to_string(),
    ]);
}

#[test]
fn output_is_the_input_when_nothing_changes() {
    let folder = Folder::with(&["functions.dwarf.o"]);
    let run = folder.run("optimize functions.dwarf.o -o out.o --max-rewrites 0").exits(0);
    assert_eq!(run.prints(&["copy of the input"]).stderr, "");
    assert!(folder.read("out.o") == folder.read("functions.dwarf.o"));
}

#[test]
fn says_that_dwarf_was_dropped() {
    let folder = Folder::with(&["functions.dwarf.o", "functions.o"]);
    folder.run("optimize functions.dwarf.o -o out.o").exits(0).says(&["DWARF was dropped"]);
    assert_eq!(folder.run("optimize functions.o -o out.o").exits(0).stderr, "");
}

#[test]
fn says_what_it_kept() {
    let folder = Folder::with(&["packed.o"]);
    let unknown = RawInsn { opcode: 0xff, ..RawInsn::default() };
    folder.edit("packed.o", |object| {
        object.functions.iter_mut().for_each(|(_, f)| f.code.slots[0].raw = unknown)
    });
    folder
        .run("optimize packed.o -o out.o")
        .exits(0)
        .says(&["packed.o: reflect was kept as it was", "0xff"]);
    assert!(folder.read("out.o") == folder.read("packed.o"));
}

#[test]
fn passes_can_be_chosen_and_skipped() {
    let folder = Folder::with(&["packed.o"]);
    let fired = |flags: &str| {
        let report = report(&folder, &format!("optimize packed.o -o out.o {flags}"));
        Vec::from_iter(
            report["passes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|pass| pass["name"].as_str().unwrap().to_owned()),
        )
    };
    let all = fired("-O size");
    folder.run("passes").exits(0).prints(&Vec::from_iter(all.iter().map(String::as_str)));
    assert!(!fired(&format!("--skip {}", all[0])).contains(&all[0]));
    assert!(fired(&format!("--passes {}", all[0])).iter().all(|pass| *pass == all[0]));
}

#[test]
fn several_inputs_come_out_as_each_would_alone() {
    let folder = Folder::with(&["packed.o", "xdp_ports.o"]);
    // Only one of them has the variable.
    folder.run("optimize packed.o xdp_ports.o --out-dir new/dist --set closed_port=0x35").exits(0);
    folder.run("optimize packed.o -o packed.o").exits(0);
    folder.run("optimize xdp_ports.o -o default.o").exits(0);
    folder.run("optimize xdp_ports.o -o xdp_ports.o --set closed_port=53").exits(0);
    assert!(folder.read("new/dist/packed.o") == folder.read("packed.o"));
    assert!(folder.read("new/dist/xdp_ports.o") == folder.read("xdp_ports.o"));
    assert!(slots(&folder, "xdp_ports.o") < slots(&folder, "default.o"));
}

#[test]
fn bare_bytecode() {
    let folder = Folder::new();
    let (set_r1, copy_to_r0) = ([0xb7, 0x01, 0, 0, 2, 0, 0, 0], [0xbf, 0x10, 0, 0, 0, 0, 0, 0]);
    folder.write("in.bin", [set_r1, copy_to_r0, EXIT].as_flattened());
    folder.run("optimize --raw --type xdp in.bin -o out.bin").exits(0).prints(&["raw"]);
    // r0 = 2, in either width.
    assert_eq!(folder.read("out.bin")[1..], [&[0, 0, 0, 2, 0, 0, 0][..], &EXIT].concat());
}

#[test]
fn output_survives_stripping() {
    let folder = Folder::with(&["functions.dwarf.o"]);
    folder.run("optimize functions.dwarf.o -o out.o").exits(0);
    folder.shell("llvm-strip -g out.o -o stripped.o").exits(0);
    assert_eq!(folder.run("dump stripped.o").exits(0).stdout, folder.run("dump out.o").stdout);
}

#[test]
fn a_compilers_table_of_stack_sizes_is_dropped() {
    let folder = Folder::new();
    let source = r#".section xdp,"ax"
        .globl pass; .type pass,@function
        pass: r1 = 2; r0 = r1; exit
        .size pass, . - pass
        .section .stack_sizes,"o",@progbits,xdp
        .quad pass; .byte 0"#;
    folder.write("in.s", source.replace("; ", "\n") + "\n");
    folder.shell("llvm-mc -triple bpfel -filetype obj in.s -o in.o").exits(0);
    folder.run("optimize in.o -o out.o").exits(0);
    let output = Object::read(&folder.read("out.o")).unwrap();
    assert_eq!((output.slots(), output.section_named(".stack_sizes")), (2, None));
}

#[test]
fn an_output_says_what_made_it_and_is_reproducible() {
    let folder = Folder::with(&["packed.o"]);
    folder.copy("packed.o", "elsewhere/other.o");
    folder.run("optimize packed.o -o a.o -Os --skip hoist --privileged").exits(0);
    folder.run("optimize elsewhere/other.o -o b.o --privileged --skip hoist -O size").exits(0);
    assert!(folder.read("a.o") == folder.read("b.o"));
    let report = folder.run("stats a.o packed.o --format json").exits(0).json();
    let made_by = |position: usize| report["objects"][position]["made_by"].clone();
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        made_by(0)[0],
        format!("ebpf-opt {version} level=size kernel=6.1 privileged skip=hoist")
    );
    assert_eq!(made_by(1), serde_json::json!([]));
}

//! Objects and arguments as users have them.

use ebpf_ir::{DataTarget, Object, Section};
use serde_json::Value;

use crate::support::{Folder, Run};

fn report(run: Run) -> Value {
    run.exits(0).json()["objects"][0].take()
}

#[test]
fn an_output_that_is_a_folder_takes_the_file() {
    let folder = Folder::with(&["packed.o", "xdp_ports.o", "tail_calls.o"]);
    folder.write("allow.txt", "1\n6 0 0 2147418112\n");
    for (line, written) in [
        ("optimize packed.o xdp_ports.o -o dist/", "dist/xdp_ports.o"),
        ("optimize tail_calls.o -o dist", "dist/tail_calls.o"),
        ("optimize packed.o -o dot/.", "dot/packed.o"),
        ("fuse packed.o xdp_ports.o -o a/b/", "a/b/fused.o"),
        ("fuse packed.o xdp_ports.o -o a/ --name edge", "a/edge.o"),
        ("inline tail_calls.o -o inlined/", "inlined/tail_calls.o"),
        ("guard packed.o -o guarded/", "guarded/packed.o"),
        ("seccomp fuse allow.txt -o filters/", "filters/fused.bpf"),
    ] {
        folder.run(line).exits(0);
        assert!(folder.path(written).is_file(), "{line}");
    }
    folder.run("check packed.o --baseline new/ --update").exits(2).says(&["names a folder"]);
    assert!(!folder.path("new").exists());
}

#[test]
fn other_spellings_mean_the_same() {
    let folder = Folder::with(&["functions.o"]);
    let result = |flags: &str| {
        let run = folder.shell(&format!("\"$0\" optimize functions.o -o out.o {flags}")).exits(0);
        (run.stdout, folder.read("out.o"))
    };
    for (plain, others) in [
        ("-O size", &["-Os", "-Oz", "-O Size"][..]),
        ("", &["-O1", "-O2", "-O3", "-O SPEED"]),
        ("--format json", &["--format JSON", "--format=Json"]),
        ("--kernel 6.8", &["--kernel v6.8", "--kernel linux-6.8.y", "--kernel 6.8.0-45-generic"]),
        (
            "--passes dead-code,copies",
            &[
                "--passes 'dead-code, copies'",
                "--passes dead-code, copies",
                "--passes=' Dead_Code copies,'",
            ],
        ),
    ] {
        let expected = result(plain);
        others.iter().for_each(|flags| assert!(result(flags) == expected, "{flags}"));
    }
    assert!(result("-O0").1 == folder.read("functions.o"));
    folder.write("code.bin", [[0xb7, 0, 0, 0, 2, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]].concat());
    for name in ["XDP", "Sched-Cls", "BPF_PROG_TYPE_SCHED_CLS"] {
        folder.run(&format!("optimize --raw --type {name} code.bin -o out.bin")).exits(0);
    }
    folder.run("check functions.o --baseline b.json --update").exits(0);
    let check =
        "\"$0\" check functions.o --baseline b.json --budget 'Stack_Depth = 512, SLOTS = 1'";
    folder.shell(check).exits(1);
}

#[test]
fn kernels_that_do_not_exist_are_refused() {
    let folder = Folder::with(&["packed.o"]);
    for version in ["61.0", "6.20", "6.112", "5.20", "2.6", "0.0"] {
        let line = format!("optimize packed.o -o out.o --kernel {version}");
        folder.run(&line).exits(2).says(&[&format!("there is no Linux {version}")]);
    }
    folder.run("optimize packed.o -o out.o --kernel 6").exits(2).says(&["as in 6.1"]);
}

#[test]
fn line_tables_alone_are_read_as_no_btf() {
    let folder = Folder::with(&["input/line_tables.o", "xdp_ports.o"]);
    let report = report(folder.run("optimize line_tables.o -o out.o --format json"));
    assert!(report["slots_after"].as_u64() < report["slots_before"].as_u64());
    assert_eq!(Object::read(&folder.read("out.o")).unwrap().btf, None);
    folder.run("fuse line_tables.o:calls_table xdp_ports.o -o fused.o").exits(0);
    assert!(!Object::read(&folder.read("fused.o")).unwrap().maps().is_empty());
}

/// The function and slot of each entry of each jump table.
fn jump_targets(folder: &Folder, file: &str) -> Vec<(String, u32)> {
    let object = Object::read(&folder.read(file)).unwrap();
    let tables = object.section_named(Section::JUMP_TABLES);
    let entries = tables.iter().flat_map(|&id| object.sections[id].relocs());
    let target = |entry: &ebpf_ir::DataReloc| match entry.target {
        DataTarget::Slot { function, slot } => (object.function_name(function).into_owned(), slot),
        other => panic!("{other:?}"),
    };
    entries.map(target).collect()
}

#[test]
fn jump_tables_move_with_their_functions() {
    let folder = Folder::with(&["input/jump_tables.o"]);
    let report = report(folder.run("optimize jump_tables.o -o out.o --format json"));
    let kept = report["kept"].as_array().unwrap().iter().map(|function| &function["name"]);
    assert_eq!(Vec::from_iter(kept), ["choose", "with_table"]);
    for program in report["programs"].as_array().unwrap() {
        let shrank = program["slots_after"].as_u64() < program["slots_before"].as_u64();
        assert_eq!(shrank, program["name"] != "with_table", "{program}");
    }
    let before = jump_targets(&folder, "jump_tables.o");
    assert_eq!((before.len(), jump_targets(&folder, "out.o")), (30, before.clone()));

    folder.run("fuse jump_tables.o:other_section jump_tables.o:other_section -o out.o").exits(0);
    assert_eq!(jump_targets(&folder, "out.o"), []);
    folder.run("fuse jump_tables.o:same_section jump_tables.o:calls_table -o out.o").exits(0);
    let (of_program, of_choose) = before.split_at(15);
    assert_eq!(jump_targets(&folder, "out.o"), of_choose);
    folder.run("fuse jump_tables.o:with_table jump_tables.o:same_section -o out.o").exits(0);
    let of_member = of_program.iter().map(|entry| ("with_table_member".to_owned(), entry.1));
    assert_eq!(jump_targets(&folder, "out.o"), Vec::from_iter(of_member));
    assert_eq!(Object::read(&folder.read("out.o")).unwrap().programs().count(), 1);
}

#[test]
fn a_function_without_an_exit_is_named_and_holds_back_no_other() {
    let folder = Folder::with(&["functions.o"]);
    folder.edit("functions.o", |object| {
        let id = object.function_named("by_protocol").unwrap();
        let slots = &mut object.functions[id].code.slots;
        slots.push(ebpf_ir::text::assemble("r0 = 0\nexit").unwrap().slots[0]);
    });
    let run = folder.run("optimize functions.o -o out.o").exits(0);
    let run = run.says(&["by_protocol was kept as it was: it ends without an `exit`"]);
    assert!(!run.stderr.contains("by_port"), "{run:?}");

    folder.write("code.bin", [0xb7, 0, 0, 0, 2, 0, 0, 0]);
    let raw = folder.run("optimize --raw --type xdp code.bin -o out.bin");
    raw.exits(0).says(&["it ends without an `exit`"]);
}

/// Each feature's name, need and users.
fn missing(folder: &Folder, line: &str) -> Vec<String> {
    let report = report(folder.run(&format!("optimize {line} -o out.o --format json")));
    let describe = |feature: &Value| {
        format!("{} {} {}", feature["name"], feature["need"], feature["used_by"]).replace('"', "")
    };
    report["missing_features"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn a_named_kernel_is_told_what_it_lacks() {
    let folder = Folder::with(&["input/features.o"]);
    assert_eq!(
        missing(&folder, "features.o --kernel 5.10"),
        [
            "bpf_ktime_get_coarse_ns conditional [coarse]",
            "bpf_skb_set_tstamp conditional [optional]",
            "bpf_xdp_get_buff_len certain [guarded]",
            "bpf_xdp_load_bytes certain [compared]",
            "xdp.frags certain [compared]",
            "bpf_ktime_get_tai_ns conditional [guarded]",
            "user_ringbuf certain [requests]",
            "bpf_rcu_read_lock certain [marks]",
            "bpf_rcu_read_unlock certain [marks]",
            "storing a constant to the context certain [marks]",
            "signed division (ISA v4) certain [marks]",
            "tcx/ingress certain [marks]",
        ]
    );
    for silent in ["", " --kernel 6.6"] {
        assert_eq!(missing(&folder, &format!("features.o{silent}")), [""; 0]);
    }
    let frozen = missing(&folder, "features.o --kernel 5.10 --set use_tai=0");
    assert!(frozen.iter().all(|feature| !feature.contains("ktime")), "{frozen:?}");
}

#[test]
fn each_instruction_set_has_its_first_kernel() {
    let folder = Folder::new();
    for (isa, without, with) in
        [("v2", "4.13", "4.14"), ("v3", "5.0", "5.12"), ("v4", "6.5", "6.6")]
    {
        folder.copy(&format!("arithmetic.{isa}.o"), "in.o");
        let lacks = |kernel| {
            missing(&folder, &format!("in.o -O0 --kernel {kernel}")).concat().contains(isa)
        };
        assert!(lacks(without) && !lacks(with), "{isa}");
    }
}

#[test]
fn every_rewrite_warns_of_what_is_missing() {
    let folder = Folder::with(&["input/features.o", "input/jump_tables.o", "tail_calls.o"]);
    for (line, warning) in [
        ("optimize jump_tables.o --kernel 6.18", "Linux 6.18 lacks gotox (not before 6.19)"),
        ("fuse features.o:guarded --kernel 5.15", "lacks the helper bpf_xdp_get_buff_len"),
        ("inline tail_calls.o --kernel 4.10", "lacks the map type array_of_maps"),
    ] {
        folder.run(&format!("{line} -o out.o")).exits(0).says(&["warning: ", warning]);
        let json = folder.run(&format!("{line} -o out.o --format json"));
        json.exits(0).prints(&["\"need\": \"certain\""]);
    }
}

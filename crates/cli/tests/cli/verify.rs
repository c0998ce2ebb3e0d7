//! `verify`, `--verify` and `--kernel-image`.

use std::fs;
use std::path::Path;

use ebpf_opt_verify::testing::{has_kernel, stock_kernels};
use serde_json::Value;

use crate::support::{Folder, Run, command};

/// Runs the rest of a script's line without any capability.
const UNPRIVILEGED: &str = r#"[ "$UID" != 0 ] || drop="setpriv --bounding-set=-all"; $drop "$0""#;

fn verdicts(run: &Run, kernel: usize) -> Vec<Value> {
    run.json()["objects"][0]["verification"][kernel]["programs"].as_array().unwrap().clone()
}

#[test]
fn reports_each_verdict_with_its_cost_or_its_source_line() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/mixed_verdicts.o", "packed.o", "packed.big-endian.o"]);
    folder.run("verify packed.o").exits(0).prints(&[
        "reflect",
        "accepted",
        "Processed",
        "JIT bytes",
    ]);
    (folder.run("verify packed.o mixed_verdicts.o").exits(1))
        .prints(&[
            "rejects unchecked: ",
            "mixed_verdicts.c:11: return *first & 3;",
            "\n    invalid access to packet",
        ])
        .says(&["homeless is unverifiable"]);
    folder
        .run("stats mixed_verdicts.o --verify --format csv")
        .exits(1)
        .prints(&["unchecked,failure", "privileged,success"]);
    let for_veristat = folder.run("stats mixed_verdicts.o --verify --veristat").exits(1);
    for_veristat
        .prints(&[",total_states,peak_states\n", "\nmixed_verdicts.o,unchecked,failure,0,0,0\n"]);
    folder.run("verify packed.big-endian.o").exits(3).says(&["no program could be judged"]);
    folder.run("diff packed.big-endian.o packed.big-endian.o --verify").exits(3);
}

#[test]
fn an_object_without_programs_does_not_pass_in_silence() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["gcc.o"]);
    for name in [".text", ".text.unlikely"] {
        folder.copy("gcc.o", "library.o");
        folder.edit("library.o", |object| {
            let section = object.section_named("xdp").unwrap();
            object.sections[section].name = name.to_owned();
        });
        folder.run("verify library.o").exits(0).says(&["nothing was verified"]);
    }
}

#[test]
fn values_and_capabilities_reach_the_verifier() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/mixed_verdicts.o"]);
    for (flags, expected) in [
        ("", ["accepted", "accepted"]),
        (" --set checked=false", ["rejected", "accepted"]),
        (" --low-capabilities", ["accepted", "rejected"]),
    ] {
        let programs =
            verdicts(&folder.run(&format!("verify mixed_verdicts.o --format json{flags}")), 0);
        assert_eq!([&programs[1]["verdict"], &programs[2]["verdict"]], expected, "{flags}");
    }
}

#[test]
fn an_original_that_does_not_load_is_no_regression() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/mixed_verdicts.o"]);
    let run = folder.run("optimize mixed_verdicts.o -o out.o --verify --format json").exits(0);
    let programs = verdicts(&run.says(&["the original unchecked does not load here"]), 0);
    assert_eq!([&programs[0]["verdict"], &programs[1]["verdict"]], ["rejected", "accepted"]);
    assert_eq!(programs[3]["verdict"], "unverifiable");
}

#[test]
fn aya_objects_and_bare_bytecode_are_verified_too() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["aya/meter.o"]);
    folder.write(
        "in.bin",
        [[0xb7, 1, 0, 0, 2, 0, 0, 0], [0xbf, 0x10, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]]
            .as_flattened(),
    );
    for input in ["meter.o", "--raw --type xdp in.bin"] {
        let program = &verdicts(
            &folder.run(&format!("optimize {input} -o out --verify --format json")).exits(0),
            0,
        )[0];
        let processed = |side: &str| program[side]["processed"].as_u64().unwrap();
        assert!(processed("cost") < processed("cost_before"), "{program}");
    }
    folder.write("in.bin", [0x95, 0, 0, 0, 0, 0, 0, 0]);
    folder.run("verify --raw --type xdp in.bin").exits(1).prints(&["R0 !read_ok"]);
}

#[test]
fn static_stack_depth_is_the_kernels_where_there_is_one_function() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["packed.o", "xdp_blocklist.o", "tc_rewrite.o"]);
    let report = folder
        .run("stats packed.o xdp_blocklist.o tc_rewrite.o --verify --format json")
        .exits(0)
        .json();
    for object in report["objects"].as_array().unwrap() {
        let kernels =
            object["verification"][0]["programs"][0]["cost"]["stack_depth"].as_u64().unwrap();
        let ours = object["programs"][0]["stack_depth"].as_u64().unwrap();
        assert_eq!(ours.next_multiple_of(8), kernels.next_multiple_of(8), "{object}");
    }
}

#[test]
fn check_fails_on_a_new_rejection_only() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["verify/mixed_verdicts.o"]);
    let check =
        |flags: &str| folder.run(&format!("check mixed_verdicts.o --baseline base.json {flags}"));
    check("--update").exits(0);
    check("--verify").exits(1).says(&["unchecked: newly rejected"]);
    check("--verify --update").exits(0);
    check("--verify").exits(0);
    check("--set checked=0")
        .exits(1)
        .says(&["optional_check: newly rejected", "invalid access to packet"]);
    check("--format table").exits(0).says(&["were not checked"]);
}

#[test]
fn verifier_figures_are_compared_within_one_series() {
    if !has_kernel() {
        return;
    }
    let folder = Folder::with(&["packed.o"]);
    let check =
        |flags: &str| folder.run(&format!("check packed.o --baseline base.json --verify{flags}"));
    check(" --update").exits(0);
    let mut baseline: Value = serde_json::from_slice(&folder.read("base.json")).unwrap();
    let mut edit = |edit: &dyn Fn(&mut serde_json::Map<String, Value>)| {
        edit(baseline["objects"]["packed.o"]["reflect"]["kernels"].as_object_mut().unwrap());
        folder.write("base.json", baseline.to_string());
    };
    edit(&|kernels| kernels.values_mut().for_each(|figures| figures["processed"] = 1.into()));
    check("").exits(1).says(&["processed on ", "grew from 1 to"]);
    edit(&|kernels| {
        *kernels = kernels.values().map(|figures| ("4.4".to_owned(), figures.clone())).collect()
    });
    check("").exits(0).says(&["has no figures of Linux", "Linux 4.4 were not checked"]);
    check(" --update").exits(0);
    assert!(String::from_utf8(folder.read("base.json")).unwrap().contains("\"4.4\""));
}

#[test]
fn without_privilege_there_is_no_kernel_to_ask() {
    let folder = Folder::with(&["packed.o"]);
    for line in [
        "verify packed.o",
        "optimize packed.o -o out.o --verify",
        "check packed.o --baseline out.o --update --verify",
    ] {
        folder.shell(&format!("{UNPRIVILEGED} {line}")).exits(3).says(&["CAP_BPF"]);
        assert_eq!(folder.names(), ["packed.o"]);
    }
    folder.shell(&format!("{UNPRIVILEGED} optimize packed.o -o out.o")).exits(0);
}

#[test]
fn verifying_pins_nothing() {
    if !has_kernel() {
        return;
    }
    let script = r#"mount -t bpf bpf /sys/fs/bpf && "$0" optimize xdp_ports.o -o out.o --verify >&2 && ls /sys/fs/bpf"#;
    let run =
        Folder::with(&["xdp_ports.o"]).shell(&format!("unshare --mount bash -c '{script}' \"$0\""));
    assert!(!run.exits(0).says(&["accepted"]).stdout.contains("verdict_counts"));
}

#[test]
fn each_image_boots_once_for_all_objects_without_privilege() {
    let [old, new] = &stock_kernels()[..] else { return };
    let folder = Folder::with(&["arithmetic.v4.o", "aya/meter.o"]);
    let images = format!("--kernel-image '{}' --kernel-image '{}'", old.display(), new.display());
    let run = folder
        .shell(&format!("{UNPRIVILEGED} verify arithmetic.v4.o meter.o {images} --format json"))
        .exits(1);
    assert_eq!(
        [&verdicts(&run, 0)[0]["verdict"], &verdicts(&run, 1)[0]["verdict"]],
        ["rejected", "accepted"]
    );
    assert_eq!(run.json()["objects"][1]["verification"][0]["programs"][0]["verdict"], "accepted");
    assert_eq!(
        [run.stderr.matches("booting").count(), run.stderr.matches("verified 2 of 2").count()],
        [2, 2]
    );
}

#[test]
fn a_program_that_an_older_kernel_rejects_is_retried() {
    let [old, _] = &stock_kernels()[..] else { return };
    let folder = Folder::with(&["tc_rewrite.o"]);
    // The target allows a store of a constant to the context, and the image does not.
    let line = "optimize tc_rewrite.o --kernel 6.6";
    folder.run(&format!("{line} -o unchecked.o")).exits(0);
    let run = folder
        .shell(&format!("\"$0\" {line} -o out.o --format json --kernel-image '{}'", old.display()));
    assert_eq!(run.stderr.matches("booting").count(), 1, "{}", run.stderr);
    assert_eq!(
        verdicts(&run.exits(0).says(&["rewrite regressed and was optimized without the pass"]), 0)
            [0]["verdict"],
        "accepted"
    );
    assert!(folder.read("out.o") != folder.read("unchecked.o"));
}

#[test]
fn an_image_is_asked_with_its_config_or_cannot_tell() {
    let Some(image) = stock_kernels().pop() else { return };
    let folder = Folder::with(&["verify/behind_option.o"]);
    std::os::unix::fs::symlink(fs::canonicalize(&image).unwrap(), folder.path("vmlinuz")).unwrap();
    fs::copy(image, folder.path("alone")).unwrap();
    let verify = |image| folder.run(&format!("verify behind_option.o --kernel-image {image}"));
    verify("vmlinuz").exits(1).prints(&["invalid access to packet"]);
    verify("alone").exits(3).prints(&["unverifiable"]).says(&["cannot tell", "config-X"]);
}

/// A file that passes for a kernel image, and a `bin/` to look for QEMU in.
fn with_image() -> (Folder, impl Fn(&Folder) -> Run) {
    let folder = Folder::with(&["packed.o"]);
    folder.write("vmlinuz", [&[0; 0x202][..], b"HdrS"].concat());
    folder.shell("mkdir bin tmp; ln -s $(type -P sh ldd mount stty cat uname) bin").exits(0);
    let run = |folder: &Folder| {
        let before = folder.read("packed.o");
        let line = "optimize packed.o -o packed.o --kernel-image vmlinuz --guest-timeout 1";
        let mut command = command();
        command.args(line.split(' ')).current_dir(folder.root());
        let run =
            Run::of(command.env("PATH", folder.path("bin")).env("TMPDIR", folder.path("tmp")));
        assert!(folder.read("packed.o") == before);
        assert_eq!(fs::read_dir(folder.path("tmp")).unwrap().count(), 0);
        run
    };
    (folder, run)
}

#[test]
fn a_missing_qemu_or_a_bad_image_loses_nothing() {
    let (folder, run) = with_image();
    run(&folder).exits(3).says(&["install QEMU"]);
    let late = folder.run("verify packed.o --kernel-image vmlinuz --kernel-image typo").exits(2);
    assert!(late.stderr.starts_with("error: typo: No such file"), "{late:?}");
    folder.write("vmlinuz", "text");
    run(&folder).exits(2).says(&["error: vmlinuz: not an x86-64 kernel image"]);
}

/// Puts a QEMU into `bin/` that writes the file `pid`, and then hangs.
fn hang_qemu(folder: &Folder) {
    let qemu = "bin/qemu-system-x86_64";
    // A shell writes it: a file that this process had open for writing may be busy when it is run.
    let write = r#"printf '#!/bin/sh\necho $$ >pid; exec /bin/sleep 600\n'"#;
    folder.shell(&format!("{write} >{qemu}; chmod +x {qemu}")).exits(0);
}

#[test]
fn a_guest_that_hangs_is_stopped() {
    let (folder, run) = with_image();
    hang_qemu(&folder);
    run(&folder).exits(3).says(&["silent for 1 s"]);
    let pid = String::from_utf8(folder.read("pid")).unwrap();
    assert!(!Path::new("/proc").join(pid.trim()).exists());
}

#[test]
fn a_guest_that_hangs_over_an_object_loses_no_verdict() {
    let (folder, optimize) = with_image();
    folder.copy("functions.o", "slow.o");
    let program = |name: &str| {
        let cost =
            r#""processed":1,"total_states":1,"peak_states":1,"jit_bytes":1,"stack_depth":1"#;
        format!(r#"{{"name":"{name}","section":"xdp","verdict":{{"accepted":{{{cost}}}}}}}"#)
    };
    let report = format!(
        r#"{{"kernel":"6.1.0","programs":[{}],"assumptions":[],"unknown_variables":[]}}"#,
        program("reflect")
    );
    // At each boot, this guest gets through one object and one program of the next.
    let answers =
        [("Started", r#""6.1.0""#), ("Report", &report), ("Program", &program("by_protocol"))];
    let lines = answers.map(|(kind, body)| format!("answer: {{\"{kind}\":{body}}}\n"));
    folder.write("answers", lines.concat());
    let write = r#"printf '#!/bin/sh\ncat answers; exec /bin/sleep 600\n' >bin/qemu-system-x86_64"#;
    folder.shell(&format!("{write}; chmod +x bin/qemu-system-x86_64")).exits(0);

    let line = "verify packed.o slow.o packed.o --kernel-image vmlinuz --guest-timeout 2";
    let run = folder.shell(&format!(r#"PATH=$PWD/bin "$0" {line} --format json"#)).exits(3);
    let objects = run.says(&["error: slow.o: ", "silent for 2 s"]).json()["objects"].take();
    let verdict = |object: usize, program: usize| {
        objects[object]["verification"][0]["programs"][program]["verdict"].clone()
    };
    assert_eq!(
        [verdict(0, 0), verdict(1, 0), verdict(1, 1), verdict(2, 0)],
        ["accepted", "accepted", "unverifiable", "accepted"]
    );
    optimize(&folder).exits(3).says(&["error: packed.o: the output: ", "silent for 1 s"]);
}

#[test]
fn a_guest_ends_with_a_command_that_is_killed() {
    let (folder, _) = with_image();
    hang_qemu(&folder);
    // An orphan may stay a zombie, which has no executable.
    let script = r#"PATH=$PWD/bin TMPDIR=$PWD/tmp "$0" verify packed.o --kernel-image vmlinuz &
        timeout 60 sh -c 'until [ -s pid ]; do sleep 0.05; done' && kill -KILL $! &&
        timeout 60 sh -c 'while [ -e /proc/$(cat pid)/exe ]; do sleep 0.05; done' && ls -A tmp"#;
    assert_eq!(folder.shell(script).exits(0).stdout, "");
}

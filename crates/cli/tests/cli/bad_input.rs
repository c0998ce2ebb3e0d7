//! Every command refuses a bad input with status 2 and one message, and loses nothing.

use std::fs::File;

use ebpf_ir::text::assemble;
use ebpf_ir::{Binding, Section};

use crate::support::Folder;

const COMMANDS: [&str; 11] = [
    "optimize bad.o -o out.o",
    "optimize good.o bad.o --out-dir .",
    "fuse good.o bad.o -o out.o",
    "inline bad.o -o out.o",
    "guard bad.o -o out.o",
    "verify good.o bad.o",
    "stats good.o bad.o",
    "check good.o bad.o --baseline out.o --update",
    "diff good.o bad.o",
    "diff bad.o good.o",
    "dump bad.o",
];
const EARLIER_OUTPUT: &str = r#"{"version": 1, "objects": {}}"#;

#[track_caller]
fn refuses(folder: &Folder, line: &str, words: &[&str]) {
    folder.copy("xdp_ports.o", "good.o");
    folder.write("out.o", EARLIER_OUTPUT);
    let (names, good) = (folder.names(), folder.read("good.o"));
    let run = folder.run(line).exits(2).says(words);
    assert!(
        run.stderr.starts_with("error: ") && run.stderr.lines().count() == 1,
        "{line}: {run:?}"
    );
    assert_eq!(run.stdout, "", "{line}");
    assert_eq!(folder.read("out.o"), EARLIER_OUTPUT.as_bytes(), "{line}");
    assert!(folder.read("good.o") == good && folder.names() == names, "{line}");
}

#[track_caller]
fn all_refuse(make: impl FnOnce(&Folder), words: &[&str]) {
    let folder = Folder::new();
    make(&folder);
    for line in COMMANDS {
        refuses(&folder, line, &[&["error: bad.o: "], words].concat());
    }
}

fn edited(edit: impl FnOnce(&mut Vec<u8>)) -> impl FnOnce(&Folder) {
    |folder| {
        folder.copy("xdp_blocklist.o", "bad.o");
        let mut bytes = folder.read("bad.o");
        edit(&mut bytes);
        folder.write("bad.o", bytes);
    }
}

#[test]
fn not_elf() {
    all_refuse(|folder| folder.write("bad.o", "int main;\n"), &["not an ELF file", "-target bpf"]);
    all_refuse(|folder| folder.write("bad.o", ""), &["not an ELF file"]);
}

#[test]
fn another_format() {
    let made_by = |script: &'static str| {
        move |folder: &Folder| {
            folder.copy("xdp_ports.o", "good.o");
            folder.shell(script).exits(0);
        }
    };
    all_refuse(made_by("gzip <good.o >bad.o"), &["compressed with gzip", "gunzip"]);
    all_refuse(made_by("tar cf bad.o good.o"), &["a tar archive"]);
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    all_refuse(|folder| folder.write("bad.o", pointer), &["Git LFS pointer", "git lfs pull"]);
    let folder = Folder::new();
    for (magic, cause) in [
        (&b"\xfd7zXZ\0"[..], "with xz"),
        (b"\x28\xb5\x2f\xfd", "with zstd"),
        (b"BZh9", "with bzip2"),
        (b"PK\x03\x04", "zip archive"),
        (b"!<arch>\n", "ar archive"),
        (b"BC\xc0\xde", "LLVM bitcode"),
    ] {
        folder.write("bad.o", [magic, &[0; 16][magic.len()..]].concat());
        for line in ["dump bad.o", "optimize --raw --type xdp bad.o -o out.o", "seccomp show bad.o"]
        {
            refuses(&folder, line, &[cause]);
        }
    }
}

#[test]
fn more_programs_than_the_limit() {
    let make = |folder: &Folder| {
        folder.copy("gcc.o", "bad.o");
        folder.edit("bad.o", |object| {
            let (xdp, code) = (object.section_named("xdp").unwrap(), assemble("exit").unwrap());
            for index in 0..ebpf_ir::limits::FUNCTIONS {
                object.add_function(&format!("p{index}"), Binding::Global, xdp, code.clone());
            }
        });
    };
    all_refuse(make, &["more than 65536 functions"]);
}

#[test]
fn another_machine() {
    const X86_64: u8 = 62;
    all_refuse(edited(|bytes| bytes[18] = X86_64), &["another machine", "-target bpf"]);
}

#[test]
fn cut_short() {
    all_refuse(edited(|bytes| bytes.truncate(20)), &["cut short", "build it again"]);
    all_refuse(edited(|bytes| bytes.truncate(bytes.len() / 2)), &["cut short", "build it again"]);
}

#[test]
fn stripped_of_symbols() {
    let strip = |folder: &Folder| {
        folder.copy("xdp_blocklist.o", "bad.o");
        folder.shell("llvm-strip --strip-all bad.o").exits(0);
    };
    all_refuse(strip, &["symbol table was stripped", "llvm-strip -g"]);
}

#[test]
fn maps_without_btf() {
    let strip = |folder: &Folder| {
        folder.copy("xdp_blocklist.o", "bad.o");
        folder.shell("llvm-objcopy -R .BTF -R .BTF.ext -R .rel.BTF -R .rel.BTF.ext bad.o").exits(0);
    };
    all_refuse(strip, &["BTF", "compile with `-g`"]);
}

#[test]
fn missing_or_a_folder() {
    all_refuse(|_| {}, &["cannot read it: No such file"]);
    all_refuse(|folder| folder.write("bad.o/inside", ""), &["cannot read it: Is a directory"]);
}

#[test]
fn past_the_size_limit() {
    let sparse =
        |folder: &Folder| File::create(folder.path("bad.o")).unwrap().set_len(1 << 40).unwrap();
    all_refuse(sparse, &["larger than 256 MiB"]);
}

#[test]
fn limits_hold_under_a_memory_cap() {
    let folder = Folder::new();
    let capped =
        |line: &str| folder.shell(&format!("ulimit -v 2097152; exec \"$0\" {line}")).exits(2);
    capped("stats /dev/zero").says(&["larger than 256 MiB"]);
    File::create(folder.path("long.bin")).unwrap().set_len(((4 << 20) + 1) * 8).unwrap();
    capped("optimize --raw --type xdp long.bin -o out.bin")
        .says(&["long.bin: more than 4194304 slots"]);
}

#[test]
fn many_programs_that_share_a_long_function() {
    let folder = Folder::with(&["gcc.o"]);
    folder.edit("gcc.o", |object| {
        let (text, xdp) =
            (object.sections.push(Section::code(".text")), object.section_named("xdp").unwrap());
        let mut long = assemble("r0 = 0\nexit").unwrap();
        long.slots.splice(..1, vec![long.slots[0]; 1 << 16]);
        let long = object.add_function("long", Binding::Local, text, long);
        for index in 0..1 << 10 {
            let code = assemble(&format!("call {long}\nexit")).unwrap();
            object.add_function(&format!("caller{index}"), Binding::Global, xdp, code);
        }
    });
    for line in ["stats gcc.o", "optimize gcc.o -o out.o"] {
        refuses(&folder, line, &["gcc.o: more than 67108864 slots in all programs"]);
    }
}

#[test]
fn members_that_cannot_be_fused() {
    let folder = Folder::with(&["tc_rewrite.o", "functions.o"]);
    refuses(&folder, "fuse good.o tc_rewrite.o -o out.o", &["tc_rewrite.o", "xdp"]);
    refuses(
        &folder,
        "fuse good.o functions.o -o out.o",
        &["functions.o", "by_protocol", "by_port", ":PROG"],
    );
}

#[test]
fn bytecode_that_is_none() {
    let folder = Folder::new();
    folder.write("odd.bin", [0x95; 11]);
    refuses(&folder, "optimize --raw --type xdp odd.bin -o out.o", &["odd.bin: ", "11 bytes"]);
    refuses(&folder, "strip odd.bin", &["odd.bin: ", "`ebpf-opt optimize --raw`"]);
    refuses(&folder, "optimize --raw --type xdp good.o -o out.o", &["good.o: ", "leave out --raw"]);
    folder
        .run("optimize --raw --type xpd odd.bin -o out.o")
        .exits(2)
        .says(&["\"xpd\"", "sched_cls"]);
}

#[test]
fn misspelled_names() {
    let folder = Folder::new();
    refuses(&folder, "optimize good.o -o out.o --skip nothing", &["no pass is called \"nothing\""]);
    refuses(
        &folder,
        "optimize good.o -o out.o --passes nothing",
        &["no pass is called \"nothing\""],
    );
    refuses(&folder, "optimize good.o -o out.o --keep nothing", &["no function \"nothing\""]);
    refuses(&folder, "optimize good.o -o out.o --set nothing=1", &["no variable \"nothing\""]);
    for name in ["nothing", "port_filter", "blocked_ports"] {
        refuses(&folder, &format!("verify good.o --set {name}=1"), &["no variable", name]);
    }
    refuses(
        &folder,
        "optimize good.o -o out.o --set closed_port=65536",
        &["good.o: ", "closed_port"],
    );
}

#[test]
fn a_value_is_not_dropped_in_silence_with_the_passes() {
    let folder = Folder::with(&["xdp_ports.o"]);
    for command in ["fuse", "inline", "guard"] {
        let line = format!("{command} xdp_ports.o -o out.o --no-optimize --set closed_port=53");
        folder.run(&line).exits(2).says(&["--no-optimize", "--set"]);
    }
}

#[test]
fn outputs_that_would_collide() {
    let folder = Folder::new();
    folder.copy("packed.o", "other/good.o");
    refuses(&folder, "optimize good.o other/good.o -o out.o", &["--out-dir"]);
    refuses(
        &folder,
        "optimize good.o other/good.o --out-dir dist",
        &["both be written to dist/good.o"],
    );
}

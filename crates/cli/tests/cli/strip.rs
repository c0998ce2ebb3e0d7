//! `strip`, and `--quiet`.

use ebpf_ir::Object;

use crate::support::Folder;

fn has_name(folder: &Folder, file: &str, name: &str) -> bool {
    let btf = Object::read(&folder.read(file)).unwrap().btf.unwrap();
    btf.strings.split(|&byte| byte == 0).any(|text| text == name.as_bytes())
}

#[test]
fn it_works_in_place_and_says_nothing() {
    let folder = Folder::with(&["functions.dwarf.o", "packed.o"]);
    folder.run("optimize packed.o -o optimized.o").exits(0);
    let run = folder.run("strip -g functions.dwarf.o packed.o").exits(0);
    assert_eq!([run.stdout, run.stderr], ["", ""]);
    assert_eq!(folder.run("dump packed.o").stdout, folder.run("dump optimized.o").stdout);
    assert!(!Object::read(&folder.read("functions.dwarf.o")).unwrap().had_dwarf);
}

#[test]
fn dwarf_goes_even_if_no_code_changes() {
    let folder = Folder::with(&["functions.dwarf.o"]);
    folder.run("strip -O0 functions.dwarf.o -o out.o").exits(0);
    let has_dwarf = |name| Object::read(&folder.read(name)).unwrap().had_dwarf;
    assert_eq!(["functions.dwarf.o", "out.o"].map(has_dwarf), [true, false]);
}

#[test]
fn only_fields_that_nobody_reads_go() {
    let folder = Folder::new();
    folder.copy("input/kernel_types.o", "in.o");
    folder.run("strip -O0 in.o -o out.o").exits(0);
    // The listing names each field by way of the types, and has the source lines.
    let listing = |file| {
        let text = folder.run(&format!("dump {file}")).stdout;
        Vec::from_iter(text.lines().filter(|it| !it.contains("target id of")).map(String::from))
    };
    assert_eq!(listing("in.o"), listing("out.o"));
    for name in ["unread", "only_behind_unread"] {
        assert!(has_name(&folder, "in.o", name) && !has_name(&folder, "out.o", name), "{name}");
    }
    for name in [
        "unread_in_key",
        "unread_in_event",
        "unread_in_variable",
        "unread_behind_variable",
        "unread_in_extern_map",
    ] {
        assert!(has_name(&folder, "out.o", name), "{name}");
    }
}

#[test]
fn a_link_and_a_variable_stand_for_the_command_and_its_flags() {
    let folder = Folder::with(&["functions.o"]);
    folder.run("strip functions.o -O size -o wanted.o").exits(0);
    folder.run("strip functions.o -o plain.o").exits(0);
    let script =
        r#"ln -s "$0" ebpf-opt-strip; EBPF_OPT_FLAGS="-O size" ./ebpf-opt-strip -g functions.o"#;
    folder.shell(script).exits(0);
    assert!(folder.read("functions.o") == folder.read("wanted.o"));
    assert!(folder.read("plain.o") != folder.read("wanted.o"));
}

#[test]
fn one_bad_file_leaves_all_as_they_were() {
    let folder = Folder::with(&["packed.o"]);
    let before = folder.read("packed.o");
    folder.write("bad.o", "text");
    folder.run("strip -g packed.o bad.o").exits(2).says(&["bad.o"]);
    assert!(folder.read("packed.o") == before);
}

#[test]
fn quiet_keeps_warnings() {
    let folder = Folder::with(&["callbacks.o"]);
    let run = folder.run("optimize callbacks.o -o out.o --quiet --kernel 5.15").exits(0);
    assert_eq!(run.says(&["warning", "bpf_loop"]).stdout, "");
}

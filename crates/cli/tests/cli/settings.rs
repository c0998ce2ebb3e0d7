//! `--set`, for the commands that rewrite, verify and compare.

use ebpf_ir::{Object, Place};
use ebpf_opt_verify::testing::has_kernel;

use crate::support::Folder;

fn folder() -> Folder {
    Folder::with(&["verify/settings.o", "verify/settings.big-endian.o"])
}

/// The bytes of the variable that `setting` names, after it.
fn set(folder: &Folder, input: &str, setting: &str) -> Vec<u8> {
    folder.run(&format!("optimize {input} -o out.o --set {setting}")).exits(0);
    let object = Object::read(&folder.read("out.o")).unwrap();
    let name = setting.split(['=', '.', '[']).next().unwrap();
    let symbol = &object.symbols[object.symbol_named(name).unwrap()];
    let Place::Section { section, offset } = symbol.place else { panic!("{symbol:?}") };
    object.sections[section].bytes()[offset as usize..][..symbol.size as usize].to_vec()
}

#[test]
fn a_value_is_read_as_its_type() {
    let folder = folder();
    for (setting, bytes) in [
        ("on=TRUE", &[1][..]),
        ("level=-128", &[0x80]),
        ("ttl=0xff", &[255]),
        ("ttl=PARANOID", &[2]),
        ("salt=18446744073709551615", &[255; 8]),
        ("mode=STRICT", &[1, 0, 0, 0]),
        ("mode=2", &[2, 0, 0, 0]),
        ("actions=LOG|MIRROR", &[9, 0, 0, 0]),
        ("actions=10", &[10, 0, 0, 0]),
        ("tag=a", b"a\0\0\0"),
        (r#"tag="1\x32\n""#, b"12\n\0"),
        ("tag[1]='='", b"o=d\0"),
        ("mac=[1,2,3,4,5,6]", &[1, 2, 3, 4, 5, 6]),
        ("ports[1]=443", &[1, 0, 187, 1, 3, 0, 4, 0]),
        ("ports=80,81", &[80, 0, 81, 0, 0, 0, 0, 0]),
        (r#"names=["a,b",c]"#, b"a,b\0c\0\0\0"),
        ("range.high=7", &[1, 0, 7, 0]),
        ("wrapper=5", &[5, 0, 0, 0]),
        ("rules[1].bytes[1]=9", &[0, 0, 0, 0, 0, 9, 0, 0]),
        ("rules[0].bits.bias=-2 --set rules[0].bits.version=4", &[0, 0, 0xe4, 0, 0, 0, 0, 0]),
    ] {
        assert_eq!(set(&folder, "settings.o", setting), bytes, "{setting}");
    }
    for (setting, bytes) in [
        ("range.high=7", &[0, 1, 0, 7][..]),
        ("rules[0].bits.bias=-2 --set rules[0].bits.version=4", &[0, 0, 0x4e, 0, 0, 0, 0, 0]),
    ] {
        assert_eq!(set(&folder, "settings.big-endian.o", setting), bytes, "{setting}");
    }
}

#[test]
fn every_command_refuses_what_does_not_fit() {
    let folder = folder();
    for (setting, cause) in [
        ("on=2", "a bool"),
        ("level=200", "-128 to 127"),
        ("ttl=-1", "0 to 255"),
        ("ttl=many", "neither a number"),
        ("mode=3", "LAX (0), STRICT (1), PARANOID (2)"),
        ("mode=LOG", "its enum"),
        ("actions=4", "its enum"),
        ("tag=1234", "array of characters"),
        ("tag=four", "a final zero"),
        ("mac=1:2", "array of characters"),
        ("ports=80", "it is an array"),
        ("ports=[1,2,3,4,5]", "5 values"),
        ("ports=[1,65536]", "0 to 65535"),
        ("ports[4]=1", "4 elements"),
        ("ports[1=1", "name[1]"),
        ("range=80", "low, high"),
        ("range.middle=1", "low, high"),
        ("range[0]=1", "needs an array"),
        ("ttl.low=1", "needs a structure"),
        ("rules[0].bits.version=16", "0 to 15"),
        ("rules[0].bits.bias=8", "-8 to 7"),
    ] {
        for command in ["optimize -o out.o", "verify", "stats", "compare --with settings.o"] {
            let run = folder.run(&format!("{command} settings.o --set {setting}"));
            run.exits(2).says(&["settings.o: cannot set", cause]);
        }
    }
    assert!(!folder.path("out.o").exists());
}

#[test]
fn only_what_was_set_is_frozen() {
    let folder = folder();
    let reads_memory = |program: &str, settings: &str| {
        folder.run(&format!("optimize settings.o -o out.o --set {settings}")).exits(0);
        let object = Object::read(&folder.read("out.o")).unwrap();
        let code = &object.functions[object.function_named(program).unwrap()].code;
        code.referenced_symbols().count() > 0
    };
    assert!(!reads_memory("second_port", "ports[1]=80"));
    assert!(reads_memory("first_port", "ports[1]=80"));
    assert!(reads_memory("low", "range.high=2"));
    assert!(reads_memory("bias", "rules[1].bits.version=1"));
    assert!(!reads_memory("bias", "rules[1].bits.version=1 --set rules[1].bits.bias=1"));
}

#[test]
fn a_variable_that_no_code_reads_is_pointed_out() {
    let folder = folder();
    let mut commands = vec!["optimize -o out.o settings.o"];
    if has_kernel() {
        commands.extend(["verify settings.o", "compare settings.o:sum --with settings.o:sum"]);
    }
    for command in commands {
        let run = folder.run(&format!("{command} --set folded=1 --set range.low=1")).exits(0);
        assert_eq!(run.says(&["no code reads folded"]).stderr.matches("no code reads").count(), 1);
    }
}

#[test]
fn fields_and_elements_reach_the_kernel() {
    if !has_kernel() {
        return;
    }
    let folder = folder();
    folder.run("verify settings.o --set range.low=3").exits(0);
    folder.run("verify settings.o --set range.high=3").exits(1).prints(&["rejects risky"]);
    let line = "compare settings.o:sum --with settings.o:sum --packets 5 --format json";
    let run = folder.run(&format!("{line} --set zeroed[1]=40 --set zeroed[0]=7 --set tag[0]=1"));
    assert_eq!(run.exits(0).json()["programs"][0]["verdicts"]["42"], 20);
}

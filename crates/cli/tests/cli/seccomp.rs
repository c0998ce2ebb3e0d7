//! `ebpf-opt seccomp`. Filters are installed only in processes that these tests start.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use ebpf_opt_verify::testing;
use serde_json::json;

use crate::support::{BINARY, Folder, command, fixture};

const ALLOW: &str = "6 0 0 2147418112";
const EPERM: &str = "6 0 0 327681";
const EROFS: &str = "6 0 0 327710";
const USER_NOTIF: &str = "6 0 0 2143289344";

/// Text for a filter that gives some calls of x86-64 one verdict.
fn rule(numbers: &[u32], verdict: &str) -> String {
    let test = |(index, number)| format!("21 {} 0 {number}\n", numbers.len() - index);
    let tests: String = numbers.iter().enumerate().map(test).collect();
    format!("{}\n32 0 0 0\n{tests}{ALLOW}\n{verdict}\n", numbers.len() + 3)
}

/// A folder with Redis's stack in `redis`, and two filters that deny `mkdir` in their own ways.
fn folder() -> Folder {
    let folder = Folder::new();
    for index in 0..34 {
        folder.copy(
            &format!("seccomp/systemd-redis/{index:02}.bpf"),
            &format!("redis/{index:02}.bpf"),
        );
    }
    folder.write("eperm.txt", rule(&[83, 258], EPERM));
    folder.write("erofs.txt", rule(&[83, 258], EROFS));
    folder
}

#[test]
fn fuses_a_stack_in_each_encoding() {
    let folder = folder();
    let run = folder.run("seccomp fuse redis -o raw").exits(0);
    assert_eq!(run.prints(&["34 filters of 913 instructions -> 1 filter", "Proved"]).stderr, "");
    folder.shell(r#""$0" seccomp fuse redis/*.bpf -o b64 --encoding base64 && base64 -d b64 | cmp - raw"#).exits(0);
    let report =
        folder.run("seccomp fuse b64 -o text --encoding text --format json").exits(0).json();
    assert_eq!(report["instructions_after"], folder.read("raw").len() / 8);
    assert_eq!((&report["proved"], &report["method"]), (&json!(true), &json!("search")));
    folder.run("seccomp equiv redis text").exits(0).prints(&["Equivalent"]);
}

#[test]
fn equiv_prints_a_call_that_differs() {
    let folder = folder();
    let line = "seccomp equiv eperm.txt erofs.txt --with erofs.txt eperm.txt";
    folder.run(line).exits(1).prints(&[
        "mkdir(0, 0, 0, 0, 0, 0) on x86-64",
        "first:  ERRNO(EROFS)",
        "second: ERRNO(EPERM)",
    ]);
    let found = folder.run(&format!("{line} --format json")).exits(1).json();
    assert_eq!((&found["result"], &found["name"]), (&json!("different"), &json!("mkdir")));
    assert_eq!(found["first"], json!({"action": "ERRNO", "data": 30, "value": 327_710}));
    folder.run("seccomp equiv eperm.txt erofs.txt redis").exits(2).says(&["--with"]);
}

#[test]
fn equiv_does_not_pass_what_it_cannot_decide() {
    let folder = Folder::new();
    for (name, left, right) in [("ab", 16, 24), ("ba", 24, 16)] {
        folder.write(
            name,
            format!("7,32 0 0 {left},7 0 0 0,32 0 0 {right},44 0 0 0,21 0 1 35,{EPERM},{ALLOW}"),
        );
    }
    folder.run("seccomp equiv ab ba").exits(2).prints(&["Undecided"]);
}

#[test]
fn a_folder_is_read_in_the_order_of_its_numbers() {
    let folder = folder();
    folder.write("stack/filter-9.bpf", folder.read("eperm.txt"));
    folder.write("stack/filter-10.bpf", folder.read("erofs.txt"));
    folder.write("stack/notes.txt", "not a filter");
    folder.run("seccomp equiv stack erofs.txt").exits(0);
    folder.run("seccomp show .").exits(2).says(&["holds no .bpf file"]);
}

#[test]
fn shows_a_listing_and_a_table() {
    let folder = folder();
    let run = folder.run("seccomp show redis").exits(0);
    let lines: Vec<_> =
        run.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    for line in [
        "redis/32.bpf",
        "5 jeq #135, 6, 11 ; personality",
        "read ALLOW, cached",
        "mmap ALLOW or ERRNO(EPERM) by arg2",
        "reboot KILL_PROCESS",
        "(other numbers) KILL_PROCESS",
        "Every call of aarch64: KILL_THREAD",
    ] {
        assert!(lines.iter().any(|other| other == line), "no {line:?} in:\n{}", run.stdout);
    }
    let shown = folder
        .run("seccomp show eperm.txt --only calls --abi aarch64 --format json")
        .exits(0)
        .json();
    let fdatasync = &shown["abis"][0]["calls"][83];
    assert_eq!(
        (&fdatasync["name"], &fdatasync["verdicts"][0]["data"]),
        (&json!("fdatasync"), &json!(1))
    );
    assert_eq!(shown["listings"], json!([]));
}

#[test]
fn refusals_name_the_file_and_leave_the_output_alone() {
    let folder = folder();
    folder.write("out", "before");
    folder.write("remainder", format!("3\n32 0 0 0\n148 0 0 3\n{ALLOW}\n"));
    folder.write("notify", rule(&[1], USER_NOTIF));
    folder.copy("packed.o", "packed.o");
    for (files, message) in [
        ("eperm.txt remainder", "remainder: the kernel would reject instruction 1"),
        ("notify eperm.txt notify", "notify: it can return USER_NOTIF"),
        ("packed.o", "packed.o: an ELF object"),
        ("absent", "absent: cannot read it"),
    ] {
        folder.run(&format!("seccomp fuse {files} -o out")).exits(2).says(&[message]);
    }
    folder.run("seccomp equiv redis remainder").exits(2).says(&["remainder: the kernel"]);
    for (name, start) in [("long", 0), ("longer", 7)] {
        let case =
            |index: u32| format!("21 0 1 {}\n6 0 0 {}\n", start + 14 * index, 327_681 + index % 50);
        folder.write(
            name,
            format!("4096\n32 0 0 16\n{}{ALLOW}\n", (0..2047).map(case).collect::<String>()),
        );
    }
    folder.run("seccomp fuse long longer -o out").exits(1).says(&["would have", "at most 4096"]);
    assert_eq!(folder.read("out"), b"before");
    folder
        .run("seccomp fuse eperm.txt notify -o out")
        .exits(0)
        .says(&["warning: notify:", "listener"]);
}

#[test]
fn a_json_profile_is_named_with_the_way_to_its_filter() {
    let folder = folder();
    folder.write("profile.json", r#"{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": []}"#);
    for line in [
        "fuse profile.json -o out",
        "show profile.json",
        "equiv redis profile.json",
        "exec profile.json -- true",
    ] {
        folder.run(&format!("seccomp {line}")).exits(2).says(&[
            "profile.json: an OCI or Docker seccomp profile",
            "start a container",
            "ebpf-opt seccomp capture",
        ]);
    }
}

#[test]
fn a_filter_that_is_too_long_runs_once_it_is_fused() {
    let folder = folder();
    let rule = |number| format!("21 0 1 {number}\n{EROFS}\n");
    let rules: String = (1000..4000).chain([83, 258]).map(rule).collect();
    folder.write("long", format!("6006\n32 0 0 0\n{rules}{ALLOW}\n"));
    folder.run("seccomp exec long -- true").exits(2).says(&["6006 instructions", "fuse it first"]);
    folder.run("seccomp fuse long -o short").exits(0).prints(&["Proved"]);
    folder
        .shell(r#"LC_ALL=C "$0" seccomp exec short -- mkdir new"#)
        .exits(1)
        .says(&["Read-only file system"]);
}

#[test]
fn commands_for_objects_point_here() {
    let folder = folder();
    for line in [
        "fuse redis/00.bpf redis/01.bpf -o out",
        "fuse eperm.txt -o out",
        "optimize redis/00.bpf -o out",
    ] {
        folder.run(line).exits(2).says(&["a seccomp filter", "ebpf-opt seccomp fuse"]);
    }
}

#[test]
fn exec_runs_a_command_under_the_filter() {
    let folder = folder();
    folder.run("seccomp fuse redis erofs.txt -o fused").exits(0);
    folder
        .shell(r#"LC_ALL=C "$0" seccomp exec fused -- mkdir new"#)
        .exits(1)
        .says(&["Read-only file system"]);
    let script = r#"echo $$; exec "$0" seccomp exec fused -- sh -c 'echo $$; exit 7'"#;
    let run = folder.shell(script).exits(7);
    assert!(matches!(Vec::from_iter(run.stdout.lines())[..], [before, after] if before == after));

    folder
        .run("seccomp exec fused -- ./absent")
        .exits(2)
        .says(&["./absent: cannot run it", "No such file"]);
    folder.write("no-exec", rule(&[59], EPERM));
    folder
        .run("seccomp exec no-exec -- true")
        .exits(2)
        .says(&["no-exec: it gives execve ERRNO(EPERM)"]);
}

#[test]
fn exec_passes_on_whether_sigpipe_is_ignored() {
    let (folder, look) = (folder(), "grep -E 'SigIgn|SigBlk' /proc/self/status");
    for trap in ["", "trap '' PIPE;"] {
        let direct = folder.shell(&format!("{trap} exec {look}")).exits(0);
        let launched =
            folder.shell(&format!(r#"{trap} exec "$0" seccomp exec eperm.txt -- {look}"#));
        assert_eq!(launched.exits(0).stdout, direct.stdout);
    }
}

fn is_privileged(folder: &Folder) -> bool {
    let is_privileged = folder.shell("unshare --mount true").status == Some(0);
    if !is_privileged {
        testing::skip("it needs CAP_SYS_ADMIN");
    }
    is_privileged
}

#[test]
fn exec_gives_up_privileges_only_if_it_must() {
    let folder = folder();
    if is_privileged(&folder) {
        let line =
            r#""$0" seccomp exec eperm.txt -- grep -E 'NoNewPrivs|Seccomp:' /proc/self/status"#;
        folder.shell(line).exits(0).prints(&["NoNewPrivs:\t0", "Seccomp:\t2"]);
        folder
            .shell(&format!("setpriv --bounding-set=-all {line}"))
            .exits(0)
            .prints(&["NoNewPrivs:\t1", "Seccomp:\t2"]);
    }
}

/// A shell that waits for the end of its input. Each filter is the arguments of a `seccomp exec`.
fn waiting_under(folder: &Folder, filters: &[Vec<String>]) -> Child {
    let mut arguments = Vec::new();
    for filter in filters {
        arguments.extend([BINARY, "seccomp", "exec"]);
        arguments.extend(filter.iter().map(String::as_str).chain(["--"]));
    }
    arguments.extend(["sh", "-c", "echo ready; cat"]);
    let mut launcher = command();
    launcher.args(&arguments[1..]).current_dir(folder.root());
    let mut child = launcher.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let ready = BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
    assert_eq!(ready.unwrap().unwrap(), "ready");
    child
}

#[test]
fn captures_a_running_process() {
    let folder = folder();
    if !is_privileged(&folder) {
        return;
    }
    let sources: Vec<_> =
        (0..34).map(|index| fixture(&format!("seccomp/systemd-redis/{index:02}.bpf"))).collect();
    let mut filters: Vec<_> = sources.iter().map(|source| vec![source.clone()]).collect();
    filters[1].push("--log".to_owned());
    let mut child = waiting_under(&folder, &filters);
    let line = format!("seccomp capture {} -o saved", child.id());

    let run =
        folder.run(&format!("{line} --format json")).exits(0).says(&["only some filters have"]);
    assert_eq!(
        run.json()["filters"][1],
        json!({"file": "saved/01.bpf", "instructions": 8, "logs": true})
    );
    assert_eq!(run.json()["still_installing"], false);
    for (index, source) in sources.iter().enumerate() {
        assert!(folder.read(&format!("saved/{index:02}.bpf")) == fs::read(source).unwrap());
    }
    folder.run(&line).exits(0).prints(&["Saved 34 filters"]);
    folder.write("saved/34.bpf", "left over");
    folder.run(&line).exits(2).says(&["saved/34.bpf: it would be read as part"]);
    folder
        .shell(&format!(r#"setpriv --bounding-set=-sys_admin "$0" {line}"#))
        .exits(3)
        .says(&["CAP_SYS_ADMIN"]);

    assert!(child.wait().unwrap().success());
    folder.run(&line).exits(2).says(&["there is no process"]);
    folder.shell(r#""$0" seccomp capture $$; exit $?"#).exits(2).says(&["has no seccomp filter"]);
}

/// Runs a script in a shell that has one filter, and captures that once it has printed a line.
fn capture_unfinished(folder: &Folder, script: &str) -> serde_json::Value {
    folder.write("script", script);
    let mut launcher = command();
    launcher.args(["seccomp", "exec", "eperm.txt", "--", "sh", "script", BINARY]);
    launcher.current_dir(folder.root()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = launcher.spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let run = folder.run(&format!("seccomp capture {} --format json", child.id()));
    child.kill().unwrap();
    child.wait().unwrap();
    run.exits(0).says(&["warning", "still installing filters"]).json()
}

#[test]
fn capture_warns_of_a_stack_that_is_unfinished() {
    let folder = folder();
    if !is_privileged(&folder) {
        return;
    }
    let growing = r#"echo; sleep 0.02; exec "$1" seccomp exec eperm.txt -- sh script "$1""#;
    let launcher = "printf '(s-server)' >/proc/$$/comm; echo; read -r _";
    for script in [growing, launcher] {
        assert_eq!(capture_unfinished(&folder, script)["still_installing"], true);
    }
}

//! `ebpf-opt guard` and `ebpf-opt heap`.

use ebpf_opt_verify::testing;

use crate::support::{Folder, ebpf_opt};

#[test]
fn prints_the_header() {
    let header = include_str!("../../../../include/ebpf_opt/heap.h");
    assert_eq!(ebpf_opt(["guard", "--header"]).exits(0).stdout, header);
    assert!(!header.contains("license"));
}

#[test]
fn says_what_a_cancellation_does() {
    let folder = Folder::with(&["guard/list.o", "guard/loops.o"]);
    folder.run("guard list.o -o out.o --on-cancel pass").exits(0).prints(&[
        "Guards placed",
        "list.c:19",
        "bpf_sk_release",
        "stays disabled",
        "A firewall wants --on-cancel drop",
    ]);
    let dropping = folder.run("guard list.o -o out.o --on-cancel drop").exits(0);
    assert!(!dropping.stdout.contains("firewall"));
    folder.run("guard loops.o -o out.o").exits(0).prints(&["No heap is declared", "runs again"]);

    let report =
        folder.run("guard list.o -o out.o --fuel 9 --on-cancel -1 --format json").exits(0).json();
    assert_eq!((&report["fuel"], &report["programs"][0]["on_cancel"]), (&9.into(), &(-1).into()));
    assert_eq!(report["heap"]["bytes"], 1 << 20);
    assert!(report["guards"]["dropped"].as_u64() > Some(0));
}

#[test]
fn refuses_with_status_2_and_writes_nothing() {
    let folder = Folder::with(&["guard/list.o", "guard/refused.o"]);
    for (line, cause) in [
        ("guard refused.o -o out.o", "refused.c:"),
        ("guard list.o -o out.o --kernel 6.1", "needs Linux 6.9"),
        ("guard list.o -o out.o --on-cancel maybe", "pass, drop or"),
        ("guard list.o -o out.o --fuel 0", "fuel must be"),
        ("guard list.o -o out.o", "--on-cancel [serve=]VERDICT"),
        ("guard list.o", "--output"),
    ] {
        folder.run(line).exits(2).says(&[cause]);
    }
    assert_eq!(folder.names(), ["list.o", "refused.o"]);
}

#[test]
fn shows_and_resets_a_loaded_heap() {
    let folder = Folder::with(&["guard/firewall.o"]);
    folder.run("guard firewall.o -o out.o --on-cancel drop --fuel 1000").exits(0);
    if !testing::has_kernel() {
        return;
    }
    folder.run("heap show out.o").exits(2).says(&["out.o is a file"]);
    let loaded = ebpf_opt_verify::load(&folder.read("out.o"), &Default::default()).unwrap();
    let id = loaded.map(".bss").unwrap().id().unwrap();
    let verdict = |start: u64| {
        let packet = [start, 0, 0].map(u64::to_ne_bytes).concat();
        loaded.program("rule_first").unwrap().run(&packet).unwrap().verdict
    };
    let heap = |command: &str| folder.run(&format!("heap {command} {id} --format json")).exits(0);
    assert_eq!(heap("show").json()["disabled"], false);

    assert_eq!([0, 6].map(verdict), [1, 1]);
    folder.run(&format!("heap show {id}")).exits(0).prints(&["disabled", "out of fuel, at line"]);
    assert_eq!(heap("show").json()["cancelled"]["cause"], "out_of_fuel");
    // The lock is still held, so the next run waits in vain.
    assert_eq!(heap("reset --keep-contents").json()["disabled"], false);
    assert_eq!(verdict(6), 1);
    assert_eq!(heap("reset").json()["cancellations"], 2);
    assert_eq!(verdict(6), 3);
}

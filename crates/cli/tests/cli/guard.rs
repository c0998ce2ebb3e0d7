//! `ebpf-opt guard`.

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
    folder.run("guard list.o -o out.o").exits(0).prints(&[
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
        ("guard list.o", "--output"),
    ] {
        folder.run(line).exits(2).says(&[cause]);
    }
    assert_eq!(folder.names(), ["list.o", "refused.o"]);
}

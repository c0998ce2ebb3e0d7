//! What `stats`, `diff` and `check` say of maps, helpers and kernels.

use ebpf_ir::btf::{Kind, Member};
use ebpf_ir::text::assemble;
use ebpf_ir::{Entity, MapStyle, TypeId};
use serde_json::json;

use crate::support::Folder;

const CHECK: &str = "check a.o --baseline base.json --max-growth any";

/// Makes `a.o` the blocklist, with these numbers added to the definition of its first map.
fn build(folder: &Folder, numbers: &[(&str, u32)]) {
    folder.copy("xdp_blocklist.o", "a.o");
    folder.edit("a.o", |object| {
        let symbol = object.symbol_named("blocked_ipv4").unwrap();
        let map = object.maps().into_iter().find(|map| map.symbol == symbol).unwrap();
        let (btf, MapStyle::Btf(variable)) = (object.btf.as_mut().unwrap(), map.style) else {
            panic!("a legacy map")
        };
        let Kind::Variable { ty, .. } = btf[variable].kind else { panic!("no variable") };
        for &(name, length) in numbers {
            let int = TypeId::new(2);
            let array = btf.add_type("", Kind::Array { element: int, index: int, length });
            let pointer = btf.add_type("", Kind::Pointer(array));
            let member = Member { name: btf.add_string(name), ty: pointer, offset: 0 };
            let Kind::Struct { members, .. } = &mut btf[ty].kind else { panic!("no struct") };
            members.push(member);
        }
    });
}

fn with_baseline(numbers: &[(&str, u32)]) -> Folder {
    let folder = Folder::new();
    build(&folder, numbers);
    folder.run(&format!("{CHECK} --update")).exits(0);
    folder
}

#[test]
fn stats_list_maps_helpers_and_the_oldest_kernel() {
    let folder = Folder::with(&["xdp_blocklist.o", "callbacks.o"]);
    let report = folder.run("stats xdp_blocklist.o --format json").exits(0).json();
    let needs = &report["objects"][0]["needs"];
    assert_eq!(needs["helpers"], json!(["bpf_map_lookup_elem"]));
    assert_eq!(needs["maps"]["blocked_ipv6"]["key_size"], 16);
    folder.run("stats xdp_blocklist.o callbacks.o --needs").exits(0).prints(&[
        "hash, 1024 x (16 + 8), 24576 bytes",
        "5.18",
        "bpf_loop",
    ]);
}

#[test]
fn a_pinned_map_must_stay_reusable() {
    for change in [
        ("value_size", 64),
        ("max_entries", 50_000_000),
        ("key_size", 8),
        ("map_flags", 1),
        ("map_extra", 3),
        ("type", 9),
    ] {
        let folder = with_baseline(&[("pinning", 1)]);
        folder.write("old.o", folder.read("a.o"));
        build(&folder, &[("pinning", 1), change]);
        let cause = ["map blocked_ipv4", "can no longer be reused"];
        folder.run(CHECK).exits(1).says(&cause);
        folder.run("diff old.o a.o").exits(0).says(&cause);
        folder.run(&format!("{CHECK} --update")).exits(0);
        folder.run(CHECK).exits(0);
    }
}

#[test]
fn a_change_of_needs_has_a_row_of_csv() {
    let folder = with_baseline(&[("pinning", 1)]);
    folder.write("old.o", folder.read("a.o"));
    build(&folder, &[("pinning", 1), ("max_entries", 2048)]);
    let change =
        ",,,,map blocked_ipv4: max_entries,1024,2048,the pinned map can no longer be reused\n";
    for (line, status, passed) in [(CHECK, 1, false), ("diff old.o a.o", 0, true)] {
        folder.run(&format!("{line} --format csv")).exits(status).prints(&[
            ",need,need_base,need_comp,breaks\n",
            &format!("a.o{}changed,{passed}{change}", ",".repeat(23)),
        ]);
    }
}

#[test]
fn a_map_that_is_not_pinned_may_change() {
    let folder = with_baseline(&[]);
    build(&folder, &[("max_entries", 2048)]);
    folder.run(CHECK).exits(0).prints(&["map blocked_ipv4: max_entries", "2048", "32768"]);
}

#[test]
fn the_oldest_kernel_may_fall_but_not_rise() {
    let folder = with_baseline(&[]);
    folder.edit("a.o", |object| {
        let program = object.programs().next().unwrap();
        object.functions[program].code = assemble("call 208\nr0 = 2\nexit").unwrap();
    });
    folder.run(CHECK).exits(1).says(&["oldest kernel", "to 6.1", "bpf_ktime_get_tai_ns"]);
    folder.run(&format!("{CHECK} --update")).exits(0);
    build(&folder, &[]);
    folder.run(CHECK).exits(0).prints(&["oldest kernel"]);
}

#[test]
fn a_baseline_of_version_1_holds_figures_and_no_needs() {
    let folder = with_baseline(&[("pinning", 1)]);
    let new: serde_json::Value = serde_json::from_slice(&folder.read("base.json")).unwrap();
    folder.write("base.json", json!({"version": 1, "objects": new["objects"]}).to_string());
    let old = ebpf_opt::check::Baseline::parse(&folder.read("base.json")).unwrap();
    let again: serde_json::Value = serde_json::from_str(&old.to_json()).unwrap();
    assert_eq!(again, json!({"version": 1, "objects": new["objects"]}));
    build(&folder, &[("pinning", 1), ("value_size", 64)]);
    folder.run("check a.o --baseline base.json").exits(0).prints(&["1 unchanged"]);
}

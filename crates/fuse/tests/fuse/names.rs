//! Names that clash. Whoever looks one up must find their own map, or none.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::Object;
use ebpf_opt::fuse::{Chain, Member, Unsettled};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{ErrorKind, Options};

use crate::support::*;

/// The port filter, with its program and some of its other names changed.
fn filter(program: &str, changes: &[(&str, &str)]) -> Vec<u8> {
    edited(&fixture("xdp_ports.o"), |object| {
        for &(old, new) in changes.iter().chain(&[("port_filter", program)]) {
            let (symbol, btf) = (object.symbol_named(old).unwrap(), object.btf.as_mut().unwrap());
            object.symbols[symbol].name = new.to_owned();
            let (ty, _) = btf.iter().find(|&(id, _)| btf.name(id) == old).unwrap();
            btf[ty].name = btf.add_string(new);
        }
    })
}

fn maps(bytes: &[u8]) -> BTreeSet<String> {
    let object = Object::read(bytes).unwrap();
    object.maps().iter().map(|map| object.symbol_name(map.symbol).to_owned()).collect()
}

/// The new name of each file's map or variable.
fn renames(members: &[Member]) -> BTreeMap<(String, String), String> {
    let renames = fuse(Chain::new(members.iter().copied())).report.merge.renames;
    renames.into_iter().map(|rename| ((rename.file, rename.from), rename.to)).collect()
}

#[test]
fn nobody_keeps_a_name_that_clashes() {
    let [a, b] = ["firewall", "balancer"].map(|name| filter(name, &[("blocked_ports", "stats")]));
    let output = fuse(chain_of_files(&[&a, &b]));
    assert_eq!(
        maps(&output.bytes),
        ["balancer_stats", "firewall_stats", "verdict_counts"].map(String::from).into()
    );
    let object = Object::read(&output.bytes).unwrap();
    assert!(object.symbol_named("closed_port").is_none());
    assert!(object.symbol_named("balancer_closed_port").is_some());
}

#[test]
fn new_names_ignore_the_order_and_differ_in_the_kernel() {
    let long = ["ingress_filter_for_ipv4", "ingress_filter_for_ipv6", "other", "other"];
    let files = long.map(|name| filter(name, &[]));
    let names = ["a.o", "b.o", "one/c.o", "two/c.o"];
    let mut members =
        Vec::from_iter(names.iter().zip(&files).map(|(n, file)| Member::new(n, file)));
    let forwards = renames(&members);
    members.reverse();
    assert_eq!(renames(&members), forwards);
    let maps = forwards.iter().filter(|(old, _)| old.1 == "blocked_ports");
    assert_eq!(BTreeSet::from_iter(maps.map(|(_, new)| &new[..15])).len(), 4, "{forwards:?}");
}

#[test]
fn a_rename_settles_a_clash() {
    let [a, b] = ["firewall", "balancer"].map(|name| filter(name, &[("blocked_ports", "stats")]));
    let chain = chain_of_files(&[&a, &b]);
    for (member, new, expected) in [
        ("balancer", "lb_stats", ["lb_stats", "stats"]),
        ("2.o", "stats", ["firewall_stats", "stats"]),
    ] {
        let maps = maps(&fuse(chain.clone().rename(member, "stats", new)).bytes);
        assert!(maps.iter().take(2).eq(expected), "{maps:?}");
    }
    for (member, old, new, cause) in [
        ("router", "stats", "x", "no such input"),
        ("balancer", "stars", "x", "its maps are"),
        ("balancer", "stats", "a b", "C identifier"),
        ("balancer", "stats", "closed_port", "something else has that name"),
        ("balancer", "stats", "fused", "something else has that name"),
    ] {
        let error = assert_refused(chain.clone().rename(member, old, new), &[cause]);
        assert_eq!(error.kind(), ErrorKind::Usage);
    }
    let both = chain.rename("1", "stats", "stats").rename("2", "stats", "stats");
    assert_refused(both, &["something else has that name"]);
}

#[test]
fn a_pinned_map_does_not_pass_for_its_namesake() {
    let pins = filter("pins", &[]);
    let own = filter("own", &[("verdict_counts", "totals"), ("blocked_ports", "verdict_counts")]);
    let chain = chain_of_files(&[&pins, &own]);
    let error = assert_refused(chain.clone(), &["verdict_counts", "pinned"]);
    assert!(matches!(error.unsettled(), Some(Unsettled::PinnedNamesake { .. })));
    let maps = maps(&fuse(chain.rename("own", "verdict_counts", "ports")).bytes);
    assert!(maps.iter().eq(["blocked_ports", "ports", "totals", "verdict_counts"]));
}

#[test]
fn a_slots_file_clashes_like_a_member() {
    let bytes = fixture("tail_calls.o");
    let slot = Slot::new("handlers", 2, "on_ipv4").from_file("plugin.o", &bytes);
    let output = Inliner::new("main.o", &bytes).slot(slot).inline(&Options::new()).unwrap();
    let maps = maps(&output.bytes);
    assert!(maps.contains("main_packets") && maps.contains("plugin_packets"), "{maps:?}");
    assert!(!maps.contains("packets"));
    let frozen = &output.report.tail_calls.frozen_slots;
    let programs = frozen.iter().map(|slot| slot.program.as_deref().unwrap());
    assert!(programs.eq(["on_ipv4", "on_ipv6", "plugin_on_ipv4"]), "{frozen:?}");
}

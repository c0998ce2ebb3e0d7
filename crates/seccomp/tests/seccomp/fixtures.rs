//! The stacks that systemd and podman really install.

use ebpf_opt_seccomp::{Abi, Call, Equivalence, Method, describe, equiv, fuse};

use crate::plain;
use crate::support::{checked, fixture, fused};

pub const SYSTEMD: [&str; 3] = ["systemd-memcached", "systemd-redis", "systemd-resolved"];

#[track_caller]
fn fuses_within(name: &str, instructions: usize) {
    let stack = fixture(name);
    let (code, report) = fused(&stack, 3000);
    assert!(report.proved && report.method == Method::Search, "{name}: {report:?}");
    assert!(code.len() <= instructions && report.longest_path <= 20, "{name}: {report:?}");
    assert_eq!(report.warnings, [], "{name}");
    let code = [code];
    for (arch, number) in
        Abi::all().flat_map(|abi| abi.calls().map(move |(number, _)| (abi.arch(), number)))
    {
        let call = Call { arch, number, ..Call::default() };
        assert_eq!(plain::verdict(&code, &call), plain::verdict(&stack, &call), "{name}: {call}");
        assert!(
            plain::is_cached(&code, &call) || !plain::is_cached(&stack, &call),
            "{name}: {call}"
        );
    }
}

#[test]
fn systemd_stacks() {
    SYSTEMD.into_iter().for_each(|name| fuses_within(name, 150));
}

#[test]
fn a_container_profile_alone_and_with_each_systemd_stack() {
    fuses_within("podman-tree", 300);
    fuses_within("podman-linear", 300);
    for name in SYSTEMD {
        fuses_within(&format!("podman-tree+{name}"), 300);
        fuses_within(&format!("{name}+podman-tree"), 300);
    }
}

#[test]
fn copies_of_one_filter_cost_nothing() {
    for name in ["kfuse-synthetic", "kfuse-synthetic-arg"] {
        assert_eq!(fused(&fixture(&[name; 160].join("+")), 100).0.len(), 4);
    }
}

#[test]
fn equal_stacks_give_equal_bytes() {
    let [tree, linear] = ["podman-tree", "podman-linear"].map(|name| checked(&fixture(name)));
    assert_eq!(equiv(&tree, &linear), Ok(Equivalence::Equivalent));
    let (fused, _) = fuse(&tree).unwrap();
    assert_eq!(fuse(&linear).unwrap().0, fused);
    assert_eq!(fuse(std::slice::from_ref(&fused)).unwrap().0, fused);
}

#[test]
fn a_missing_filter_is_found_by_a_named_call() {
    let whole = checked(&fixture("systemd-redis"));
    let without_personality = [&whole[..32], &whole[33..]].concat();
    let Ok(Equivalence::Different(found)) = equiv(&whole, &without_personality) else { panic!() };
    assert_eq!(
        found.to_string(),
        "personality(1, 0, 0, 0, 0, 0) on x86-64 gets ERRNO(EPERM) from the first and ALLOW from the second"
    );
}

#[test]
fn describes_each_abi() {
    let description = describe(&checked(&fixture("podman-tree"))).unwrap();
    let rule = |abi, name| {
        let table = description.abis.iter().find(|table| table.abi == abi).unwrap();
        let rule = table.calls.iter().find(|rule| rule.name == name).unwrap();
        (rule.number, rule.outcome.to_string(), rule.cached)
    };
    assert_eq!(rule(Abi::X86_64, "read"), (0, "ALLOW".into(), true));
    assert_eq!(rule(Abi::X32, "ioctl"), (0x4000_0202, "ALLOW".into(), false));
    assert_eq!(rule(Abi::I386, "reboot"), (88, "ALLOW".into(), true));
    assert_eq!(rule(Abi::I386, "swapon"), (87, "ERRNO(EPERM)".into(), false));
    assert_eq!(
        rule(Abi::X86_64, "socket"),
        (41, "ALLOW or ERRNO(EINVAL) by arg0, arg2".into(), false)
    );
    assert_eq!(rule(Abi::Aarch64, "newfstatat"), (79, "KILL_THREAD".into(), false));
}

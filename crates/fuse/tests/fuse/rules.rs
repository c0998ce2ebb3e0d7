//! Which rule a chain follows, and what is refused or warned of.

use ebpf_ir::Object;
use ebpf_opt::fuse::{Chain, Hook, Layout, Member, Report};
use ebpf_opt_oracle::link::link;
use ebpf_opt_oracle::machine::Machine;
use ebpf_opt_verify::testing;

use crate::support::*;

#[track_caller]
fn assert_warns(report: &Report, part: &str) {
    assert!(report.warnings.iter().any(|warning| warning.contains(part)), "{:?}", report.warnings);
}

#[test]
fn sections_choose_the_rule() {
    let chain = |sections: [&str; 2]| {
        assembled(&[(sections[0], "a", "r0 = 3; exit"), (sections[1], "b", "r0 = 2; exit")])
    };
    for (sections, hook, result) in [
        (["tc", "classifier"], Hook::Tc, 2),
        (["tc/ingress", "tcx/ingress"], Hook::Tcx, 3),
        (["netkit/peer", "netkit/peer"], Hook::Netkit, 3),
    ] {
        let output = fuse(chain_of(&chain(sections), &["a", "b"]));
        assert_eq!(output.report.hook, hook);
        if testing::has_kernel() {
            assert_eq!(verdict(&load(&output.bytes), "fused", &datagram(1)), result);
        }
    }
    assert_eq!(
        assert_refused(
            chain_of(&chain(["tc", "tcx/egress"]), &["a", "b"]),
            &["different chain rules"],
        )
        .remedy(),
        Some(&ebpf_opt::Remedy::ChooseHook)
    );
    assert_refused(
        chain_of(&chain(["tcx/ingress", "tcx/egress"]), &["a", "b"]),
        &["attach targets"],
    );
}

#[test]
fn a_sleepable_member_is_told_from_another_target() {
    for (sections, cause) in [
        (["lsm/file_open", "lsm.s/file_open"], "only one is sleepable"),
        (["fentry.s/f", "fentry/f"], "only one is sleepable"),
        (["lsm/file_open", "lsm.s/bprm_check_security"], "different attach targets"),
    ] {
        let bytes =
            assembled(&[(sections[0], "a", "r0 = 0; exit"), (sections[1], "b", "r0 = 0; exit")]);
        assert_refused(chain_of(&bytes, &["a", "b"]), &[cause]);
    }
}

#[test]
fn what_one_program_cannot_stand_for_is_refused() {
    let bytes = fixture("chains/hazards.o");
    for (members, cause) in [
        (["stores_0", "stores_0"], "cgroup local storage"),
        (["cookie_0", "cookie_0"], "bpf_get_attach_cookie"),
        (["one_0", "other_0"], "different attach targets"),
        (["classic_0", "throws_0"], "bpf_throw"),
        (["fickle_0", "fickle_0"], "bpf_sk_assign"),
        (["linear_0", "classic_0"], "different types"),
        (["linear_0", "filter_0"], "form no chain"),
    ] {
        assert_eq!(
            assert_refused(chain_of(&bytes, &members), &[cause]).input(),
            Some(1),
            "{cause}"
        );
    }
    assert_eq!(
        assert_refused(chain_of(&bytes, &["untyped_0"]), &["does not say which hook"]).remedy(),
        Some(&ebpf_opt::Remedy::ChooseHook)
    );
    assert_eq!(
        assert_refused(chain_of(&bytes, &["linear_0"]).hook(Hook::Tc), &["not tc"]).remedy(),
        Some(&ebpf_opt::Remedy::LeaveOutHook)
    );
    assert_refused(chain_of(&bytes, &["one_0"]).continue_on("1", ["0"]), &["every member runs"]);
    assert_refused(chain_of(&bytes, &["classic_0"]).by_priority(true), &["libxdp's order"]);
    assert_refused(chain_of(&bytes, &["linear_0"]).continue_on("2", ["TX"]), &["is no member"]);
    assert_refused(chain_of(&bytes, &["linear_0"]).continue_on("1", ["OK"]), &["XDP_PASS"]);
    assert_refused(chain_of(&bytes, &["linear_0"]).name("a b"), &["C identifier"]);
    assert_refused(Chain::new([]), &["1 to 4096 members"]);
}

#[test]
fn what_can_be_mended_is() {
    let bytes = fixture("chains/hazards.o");
    let report = |members: &[&str]| fuse(chain_of(&bytes, members)).report;
    assert_warns(&report(&["one_0", "cookie_0"]), "that member's cookie");
    let mixed = report(&["fragments_0", "linear_0"]);
    assert_warns(&mixed, "does not support XDP fragments");
    assert_eq!(mixed.section, "xdp");
    assert_eq!(report(&["fragments_0", "fragments_0"]).section, "xdp.frags");
    assert_eq!(report(&["untyped_0", "linear_0"]).hook, Hook::Xdp);
    assert_eq!(report(&["sample_0", "sample_0"]).hook, Hook::PerfEvent);
    assert_eq!(report(&["remote_0", "remote_0"]).hook, Hook::Lirc);
    let shared = fuse(chain_of(&bytes, &["stores_0", "stores_0"]).share("storage"));
    assert!(shared.report.merge.shared.contains(&"storage".to_owned()));
}

#[test]
fn a_member_behind_one_that_always_stops() {
    let bytes = fixture("chains/hazards.o");
    let chain = chain_of(&bytes, &["vendor_0", "classic_0"]).hook(Hook::Tcx);
    let (stopped, continued) = (fuse(chain.clone()), fuse(chain.continue_on("vendor_0", ["OK"])));
    assert_warns(&stopped.report, "classic_0 is unreachable");
    assert_eq!(continued.report.warnings, []);
    if testing::has_kernel() {
        for (output, trace) in [(stopped, 0x1u32), (continued, 0x11)] {
            let options = ebpf_opt_verify::Options::new();
            let loaded = ebpf_opt_verify::load(&output.bytes, &options).unwrap();
            verdict(&loaded, "fused", &datagram(1));
            let script = loaded.map("script").unwrap().lookup(&[0; 4]).unwrap().unwrap();
            assert_eq!(script[36..], trace.to_ne_bytes());
        }
    }
}

#[test]
fn a_chain_grows_by_fusing_again() {
    let [first, stopper, dropper] = [0, 2, 1].map(|n| fixture(&format!("chains/xdp_{n}.o")));
    let pair = fuse(chain_of_files(&[&first, &dropper]));
    let grown = fuse(chain_of_files(&[&pair.bytes, &stopper]));
    assert_eq!(grown.report.warnings, []);
    if testing::has_kernel() {
        let loaded = load(&grown.bytes);
        let script = loaded.map("script").unwrap();
        let words = [2u32, 1, 3, 0, 0, 0, 0, 0, 0, 0];
        script.update(&[0; 4], words.map(u32::to_ne_bytes).as_flattened()).unwrap();
        assert_eq!(verdict(&loaded, "fused", &datagram(1)), 3);
        assert_eq!(script.lookup(&[0; 4]).unwrap().unwrap()[36..], 0x123u32.to_ne_bytes());
    }
    let stops_on_pass = fuse(chain_of_files(&[&first, &stopper]));
    let report = fuse(chain_of_files(&[&stops_on_pass.bytes, &dropper])).report;
    assert_warns(&report, "differs from fusing all at once");
}

/// Linux 6.1 and 6.12 take such a subprogram to return only what its own exits do.
#[test]
fn stock_a_member_that_can_leave_early_stays_a_subprogram() {
    let [tail_calls, ports, network] =
        ["tail_calls.o", "xdp_ports.o", "chains/network.o"].map(fixture);
    let xdp = fuse(Chain::new([
        Member::new("tail_calls.o", &tail_calls).program("dispatch"),
        Member::new("ports.o", &ports),
    ]));
    let tc = fuse(chain_of(&network, &["loader_0", "tc_1"]));
    for output in [&xdp, &tc] {
        let layouts = Vec::from_iter(output.report.members.iter().map(|member| member.layout));
        assert_eq!(layouts, [Layout::Subprogram, Layout::Flat]);
    }
    if testing::has_kernel() {
        let loaded = load(&xdp.bytes);
        assert_eq!(
            [datagram(23), vec![0; 64]].map(|packet| verdict(&loaded, "fused", &packet)),
            [3, 2]
        );
        let loaded = load(&tc.bytes);
        for (loads_too_far, result) in [(0, 2), (1, 0)] {
            let words = [0u32, 2, 0, loads_too_far, 0, 0, 0, 0, 0, 0].map(u32::to_ne_bytes);
            loaded.map("script").unwrap().update(&[0; 4], words.as_flattened()).unwrap();
            assert_eq!(verdict(&loaded, "fused", &datagram(1)), result);
        }
    }
}

/// Without an attach type the kernel allows no flag, so the verifier must see that none is set.
#[test]
fn stock_a_verdict_that_varies_stays_in_range() {
    for (section, mask) in [("cgroup/skb", 1), ("cgroup_skb/ingress", 1), ("cgroup_skb/egress", 3)]
    {
        let varies = format!("r0 = *(u32 *)(r1 + 0); r0 &= {mask}; exit");
        let bytes = assembled(&[(section, "varies", &varies), (section, "allows", "r0 = 1; exit")]);
        for members in [["varies", "allows"], ["varies", "varies"]] {
            let output = fuse(chain_of(&bytes, &members));
            if testing::has_kernel() {
                let loaded = load(&output.bytes);
                assert_eq!(
                    [60, 61].map(|length| verdict(&loaded, "fused", &datagram(1)[..length]) & 1),
                    [0, 1]
                );
            }
        }
    }
}

const TAIL_CALLER: &str = "r2 = sym6 ll; r3 = 0; call 12; r0 = 1; exit";

#[test]
fn stock_a_hook_that_cannot_deny_gets_a_plain_verdict() {
    for section in ["cgroup/recvmsg4", "cgroup/getsockname6", "lsm_cgroup/inet_csk_clone"] {
        let bytes = assembled(&[(section, "a", TAIL_CALLER), (section, "b", "r0 = 1; exit")]);
        let output = fuse(chain_of(&bytes, &["a", "b"]));
        if testing::in_guest() || testing::has_kernel() && !section.starts_with("lsm") {
            assert!(load(&output.bytes).program("fused").is_ok());
        }
    }
}

#[test]
fn a_tail_caller_keeps_its_attach_type() {
    let chain =
        |other| assembled(&[("cgroup/skb", "a", TAIL_CALLER), (other, "b", "r0 = 1; exit")]);
    assert_refused(chain_of(&chain("cgroup_skb/egress"), &["a", "b"]), &["give all one section"]);
    assert_eq!(fuse(chain_of(&chain("cgroup_skb/ingress"), &["a", "b"])).report.hook, Hook::Cgroup);
}

#[test]
fn each_may_goto_keeps_a_budget_of_its_own() {
    let text = "top:; may_goto out; call 7; goto top; out:; r0 = 2; exit";
    let bytes = assembled(&[("xdp", "a", text), ("xdp", "b", text)]);
    let members = fuse(chain_of(&bytes, &["a", "b"])).report.members;
    assert_eq!([members[0].layout, members[1].layout], [Layout::Flat, Layout::Subprogram]);
}

#[test]
fn an_older_name_of_an_xdp_section_keeps_its_meaning() {
    let chain =
        |[a, b]: [&str; 2]| assembled(&[(a, "a", "r0 = 2; exit"), (b, "b", "r0 = 2; exit")]);
    for (sections, fused) in [
        (["xdp.frags/a", "xdp.frags/b"], "xdp.frags"),
        (["xdp_devmap/a", "xdp_devmap/b"], "xdp/devmap"),
        (["xdp.frags_cpumap/a", "xdp.frags/cpumap"], "xdp.frags/cpumap"),
        (["xdp.frags/devmap", "xdp_devmap/b"], "xdp/devmap"),
        (["xdp_devmap", "xdp_filter"], "xdp"),
        (["?xdp/a", "?xdp/b"], "?xdp"),
    ] {
        assert_eq!(fuse(chain_of(&chain(sections), &["a", "b"])).report.section, fused);
    }
    assert_refused(chain_of(&chain(["xdp", "xdp_devmap/b"]), &["a", "b"]), &["attach targets"]);
}

#[test]
fn a_member_without_a_priority_has_libxdps_default() {
    let [sixty, unstated] = [0, 2].map(|n| fixture(&format!("chains/xdp_{n}.o")));
    let pair = fuse(chain_of_files(&[&sixty, &unstated]));
    // At 50 the name decides, and at 60 the pair would come last.
    let members = fuse(chain_of_files(&[&unstated, &pair.bytes]).by_priority(true)).report.members;
    assert_eq!(members[0].program, "fused");
}

#[test]
fn a_trampoline_stops_on_any_of_64_bits() {
    let section = "fmod_ret/security_inode_readlink";
    let bytes = assembled(&[
        (section, "wide", "call 7; r0 <<= 32; exit"),
        (section, "denies", "r0 = -1; exit"),
    ]);
    let object = Object::read(&fuse(chain_of(&bytes, &["wide", "denies"])).bytes).unwrap();
    let image = link(&object).unwrap();
    assert_eq!(Machine::new(&image).run("fused", &datagram(1)).unwrap().result as u32, 0);
}

#[test]
fn cb_is_cleared_wherever_core_finds_it() {
    let output = fuse(chain_of(&fixture("chains/relocated.o"), &["writes", "expects_zero"]));
    if testing::has_kernel() {
        assert_eq!(verdict(&load(&output.bytes), "fused", &datagram(1)), 1);
    }
}

/// The kernel would bring back the first member's socket.
#[test]
fn a_later_member_may_not_replace_a_socket_by_null() {
    let look_up =
        "r6 = r1; *(u32 *)(r10 - 4) = 0; r1 = sym2 ll; r2 = r10; r2 += -4; call 1; r7 = r0";
    let member = |test: &str, socket: &str, flags: u32| {
        format!(
            "{look_up}; {test}r1 = r6; r2 = {socket}; r3 = {flags}; call 124; out:; r0 = 1; exit"
        )
    };
    let is_null = "if r0 == 0 goto out; ";
    let bytes = assembled(&[
        ("sk_lookup", "tested", &member(is_null, "r7", 1)),
        ("sk_lookup", "yields", &member("", "r7", 0)),
        ("sk_lookup", "untested", &member("", "r7", 1)),
        ("sk_lookup", "clears", &member(is_null, "0", 1)),
    ]);
    assert_eq!(fuse(chain_of(&bytes, &["clears", "tested", "yields"])).report.members.len(), 3);
    for later in ["untested", "clears"] {
        assert_refused(chain_of(&bytes, &["tested", later]), &[later, "NULL"]);
    }
}

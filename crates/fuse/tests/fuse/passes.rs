//! The rewrites across seams can be chosen and counted like any other.

use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{Level, Options, Report};
use ebpf_opt_oracle::link::link;
use ebpf_opt_oracle::machine::Machine;

use crate::support::*;

const RULES: u16 = 9;

fn seam_passes() -> Vec<&'static str> {
    let names = ebpf_opt::passes().into_iter().map(|pass| pass.name);
    names.filter(|name| name.starts_with("seam-")).collect()
}

/// Rules that each drop one port, fused or linked by tail calls.
fn joined(options: &Options, is_fused: bool) -> (Vec<u8>, Report) {
    let rule = |n: u16| {
        let call = if is_fused {
            String::new()
        } else {
            format!("r2 = sym6 ll; r3 = {}; call 12; ", n + 1)
        };
        let text = format!(
            "r2 = *(u32 *)(r1 + 0); r3 = *(u32 *)(r1 + 4); r4 = r2; r4 += 42; if r4 > r3 goto out; \
            r2 = *(u8 *)(r2 + 37); r0 = 1; if r2 != {} goto out; exit; out:; {call}r0 = 2; exit",
            3 * n + 1
        );
        (if n == 0 && !is_fused { "fused".to_owned() } else { format!("rule{n}") }, text)
    };
    let rules = Vec::from_iter((0..RULES).map(rule));
    let bytes =
        assembled(&Vec::from_iter(rules.iter().map(|(name, text)| ("xdp", &**name, &**text))));
    let names = Vec::from_iter(rules.iter().map(|rule| &*rule.0));
    if is_fused {
        let output = chain_of(&bytes, &names).fuse(options).unwrap();
        return (output.bytes, output.report.optimization);
    }
    let slots = names.iter().zip(0..).map(|(name, index)| Slot::new("jumps", index, name));
    let inliner = slots.fold(Inliner::new("in.o", &bytes).closed("jumps"), Inliner::slot);
    let output = inliner.inline(options).unwrap();
    (output.bytes, output.report.optimization)
}

fn rewrites(report: &Report) -> usize {
    report.passes.iter().map(|pass| pass.rewrites).sum()
}

#[test]
fn each_is_reported_and_can_be_left_out() {
    let fired = |options: &Options| {
        let passes = joined(options, true).1.passes.into_iter().map(|pass| pass.name);
        Vec::from_iter(passes.filter(|name| name.starts_with("seam-")))
    };
    assert_eq!(fired(&Options::new()), seam_passes());
    for pass in seam_passes() {
        assert!(!fired(&Options::new().skip(pass)).iter().any(|name| name == pass));
    }
    let untouched = joined(&Options::new().level(Level::Off), true);
    let code = |bytes: &[u8]| ebpf_ir::Object::read(bytes).unwrap().functions;
    assert!(code(&joined(&Options::new().max_rewrites(0), true).0) == code(&untouched.0));
    assert_eq!(joined(&Options::new(), true).1.slots_before, untouched.1.slots_before);
}

#[test]
fn they_can_stop_after_any_rewrite() {
    for is_fused in [true, false] {
        let options = Options::new().passes(seam_passes());
        let all = rewrites(&joined(&options, is_fused).1);
        for limit in (0..40).chain((40..all).step_by(17)) {
            let (bytes, report) = joined(&options.clone().max_rewrites(limit), is_fused);
            assert_eq!(rewrites(&report), limit.min(all));
            let image = link(&ebpf_ir::Object::read(&bytes).unwrap()).unwrap();
            for port in 0..4 * RULES {
                let expected = if port % 3 == 1 && port < 3 * RULES { 1 } else { 2 };
                let found = Machine::new(&image).run("fused", &datagram(port)).unwrap().result;
                assert_eq!(found, expected, "{limit} rewrites, port {port}");
            }
        }
        assert_eq!(rewrites(&joined(&Options::new().max_rewrites(1), is_fused).1), 1);
    }
}

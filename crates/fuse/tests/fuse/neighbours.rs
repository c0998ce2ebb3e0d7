//! A program means the same, and costs the verifier about the same, beside another as alone.

use std::path::{Path, PathBuf};
use std::{env, fs};

use ebpf_ir::{Object, Op, Reloc};
use ebpf_opt::fuse::{Chain, Layout, Member};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{Level, Options};
use ebpf_opt_oracle::link::link;
use ebpf_opt_oracle::machine::Machine;
use ebpf_opt_verify::{self as verify, testing};

use crate::support::*;

pub const FOLDER_VARIABLE: &str = "EBPF_OPT_NEIGHBOURS";
const TARGETS: [&str; 2] = ["reads", "lends"];
const CHAINS: [[&str; 2]; 11] = [
    ["spills", "reads"],
    ["spills", "lends"],
    ["xdp_asks", "xdp_last"],
    ["xdp_computes", "xdp_last"],
    ["xdp_shifts", "xdp_last"],
    ["tc_asks", "tc_last"],
    ["egress_asks", "egress_last"],
    ["connect_asks", "connect_last"],
    ["lsm_asks", "lsm_last"],
    ["tc_keeps", "tc_last"],
    ["egress_keeps", "egress_last"],
];

/// Writes the outputs for the tests in a guest, where making them is slow.
pub fn save_outputs(folder: &Path) {
    let [apart, linked] = ["chains/neighbours.o", "chains/linked_neighbours.o"].map(fixture);
    for members in CHAINS {
        fs::write(folder.join(members.join("-")), fuse(chain_of(&apart, &members)).bytes).unwrap();
    }
    for target in TARGETS {
        let inliner = Inliner::new("in.o", &linked).slot(Slot::new("next", 0, target));
        let output = inliner.inline(&Options::new()).unwrap();
        assert_eq!(output.report.tail_calls.inlined[0].targets, [target]);
        fs::write(folder.join(target), output.bytes).unwrap();
    }
}

fn saved_outputs() -> Option<PathBuf> {
    env::var_os(FOLDER_VARIABLE).filter(|_| testing::in_guest()).map(PathBuf::from)
}

fn processed(bytes: &[u8], program: &str) -> u32 {
    let report = verify::verify(bytes, &verify::Options::new().only(program)).unwrap();
    let program = report.programs.iter().find(|own| own.name == program).unwrap();
    program.verdict.cost().unwrap_or_else(|| panic!("{program:#?}")).processed
}

fn ops(bytes: &[u8], function: &str) -> Vec<Op> {
    let object = Object::read(bytes).unwrap();
    let cfg = object.functions[object.function_named(function).unwrap()].lift().unwrap();
    cfg.insns().map(|insn| insn.op).collect()
}

#[test]
#[ignore = "needs a guest"]
fn stock_members_cost_together_what_they_cost_apart() {
    let Some(folder) = saved_outputs() else { return };
    let bytes = fixture("chains/neighbours.o");
    for members in CHAINS {
        let apart: u32 = members.iter().map(|member| processed(&bytes, member)).sum();
        let together = processed(&fs::read(folder.join(members.join("-"))).unwrap(), "fused");
        assert!(together <= apart * 3 / 2 + 200, "{members:?}: {apart} became {together}");
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_a_target_finds_no_pointer_in_the_frame() {
    let Some(folder) = saved_outputs() else { return };
    for target in TARGETS {
        assert!(processed(&fs::read(folder.join(target)).unwrap(), "spills") < 1000);
    }
}

/// Linux 6.1 gives no global function the context of an LSM hook or a tracepoint.
#[test]
fn a_chain_that_the_verifier_cannot_afford_is_made_to_fit() {
    let bytes = fixture("chains/neighbours.o");
    for members in [["lsm_keeps", "lsm_last"], ["tracepoint_asks", "tracepoint_last"]] {
        let chain = chain_of(&bytes, &members);
        let is_fitted = |options| {
            let warnings = chain.fuse(&options).unwrap().report.warnings;
            warnings.iter().any(|warning| warning.kind == ebpf_opt::WarningKind::Fitted)
        };
        assert!(is_fitted(Options::new()));
        assert!(!is_fitted(Options::new().kernel(ebpf_opt::KernelVersion::new(6, 12))));
    }
}

#[test]
fn an_undefined_symbol_may_be_an_offset_into_the_packet() {
    let output = fuse(chain_of(&fixture("chains/patched.o"), &["writes", "reads"]));
    let mut object = Object::read(&output.bytes).unwrap();
    let offset = object.symbol_named("ttl_offset").unwrap();
    for slot in object.functions.iter_mut().flat_map(|(_, function)| &mut function.code.slots) {
        if matches!(slot.reloc, Some(Reloc::Symbol { symbol, .. }) if symbol == offset) {
            (slot.raw.imm, slot.reloc) = (22, None);
        }
    }
    let image = link(&object).unwrap();
    assert_eq!(Machine::new(&image).run("fused", &[1; 64]).unwrap().result, 2);
}

#[test]
fn the_seams_drop_no_load_of_shared_memory() {
    let text = "r2 = sym1 ll; r3 = *(u32 *)(r2 + 0); r3 = *(u32 *)(r2 + 0); r0 = 2; exit";
    let bytes = assembled(&[("xdp", "a", text), ("xdp", "b", text)]);
    let seams = ebpf_opt::passes().into_iter().map(|pass| pass.name);
    let options = Options::new().passes(seams.filter(|name| name.starts_with("seam-")));
    let output = chain_of(&bytes, &["a", "b"]).fuse(&options).unwrap();
    assert!(!output.report.optimization.passes.is_empty());
    assert_eq!(ops(&output.bytes, "fused").iter().filter(|op| op.access().is_some()).count(), 4);
}

const TYPE_READERS: [&str; 5] =
    ["reads_type", "discards_type", "callee_reads_type", "relocates_type", "reads_both"];
const TIME_USERS: [&str; 4] = ["reads_time", "writes_time", "callee_reads_time", "may_read_type"];

#[test]
fn a_read_of_tstamp_type_is_not_fused_with_code_that_lacks_it() {
    let bytes = fixture("chains/timestamps.o");
    for reader in TYPE_READERS {
        for user in TIME_USERS {
            assert_refused(chain_of(&bytes, &[reader, user]), &[reader, user, "tstamp_type"]);
            assert_refused(chain_of(&bytes, &[user, reader]), &[reader, user, "tstamp_type"]);
        }
        fuse(chain_of(&bytes, &[reader, "reads_both", "discards_type", "reads_neither"]));
    }
    fuse(chain_of(&bytes, &["reads_time", "writes_time", "callee_reads_time"]));

    let options = Options::new().passes(["seam-tests", "seam-dead-code"]);
    let output = chain_of(&bytes, &["discards_type", "reads_neither"]).fuse(&options).unwrap();
    let offsets = ops(&output.bytes, "fused").into_iter().filter_map(|op| op.access());
    assert_eq!(offsets.filter(|(at, _)| at.const_offset() == Some(180)).count(), 1);
}

#[test]
fn a_read_of_tstamp_type_is_not_inlined_beside_code_that_lacks_it() {
    let bytes = fixture("chains/timestamps.o");
    for reader in TYPE_READERS {
        let slots = [Slot::new("next", 0, reader), Slot::new("next", 1, "writes_time")];
        let inliner = slots.into_iter().fold(Inliner::new("in.o", &bytes), Inliner::slot);
        let calls = inliner.inline(&Options::new().level(Level::Off)).unwrap().report.tail_calls;
        assert_eq!(calls.inlined[0].targets, ["writes_time"]);
        assert!(calls.kept[0].reason.contains("tstamp_type"), "{calls:?}");
    }
}

#[test]
fn a_stack_trace_keeps_its_depth() {
    let trace = "r6 = r1; r2 = sym1 ll; r3 = 64; r4 = 0; call 67";
    let calls = format!("{trace}; r1 = r6; r2 = sym6 ll; r3 = 0; call 12; r0 = 0; exit");
    let flat = format!("{trace}; r0 = 0; exit");
    let bytes = assembled(&[("raw_tp", "flat", &flat), ("raw_tp", "calls", &calls)]);
    let members = fuse(chain_of(&bytes, &["flat", "calls"])).report.members;
    assert!(members.iter().all(|member| member.layout == Layout::Flat));
    assert_refused(chain_of(&bytes, &["calls", "flat"]), &["stack trace", "one frame deeper"]);
}

#[test]
fn what_the_kernel_denies_a_tail_caller_is_not_fused_with_one() {
    let bytes = assembled(&[
        ("kprobe/f", "overrides", "r2 = -1; call 58; r0 = 0; exit"),
        ("kprobe/f", "calls", "r2 = sym6 ll; r3 = 0; call 12; r0 = 0; exit"),
    ]);
    assert_refused(chain_of(&bytes, &["overrides", "calls"]), &["bpf_override_return"]);
    let calls =
        assembled(&[("cgroup_skb/egress", "calls", "r2 = sym6 ll; r3 = 0; call 12; r0 = 1; exit")]);
    let hazards = fixture("chains/hazards.o");
    let members = [Member::new("1.o", &calls), Member::new("2.o", &hazards).program("stores_0")];
    assert_refused(Chain::new(members).license("GPL"), &["lack the cgroup local storage"]);
}

#[test]
fn an_entry_takes_on_no_read_past_its_event() {
    let entry = "r0 = *(u64 *)(r1 + 8); r2 = sym6 ll; r3 = 0; call 12; r0 = 0; exit";
    for (section, offset, is_inlined) in [("tp/a/b", 16, true), ("tp", 8, true), ("tp", 16, false)]
    {
        let target = format!("r0 = *(u64 *)(r1 + {offset}); exit");
        let bytes = assembled(&[("tp/a/b", "entry", entry), (section, "target", &target)]);
        let inliner = Inliner::new("in.o", &bytes).slot(Slot::new("jumps", 0, "target"));
        let calls = inliner.inline(&Options::new()).unwrap().report.tail_calls;
        assert_eq!(calls.kept.is_empty(), is_inlined, "{section}, {offset}");
    }
}

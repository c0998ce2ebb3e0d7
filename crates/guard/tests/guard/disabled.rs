//! Where a disabled program stops, what the time budget does, and how an object is reset.

use ebpf_opt::guard::{CONTROL_MAP, Cancellation, HEAP_MAP, Live, Location};
use ebpf_opt_verify::testing;

use crate::support::*;

const RULES: [&str; 6] = [
    "rule_first",
    "rule_in_callee",
    "rule_in_callback",
    "rule_with_loop",
    "holding_a_reservation",
    "holding_two",
];

#[test]
fn kernel_applies_the_rules_before_the_first_use_of_the_heap() {
    need_kernel!();
    for options in each_way() {
        let firewall = Running::with("firewall", &options);
        firewall.control().set_fuel(1000).unwrap();
        assert_eq!(firewall.call("rule_first", 6, 0), collatz(6));
        assert_eq!(firewall.try_call("rule_first", 0, 0), Err(XDP_PASS));
        for program in RULES {
            assert_eq!(firewall.try_call(program, 666, 0), Ok(0), "{program}");
            assert_eq!(firewall.try_call(program, 7, 0), Err(XDP_PASS), "{program}");
        }
        assert_eq!(word(&firewall.loaded.variable("seen").unwrap()), 4);
        assert_eq!(firewall.control().cancellations(), 1);

        firewall.live().reset().unwrap();
        for program in RULES {
            assert_eq!(firewall.try_call(program, 7, 0), Ok(collatz(7)), "{program}");
        }
    }
}

#[test]
fn kernel_cancels_a_slow_run_before_its_own_budget_ends_it() {
    need_kernel!();
    let slow = Running::new("slow");
    let rounds = 1 << 23;
    slow.control().set_fuel(rounds).unwrap();
    // Emulation takes seconds for the rounds that go by before the time counts.
    let programs = ["slow_arithmetic", "slow_helper", "own_may_goto", "large_program"];
    for (count, program) in (1..).zip(&programs[..if testing::in_guest() { 1 } else { 4 }]) {
        assert_eq!(slow.try_call(program, 2000, 3), Ok(55), "{program}");
        assert_eq!(slow.try_call(program, rounds.into(), 3), Err(XDP_PASS), "{program}");
        let state = slow.live().state().unwrap();
        assert!(
            matches!(state.cancelled, Some(Cancellation::OutOfTime { line: 1.. })),
            "{state:?}"
        );
        assert_eq!((state.disabled, state.cancellations), (true, count));
        assert_eq!(slow.try_call(program, 1, 3), Err(XDP_PASS), "{program}");
        slow.live().reset().unwrap();
    }
}

#[test]
fn a_loaded_object_is_found_from_either_map() {
    need_kernel!();
    let program = Running::new("firewall");
    let ids = [CONTROL_MAP, HEAP_MAP, "events"].map(|name| program.map_id(name));
    let state = |id| Live::find(&[Location::MapId(id)]).unwrap().state().unwrap();
    let fresh = state(ids[0]);
    assert_eq!((fresh.control_map, fresh.heap.as_ref().unwrap().map), (ids[0], ids[1]));
    assert_eq!([state(ids[1]), state(ids[2])], [fresh.clone(), fresh.clone()]);
    program.call("rule_first", 6, 0);
    let fresh_bytes = |state: ebpf_opt::guard::State| state.heap.unwrap().fresh_bytes;
    assert_eq!(fresh_bytes(state(ids[1])), fresh_bytes(fresh) - 16);

    let other = Running::new("loops");
    assert_eq!(other.live().state().unwrap().heap, None);
    let both = [ids[0], other.map_id(CONTROL_MAP)].map(Location::MapId);
    assert!(Live::find(&both).unwrap_err().to_string().contains("name one"));
}

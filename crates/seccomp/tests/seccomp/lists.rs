//! Long lists of argument values, in filters of any length.

use ebpf_opt_seccomp::{Equivalence, Method, Raw, Report, equiv};
use fastrand::Rng;

use crate::generate::pick;
use crate::plain;
use crate::random::seeds;
use crate::support::*;

const IOCTL: u32 = 16;
const DENIED: u32 = ERRNO | 1;

fn random_values(count: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(7);
    (0..count).map(|_| rng.u32(..)).collect()
}

/// One comparison for each value of A that gets `verdict`. Other values fall through.
fn packed(values: &[u32], verdict: u32) -> Vec<Raw> {
    let group = |values: &[u32]| {
        let test = |(left, &value): (usize, _)| jump(JEQ, value, left as u8, u8::from(left == 0));
        Vec::from_iter((0..values.len()).rev().zip(values).map(test).chain([ret(verdict)]))
    };
    values.chunks(250).flat_map(group).collect()
}

/// A whole rule for each request, as a simple generator writes them. Other calls fall through.
fn rule_for_each(requests: &[u32]) -> Vec<Raw> {
    let rule = |&request| {
        [LD_NR, jump(JEQ, IOCTL, 0, 3), ld_arg(1), jump(JEQ, request, 0, 1), ret(DENIED)]
    };
    requests.iter().flat_map(rule).collect()
}

/// A rule that no diagram holds. Other calls fall through.
fn product_rule(number: u32) -> Vec<Raw> {
    let product = [ld_arg(0), TAX, ld_arg(2), op(MUL_X, 0), jump(JEQ, 35, 0, 1), ret(TRAP)];
    [&[LD_NR, jump(JEQ, number, 0, 6)], &product[..]].concat()
}

fn or_allow(parts: &[&[Raw]]) -> Vec<Raw> {
    [parts.concat(), vec![ret(ALLOW)]].concat()
}

fn ioctl_list(requests: &[u32]) -> Vec<Raw> {
    on_number(IOCTL, &or_allow(&[&[ld_arg(1)], &packed(requests, DENIED)]))
}

/// Fuses a stack that denies just these requests, and tries each of them and its neighbours.
#[track_caller]
fn searched(stack: &[Vec<Raw>], requests: &[u32]) -> Report {
    let (code, report) = fused(stack, 200);
    let (code, listed) = ([code], std::collections::BTreeSet::from_iter(requests));
    for request in requests.iter().flat_map(|&at| [at.wrapping_sub(1), at, at.wrapping_add(1)]) {
        let expected = if listed.contains(&request) { DENIED } else { ALLOW };
        assert_eq!(plain::verdict(&code, &call(IOCTL, &[0, request.into()])), expected);
    }
    assert!(report.proved, "{report:?}");
    report
}

#[test]
fn a_list_is_searched_by_bisection() {
    for (count, longest) in [(20, 12), (200, 17), (2000, 25)] {
        let requests = random_values(count);
        let report = searched(&[ioctl_list(&requests)], &requests);
        assert!(report.longest_path <= longest, "{report:?}");
    }
}

#[test]
fn a_list_that_nearly_fills_a_filter_is_still_searched() {
    let requests = random_values(3900);
    for filter in [ioctl_list(&requests), or_allow(&[&rule_for_each(&requests)])] {
        let report = searched(&[filter], &requests);
        assert!(report.method == Method::Search && report.longest_path < 80, "{report:?}");
    }
}

#[test]
fn the_longest_filters_shrink_to_what_they_say() {
    let requests = Vec::from_iter(1000..31_000);
    assert!(searched(&[ioctl_list(&requests)], &requests).instructions_after < 10);
    let requests = Vec::from_iter((0..6000).map(|index| 0x7000 + 2 * index));
    let filter = or_allow(&[&rule_for_each(&requests)]);
    assert!(searched(&[filter], &requests).instructions_after < 20);
}

#[test]
fn rules_for_one_call_are_not_mixed_with_those_for_others() {
    let requests = random_values(2000);
    let other = |index: u32| [LD_NR, jump(JEQ, 20 + 3 * index, 0, 1), ret(ERRNO | index)];
    let others = Vec::from_iter((0..300).flat_map(other));
    let report = searched(&[or_allow(&[&rule_for_each(&requests), &others])], &requests);
    assert!(report.longest_path < 30, "{report:?}");
}

#[test]
fn values_of_64_bits_are_searched_a_half_at_a_time() {
    let halves = random_values(2000);
    let (values, _) = halves.as_chunks();
    let rule = |&[high, low]: &[u32; 2]| {
        [op(LD, 28), jump(JEQ, high, 0, 3), ld_arg(1), jump(JEQ, low, 0, 1), ret(DENIED)]
    };
    let rules = Vec::from_iter(values.iter().flat_map(rule));
    let (code, report) = fused(&[on_number(IOCTL, &or_allow(&[&rules]))], 200);
    assert!(report.proved && report.longest_path < 30, "{report:?}");
    let code = [code];
    for &[high, low] in values {
        let value = u64::from(high) << 32 | u64::from(low);
        let verdicts = [value, value ^ 1, value ^ 1 << 32]
            .map(|value| plain::verdict(&code, &call(IOCTL, &[0, value])));
        assert_eq!(verdicts, [DENIED, ALLOW, ALLOW]);
    }
}

#[test]
fn a_list_on_the_general_path_is_searched() {
    let requests = random_values(1000);
    let (product, list) = (product_rule(IOCTL), ioctl_list(&requests));
    for stack in [vec![[&product[..], &list].concat()], vec![list, or_allow(&[&product])]] {
        let report = searched(&stack, &requests);
        assert!(report.method == Method::General && report.longest_path < 60, "{report:?}");
    }
}

#[test]
fn the_general_path_drops_the_rules_of_other_calls() {
    let requests = random_values(1500);
    let filter = or_allow(&[&product_rule(39), &rule_for_each(&requests)]);
    let report = searched(&[filter], &requests);
    assert!(report.instructions_after < 2000 && report.longest_path < 30, "{report:?}");
}

/// Comparisons of every kind on a word or a part of it, which jump into each other.
fn tangled_list(rng: &mut Rng) -> Vec<Raw> {
    let mut code = vec![pick(rng, &[LD_NR, ld_arg(0), ld_arg(1)])];
    code.extend(pick(rng, &[None, None, Some(op(AND, 0x3e)), Some(op(0x74, 1))]));
    let length = rng.u8(10..60);
    for left in (0..length).rev() {
        let value = if rng.u8(..20) == 0 { pick(rng, &[0, u32::MAX]) } else { rng.u32(..64) };
        let far = rng.u8(..=left + 2);
        code.push(match rng.u8(..24) {
            0 => jump(JGT, value.max(50), far, 0),
            1 => jump(0x35, value.min(9), 0, far),
            2 => jump(JSET, value, far, 0),
            3 => op(JA, far.min(1).into()),
            _ => jump(JEQ, value, far, 0),
        });
    }
    code.extend([op(JA, 2), ret(ERRNO | rng.u32(..3)), ret(pick(rng, &[ALLOW, LOG, TRAP]))]);
    code
}

#[test]
fn random_lists_keep_their_verdicts() {
    let mut general = 0;
    for mut rng in seeds(30) {
        let filter = |_| {
            let part = |_| match rng.u8(..4) {
                0 => product_rule(rng.u32(..64)),
                _ => tangled_list(&mut rng),
            };
            or_allow(&[&(0..3).flat_map(part).collect::<Vec<_>>()])
        };
        let stack = Vec::from_iter((0..2).map(filter));
        let (code, report) = fused(&stack, 1000);
        let code = [code];
        for number in 0..64 {
            let call = call(number, &[5, rng.u64(..130), 7]);
            assert_eq!(plain::verdict(&code, &call), plain::verdict(&stack, &call), "{stack:?}");
        }
        assert!(report.proved, "{stack:?}");
        assert_eq!(equiv(&checked(&stack), &checked(&code)), Ok(Equivalence::Equivalent));
        general += usize::from(report.method == Method::General);
    }
    assert!(general > 5, "{general}");
}

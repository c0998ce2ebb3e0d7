//! The kernel's rules for a stack, one at a time.

use ebpf_opt_seccomp::{Equivalence, Error, Method, Warning, equiv, fuse};

use crate::plain::verdict;
use crate::support::*;

fn winner(values: &[u32]) -> u32 {
    let stack: Vec<_> = values.iter().map(|&value| vec![ret(value)]).collect();
    let [only] = fused(&stack, 1).0[..] else { panic!() };
    only.k
}

#[test]
fn actions_rank_as_signed_numbers() {
    let strongest_first = [
        KILL_PROCESS,
        0xffff_0000,
        KILL_THREAD,
        TRAP,
        ERRNO,
        0x0006_0000,
        USER_NOTIF,
        TRACE,
        LOG,
        ALLOW,
    ];
    for pair in strongest_first.windows(2) {
        assert_eq!([winner(pair), winner(&[pair[1], pair[0]])], [pair[0]; 2]);
    }
}

#[test]
fn the_newest_wins_a_tie_with_its_data() {
    assert_eq!(winner(&[ERRNO | 1, ERRNO | 9, ALLOW]), ERRNO | 9);
    assert_eq!(winner(&[ERRNO | 9, ERRNO | 1]), ERRNO | 1);
    assert_eq!(winner(&[ALLOW | 1, ALLOW | 2]), ALLOW);
    let [one, nine] = [1, 9].map(|errno| vec![ret(ERRNO | errno)]);
    let (forwards, backwards) = (checked(&[one.clone(), nine.clone()]), checked(&[nine, one]));
    assert!(matches!(equiv(&forwards, &backwards), Ok(Equivalence::Different(_))));
}

#[test]
fn division_by_zero_ends_only_its_own_filter() {
    let divides =
        vec![ld_arg(1), TAX, ld_arg(0), op(DIV_X, 0), op(AND, 0xff), op(OR, ERRNO), RET_A];
    let (code, report) = fused(&[divides, on_number(7, &[ret(KILL_PROCESS)])], 500);
    assert!(report.proved && report.method == Method::General);
    let verdicts = [(7, 0), (8, 0), (8, 3)]
        .map(|(number, by)| verdict(std::slice::from_ref(&code), &call(number, &[12, by])));
    assert_eq!(verdicts, [KILL_PROCESS, KILL_THREAD, ERRNO | 4]);
}

#[test]
fn each_filter_starts_with_zeros() {
    let dirties = vec![ld_arg(0), TAX, op(AND, 1), op(OR, TRACE), RET_A];
    let expects_zeros =
        vec![op(ADD_X, 0), op(OR, LOG), TAX, ld_arg(1), op(AND, 1), op(ADD_X, 0), RET_A];
    assert_eq!(fused(&[dirties, expects_zeros], 500).1.method, Method::General);
}

#[test]
fn one_filter_may_notify() {
    let notifies = |number| on_number(number, &[ret(USER_NOTIF)]);
    let denies = on_number(3, &[ret(ERRNO | 1)]);
    let (_, report) = fused(&[denies.clone(), notifies(1)], 100);
    assert_eq!(report.warnings, [Warning::NeedsListener { filter: 1 }]);

    let refused = Err(Error::SeveralNotifiers { older: 0, newer: 2 });
    assert_eq!(fuse(&checked(&[notifies(1), denies.clone(), notifies(2)])), refused);
    assert_eq!(fuse(&checked(&[notifies(1), denies, vec![ld_arg(0), RET_A]])), refused);

    let unreachable = vec![ret(ALLOW), ret(USER_NOTIF)];
    let bounded = vec![ld_arg(0), jump(JGT, 4095, 2, 0), op(OR, ERRNO), RET_A, ret(ALLOW)];
    let (_, report) = fused(&[notifies(1), unreachable, bounded], 100);
    assert_eq!(report.warnings, [Warning::NeedsListener { filter: 0 }]);
}

#[test]
fn a_stack_that_nobody_could_install_gets_a_warning() {
    let (_, report) = fused(&[vec![ret(LOG)], vec![ret(ERRNO)], vec![ret(KILL_PROCESS)]], 1);
    assert_eq!(report.warnings, [Warning::BlocksInstalling { filter: 1 }]);
}

#[test]
fn one_filter_that_cannot_be_improved_is_kept() {
    let echoes = vec![ld_arg(0), op(AND, 0xfff), op(OR, ERRNO), RET_A];
    let (code, report) = fused(std::slice::from_ref(&echoes), 100);
    assert_eq!((code, report.method, report.proved), (echoes, Method::Unchanged, true));
}

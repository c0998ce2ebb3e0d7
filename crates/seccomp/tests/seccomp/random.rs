//! Seeded random stacks against the plain interpreter. `SECCOMP_SEEDS=N` runs N times as many.

use ebpf_opt_seccomp::{Equivalence, Filter, Method, equiv, evaluate};
use fastrand::Rng;

use crate::generate::{self, Style};
use crate::plain;
use crate::support::{checked, fused};

pub fn seeds(count: u64) -> impl Iterator<Item = Rng> {
    let factor = std::env::var("SECCOMP_SEEDS").map_or(1, |text| text.parse().unwrap());
    (0..count * factor).map(Rng::with_seed)
}

#[test]
fn stacks_of_rules_are_fused_and_proved() {
    for mut rng in seeds(1000) {
        let stack = generate::stack(&mut rng, Style::Rules);
        assert!(fused(&stack, 200).1.proved, "{stack:?}");
    }
}

#[test]
fn stacks_with_every_opcode_are_fused() {
    let fuse = |mut rng| fused(&generate::stack(&mut rng, Style::Arithmetic), 200).1;
    let reports: Vec<_> = seeds(600).map(fuse).collect();
    let general = reports.iter().filter(|report| report.method == Method::General).count();
    let unproved = reports.iter().filter(|report| !report.proved).count();
    println!("{} stacks, {general} by the general path, {unproved} not proved", reports.len());
    assert!(general * 10 > reports.len() && unproved * 50 < reports.len());
}

#[test]
fn the_products_interpreter_agrees_with_the_plain_one() {
    for mut rng in seeds(500) {
        let stack = generate::stack(&mut rng, Style::Arithmetic);
        let filters = checked(&stack);
        for call in generate::calls(&mut rng, &stack).take(50) {
            assert_eq!(evaluate(&filters, &call).value(), plain::verdict(&stack, &call));
        }
    }
}

/// A proof must never cover a change that the interpreter can see, and a difference must be real.
#[test]
fn equiv_judges_a_changed_bit_rightly() {
    let (mut equivalent, mut different) = (0, 0);
    for mut rng in seeds(1000) {
        let style = if rng.bool() { Style::Rules } else { Style::Arithmetic };
        let stack = generate::stack(&mut rng, style);
        let mut changed = stack.clone();
        let code = &mut changed[rng.usize(..stack.len())];
        let pc = rng.usize(..code.len());
        match rng.u8(..4) {
            0 => code[pc].jt ^= 1,
            1 => code[pc].code ^= 0x10 << rng.u8(..3),
            _ => code[pc].k ^= 1 << (rng.u8(..32) >> rng.u8(..4)),
        }
        if Filter::new(code).is_err() {
            continue;
        }
        let verdicts = |call| [&stack, &changed].map(|stack| plain::verdict(stack, &call));
        match equiv(&checked(&stack), &checked(&changed)).unwrap() {
            Equivalence::Different(found) => {
                different += 1;
                assert_eq!(verdicts(found.call), [found.first.value(), found.second.value()]);
                assert_ne!(found.first, found.second);
            }
            Equivalence::Equivalent => {
                equivalent += 1;
                let both = [stack.clone(), changed.clone()].concat();
                for [before, after] in generate::calls(&mut rng, &both).take(300).map(verdicts) {
                    assert_eq!(before, after, "{stack:?} and {changed:?}");
                }
            }
            _ => assert_eq!(style, Style::Arithmetic),
        }
    }
    assert!(equivalent > 50 && different > 50, "{equivalent} and {different}");
}

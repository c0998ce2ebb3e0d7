use ebpf_ir::series::Series;
use ebpf_ir::{AluOp, KernelVersion, Relation, Size, Width};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::Range;

const OPS: [AluOp; 10] = {
    use AluOp::*;
    [Add, Sub, Mul, Div, And, Or, Xor, Lsh, Rsh, Arsh]
};
const RELATIONS: [Relation; 11] = {
    use Relation::*;
    [Eq, Ne, Gt, Ge, Lt, Le, SignedGt, SignedGe, SignedLt, SignedLe, Overlaps]
};

fn number() -> impl Strategy<Value = u64> {
    let near_power =
        (0..64u32, -3..3i64).prop_map(|(bit, step)| (1u64 << bit).wrapping_add_signed(step));
    prop_oneof![0..70u64, near_power, any::<i8>().prop_map(|n| n as u64), any::<u64>()]
}

fn holds(range: &Range, value: u64) -> bool {
    range.contains(&Range::constant(value))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Two numbers go through arithmetic and tests, and their ranges must hold them throughout.
    #[test]
    fn ranges_hold_their_numbers(
        mut numbers in [number(), number()],
        minor in select(&[1, 12][..]),
        steps in prop::collection::vec((0..26usize, any::<bool>(), prop::option::of(number())), 1..12),
    ) {
        let (series, mut ranges) = (Series::new(KernelVersion::new(6, minor)), [Range::ANY; 2]);
        for (choice, is_wide, constant) in steps {
            let width = if is_wide { Width::W64 } else { Width::W32 };
            let (right, by) = constant.map_or((numbers[1], ranges[1]), |value| (value, Range::constant(value)));
            let (left, range) = (numbers[0], ranges[0]);
            (numbers[0], ranges[0]) = match choice {
                0..10 => (OPS[choice].apply(width, left, right), range.apply(OPS[choice], width, &by, series)),
                10..21 => {
                    let relation = RELATIONS[choice - 10];
                    let outcome = relation.holds(width, left, right);
                    prop_assert_ne!(range.decide(relation, width, &by, series), Some(!outcome));
                    (left, range.assuming(relation, outcome, width, &by, series))
                }
                21 => (left & Width::W32.mask(), range.low_half(series)),
                22 => (left & 0xffff, range.truncated(Size::B2, series)),
                23 => (Size::B1.sign_extend(left) & width.mask(), range.sign_extended(Size::B1, width, series)),
                _ => (left.wrapping_add(right as i32 as u64), range.shifted_by((right as i32).into())),
            };
            prop_assert!(holds(&ranges[0], numbers[0]), "step {choice} gave {:x?}", ranges[0]);
            numbers.swap(0, 1);
            ranges.swap(0, 1);
        }
    }
}

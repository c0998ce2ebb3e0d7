//! What a comparison decides, and what it teaches.

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{Relation, Width};

use super::{Interval, Range};
use crate::tnum::Tnum;

impl Range {
    /// The outcome, if the verifier sees that it is always the same.
    pub fn decide(
        &self,
        relation: Relation,
        width: Width,
        other: &Range,
        series: Series,
    ) -> Option<bool> {
        let known = other.constant_at(width);
        if let (Some(left), Some(right)) = (self.constant_at(width), known) {
            return Some(relation.holds(width, left, right));
        }
        let compares_ranges = series.has(Ability::ComparedRanges);
        if known.is_none() && !compares_ranges {
            return None;
        }
        let (a, b) = (self.at(width), other.at(width));
        let (bits, other_bits) = (self.bits.masked(width.mask()), other.bits.masked(width.mask()));
        let outcome = |always: bool, never: bool| (always || never).then_some(always);
        match relation {
            Relation::Eq | Relation::Ne => {
                let may_equal =
                    a.overlaps(b) && self.low.overlaps(other.low) && bits.overlaps(other_bits);
                (compares_ranges && !may_equal).then_some(relation == Relation::Ne)
            }
            Relation::Overlaps => known.or(self.constant_at(width)).and_then(|_| {
                outcome(
                    bits.ones & other_bits.ones != 0,
                    bits.possible_ones() & other_bits.possible_ones() == 0,
                )
            }),
            Relation::Gt => outcome(a.umin > b.umax, a.umax <= b.umin),
            Relation::Ge => outcome(a.umin >= b.umax, a.umax < b.umin),
            Relation::Lt => outcome(a.umax < b.umin, a.umin >= b.umax),
            Relation::Le => outcome(a.umax <= b.umin, a.umin > b.umax),
            Relation::SignedGt => outcome(a.smin > b.smax, a.smax <= b.smin),
            Relation::SignedGe => outcome(a.smin >= b.smax, a.smax < b.smin),
            Relation::SignedLt => outcome(a.smax < b.smin, a.smin >= b.smax),
            Relation::SignedLe => outcome(a.smax <= b.smin, a.smin > b.smax),
        }
    }

    /// What is known of this side once `self relation other` has come out as `outcome`.
    pub fn assuming(
        &self,
        relation: Relation,
        outcome: bool,
        width: Width,
        other: &Range,
        series: Series,
    ) -> Range {
        let (known, compares_ranges) =
            (other.constant_at(width), series.has(Ability::ComparedRanges));
        let holding = if outcome { Some(relation) } else { relation.negated() };
        let is_equality = holding == Some(Relation::Eq) && width == Width::W64;
        if self.as_constant().is_some() || known.is_none() && !compares_ranges && !is_equality {
            return *self;
        }
        let (mut result, by) = (*self, other.at(width));
        let bounds = result.at_mut(width);
        match (holding, known) {
            (Some(Relation::Eq), _) => {
                bounds.limit_unsigned(by.umin, by.umax);
                bounds.limit_signed(by.smin, by.smax);
                result.bits = self.bits.with_low(width, self.bits.intersect(other.bits));
                if !compares_ranges && known.is_some() {
                    (*result.at_mut(width), result.bits) =
                        (by, self.bits.with_low(width, other.bits));
                }
            }
            (Some(Relation::Ne), Some(_)) if compares_ranges => bounds.exclude(by),
            (Some(Relation::Overlaps), Some(mask)) if mask.is_power_of_two() => {
                result.bits = self.bits.or(Tnum::constant(mask));
            }
            (None, Some(mask)) => {
                let kept = if series.has(Ability::ForgetfulBitTests) { Range::ANY } else { *self };
                result = Range { bits: self.bits.and(Tnum::constant(!mask)), ..kept }
            }
            (Some(Relation::Gt), _) => bounds.limit_unsigned(by.umin.saturating_add(1), u64::MAX),
            (Some(Relation::Ge), _) => bounds.limit_unsigned(by.umin, u64::MAX),
            (Some(Relation::Lt), _) => bounds.limit_unsigned(0, by.umax.saturating_sub(1)),
            (Some(Relation::Le), _) => bounds.limit_unsigned(0, by.umax),
            (Some(Relation::SignedGt), _) => {
                bounds.limit_signed(by.smin.saturating_add(1), i64::MAX)
            }
            (Some(Relation::SignedGe), _) => bounds.limit_signed(by.smin, i64::MAX),
            (Some(Relation::SignedLt), _) => {
                bounds.limit_signed(i64::MIN, by.smax.saturating_sub(1))
            }
            (Some(Relation::SignedLe), _) => bounds.limit_signed(i64::MIN, by.smax),
            _ => {}
        }
        if !series.has(Ability::BoundsAcrossWidths) {
            result.rebuild_from(width);
        }
        result.synced(series)
    }

    /// An older verifier forgets the bounds at the width that was not compared, and takes what it can from the other.
    fn rebuild_from(&mut self, width: Width) {
        if width == Width::W32 {
            let fits = self.bits.possible_ones() <= width.mask();
            self.wide = if fits { self.zero_extended().wide } else { Interval::ANY_64 };
            return;
        }
        let (Interval { umin, umax, smin, smax }, any) = (self.wide, Interval::ANY_32);
        self.low = any;
        if smin >= any.smin && smax <= any.smax {
            self.low.limit_signed(smin, smax);
        }
        if umax <= any.umax {
            self.low.limit_unsigned(umin, umax);
        }
    }
}

impl Interval {
    /// Only a number at either end can be left out.
    fn exclude(&mut self, constant: Interval) {
        self.umin = self.umin.saturating_add((self.umin == constant.umin).into());
        self.umax = self.umax.saturating_sub((self.umax == constant.umin).into());
        self.smin = self.smin.saturating_add((self.smin == constant.smin).into());
        self.smax = self.smax.saturating_sub((self.smax == constant.smin).into());
    }
}

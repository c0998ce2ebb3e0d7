//! The budget of rewrites, by which a wrong one is found by bisection.

use std::sync::atomic::{AtomicUsize, Ordering};

/// How many more rewrites may be made. With a limit, only one thread may use it.
pub(crate) struct Fuel(Option<AtomicUsize>);

impl Fuel {
    pub fn new(limit: Option<usize>) -> Fuel {
        Fuel(limit.map(AtomicUsize::new))
    }

    pub fn left(&self) -> usize {
        self.0.as_ref().map_or(usize::MAX, |left| left.load(Ordering::Relaxed))
    }

    pub fn is_left(&self) -> bool {
        self.left() > 0
    }

    /// Lets `work` spend from this budget, or not at all, and counts what it spends.
    pub fn lend<T>(&self, may_spend: bool, work: impl FnOnce(&Fuel) -> T) -> (T, usize) {
        let budget = if may_spend { self.left() } else { 0 };
        let own = Fuel::new(Some(budget));
        let (result, spent) = (work(&own), budget - own.left());
        self.0.iter().for_each(|left| _ = left.fetch_sub(spent, Ordering::Relaxed));
        (result, spent)
    }

    /// Pays for one rewrite, or says that it must not be made.
    pub fn take(&self) -> bool {
        let spend = |left: &AtomicUsize| {
            left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
        };
        self.0.as_ref().is_none_or(|left| spend(left).is_ok())
    }

    /// Pays for as many of `rewrites` as it can, and drops the others.
    pub fn ration<T>(&self, rewrites: &mut Vec<T>) {
        rewrites.retain(|_| self.take());
    }

    /// Takes back what was paid for rewrites that are thrown away.
    pub fn refund(&self, rewrites: usize) {
        self.0.iter().for_each(|left| _ = left.fetch_add(rewrites, Ordering::Relaxed));
    }
}

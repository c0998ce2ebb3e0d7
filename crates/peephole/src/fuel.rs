//! The budget of rewrites, by which a wrong one is found by bisection.

use std::sync::atomic::{AtomicUsize, Ordering};

/// How many more rewrites may be made. With a limit, only one thread may use it.
pub(crate) struct Fuel(Option<AtomicUsize>);

impl Fuel {
    pub fn new(limit: Option<usize>) -> Fuel {
        Fuel(limit.map(AtomicUsize::new))
    }

    pub fn is_left(&self) -> bool {
        self.0.as_ref().is_none_or(|left| left.load(Ordering::Relaxed) > 0)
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

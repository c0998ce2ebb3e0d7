//! Work on several threads that end with the call. A global pool would outlive it in a loader,
//! which may go on to fork or to enter a user namespace.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

/// Does `work` on each item, starting them in order. The results are in no order.
pub(crate) fn map<T: Copy + Sync, R: Send>(items: &[T], work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let taken = AtomicUsize::new(0);
    let next = || items.get(taken.fetch_add(1, Ordering::Relaxed)).copied();
    let share = || Vec::from_iter(iter::from_fn(next).map(&work));
    let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    thread::scope(|scope| {
        // Where no thread may be started, this one does it all.
        let start = |_| thread::Builder::new().spawn_scoped(scope, share).ok();
        let others = Vec::from_iter((1..threads).map_while(start));
        let mut results = share();
        for other in others {
            results.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        results
    })
}

//! Work on several threads that end with the call. A global pool would outlive it in a loader,
//! which may go on to fork or to enter a user namespace.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

/// Below this many slots, starting threads costs more than it saves.
const PARALLEL_SLOTS: usize = 2000;

/// Does `work` on each item, on several threads if that is allowed and pays. The results are sorted by item.
pub fn by_size<T: Copy + Ord + Send + Sync, R: Send>(
    mut items: Vec<T>,
    slots: impl Fn(T) -> usize,
    may_fork: bool,
    work: impl Fn(T) -> R + Sync,
) -> Vec<(T, R)> {
    let work = |item| (item, work(item));
    if !may_fork
        || items.len() == 1
        || items.iter().map(|&item| slots(item)).sum::<usize>() < PARALLEL_SLOTS
    {
        return items.into_iter().map(work).collect();
    }
    // The largest start first, so that none is left to finish alone.
    items.sort_by_cached_key(|&item| std::cmp::Reverse(slots(item)));
    let mut results = map(&items, work);
    results.sort_by_key(|result| result.0);
    results
}

/// Does `work` on each item, starting them in order. The results are in no order.
fn map<T: Copy + Sync, R: Send>(items: &[T], work: impl Fn(T) -> R + Sync) -> Vec<R> {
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

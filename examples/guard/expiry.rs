//! The user-space half of `memcached.c`: it keeps the cache's clock and frees what has expired.

use ebpf_opt::Result;
use ebpf_opt::guard::Heap;

/// The layout of `cache`, `struct bucket` and `struct item`.
pub const BUCKETS: u64 = 16384;
const FIRST_BUCKET: u64 = 8;
const BUCKET_BYTES: u64 = 16;
const BUCKET_FIRST: u64 = 8;
const ITEM_EXPIRES: u64 = 8;

/// The pointer to a bucket, which starts with its lock.
pub fn bucket(cache: u64, index: u64) -> u64 {
    cache + FIRST_BUCKET + index * BUCKET_BYTES
}

/// Sets the clock to the Unix time `now`, and returns how many items it freed. Call it about once a
/// second. `cache` is the pointer to the variable of that name.
pub fn expire(heap: &Heap, cache: u64, now: u64) -> Result<usize> {
    heap.write_u64(cache, now)?;
    let mut freed = 0;
    for bucket in (0..BUCKETS).map(|index| bucket(cache, index)) {
        let mut link = bucket + BUCKET_FIRST;
        if heap.read_u64(link)? == 0 {
            continue;
        }
        let _held = heap.lock(bucket)?;
        while let item @ 1.. = heap.read_u64(link)? {
            if (1..=now).contains(&heap.read_u64(item + ITEM_EXPIRES)?) {
                heap.write_u64(link, heap.read_u64(item)?)?;
                heap.free(item)?;
                freed += 1;
            } else {
                link = item;
            }
        }
    }
    Ok(freed)
}

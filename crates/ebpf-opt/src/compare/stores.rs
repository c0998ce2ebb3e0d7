//! Comparing what two maps or variables hold. Every entry is looked at, however many there are.

use ebpf_opt_verify::{Error, Loaded, Map, Received};

use super::report::hex;

/// Arrays from this size on are mapped into memory, where millions of entries take milliseconds.
pub(super) const MAPPED_BYTES: u64 = 1 << 18;
/// Others are read in pieces of about this size.
const BATCH_BYTES: usize = 1 << 20;
/// So many bytes, or empty buckets of a hash table, cost about as much as reading one entry.
const BYTES_PER_ENTRY: usize = 1024;
const BUCKETS_PER_ENTRY: usize = 1024;
/// How many bytes of a differing value are shown.
const SHOWN_BYTES: usize = 16;

/// What differs, and its old and new value.
pub(super) struct Mismatch(pub String, pub String, pub String);

/// The first difference, and what the search cost, in entries read.
pub(super) type Finding = (Option<Mismatch>, usize);

/// A loaded object, and what it calls a map or variable.
pub(super) type Store<'a> = (&'a Loaded, &'a str);

pub(super) fn compare_variables(old: Store<'_>, new: Store<'_>) -> Result<Finding, Error> {
    let subject = format!("variable {}", new.1);
    let mismatch = compare_bytes(&subject, &old.0.variable(old.1)?, &new.0.variable(new.1)?);
    // A variable is read with its whole section.
    let sections = old.0.variables().filter(|&(name, _)| name == old.1);
    let bytes = sections.map(|(_, section)| old.0.map(section)?.value_size());
    Ok((mismatch, 1 + bytes.sum::<Result<usize, _>>()? / BYTES_PER_ENTRY))
}

pub(super) fn compare_maps(old: Store<'_>, new: Store<'_>) -> Result<Finding, Error> {
    let subject = format!("map {}", new.1);
    let (old, new) = (old.0.map(old.1)?, new.0.map(new.1)?);
    let (capacity, weight) =
        (old.shape().max_entries as usize, 1 + old.value_size()? / BYTES_PER_ENTRY);
    let (key, cost) = match [old, new].map(|map| map.shape().map_type.is_array()) {
        [true, true] => {
            let key = differing_index(old, new)?.map(|index| index.to_ne_bytes().to_vec());
            (key, capacity * weight)
        }
        [false, false] => {
            let (old, new) = (old.entries()?, new.entries()?);
            let key = old.keys().chain(new.keys()).find(|&key| old.get(key) != new.get(key));
            let mismatch = key.and_then(|key| describe(&subject, key, old.get(key), new.get(key)));
            return Ok((mismatch, old.len() * weight + capacity.min(1 << 24) / BUCKETS_PER_ENTRY));
        }
        are_arrays => {
            let [old, new] = are_arrays.map(|is| if is { "an array" } else { "no array" }.into());
            return Ok((Some(Mismatch(format!("the type of {subject}"), old, new)), 0));
        }
    };
    let Some(key) = key else { return Ok((None, cost)) };
    Ok((describe(&subject, &key, old.lookup(&key)?.as_ref(), new.lookup(&key)?.as_ref()), cost))
}

/// The first index at which two arrays differ.
fn differing_index(old: &Map, new: &Map) -> Result<Option<u32>, Error> {
    let (size, lengths) = (old.value_size()?, [old, new].map(|map| map.shape().max_entries));
    let common = lengths[0].min(lengths[1]);
    let past_the_shorter = (lengths[0] != lengths[1]).then_some(common);
    if size != new.value_size()? {
        return Ok(Some(0));
    } else if !old.is_writable() && !new.is_writable() {
        return Ok(past_the_shorter);
    }
    // The kernel maps no per-CPU array, and none whose values hold a lock or a timer.
    if size as u64 * u64::from(common) >= MAPPED_BYTES
        && let (Ok(old), Ok(new)) = (old.mmap(), new.mmap())
    {
        let index = old.first_difference(&new).map(|byte| byte / size.next_multiple_of(8));
        return Ok(index.map(|index| index as u32).or(past_the_shorter));
    }
    let batch = BATCH_BYTES.div_ceil(size);
    for start in (0..common).step_by(batch) {
        let indices = start..common.min(start.saturating_add(batch as u32));
        let (old, new) = (old.values(indices.clone())?, new.values(indices)?);
        if old != new {
            let byte = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
            return Ok(Some(start + (byte / size) as u32));
        }
    }
    Ok(past_the_shorter)
}

/// The first event in which what two buffers gave differs.
pub(super) fn compare_events(map: &str, old: &Received, new: &Received) -> Option<Mismatch> {
    let mut pairs = old.events.iter().zip(&new.events).zip(1..);
    let count = |it: &Received| (it.events.len() as u64 + it.lost).to_string();
    let counts = Mismatch(format!("the number of events in {map}"), count(old), count(new));
    let differing = pairs.find_map(|((old, new), number)| {
        compare_bytes(&format!("event {number} of {map}"), old, new)
    });
    differing.or((counts.1 != counts.2).then_some(counts))
}

pub(super) fn describe(
    map: &str,
    key: &[u8],
    old: Option<&Vec<u8>>,
    new: Option<&Vec<u8>>,
) -> Option<Mismatch> {
    let subject = format!("{map}, key {}", hex(key));
    let state = |value: Option<_>| value.map_or("absent", |_| "present").to_owned();
    match old.zip(new) {
        Some((old, new)) => compare_bytes(&subject, old, new),
        None => Some(Mismatch(subject, state(old), state(new))),
    }
}

pub(super) fn compare_bytes(subject: &str, old: &[u8], new: &[u8]) -> Option<Mismatch> {
    if old == new {
        return None;
    } else if old.len() != new.len() {
        let subject = format!("the length of {subject}");
        return Some(Mismatch(subject, old.len().to_string(), new.len().to_string()));
    }
    let start = old.iter().zip(new).position(|(old, new)| old != new)?;
    let shown = |bytes: &[u8]| hex(&bytes[start..bytes.len().min(start + SHOWN_BYTES)]);
    Some(Mismatch(format!("{subject}, from byte {start}"), shown(old), shown(new)))
}

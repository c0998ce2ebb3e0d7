//! Sums in ones' complement, to the bit as each kernel's helpers make them.

use ebpf_opt::KernelVersion;

use crate::isa::Order;

/// From here on `bpf_csum_diff` takes any length, and folds its result.
const FOLDS_DIFFERENCES: KernelVersion = KernelVersion::new(6, 13);

fn add(a: u32, b: u32) -> u32 {
    let (sum, carries) = a.overflowing_add(b);
    sum + u32::from(carries)
}

fn add_halves(a: u16, b: u16) -> u16 {
    let (sum, carries) = a.overflowing_add(b);
    sum + u16::from(carries)
}

fn fold(sum: u32) -> u16 {
    add_halves(sum as u16, (sum >> 16) as u16)
}

fn total(order: Order, bytes: &[u8], seed: u32) -> u32 {
    let word = |bytes: &[u8]| order.read(&[bytes, &[0; 3]].concat()[..4]) as u32;
    bytes.chunks(4).map(word).fold(seed, add)
}

/// What `bpf_csum_diff` returns, unless it refuses the lengths.
pub fn difference(
    (kernel, order): (KernelVersion, Order),
    from: &[u8],
    to: &[u8],
    seed: u32,
) -> Option<u32> {
    if kernel < FOLDS_DIFFERENCES {
        let bytes = Vec::from_iter(from.iter().map(|byte| !byte).chain(to.iter().copied()));
        let is_taken = (from.len() | to.len()).is_multiple_of(4) && bytes.len() <= 512;
        return is_taken.then(|| total(order, &bytes, seed));
    }
    let sum = match (from, to) {
        ([], _) => total(order, to, seed),
        (_, []) => !total(order, from, !seed),
        _ => add(total(order, to, seed), !total(order, from, 0)),
    };
    Some(fold(sum).into())
}

/// The checksum after a field of `size` bytes has changed. With a size of zero, `to` is a difference.
pub fn replaced(checksum: u16, from: u64, to: u64, size: u64) -> Option<u16> {
    Some(match size {
        0 if from == 0 => !fold(add(to as u32, !u32::from(checksum))),
        2 => !add_halves(add_halves(!checksum, !(from as u16)), to as u16),
        4 => !fold(add(add(!u32::from(checksum), !(from as u32)), to as u32)),
        _ => return None,
    })
}

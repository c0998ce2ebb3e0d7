//! Packets and map contents, rich in the values at which arithmetic changes its ways.

use fastrand::Rng;

use crate::image::{Image, MapKind, MapSpec};
use crate::isa::low_mask;
use crate::machine::Circumstances;

/// What a run starts from.
#[derive(Clone, Debug)]
pub struct Input {
    /// At least an Ethernet header long.
    pub packet: Vec<u8>,
    /// The name of a map, a key and a value.
    pub entries: Vec<(String, Vec<u8>, Vec<u8>)>,
    /// Only the interpreter can arrange these.
    pub circumstances: Circumstances,
}

pub fn interesting(rng: &mut Rng) -> u64 {
    let edge = [7, 8, 15, 16, 24, 31, 31, 32, 32, 33, 48, 63][rng.usize(..12)];
    match rng.u8(..12) {
        0 => 0,
        1 | 2 => rng.u64(..4),
        3 | 4 => rng.u64(..66),
        5 => rng.i64(-9..0) as u64,
        6 => low_mask(edge),
        7 => 1 << edge,
        8 => !low_mask(edge),
        9 => (1u64 << edge).wrapping_add_signed(rng.i64(-3..4)),
        10 => rng.u64(..) & low_mask(edge),
        _ => rng.u64(..),
    }
}

fn bytes(rng: &mut Rng, size: usize, random_percent: u8) -> Vec<u8> {
    let mut word = || if rng.u8(..100) < random_percent { rng.u64(..) } else { interesting(rng) };
    std::iter::repeat_with(|| word().to_le_bytes()).flatten().take(size).collect()
}

/// Read-only data that a compiler filled, such as a format string, stays as it is.
fn takes_input(map: &MapSpec) -> bool {
    matches!(map.kind, MapKind::Array | MapKind::Hash)
        && (map.initial.is_empty() || !map.name.contains("rodata"))
}

/// An endless supply of inputs for the first entries of an image's maps.
pub fn inputs(image: &Image, seed: u64) -> impl Iterator<Item = Input> + use<> {
    let (maps, order, mut rng) = (image.maps.clone(), image.order, Rng::with_seed(seed));
    (0..).map(move |round| {
        let random_percent = [100, 0, 30, 0][round % 4];
        let length = if round % 4 == 3 { rng.usize(14..64) } else { rng.usize(64..100) };
        let mut packet = bytes(&mut rng, length, random_percent);
        // A test run refuses a short packet that claims to be IP.
        packet[12] |= 0x10;
        let mut entries = Vec::new();
        for map in maps.iter().filter(|map| takes_input(map)) {
            for index in 0..map.max_entries.min(4) {
                let mut key = vec![0; map.key_size];
                order.write(&mut key[..map.key_size.min(4)], index as u64);
                if map.kind == MapKind::Array || rng.u8(..8) != 0 {
                    let value = bytes(&mut rng, map.value_size, random_percent);
                    entries.push((map.name.clone(), key, value));
                }
            }
        }
        Input { packet, entries, circumstances: Circumstances::default() }
    })
}

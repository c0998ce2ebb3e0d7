//! Contents for maps whose meaning is unknown, so that lookups both hit and miss.
//!
//! Keys are the packets' own addresses and ports, padded with zeros.

use std::collections::BTreeSet;

use ebpf_opt_verify::{MapShape, MapType};
use fastrand::Rng;

use super::packets::{ETHERNET_BYTES, IPV4, IPV6, VLAN};

const SAMPLED_PACKETS: usize = 200;
const MOST_KEYS: usize = 48;
/// Arrays are filled from their start up to here, besides the indices that packets suggest.
const LEADING_INDICES: u32 = 16;
/// An LPM key starts with the length of its prefix.
const PREFIX_BYTES: usize = 4;

/// What the values look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Filling {
    /// Every flag in the first byte, and nothing else.
    Flags,
    /// Small numbers, as indices and verdicts are.
    Small,
    Random,
}

/// The fields of packets that programs look up.
pub(super) struct Fields(BTreeSet<Vec<u8>>);

impl Fields {
    pub(super) fn of(packets: &[Vec<u8>]) -> Fields {
        let sample = packets.iter().step_by(packets.len().div_ceil(SAMPLED_PACKETS));
        Fields(sample.filter_map(|packet| fields(packet)).flatten().collect())
    }

    /// Keys and values for a map. They depend on nothing but the arguments.
    pub(super) fn entries(
        &self,
        shape: MapShape,
        filling: Filling,
        seed: u64,
    ) -> Vec<(Vec<u8>, Vec<u8>)> {
        let mut rng = Rng::with_seed(seed ^ filling as u64);
        let keys = self.keys(shape, &mut rng);
        let entry = |key| {
            let mut value = vec![0; shape.value_size as usize];
            match filling {
                Filling::Flags => value.iter_mut().take(1).for_each(|first| *first = 0xff),
                Filling::Small => value.iter_mut().step_by(4).for_each(|low| *low = rng.u8(..4)),
                Filling::Random => rng.fill(&mut value),
            }
            (key, value)
        };
        keys.into_iter().map(entry).collect()
    }

    fn keys(&self, shape: MapShape, rng: &mut Rng) -> Vec<Vec<u8>> {
        let is_array = shape.map_type.is_array();
        let prefix = if shape.map_type == MapType::LPM_TRIE { PREFIX_BYTES } else { 0 };
        let room = (shape.key_size as usize).saturating_sub(prefix);

        // A field of exactly the key's size is the likeliest key, and half of them stay out.
        let mut fields: Vec<_> =
            self.0.iter().filter(|field| field.len() <= if is_array { 2 } else { room }).collect();
        rng.shuffle(&mut fields);
        fields.truncate(fields.len() / 2);
        fields.sort_by_key(|field| room - field.len().min(room));
        let (exact, shorter) = fields.split_at(fields.partition_point(|field| field.len() == room));
        let chosen = exact.iter().take(MOST_KEYS).chain(shorter.iter().take(MOST_KEYS / 2));
        let keys = chosen.map(|field| {
            let mut key = [&(8 * field.len() as u32).to_ne_bytes()[..prefix], field].concat();
            key.resize(shape.key_size as usize, 0);
            key
        });

        let index = |index: u32| index.to_ne_bytes().to_vec();
        if is_array {
            (0..LEADING_INDICES.min(shape.max_entries)).map(index).chain(keys).collect()
        } else {
            // A prefix of no bits would match everything. Half the room is left for the program.
            let zero = (prefix == 0).then(|| vec![0; shape.key_size as usize]);
            zero.into_iter().chain(keys).take(shape.max_entries.div_ceil(2) as usize).collect()
        }
    }
}

fn fields(frame: &[u8]) -> Option<Vec<Vec<u8>>> {
    let protocol_before =
        |start: usize| Some(u16::from_be_bytes(*frame.get(..start)?.last_chunk()?));
    let start = ETHERNET_BYTES + if protocol_before(ETHERNET_BYTES)? == VLAN { 4 } else { 0 };
    let ip = frame.get(start..)?;
    let (addresses, transport, header_bytes) = match protocol_before(start)? {
        IPV4 => (ip.get(12..20)?, ip[9], usize::from(ip[0] & 0xf) * 4),
        IPV6 => (ip.get(8..40)?, ip[6], 40),
        _ => return None,
    };
    let ports = ip.get(header_bytes..header_bytes + 4)?;
    let (source, destination) = addresses.split_at(addresses.len() / 2);

    let mut fields = vec![frame[..6].to_vec(), frame[6..12].to_vec(), vec![transport]];
    for field in [source, destination, &ports[..2], &ports[2..]] {
        fields.push(field.to_vec());
        if field.len() <= 4 {
            fields.push(field.iter().rev().copied().collect());
        }
    }
    fields.push([destination, &ports[2..]].concat());
    fields.push([addresses, ports, &[transport]].concat());
    Some(fields)
}

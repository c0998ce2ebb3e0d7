//! Array and hash maps.

use std::collections::BTreeMap;

use super::memory::Memory;
use crate::image::{MapKind, MapSpec};
use crate::isa::Order;

pub const ENOENT: i64 = -2;
pub const E2BIG: i64 = -7;
pub const EFAULT: i64 = -14;
pub const EEXIST: i64 = -17;
pub const EINVAL: i64 = -22;
pub const ERANGE: i64 = -34;
const ONLY_NEW: u64 = 1;
const ONLY_EXISTING: u64 = 2;

/// The contents of a map. An array's all-zero values are left out.
pub type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Map {
    name: String,
    kind: MapKind,
    order: Order,
    value_size: usize,
    max_entries: usize,
    /// The address of each value. An array's values are made on first use.
    entries: BTreeMap<Vec<u8>, u64>,
}

impl Map {
    pub fn new(spec: &MapSpec, order: Order, memory: &mut Memory) -> Self {
        let &MapSpec { kind, value_size, max_entries, .. } = spec;
        let (name, entries) = (spec.name.clone(), BTreeMap::new());
        let mut map = Self { name, kind, order, value_size, max_entries, entries };
        for (key, value) in &spec.initial {
            map.insert(memory, key, value.clone());
        }
        map
    }

    fn insert(&mut self, memory: &mut Memory, key: &[u8], value: Vec<u8>) -> u64 {
        let is_shared = !self.name.contains("rodata");
        let name = is_shared.then(|| format!("{}{key:x?}", self.name).into());
        let address = memory.allocate_value(value, name);
        self.entries.insert(key.to_vec(), address);
        address
    }

    pub fn lookup(&mut self, memory: &mut Memory, key: &[u8]) -> Option<u64> {
        let known = self.entries.get(key).copied();
        let in_array =
            self.kind == MapKind::Array && self.order.read(key) < self.max_entries as u64;
        if known.is_some() || !in_array {
            return known;
        }
        Some(self.insert(memory, key, vec![0; self.value_size]))
    }

    pub fn update(&mut self, memory: &mut Memory, key: &[u8], value: &[u8], flags: u64) -> i64 {
        if flags > ONLY_EXISTING || value.len() != self.value_size {
            return EINVAL;
        }
        match (self.kind, self.lookup(memory, key)) {
            (MapKind::Array, None) => E2BIG,
            (_, Some(_)) if flags == ONLY_NEW => EEXIST,
            (_, None) if flags == ONLY_EXISTING => ENOENT,
            (_, None) if self.entries.len() == self.max_entries => E2BIG,
            (MapKind::Array, Some(address)) => {
                memory.write(address, value.len()).expect("a whole value").copy_from_slice(value);
                0
            }
            // A hash map replaces the element, so older pointers keep the old value.
            _ => {
                self.insert(memory, key, value.to_vec());
                0
            }
        }
    }

    pub fn delete(&mut self, key: &[u8]) -> i64 {
        match self.kind {
            MapKind::Array => EINVAL,
            _ => self.entries.remove(key).map_or(ENOENT, |_| 0),
        }
    }

    pub fn contents(&self, memory: &Memory) -> Contents {
        let values = self.entries.iter().map(|(key, &at)| (key.clone(), memory.whole(at).to_vec()));
        let is_blank = |value: &[u8]| self.kind == MapKind::Array && value.iter().all(|&b| b == 0);
        values.filter(|(_, value)| !is_blank(value)).collect()
    }
}

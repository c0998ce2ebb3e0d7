//! Counts a function's references to maps.

use ebpf_ir::analysis::Kind;
use ebpf_ir::{Cfg, Op, Wide};
use rustc_hash::FxHashMap as HashMap;

use crate::unit::Context;

/// How often the function loads each address that may be a map's. The last one stays even if it is
/// unused: it ties the program to the map, which an arena needs.
pub(crate) struct MapReferences(HashMap<Wide, usize>);

impl MapReferences {
    pub fn new(cfg: &Cfg, cx: &Context) -> MapReferences {
        let mut counts = HashMap::default();
        for insn in cfg.insns() {
            if let Op::Wide { value: value @ (Wide::Symbol { .. } | Wide::Pseudo { .. }), .. } =
                insn.op
                && !matches!(cx.env.globals.value_of(value).kind, Kind::Data(_))
            {
                *counts.entry(value).or_default() += 1;
            }
        }
        MapReferences(counts)
    }

    /// Whether every map that `other` refers to is referred to here.
    pub fn covers(&self, other: &MapReferences) -> bool {
        other.0.keys().all(|map| self.0.contains_key(map))
    }

    pub fn is_last(&self, address: Wide) -> bool {
        self.0.get(&address) == Some(&1)
    }

    pub fn remove(&mut self, op: &Op) {
        if let Op::Wide { value, .. } = op {
            self.0.entry(*value).and_modify(|count| *count -= 1);
        }
    }
}

//! What an object needs of the machine that it is deployed on.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::features::{self, FeatureKind, Need};
use ebpf_ir::{MapDefinition, MapStyle, Object, map_type};
use serde::{Deserialize, Serialize};

use crate::KernelVersion;

/// What an object asks of a kernel, and of the maps that an earlier build left pinned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Needs {
    /// No upstream kernel before this one has all that the object surely uses. Weak symbols, and code
    /// behind a load-time test, do not count.
    pub oldest_kernel: KernelVersion,
    /// What that kernel was the first to have.
    pub newest_features: BTreeSet<String>,
    /// The helpers that it calls.
    pub helpers: BTreeSet<String>,
    /// The kfuncs that it calls.
    pub kfuncs: BTreeSet<String>,
    /// The maps that it defines, by name. Sections of variables are not listed.
    pub maps: BTreeMap<String, MapLayout>,
}

/// A map as its object defines it. A loader may change any of this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MapLayout {
    /// Its type as bpftool spells it.
    #[serde(rename = "type")]
    pub map_type: String,
    /// In bytes.
    pub key_size: u32,
    /// In bytes.
    pub value_size: u32,
    /// Zero where the loader is to choose.
    pub max_entries: u32,
    /// Its `map_flags`.
    pub flags: u32,
    /// Its `map_extra`.
    pub extra: u64,
    /// Whether it is pinned by name.
    pub pinned: bool,
}

impl MapLayout {
    /// The bytes of its keys and values when it is full, without the kernel's own bookkeeping. A
    /// per-CPU map has its values once for each CPU, and here they count once.
    pub fn bytes(&self) -> u64 {
        const PAGE: u64 = 4096;
        let [key, value] =
            [self.key_size, self.value_size].map(|it| u64::from(it).next_multiple_of(8));
        let each = match self.map_type.as_str() {
            "ringbuf" | "user_ringbuf" => 1,
            "arena" => PAGE,
            name if name.contains("array") => value,
            _ => key + value,
        };
        each.saturating_mul(self.max_entries.into())
    }

    /// What must be the same for a loader to reuse a pinned map.
    pub(crate) fn shape(&self) -> [(&'static str, String); 6] {
        [
            ("type", self.map_type.clone()),
            ("key_size", self.key_size.to_string()),
            ("value_size", self.value_size.to_string()),
            ("max_entries", self.max_entries.to_string()),
            ("flags", self.flags.to_string()),
            ("extra", self.extra.to_string()),
        ]
    }

    fn of(object: &Object, map: &MapDefinition) -> MapLayout {
        let name = |ty: map_type| format!("{ty:?}").replace("BPF_MAP_TYPE_", "").to_lowercase();
        let extra = || {
            let (btf, MapStyle::Btf(variable)) = (object.btf.as_ref()?, map.style) else {
                return None;
            };
            let mut members = btf.variable_members(variable)?.iter();
            btf.encoded_number(members.find(|it| btf.bytes(it.name) == b"map_extra")?.ty)
        };
        MapLayout {
            map_type: map_type::try_from(map.map_type)
                .map_or_else(|_| map.map_type.to_string(), name)
                .replace("_deprecated", ""),
            key_size: map.key_size,
            value_size: map.value_size,
            max_entries: map.max_entries,
            flags: map.flags,
            extra: extra().unwrap_or(0),
            pinned: map.pinning != 0,
        }
    }
}

impl Needs {
    pub(crate) fn of(object: &Object) -> Needs {
        const FIRST_WITH_EBPF: KernelVersion = KernelVersion::new(3, 18);
        let uses = features::missing(object, FIRST_WITH_EBPF.0);
        let sure = || uses.iter().filter(|it| it.need == Need::Certain).map(|it| &it.feature);
        let oldest = sure().map(|feature| feature.since).max().unwrap_or(FIRST_WITH_EBPF.0);
        let named = |kind: FeatureKind| {
            let of_kind = uses.iter().filter(|it| it.feature.kind == kind);
            of_kind.map(|it| it.feature.name.to_string()).collect()
        };
        let layout = |map: &MapDefinition| {
            (object.symbol_name(map.symbol).to_owned(), MapLayout::of(object, map))
        };
        Needs {
            oldest_kernel: KernelVersion(oldest),
            newest_features: (sure().filter(|feature| feature.since == oldest))
                .map(|feature| feature.name.to_string())
                .collect(),
            helpers: named(FeatureKind::Helper),
            kfuncs: named(FeatureKind::Kfunc),
            maps: object.maps().iter().map(layout).collect(),
        }
    }
}

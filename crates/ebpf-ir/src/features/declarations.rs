//! The features that sections, map definitions and types use.

use super::feature::{Feature, FeatureKind, Need, Series};
use crate::btf::Kind;

use crate::{FuncId, MapDefinition, Object, ProgramType, hooks};

/// In the order of `enum bpf_map_type`, from 1.
#[rustfmt::skip]
const MAP_TYPES: [(&str, Series); 34] = [
    ("hash", (3, 19)), ("array", (3, 19)), ("prog_array", (4, 2)), ("perf_event_array", (4, 3)),
    ("percpu_hash", (4, 6)), ("percpu_array", (4, 6)), ("stack_trace", (4, 6)), ("cgroup_array", (4, 8)),
    ("lru_hash", (4, 10)), ("lru_percpu_hash", (4, 10)), ("lpm_trie", (4, 11)), ("array_of_maps", (4, 12)),
    ("hash_of_maps", (4, 12)), ("devmap", (4, 14)), ("sockmap", (4, 14)), ("cpumap", (4, 15)),
    ("xskmap", (4, 18)), ("sockhash", (4, 18)), ("cgroup_storage", (4, 19)), ("reuseport_sockarray", (4, 19)),
    ("percpu_cgroup_storage", (4, 20)), ("queue", (4, 20)), ("stack", (4, 20)), ("sk_storage", (5, 2)),
    ("devmap_hash", (5, 4)), ("struct_ops", (5, 6)), ("ringbuf", (5, 8)), ("inode_storage", (5, 10)),
    ("task_storage", (5, 11)), ("bloom_filter", (5, 16)), ("user_ringbuf", (6, 1)), ("cgrp_storage", (6, 2)),
    ("arena", (6, 9)), ("insn_array", (6, 19)),
];

/// Each with the number of its bit.
const MAP_FLAGS: [(u32, &str, Series); 10] = [
    (2, "BPF_F_NUMA_NODE", (4, 14)),
    (5, "BPF_F_STACK_BUILD_ID", (4, 17)),
    (6, "BPF_F_ZERO_SEED", (5, 0)),
    (7, "BPF_F_RDONLY_PROG", (5, 2)),
    (8, "BPF_F_WRONLY_PROG", (5, 2)),
    (9, "BPF_F_CLONE", (5, 4)),
    (10, "BPF_F_MMAPABLE", (5, 5)),
    (11, "BPF_F_PRESERVE_ELEMS", (5, 10)),
    (12, "BPF_F_INNER_MAP", (5, 10)),
    (19, "BPF_F_RB_OVERWRITE", (6, 19)),
];

/// The type of a program and its way to attach. A subprogram has neither.
pub(super) fn of_program(object: &Object, id: FuncId) -> impl Iterator<Item = Feature> {
    let section = object.sections[object.functions[id].section].name.trim_start_matches('?');
    let program_type = ProgramType::of_section(section).map(|ty| Feature {
        since: ty.first_kernel(),
        kind: FeatureKind::ProgramType,
        name: ty.name().into(),
    });
    let attachment = hooks::first_kernel(section)
        .map(|(name, since)| Feature::new(FeatureKind::Section, name, since));
    program_type.into_iter().chain(attachment)
}

pub(super) fn of_map(map: &MapDefinition) -> impl Iterator<Item = Feature> {
    let row = map.map_type.checked_sub(1).and_then(|index| MAP_TYPES.get(index as usize));
    let flags = MAP_FLAGS.iter().filter(|flag| map.flags >> flag.0 & 1 == 1);
    let flags = flags.map(|&(_, name, since)| Feature::new(FeatureKind::MapFlag, name, since));
    row.map(|&(name, since)| Feature::new(FeatureKind::MapType, name, since))
        .into_iter()
        .chain(flags)
}

/// `ENUM64` is left out, since all loaders that read it replace it where they must.
pub(super) fn of_types(object: &Object) -> impl Iterator<Item = (Feature, Need)> {
    let kind =
        |name, since| Some((Feature::new(FeatureKind::BtfKind, name, since), Need::Adaptable));
    let other = |name, since| Some((Feature::new(FeatureKind::Other, name, since), Need::Certain));
    object.btf.iter().flat_map(move |btf| {
        btf.types.iter().filter_map(move |ty| match ty.kind {
            Kind::Float { .. } => kind("FLOAT", (5, 13)),
            Kind::DeclTag { .. } => kind("DECL_TAG", (5, 16)),
            Kind::TypeTag(_) => match btf.bytes(ty.name) {
                b"kptr" | b"kptr_ref" | b"kptr_untrusted" => {
                    other("kernel pointers in maps", (5, 19))
                }
                b"uptr" => other("user pointers in maps", (6, 13)),
                _ => kind("TYPE_TAG", (5, 17)),
            },
            Kind::Section { .. } if btf.bytes(ty.name) == b".struct_ops.link" => {
                other("links of struct_ops", (6, 4))
            }
            _ => None,
        })
    })
}

//! The sizes that an object leaves for its loader to fill in.

use libbpf_sys as sys;

use crate::{MapShape, MapType, Options};

/// What the maps are for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    /// Only the verifier will see them, so capacity that it ignores need not be allocated.
    Verifying,
    /// Programs will use them. The options may shrink them, or make them mappable.
    Running(&'a Options),
}

const ASSUMED_ENTRIES: u32 = 256;
const ASSUMED_BYTES: u32 = 1 << 20;
/// A power of two, and a multiple of every page size.
const RING_BYTES: u32 = 1 << 16;
/// The kernel's default for `perf_event_max_stack`, in addresses of 8 bytes.
const STACK_TRACE_BYTES: u32 = 127 * 8;

/// `shape` as the kernel will take it. What had to be assumed is added to `assumptions`.
pub(crate) fn complete(
    name: &str,
    declared: MapShape,
    purpose: Purpose<'_>,
    assumptions: &mut Vec<String>,
) -> MapShape {
    let mut shape = declared;
    let kind = shape.map_type;
    let is_ring = matches!(kind.0, sys::BPF_MAP_TYPE_RINGBUF | sys::BPF_MAP_TYPE_USER_RINGBUF);
    let is_stack_trace = kind.0 == sys::BPF_MAP_TYPE_STACK_TRACE;
    let is_storage = matches!(
        kind.0,
        sys::BPF_MAP_TYPE_CGROUP_STORAGE
            | sys::BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE
            | sys::BPF_MAP_TYPE_SK_STORAGE
            | sys::BPF_MAP_TYPE_INODE_STORAGE
            | sys::BPF_MAP_TYPE_TASK_STORAGE
            | sys::BPF_MAP_TYPE_CGRP_STORAGE
    );

    if shape.value_size == 0 && is_stack_trace {
        shape.value_size = STACK_TRACE_BYTES;
        assumptions.push(format!("map {name} has values of {STACK_TRACE_BYTES} bytes"));
    } else if shape.value_size == 0 && kind.holds_maps() {
        shape.value_size = 4;
    } else if kind.0 == sys::BPF_MAP_TYPE_PERF_EVENT_ARRAY {
        // cilium/ebpf lets the value's type describe the event instead.
        (shape.key_size, shape.value_size) = (4, 4);
    }
    if shape.max_entries == 0 && kind.0 == sys::BPF_MAP_TYPE_PERF_EVENT_ARRAY {
        shape.max_entries = crate::map::possible_cpus() as u32;
    } else if shape.max_entries == 0 && !is_storage {
        let entries = (ASSUMED_BYTES / shape.value_size.max(1)).clamp(1, ASSUMED_ENTRIES);
        shape.max_entries = if is_ring { RING_BYTES } else { entries };
        assumptions.push(format!("map {name} has {} entries", shape.max_entries));
    }
    match purpose {
        Purpose::Verifying if is_ring => shape.max_entries = shape.max_entries.min(RING_BYTES),
        Purpose::Verifying if kind.is_hash() || is_stack_trace => {
            shape.max_entries = shape.max_entries.min(ASSUMED_ENTRIES);
        }
        Purpose::Running(Options { hash_capacity: Some(capacity), .. }) if kind.is_hash() => {
            shape.max_entries = shape.max_entries.min(*capacity);
        }
        Purpose::Running(Options { mappable, .. })
            if kind == MapType::ARRAY && mappable.iter().any(|array| array == name) =>
        {
            shape.flags |= sys::BPF_F_MMAPABLE;
        }
        _ => {}
    }
    shape
}

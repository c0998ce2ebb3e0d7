//! Updates an array's element in place. The kernel's update is a plain copy too, and it inlines the lookup.
//!
//! ```text
//! bpf_map_update_elem(array, key, value, BPF_ANY)    =>    if (element = bpf_map_lookup_elem(array, key)):
//!                                                              *element = *value
//! ```

use ebpf_ir::analysis::Kind;
use ebpf_ir::btf::{self, Btf};
use ebpf_ir::helpers::{MAP_LOOKUP_ELEM, MAP_UPDATE_ELEM};
use ebpf_ir::{Callee, Op, Reg::*, Relation, TypeId, map_type};

use crate::fast::buffers::Buffer;
use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[MAP_UPDATE_ELEM], plan };

const MAX_BYTES: usize = 64;
const MAX_NESTING: usize = 8;
/// `BPF_ANY` and `BPF_EXIST`.
const OVERWRITING: [u64; 2] = [0, 2];

/// Whether it is only numbers. The kernel copies around its own locks, timers and pointers.
fn is_plain(btf: &Btf, ty: TypeId, depth: usize) -> bool {
    use btf::Kind::*;
    let ty = btf.resolve(ty);
    match &btf[ty].kind {
        _ if depth > MAX_NESTING => false,
        Int { .. } | Enum { .. } | Enum64 { .. } | Float { .. } => true,
        Array { element, .. } => is_plain(btf, *element, depth + 1),
        Struct { members, .. } | Union { members, .. } => {
            !btf.name(ty).starts_with("bpf_")
                && members.len() <= MAX_BYTES
                && members.iter().all(|member| is_plain(btf, member.ty, depth + 1))
        }
        _ => false,
    }
}

fn value_size(scene: &Scene, call: &Call) -> Option<usize> {
    let Kind::Map { id, .. } = call.state[R1].kind else { return None };
    let (map, btf) = (scene.env.globals.maps.definition(id)?, scene.object.btf.as_ref()?);
    let is_array =
        map.is(map_type::BPF_MAP_TYPE_ARRAY) || map.is(map_type::BPF_MAP_TYPE_PERCPU_ARRAY);
    // A loader may well set a size that is given as a bare number.
    (is_array && map.value_size > 0 && is_plain(btf, map.value_type?, 0))
        .then_some(map.value_size as usize)
}

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let length = value_size(scene, call).ok_or(Obstacle::NoPlainArray)?;
    if length > MAX_BYTES {
        return Err(Obstacle::TooLong);
    }
    let flags = call.constant(R4).filter(|it| OVERWRITING.contains(it)).ok_or(Obstacle::Flags)?;
    let from = call.source(R3, length)?;
    let (map, key, value) = (call.formed_again(R1)?, call.formed_again(R2)?, scene.keep(call, R3)?);
    Ok(Plan::new(call, Price::Paths, move |out| {
        out.ops(value.save.into_iter().chain([Op::call(Callee::Helper(MAP_LOOKUP_ELEM))]));
        out.only_if(R0, Relation::Ne, 0);
        let (ops, from) = value.reopen(from, R3);
        out.ops(ops.into_iter().chain(Buffer::behind(R0, 0).fill_from(from, length, R1)));
        out.ops([Op::mov(R0, 0)]);
        let arguments = [map.load(R1), key.load(R2), value.load(R3), vec![Op::constant(R4, flags)]];
        out.before_helper(arguments.concat());
    }))
}

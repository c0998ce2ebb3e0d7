//! The kernel's structures as a tracer declares them, and its CO-RE records for their fields.

use ebpf_ir::btf::{Btf, Kind, Member};
use ebpf_ir::{CoreId, CoreReloc, Entity, Object, TypeId};

use crate::machine::FIELDS;

/// A record for the offset of the field that the interpreter's kernel has at `offset`, if it has one there.
///
/// Each record has a flavour of the structure to itself, with that one field.
pub fn relocation(object: &mut Object, offset: i32) -> Option<CoreId> {
    let path = FIELDS.iter().find(|field| field.1 == offset as u64)?.0;
    let (btf, names) = (object.btf.get_or_insert_default(), Vec::from_iter(path.split('.')));
    let number =
        |btf: &mut Btf, size| btf.add_type("number", Kind::Int { size, encoding: 8 * size });
    let mut ty = match names[1] {
        "comm" => return None,
        "real_parent" | "mm" | "cred" => btf.add_type("", Kind::Pointer(TypeId::new(0))),
        "arg_start" => number(btf, 8),
        _ => number(btf, 4),
    };
    for (depth, pair) in names.windows(2).enumerate().rev() {
        let start = if depth == 0 { offset as u32 } else { 0 };
        let size = start + btf.size_of(ty)?;
        let members = vec![Member { name: btf.add_string(pair[1]), ty, offset: 8 * start }];
        ty = btf.add_type(&format!("{}___{offset}", pair[0]), Kind::Struct { size, members });
    }
    Some(object.add_core_reloc(ty, &vec!["0"; names.len()].join(":"), CoreReloc::FIELD_OFFSET))
}

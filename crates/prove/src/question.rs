//! What a CO-RE record asks the loader, in words.

use ebpf_ir::btf::Kind;
use ebpf_ir::{CoreReloc, Object};

/// A loader drops what follows three underscores.
fn essential(name: &str) -> &str {
    name.split_once("___").map_or(name, |parts| parts.0)
}

/// The type, field or enumerator that a record is about, as in `cred.uid.val`. An array's element has no such name.
pub fn subject(object: &Object, reloc: &CoreReloc) -> Option<String> {
    let btf = object.btf.as_ref()?;
    let (access, mut ty) = (btf.string(reloc.access), btf.resolve(reloc.root));
    let mut path = essential(&btf.name(ty)).to_owned();
    let mut indices = access.split(':').map(|index| index.parse::<usize>().ok());
    let first = indices.next()??;
    if let Kind::Enum { values, .. } = &btf[ty].kind {
        return Some(format!("{path}.{}", essential(&btf.string(values.get(first)?.0))));
    }
    for index in indices {
        let Kind::Struct { members, .. } = &btf[ty].kind else { return None };
        let member = members.get(index?)?;
        (path, ty) = (format!("{path}.{}", btf.string(member.name)), btf.resolve(member.ty));
    }
    (first == 0).then_some(path)
}

/// The series that first had an enumerator by which programs tell kernels apart.
pub fn first_series(enumerator: &str) -> Option<(u16, u16)> {
    match enumerator {
        "special_kfunc_type.KF_bpf_rdonly_cast" => Some((6, 2)),
        "bpf_prog_type.BPF_PROG_TYPE_NETFILTER" => Some((6, 4)),
        _ => None,
    }
}

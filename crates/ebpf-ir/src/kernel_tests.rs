//! Questions by which one object tells kernels apart when it is loaded.
//!
//! Each asks CO-RE whether an enumerator exists. The verifier then follows only one edge of the branch.

use crate::btf::Kind;
use crate::{CoreId, CoreReloc, KernelVersion, Object};

/// An enumerator that kernels have from some version on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelTest {
    /// The first kernel that has it.
    pub since: KernelVersion,
    /// The name of its type.
    pub enumeration: &'static str,
    /// Its name.
    pub enumerator: &'static str,
}

impl KernelTest {
    /// There is `bpf_rdonly_cast`.
    pub const CAST: KernelTest = KernelTest {
        since: KernelVersion::new(6, 2),
        enumeration: "special_kfunc_type",
        enumerator: "KF_bpf_rdonly_cast",
    };
    /// `bpf_get_current_comm` fills its buffer with zeros. The enumerator came in the same release.
    pub const PADDED_NAME: KernelTest = KernelTest {
        since: KernelVersion::new(6, 4),
        enumeration: "bpf_prog_type",
        enumerator: "BPF_PROG_TYPE_NETFILTER",
    };

    /// The test that a relocation stands for, if it is one of these.
    pub fn of(object: &Object, id: CoreId) -> Option<KernelTest> {
        let (btf, reloc) = (object.btf.as_ref()?, object.core_relocs.get(id)?);
        let Kind::Enum { values, .. } = &btf[btf.resolve(reloc.root)].kind else { return None };
        let name = btf.string(values.get(btf.string(reloc.access).parse::<usize>().ok()?)?.0);
        let is_asked = |test: &KernelTest| {
            reloc.kind == CoreReloc::ENUMERATOR_EXISTS
                && name.split("___").next() == Some(test.enumerator)
        };
        [KernelTest::CAST, KernelTest::PADDED_NAME].into_iter().find(is_asked)
    }
}

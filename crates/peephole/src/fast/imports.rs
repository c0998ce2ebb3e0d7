//! What the new code takes from the kernel, and the BTF that asks for it.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::btf::{Btf, Kind, Member, Parameter};
use ebpf_ir::{
    Binding, CoreId, CoreReloc, CoreValue, Entity, KernelTest, KernelVersion, Object, SymbolId,
    TypeId,
};

/// Loaders drop this ending from a type's name, so ours meet none of the object's.
const FLAVOR: &str = "___ebpf_opt";

/// The structure that addresses are cast to: every kernel has it, and it is all 64-bit numbers.
const VIEW: &str = "rusage";
/// Its size.
pub(super) const VIEW_BYTES: usize = 144;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Import {
    /// `bpf_rdonly_cast`.
    Cast,
    /// The offsets of [`Task`].
    Task,
    Test(KernelTest),
}

/// Offsets in `struct task_struct` and `struct cred`.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub pid: CoreValue<i16>,
    pub tgid: CoreValue<i16>,
    pub cred: CoreValue<i16>,
    pub comm: CoreValue<i16>,
    pub uid: CoreValue<i16>,
    pub gid: CoreValue<i16>,
}

/// What has been declared in one object.
#[derive(Default)]
pub(crate) struct Imports {
    /// The kfunc, and the id of [`VIEW`].
    pub(super) cast: Option<(SymbolId, CoreValue<i32>)>,
    pub(super) task: Option<Task>,
    pub(super) tests: BTreeMap<KernelTest, CoreId>,
}

impl Imports {
    pub fn declare(object: &mut Object, wanted: &BTreeSet<Import>, oldest: KernelVersion) -> Self {
        let mut imports = Imports::default();
        for &import in wanted {
            match import {
                Import::Cast => imports.cast = Some(declare_cast(object, oldest)),
                Import::Task => imports.task = Some(declare_task(object)),
                Import::Test(test) => _ = imports.tests.insert(test, declare_test(object, test)),
            }
        }
        imports
    }
}

fn integer(btf: &mut Btf, name: &str, size: u32) -> TypeId {
    btf.add_type(name, Kind::Int { size, encoding: size * 8 })
}

/// Each member has its offset in bytes.
fn structure(btf: &mut Btf, name: &str, size: u32, members: &[(&str, TypeId, u32)]) -> TypeId {
    let member = |&(name, ty, offset): &(&str, TypeId, u32)| Member {
        name: btf.add_string(name),
        ty,
        offset: offset * 8,
    };
    let members = members.iter().map(member).collect();
    btf.add_type(&format!("{name}{FLAVOR}"), Kind::Struct { size, members })
}

fn declare_cast(object: &mut Object, oldest: KernelVersion) -> (SymbolId, CoreValue<i32>) {
    let binding = if oldest < KernelTest::CAST.since { Binding::Weak } else { Binding::Global };
    let symbol = object.import_kfunc("bpf_rdonly_cast", binding, |btf| {
        let (pointer, number) =
            (btf.add_type("", Kind::Pointer(TypeId::new(0))), integer(btf, "unsigned int", 4));
        let parameters = [("address", pointer), ("type_id", number)];
        (pointer, parameters.map(|(name, ty)| Parameter { name: btf.add_string(name), ty }).into())
    });
    let view = structure(object.btf.get_or_insert_default(), VIEW, 0, &[]);
    let reloc = object.add_core_reloc(view, "0", CoreReloc::KERNEL_TYPE_ID);
    (symbol, CoreValue { reloc, local: view.index() as i32 })
}

fn declare_task(object: &mut Object) -> Task {
    let btf = object.btf.get_or_insert_default();
    let (number, byte) = (integer(btf, "unsigned int", 4), integer(btf, "unsigned char", 1));
    let id = structure(btf, "id", 4, &[("val", number, 0)]);
    let cred = structure(btf, "cred", 8, &[("uid", id, 0), ("gid", id, 4)]);
    let pointer = btf.add_type("", Kind::Pointer(cred));
    let name = btf.add_type("", Kind::Array { element: byte, index: number, length: 16 });
    let members =
        [("pid", number, 0), ("tgid", number, 4), ("cred", pointer, 8), ("comm", name, 16)];
    let task = structure(btf, "task_struct", 32, &members);
    let mut field = |root, access, local| CoreValue {
        reloc: object.add_core_reloc(root, access, CoreReloc::FIELD_OFFSET),
        local,
    };
    Task {
        pid: field(task, "0:0", 0),
        tgid: field(task, "0:1", 4),
        cred: field(task, "0:2", 8),
        comm: field(task, "0:3", 16),
        uid: field(cred, "0:0:0", 0),
        gid: field(cred, "0:1:0", 4),
    }
}

fn declare_test(object: &mut Object, test: KernelTest) -> CoreId {
    let btf = object.btf.get_or_insert_default();
    let values = vec![(btf.add_string(format!("{}{FLAVOR}", test.enumerator)), 0)];
    let name = format!("{}{FLAVOR}", test.enumeration);
    let root = btf.add_type(&name, Kind::Enum { size: 4, values });
    object.add_core_reloc(root, "0", CoreReloc::ENUMERATOR_EXISTS)
}

//! Typed loads in the place of probe reads that start at the current task, for kernels without the cast.
//!
//! ```text
//! task = bpf_get_current_task()              =>    task = bpf_get_current_task_btf()
//! BPF_CORE_READ(task, real_parent, tgid)           task->real_parent->tgid
//! ```
//!
//! The program goes on seeing numbers. Each typed pointer waits in a stack word of its own.
//! A load through NULL gives 0, as the helper does.

use std::collections::hash_map::{Entry, HashMap};

use ebpf_ir::btf::Kind;
use ebpf_ir::helpers::{GET_CURRENT_TASK, GET_CURRENT_TASK_BTF, PROBE_READ_KERNEL};
use ebpf_ir::{
    Address, Callee, CoreId, CoreReloc, CoreValue, KernelTest, Object, Offset, Op, Reg::*, Size,
};

use crate::fast::buffers::{Home, forget};
use crate::fast::imports::Import;
use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Edit, Plan, Price, Rewrite};
use crate::fast::scene::{Call, Position, Scene};
use crate::fast::task::TYPED_TASK;
use crate::fast::terms::Base;

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[GET_CURRENT_TASK], plan };

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Number(Size),
    /// To the structure of this name.
    Pointer(&'static str),
}

use Field::{Number, Pointer};

/// The verifier checks a typed load against the kernel's own field, which CO-RE does not promise to be
/// like the object's. These are the same from Linux 5.15 to 6.3.
#[rustfmt::skip]
const FIELDS: &[(&str, Field, &[&str])] = &[
    ("task_struct", Pointer("task_struct"), &["group_leader", "parent", "real_parent"]),
    ("task_struct", Pointer("mm_struct"), &["active_mm", "mm"]),
    ("task_struct", Pointer("cred"), &["cred", "real_cred"]),
    ("task_struct", Pointer("nsproxy"), &["nsproxy"]),
    ("task_struct", Pointer("files_struct"), &["files"]),
    ("task_struct", Pointer("fs_struct"), &["fs"]),
    ("task_struct", Pointer("signal_struct"), &["signal"]),
    ("task_struct", Pointer("pid"), &["thread_pid"]),
    ("task_struct", Number(Size::B4), &["exit_code", "flags", "loginuid", "pid", "prio", "sessionid", "tgid"]),
    ("task_struct", Number(Size::B8), &["start_boottime", "start_time", "stime", "utime"]),
    ("cred", Number(Size::B4), &["egid", "euid", "fsgid", "fsuid", "gid", "sgid", "suid", "uid"]),
    ("cred", Pointer("user_namespace"), &["user_ns"]),
    ("nsproxy", Pointer("mnt_namespace"), &["mnt_ns"]),
    ("nsproxy", Pointer("net"), &["net_ns"]),
    ("nsproxy", Pointer("pid_namespace"), &["pid_ns_for_children"]),
    ("nsproxy", Pointer("uts_namespace"), &["uts_ns"]),
    ("nsproxy", Pointer("ipc_namespace"), &["ipc_ns"]),
    ("nsproxy", Pointer("cgroup_namespace"), &["cgroup_ns"]),
    ("mnt_namespace", Number(Size::B4), &["ns.inum"]),
    ("net", Number(Size::B4), &["ns.inum"]),
    ("pid_namespace", Number(Size::B4), &["level", "ns.inum"]),
    ("uts_namespace", Number(Size::B4), &["ns.inum"]),
    ("ipc_namespace", Number(Size::B4), &["ns.inum"]),
    ("cgroup_namespace", Number(Size::B4), &["ns.inum"]),
    ("user_namespace", Number(Size::B4), &["ns.inum"]),
    ("pid", Number(Size::B4), &["level"]),
    ("mm_struct", Pointer("file"), &["exe_file"]),
    ("mm_struct", Number(Size::B8), &["arg_end", "arg_start", "env_end", "env_start", "total_vm"]),
    ("files_struct", Pointer("fdtable"), &["fdt"]),
    ("fdtable", Number(Size::B4), &["max_fds"]),
    ("fs_struct", Pointer("dentry"), &["pwd.dentry", "root.dentry"]),
    ("file", Pointer("inode"), &["f_inode"]),
    ("file", Pointer("dentry"), &["f_path.dentry"]),
    ("dentry", Pointer("dentry"), &["d_parent"]),
    ("dentry", Pointer("inode"), &["d_inode"]),
    ("inode", Number(Size::B8), &["i_ino"]),
];

/// The known field of `structure` whose offset a relocation asks for, if the object has it at that size too.
fn known_field(object: &Object, id: CoreId, structure: &str) -> Option<(Field, Size)> {
    let (btf, reloc) = (object.btf.as_ref()?, object.core_relocs.get(id)?);
    let (mut ty, mut names) = (btf.resolve(reloc.root), Vec::new());
    let is_offset = reloc.kind == CoreReloc::FIELD_OFFSET;
    (is_offset && btf.name(ty).split("___").next() == Some(structure)).then_some(())?;
    for index in btf.string(reloc.access).strip_prefix("0:")?.split(':') {
        let (Kind::Struct { members, .. } | Kind::Union { members, .. }) = &btf[ty].kind else {
            return None;
        };
        let member = members.get(index.parse::<usize>().ok()?)?;
        names.extend(Some(btf.string(member.name)).filter(|name| !name.is_empty()));
        ty = btf.resolve(member.ty);
    }
    // An id is a structure with one number.
    let path = names.join(".");
    let path = path.strip_suffix(".val").unwrap_or(&path);
    let &(_, field, _) = FIELDS.iter().find(|row| row.0 == structure && row.2.contains(&path))?;
    let size = if let Number(size) = field { size } else { Size::B8 };
    (btf.size_of(ty)? as usize == size.bytes()).then_some((field, size))
}

/// A probe read of a known field.
struct Read<'a> {
    call: &'a Call,
    /// The call that gave the pointer to its structure.
    parent: Position,
    offset: CoreValue<i16>,
    size: Size,
}

/// The reads that start at the task which `root` gives, each after its parent.
fn reads<'a>(scene: &'a Scene, root: &Call) -> Vec<Read<'a>> {
    let mut pointers = HashMap::from([(root.at, "task_struct")]);
    let read = |call: &'a Call| {
        let address = call.terms.of(R3);
        let Base::Fetched(block, index) = address.base else { return None };
        let (parent, CoreValue { reloc, local }) = ((block, index), address.field?);
        let (field, size) = known_field(scene.object, reloc, pointers.get(&parent)?)?;
        let is_whole = address.offset == 0 && call.constant(R2) == Some(size.bytes() as u64);
        (is_whole && !call.is_result_used()).then_some(())?;
        scene.destination(call, R1, size.bytes()).ok()?;
        let offset = CoreValue { reloc, local: local.try_into().ok()? };
        pointers.extend(if let Pointer(name) = field { Some((call.at, name)) } else { None });
        Some(Read { call, parent, offset, size })
    };
    scene.calls.iter().filter(|call| call.helper == PROBE_READ_KERNEL).filter_map(read).collect()
}

fn plan(scene: &Scene, root: &Call) -> Result<Plan, Obstacle> {
    let is_served = (TYPED_TASK..KernelTest::CAST.since).contains(&scene.target.kernel);
    let reads = if is_served { reads(scene, root) } else { Vec::new() };
    if reads.is_empty() {
        return Err(Obstacle::Alone);
    }
    scene.may_import()?;
    let mut homes = HashMap::new();
    for read in &reads {
        if let Entry::Vacant(home) = homes.entry(read.parent) {
            home.insert(Home::Word(scene.reserve(8)?));
        }
    }
    let task = homes[&root.at];
    let mut plan = Plan::new(root, Price::ManySlots, move |out| {
        out.ops([Op::call(Callee::Helper(GET_CURRENT_TASK_BTF))]);
        out.ops(task.save(R0).into_iter().chain([forget(R0)]));
    });
    for Read { call, parent, offset, size } in reads {
        let (from, own) = (homes[&parent], homes.get(&call.at).copied());
        let to = scene.destination(call, R1, size.bytes())?;
        plan.edits.push(Edit::new(call, move |out| {
            let field = Address { base: R3, offset: Offset::Core(offset) };
            out.ops([from.load(R3), Op::load(size, R3, field)]);
            out.ops(own.and_then(|home| home.save(R3)).into_iter().chain([forget(R3)]));
            out.ops(to.store(0, size.bytes(), R3));
        }));
    }
    Ok(Plan { is_for_old_kernels: true, ..plan.importing(Import::Test(KernelTest::CAST)) })
}

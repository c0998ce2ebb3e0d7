//! The calls that take and give back what a cancelled program must not keep.
//!
//! An object does not say which kfuncs acquire. But a program that loads gives back all that it
//! takes, so whatever reaches a releasing call was acquired, and that call is the way to release it.

use ebpf_ir::helpers::SK_RELEASE;
use ebpf_ir::{Callee, Object, Reg};

const SPIN_UNLOCK: i32 = 94;
const RINGBUF_DISCARD: i32 = 133;
const RINGBUF_DISCARD_DYNPTR: i32 = 200;

/// What names a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handle {
    /// A pointer, which is the result of the acquiring call.
    Result,
    /// An object on the stack, to which this argument points.
    Stack(Reg),
    /// The pointer to a `bpf_spin_lock`. There can be only one.
    SpinLock,
    /// Nothing: the call with this name ends the section.
    Section(&'static str),
}

/// A call that may take a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Acquire {
    pub handle: Handle,
    /// What undoes it, if that is known without seeing the program do so.
    pub undo: Option<Callee>,
}

/// A call that ends the program's hold on a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    /// It frees what this argument points to.
    Frees(Reg),
    /// It hands that on, or publishes it, and so is no way to cancel.
    Consumes(Reg),
    /// It ends the hold on the resource with this handle.
    Ends(Handle),
}

const SECTIONS: [(&str, &str); 2] =
    [("bpf_rcu_read_lock", "bpf_rcu_read_unlock"), ("bpf_preempt_disable", "bpf_preempt_enable")];

/// The kfuncs that release the results of others, for a program that only ever hands those on.
const PAIRS: [(&str, &str); 9] = [
    ("bpf_obj_new", "bpf_obj_drop"),
    ("bpf_refcount_acquire", "bpf_obj_drop"),
    ("bpf_percpu_obj_new", "bpf_percpu_obj_drop"),
    ("bpf_task_", "bpf_task_release"),
    ("bpf_cgroup_", "bpf_cgroup_release"),
    ("bpf_cpumask_", "bpf_cpumask_release"),
    ("bpf_crypto_ctx_", "bpf_crypto_ctx_release"),
    ("bpf_xdp_ct_", "bpf_ct_release"),
    ("bpf_skb_ct_", "bpf_ct_release"),
];

fn kfunc(object: &Object, name: &str) -> Option<Callee> {
    let symbol = object.symbol_named(name).or_else(|| object.symbol_named(&format!("{name}_impl")));
    symbol.map(Callee::Extern)
}

/// What the helper or kfunc with this name takes.
pub(crate) fn acquired_by(object: &Object, name: &str, gives_pointer: bool) -> Option<Acquire> {
    let helper = |number| Some(Callee::Helper(number));
    let section = SECTIONS.iter().find(|pair| pair.0 == name);
    let (handle, undo) = match name {
        "bpf_sk_lookup_tcp" | "bpf_sk_lookup_udp" | "bpf_skc_lookup_tcp" => {
            (Handle::Result, helper(SK_RELEASE))
        }
        "bpf_ringbuf_reserve" => (Handle::Result, helper(RINGBUF_DISCARD)),
        "bpf_ringbuf_reserve_dynptr" => (Handle::Stack(Reg::R4), helper(RINGBUF_DISCARD_DYNPTR)),
        "bpf_spin_lock" => (Handle::SpinLock, helper(SPIN_UNLOCK)),
        "bpf_res_spin_lock" | "bpf_res_spin_lock_irqsave" => (Handle::SpinLock, None),
        "bpf_local_irq_save" => (Handle::Stack(Reg::R1), None),
        _ if name.starts_with("bpf_iter_") && name.ends_with("_new") => {
            (Handle::Stack(Reg::R1), None)
        }
        _ if gives_pointer => {
            let pair = PAIRS.iter().find(|pair| name.starts_with(pair.0));
            (Handle::Result, pair.and_then(|pair| kfunc(object, pair.1)))
        }
        _ => (Handle::Section(section?.1), kfunc(object, section?.1)),
    };
    Some(Acquire { handle, undo })
}

/// What the helper or kfunc with this name gives back.
pub(crate) fn released_by(name: &str) -> Option<Release> {
    let name = name.strip_suffix("_impl").unwrap_or(name);
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    Some(match name {
        "bpf_spin_unlock" | "bpf_res_spin_unlock" | "bpf_res_spin_unlock_irqrestore" => {
            Release::Ends(Handle::SpinLock)
        }
        "bpf_ringbuf_submit" | "bpf_ringbuf_submit_dynptr" | "bpf_ct_insert_entry" => {
            Release::Consumes(Reg::R1)
        }
        "bpf_kptr_xchg" | "bpf_list_push_front" | "bpf_list_push_back" | "bpf_rbtree_add" => {
            Release::Consumes(Reg::R2)
        }
        "bpf_ringbuf_discard" | "bpf_ringbuf_discard_dynptr" | "bpf_local_irq_restore" => {
            Release::Frees(Reg::R1)
        }
        _ if ends_in(&["_release", "_put", "_drop", "_destroy"]) || name.contains("_put_") => {
            Release::Frees(Reg::R1)
        }
        _ => Release::Ends(Handle::Section(SECTIONS.iter().find(|pair| pair.1 == name)?.1)),
    })
}

//! What well-known kfuncs do that their prototypes do not show, and their first kernels.
//!
//! In the tables, `*` stands for any part of a name.

use crate::Reg;
use crate::resources::{Handle, Release};

/// A version as tables spell it.
type Series = (u16, u16);

/// The first kernel with any kfunc.
pub(crate) const FIRST: Series = (5, 13);

/// How the verifier treats a call apart from its prototype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// In no special way.
    None,
    /// It makes an iterator where its first argument points.
    StartsIterator,
    /// It returns the iterator's next item, or NULL.
    AdvancesIterator,
    /// It gives the iterator back.
    EndsIterator,
    /// It returns NULL, or as many bytes as its fourth argument says.
    Slices,
    /// It ends the whole program.
    NeverReturns,
    /// It takes a number for a pointer.
    CastsNumber,
    /// Its callback runs later, and gets [`crate::helpers::ELEMENT`].
    Defers,
}

const EFFECTS: &[(Effect, &[&str])] = &[
    (Effect::StartsIterator, &["bpf_iter_*_new"]),
    (Effect::AdvancesIterator, &["bpf_iter_*_next"]),
    (Effect::EndsIterator, &["bpf_iter_*_destroy"]),
    (Effect::Slices, &["bpf_dynptr_slice*"]),
    (Effect::NeverReturns, &["bpf_throw"]),
    (Effect::CastsNumber, &["bpf_rdonly_cast"]),
    (Effect::Defers, &["bpf_task_work_*", "bpf_timer_*", "bpf_wq_*"]),
];

const RCU: Handle = Handle::Section("bpf_rcu_read_unlock");
const NO_PREEMPTION: Handle = Handle::Section("bpf_preempt_enable");

/// What kfuncs take other than by their result.
const ACQUIRES: &[(Handle, &[&str])] = &[
    (Handle::SpinLock, &["bpf_res_spin_lock", "bpf_res_spin_lock_irqsave"]),
    (Handle::Stack(Reg::R1), &["bpf_iter_*_new", "bpf_local_irq_save"]),
    (RCU, &["bpf_rcu_read_lock"]),
    (NO_PREEMPTION, &["bpf_preempt_disable"]),
];

#[rustfmt::skip]
const RELEASES: &[(Release, &[&str])] = &[
    (Release::Ends(Handle::SpinLock), &["bpf_res_spin_unlock", "bpf_res_spin_unlock_irqrestore"]),
    (Release::Ends(RCU), &["bpf_rcu_read_unlock"]),
    (Release::Ends(NO_PREEMPTION), &["bpf_preempt_enable"]),
    (Release::Consumes(Reg::R1), &["bpf_ct_insert_entry"]),
    (Release::Consumes(Reg::R2), &["bpf_list_push_back", "bpf_list_push_front", "bpf_rbtree_add"]),
    (Release::Frees(Reg::R1), &["bpf_local_irq_restore", "*_destroy", "*_drop", "*_put", "*_put_*", "*_release"]),
];

/// The kfuncs that release the results of others.
const RELEASERS: &[(&str, &[&str])] = &[
    ("bpf_obj_drop", &["bpf_obj_new*", "bpf_refcount_acquire*"]),
    ("bpf_percpu_obj_drop", &["bpf_percpu_obj_new*"]),
    ("bpf_task_release", &["bpf_task_*"]),
    ("bpf_cgroup_release", &["bpf_cgroup_*", "bpf_task_get_cgroup1"]),
    ("bpf_cpumask_release", &["bpf_cpumask_*"]),
    ("bpf_crypto_ctx_release", &["bpf_crypto_ctx_*"]),
    ("bpf_ct_release", &["bpf_skb_ct_*", "bpf_xdp_ct_*"]),
];

#[rustfmt::skip]
const FIRST_KERNELS: &[(Series, &[&str])] = &[
    ((5, 18), &["bpf_ct_release", "bpf_skb_ct_lookup", "bpf_xdp_ct_lookup"]),
    ((6, 0), &["bpf_ct_*", "bpf_skb_ct_alloc", "bpf_xdp_ct_alloc"]),
    ((6, 1), &["bpf_ct_set_nat_info", "bpf_key_put", "bpf_lookup_system_key", "bpf_lookup_user_key",
        "bpf_verify_pkcs7_signature", "cgroup_rstat_*", "crash_kexec"]),
    ((6, 2), &["bpf_cast_to_kern_ctx", "bpf_cgroup_acquire", "bpf_cgroup_ancestor", "bpf_cgroup_release",
        "bpf_list_pop_*", "bpf_list_push_*", "bpf_obj_drop*", "bpf_obj_new*", "bpf_rcu_read_*", "bpf_rdonly_cast",
        "bpf_skb_get_xfrm_info", "bpf_skb_set_xfrm_info", "bpf_task_acquire", "bpf_task_from_pid",
        "bpf_task_release"]),
    ((6, 3), &["bpf_cpumask_*", "bpf_rbtree_*", "bpf_xdp_metadata_*", "hid_bpf_*"]),
    ((6, 4), &["bpf_cgroup_from_id", "bpf_dynptr_from_skb", "bpf_dynptr_from_xdp", "bpf_dynptr_slice*",
        "bpf_iter_num_*", "bpf_list_push_back_impl", "bpf_list_push_front_impl", "bpf_rbtree_add_impl",
        "bpf_refcount_acquire*", "bpf_skb_get_fou_encap", "bpf_skb_set_fou_encap"]),
    ((6, 5), &["bpf_cpumask_any_and_distribute", "bpf_cpumask_any_distribute", "bpf_cpumask_first_and",
        "bpf_dynptr_adjust", "bpf_dynptr_clone", "bpf_dynptr_is_*", "bpf_dynptr_size", "bpf_sock_destroy",
        "bpf_task_under_cgroup"]),
    ((6, 6), &["bpf_map_sum_elem_count"]),
    ((6, 7), &["bpf_iter_css_*", "bpf_iter_task_*", "bpf_percpu_obj_*", "bpf_sock_addr_set_sun_path", "bpf_throw"]),
    ((6, 8), &["bpf_cpumask_weight", "bpf_get_file_xattr", "bpf_get_fsverity_digest", "bpf_task_get_cgroup1",
        "bpf_xdp_get_xfrm_state", "bpf_xdp_metadata_rx_vlan_tag", "bpf_xdp_xfrm_state_release"]),
    ((6, 9), &["bpf_arena_*", "bpf_sk_assign_tcp_reqsk"]),
    ((6, 10), &["bpf_crypto_*", "bpf_preempt_*", "bpf_session_*", "bpf_wq_*", "hid_bpf_hw_output_report",
        "hid_bpf_input_report"]),
    ((6, 11), &["bpf_iter_bits_*", "bpf_xdp_flow_lookup", "hid_bpf_try_input_report"]),
    ((6, 12), &["bpf_copy_from_user_str", "bpf_get_dentry_xattr", "bpf_get_task_exe_file", "bpf_iter_scx_dsq_*",
        "bpf_path_d_path", "bpf_put_file", "scx_bpf_*"]),
    ((6, 13), &["bpf_get_kmem_cache", "bpf_iter_kmem_cache_*", "bpf_send_signal_task", "bpf_task_from_vpid",
        "scx_bpf_dsq_insert*", "scx_bpf_dsq_move*"]),
    ((6, 14), &["bpf_local_irq_*", "scx_bpf_now"]),
    ((6, 15), &["bpf_copy_from_user_task_str", "bpf_cpumask_populate", "bpf_dynptr_copy", "bpf_remove_dentry_xattr",
        "bpf_res_spin_*", "bpf_set_dentry_xattr", "bpf_sock_ops_enable_tx_tstamp", "scx_bpf_cpu_node",
        "scx_bpf_events", "scx_bpf_nr_node_ids"]),
    ((6, 16), &["__bpf_trap", "bpf_copy_from_user_dynptr", "bpf_copy_from_user_str_dynptr",
        "bpf_copy_from_user_task_dynptr", "bpf_copy_from_user_task_str_dynptr", "bpf_iter_dmabuf_*",
        "bpf_kfree_skb", "bpf_list_back", "bpf_list_front", "bpf_probe_read_kernel_dynptr",
        "bpf_probe_read_kernel_str_dynptr", "bpf_probe_read_user_dynptr", "bpf_probe_read_user_str_dynptr",
        "bpf_qdisc_*", "bpf_rbtree_left", "bpf_rbtree_right", "bpf_rbtree_root", "bpf_skb_get_hash",
        "css_rstat_*", "scx_bpf_select_cpu_and"]),
    ((6, 17), &["bpf_arena_reserve_pages", "bpf_cgroup_read_xattr", "bpf_dynptr_memset", "bpf_strchr*",
        "bpf_strcmp", "bpf_strcspn", "bpf_stream_*", "bpf_strlen", "bpf_strnchr", "bpf_strnlen", "bpf_strnstr",
        "bpf_strrchr", "bpf_strspn", "bpf_strstr"]),
    ((6, 18), &["bpf_dynptr_from_skb_meta", "bpf_strcasecmp", "bpf_task_work_*", "bpf_xdp_pull_data",
        "scx_bpf_cpu_curr", "scx_bpf_locked_rq"]),
    ((6, 19), &["bpf_dynptr_file_discard", "bpf_dynptr_from_file", "bpf_strcasestr", "bpf_strncasestr",
        "scx_bpf_dsq_peek"]),
    ((7, 0), &["bpf_stream_print_stack", "bpf_strncasecmp", "bpf_timer_cancel_async"]),
];

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return name == pattern };
    name.strip_prefix(start).is_some_and(|name| match rest.strip_suffix('*') {
        Some(part) => name.contains(part),
        None => name.ends_with(rest),
    })
}

/// The row of the longest pattern that matches. Loaders drop a flavour such as `___old`.
fn look_up<T: Copy>(table: &[(T, &[&str])], name: &str) -> Option<T> {
    let name = name.rsplit_once("___").map_or(name, |(name, _)| name);
    let rows = table.iter().flat_map(|&(fact, names)| names.iter().map(move |name| (name, fact)));
    rows.filter(|row| matches(row.0, name)).max_by_key(|row| row.0.len()).map(|row| row.1)
}

/// The first kernel with this kfunc, if it is well known.
pub(crate) fn first_kernel(name: &str) -> Option<Series> {
    look_up(FIRST_KERNELS, name)
}

/// How the verifier treats the kfunc with this name.
pub fn effect(name: &str) -> Effect {
    look_up(EFFECTS, name).unwrap_or(Effect::None)
}

/// What it takes, unless that is its result: nothing in an object says which results are acquired.
pub fn acquires(name: &str) -> Option<Handle> {
    look_up(ACQUIRES, name)
}

/// What it gives back.
pub fn releases(name: &str) -> Option<Release> {
    look_up(RELEASES, &name.replace("_impl", ""))
}

/// The kfunc that releases its result, if that must be released.
pub fn releaser(name: &str) -> Option<&'static str> {
    look_up(RELEASERS, name)
}

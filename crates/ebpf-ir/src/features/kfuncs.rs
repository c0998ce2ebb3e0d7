//! The first kernels of well-known kfuncs.

use super::feature::Series;

/// The first kernel with any kfunc.
pub(super) const FIRST: Series = (5, 13);

/// Names by series. `*` stands for any ending, and the longest pattern that matches decides.
#[rustfmt::skip]
const KFUNCS: &[(Series, &[&str])] = &[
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

/// The first kernel with this kfunc, if it is well known.
pub(super) fn first_kernel(name: &str) -> Option<Series> {
    // Loaders drop a flavour such as `___old`.
    let name = name.rsplit_once("___").map_or(name, |(name, _)| name);
    let patterns =
        KFUNCS.iter().flat_map(|&(since, names)| names.iter().map(move |&name| (name, since)));
    let matches = |pattern: &str| {
        pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
    };
    patterns.filter(|row| matches(row.0)).max_by_key(|row| row.0.len()).map(|row| row.1)
}

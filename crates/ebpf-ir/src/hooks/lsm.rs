//! The LSM hooks whose result is not simply zero or an error.

const ENOSYS: i32 = 38;
const ENOPROTOOPT: i32 = 92;
const EOPNOTSUPP: i32 = 95;
const ENOPARAM: i32 = 519;

/// Every hook with one of these in its name returns nothing.
const VOID_FAMILIES: [&str; 10] = [
    "_free",
    "_getsecid",
    "_getlsmprop",
    "inode_post_",
    "path_post_",
    "key_post_",
    "bprm_committ",
    "secmark_refcount_",
    "sk_clone",
    "inet_conn_established",
];
const OTHER_VOID_HOOKS: [&str; 11] = [
    "cred_transfer",
    "d_instantiate",
    "file_release",
    "file_set_fowner",
    "initramfs_populated",
    "inode_invalidate_secctx",
    "release_secctx",
    "req_classify_flow",
    "sb_delete",
    "sock_graft",
    "task_to_inode",
];

/// Whether the hook returns nothing in some kernel from 6.1 on, so that every program there runs.
pub fn is_void_lsm_hook(name: &str) -> bool {
    VOID_FAMILIES.iter().any(|part| name.contains(part)) || OTHER_VOID_HOOKS.contains(&name)
}

/// What leaves the call to others. At some hooks zero means "handled", and that takes an error.
pub(super) fn neutral_result(name: &str) -> i32 {
    match name {
        "task_prctl" => -ENOSYS,
        "fs_context_parse_param" => -ENOPARAM,
        "socket_getpeersec_stream" | "socket_getpeersec_dgram" => -ENOPROTOOPT,
        "dentry_init_security" | "inode_init_security" | "inode_setsecurity" => -EOPNOTSUPP,
        "secid_to_secctx" | "lsmprop_to_secctx" | "inode_getsecctx" | "setselfattr" => -EOPNOTSUPP,
        _ => 0,
    }
}

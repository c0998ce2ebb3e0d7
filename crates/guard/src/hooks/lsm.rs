//! The LSM hooks whose result is not simply zero or an error, from Linux 6.9 on.

use std::ops::RangeInclusive;

use super::{ANY, EPERM, Hook};

const MAX_ERRNO: i32 = 4095;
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

pub(super) fn hook_of(section: &str) -> (Hook, RangeInclusive<i32>) {
    let (kind, name) = section.split_once('/').unwrap_or((section, ""));
    let is_void =
        VOID_FAMILIES.iter().any(|part| name.contains(part)) || OTHER_VOID_HOOKS.contains(&name);
    // At some hooks zero means "handled", and it takes an error to leave the call to others.
    let passing_with = |pass| (Hook::Security { pass, drop: -EPERM }, -MAX_ERRNO..=0);
    match (kind, name) {
        ("lsm_cgroup", _) if is_void => (Hook::Observer(1), 1..=1),
        ("lsm_cgroup", _) => (Hook::Security { pass: 1, drop: 0 }, 0..=1),
        _ if is_void => (Hook::Observer(0), ANY),
        (_, "audit_rule_known" | "inode_xattr_skipcap") => (Hook::Observer(0), 0..=1),
        (_, "xfrm_state_pol_flow_match") => (Hook::Security { pass: 1, drop: 0 }, 0..=1),
        (_, "task_prctl") => passing_with(-ENOSYS),
        (_, "fs_context_parse_param") => passing_with(-ENOPARAM),
        (_, "socket_getpeersec_stream" | "socket_getpeersec_dgram") => passing_with(-ENOPROTOOPT),
        (_, "dentry_init_security" | "inode_init_security" | "inode_setsecurity")
        | (_, "secid_to_secctx" | "lsmprop_to_secctx" | "inode_getsecctx" | "setselfattr") => {
            passing_with(-EOPNOTSUPP)
        }
        _ => passing_with(0),
    }
}

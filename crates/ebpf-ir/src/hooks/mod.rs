//! The places that programs attach to: their names, sections, verdicts and first kernels.

mod lsm;
mod results;

use std::fmt;

use serde::Serialize;

pub use self::lsm::is_void_lsm_hook;
pub use self::results::{Purpose, Results};
use crate::program_type::matches_section;

/// A place where programs form a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in Linux")]
#[non_exhaustive]
pub enum Hook {
    /// XDP, as libxdp's dispatcher chains it.
    Xdp,
    /// Classic tc filters in direct-action mode.
    Tc,
    Tcx,
    Netkit,
    /// Any hook of a cgroup.
    Cgroup,
    Tracepoint,
    Kprobe,
    Uprobe,
    PerfEvent,
    /// Raw tracepoints, with or without BTF.
    RawTracepoint,
    Fentry,
    Fexit,
    FmodRet,
    Lsm,
    SkLookup,
    Netfilter,
    Lirc,
}

/// What loaders and headers call one hook's things.
pub struct Row {
    hook: Hook,
    /// The first is the one that reports use.
    names: &'static [&'static str],
    /// What section names begin with, up to any slash. The first is for programs that have none of them.
    pub sections: &'static [&'static str],
    /// The verdicts that have names.
    pub verdicts: &'static [(&'static str, i32)],
}

const XDP: &[(&str, i32)] =
    &[("XDP_ABORTED", 0), ("XDP_DROP", 1), ("XDP_PASS", 2), ("XDP_TX", 3), ("XDP_REDIRECT", 4)];
#[rustfmt::skip]
const TC: &[(&str, i32)] = &[
    ("TC_ACT_UNSPEC", -1), ("TC_ACT_OK", 0), ("TC_ACT_RECLASSIFY", 1), ("TC_ACT_SHOT", 2), ("TC_ACT_PIPE", 3),
    ("TC_ACT_STOLEN", 4), ("TC_ACT_QUEUED", 5), ("TC_ACT_REPEAT", 6), ("TC_ACT_REDIRECT", 7), ("TC_ACT_TRAP", 8),
    ("TCX_NEXT", -1), ("TCX_PASS", 0), ("TCX_DROP", 2), ("TCX_REDIRECT", 7),
    ("NETKIT_NEXT", -1), ("NETKIT_PASS", 0), ("NETKIT_DROP", 2), ("NETKIT_REDIRECT", 7),
];
const ERRORS: &[(&str, i32)] = &[("EPERM", -1), ("ENOENT", -2), ("EACCES", -13), ("EINVAL", -22)];

#[rustfmt::skip]
const HOOKS: [Row; 17] = [
    Row { hook: Hook::Xdp, names: &["xdp"], sections: &["xdp", "xdp.frags"], verdicts: XDP },
    Row { hook: Hook::Tc, names: &["tc", "classifier", "sched_cls"], sections: &["tc", "classifier"], verdicts: TC },
    Row { hook: Hook::Tcx, names: &["tcx"], sections: &["tc", "tcx"], verdicts: TC },
    Row { hook: Hook::Netkit, names: &["netkit"], sections: &["tc", "netkit"], verdicts: TC },
    Row { hook: Hook::Cgroup, names: &["cgroup", "cgroup_skb", "sockops", "sock_ops", "lsm_cgroup"],
        sections: &["cgroup", "cgroup_skb", "sockops", "lsm_cgroup"], verdicts: &[] },
    Row { hook: Hook::Tracepoint, names: &["tracepoint", "tp"],
        sections: &["tracepoint", "tp", "tracepoint.s", "tp.s"], verdicts: &[] },
    Row { hook: Hook::Kprobe, names: &["kprobe", "kretprobe"],
        sections: &["kprobe", "kretprobe", "kprobe.multi", "kretprobe.multi", "ksyscall", "kretsyscall"], verdicts: &[] },
    Row { hook: Hook::Uprobe, names: &["uprobe", "uretprobe", "usdt"],
        sections: &["uprobe", "uretprobe", "uprobe.s", "uretprobe.s", "uprobe.multi", "uretprobe.multi",
            "uprobe.multi.s", "uretprobe.multi.s", "usdt", "usdt.s"], verdicts: &[] },
    Row { hook: Hook::PerfEvent, names: &["perf_event"], sections: &["perf_event"], verdicts: &[] },
    Row { hook: Hook::RawTracepoint, names: &["raw_tracepoint", "raw_tp", "tp_btf"],
        sections: &["raw_tracepoint", "raw_tp", "raw_tracepoint.w", "raw_tp.w", "raw_tracepoint.s", "raw_tp.s",
            "tp_btf", "tp_btf.s"], verdicts: &[] },
    Row { hook: Hook::Fentry, names: &["fentry"], sections: &["fentry", "fentry.s"], verdicts: &[] },
    Row { hook: Hook::Fexit, names: &["fexit"], sections: &["fexit", "fexit.s"], verdicts: &[] },
    Row { hook: Hook::FmodRet, names: &["fmod_ret"], sections: &["fmod_ret", "fmod_ret.s"], verdicts: ERRORS },
    Row { hook: Hook::Lsm, names: &["lsm"], sections: &["lsm", "lsm.s"], verdicts: ERRORS },
    Row { hook: Hook::SkLookup, names: &["sk_lookup"], sections: &["sk_lookup"], verdicts: &[] },
    Row { hook: Hook::Netfilter, names: &["netfilter"], sections: &["netfilter"],
        verdicts: &[("NF_DROP", 0), ("NF_ACCEPT", 1)] },
    Row { hook: Hook::Lirc, names: &["lirc", "lirc_mode2"], sections: &["lirc_mode2"], verdicts: &[] },
];

/// Ways to attach that are newer than their program type, in the patterns of [`crate::ProgramType`].
#[rustfmt::skip]
const SECTIONS: &[((u16, u16), &[&str])] = &[
    ((4, 17), &["cgroup/post_bind*"]),
    ((4, 18), &["cgroup/sendmsg*"]),
    ((5, 2), &["cgroup/recvmsg*"]),
    ((5, 7), &["fmod_ret+"]),
    ((5, 8), &["iter+", "xdp/devmap", "cgroup/getpeername*", "cgroup/getsockname*"]),
    ((5, 9), &["xdp/cpumap", "cgroup/sock_release"]),
    ((5, 10), &["fentry.s+", "fexit.s+", "fmod_ret.s+", "lsm.s+"]),
    ((5, 13), &["sk_skb/verdict"]),
    ((5, 14), &["sk_reuseport/migrate"]),
    ((5, 18), &["iter.s+", "kprobe.multi+", "kretprobe.multi+", "xdp.frags+"]),
    ((6, 0), &["lsm_cgroup+", "uprobe.s+", "uretprobe.s+", "usdt.s+"]),
    ((6, 3), &["struct_ops.s+"]),
    ((6, 6), &["tc/ingress", "tc/egress", "tcx/ingress", "tcx/egress", "uprobe.multi+", "uretprobe.multi+",
        "uprobe.multi.s+", "uretprobe.multi.s+"]),
    ((6, 7), &["netkit/primary", "netkit/peer", "cgroup/connect_unix", "cgroup/sendmsg_unix",
        "cgroup/recvmsg_unix", "cgroup/getpeername_unix", "cgroup/getsockname_unix"]),
    ((6, 10), &["kprobe.session+"]),
    ((6, 13), &["uprobe.session+", "uprobe.session.s+"]),
    ((7, 0), &["fsession+", "fsession.s+", "fsession.multi*", "fentry.multi*", "fexit.multi*", "tp.s+",
        "tracepoint.s+", "raw_tp.s+", "raw_tracepoint.s+", "tp_btf.s+"]),
];

/// The row of a hook.
pub fn row(hook: Hook) -> &'static Row {
    &HOOKS[hook as usize]
}

/// A section's way to attach and its first kernel, if that is newer than the program's type.
pub(crate) fn first_kernel(section: &str) -> Option<(&'static str, (u16, u16))> {
    SECTIONS.iter().rev().find_map(|&(since, patterns)| {
        let pattern = patterns.iter().find(|pattern| matches_section(pattern, section))?;
        Some((pattern.trim_end_matches(['+', '*']), since))
    })
}

impl Hook {
    /// Every hook.
    pub fn all() -> impl Iterator<Item = Hook> {
        HOOKS.iter().map(|row| row.hook)
    }

    /// The hook with this name, or with another that Linux or libbpf has for it.
    pub fn from_name(name: &str) -> Option<Hook> {
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        Hook::all().find(|hook| row(*hook).names.contains(&&*name))
    }

    /// The name that the command line and reports use.
    pub fn name(self) -> &'static str {
        row(self).names[0]
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Hook {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

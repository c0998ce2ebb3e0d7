//! How the kernel chains programs at each hook. [`HOOKS`] states every rule.

use std::fmt;

use serde::Serialize;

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

/// A set of 32-bit verdicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdicts<'a> {
    Only(&'a [i32]),
    AllBut(&'a [i32]),
}

impl Verdicts<'_> {
    pub fn contains(self, verdict: i32) -> bool {
        match self {
            Verdicts::Only(listed) => listed.contains(&verdict),
            Verdicts::AllBut(listed) => !listed.contains(&verdict),
        }
    }
}

/// Which members run, and what the chain returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// Members run while their verdict is one of `continues`. If all of them are, the result is `end`.
    UntilVerdict { continues: Verdicts<'static>, end: i32 },
    /// All members run. Bit 0 of the result is set if every verdict has it.
    All,
    /// All members run, and nobody reads the verdicts.
    Ignored,
}

pub(crate) struct Row {
    pub hook: Hook,
    /// The first is the one that reports use.
    names: &'static [&'static str],
    /// What section names begin with, up to any slash. The first is for members that have none of them.
    pub sections: &'static [&'static str],
    pub rule: Rule,
    pub description: &'static str,
    verdicts: &'static [(&'static str, i32)],
}

pub(crate) const XDP_PASS: i32 = 2;
/// What libxdp's empty slots return, and so a verdict that always continues.
pub(crate) const XDP_DISPATCHER: i32 = 31;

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

const fn until(continues: Verdicts<'static>, end: i32) -> Rule {
    Rule::UntilVerdict { continues, end }
}

const PERF: &str = "all run; the event is recorded if every verdict is odd";
const IGNORED: &str = "all run; verdicts are ignored";

use Verdicts::{AllBut, Only};

#[rustfmt::skip]
pub(crate) const HOOKS: [Row; 17] = [
    Row { hook: Hook::Xdp, names: &["xdp"], sections: &["xdp", "xdp.frags"], verdicts: XDP,
        rule: until(Only(&[XDP_PASS, XDP_DISPATCHER]), XDP_PASS),
        description: "the first verdict outside its member's continue actions; XDP_PASS if there is none" },
    Row { hook: Hook::Tc, names: &["tc", "classifier", "sched_cls"], sections: &["tc", "classifier"], verdicts: TC,
        rule: until(AllBut(&[0, 2, 4, 7, 8]), -1),
        description: "classic tc: the first OK, SHOT, STOLEN, REDIRECT or TRAP; anything else continues" },
    Row { hook: Hook::Tcx, names: &["tcx"], sections: &["tc", "tcx"], verdicts: TC,
        rule: until(Only(&[-1]), -1),
        description: "the first verdict other than TCX_NEXT (-1)" },
    Row { hook: Hook::Netkit, names: &["netkit"], sections: &["tc", "netkit"], verdicts: TC,
        rule: until(Only(&[-1]), -1),
        description: "the first verdict other than NETKIT_NEXT (-1)" },
    Row { hook: Hook::Cgroup, names: &["cgroup", "cgroup_skb", "sockops", "sock_ops", "lsm_cgroup"],
        sections: &["cgroup", "cgroup_skb", "sockops", "lsm_cgroup"], verdicts: &[],
        rule: Rule::All,
        description: "all run; allowed if every member allows, with flags ORed and one shared retval" },
    Row { hook: Hook::Tracepoint, names: &["tracepoint", "tp"],
        sections: &["tracepoint", "tp", "tracepoint.s", "tp.s"], verdicts: &[],
        rule: Rule::All, description: PERF },
    Row { hook: Hook::Kprobe, names: &["kprobe", "kretprobe"],
        sections: &["kprobe", "kretprobe", "kprobe.multi", "kretprobe.multi", "ksyscall", "kretsyscall"], verdicts: &[],
        rule: Rule::All, description: PERF },
    Row { hook: Hook::Uprobe, names: &["uprobe", "uretprobe", "usdt"],
        sections: &["uprobe", "uretprobe", "uprobe.s", "uretprobe.s", "uprobe.multi", "uretprobe.multi",
            "uprobe.multi.s", "uretprobe.multi.s", "usdt", "usdt.s"], verdicts: &[],
        rule: Rule::All, description: PERF },
    Row { hook: Hook::PerfEvent, names: &["perf_event"], sections: &["perf_event"], verdicts: &[],
        rule: Rule::All, description: PERF },
    Row { hook: Hook::RawTracepoint, names: &["raw_tracepoint", "raw_tp", "tp_btf"],
        sections: &["raw_tracepoint", "raw_tp", "raw_tracepoint.w", "raw_tp.w", "raw_tracepoint.s", "raw_tp.s",
            "tp_btf", "tp_btf.s"], verdicts: &[],
        rule: Rule::Ignored, description: IGNORED },
    Row { hook: Hook::Fentry, names: &["fentry"], sections: &["fentry", "fentry.s"], verdicts: &[],
        rule: Rule::Ignored, description: IGNORED },
    Row { hook: Hook::Fexit, names: &["fexit"], sections: &["fexit", "fexit.s"], verdicts: &[],
        rule: Rule::Ignored, description: IGNORED },
    Row { hook: Hook::FmodRet, names: &["fmod_ret"], sections: &["fmod_ret", "fmod_ret.s"], verdicts: ERRORS,
        rule: until(Only(&[0]), 0),
        description: "the first verdict other than 0" },
    Row { hook: Hook::Lsm, names: &["lsm"], sections: &["lsm", "lsm.s"], verdicts: ERRORS,
        rule: until(Only(&[0]), 0),
        description: "the first verdict other than 0; all run at a hook that returns nothing" },
    Row { hook: Hook::SkLookup, names: &["sk_lookup"], sections: &["sk_lookup"], verdicts: &[],
        rule: Rule::All,
        description: "all run; passed if nobody drops, or somebody passes with a socket" },
    Row { hook: Hook::Netfilter, names: &["netfilter"], sections: &["netfilter"],
        verdicts: &[("NF_DROP", 0), ("NF_ACCEPT", 1)],
        rule: until(Only(&[1]), 1),
        description: "the first NF_DROP; NF_ACCEPT if there is none" },
    Row { hook: Hook::Lirc, names: &["lirc", "lirc_mode2"], sections: &["lirc_mode2"], verdicts: &[],
        rule: Rule::Ignored, description: IGNORED },
];

impl Hook {
    pub(crate) fn row(self) -> &'static Row {
        &HOOKS[self as usize]
    }

    /// Every hook.
    pub fn all() -> impl Iterator<Item = Hook> {
        HOOKS.iter().map(|row| row.hook)
    }

    /// The hook with this name, or with another that Linux or libbpf has for it.
    pub fn from_name(name: &str) -> Option<Hook> {
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        Hook::all().find(|hook| hook.row().names.contains(&&*name))
    }

    /// The name that the command line and reports use.
    pub fn name(self) -> &'static str {
        self.row().names[0]
    }

    /// A number, or a verdict's name with or without its prefix, in either case.
    pub(crate) fn parse_verdict(self, text: &str) -> Option<i32> {
        let text = text.trim().to_ascii_uppercase();
        let is_meant = |name: &str| {
            name == text.trim_start_matches('-') || name.rsplit('_').next() == Some(&text)
        };
        let named = self.row().verdicts.iter().find(|(name, _)| is_meant(name));
        named.map(|verdict| verdict.1).or(text.parse().ok())
    }

    /// The names that [`Hook::parse_verdict`] takes, in this hook's own spelling.
    pub(crate) fn verdict_names(self) -> impl Iterator<Item = (&'static str, i32)> {
        let prefix = match self {
            Hook::Tc => "TC_",
            Hook::Tcx => "TCX_",
            Hook::Netkit => "NETKIT_",
            _ => "",
        };
        self.row().verdicts.iter().copied().filter(move |(name, _)| name.starts_with(prefix))
    }

    pub(crate) fn describe(self, verdicts: Verdicts) -> String {
        let name = |&verdict: &i32| {
            let named = self.verdict_names().find(|named| named.1 == verdict);
            named.map_or(verdict.to_string(), |named| named.0.to_owned())
        };
        let is_shown = |verdict: &&i32| self != Hook::Xdp || **verdict != XDP_DISPATCHER;
        let (Only(listed) | AllBut(listed)) = verdicts;
        let names = listed.iter().filter(is_shown).map(name).collect::<Vec<_>>().join(", ");
        match (verdicts, names.is_empty()) {
            (Only(_), true) => "nothing".to_owned(),
            (Only(_), false) => names,
            (AllBut(_), true) => "anything".to_owned(),
            (AllBut(_), false) => format!("all but {names}"),
        }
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

/// The LSM hooks that return nothing in some kernel from 6.1 on, so that every program there runs.
pub(crate) fn is_void_lsm_hook(name: &str) -> bool {
    const ENDINGS: [&str; 3] = ["_free", "_free_security", "_free_security_rcu"];
    const PARTS: [&str; 4] = ["getsecid", "getlsmprop", "inode_post_", "secmark_refcount_"];
    #[rustfmt::skip]
    const OTHERS: [&str; 20] = [
        "bprm_committed_creds", "bprm_committing_creds", "cred_transfer", "d_instantiate", "file_release",
        "file_set_fowner", "inet_conn_established", "inet_csk_clone", "initramfs_populated",
        "inode_invalidate_secctx", "key_post_create_or_update", "path_post_mknod", "release_secctx",
        "req_classify_flow", "sb_delete", "sb_free_mnt_opts", "sctp_sk_clone", "sk_clone_security", "sock_graft",
        "task_to_inode",
    ];
    ENDINGS.iter().any(|ending| name.ends_with(ending))
        || PARTS.iter().any(|part| name.contains(part))
        || OTHERS.contains(&name)
}

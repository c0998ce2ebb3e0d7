//! Program types, and the section names that stand for them.

use std::fmt;

use aya_obj::generated::bpf_prog_type as kernel;

use crate::KernelVersion;

macro_rules! program_types {
    ($($variant:ident $constant:ident $name:literal ($major:literal, $minor:literal) [$($section:literal)*],)*) => {
        /// The kind of hook that a program is written for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(missing_docs, reason = "named as in Linux")]
        #[non_exhaustive]
        pub enum ProgramType { $($variant,)* }

        const TYPES: &[Row] = &[$(Row {
            program_type: ProgramType::$variant,
            number: kernel::$constant as u32,
            name: $name,
            since: KernelVersion::new($major, $minor),
            sections: &[$($section,)*],
        },)*];
    };
}

struct Row {
    program_type: ProgramType,
    number: u32,
    name: &'static str,
    since: KernelVersion,
    /// As in libbpf, `name+` also matches `name/target`. `name*` matches any ending.
    sections: &'static [&'static str],
}

program_types! {
    SocketFilter BPF_PROG_TYPE_SOCKET_FILTER "socket_filter" (3, 19) ["socket"],
    Kprobe BPF_PROG_TYPE_KPROBE "kprobe" (4, 1) ["kprobe+" "kretprobe+" "uprobe+" "uretprobe+" "kprobe.*"
        "kretprobe.*" "uprobe.*" "uretprobe.*" "ksyscall+" "kretsyscall+" "usdt+" "usdt.s+"],
    SchedCls BPF_PROG_TYPE_SCHED_CLS "sched_cls" (4, 1) ["tc" "classifier" "tc/ingress" "tc/egress"
        "tcx/ingress" "tcx/egress" "netkit/primary" "netkit/peer"],
    SchedAct BPF_PROG_TYPE_SCHED_ACT "sched_act" (4, 1) ["action"],
    Tracepoint BPF_PROG_TYPE_TRACEPOINT "tracepoint" (4, 7) ["tracepoint+" "tp+" "tracepoint.s+" "tp.s+"],
    Xdp BPF_PROG_TYPE_XDP "xdp" (4, 8) ["xdp" "xdp.frags" "xdp/devmap" "xdp/cpumap" "xdp.frags/devmap"
        "xdp.frags/cpumap"],
    PerfEvent BPF_PROG_TYPE_PERF_EVENT "perf_event" (4, 9) ["perf_event"],
    CgroupSkb BPF_PROG_TYPE_CGROUP_SKB "cgroup_skb" (4, 10) ["cgroup/skb" "cgroup_skb/ingress" "cgroup_skb/egress"],
    CgroupSock BPF_PROG_TYPE_CGROUP_SOCK "cgroup_sock" (4, 10) ["cgroup/sock" "cgroup/sock_create"
        "cgroup/sock_release" "cgroup/post_bind4" "cgroup/post_bind6"],
    LwtIn BPF_PROG_TYPE_LWT_IN "lwt_in" (4, 10) ["lwt_in"],
    LwtOut BPF_PROG_TYPE_LWT_OUT "lwt_out" (4, 10) ["lwt_out"],
    LwtXmit BPF_PROG_TYPE_LWT_XMIT "lwt_xmit" (4, 10) ["lwt_xmit"],
    SockOps BPF_PROG_TYPE_SOCK_OPS "sock_ops" (4, 13) ["sockops"],
    SkSkb BPF_PROG_TYPE_SK_SKB "sk_skb" (4, 14) ["sk_skb" "sk_skb/stream_parser" "sk_skb/stream_verdict"
        "sk_skb/verdict"],
    CgroupDevice BPF_PROG_TYPE_CGROUP_DEVICE "cgroup_device" (4, 15) ["cgroup/dev"],
    SkMsg BPF_PROG_TYPE_SK_MSG "sk_msg" (4, 17) ["sk_msg"],
    RawTracepoint BPF_PROG_TYPE_RAW_TRACEPOINT "raw_tracepoint" (4, 17) ["raw_tracepoint+" "raw_tp+"
        "raw_tracepoint.s+" "raw_tp.s+"],
    CgroupSockAddr BPF_PROG_TYPE_CGROUP_SOCK_ADDR "cgroup_sock_addr" (4, 17) ["cgroup/connect*" "cgroup/bind*"
        "cgroup/sendmsg*" "cgroup/recvmsg*" "cgroup/getpeername*" "cgroup/getsockname*"],
    LwtSeg6Local BPF_PROG_TYPE_LWT_SEG6LOCAL "lwt_seg6local" (4, 18) ["lwt_seg6local"],
    LircMode2 BPF_PROG_TYPE_LIRC_MODE2 "lirc_mode2" (4, 18) ["lirc_mode2"],
    SkReuseport BPF_PROG_TYPE_SK_REUSEPORT "sk_reuseport" (4, 19) ["sk_reuseport" "sk_reuseport/migrate"],
    FlowDissector BPF_PROG_TYPE_FLOW_DISSECTOR "flow_dissector" (4, 20) ["flow_dissector"],
    CgroupSysctl BPF_PROG_TYPE_CGROUP_SYSCTL "cgroup_sysctl" (5, 2) ["cgroup/sysctl"],
    RawTracepointWritable BPF_PROG_TYPE_RAW_TRACEPOINT_WRITABLE "raw_tracepoint_writable" (5, 2)
        ["raw_tracepoint.w+" "raw_tp.w+"],
    CgroupSockopt BPF_PROG_TYPE_CGROUP_SOCKOPT "cgroup_sockopt" (5, 3) ["cgroup/getsockopt" "cgroup/setsockopt"],
    Tracing BPF_PROG_TYPE_TRACING "tracing" (5, 5) ["fentry+" "fexit+" "fmod_ret+" "fsession+" "tp_btf+" "iter+"
        "fentry.*" "fexit.*" "fmod_ret.*" "fsession.*" "tp_btf.*" "iter.*"],
    StructOps BPF_PROG_TYPE_STRUCT_OPS "struct_ops" (5, 6) ["struct_ops+" "struct_ops.s+"],
    Ext BPF_PROG_TYPE_EXT "ext" (5, 6) ["freplace+"],
    Lsm BPF_PROG_TYPE_LSM "lsm" (5, 7) ["lsm+" "lsm.s+" "lsm_cgroup+"],
    SkLookup BPF_PROG_TYPE_SK_LOOKUP "sk_lookup" (5, 9) ["sk_lookup"],
    Syscall BPF_PROG_TYPE_SYSCALL "syscall" (5, 14) ["syscall"],
    Netfilter BPF_PROG_TYPE_NETFILTER "netfilter" (6, 4) ["netfilter"],
}

pub(crate) fn matches_section(pattern: &str, section: &str) -> bool {
    let ending = section.strip_prefix(pattern.trim_end_matches(['+', '*']));
    ending.is_some_and(|ending| {
        ending.is_empty()
            || pattern.ends_with('*')
            || pattern.ends_with('+') && ending.starts_with('/')
    })
}

impl ProgramType {
    fn row(self) -> &'static Row {
        &TYPES[self as usize]
    }

    /// The type that libbpf gives to programs in this section. In any other, the loader chooses.
    pub fn of_section(section: &str) -> Option<ProgramType> {
        let is_match = |row: &&Row| row.sections.iter().any(|name| matches_section(name, section));
        TYPES.iter().find(is_match).map(|row| row.program_type)
    }

    /// The type with this name, as `bpftool prog show` prints it or as `bpftool prog load` takes it,
    /// or as Linux spells its constant. Case does not matter.
    pub fn from_name(name: &str) -> Option<ProgramType> {
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        let name = name.strip_prefix("bpf_prog_type_").unwrap_or(&name);
        ProgramType::all().find(|t| t.name() == name).or_else(|| ProgramType::of_section(name))
    }

    /// Every type.
    pub fn all() -> impl Iterator<Item = ProgramType> {
        TYPES.iter().map(|row| row.program_type)
    }

    /// The name that `bpftool prog show` prints.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// The first kernel that has it.
    pub fn first_kernel(self) -> KernelVersion {
        self.row().since
    }

    /// The value of the kernel's `enum bpf_prog_type`.
    pub fn number(self) -> u32 {
        self.row().number
    }

    /// A section name that [`ProgramType::of_section`] maps to this type.
    pub(crate) fn section(self) -> &'static str {
        self.row().sections[0].trim_end_matches(['+', '*'])
    }

    /// Whether only a process with `CAP_PERFMON` can load it, so that the verifier's rules for
    /// processes without never apply.
    pub fn needs_perfmon(self) -> bool {
        use ProgramType::*;
        self.has_scalar_context()
            || matches!(self, RawTracepointWritable | Tracing | Lsm | StructOps | Ext)
    }
}

impl fmt::Display for ProgramType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

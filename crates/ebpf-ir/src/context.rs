//! The contexts that programs are given, and the results that they may return.

use crate::ProgramType::{self, *};
use crate::Size;

/// What a field of a context holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// A number.
    Number,
    /// The start of the packet, or of whatever stands in for it.
    Packet,
    /// Its end.
    PacketEnd,
    /// The start of the metadata before it.
    PacketMeta,
    /// A socket, or another structure of the kernel's.
    Pointer,
    /// The same, or null.
    PointerOrNull,
    /// Whatever the kernel's BTF says of the hook.
    Typed,
}

/// One structure.
struct Context {
    /// What C calls it.
    names: &'static [&'static str],
    /// The first stands for all.
    types: &'static [ProgramType],
    /// The fields that are no numbers.
    pointers: &'static [(i16, Size, Field)],
}

const fn context(
    names: &'static [&'static str],
    types: &'static [ProgramType],
    pointers: &'static [(i16, Size, Field)],
) -> Context {
    Context { names, types, pointers }
}

use Field::{Packet, PacketEnd, PacketMeta, Pointer, PointerOrNull};
use Size::{B4, B8};

#[rustfmt::skip]
const CONTEXTS: &[Context] = &[
    context(&["xdp_md"], &[Xdp], &[(0, B4, Packet), (4, B4, PacketEnd), (8, B4, PacketMeta)]),
    context(&["__sk_buff"],
        &[SchedCls, SchedAct, SocketFilter, CgroupSkb, SkSkb, FlowDissector, LwtIn, LwtOut, LwtXmit, LwtSeg6Local],
        &[(76, B4, Packet), (80, B4, PacketEnd), (140, B4, PacketMeta), (144, B8, Pointer), (168, B8, PointerOrNull)]),
    context(&["bpf_sock_ops"], &[SockOps], &[(184, B8, PointerOrNull), (192, B8, Packet), (200, B8, PacketEnd)]),
    context(&["sk_msg_md"], &[SkMsg], &[(0, B8, Packet), (8, B8, PacketEnd), (72, B8, Pointer)]),
    context(&["sk_reuseport_md"], &[SkReuseport],
        &[(0, B8, Packet), (8, B8, PacketEnd), (40, B8, Pointer), (48, B8, PointerOrNull)]),
    context(&["bpf_sock_addr"], &[CgroupSockAddr], &[(64, B8, Pointer)]),
    context(&["bpf_sockopt"], &[CgroupSockopt], &[(0, B8, Pointer), (8, B8, Packet), (16, B8, PacketEnd)]),
    context(&["bpf_sk_lookup"], &[SkLookup], &[(0, B8, PointerOrNull)]),
    context(&["bpf_nf_ctx"], &[Netfilter], &[(0, B8, Pointer), (8, B8, Pointer)]),
    context(&["bpf_sock"], &[CgroupSock], &[]),
    context(&["bpf_sysctl"], &[CgroupSysctl], &[]),
    context(&["bpf_cgroup_dev_ctx"], &[CgroupDevice], &[]),
    context(&["pt_regs", "user_pt_regs"], &[Kprobe], &[]),
    context(&["bpf_perf_event_data"], &[PerfEvent], &[]),
    context(&["bpf_raw_tracepoint_args"], &[RawTracepoint], &[]),
];

impl ProgramType {
    /// A type whose context is the structure with this name.
    pub fn with_context(name: &str) -> Option<ProgramType> {
        CONTEXTS
            .iter()
            .find(|context| context.names.contains(&name))
            .map(|context| context.types[0])
    }

    /// What a load of `size` bytes at `offset` of the context gives.
    pub fn context_field(self, offset: i16, size: Size) -> Field {
        if matches!(self, Tracing | Lsm | StructOps | Ext | RawTracepointWritable) {
            return Field::Typed;
        }
        let context = CONTEXTS.iter().find(|context| context.types.contains(&self));
        let mut pointers = context.into_iter().flat_map(|context| context.pointers);
        pointers
            .find(|field| (field.0, field.1) == (offset, size))
            .map_or(Field::Number, |field| field.2)
    }

    /// The greatest result that any hook of this type takes, if the verifier checks that.
    pub fn greatest_result(self) -> Option<u64> {
        match self {
            CgroupSkb | CgroupSockAddr => Some(3),
            CgroupSock | CgroupSockopt | CgroupSysctl | CgroupDevice | SockOps | SkLookup
            | Netfilter => Some(1),
            _ => None,
        }
    }

    /// Whether some hook of this type returns `void`.
    pub fn may_return_nothing(self) -> bool {
        matches!(self, Lsm | StructOps | Ext)
    }
}

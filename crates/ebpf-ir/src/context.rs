//! The contexts that programs are given.

use std::ops::Range;

use crate::ProgramType::{self, *};
use crate::Size;

/// Offsets in `struct __sk_buff`.
#[allow(missing_docs, reason = "named as in Linux")]
pub mod skb {
    pub const QUEUE_MAPPING: i16 = 12;
    pub const CB: [i16; 5] = [48, 52, 56, 60, 64];
    pub const TC_CLASSID: i16 = 72;
    pub const TSTAMP: std::ops::Range<i16> = 152..160;
    pub const TSTAMP_TYPE: i16 = 180;
}

/// The offset of `retval` in `struct bpf_sockopt`.
pub const SOCKOPT_RETVAL: i16 = 36;
/// The fields of `struct bpf_sock_ops` that are read from a full socket: from `snd_cwnd` to `sk`.
pub const SOCK_OPS_SOCKET_FIELDS: Range<i16> = 76..192;

/// The two fields of `struct __sk_buff` whose meanings depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timestamp {
    /// `tstamp`.
    Time,
    /// `tstamp_type`.
    Type,
}

impl Timestamp {
    /// The field at this offset.
    pub fn at(offset: i16) -> Option<Timestamp> {
        match offset {
            skb::TSTAMP_TYPE => Some(Timestamp::Type),
            _ => skb::TSTAMP.contains(&offset).then_some(Timestamp::Time),
        }
    }

    /// The field that [`crate::Object::relocated_field`] names. A program's own `struct __sk_buff`
    /// may have it anywhere.
    pub fn named((root, field): (&[u8], &[u8])) -> Option<Timestamp> {
        match field {
            _ if !root.starts_with(b"__sk_buff") => None,
            b"tstamp" => Some(Timestamp::Time),
            b"tstamp_type" => Some(Timestamp::Type),
            _ => None,
        }
    }
}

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
    /// The numbers that nothing changes during a run but the program and its helpers.
    steady: Range<i16>,
}

const fn context(
    names: &'static [&'static str],
    types: &'static [ProgramType],
    pointers: &'static [(i16, Size, Field)],
) -> Context {
    Context { names, types, pointers, steady: 0..0 }
}

impl Context {
    const fn steady(self, steady: Range<i16>) -> Context {
        Context { steady, ..self }
    }
}

use Field::{Packet, PacketEnd, PacketMeta, Pointer, PointerOrNull};
use Size::{B4, B8};

#[rustfmt::skip]
const CONTEXTS: &[Context] = &[
    context(&["xdp_md"], &[Xdp], &[(0, B4, Packet), (4, B4, PacketEnd), (8, B4, PacketMeta)]).steady(12..20),
    context(&["__sk_buff"],
        &[SchedCls, SchedAct, SocketFilter, CgroupSkb, SkSkb, FlowDissector, LwtIn, LwtOut, LwtXmit, LwtSeg6Local],
        &[(76, B4, Packet), (80, B4, PacketEnd), (140, B4, PacketMeta), (144, B8, Pointer), (168, B8, PointerOrNull)])
        .steady(0..76),
    context(&["bpf_sock_ops"], &[SockOps], &[(184, B8, PointerOrNull), (192, B8, Packet), (200, B8, PacketEnd)]),
    context(&["sk_msg_md"], &[SkMsg], &[(0, B8, Packet), (8, B8, PacketEnd), (72, B8, Pointer)]),
    context(&["sk_reuseport_md"], &[SkReuseport],
        &[(0, B8, Packet), (8, B8, PacketEnd), (40, B8, Pointer), (48, B8, PointerOrNull)]),
    context(&["bpf_sock_addr"], &[CgroupSockAddr], &[(64, B8, Pointer)]).steady(0..28),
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
        self.context_pointer(offset).filter(|it| it.0 == size).map_or(Field::Number, |it| it.1)
    }

    fn context(self) -> Option<&'static Context> {
        CONTEXTS.iter().find(|context| context.types.contains(&self))
    }

    /// The pointer that starts at `offset` of the context, with the size that loads it.
    pub fn context_pointer(self, offset: i16) -> Option<(Size, Field)> {
        let field = self.context()?.pointers.iter().find(|field| field.0 == offset)?;
        Some((field.1, field.2))
    }

    /// The offset of the context's first field of this kind.
    pub fn offset_of(self, field: Field) -> Option<i16> {
        self.context()?.pointers.iter().find(|it| it.2 == field).map(|it| it.0)
    }

    /// Whether `offset` has a number that nothing changes during a run but the program and its helpers.
    pub fn has_steady_number(self, offset: i16) -> bool {
        self.has_scalar_context() || self.context().is_some_and(|it| it.steady.contains(&offset))
    }

    /// Whether every field of the context is a number to the verifier.
    pub fn has_scalar_context(self) -> bool {
        matches!(self, Kprobe | Tracepoint | PerfEvent | RawTracepoint)
    }

    /// Whether the context is a `struct __sk_buff`.
    pub fn has_skb_context(self) -> bool {
        self.context().is_some_and(|context| context.names == ["__sk_buff"])
    }
}

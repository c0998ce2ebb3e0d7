//! What each helper reads, writes and returns.
//!
//! A helper that is not listed here, like a kfunc, is taken to read five arguments and to read and
//! write all that it can reach through them.

use crate::resources::{Handle, Release};
use crate::{Callee, KernelVersion, Reg, RegSet, Size};

/// The numbers of the helpers that rewrites call or look for.
#[allow(missing_docs, reason = "named as in Linux")]
mod numbers {
    pub const MAP_LOOKUP_ELEM: i32 = 1;
    pub const MAP_UPDATE_ELEM: i32 = 2;
    pub const PROBE_READ: i32 = 4;
    pub const KTIME_GET_NS: i32 = 5;
    pub const TRACE_PRINTK: i32 = 6;
    /// The one helper that compilers call as `bpf_fastcall`.
    pub const GET_SMP_PROCESSOR_ID: i32 = 8;
    pub const SKB_STORE_BYTES: i32 = 9;
    pub const L3_CSUM_REPLACE: i32 = 10;
    pub const L4_CSUM_REPLACE: i32 = 11;
    /// It may not return.
    pub const TAIL_CALL: i32 = 12;
    pub const GET_CURRENT_PID_TGID: i32 = 14;
    pub const GET_CURRENT_UID_GID: i32 = 15;
    pub const GET_CURRENT_COMM: i32 = 16;
    pub const SKB_LOAD_BYTES: i32 = 26;
    pub const CSUM_DIFF: i32 = 28;
    pub const GET_CURRENT_TASK: i32 = 35;
    pub const PROBE_WRITE_USER: i32 = 36;
    pub const SKB_PULL_DATA: i32 = 39;
    pub const OVERRIDE_RETURN: i32 = 58;
    pub const SK_RELEASE: i32 = 86;
    pub const SPIN_UNLOCK: i32 = 94;
    pub const PROBE_READ_USER: i32 = 112;
    pub const PROBE_READ_KERNEL: i32 = 113;
    pub const SK_ASSIGN: i32 = 124;
    pub const RINGBUF_DISCARD: i32 = 133;
    pub const GET_CURRENT_TASK_BTF: i32 = 158;
    pub const GET_ATTACH_COOKIE: i32 = 174;
    pub const LOOP: i32 = 181;
    pub const GET_RETVAL: i32 = 186;
    pub const SET_RETVAL: i32 = 187;
    pub const XDP_LOAD_BYTES: i32 = 189;
    pub const XDP_STORE_BYTES: i32 = 190;
    /// The one helper whose dynptr need not be released.
    pub const DYNPTR_FROM_MEM: i32 = 197;
    pub const RINGBUF_DISCARD_DYNPTR: i32 = 200;
}
pub use numbers::*;

/// Errors are the numbers from minus this to -1.
pub const MAX_ERRNO: i32 = 4095;

/// What the verifier takes one argument for. The letters stand for these in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// `x`: any value.
    Anything,
    /// `o`: the same, and it need not be set.
    Optional,
    /// `n`: a number that the verifier must know or bound, such as a buffer's size.
    Bounded,
    /// `c`: the context, which the helper may change, packet included.
    Context,
    /// `m`: a map.
    Map,
    /// `k`: a key of that map, which is read.
    Key,
    /// `v`: a value, which is read.
    Value,
    /// `V`: room for a value.
    ValueOut,
    /// `r`: a buffer that is read. The next argument is its size.
    Reads,
    /// `u`: a buffer that is read and written.
    Updates,
    /// `w`: a buffer that may be written, and need not be initialised.
    Writes,
    /// `W`: a buffer that is wholly written even on failure, by a helper that needs `CAP_PERFMON`.
    Fills,
    /// `4`, `8`: a number that is read and written in place.
    Word(Size),
    /// `d`: a dynptr.
    Dynptr,
    /// `D`: room for one.
    NewDynptr,
    /// `f`: a function to call.
    Callback,
    /// `a`: handed on to the callback, which may do anything with it.
    CallbackArgument,
    /// `R`: something that was acquired, and is now given back.
    Released,
    /// `p`: a pointer to a socket, a lock, a fixed structure or the like.
    Object,
}

impl Parameter {
    /// Whether it is more than a number, the context, a map, or plain bytes of a size that is given.
    pub fn is_special(self) -> bool {
        use Parameter::*;
        matches!(self, ValueOut | Word(_) | Dynptr | NewDynptr | Callback | Released | Object)
    }
}

/// What a callback gets in one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Given {
    /// The number of the round.
    Number,
    /// The map of the element that it is called for.
    Map,
    /// That element's key.
    Key,
    /// Its value.
    Value,
    /// Something of the kernel's.
    Object,
    /// The helper's [`Parameter::CallbackArgument`].
    Argument,
}

/// What the callback of a timer, or of other deferred work, gets.
pub const ELEMENT: &[Given] = &[Given::Map, Given::Key, Given::Value];

/// What a helper does that its signature does not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It may move the packet, so that no pointer into that is left.
    MovesPacket,
    /// It takes a resource, which the helper with this number gives back unused.
    Acquires(Handle, i32),
    /// It ends the hold on a resource.
    Releases(Release),
    /// Its callback gets these.
    Gives(&'static [Given]),
    /// Its result is an address of the kernel's, though a number to the verifier.
    ReturnsAddress,
    /// What it writes to its buffer comes from the kernel or a process.
    WritesForeign,
    /// It copies from whatever address its third argument holds.
    Probes,
    /// That address may be the kernel's.
    ProbesKernel,
    /// This argument is a format, for the optional arguments or for the array that the last two give.
    Formats(Reg),
    /// Each [`Parameter::Object`] is a packet's header in plain memory, which it reads.
    ReadsHeaders,
    /// It takes a map, and the verifier does not specialise the call for it.
    TakesAnyMap,
    /// Two runs on the same input may differ for it.
    Nondeterministic,
    /// Its result is an error, or at most the size of its buffer.
    ReturnsLength,
    /// Its result points to as many bytes as it was asked for.
    ReturnsSized,
    /// The size of its buffer may not be zero.
    NeedsBytes,
    /// It reads only the low half of the size of a buffer.
    NarrowSize,
    /// Its result is never null.
    NeverNull,
    /// Only a loader with `CAP_PERFMON` may call it.
    NeedsPerfmon,
    /// It records the frames of its callers, the program's own included.
    TracesStack,
}

/// What a helper leaves in `r0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    /// A number, or nothing.
    Scalar,
    /// A number that is the same throughout one run of a program, from a helper that has no effect.
    Invariant,
    /// Null, or what the map holds: plain memory, a socket or another map.
    Lookup,
    /// Null, or plain memory that others may share.
    Memory,
    /// Some other pointer.
    Pointer,
}

/// One helper.
#[derive(Debug)]
pub struct Helper {
    /// Its name, without `bpf_`.
    pub name: &'static str,
    /// One letter of [`Parameter`] for each argument.
    signature: &'static [u8],
    /// Its result.
    pub returns: Returns,
    effects: &'static [Effect],
}

impl Helper {
    /// The helper with this number.
    pub fn get(number: i32) -> Option<&'static Helper> {
        HELPERS.get(usize::try_from(number).ok()?.checked_sub(1)?)
    }

    /// The first kernel that has the helper with this number, for any type of program.
    pub fn first_kernel(number: i32) -> Option<KernelVersion> {
        Helper::get(number)?;
        let &(_, major, minor) = FIRST_HELPERS.iter().rfind(|row| row.0 <= number)?;
        Some(KernelVersion::new(major, minor))
    }

    /// The registers that it reads.
    pub fn arguments(&self) -> RegSet {
        RegSet::arguments(self.signature.len())
    }

    /// Each argument, with its register.
    pub fn signature(&self) -> impl Iterator<Item = (Reg, Parameter)> {
        self.arguments().iter().zip(self.signature.iter().map(|letter| match letter {
            b'x' => Parameter::Anything,
            b'o' => Parameter::Optional,
            b'n' => Parameter::Bounded,
            b'c' => Parameter::Context,
            b'm' => Parameter::Map,
            b'k' => Parameter::Key,
            b'v' => Parameter::Value,
            b'V' => Parameter::ValueOut,
            b'r' => Parameter::Reads,
            b'u' => Parameter::Updates,
            b'w' => Parameter::Writes,
            b'W' => Parameter::Fills,
            b'4' => Parameter::Word(Size::B4),
            b'8' => Parameter::Word(Size::B8),
            b'd' => Parameter::Dynptr,
            b'D' => Parameter::NewDynptr,
            b'f' => Parameter::Callback,
            b'a' => Parameter::CallbackArgument,
            b'R' => Parameter::Released,
            _ => Parameter::Object,
        }))
    }

    /// The register of its first parameter of this kind.
    pub fn register_of(&self, parameter: Parameter) -> Option<Reg> {
        self.signature().find(|it| it.1 == parameter).map(|it| it.0)
    }

    /// What it takes, and the helper that gives that back unused.
    pub fn acquires(&self) -> Option<(Handle, i32)> {
        self.find(|it| if let Acquires(handle, undo) = it { Some((handle, undo)) } else { None })
    }

    /// What it gives back.
    pub fn releases(&self) -> Option<Release> {
        self.find(|it| if let Releases(release) = it { Some(release) } else { None })
    }

    /// What its callback gets, from `r1` on.
    pub fn gives(&self) -> &'static [Given] {
        self.find(|it| if let Gives(given) = it { Some(given) } else { None }).unwrap_or(&[])
    }

    /// The register that holds its format.
    pub fn format(&self) -> Option<Reg> {
        self.find(|it| if let Formats(reg) = it { Some(reg) } else { None })
    }

    fn find<T>(&self, pick: impl Fn(Effect) -> Option<T>) -> Option<T> {
        self.effects.iter().copied().find_map(pick)
    }

    /// Whether it has this effect.
    pub fn has(&self, effect: Effect) -> bool {
        self.effects.contains(&effect)
    }

    /// Whether it runs a callback before it returns.
    pub fn calls_back(&self) -> bool {
        self.signature.contains(&b'a')
    }

    const fn with(self, effects: &'static [Effect]) -> Helper {
        Helper { effects, ..self }
    }

    /// Whether the context and the packet are sure to be the same after the call.
    pub fn preserves_context(&self) -> bool {
        self.signature.iter().all(|letter| b"xonmkvr".contains(letter))
    }
}

impl Callee {
    /// The description of a known helper.
    pub fn helper(self) -> Option<&'static Helper> {
        if let Callee::Helper(number) = self { Helper::get(number) } else { None }
    }
}

const fn helper(name: &'static str, signature: &'static [u8], returns: Returns) -> Helper {
    Helper { name, signature, returns, effects: &[] }
}

/// Helpers were numbered as they came. Each row has the first of a series, and that series.
#[rustfmt::skip]
const FIRST_HELPERS: &[(i32, u16, u16)] = &[
    (1, 3, 19), (4, 4, 1), (12, 4, 2), (17, 4, 3), (23, 4, 4), (26, 4, 5), (27, 4, 6), (31, 4, 8),
    (37, 4, 9), (42, 4, 10), (45, 4, 11), (46, 4, 12), (48, 4, 13), (51, 4, 14), (54, 4, 15),
    (58, 4, 16), (60, 4, 17), (65, 4, 18), (81, 4, 19), (84, 4, 20), (91, 5, 0), (93, 5, 1),
    (99, 5, 2), (109, 5, 3), (110, 5, 4), (111, 5, 5), (116, 5, 6), (119, 5, 7), (125, 5, 8),
    (136, 5, 9), (142, 5, 10), (156, 5, 11), (163, 5, 12), (164, 5, 13), (166, 5, 14), (169, 5, 15),
    (176, 5, 16), (180, 5, 17), (186, 5, 18), (194, 5, 19), (204, 6, 0), (208, 6, 1), (210, 6, 2),
];

use Effect::*;
use Release::{Consumes, Ends, Frees};
use Returns::{Invariant, Lookup, Memory, Pointer, Scalar};

const SOCKET: Effect = Acquires(Handle::Result, SK_RELEASE);

/// In order of number, from 1. Linux adds no more helpers.
#[rustfmt::skip]
static HELPERS: [Helper; 211] = [
    helper("map_lookup_elem", b"mk", Lookup),
    helper("map_update_elem", b"mkvx", Scalar),
    helper("map_delete_elem", b"mk", Scalar),
    helper("probe_read", b"Wnx", Scalar).with(&[NeedsPerfmon, WritesForeign, Probes, ProbesKernel, NarrowSize]),
    helper("ktime_get_ns", b"", Scalar).with(&[Nondeterministic]),
    helper("trace_printk", b"rnooo", Scalar).with(&[NeedsPerfmon, Formats(Reg::R1), NeedsBytes]),
    helper("get_prandom_u32", b"", Scalar).with(&[Nondeterministic]),
    helper("get_smp_processor_id", b"", Invariant),
    helper("skb_store_bytes", b"cxrnx", Scalar).with(&[MovesPacket, NeedsBytes, NarrowSize]),
    helper("l3_csum_replace", b"cxxxx", Scalar).with(&[MovesPacket]),
    helper("l4_csum_replace", b"cxxxx", Scalar).with(&[MovesPacket]),
    helper("tail_call", b"cmn", Scalar),
    helper("clone_redirect", b"cxx", Scalar).with(&[MovesPacket]),
    helper("get_current_pid_tgid", b"", Invariant),
    helper("get_current_uid_gid", b"", Invariant),
    helper("get_current_comm", b"wn", Scalar).with(&[NeedsBytes, NarrowSize]),
    helper("get_cgroup_classid", b"p", Scalar),
    helper("skb_vlan_push", b"cxx", Scalar).with(&[MovesPacket]),
    helper("skb_vlan_pop", b"p", Scalar).with(&[MovesPacket]),
    helper("skb_get_tunnel_key", b"cwnx", Scalar),
    helper("skb_set_tunnel_key", b"crnx", Scalar),
    helper("perf_event_read", b"mx", Scalar),
    helper("redirect", b"xx", Scalar),
    helper("get_route_realm", b"p", Scalar),
    helper("perf_event_output", b"cmxrn", Scalar).with(&[TakesAnyMap]),
    helper("skb_load_bytes", b"cxwn", Scalar).with(&[NeedsBytes, NarrowSize]),
    helper("get_stackid", b"cmx", Scalar).with(&[TracesStack, TakesAnyMap]),
    helper("csum_diff", b"rnrnx", Scalar).with(&[NarrowSize]),
    helper("skb_get_tunnel_opt", b"cwn", Scalar),
    helper("skb_set_tunnel_opt", b"crn", Scalar),
    helper("skb_change_proto", b"cxx", Scalar).with(&[MovesPacket]),
    helper("skb_change_type", b"cx", Scalar),
    helper("skb_under_cgroup", b"cmx", Scalar),
    helper("get_hash_recalc", b"p", Scalar),
    helper("get_current_task", b"", Invariant).with(&[NeedsPerfmon, ReturnsAddress]),
    helper("probe_write_user", b"xrn", Scalar).with(&[NeedsBytes, NarrowSize]),
    helper("current_task_under_cgroup", b"mx", Scalar),
    helper("skb_change_tail", b"cxx", Scalar).with(&[MovesPacket]),
    helper("skb_pull_data", b"cx", Scalar).with(&[MovesPacket]),
    helper("csum_update", b"cx", Scalar),
    helper("set_hash_invalid", b"p", Scalar),
    helper("get_numa_node_id", b"", Scalar),
    helper("skb_change_head", b"cxx", Scalar).with(&[MovesPacket]),
    helper("xdp_adjust_head", b"cx", Scalar).with(&[MovesPacket]),
    helper("probe_read_str", b"wnx", Scalar).with(&[ReturnsLength, NeedsPerfmon, WritesForeign, Probes, ProbesKernel, NarrowSize]),
    helper("get_socket_cookie", b"p", Scalar).with(&[Nondeterministic]),
    helper("get_socket_uid", b"p", Scalar),
    helper("set_hash", b"cx", Scalar),
    helper("setsockopt", b"pxxrn", Scalar),
    helper("skb_adjust_room", b"cxxx", Scalar).with(&[MovesPacket]),
    helper("redirect_map", b"mxx", Scalar),
    helper("sk_redirect_map", b"cmxx", Scalar),
    helper("sock_map_update", b"cmkx", Scalar),
    helper("xdp_adjust_meta", b"cx", Scalar).with(&[MovesPacket]),
    helper("perf_event_read_value", b"mxwn", Scalar),
    helper("perf_prog_read_value", b"cwn", Scalar),
    helper("getsockopt", b"pxxwn", Scalar),
    helper("override_return", b"cx", Scalar),
    helper("sock_ops_cb_flags_set", b"cx", Scalar),
    helper("msg_redirect_map", b"pmxx", Scalar),
    helper("msg_apply_bytes", b"px", Scalar),
    helper("msg_cork_bytes", b"px", Scalar),
    helper("msg_pull_data", b"pxxx", Scalar).with(&[MovesPacket]),
    helper("bind", b"crn", Scalar),
    helper("xdp_adjust_tail", b"cx", Scalar).with(&[MovesPacket]),
    helper("skb_get_xfrm_state", b"pxwnx", Scalar),
    helper("get_stack", b"cwnx", Scalar).with(&[ReturnsLength, TracesStack, WritesForeign, NarrowSize]),
    helper("skb_load_bytes_relative", b"cxwnx", Scalar).with(&[NeedsBytes, NarrowSize]),
    helper("fib_lookup", b"cunx", Scalar),
    helper("sock_hash_update", b"cmkx", Scalar),
    helper("msg_redirect_hash", b"cmkx", Scalar),
    helper("sk_redirect_hash", b"cmkx", Scalar),
    helper("lwt_push_encap", b"cxrn", Scalar).with(&[MovesPacket]),
    helper("lwt_seg6_store_bytes", b"pxrn", Scalar).with(&[MovesPacket]),
    helper("lwt_seg6_adjust_srh", b"pxx", Scalar).with(&[MovesPacket]),
    helper("lwt_seg6_action", b"pxrn", Scalar).with(&[MovesPacket]),
    helper("rc_repeat", b"p", Scalar),
    helper("rc_keydown", b"cxxx", Scalar),
    helper("skb_cgroup_id", b"p", Scalar),
    helper("get_current_cgroup_id", b"", Scalar),
    helper("get_local_storage", b"mn", Memory).with(&[NeverNull]),
    helper("sk_select_reuseport", b"cmkx", Scalar),
    helper("skb_ancestor_cgroup_id", b"px", Scalar),
    helper("sk_lookup_tcp", b"crnxx", Pointer).with(&[SOCKET]),
    helper("sk_lookup_udp", b"crnxx", Pointer).with(&[SOCKET]),
    helper("sk_release", b"R", Scalar).with(&[Releases(Frees(Reg::R1))]),
    helper("map_push_elem", b"mvx", Scalar),
    helper("map_pop_elem", b"mV", Scalar),
    helper("map_peek_elem", b"mV", Scalar),
    helper("msg_push_data", b"pxxx", Scalar).with(&[MovesPacket]),
    helper("msg_pop_data", b"pxxx", Scalar).with(&[MovesPacket]),
    helper("rc_pointer_rel", b"cxx", Scalar),
    helper("spin_lock", b"p", Scalar).with(&[Acquires(Handle::SpinLock, SPIN_UNLOCK)]),
    helper("spin_unlock", b"p", Scalar).with(&[Releases(Ends(Handle::SpinLock))]),
    helper("sk_fullsock", b"p", Pointer),
    helper("tcp_sock", b"p", Pointer),
    helper("skb_ecn_set_ce", b"p", Scalar),
    helper("get_listener_sock", b"p", Pointer),
    helper("skc_lookup_tcp", b"crnxx", Pointer).with(&[SOCKET]),
    helper("tcp_check_syncookie", b"prnrn", Scalar),
    helper("sysctl_get_name", b"punx", Scalar),
    helper("sysctl_get_current_value", b"pwn", Scalar),
    helper("sysctl_get_new_value", b"pwn", Scalar),
    helper("sysctl_set_new_value", b"prn", Scalar),
    helper("strtol", b"rnx8", Scalar),
    helper("strtoul", b"rnx8", Scalar),
    helper("sk_storage_get", b"mpvx", Memory),
    helper("sk_storage_delete", b"mp", Scalar),
    helper("send_signal", b"x", Scalar),
    helper("tcp_gen_syncookie", b"prnrn", Scalar),
    helper("skb_output", b"pmxrn", Scalar),
    helper("probe_read_user", b"Wnx", Scalar).with(&[NeedsPerfmon, WritesForeign, Probes, NarrowSize]),
    helper("probe_read_kernel", b"Wnx", Scalar).with(&[NeedsPerfmon, WritesForeign, Probes, ProbesKernel, NarrowSize]),
    helper("probe_read_user_str", b"wnx", Scalar).with(&[ReturnsLength, NeedsPerfmon, WritesForeign, Probes, NarrowSize]),
    helper("probe_read_kernel_str", b"wnx", Scalar).with(&[ReturnsLength, NeedsPerfmon, WritesForeign, Probes, ProbesKernel, NarrowSize]),
    helper("tcp_send_ack", b"px", Scalar),
    helper("send_signal_thread", b"x", Scalar),
    helper("jiffies64", b"", Scalar).with(&[Nondeterministic]),
    helper("read_branch_records", b"punx", Scalar),
    helper("get_ns_current_pid_tgid", b"xxwn", Scalar),
    helper("xdp_output", b"pmxrn", Scalar),
    helper("get_netns_cookie", b"p", Scalar),
    helper("get_current_ancestor_cgroup_id", b"x", Scalar),
    helper("sk_assign", b"ppx", Scalar),
    helper("ktime_get_boot_ns", b"", Scalar).with(&[Nondeterministic]),
    helper("seq_printf", b"prnrn", Scalar).with(&[Formats(Reg::R2)]),
    helper("seq_write", b"prn", Scalar),
    helper("sk_cgroup_id", b"p", Scalar),
    helper("sk_ancestor_cgroup_id", b"px", Scalar),
    helper("ringbuf_output", b"mrnx", Scalar).with(&[TakesAnyMap]),
    helper("ringbuf_reserve", b"mnx", Memory).with(&[Acquires(Handle::Result, RINGBUF_DISCARD), ReturnsSized]),
    helper("ringbuf_submit", b"Rx", Scalar).with(&[Releases(Consumes(Reg::R1))]),
    helper("ringbuf_discard", b"Rx", Scalar).with(&[Releases(Frees(Reg::R1))]),
    helper("ringbuf_query", b"mx", Scalar),
    helper("csum_level", b"px", Scalar),
    helper("skc_to_tcp6_sock", b"p", Pointer),
    helper("skc_to_tcp_sock", b"p", Pointer),
    helper("skc_to_tcp_timewait_sock", b"p", Pointer),
    helper("skc_to_tcp_request_sock", b"p", Pointer),
    helper("skc_to_udp6_sock", b"p", Pointer),
    helper("get_task_stack", b"pwnx", Scalar).with(&[ReturnsLength, TracesStack, WritesForeign]),
    helper("load_hdr_opt", b"punx", Scalar),
    helper("store_hdr_opt", b"prnx", Scalar).with(&[MovesPacket]),
    helper("reserve_hdr_opt", b"pxx", Scalar),
    helper("inode_storage_get", b"mpvx", Memory),
    helper("inode_storage_delete", b"mp", Scalar),
    helper("d_path", b"pun", Scalar),
    helper("copy_from_user", b"wnx", Scalar).with(&[WritesForeign, NarrowSize]),
    helper("snprintf_btf", b"unrnx", Scalar).with(&[NeedsPerfmon]),
    helper("seq_printf_btf", b"prnx", Scalar),
    helper("skb_cgroup_classid", b"p", Scalar),
    helper("redirect_neigh", b"xrnx", Scalar),
    helper("per_cpu_ptr", b"px", Pointer),
    helper("this_cpu_ptr", b"p", Pointer).with(&[NeverNull]),
    helper("redirect_peer", b"xx", Scalar),
    helper("task_storage_get", b"mpvx", Memory),
    helper("task_storage_delete", b"mp", Scalar),
    helper("get_current_task_btf", b"", Pointer).with(&[NeverNull, NeedsPerfmon]),
    helper("bprm_opts_set", b"px", Scalar),
    helper("ktime_get_coarse_ns", b"", Scalar).with(&[Nondeterministic]),
    helper("ima_inode_hash", b"pwn", Scalar),
    helper("sock_from_file", b"p", Pointer),
    helper("check_mtu", b"px4xx", Scalar),
    helper("for_each_map_elem", b"mfan", Scalar).with(&[Gives(&[Given::Map, Given::Key, Given::Value, Given::Argument])]),
    helper("snprintf", b"unprn", Scalar).with(&[NeedsPerfmon, Formats(Reg::R3)]),
    helper("sys_bpf", b"xun", Scalar),
    helper("btf_find_by_name_kind", b"rnxx", Scalar),
    helper("sys_close", b"x", Scalar),
    helper("timer_init", b"pmx", Scalar),
    helper("timer_set_callback", b"pf", Scalar).with(&[Gives(ELEMENT)]),
    helper("timer_start", b"pxx", Scalar).with(&[Nondeterministic]),
    helper("timer_cancel", b"p", Scalar),
    helper("get_func_ip", b"p", Scalar).with(&[ReturnsAddress]),
    helper("get_attach_cookie", b"p", Scalar),
    helper("task_pt_regs", b"p", Pointer).with(&[NeverNull, NeedsPerfmon]),
    helper("get_branch_snapshot", b"wnx", Scalar),
    helper("trace_vprintk", b"rnrn", Scalar).with(&[NeedsPerfmon, Formats(Reg::R1)]),
    helper("skc_to_unix_sock", b"p", Pointer),
    helper("kallsyms_lookup_name", b"rnx8", Scalar).with(&[WritesForeign]),
    helper("find_vma", b"pxfan", Scalar).with(&[Gives(&[Given::Object, Given::Object, Given::Argument])]),
    helper("loop", b"nfan", Scalar).with(&[Gives(&[Given::Number, Given::Argument])]),
    helper("strncmp", b"rnp", Scalar),
    helper("get_func_arg", b"px8", Scalar).with(&[WritesForeign]),
    helper("get_func_ret", b"p8", Scalar).with(&[WritesForeign]),
    helper("get_func_arg_cnt", b"p", Scalar),
    helper("get_retval", b"", Scalar),
    helper("set_retval", b"n", Scalar),
    helper("xdp_get_buff_len", b"p", Scalar),
    helper("xdp_load_bytes", b"cxwn", Scalar).with(&[NeedsBytes, NarrowSize]),
    helper("xdp_store_bytes", b"cxrn", Scalar).with(&[NeedsBytes, NarrowSize]),
    helper("copy_from_user_task", b"wnxpx", Scalar).with(&[WritesForeign]),
    helper("skb_set_tstamp", b"pxx", Scalar),
    helper("ima_file_hash", b"pwn", Scalar),
    helper("kptr_xchg", b"pp", Pointer).with(&[Releases(Consumes(Reg::R2))]),
    helper("map_lookup_percpu_elem", b"mkx", Lookup),
    helper("skc_to_mptcp_sock", b"p", Pointer),
    helper("dynptr_from_mem", b"unxD", Scalar),
    helper("ringbuf_reserve_dynptr", b"mxxD", Scalar).with(&[Acquires(Handle::Stack(Reg::R4), RINGBUF_DISCARD_DYNPTR)]),
    helper("ringbuf_submit_dynptr", b"dx", Scalar).with(&[Releases(Consumes(Reg::R1))]),
    helper("ringbuf_discard_dynptr", b"dx", Scalar).with(&[Releases(Frees(Reg::R1))]),
    helper("dynptr_read", b"wndxx", Scalar),
    helper("dynptr_write", b"dxrnx", Scalar),
    helper("dynptr_data", b"dxn", Pointer).with(&[ReturnsSized]),
    helper("tcp_raw_gen_syncookie_ipv4", b"prn", Scalar).with(&[ReadsHeaders]),
    helper("tcp_raw_gen_syncookie_ipv6", b"prn", Scalar).with(&[ReadsHeaders]),
    helper("tcp_raw_check_syncookie_ipv4", b"pp", Scalar).with(&[ReadsHeaders]),
    helper("tcp_raw_check_syncookie_ipv6", b"pp", Scalar).with(&[ReadsHeaders]),
    helper("ktime_get_tai_ns", b"", Scalar).with(&[Nondeterministic]),
    helper("user_ringbuf_drain", b"mfan", Scalar).with(&[Gives(&[Given::Object, Given::Argument])]),
    helper("cgrp_storage_get", b"mpvx", Memory),
    helper("cgrp_storage_delete", b"mp", Scalar),
];

//! What a cancelled program returns to each hook, and what that hook's verifier takes.

mod lsm;

use std::ops::RangeInclusive;

use ebpf_ir::{FuncId, Object, ProgramType};

use crate::{Error, Settings};

const EPERM: i32 = 1;
const ECANCELED: i32 = 125;
/// `TCX_NEXT` and `NETKIT_NEXT`. Zero would pass the packet by the programs that follow.
const NEXT: i32 = -1;
const ANY: RangeInclusive<i32> = i32::MIN..=i32::MAX;

/// What a cancelled run returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnCancel {
    /// The hook's way to let the packet or the operation through.
    Pass,
    /// The hook's way to drop the packet or deny the operation.
    Drop,
    /// This number.
    Return(i32),
}

enum Hook {
    /// Passes by default.
    Network {
        pass: i32,
        drop: i32,
    },
    /// Denies by default.
    Security {
        pass: i32,
        drop: i32,
    },
    /// Decides nothing.
    Observer(i32),
    Unknown,
}

/// The hook, and the results that the verifier's `check_return_code` allows there.
fn hook_of(object: &Object, program: FuncId) -> (Hook, RangeInclusive<i32>) {
    use ProgramType::*;
    let section = &object.sections[object.functions[program].section].name;
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| section.starts_with(prefix));
    let network = |pass, drop| Hook::Network { pass, drop };
    let cgroup = Hook::Security { pass: 1, drop: 0 };
    let Some(program_type) = object.program_type(program) else { return (Hook::Unknown, ANY) };
    match program_type {
        Xdp => (network(2, 1), ANY),
        SchedCls if is(&["tcx/", "tc/", "netkit/"]) => (network(NEXT, 2), ANY),
        SchedCls | SchedAct | LwtIn | LwtOut | LwtXmit | LwtSeg6Local => (network(0, 2), ANY),
        SocketFilter => (network(-1, 0), ANY),
        // A parser returns a length, and zero waits for more.
        SkSkb if is(&["sk_skb/stream_parser"]) => (Hook::Observer(0), ANY),
        SkSkb | SkMsg | SkReuseport => (network(1, 0), ANY),
        CgroupSkb if is(&["cgroup_skb/egress"]) => (network(1, 0), 0..=3),
        CgroupSkb | SkLookup | Netfilter => (network(1, 0), 0..=1),
        FlowDissector => (network(129, 2), ANY),
        SockOps => (Hook::Observer(1), 0..=1),
        CgroupSock if is(&["cgroup/sock_release"]) => (Hook::Observer(1), 0..=1),
        CgroupSockAddr if is(&["cgroup/recvmsg", "cgroup/get"]) => (Hook::Observer(1), 1..=1),
        CgroupSockAddr if is(&["cgroup/bind"]) => (cgroup, 0..=3),
        CgroupSock | CgroupSockAddr | CgroupDevice | CgroupSysctl | CgroupSockopt => {
            (cgroup, 0..=1)
        }
        Lsm => lsm::hook_of(section),
        Tracing if is(&["fmod_ret"]) => (Hook::Security { pass: 0, drop: -EPERM }, ANY),
        Tracing if is(&["fentry", "fexit", "fsession"]) => (Hook::Observer(0), 0..=0),
        Tracing if is(&["iter"]) => (Hook::Observer(0), 0..=1),
        Kprobe if is(&["kprobe.session", "uprobe.session"]) => (Hook::Observer(0), 0..=1),
        Syscall => (Hook::Observer(-ECANCELED), ANY),
        Kprobe
        | Tracepoint
        | PerfEvent
        | RawTracepoint
        | RawTracepointWritable
        | Tracing
        | LircMode2
        | StructOps => (Hook::Observer(0), ANY),
        _ => (Hook::Unknown, ANY),
    }
}

/// What `program` returns when it is cancelled, and whether that lets things through.
pub(crate) fn verdict(
    object: &Object,
    program: FuncId,
    uses_heap: bool,
    settings: &Settings,
) -> Result<(i32, bool), Error> {
    let name = object.function_name(program);
    let choice_for = |wanted: Option<&str>| {
        settings.on_cancel.iter().rfind(|choice| choice.0.as_deref() == wanted).map(|it| it.1)
    };
    let (own, (hook, allowed)) = (choice_for(Some(&name)), hook_of(object, program));
    let missing = |meaning| Err(Error::NoVerdict { program: name.to_string(), meaning });
    match (hook, own.or(choice_for(None))) {
        // A number for all programs is meant for those that decide.
        (Hook::Observer(neutral), Some(OnCancel::Return(number)))
            if own.is_none() && !allowed.contains(&number) =>
        {
            Ok((neutral, false))
        }
        (_, Some(OnCancel::Return(number))) if !allowed.contains(&number) => {
            Err(Error::VerdictOutOfRange { program: name.to_string(), number, allowed })
        }
        (Hook::Network { pass, drop } | Hook::Security { pass, drop }, Some(choice)) => {
            let verdict = match choice {
                OnCancel::Pass => pass,
                OnCancel::Drop => drop,
                OnCancel::Return(number) => number,
            };
            Ok((verdict, verdict == pass))
        }
        (_, Some(OnCancel::Return(number))) => Ok((number, false)),
        (Hook::Network { .. } | Hook::Security { .. }, None) if uses_heap => {
            Err(Error::VerdictNeeded { program: name.to_string() })
        }
        (Hook::Network { pass, .. }, None) => Ok((pass, true)),
        (Hook::Security { drop, .. }, None) => Ok((drop, false)),
        (Hook::Observer(_), _) if own == Some(OnCancel::Drop) => missing("drop"),
        (Hook::Observer(number), _) => Ok((number, false)),
        (Hook::Unknown, _) => missing("pass or drop, as its section does not name a hook"),
    }
}

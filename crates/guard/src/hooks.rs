//! What a cancelled program returns to each hook.

use ebpf_ir::{FuncId, Object, ProgramType};

use crate::{Error, Settings};

const EPERM: i32 = 1;
const ECANCELED: i32 = 125;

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

fn hook_of(object: &Object, program: FuncId) -> Hook {
    use ProgramType::*;
    let section = &object.sections[object.functions[program].section].name;
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| section.starts_with(prefix));
    let Some(program_type) = object.program_type(program) else { return Hook::Unknown };
    match program_type {
        Xdp => Hook::Network { pass: 2, drop: 1 },
        SchedCls | SchedAct | LwtIn | LwtOut | LwtXmit | LwtSeg6Local => {
            Hook::Network { pass: 0, drop: 2 }
        }
        SocketFilter => Hook::Network { pass: -1, drop: 0 },
        // A parser returns a length, and zero waits for more.
        SkSkb if is(&["sk_skb/stream_parser"]) => Hook::Observer(0),
        CgroupSkb | SkSkb | SkMsg | SkLookup | SkReuseport | Netfilter => {
            Hook::Network { pass: 1, drop: 0 }
        }
        FlowDissector => Hook::Network { pass: 129, drop: 2 },
        SockOps => Hook::Observer(1),
        CgroupSock | CgroupSockAddr
            if is(&["cgroup/recvmsg", "cgroup/get", "cgroup/sock_release"]) =>
        {
            Hook::Observer(1)
        }
        CgroupSock | CgroupSockAddr | CgroupDevice | CgroupSysctl | CgroupSockopt => {
            Hook::Security { pass: 1, drop: 0 }
        }
        Lsm if is(&["lsm_cgroup"]) => Hook::Security { pass: 1, drop: 0 },
        Lsm => Hook::Security { pass: 0, drop: -EPERM },
        Tracing if is(&["fmod_ret"]) => Hook::Security { pass: 0, drop: -EPERM },
        Syscall => Hook::Observer(-ECANCELED),
        Kprobe
        | Tracepoint
        | PerfEvent
        | RawTracepoint
        | RawTracepointWritable
        | Tracing
        | LircMode2
        | StructOps => Hook::Observer(0),
        _ => Hook::Unknown,
    }
}

/// What `program` returns when it is cancelled, and whether that lets things through.
pub(crate) fn verdict(
    object: &Object,
    program: FuncId,
    settings: &Settings,
) -> Result<(i32, bool), Error> {
    let name = object.function_name(program);
    let choice_for = |wanted: Option<&str>| {
        settings.on_cancel.iter().rfind(|choice| choice.0.as_deref() == wanted).map(|it| it.1)
    };
    let own = choice_for(Some(&name));
    let missing = |meaning| Err(Error::NoVerdict { program: name.to_string(), meaning });
    match (hook_of(object, program), own.or(choice_for(None))) {
        (Hook::Network { pass, drop } | Hook::Security { pass, drop }, Some(choice)) => {
            let verdict = match choice {
                OnCancel::Pass => pass,
                OnCancel::Drop => drop,
                OnCancel::Return(number) => number,
            };
            Ok((verdict, verdict == pass))
        }
        (_, Some(OnCancel::Return(number))) => Ok((number, false)),
        (Hook::Network { pass, .. }, None) => Ok((pass, true)),
        (Hook::Security { drop, .. }, None) => Ok((drop, false)),
        (Hook::Observer(_), _) if own == Some(OnCancel::Drop) => missing("drop"),
        (Hook::Observer(number), _) => Ok((number, false)),
        (Hook::Unknown, _) => missing("pass or drop, as its section does not name a hook"),
    }
}

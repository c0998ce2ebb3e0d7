//! What a program's result means at each hook, and what the verifier's `check_return_code` allows.

use std::ops::RangeInclusive;

use self::Purpose::{Network, Observer, Security};
use super::lsm;
use crate::ProgramType::{self, *};
use crate::helpers::MAX_ERRNO;

/// What a hook asks its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are the results with those meanings")]
pub enum Purpose {
    /// What to do with a packet.
    Network { pass: i32, drop: i32 },
    /// Whether to allow an operation.
    Security { pass: i32, drop: i32 },
    /// Nothing. This result is the neutral one.
    Observer(i32),
    /// The section does not say.
    Unknown,
}

/// The results of the programs in one section.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Results {
    /// What they mean.
    pub purpose: Purpose,
    /// Those that the verifier takes.
    pub allowed: RangeInclusive<i32>,
}

const ANY: RangeInclusive<i32> = i32::MIN..=i32::MAX;
const EPERM: i32 = 1;
const ECANCELED: i32 = 125;
/// `TCX_NEXT` and `NETKIT_NEXT`. Zero would pass the packet by the programs that follow.
const NEXT: i32 = -1;
const CGROUP: Purpose = Security { pass: 1, drop: 0 };

type Row = (&'static [ProgramType], &'static [&'static str], Purpose, RangeInclusive<i32>);

/// By type and by how the section begins. The first row that matches decides.
#[rustfmt::skip]
const RESULTS: &[Row] = &[
    (&[Xdp], &[""], Network { pass: 2, drop: 1 }, ANY),
    (&[SchedCls], &["tcx/", "tc/", "netkit/"], Network { pass: NEXT, drop: 2 }, ANY),
    (&[SchedCls, SchedAct, LwtIn, LwtOut, LwtXmit, LwtSeg6Local], &[""], Network { pass: 0, drop: 2 }, ANY),
    (&[SocketFilter], &[""], Network { pass: -1, drop: 0 }, ANY),
    // A parser returns a length, and zero waits for more.
    (&[SkSkb], &["sk_skb/stream_parser"], Observer(0), ANY),
    (&[SkSkb, SkMsg, SkReuseport], &[""], Network { pass: 1, drop: 0 }, ANY),
    (&[CgroupSkb], &["cgroup_skb/egress"], Network { pass: 1, drop: 0 }, 0..=3),
    (&[CgroupSkb, SkLookup, Netfilter], &[""], Network { pass: 1, drop: 0 }, 0..=1),
    (&[FlowDissector], &[""], Network { pass: 129, drop: 2 }, ANY),
    (&[SockOps], &[""], Observer(1), 0..=1),
    (&[CgroupSock], &["cgroup/sock_release"], Observer(1), 0..=1),
    (&[CgroupSockAddr], &["cgroup/recvmsg", "cgroup/get"], Observer(1), 1..=1),
    (&[CgroupSockAddr], &["cgroup/bind"], CGROUP, 0..=3),
    (&[CgroupSock, CgroupSockAddr, CgroupDevice, CgroupSysctl, CgroupSockopt], &[""], CGROUP, 0..=1),
    (&[Tracing], &["fmod_ret"], Security { pass: 0, drop: -EPERM }, ANY),
    (&[Tracing], &["fentry", "fexit", "fsession"], Observer(0), 0..=0),
    (&[Tracing], &["iter"], Observer(0), 0..=1),
    (&[Kprobe], &["kprobe.session", "uprobe.session"], Observer(0), 0..=1),
    (&[Syscall], &[""], Observer(-ECANCELED), ANY),
    (&[Kprobe, Tracepoint, PerfEvent, RawTracepoint, RawTracepointWritable, Tracing, LircMode2, StructOps],
        &[""], Observer(0), ANY),
];

fn rows(ty: ProgramType) -> impl Iterator<Item = &'static Row> {
    RESULTS.iter().filter(move |row| row.0.contains(&ty))
}

impl Results {
    /// Those of a program in this section.
    pub fn of_section(section: &str) -> Results {
        let is_match = |row: &&Row| row.1.iter().any(|start| section.starts_with(start));
        let (purpose, allowed) = match ProgramType::of_section(section) {
            Some(Lsm) => of_lsm(section),
            ty => (ty.and_then(|ty| rows(ty).find(is_match)))
                .map_or((Purpose::Unknown, ANY), |row| (row.2, row.3.clone())),
        };
        Results { purpose, allowed }
    }
}

fn of_lsm(section: &str) -> (Purpose, RangeInclusive<i32>) {
    let (kind, name) = section.split_once('/').unwrap_or((section, ""));
    let is_void = lsm::is_void_lsm_hook(name);
    match (kind, name) {
        ("lsm_cgroup", _) if is_void => (Observer(1), 1..=1),
        ("lsm_cgroup", _) => (CGROUP, 0..=1),
        _ if is_void => (Observer(0), ANY),
        (_, "audit_rule_known" | "inode_xattr_skipcap") => (Observer(0), 0..=1),
        (_, "xfrm_state_pol_flow_match") => (Security { pass: 1, drop: 0 }, 0..=1),
        _ => (Security { pass: lsm::neutral_result(name), drop: -EPERM }, -MAX_ERRNO..=0),
    }
}

impl ProgramType {
    /// The greatest result that any hook of this type takes, if the verifier checks that at all of them.
    pub fn greatest_result(self) -> Option<u64> {
        let greatest = rows(self).map(|row| *row.3.end()).max()?;
        (greatest < i32::MAX).then_some(greatest as u64)
    }

    /// Whether some hook of this type returns `void`.
    pub fn may_return_nothing(self) -> bool {
        matches!(self, Lsm | StructOps | Ext)
    }
}

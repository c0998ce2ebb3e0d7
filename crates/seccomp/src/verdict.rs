//! What a filter returns, and which of two returns wins.

use std::fmt;

use serde::ser::{Serialize, SerializeStruct, Serializer};

/// A filter's return value: an action in the high half, and its data in the low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Verdict(u32);

pub(crate) const ACTION: u32 = 0xffff_0000;
/// Actions are ranked as signed numbers. With this bit flipped, an unsigned test ranks them.
pub(crate) const SIGN: u32 = 0x8000_0000;

pub(crate) const KILL_PROCESS: u32 = 0x8000_0000;
pub(crate) const KILL_THREAD: u32 = 0;
pub(crate) const TRAP: u32 = 0x0003_0000;
pub(crate) const ERRNO: u32 = 0x0005_0000;
pub(crate) const USER_NOTIF: u32 = 0x7fc0_0000;
pub(crate) const TRACE: u32 = 0x7ff0_0000;
pub(crate) const LOG: u32 = 0x7ffc_0000;
pub(crate) const ALLOW: u32 = 0x7fff_0000;

impl Verdict {
    /// The call goes ahead.
    pub const ALLOW: Verdict = Verdict(ALLOW);

    /// The kernel discards the data of `ALLOW`, and so does this.
    pub(crate) fn new(value: u32) -> Verdict {
        Verdict(if value & ACTION == ALLOW { ALLOW } else { value })
    }

    /// All 32 bits.
    pub fn value(self) -> u32 {
        self.0
    }

    /// The low half: an errno, or a message for a signal handler or a tracer.
    pub fn data(self) -> u16 {
        self.0 as u16
    }

    /// The action as the kernel names it, without `SECCOMP_RET_`. An action that the kernel does
    /// not know is `UNKNOWN`, and kills the process.
    pub fn action(self) -> &'static str {
        match self.0 & ACTION {
            KILL_PROCESS => "KILL_PROCESS",
            KILL_THREAD => "KILL_THREAD",
            TRAP => "TRAP",
            ERRNO => "ERRNO",
            USER_NOTIF => "USER_NOTIF",
            TRACE => "TRACE",
            LOG => "LOG",
            ALLOW => "ALLOW",
            _ => "UNKNOWN",
        }
    }

    /// Whether the call can run, perhaps after a tracer or a supervisor has seen it.
    pub(crate) fn may_proceed(self) -> bool {
        matches!(self.0 & ACTION, USER_NOTIF | TRACE | LOG | ALLOW)
    }

    /// Lower is stronger.
    pub(crate) fn rank(self) -> u32 {
        (self.0 ^ SIGN) & ACTION
    }

    /// The verdict once a newer filter has given its own.
    pub(crate) fn then(self, newer: Verdict) -> Verdict {
        if newer.rank() <= self.rank() { newer } else { self }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.action(), self.data()) {
            ("UNKNOWN", _) => write!(f, "UNKNOWN({:#010x})", self.0),
            ("ERRNO", errno) => match syscalls::Errno::new(errno.into()).name() {
                Some(name) => write!(f, "ERRNO({name})"),
                None => write!(f, "ERRNO({errno})"),
            },
            (action, 0) => f.write_str(action),
            (action, data) => write!(f, "{action}({data})"),
        }
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Verdict", 3)?;
        fields.serialize_field("action", self.action())?;
        fields.serialize_field("data", &self.data())?;
        fields.serialize_field("value", &self.0)?;
        fields.end()
    }
}

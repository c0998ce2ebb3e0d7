//! How the kernel chains programs at each hook. [`chaining`] states every rule.

use ebpf_ir::hooks;
pub use ebpf_ir::hooks::Hook;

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

pub(crate) const XDP_PASS: i32 = 2;
/// What libxdp's empty slots return, and so a verdict that always continues.
pub(crate) const XDP_DISPATCHER: i32 = 31;

const fn until(continues: Verdicts<'static>, end: i32) -> Rule {
    Rule::UntilVerdict { continues, end }
}

const PERF: &str = "all run; the event is recorded if every verdict is odd";
const IGNORED: &str = "all run; verdicts are ignored";

use Verdicts::{AllBut, Only};

/// A hook's rule, and the same in words.
#[rustfmt::skip]
pub(crate) fn chaining(hook: Hook) -> (Rule, &'static str) {
    match hook {
        Hook::Xdp => (until(Only(&[XDP_PASS, XDP_DISPATCHER]), XDP_PASS),
            "the first verdict outside its member's continue actions; XDP_PASS if there is none"),
        Hook::Tc => (until(AllBut(&[0, 2, 4, 7, 8]), -1),
            "classic tc: the first OK, SHOT, STOLEN, REDIRECT or TRAP; anything else continues"),
        Hook::Tcx => (until(Only(&[-1]), -1),
            "the first verdict other than TCX_NEXT (-1)"),
        Hook::Netkit => (until(Only(&[-1]), -1),
            "the first verdict other than NETKIT_NEXT (-1)"),
        Hook::Cgroup => (Rule::All,
            "all run; allowed if every member allows, with flags ORed and one shared retval"),
        Hook::Tracepoint | Hook::Kprobe | Hook::Uprobe | Hook::PerfEvent => (Rule::All, PERF),
        Hook::RawTracepoint | Hook::Fentry | Hook::Fexit | Hook::Lirc => (Rule::Ignored, IGNORED),
        Hook::FmodRet => (until(Only(&[0]), 0),
            "the first verdict other than 0"),
        Hook::Lsm => (until(Only(&[0]), 0),
            "the first verdict other than 0; all run at a hook that returns nothing"),
        Hook::SkLookup => (Rule::All,
            "all run; passed if nobody drops, or somebody passes with a socket"),
        Hook::Netfilter => (until(Only(&[1]), 1),
            "the first NF_DROP; NF_ACCEPT if there is none"),
        _ => unreachable!("{hook} has no rule"),
    }
}

/// A number, or a verdict's name with or without its prefix, in either case.
pub(crate) fn parse_verdict(hook: Hook, text: &str) -> Option<i32> {
    let text = text.trim().to_ascii_uppercase();
    let is_meant =
        |name: &str| name == text.trim_start_matches('-') || name.rsplit('_').next() == Some(&text);
    let named = hooks::row(hook).verdicts.iter().find(|(name, _)| is_meant(name));
    named.map(|verdict| verdict.1).or(text.parse().ok())
}

/// The names that [`parse_verdict`] takes, in this hook's own spelling.
pub(crate) fn verdict_names(hook: Hook) -> impl Iterator<Item = (&'static str, i32)> {
    let prefix = match hook {
        Hook::Tc => "TC_",
        Hook::Tcx => "TCX_",
        Hook::Netkit => "NETKIT_",
        _ => "",
    };
    hooks::row(hook).verdicts.iter().copied().filter(move |(name, _)| name.starts_with(prefix))
}

pub(crate) fn describe(hook: Hook, verdicts: Verdicts) -> String {
    let name = |&verdict: &i32| {
        let named = verdict_names(hook).find(|named| named.1 == verdict);
        named.map_or(verdict.to_string(), |named| named.0.to_owned())
    };
    let is_shown = |verdict: &&i32| hook != Hook::Xdp || **verdict != XDP_DISPATCHER;
    let (Only(listed) | AllBut(listed)) = verdicts;
    let names = listed.iter().filter(is_shown).map(name).collect::<Vec<_>>().join(", ");
    match (verdicts, names.is_empty()) {
        (Only(_), true) => "nothing".to_owned(),
        (Only(_), false) => names,
        (AllBut(_), true) => "anything".to_owned(),
        (AllBut(_), false) => format!("all but {names}"),
    }
}

#[cfg(test)]
mod tests {
    use super::{Hook, chaining};

    #[test]
    fn every_hook_has_a_rule() {
        assert!(Hook::all().all(|hook| !chaining(hook).1.is_empty()));
    }
}

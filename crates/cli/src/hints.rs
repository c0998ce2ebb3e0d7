//! The flags and commands behind the ways out that the library names.

use std::fmt::Display;

use ebpf_opt::{Remedy, printable};

fn hint(remedy: &Remedy) -> Option<String> {
    use Remedy::*;
    let text = match remedy {
        ReadAsBytecode => "`ebpf-opt optimize --raw` and `verify --raw` take bytecode",
        ReadAsElf => "leave out --raw",
        TreatAsFilter => "use `ebpf-opt seccomp fuse`",
        TreatAsObject => "`ebpf-opt fuse` and `optimize` take objects",
        ChooseProgram => "write FILE:PROG",
        ListFunctions => "`ebpf-opt dump` lists the functions",
        KeepFunctions => "name them with --keep",
        SkipPasses => "use --skip",
        ChooseHook => "give --hook",
        LeaveOutHook => "leave out --hook",
        ChooseName => "use --name",
        ChooseLicense => "use --license TEXT",
        LeaveOutPriority => "leave out --by-priority",
        ContinueAfter(member) => {
            return Some(format!("use --continue-on {}=VERDICT", printable(member)));
        }
        CorrectVerdicts => "see --continue-on",
        InlineTailCalls => "use --inline-tail-calls",
        CorrectSlot => "see --slot",
        Share => "see --share",
        LeaveOutSharing => "leave out --share",
        UseHeader => "`ebpf-opt guard --header` prints it",
        UpdateBaseline => "use --update",
        Guard => "see `ebpf-opt guard`",
        AllowScratchMap => {
            "--scratch-map does that, if the program can neither nest nor be preempted"
        }
        GrantPrivilege => "say so with --privileged",
        _ => return None,
    };
    Some(text.to_owned())
}

/// A message of the library's, with how to take its way out here.
pub fn added(message: impl Display, remedy: Option<&Remedy>) -> String {
    match remedy.and_then(hint) {
        Some(hint) => format!("{message} ({hint})"),
        None => message.to_string(),
    }
}

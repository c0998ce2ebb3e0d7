//! What a cancelled program returns to its hook.

use ebpf_ir::hooks::{Purpose, Results};
use ebpf_ir::{FuncId, Object};

use crate::Error;
use crate::settings::{OnCancel, Settings};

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
    let section = &object.sections[object.functions[program].section].name;
    let (own, Results { purpose, allowed }) =
        (choice_for(Some(&name)), Results::of_section(section));
    let missing = |meaning| Err(Error::NoVerdict { program: name.to_string(), meaning });
    match (purpose, own.or(choice_for(None))) {
        // A number for all programs is meant for those that decide.
        (Purpose::Observer(neutral), Some(OnCancel::Return(number)))
            if own.is_none() && !allowed.contains(&number) =>
        {
            Ok((neutral, false))
        }
        (_, Some(OnCancel::Return(number))) if !allowed.contains(&number) => {
            Err(Error::VerdictOutOfRange { program: name.to_string(), number, allowed })
        }
        (Purpose::Network { pass, drop } | Purpose::Security { pass, drop }, Some(choice)) => {
            let verdict = match choice {
                OnCancel::Pass => pass,
                OnCancel::Drop => drop,
                OnCancel::Return(number) => number,
            };
            Ok((verdict, verdict == pass))
        }
        (_, Some(OnCancel::Return(number))) => Ok((number, false)),
        (Purpose::Network { .. } | Purpose::Security { .. }, None) if uses_heap => {
            Err(Error::VerdictNeeded { program: name.to_string() })
        }
        (Purpose::Network { pass, .. }, None) => Ok((pass, true)),
        (Purpose::Security { drop, .. }, None) => Ok((drop, false)),
        (Purpose::Observer(_), _) if own == Some(OnCancel::Drop) => missing("drop"),
        (Purpose::Observer(number), _) => Ok((number, false)),
        (Purpose::Unknown, _) => missing("pass or drop, as its section does not name a hook"),
    }
}

//! Takes arguments as people type them, for every command at once.

use std::ffi::OsString;

use clap::Command;

/// Lets every choice from a fixed set, such as a format, be given in any case.
pub fn in_any_case(command: Command) -> Command {
    let command = command.mut_args(|arg| {
        let is_choice = arg.get_action().takes_values() && !arg.get_possible_values().is_empty();
        arg.ignore_case(is_choice)
    });
    command.mut_subcommands(in_any_case)
}

/// Rewrites the value of each flag that takes a list to `a,b`: from `"a, b"`, from `"a b"`, and from
/// the two arguments that a shell makes of `a, b`.
pub fn with_plain_lists(
    mut command: &Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> Vec<OsString> {
    let mut arguments = arguments.into_iter().peekable();
    let mut plain = Vec::from_iter(arguments.next());
    while let Some(argument) = arguments.next_if(|argument| argument != "--") {
        command = command.find_subcommand(&argument).unwrap_or(command);
        let text = argument.to_str().unwrap_or_default();
        let (flag, attached) =
            text.split_once('=').map_or((text, None), |(flag, list)| (flag, Some(list)));
        let mut next_value = || {
            let is_value =
                |next: &OsString| next.to_str().is_some_and(|text| !text.starts_with('-'));
            arguments.next_if(is_value)?.into_string().ok()
        };
        let list =
            takes_list(command, flag).then(|| attached.map(str::to_owned).or_else(&mut next_value));
        let Some(mut list) = list.flatten() else {
            plain.push(argument);
            continue;
        };
        while let Some(more) = list.ends_with(',').then(&mut next_value).flatten() {
            list += &more;
        }
        plain.push(format!("{flag}={}", items(&list).join(",")).into());
    }
    plain.extend(arguments);
    plain
}

fn takes_list(command: &Command, flag: &str) -> bool {
    let Some(name) = flag.strip_prefix("--") else { return false };
    command
        .get_arguments()
        .any(|arg| arg.get_long() == Some(name) && arg.get_value_delimiter() == Some(','))
}

fn items(list: &str) -> Vec<String> {
    let mut items = Vec::<String>::new();
    for part in list.split(',') {
        for (position, word) in part.split_whitespace().enumerate() {
            match items.last_mut() {
                // As in `slots = 5 %`.
                Some(item)
                    if position > 0 && (item.ends_with('=') || word.starts_with(['=', '%'])) =>
                {
                    *item += word
                }
                _ => items.push(word.to_owned()),
            }
        }
    }
    items
}

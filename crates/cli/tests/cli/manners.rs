//! What any command owes a terminal, a pipe and a newcomer.

use std::io;

use crate::support::{Folder, Run, command, ebpf_opt, fixture};

const HOSTILE: &str = "=a|b`c\"d,\x1b[2J\u{9b}\u{202e}\n<img src=x>@e\\";

fn commands() -> Vec<String> {
    let help = ebpf_opt(["--help"]).exits(0).stdout;
    let listed =
        help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let name = |line: &str| Some(line.strip_prefix("  ")?.trim_end().split_once(' ')?.0.to_owned());
    listed.filter_map(name).filter(|name| !["", "help"].contains(&&**name)).collect()
}

#[test]
fn version() {
    assert_eq!(
        ebpf_opt(["--version"]).exits(0).stdout,
        format!("ebpf-opt {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn every_command_has_examples_that_can_be_pasted() {
    for name in commands() {
        let help = ebpf_opt([&name, "--help"]).exits(0).prints(&["Examples:\n"]).stdout;
        let examples = help.split("Examples:\n").nth(1).unwrap().split("\n\n").next().unwrap();
        assert!(examples.contains(&format!("ebpf-opt {name}")), "{examples}");
        // The rest of a line that was too long, and was wrapped, names no command.
        let commands = examples.replace("\\\n", "");
        assert!(commands.lines().all(|line| line.contains("ebpf-opt ")), "{examples}");
    }
}

#[test]
fn every_command_has_completions_and_a_manual_page() {
    let folder = Folder::new();
    folder.run("man --out-dir .").exits(0);
    let scripts =
        ["bash", "zsh", "fish"].map(|shell| ebpf_opt(["completions", shell]).exits(0).stdout);
    assert!(commands().len() > 10);
    for name in commands() {
        assert!(scripts.iter().all(|script| script.contains(&name)));
        assert!(folder.path(&format!("ebpf-opt-{name}.1")).exists());
    }
    folder.run("man").exits(0).prints(&[".TH ebpf-opt 1"]);
    let complete = r#"source <("$0" completions bash); COMP_WORDS=(ebpf-opt optimize --str) COMP_CWORD=2
        $(complete -p ebpf-opt | grep -o '_ebpf[a-z_-]*') ebpf-opt --str optimize; echo "${COMPREPLY[@]}""#;
    assert_eq!(folder.shell(complete).exits(0).stdout, "--strict-alignment\n");
}

#[test]
fn colour_is_for_terminals_without_no_color() {
    let folder = Folder::with(&["packed.o"]);
    let is_coloured = |script: &str| {
        folder
            .shell(&format!("unset NO_COLOR CLICOLOR CLICOLOR_FORCE; {script}"))
            .exits(0)
            .stdout
            .contains('\x1b')
    };
    let on_terminal = r#"TERM=xterm script -qec "'$0' stats packed.o" /dev/null"#;
    assert!(is_coloured(on_terminal));
    assert!(!is_coloured(&format!("NO_COLOR=1 {on_terminal}")));
    assert!(!is_coloured(r#"TERM=xterm "$0" stats packed.o"#));
}

#[test]
fn a_closed_pipe_is_quiet_and_does_not_hide_a_failure() {
    let folder = Folder::with(&["packed.o"]);
    let closed = |line: &str| {
        let (_, writer) = io::pipe().unwrap();
        Run::of(command().args(line.split(' ')).current_dir(folder.root()).stdout(writer))
    };
    for line in [
        "dump packed.o",
        "stats packed.o --format json",
        "optimize packed.o -o out.o",
        "completions bash",
        "man",
        "--help",
    ] {
        assert_eq!(closed(line).exits(0).stderr, "", "{line}");
    }
    closed("check packed.o --baseline base.json --update --budget slots=1").exits(1);
}

#[test]
fn names_stay_text() {
    let folder = Folder::with(&["packed.o"]);
    folder.edit("packed.o", |object| {
        let symbol = object.symbol_named("reflect").unwrap();
        object.symbols[symbol].name = HOSTILE.to_owned();
    });
    let run = |line: &str| {
        let run = Run::of(command().args(line.split(' ')).current_dir(folder.root()));
        for text in [&run.stdout, &run.stderr] {
            assert!(
                !text.contains(['\x1b', '\u{9b}', '\u{202e}']) && !text.contains("\n<img"),
                "{line}: {text}"
            );
        }
        run
    };
    let against_other = format!("diff {} packed.o", fixture("gcc.o"));
    for line in
        ["dump packed.o", "dump packed.o:none", "optimize packed.o -o out.o", &against_other]
    {
        assert!(format!("{:?}", run(line)).contains("[2J"), "{line}");
    }
    run("dump packed.o --dot").prints(&[r#"label="=a|b`c\"d,\\u{1b}[2J"#, r#"@e\\";"#]);
    assert_eq!(
        run("stats packed.o --format json").json()["objects"][0]["programs"][0]["name"],
        HOSTILE
    );
    run("stats packed.o --format csv").prints(&[r#"packed.o,"'=a|b`c""d,\u{1b}[2J"#]);
    let check = "check packed.o --baseline base.json --update --budget slots=1 --format markdown";
    for markdown in [run("stats packed.o --format markdown"), run(check)].map(|run| run.stdout) {
        assert!(
            markdown.contains("<code>&#61;a&#124;b&#96;c")
                && !markdown.contains("<img")
                && !markdown.contains('@')
        );
    }
    run("check packed.o --baseline base.json").exits(0).prints(&["1 unchanged"]);
}

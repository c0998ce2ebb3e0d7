use std::time::Duration;

use ebpf_opt_verify::testing::stock_kernels;
use ebpf_opt_verify::{Error, Guest, GuestCommand};

#[test]
fn a_command_gets_its_words_and_no_network() {
    let Some(image) = stock_kernels().pop() else { return };
    let script = r#"echo "$0" "$GREETING"; echo /sys/class/net/* >&2; exit 7"#;
    let command =
        GuestCommand::new("sh").args(["-c", script, "it's $HOME"]).env("GREETING", "a 'b'");
    let mut lines = Vec::new();
    let ended = Guest::new(image).run(&command, |line| lines.push(line.to_owned())).unwrap();
    assert_eq!(lines, ["it's $HOME a 'b'", "/sys/class/net/lo"]);
    assert_eq!(ended.status, 7);
}

#[test]
fn a_silent_guest_is_stopped() {
    let Some(image) = stock_kernels().pop() else { return };
    let command = GuestCommand::new("sleep").args(["600"]);
    let ended = Guest::new(image).timeout(Duration::from_millis(300)).run(&command, |_| {});
    assert!(matches!(ended, Err(Error::GuestTimeout { .. })), "{ended:?}");
}

#[test]
fn a_file_that_is_no_kernel_is_refused_before_booting() {
    for path in [std::env::current_exe().unwrap(), "/no/such/vmlinuz".into()] {
        let ended = Guest::new(&path).run(&GuestCommand::new("true"), |_| {});
        assert!(matches!(ended, Err(Error::Image { .. })), "{ended:?}");
    }
}

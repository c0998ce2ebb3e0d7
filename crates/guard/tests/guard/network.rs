//! Two namespaces of our own, joined by a veth pair. The benchmark uses this file too.

use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use ebpf_opt_verify::isolated;

/// The server's end of the pair.
pub const INTERFACE: &str = "server";
pub const SERVER: &str = "10.0.0.1:11211";

/// Runs a command in the calling thread's namespace, and returns what it prints.
pub fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().expect(line);
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{line}: {text}");
    text
}

fn thread_id() -> String {
    fs::read_link("/proc/thread-self").unwrap().file_name().unwrap().to_string_lossy().into_owned()
}

/// Lets this thread, and what it starts, use every processor. A new namespace holds it to one.
pub fn spread(processors: usize) {
    confine(&format!("0-{}", processors - 1));
}

pub fn confine(processors: &str) {
    run(&format!("taskset -c -p {processors} {}", thread_id()));
}

/// Runs `serve` in the server's namespace, and then `ask` in the client's while what `serve` returned lives.
pub fn with_pair<S, T: Send>(
    serve: impl FnOnce() -> S + Send,
    ask: impl FnOnce() -> T + Send,
) -> T {
    let ((to_server, from_client), (to_client, from_server)) = (mpsc::channel(), mpsc::channel());
    let server = move || {
        let client: String = from_client.recv().unwrap();
        run(&format!("ip link add name {INTERFACE} type veth peer name client netns {client}"));
        run(&format!("ip address add 10.0.0.1/24 dev {INTERFACE}"));
        run(&format!("ip link set dev {INTERFACE} up"));
        let _serving = serve();
        to_client.send(()).unwrap();
        // This ends when the client does, however that comes about.
        _ = from_client.recv();
    };
    let client = move || {
        to_server.send(thread_id()).unwrap();
        from_server.recv().expect("the server starts");
        run("ip address add 10.0.0.2/24 dev client");
        run("ip link set dev client up");
        ask()
    };
    thread::scope(|scope| {
        scope.spawn(|| isolated(server).unwrap());
        isolated(client).unwrap()
    })
}

/// The report of memcaslap on nine gets to each set, with keys and values of 32 bytes.
pub fn memcaslap(flags: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "key\n32 32 1\nvalue\n32 32 1\ncmd\n0 0.1\n1 0.9\n").unwrap();
    run(&format!("timeout 60 memcaslap -s {SERVER} -F {} {flags}", file.path().display()))
}

/// One of the counts in memcaslap's report.
pub fn count(report: &str, name: &str) -> u64 {
    let value =
        report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok());
    value.unwrap_or_else(|| panic!("no {name} in:\n{report}"))
}

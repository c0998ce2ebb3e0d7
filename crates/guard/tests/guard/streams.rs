//! What the tests of the two TCP servers share.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, thread};

use ebpf_opt_verify::{isolated, testing};
use fastrand::Rng;

use crate::network::{run, spread};
use crate::servers::{Server, build, connect};
use crate::support::{PREPARED, guarded, prepared};

pub const LOOPBACK: &str = "127.0.0.1";

/// Guarding a server takes seconds, so all tests share the result.
pub fn guarded_server(name: &str) -> Vec<u8> {
    static ONCE: [OnceLock<Vec<u8>>; 2] = [const { OnceLock::new() }; 2];
    let guard = || prepared(name).unwrap_or_else(|| guarded(name).bytes);
    ONCE[usize::from(name == "redis")].get_or_init(guard).clone()
}

/// The folder with the example's loader and guarded object.
pub fn built(name: &str) -> PathBuf {
    static ONCE: [OnceLock<()>; 2] = [const { OnceLock::new() }; 2];
    if let Some(folder) = env::var_os(PREPARED) {
        return folder.into();
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("servers");
    ONCE[usize::from(name == "redis")].get_or_init(|| {
        let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        fs::create_dir_all(&folder).unwrap();
        build(&repository, name, &guarded_server(name), "-O0", &folder);
    });
    folder
}

/// Runs `test` in a new namespace in which the example listens, and checks that it survives.
pub fn with_example(name: &str, test: impl FnOnce(&Server) + Send) {
    let (folder, processors) = (built(name), thread::available_parallelism().unwrap().get());
    let work = || {
        spread(processors);
        let mut server = Server::example(&folder, name, LOOPBACK, 7001, &[]);
        test(&server);
        assert!(server.is_running());
    };
    isolated(work).unwrap();
}

/// A count of rounds, which an emulated machine gets fewer of.
pub fn scaled(rounds: usize) -> usize {
    if testing::in_guest() { rounds.div_ceil(5) } else { rounds }
}

pub fn open(server: &Server) -> TcpStream {
    connect(server.host, server.port)
}

/// Runs `work` while the loader is stopped, so that only the kernel can answer.
pub fn without_user_space(server: &Server, work: impl FnOnce()) {
    let is_in = |state| {
        fs::read_to_string(format!("/proc/{}/stat", server.process.id())).unwrap().contains(state)
    };
    // Asleep, it holds no lock and has given its connections back.
    while !is_in(") S ") {
        thread::yield_now();
    }
    run(&format!("kill -STOP {}", server.process.id()));
    while !is_in(") T ") {
        thread::yield_now();
    }
    work();
    run(&format!("kill -CONT {}", server.process.id()));
}

/// Sends the bytes whole, or cut at random into a few segments or into many.
pub fn send_in_pieces(mut stream: &TcpStream, mut bytes: &[u8], random: &mut Rng) {
    let longest = bytes.len().div_ceil(random.choice([1, 1, 2, 5, 40]).unwrap()) * 2;
    while !bytes.is_empty() {
        let piece = bytes.split_off(..random.usize(1..=longest).min(bytes.len())).unwrap();
        stream.write_all(piece).unwrap();
    }
}

#[track_caller]
pub fn expect(mut stream: &TcpStream, expected: &[u8]) {
    let mut found = vec![0; expected.len()];
    stream.read_exact(&mut found).unwrap();
    assert!(found == expected, "{} is not {}", shown(&found), shown(expected));
}

/// All that the server sends until it closes the connection.
pub fn rest(mut stream: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Sends the bytes as a client's last, and returns all replies.
pub fn finish(mut stream: &TcpStream, bytes: &[u8]) -> Vec<u8> {
    stream.write_all(bytes).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    rest(stream)
}

pub fn shown(bytes: &[u8]) -> String {
    bytes[..bytes.len().min(400)].escape_ascii().to_string()
}

#[test]
#[ignore = "takes minutes under emulation"]
fn servers_work_on_stock_kernels() {
    let [folder, _] = ["redis", "memcached"].map(built);
    let tools = "ip taskset kill timeout redis-server redis-cli redis-benchmark memcached";
    for series in ["6.12", "6.18"] {
        testing::on_stock_kernel(series, &["::tcp_"], |command| {
            let command = tools.split(' ').fold(command, |command, tool| command.tool(tool));
            // memcached looks up its user.
            let command = command.share("/etc/passwd");
            command.share(&folder).tool(folder.join("redis")).env(PREPARED, &folder)
        });
    }
}

//! Building and starting the examples' TCP servers and their rivals. The benchmark uses this file too.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::network::run;

/// Long enough for an emulated machine to verify a program.
pub const PATIENCE: Duration = Duration::from_secs(280);

/// Writes the example's guarded object and its loader into `folder`, as `NAME.o` and `NAME`.
pub fn build(repository: &Path, name: &str, guarded: &[u8], optimization: &str, folder: &Path) {
    let examples = repository.join("examples/guard");
    let files = fs::read_dir(examples.join(name)).unwrap().map(|entry| entry.unwrap().path());
    let status = Command::new("cc")
        .args([optimization, "-Wall", "-Werror", "-I"])
        .args([repository.join("include"), examples.join("tcp/server.c")])
        .args(files.filter(|file| file.extension().is_some_and(|it| it == "c")))
        .args([PathBuf::from("-lbpf"), "-o".into(), folder.join(name)])
        .status();
    assert!(status.expect("cc runs").success(), "the loader needs libbpf-dev");
    fs::write(folder.join(name).with_extension("o"), guarded).unwrap();
}

/// A process that listens in the calling thread's namespace, and ends with this value.
pub struct Server {
    pub process: Child,
    pub host: &'static str,
    pub port: u16,
}

impl Server {
    /// An example that [`build`] has put into `folder`.
    pub fn example(
        folder: &Path,
        name: &str,
        host: &'static str,
        port: u16,
        flags: &[&str],
    ) -> Self {
        let mut command = Command::new(folder.join(name));
        command.arg(folder.join(name).with_extension("o")).args([host, &port.to_string()]);
        Server::start(command.args(flags), host, port)
    }

    pub fn redis(host: &'static str, port: u16) -> Self {
        let mut command = Command::new("redis-server");
        command.args(["--bind", host, "--port", &port.to_string()]);
        Server::start(command.args(["--save", "", "--protected-mode", "no"]), host, port)
    }

    pub fn memcached(host: &'static str, port: u16, threads: usize) -> Self {
        let flags = format!("-u root -l {host} -p {port} -U {port} -t {threads}");
        Server::start(Command::new("memcached").args(flags.split(' ')), host, port)
    }

    fn start(command: &mut Command, host: &'static str, port: u16) -> Self {
        run("ip link set dev lo up");
        let process = command.stdout(Stdio::null()).spawn();
        let process = process.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (mut server, start) = (Server { process, host, port }, Instant::now());
        while TcpStream::connect((server.host, server.port)).is_err() {
            assert!(
                server.is_running() && start.elapsed() < PATIENCE,
                "{command:?} does not listen"
            );
            thread::sleep(Duration::from_millis(10));
        }
        server
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// A connection that sends each write at once, and does not wait for ever.
pub fn connect(host: &str, port: u16) -> TcpStream {
    let stream = TcpStream::connect((host, port)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// A request in Redis's protocol.
pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut request = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        request.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
    }
    request
}

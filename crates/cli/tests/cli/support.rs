//! Running the command, and making inputs for it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ebpf_ir::Object;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_ebpf-opt");

/// The path of a file in `fixtures/`.
pub fn fixture(name: &str) -> String {
    format!("{}/../../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs the command.
pub fn ebpf_opt(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Run {
    Run::of(command().args(arguments))
}

/// The command, in an environment that does not ask for colour.
pub fn command() -> Command {
    let mut command = Command::new(BINARY);
    command.env_remove("CLICOLOR_FORCE").env_remove("NO_COLOR");
    command
}

/// How a command ended.
#[derive(Debug)]
pub struct Run {
    /// `None` after a signal.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Run {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Run {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Standard output has all of these.
    #[track_caller]
    pub fn prints(self, parts: &[&str]) -> Run {
        for part in parts {
            assert!(self.stdout.contains(part), "no {part:?} in:\n{}", self.stdout);
        }
        self
    }

    /// Standard error has all of these.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Run {
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in:\n{}", self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// A working folder that goes when the test ends.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    /// One that holds copies of these fixtures, under their file names.
    pub fn with(fixtures: &[&str]) -> Folder {
        let folder = Folder::new();
        for name in fixtures {
            folder.copy(name, name.rsplit('/').next().unwrap());
        }
        folder
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Runs the command here. `line` is split at spaces.
    pub fn run(&self, line: &str) -> Run {
        Run::of(command().args(line.split(' ')).current_dir(self.root()))
    }

    /// Runs a script here, in which `$0` is the command.
    pub fn shell(&self, script: &str) -> Run {
        Run::of(Command::new("bash").args(["-c", script, BINARY]).current_dir(self.root()))
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn copy(&self, fixture_name: &str, name: &str) {
        self.write(name, fs::read(fixture(fixture_name)).unwrap());
    }

    /// Changes an object here.
    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Object)) {
        let mut object = Object::read(&self.read(name)).unwrap();
        edit(&mut object);
        self.write(name, object.write().unwrap());
    }

    /// The names in it, sorted.
    pub fn names(&self) -> Vec<String> {
        let name = |entry: std::io::Result<fs::DirEntry>| {
            entry.unwrap().file_name().into_string().unwrap()
        };
        let mut names: Vec<_> = fs::read_dir(self.root()).unwrap().map(name).collect();
        names.sort();
        names
    }
}

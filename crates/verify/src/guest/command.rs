//! A command to run in a guest, and the files that it needs there.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, io, path};

use super::archive::Archive;
use crate::Error;

/// The start of the console line on which the guest gives the command's exit status.
pub(super) const STATUS_LABEL: &str = "guest command exited with ";
/// The host's own tools set the guest up, so that nothing but QEMU has to be installed.
const TOOLS: [&str; 5] = ["sh", "mount", "stty", "cat", "uname"];

const SETUP: &str = r#"
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t bpf bpf /sys/fs/bpf
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tracefs tracefs /sys/kernel/tracing
[ -e /proc/config.gz ] || [ ! -e /boot/config ] || cat /boot/config >"/boot/config-$(uname -r)"
stty -F /dev/ttyS1 raw -echo
ulimit -n 65536
"#;

/// A program of the host to run as root in a [`Guest`](crate::Guest).
///
/// It starts in an empty copy of the current folder, with no input. Nothing is copied back.
#[derive(Clone, Debug)]
pub struct GuestCommand {
    program: PathBuf,
    arguments: Vec<OsString>,
    environment: Vec<OsString>,
    tools: Vec<PathBuf>,
    shared: Vec<PathBuf>,
    pub(super) files: Vec<(PathBuf, Vec<u8>)>,
}

impl GuestCommand {
    /// Runs `program`, a path or a name on `PATH`. Its shared libraries come along.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            tools: TOOLS.map(PathBuf::from).to_vec(),
            shared: Vec::new(),
            files: Vec::new(),
        }
    }

    /// Adds arguments.
    #[must_use]
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable. None is inherited.
    #[must_use]
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push([OsStr::new(name), value.as_ref()].join(OsStr::new("=")));
        self
    }

    /// Copies a file or folder to the same path in the guest.
    #[must_use]
    pub fn share(mut self, path: impl Into<PathBuf>) -> Self {
        self.shared.push(path.into());
        self
    }

    /// Brings another program along: a name to the guest's `PATH`, a path to the same path.
    #[must_use]
    pub fn tool(mut self, program: impl Into<PathBuf>) -> Self {
        self.tools.push(program.into());
        self
    }

    /// The initramfs and its size. `config` is the kernel's configuration, which libbpf may read.
    pub(super) fn pack(&self, config: Option<&[u8]>) -> Result<(File, usize), Error> {
        let packing = || Error::during("pack the guest's files");
        let copying = |path: &Path| Error::during(format!("copy {} to the guest", path.display()));
        let mut archive = Archive::new().map_err(packing())?;
        let mut libraries = BTreeSet::new();
        for program in self.tools.iter().chain([&self.program]) {
            libraries.extend(install(&mut archive, program).map_err(copying(program))?);
        }
        for shared in &self.shared {
            path::absolute(shared)
                .and_then(|path| archive.mirror(&path))
                .map_err(copying(shared))?;
        }
        let finish = || {
            let folder = env::current_dir()?;
            for path in [
                Path::new("/dev"),
                Path::new("/proc"),
                Path::new("/sys"),
                Path::new("/tmp"),
                &folder,
            ] {
                archive.add_directory(path)?;
            }
            for (path, contents) in &self.files {
                archive.add_file(path, contents)?;
            }
            // To libbpf, an empty file would say that every option is off.
            if let Some(config) = config {
                archive.add_file(Path::new("/boot/config"), config)?;
            }
            archive.add_file(Path::new("/init"), &self.script(&folder))?;
            // The loader finds libraries without the host's cache only if it is told where.
            let search_path = env::join_paths(libraries).map_err(io::Error::other)?;
            archive.add_file(Path::new("/libraries"), &[search_path.as_bytes(), b"\n"].concat())?;
            archive.finish()
        };
        finish().map_err(packing())
    }

    fn script(&self, folder: &Path) -> Vec<u8> {
        let mut script = b"#!/bin/sh\nread -r LD_LIBRARY_PATH </libraries\n".to_vec();
        script.extend(b"export PATH=/bin HOME=/tmp LD_LIBRARY_PATH\n");
        script.extend(SETUP.bytes());
        script.extend([b"cd ", &*quote(folder.as_os_str()), b"\n"].concat());
        for variable in &self.environment {
            script.extend([b"export ", &*quote(variable), b"\n"].concat());
        }
        script.extend(quote(self.program.as_os_str()));
        for argument in &self.arguments {
            script.extend([b" ", &*quote(argument)].concat());
        }
        // Setting a terminal's mode waits until its output is sent. When init then ends, the
        // kernel panics and QEMU exits.
        let ending = format!(
            " </dev/null >/dev/ttyS1 2>&1\nstatus=$?\nstty -F /dev/ttyS1 raw\n\
             echo \"{STATUS_LABEL}$status\" >/dev/ttyS0\nstty -F /dev/ttyS0 raw\n"
        );
        script.extend(ending.bytes());
        script
    }
}

/// Copies a program with its libraries, and returns the libraries' folders.
fn install(archive: &mut Archive, program: &Path) -> io::Result<Vec<PathBuf>> {
    let (source, target) = if program.as_os_str().as_bytes().contains(&b'/') {
        (program.to_owned(), path::absolute(program)?)
    } else {
        let missing = || io::Error::new(io::ErrorKind::NotFound, "it is not on PATH");
        (find_on_path(program).ok_or_else(missing)?, Path::new("/bin").join(program))
    };
    archive.add_file(&target, &std::fs::read(&source)?)?;
    archive.mirror_libraries(&source)
}

pub(super) fn find_on_path(program: impl AsRef<Path>) -> Option<PathBuf> {
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders).map(|folder| folder.join(&program)).find(|path| path.is_file())
}

fn quote(word: &OsStr) -> Vec<u8> {
    let pieces: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &*pieces.join(&br"'\''"[..]), b"'"].concat()
}

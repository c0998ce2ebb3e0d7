//! Booting another kernel in QEMU, with no network, no disk and no privilege.

mod agent;
mod archive;
mod command;
mod config;
mod mailbox;
mod watch;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub use self::agent::{Session, serve_guest};
pub use self::command::GuestCommand;
use self::command::{STATUS_LABEL, find_on_path};
use self::config::BOOT_MAGIC;
use self::mailbox::Mailbox;
pub use self::watch::{Seen, Watch, Watched};
use crate::Error;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// QEMU only takes from the host what the guest touches.
const BASE_MEMORY_MIB: usize = 2048;
const CONSOLE_LINES: usize = 12;
/// Feature 141 is `cmpxchg16b`. After one, QEMU 7.2 can fill the flags with an address, and Linux panics.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 cryptomgr.notests no_timer_check clearcpuid=141";

/// An x86-64 kernel image, and how to boot it.
#[derive(Clone, Debug)]
pub struct Guest {
    image: PathBuf,
    kvm: bool,
    timeout: Duration,
}

/// How a command ended in a guest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GuestOutput {
    /// Its exit status, as a shell reports it.
    pub status: i32,
    /// Its standard output and error, merged.
    pub output: String,
}

impl Guest {
    /// Boots `image` under software emulation.
    ///
    /// The values of `CONFIG_*` externs come from the kernel itself if it has `/proc/config.gz`,
    /// and otherwise from the file that goes with the image, such as `config-X` beside `vmlinuz-X`.
    pub fn new(image: impl Into<PathBuf>) -> Self {
        Self { image: image.into(), kvm: false, timeout: DEFAULT_TIMEOUT }
    }

    /// Uses KVM, which is much faster and needs access to `/dev/kvm`.
    #[must_use]
    pub fn kvm(self, kvm: bool) -> Self {
        Self { kvm, ..self }
    }

    /// How long the guest may be silent before it counts as hung. The default is five minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The kernel image.
    pub fn image(&self) -> &Path {
        &self.image
    }

    /// Boots, runs `command` and shuts down. `on_line` hears each line of output as it comes.
    pub fn run(
        &self,
        command: &GuestCommand,
        mut on_line: impl FnMut(&str),
    ) -> Result<GuestOutput, Error> {
        let mut running = self.boot(command, None)?;
        let heard = running.listen(&mut |line| {
            on_line(line);
            ControlFlow::Continue(())
        });
        running.end(heard)
    }

    fn boot(&self, command: &GuestCommand, mailbox: Option<Mailbox>) -> Result<Running, Error> {
        self.check_image()?;
        let qemu = find_on_path("qemu-system-x86_64").ok_or(Error::NoQemu)?;
        let (archive, size) = command.pack(config::find(&self.image).as_deref())?;
        let console = tempfile::tempfile().map_err(Error::during("create a temporary file"))?;
        let qemu = (self.start(&qemu, archive, size, &console, mailbox.as_ref()))
            .map_err(Error::during("start QEMU"))?;
        Ok(Running { qemu, console, mailbox, timeout: self.timeout, output: Vec::new() })
    }

    /// Refuses a file that is missing or is no kernel, without booting it.
    pub fn check_image(&self) -> Result<(), Error> {
        let refuse = |reason: String| Error::Image { path: self.image.clone(), reason };
        if !cfg!(target_arch = "x86_64") {
            return Err(refuse("kernel images can only be booted on an x86-64 machine".to_owned()));
        }
        let mut start = Vec::new();
        File::open(&self.image)
            .and_then(|file| file.take(BOOT_MAGIC.end as u64).read_to_end(&mut start))
            .map_err(|error| refuse(error.to_string()))?;
        let is_vmlinux =
            start.starts_with(&object::elf::ELFMAG) && start.get(16..20) == Some(&[2, 0, 62, 0]);
        if is_vmlinux || start.get(BOOT_MAGIC) == Some(b"HdrS") {
            return Ok(());
        }
        Err(refuse("not an x86-64 kernel image: give a file such as /boot/vmlinuz-*".to_owned()))
    }

    /// QEMU reads the files from its standard input, and writes the command's output to its
    /// standard output and the kernel's to its standard error. So none of them needs a name.
    fn start(
        &self,
        qemu: &Path,
        archive: File,
        archive_size: usize,
        console: &File,
        mailbox: Option<&Mailbox>,
    ) -> io::Result<Qemu> {
        // The guest holds the archive and its unpacked files, which may fill half of memory.
        let memory = BASE_MEMORY_MIB + 3 * (archive_size >> 20);
        let mut qemu = Command::new(qemu);
        qemu.args(["-accel", if self.kvm { "kvm" } else { "tcg" }, "-cpu", "max"])
            .args(["-m", &memory.to_string(), "-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-no-reboot", "-initrd", "/dev/stdin", "-append", KERNEL_ARGUMENTS])
            .args(["-chardev", "file,id=console,path=/dev/stderr,append=on"])
            .args(["-serial", "chardev:console", "-serial", "file:/dev/stdout", "-kernel"])
            .arg(&self.image)
            .args(mailbox.into_iter().flat_map(Mailbox::qemu_arguments))
            .stdin(archive)
            .stdout(Stdio::piped())
            .stderr(console.try_clone()?);
        let inherited = mailbox.map(Mailbox::descriptor);
        // SAFETY: the hook only makes system calls, which are safe between fork and exec.
        unsafe {
            qemu.pre_exec(move || {
                // Even if this process is killed, QEMU must not live on.
                let has_failed = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) != 0
                    || inherited.is_some_and(|fd| libc::fcntl(fd, libc::F_SETFD, 0) != 0);
                if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
            });
        }
        qemu.spawn().map(Qemu)
    }
}

/// A running QEMU, which ends when this is dropped.
#[derive(Debug)]
struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A guest that has been started.
#[derive(Debug)]
struct Running {
    qemu: Qemu,
    console: File,
    mailbox: Option<Mailbox>,
    timeout: Duration,
    /// What its command has written since it was last listened to.
    output: Vec<u8>,
}

impl Running {
    /// Reads until the output ends, or until `on_line` breaks off at a line after which it is silent.
    fn listen(
        &mut self,
        on_line: &mut dyn FnMut(&str) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let (pipe, output) = (self.qemu.0.stdout.as_mut().expect("piped"), &mut self.output);
        let (mut buffer, mut reported) = ([0; 4096], 0);
        output.clear();
        loop {
            let mut wanted =
                libc::pollfd { fd: pipe.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            let patience = self.timeout.as_millis().try_into().unwrap_or(-1);
            // SAFETY: there is one entry, and it lives through the call.
            let read = match unsafe { libc::poll(&mut wanted, 1, patience) } {
                0 => Err(io::ErrorKind::TimedOut.into()),
                1 => pipe.read(&mut buffer),
                _ => Err(io::Error::last_os_error()),
            };
            let size = match read {
                Ok(0) => return Ok(ControlFlow::Continue(())),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read?,
            };
            for &byte in &buffer[..size] {
                output.push(byte);
                if byte == b'\n' {
                    if on_line(String::from_utf8_lossy(&output[reported..]).trim_end()).is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                    reported = output.len();
                }
            }
        }
    }

    /// Stops the guest, and says how its command ended. `heard` is how listening did.
    fn end(self, heard: io::Result<ControlFlow<()>>) -> Result<GuestOutput, Error> {
        let Self { qemu, mut console, timeout, output, .. } = self;
        drop(qemu);
        let mut bytes = Vec::new();
        console
            .rewind()
            .and_then(|()| console.read_to_end(&mut bytes))
            .map_err(Error::during("read the console"))?;
        let console = String::from_utf8_lossy(&bytes);
        let status =
            console.lines().find_map(|line| line.split_once(STATUS_LABEL)?.1.trim().parse().ok());
        match (heard, status) {
            (Ok(_), Some(status)) => {
                Ok(GuestOutput { status, output: String::from_utf8_lossy(&output).into_owned() })
            }
            (Ok(_), None) => Err(Error::GuestStopped(last_words(&console))),
            (Err(error), _) if error.kind() == io::ErrorKind::TimedOut => {
                Err(Error::GuestTimeout { limit: timeout, console: last_words(&console) })
            }
            (Err(error), _) => Err(Error::during("read from QEMU")(error)),
        }
    }
}

/// The end of the console, up to the line that announces a panic: its dump says little.
fn last_words(console: &str) -> String {
    let lines: Vec<_> = console.lines().collect();
    let end = lines
        .iter()
        .position(|line| line.contains("Kernel panic"))
        .map_or(lines.len(), |line| line + 1);
    lines[end.saturating_sub(CONSOLE_LINES)..end].join("\n")
}

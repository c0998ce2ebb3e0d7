use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use ebpf_opt::seccomp;

use super::stack::blame;
use crate::failure::{Failure, Outcome};
use crate::files::Input;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp exec fused.bpf -- redis-server /etc/redis/redis.conf

The command takes the place of ebpf-opt, so it keeps the process id and gives the exit status.";

/// Install a filter, and run a command under it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The filter, which must allow execve
    filter: PathBuf,
    /// Have the kernel audit the calls that it denies (SECCOMP_FILTER_FLAG_LOG)
    #[arg(long)]
    log: bool,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    if args.filter.is_dir() {
        return Err(Failure::in_file(
            &args.filter,
            "a folder; make one filter of it with `seccomp fuse`",
        ));
    }
    let inputs = [Input::read(&args.filter)?];
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    sigpipe::pass_on(&mut command);
    seccomp::confine(&mut command, &inputs[0].bytes, args.log).map_err(blame(&inputs))?;
    let error = command.exec();
    Err(Failure::in_file(
        args.command[0].as_ref(),
        format_args!("cannot run it under the filter: {error}"),
    ))
}

/// systemd starts services with `SIGPIPE` ignored, and they may rely on it. Rust ignores the signal
/// before `main` and restores its default for a command, so what was inherited must be seen earlier.
#[allow(unsafe_code, reason = "the standard library hides the inherited disposition")]
mod sigpipe {
    use std::os::unix::process::CommandExt;
    use std::process::Command;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

    #[used]
    #[unsafe(link_section = ".init_array")]
    static BEFORE_MAIN: extern "C" fn() = remember;

    extern "C" fn remember() {
        // SAFETY: it installs no handler, and the runtime is about to do the same.
        INHERITED.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Relaxed);
    }

    pub fn pass_on(command: &mut Command) {
        // SAFETY: `signal` may be called there, and a new process inherits no handler to restore.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, INHERITED.load(Relaxed));
                Ok(())
            })
        };
    }
}

//! The running kernel as the judge, in child processes.
//!
//! Each child first installs a guard that gives every call `TRACE`. With no tracer that is `ENOSYS`,
//! so a call that the filters under test allow is seen, and never runs.
#![allow(unsafe_code, reason = "the children make raw system calls")]

use std::arch::asm;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::{ptr, slice};

use ebpf_opt_seccomp::{Abi, Call, Filter, Raw};
use ebpf_opt_verify::testing;
use fastrand::Rng;

use crate::fixtures::SYSTEMD;
use crate::generate::{self, Style};
use crate::support::*;
use crate::{hard, plain, reading};

/// In the last argument, it marks the child's own calls, which the guard lets through.
const OWN_CALL: u32 = 0x5ec0_c0de;
const NOT_RUN: i64 = i64::MIN;
const KILLED: i64 = i64::MIN + 1;
/// Recent kernels let `uretprobe` and `uprobe` past all filters.
const UNFILTERED: [u32; 2] = [335, 336];

/// `code`, but the child's own calls get past it, so that it can install the next filter.
fn lenient(code: &[Raw]) -> Vec<Raw> {
    [&[ld_arg(5), jump(JEQ, OWN_CALL, 0, 1), ret(ALLOW), op(LD_K, 0)], code].concat()
}

fn install(code: &[Raw]) -> bool {
    let program =
        libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut().cast() };
    let (mode, own) = (libc::SECCOMP_SET_MODE_FILTER as usize, OWN_CALL as usize);
    // SAFETY: the kernel only copies the program.
    unsafe {
        libc::syscall(libc::SYS_seccomp, mode, 0usize, &raw const program, 0usize, 0usize, own) == 0
    }
}

/// Makes a call that the guard stops. One of i386 takes only its first three arguments.
fn make(call: &Call) -> i64 {
    let ([a0, a1, a2, a3, a4, a5], mut result) = (call.args, i64::from(call.number));
    // SAFETY: the call does not run, and every register that the kernel may change is declared.
    unsafe {
        if call.arch == Abi::I386.arch() {
            asm!("xchg {a0}, rbx", "int 0x80", "xchg {a0}, rbx", a0 = inout(reg) a0 => _,
                inout("rax") result, in("rcx") a1, in("rdx") a2, in("rsi") 0, in("rdi") 0,
                out("r8") _, out("r9") _, out("r10") _, out("r11") _);
        } else {
            asm!("syscall", inout("rax") result, in("rdi") a0, in("rsi") a1, in("rdx") a2,
                in("r10") a3, in("r8") a4, in("r9") a5, out("rcx") _, out("r11") _);
        }
    }
    (result as i32).into()
}

/// Runs `work` in a guarded child, and gives the words that it filled and the signal that ended it.
fn in_child(count: usize, work: impl FnOnce(&[AtomicI64])) -> (Vec<i64>, i32) {
    let (guard, bytes) = (lenient(&[ret(TRACE)]), count * size_of::<i64>());
    let (access, sharing) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is fresh and lives until the end. The child neither allocates nor locks.
    unsafe {
        let mapping = libc::mmap(ptr::null_mut(), bytes, access, sharing, -1, 0);
        assert_ne!(mapping, libc::MAP_FAILED);
        let words = slice::from_raw_parts(mapping.cast::<AtomicI64>(), count);
        words.iter().for_each(|word| word.store(NOT_RUN, SeqCst));
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0usize);
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
            if install(&guard) {
                work(words);
            }
            // The filters may deny every way to exit, but not this one.
            asm!("ud2", options(noreturn));
        }
        let mut status = 0;
        assert!(child > 0 && libc::waitpid(child, &raw mut status, 0) == child);
        let filled = words
            .iter()
            .map(|word| word.load(SeqCst))
            .take_while(|&word| word != NOT_RUN)
            .collect();
        libc::munmap(mapping, bytes);
        (filled, libc::WTERMSIG(status))
    }
}

/// What each call returns under a stack, or that it ends the process.
fn observe(stack: &[Vec<Raw>], calls: &[Call]) -> Vec<i64> {
    let mut seen = Vec::new();
    while seen.len() < calls.len() {
        let rest = &calls[seen.len()..];
        let (results, signal) = in_child(1 + rest.len(), |words| {
            if stack.iter().all(|code| install(code)) {
                words[0].store(0, SeqCst);
                rest.iter()
                    .zip(&words[1..])
                    .for_each(|(call, word)| word.store(make(call), SeqCst));
            }
        });
        seen.extend(results.get(1..).unwrap_or_else(|| panic!("not installed: {stack:?}")));
        if seen.len() < calls.len() {
            assert_eq!(signal, libc::SIGSYS, "{}", calls[seen.len()]);
            seen.push(KILLED);
        }
    }
    seen
}

fn expected(stack: &[Vec<Raw>], call: &Call) -> i64 {
    let verdict = plain::verdict(stack, call);
    match verdict & 0xffff_0000 {
        ERRNO => -i64::from((verdict & 0xffff).min(4095)),
        action if action == USER_NOTIF || action.cast_signed() >= TRACE.cast_signed() => {
            -i64::from(libc::ENOSYS)
        }
        _ => KILLED,
    }
}

/// The kernel gives the stack and its fusion what the plain interpreter gives the stack.
#[track_caller]
fn kernel_agrees(stack: &[Vec<Raw>], calls: impl Iterator<Item = Call>) {
    let as_made = |call: Call| match call.arch == Abi::I386.arch() {
        true => Call {
            args: [0, 1, 2, 3, 4, 5]
                .map(|arg| if arg < 3 { call.args[arg] as u32 as u64 } else { 0 }),
            ..call
        },
        false => Call { arch: Abi::X86_64.arch(), ..call },
    };
    // Each kill costs a new child, which installs the whole stack again.
    let mut kills = 0;
    let is_wanted = |call: &Call| {
        let is_killed = expected(stack, call) == KILLED;
        kills += usize::from(is_killed);
        !(UNFILTERED.contains(&call.number)
            || call.args[5] as u32 == OWN_CALL
            || is_killed && kills > effort(8))
    };
    let calls: Vec<_> = calls.map(as_made).filter(is_wanted).collect();
    let wanted: Vec<_> = calls.iter().map(|call| expected(stack, call)).collect();
    let installable: Vec<_> = stack.iter().map(|code| lenient(code)).collect();
    for candidate in [&installable[..], &[fused(stack, 0).0]] {
        for ((call, seen), wanted) in calls.iter().zip(observe(candidate, &calls)).zip(&wanted) {
            assert_eq!(seen, *wanted, "{call} under {candidate:?}");
        }
    }
}

/// An emulated machine does less.
fn effort(count: usize) -> usize {
    if testing::in_guest() { count.div_ceil(8) } else { count }
}

#[test]
fn live_real_stacks() {
    for name in SYSTEMD.into_iter().chain(["podman-tree", "podman-tree+systemd-memcached"]) {
        let stack = fixture(name);
        let abis = [Abi::X86_64, Abi::I386, Abi::X32].into_iter();
        let named = abis.flat_map(|abi| {
            abi.calls().map(move |(number, _)| Call { arch: abi.arch(), number, ..Call::default() })
        });
        kernel_agrees(
            &stack,
            named.chain(generate::calls(&mut Rng::with_seed(0), &stack).take(effort(3000))),
        );
    }
}

#[test]
fn live_random_stacks() {
    for mut rng in (0..effort(100) as u64).map(Rng::with_seed) {
        let stack = generate::stack(&mut rng, Style::Arithmetic);
        // The last argument of an i386 call is in a register that Rust keeps for itself.
        let calls =
            generate::calls(&mut rng, &stack).map(|call| Call { arch: Abi::X86_64.arch(), ..call });
        kernel_agrees(&stack, calls.take(100));
    }
}

#[test]
fn live_long_jumps() {
    let stack = [hard::scattered(1, 700, 700), hard::scattered(2, 300, 3)];
    kernel_agrees(&stack, stack.iter().flatten().map(|insn| call(39, &[insn.k.into()])));
}

#[test]
fn live_kernel_accepts_the_same_filters() {
    let mut rng = Rng::with_seed(0);
    let mut filters: Vec<_> = reading::rejected().into_iter().map(|(code, ..)| code).collect();
    for (code, k) in (0..=0x100).flat_map(|code| [0, 4, 32].map(|k| (code, k))) {
        filters.push(vec![op(ST, 0), op(code, k), ret(ALLOW), ret(ALLOW)]);
    }
    for _ in 0..effort(1000) {
        let mut code = generate::filter(&mut rng, Style::Arithmetic);
        let (from, to) = (rng.usize(..code.len()), rng.usize(..code.len()));
        code[to] = if rng.bool() { code[from] } else { op(LD_M, 15) };
        filters.push(code);
    }
    // A child can hold only so many.
    for batch in filters.chunks(100) {
        let installable: Vec<_> = batch.iter().map(|code| lenient(code)).collect();
        let (accepted, _) = in_child(batch.len(), |words| {
            installable
                .iter()
                .zip(words)
                .for_each(|(code, word)| word.store(install(code).into(), SeqCst));
        });
        assert_eq!(accepted.len(), batch.len());
        for (code, accepted) in installable.iter().zip(accepted) {
            assert_eq!(Filter::new(code).is_ok(), accepted == 1, "{code:?}");
        }
    }
}

#[test]
fn stock_kernels() {
    testing::on_stock_kernels(&["kernel::live_"], |command| command);
}

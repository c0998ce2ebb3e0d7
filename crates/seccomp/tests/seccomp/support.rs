//! Writing filters, and holding a fused one to its stack.

use std::fs;
use std::path::Path;

use ebpf_opt_seccomp::{Abi, Call, Filter, Raw, Report, fuse};
use fastrand::Rng;

use crate::{generate, plain};

pub const KILL_PROCESS: u32 = 0x8000_0000;
pub const KILL_THREAD: u32 = 0;
pub const TRAP: u32 = 0x0003_0000;
pub const ERRNO: u32 = 0x0005_0000;
pub const USER_NOTIF: u32 = 0x7fc0_0000;
pub const TRACE: u32 = 0x7ff0_0000;
pub const LOG: u32 = 0x7ffc_0000;
pub const ALLOW: u32 = 0x7fff_0000;

pub const LD: u16 = 0x20;
pub const LD_K: u16 = 0x00;
pub const LD_M: u16 = 0x60;
pub const LDX_M: u16 = 0x61;
pub const ST: u16 = 0x02;
pub const ADD_X: u16 = 0x0c;
pub const MUL_X: u16 = 0x2c;
pub const DIV_X: u16 = 0x3c;
pub const OR: u16 = 0x44;
pub const AND: u16 = 0x54;
pub const JA: u16 = 0x05;
pub const JEQ: u16 = 0x15;
pub const JEQ_X: u16 = 0x1d;
pub const JGT: u16 = 0x25;
pub const JSET: u16 = 0x45;
pub const TAX: Raw = op(0x07, 0);
pub const RET_A: Raw = op(0x16, 0);
pub const LD_NR: Raw = op(LD, 0);

pub const fn op(code: u16, k: u32) -> Raw {
    jump(code, k, 0, 0)
}

pub const fn jump(code: u16, k: u32, jt: u8, jf: u8) -> Raw {
    Raw { code, jt, jf, k }
}

pub const fn ret(value: u32) -> Raw {
    op(0x06, value)
}

/// Loads the low half of an argument.
pub const fn ld_arg(index: u32) -> Raw {
    op(LD, 16 + 8 * index)
}

/// Runs `body` for one number, and allows all others.
pub fn on_number(number: u32, body: &[Raw]) -> Vec<Raw> {
    [&[LD_NR, jump(JEQ, number, 1, 0), ret(ALLOW)], body].concat()
}

pub fn call(number: u32, args: &[u64]) -> Call {
    let args = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
    Call { arch: Abi::X86_64.arch(), number, instruction_pointer: 0, args }
}

pub fn checked(stack: &[Vec<Raw>]) -> Vec<Filter> {
    stack.iter().map(|code| Filter::new(code).unwrap()).collect()
}

/// The stacks of some folders in `fixtures/seccomp`, joined by `+`.
pub fn fixture(names: &str) -> Vec<Vec<Raw>> {
    // A guest has the fixtures, but not this crate's folder to climb out of.
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let folder = |name| {
        let path = move |index| root.join(format!("fixtures/seccomp/{name}/{index:02}.bpf"));
        assert!(path(0).exists(), "no stack {name}");
        (0..).map_while(move |index| fs::read(path(index)).ok())
    };
    names.split('+').flat_map(folder).map(|bytes| Filter::read(&bytes).unwrap().raw()).collect()
}

/// Fuses a stack, and sees by the plain interpreter that verdicts and the cache are kept.
#[track_caller]
pub fn fused(stack: &[Vec<Raw>], calls: usize) -> (Vec<Raw>, Report) {
    let (filter, report) = fuse(&checked(stack))
        .unwrap_or_else(|error| panic!("{error}: {:.9000}", format!("{stack:?}")));
    let fused = [filter.raw()];
    for call in generate::calls(&mut Rng::with_seed(1), stack).take(calls) {
        assert_eq!(
            plain::verdict(&fused, &call),
            plain::verdict(stack, &call),
            "{call}: {stack:?}"
        );
        assert!(
            plain::is_cached(&fused, &call) || !plain::is_cached(stack, &call),
            "{call}: {stack:?}"
        );
    }
    (filter.raw(), report)
}

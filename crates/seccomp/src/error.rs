//! Why a filter is not read, or a stack not fused.

use crate::limits::{FILE_BYTES, FILTER_INSTRUCTIONS, SCRATCH_WORDS, STACK_INSTRUCTIONS};

/// Why some bytes are not a filter that the kernel would take.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ReadError {
    #[error("empty; a filter has at least one instruction")]
    Empty,
    #[error("larger than {} MiB, which is the limit for a filter's file", FILE_BYTES >> 20)]
    FileSize,
    #[error("an ELF object, not a seccomp filter")]
    Elf,
    #[error(
        "an OCI or Docker seccomp profile in JSON, not a compiled filter. Its runtime compiles it: \
         start a container with the profile, capture the filters of its process, and use those"
    )]
    Profile,
    #[error(
        "JSON, not a compiled filter; have the program that reads it install it, and capture that"
    )]
    Json,
    #[error("a big-endian filter; only those of little-endian machines are supported")]
    BigEndian,
    #[error("{0} bytes, which is not a whole number of 8-byte instructions; is it cut short?")]
    Ragged(usize),
    #[error("not a seccomp filter: it is text, but neither `tcpdump -ddd` output nor base64 ({0})")]
    Base64(String),
    #[error("line {line}: {problem}")]
    Text { line: usize, problem: String },
    #[error("the first line announces {announced} instructions, but {found} follow")]
    Count { announced: u32, found: usize },
    #[error(
        "{0} instructions; the kernel takes at most {FILTER_INSTRUCTIONS} in a filter, and {STACK_INSTRUCTIONS} in all"
    )]
    TooLong(usize),
    #[error("the kernel would reject instruction {index}: {fault}")]
    Rejected { index: usize, fault: Fault },
}

/// What is wrong with one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Fault {
    #[error("seccomp does not accept opcode {:#04x}{}", .0, about_opcode(*.0))]
    Opcode(u16),
    #[error("it loads from offset {0}, which is not a multiple of 4 below 64")]
    Offset(u32),
    #[error("there is no scratch word {0}, only {SCRATCH_WORDS}")]
    Slot(u32),
    #[error("it divides by the constant 0")]
    DivisionByZero,
    #[error("it shifts by {0}, which is more than 31")]
    Shift(u32),
    #[error("it jumps past the end")]
    JumpPastEnd,
    #[error("it is the last, and is not a return")]
    NoReturn,
    #[error("it reads scratch word {0}, which may not have been written")]
    Unwritten(u8),
}

fn about_opcode(code: u16) -> &'static str {
    match code {
        0x28 | 0x30 | 0x40 | 0x48 | 0x50 | 0xb1 => ", a load that only packet filters have",
        0x94 | 0x9c => ", the remainder",
        0x0e => ", which returns X",
        _ => "",
    }
}

/// Why a job on a stack is not done. Filters are counted from 0, oldest first.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("no filter was given")]
    NoFilter,
    #[error("the stack has {0} instructions; the limit is {STACK_INSTRUCTIONS}, as in the kernel")]
    StackSize(usize),
    #[error(
        "it can return USER_NOTIF, and so can filter {} of the stack, counting from 1. A \
         notification goes to the listener of the filter that returned it, and one filter has only \
         one; leave one of the two out, and install it separately",
        older + 1
    )]
    SeveralNotifiers { older: usize, newer: usize },
    #[error(
        "it needs all {SCRATCH_WORDS} scratch words, which leaves none for the verdict of the \
         other filters; leave it out, and install it separately"
    )]
    NoScratch { filter: usize },
    #[error(
        "the fused filter would have {0} instructions, and the kernel takes at most \
         {FILTER_INSTRUCTIONS}; fuse the stack in parts"
    )]
    TooLong(usize),
    #[error("the fused filter failed its own check, which is a bug in ebpf-opt: {0}")]
    SelfCheck(String),
}

//! The text form of code, which reads like `llvm-objdump`'s and parses back.
//!
//! ```
//! let cfg: ebpf_ir::Cfg = "
//!     r0 = *(u32 *)(r1 + 16)
//!     if w0 == 0 goto done
//!     r1 = sym3 ll            ; a map or variable
//!     r0 += core0(8)          ; a CO-RE relocation and its placeholder
//! done:
//!     exit"
//!     .parse()?;
//! assert_eq!(cfg.slots(), 6);
//! assert_eq!(cfg.to_string().parse::<ebpf_ir::Cfg>()?, cfg);
//! # Ok::<(), ebpf_ir::text::ParseError>(())
//! ```

mod listing;
mod parse;
mod print;

pub use listing::{dot, instructions, listing, printable};
pub use parse::{ParseError, assemble};

use crate::{AluOp, AtomicOp, Relation, SwapOrder};

const ALU_OPS: [(AluOp, &str); 14] = [
    (AluOp::Mov, "="),
    (AluOp::Add, "+="),
    (AluOp::Sub, "-="),
    (AluOp::Mul, "*="),
    (AluOp::Div, "/="),
    (AluOp::SignedDiv, "s/="),
    (AluOp::Mod, "%="),
    (AluOp::SignedMod, "s%="),
    (AluOp::And, "&="),
    (AluOp::Or, "|="),
    (AluOp::Xor, "^="),
    (AluOp::Lsh, "<<="),
    (AluOp::Rsh, ">>="),
    (AluOp::Arsh, "s>>="),
];

const RELATIONS: [(Relation, &str); 11] = [
    (Relation::Eq, "=="),
    (Relation::Ne, "!="),
    (Relation::Gt, ">"),
    (Relation::Ge, ">="),
    (Relation::Lt, "<"),
    (Relation::Le, "<="),
    (Relation::SignedGt, "s>"),
    (Relation::SignedGe, "s>="),
    (Relation::SignedLt, "s<"),
    (Relation::SignedLe, "s<="),
    (Relation::Overlaps, "&"),
];

/// The first four follow `lock`; the others are written as calls.
const ATOMIC_OPS: [(AtomicOp, &str); 10] = [
    (AtomicOp::Add, "+="),
    (AtomicOp::Or, "|="),
    (AtomicOp::And, "&="),
    (AtomicOp::Xor, "^="),
    (AtomicOp::FetchAdd, "atomic_fetch_add"),
    (AtomicOp::FetchOr, "atomic_fetch_or"),
    (AtomicOp::FetchAnd, "atomic_fetch_and"),
    (AtomicOp::FetchXor, "atomic_fetch_xor"),
    (AtomicOp::Exchange, "atomic_xchg"),
    (AtomicOp::CompareExchange, "atomic_cmpxchg"),
];

const SWAPS: [(SwapOrder, &str); 3] =
    [(SwapOrder::Little, "le"), (SwapOrder::Big, "be"), (SwapOrder::Reverse, "bswap")];

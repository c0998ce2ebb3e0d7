//! Where a number came from, which tells a heap pointer from an address that is not the heap's.
//!
//! To the verifier both are plain numbers. Masking the result of `bpf_get_current_task` would load,
//! and read the heap in silence.

use std::ops::{BitOr, Sub};

use ebpf_ir::helpers::{Effect, Helper};
use ebpf_ir::{AluOp, Width};

/// A set of origins. The empty set stands for a count, an index or the like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Origins(u8);

impl Origins {
    pub const NONE: Origins = Origins(0);
    /// Eight bytes of the program's own memory, which may be a heap pointer.
    pub const MEMORY: Origins = Origins(1);
    /// Made from the address of a variable in the heap, or read from one that is a pointer.
    pub const HEAP: Origins = Origins(1 << 1);
    /// The address of such a pointer.
    pub const POINTER_VARIABLE: Origins = Origins(1 << 2);
    /// Eight bytes of the kernel's or a process's: its address, or an index.
    pub const OUTSIDE: Origins = Origins(1 << 3);
    /// An address of the kernel's, whatever is added to it.
    pub const KERNEL: Origins = Origins(1 << 4);
    /// Read from the program's memory, at an offset at which it stores one of the last two.
    pub const STORED: Origins = Origins(1 << 5);

    pub const OURS: Origins = Origins(Origins::MEMORY.0 | Origins::HEAP.0);
    pub const FOREIGN: Origins = Origins(Origins::OUTSIDE.0 | Origins::KERNEL.0);

    pub fn overlaps(self, other: Origins) -> bool {
        self.0 & other.0 != 0
    }

    /// Those of the result of an operation. `literal` is an operand that is known.
    pub fn after(self, op: AluOp, width: Width, right: Origins, literal: Option<i64>) -> Origins {
        let both = (self | right) - Origins::POINTER_VARIABLE;
        let is_index_of = |index: Origins, base: Origins| {
            index.overlaps(Origins::OUTSIDE) && base.overlaps(Origins::OURS)
        };
        let result = match op {
            AluOp::And if literal.is_some_and(|mask| (0..1 << 28).contains(&mask)) => Origins::NONE,
            // The distance between two pointers, or a pointer less an index.
            AluOp::Sub if right != Origins::NONE => {
                let is_distance = right.overlaps(Origins::HEAP | Origins::KERNEL);
                let is_ours = !is_distance && self.overlaps(Origins::OURS);
                if is_ours { Origins::MEMORY } else { Origins::NONE }
            }
            AluOp::Add if is_index_of(self, right) || is_index_of(right, self) => {
                both - Origins::OUTSIDE
            }
            AluOp::Mov | AluOp::Add | AluOp::Sub | AluOp::And | AluOp::Or => both,
            // `heap_pointer()` vouches for a number in this way.
            AluOp::Xor if literal == Some(0) => Origins::MEMORY | Origins::HEAP,
            _ => Origins::NONE,
        };
        if width == Width::W64 { result } else { result - Origins::FOREIGN - Origins::STORED }
    }

    /// Those of what a helper returns.
    pub fn of_result(helper: &Helper) -> Origins {
        if helper.has(Effect::ReturnsAddress) { Origins::KERNEL } else { Origins::NONE }
    }

    /// Those of what a helper writes to a buffer.
    pub fn of_output(helper: &Helper) -> Origins {
        if helper.has(Effect::WritesForeign) { Origins::OUTSIDE } else { Origins::MEMORY }
    }
}

impl BitOr for Origins {
    type Output = Origins;

    fn bitor(self, other: Origins) -> Origins {
        Origins(self.0 | other.0)
    }
}

impl Sub for Origins {
    type Output = Origins;

    fn sub(self, other: Origins) -> Origins {
        Origins(self.0 & !other.0)
    }
}

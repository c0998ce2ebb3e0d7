//! The stacks in the heap. A run takes one when it first needs it, and keeps it to its end, so that runs
//! on other CPUs and those that interrupt it have their own.
//!
//! ```text
//! | taken or not, padding | frames, growing upwards | free |
//! ```

use crate::frames::Frames;
use crate::settings::Settings;

/// The bytes of a stack before its first frame.
pub(crate) const STACK_HEADER: u64 = 16;
/// By default a recursion has room for this many calls, within these bounds.
const CALLS: u64 = 2000;
const RECURSIVE_BYTES: (u64, u64) = (128 << 10, 256 << 10);

#[derive(Clone, Copy)]
pub(crate) struct Stacks {
    /// A power of two.
    pub count: u64,
    /// The size of each, a power of two to which it is aligned.
    pub bytes: u64,
    /// A stack is full once its top is past this, from where no step can leave it.
    pub limit: u64,
    /// How far into the heap the first lies.
    pub start: u64,
}

impl Stacks {
    /// Those that the frames need, if any. They have no place yet.
    pub fn sized_for(frames: &Frames, settings: &Settings) -> Option<Stacks> {
        let least = STACK_HEADER + frames.bytes + frames.largest_step + 1;
        let usual = (CALLS * frames.level_bytes).clamp(RECURSIVE_BYTES.0, RECURSIVE_BYTES.1);
        let wanted =
            if frames.level_bytes > 0 { settings.stack_bytes.map_or(usual, u64::from) } else { 0 };
        let (count, bytes) =
            (u64::from(settings.stacks).next_power_of_two(), least.max(wanted).next_power_of_two());
        let stacks = Stacks { count, bytes, limit: bytes - frames.largest_step - 1, start: 0 };
        (!frames.functions.is_empty()).then_some(stacks)
    }

    pub fn total_bytes(self) -> u64 {
        self.count * self.bytes
    }
}

//! What a guarded program shares with user space. This is a stored format: a change needs a new
//! [`VERSION`], here and in `heap.h`.
//!
//! ```text
//! .data.guard   | the words of Control | image of the heap's first contents |
//! .bss          | other globals | stamp, padding | margin | allocator, variables | blocks, bitmap | stacks | margin | padding |
//!                                                ^ the heap's address                                               ^ plus its size
//! ```
//!
//! A guard masks a pointer and may then add an offset within the heap's reach. The padding keeps the
//! sum inside the map. The margins hold nothing, so that the pointer from which a compiler reaches
//! an object is never wrapped by the mask. A write through a pointer that is not the heap's, such as
//! null plus any offset, goes to the top margin and the padding after it.

/// The version of this layout.
pub const VERSION: u64 = 1;
/// The upper half of [`Control::Version`].
pub const MAGIC: u64 = (u32::from_be_bytes(*b"gard") as u64) << 32;

/// The section, and so the map, that holds [`Control`].
pub const CONTROL_SECTION: &str = ".data.guard";
/// The section, and so the map, that holds the heap. libbpf 1.1 takes no other name for zeros.
pub const HEAP_SECTION: &str = ".bss";

/// What heap pointers count from by default: small enough for an immediate, and free in most processes.
pub const DEFAULT_ADDRESS: u64 = 0x6000_0000;
/// The largest heap.
pub const MAX_BYTES: u64 = 256 << 20;
/// The smallest.
pub const MIN_BYTES: u64 = 64 << 10;
/// The bytes from the stamp to the heap, a whole page on every machine.
pub const FRONT_PADDING: u64 = 64 << 10;

/// The stamp until somebody has copied the image.
pub const STAMP_FRESH: u64 = 0;
/// That word while they do. Afterwards it is [`Control::HeapStamp`].
pub const STAMP_FILLING: u64 = 1;

/// [`Control::Cancelled`] after a run has used up its fuel.
pub const OUT_OF_FUEL: u64 = 1;
/// [`Control::Cancelled`] after a run has found a heap that was laid out for another object.
pub const FOREIGN_HEAP: u64 = 2;
/// [`Control::Cancelled`] after a run has taken too long.
pub const OUT_OF_TIME: u64 = 3;
/// [`Control::Cancelled`] while user space empties the heap.
pub const RESETTING: u64 = 4;
/// [`Control::Cancelled`] after a recursion has filled its stack.
pub const STACK_OVERFLOW: u64 = 5;
/// [`Control::Cancelled`] after a run has waited in vain for a stack.
pub const NO_FREE_STACK: u64 = 6;

/// How far before the heap a word notes the line, plus one, of the last access whose pointer failed
/// its check. No pointer reaches so far. Accesses that pass write to the word below it.
pub const STRAY_LINE_BELOW: u64 = 2040;

/// The allocator's size classes. Its state is a list for each, then `next` and `end`.
pub const CLASSES: u64 = 96;
/// The size of `struct heap_allocator`.
pub const ALLOCATOR_BYTES: u64 = (CLASSES + 2) * 8;

/// Whether a function of that name is one of the allocator's slow paths. They take only numbers.
pub(crate) fn is_allocators(function: &str) -> bool {
    let names = ["obtain", "give_back", "find", "claim", "loosen"];
    function.strip_prefix("heap__").is_some_and(|name| names.contains(&name))
}

/// The words of the allocator's bitmap that share a ceiling.
pub const CHUNK_WORDS: u64 = 256;

/// What the bitmap takes from the end of so many bytes. It is an odd multiple of 8, which makes
/// the allocator's `end` one: that is the sign of a bitmap, and all the same to code that knows of none.
pub(crate) fn bitmap_bytes(bytes: u64) -> u64 {
    let words = bytes / 1024 + 1;
    ((words + words / CHUNK_WORDS + 2) | 1) * 8
}

/// The bytes from the stamp to the end of the map, for a heap of this size.
pub fn map_bytes(heap_bytes: u64) -> u64 {
    Window { address: 0, bytes: heap_bytes }.map_bytes()
}

/// The stretches of a heap's map, counted from the stamp, that only stray pointers lead to.
pub fn margins(heap_bytes: u64) -> [std::ops::Range<u64>; 2] {
    let (window, low) =
        (Window { address: 0, bytes: heap_bytes }, FRONT_PADDING - Window::REACH_BELOW);
    [low..FRONT_PADDING + window.reach_above(), low + heap_bytes..window.map_bytes()]
}

/// The 64-bit words at the start of [`CONTROL_SECTION`], in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// [`MAGIC`] plus [`VERSION`].
    Version,
    /// The flag: zero, or a cause such as [`OUT_OF_FUEL`].
    Cancelled,
    /// How many runs have been cancelled.
    Cancellations,
    /// The source line of the loop that was cancelled last.
    CancelledLine,
    /// What each run starts with.
    Fuel,
    /// A zero that the verifier cannot see.
    Zero,
    /// What heap pointers count from.
    HeapAddress,
    /// The heap's size, or zero if there is none.
    HeapBytes,
    /// Stands for the version, the heap's size and address, and the places of its variables.
    HeapStamp,
    /// Where in its map the stamp lies, a multiple of [`FRONT_PADDING`].
    HeapOffset,
    /// The address of the allocator.
    Allocator,
    /// The address to which the image is copied.
    ImageAddress,
    /// The size of the image, a multiple of 8.
    ImageBytes,
}

impl Control {
    /// The name of each word's variable.
    pub(crate) const NAMES: [&str; 13] = [
        "guard_version",
        "guard_cancelled",
        "guard_cancellations",
        "guard_cancelled_line",
        "guard_fuel",
        "guard_zero",
        "guard_heap_address",
        "guard_heap_bytes",
        "guard_heap_stamp",
        "guard_heap_offset",
        "guard_allocator",
        "guard_image_address",
        "guard_image_bytes",
    ];
    /// How many words there are before the image.
    pub const WORDS: usize = Control::NAMES.len();

    /// Where the word lies, in bytes.
    pub fn offset(self) -> i16 {
        self as i16 * 8
    }
}

/// Where a heap is, and how large.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub address: u64,
    pub bytes: u64,
}

impl Window {
    /// How far below a masked pointer an access may lie. The top margin is as large.
    pub const REACH_BELOW: u64 = 1 << 10;
    /// The longest buffer that a helper can be given anywhere in the heap.
    pub const BUFFER_BYTES: u64 = 64 << 10;

    /// How far above a masked pointer an access may end. The bottom margin is as large.
    pub fn reach_above(self) -> u64 {
        (self.bytes / 32).clamp(4 << 10, 1 << 20)
    }

    pub fn mask(self) -> u64 {
        self.bytes - 1
    }

    /// How many bits the mask has.
    pub fn bits(self) -> i32 {
        self.bytes.ilog2() as i32
    }

    /// What every pointer into the heap has above those bits.
    pub fn prefix(self) -> i32 {
        (self.address >> self.bits()) as i32
    }

    pub fn contains(self, pointer: u64) -> bool {
        pointer & !self.mask() == self.address
    }

    pub fn map_bytes(self) -> u64 {
        FRONT_PADDING + self.bytes + self.reach_above() + Window::BUFFER_BYTES
    }

    /// How far from the stamp a pointer leads.
    pub fn map_offset(self, pointer: u64) -> u64 {
        FRONT_PADDING + (pointer & self.mask())
    }
}

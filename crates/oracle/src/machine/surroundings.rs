//! What a run finds around it: the pages of the kernel and of a process, and the current task.

use fastrand::Rng;

use crate::isa::Order;

/// The bytes of a page.
pub const PAGE: u64 = 4096;
/// The kernel's own memory starts here. No real machine has such addresses.
pub const KERNEL_MEMORY: u64 = 0x9000_0000_0000_0000;
/// A process has the addresses below this.
pub const USER_LIMIT: u64 = (1 << 47) - PAGE;
/// The current task, whose page also holds its credentials.
pub const TASK: u64 = KERNEL_MEMORY + 0x100_0000;
pub const PID_AND_TGID: u64 = 0x8234_5678_9000_1235;
pub const UID_AND_GID: u64 = 0x8000_03e8_f000_03e9;

const PID: u64 = 0x970;
const TGID: u64 = 0x97c;
const CRED: u64 = 0xb88;
const COMM: u64 = 0xb9c;
const UID: u64 = 0x14;
const GID: u64 = 0x8;
const PARENT: u64 = 0x990;
/// The task is a kernel thread, so this is null.
const MM: u64 = 0x8d8;
const ARGUMENTS: u64 = 0x68;
const CREDENTIALS: u64 = 0xe00;

/// The offsets that a loader finds in this kernel's BTF.
pub const FIELDS: [(&str, u64); 9] = [
    ("task_struct.real_parent", PARENT),
    ("task_struct.mm", MM),
    ("mm_struct.arg_start", ARGUMENTS),
    ("task_struct.pid", PID),
    ("task_struct.tgid", TGID),
    ("task_struct.cred", CRED),
    ("task_struct.comm", COMM),
    ("cred.uid.val", UID),
    ("cred.gid.val", GID),
];

/// What differs from run to run, apart from the bytes of packet and maps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Circumstances {
    /// How many of the packet's last bytes lie outside its linear part.
    pub paged_bytes: usize,
    /// Whether a socket buffer shares its bytes with a clone.
    pub is_cloned: bool,
    /// The field as it is, with whatever an earlier name left behind the first zero.
    pub task_name: [u8; 16],
    /// Decides which pages are mapped, and what they hold.
    pub memory_seed: u64,
}

impl Circumstances {
    /// Any that a packet of this length can meet.
    pub fn random(rng: &mut Rng, length: usize) -> Self {
        let mut task_name = [0; 16].map(|_| rng.choice([1, b'a', 0x7f, 0x80, 0xff]).unwrap_or(0));
        task_name[rng.usize(..16)] = 0;
        let paged_bytes = if rng.bool() { rng.usize(..=length - 14) } else { 0 };
        Self { paged_bytes, is_cloned: rng.bool(), task_name, memory_seed: rng.u64(..) }
    }

    fn rng(&self, place: u64) -> Rng {
        Rng::with_seed(Rng::with_seed(place).u64(..) ^ self.memory_seed)
    }

    /// A byte of the kernel or of the process, if its page is mapped.
    pub fn byte(&self, order: Order, address: u64) -> Option<u8> {
        if let Some(byte) = self.task_byte(order, address.wrapping_sub(TASK)) {
            return Some(byte);
        }
        let is_valid =
            (PAGE..USER_LIMIT).contains(&address) || address >> 60 == KERNEL_MEMORY >> 60;
        if !is_valid || address / PAGE != TASK / PAGE && self.rng(address | (PAGE - 1)).u8(..4) == 0
        {
            return None;
        }
        let mut rng = self.rng(address & !7);
        let near_an_end = rng.u64(1..64) * PAGE - rng.u64(..64);
        let word = match rng.u8(..8) {
            0 | 1 => 0,
            2 | 3 => (address & KERNEL_MEMORY) + near_an_end,
            4 => rng.u64(..256) << (8 * rng.u8(..8)),
            _ => rng.u64(..),
        };
        Some(word.to_le_bytes()[address as usize % 8])
    }

    fn task_byte(&self, order: Order, offset: u64) -> Option<u8> {
        let numbers = [
            (PID, 4, PID_AND_TGID),
            (TGID, 4, PID_AND_TGID >> 32),
            (PARENT, 8, TASK),
            (MM, 8, 0),
            (CRED, 8, TASK + CREDENTIALS),
            (CREDENTIALS + UID, 4, UID_AND_GID),
            (CREDENTIALS + GID, 4, UID_AND_GID >> 32),
        ];
        let in_number = numbers.into_iter().find_map(|(start, size, value)| {
            let bytes = &mut [0; 8][..size];
            order.write(bytes, value);
            bytes.get(offset.wrapping_sub(start) as usize).copied()
        });
        in_number.or(self.task_name.get(offset.wrapping_sub(COMM) as usize).copied())
    }
}

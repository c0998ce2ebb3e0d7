//! Counts packets by their EtherType, and drops IPv6.

#![no_std]
#![no_main]

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::XdpContext;

const IPV6: u16 = 0x86dd;

#[map]
static PACKETS: HashMap<u16, u64> = HashMap::with_max_entries(64, 0);

#[xdp]
fn count(context: XdpContext) -> u32 {
    if context.data() + 14 > context.data_end() {
        return XDP_PASS;
    }
    // SAFETY: the packet is long enough.
    let ether_type = u16::from_be_bytes(unsafe { *((context.data() + 12) as *const [u8; 2]) });
    // SAFETY: a racing update can only make the count stale.
    let seen = unsafe { PACKETS.get(&ether_type) }.map_or(1, |earlier| earlier + 1);
    let _ = PACKETS.insert(&ether_type, &seen, 0);
    if ether_type == IPV6 { XDP_DROP } else { XDP_PASS }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

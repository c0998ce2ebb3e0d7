//! `struct xdp_md` and `struct __sk_buff`, whose fields the kernel computes at each access.

use super::fault::Fault;
use super::memory::Memory;
use crate::image::Context;
use crate::isa::{Access, Order};

/// The address of a packet program's context, which lies in no region.
pub const ADDRESS: u64 = 0x7fff_0000_8000_0000;
const SKB_SIZE: usize = 192;
const CONTROL_BLOCK: std::ops::Range<usize> = 48..68;
const BAD_ACCESS: Fault = Fault::Forbidden("the context has no such field");

pub struct Packet {
    context: Context,
    order: Order,
    /// The address of the first byte.
    pub data: u64,
    /// The bytes after the linear part, which only helpers reach.
    pub paged: Vec<u8>,
    pub fields: Vec<u8>,
}

impl Packet {
    pub fn new(
        context: Context,
        order: Order,
        input: &[u8],
        paged_bytes: usize,
        memory: &mut Memory,
    ) -> Self {
        let mut fields = Vec::new();
        // These are the values of a test run, on the loopback device.
        match context {
            Context::Xdp => {
                fields.resize(20, 0);
                order.write(&mut fields[12..16], 1);
            }
            Context::Skb => {
                fields.resize(SKB_SIZE, 0);
                let protocol = input.get(12..14).map_or(0, |bytes| order.read(bytes));
                order.write(&mut fields[16..20], protocol);
                order.write(&mut fields[40..44], 1);
            }
            Context::Memory => {}
        }
        let (linear, paged) = input.split_at(input.len().saturating_sub(paged_bytes));
        Self {
            context,
            order,
            data: memory.allocate(linear.to_vec()),
            paged: paged.to_vec(),
            fields,
        }
    }

    pub fn bytes(&self, memory: &Memory) -> Vec<u8> {
        [memory.whole(self.data), &self.paged].concat()
    }

    /// Overwrites bytes that the packet has, in either part.
    pub fn write(&mut self, memory: &mut Memory, start: usize, bytes: &[u8]) -> Result<(), Fault> {
        let linear = memory.write(self.data, memory.whole(self.data).len())?;
        let places = linear.iter_mut().chain(&mut self.paged).skip(start);
        places.zip(bytes).for_each(|(place, byte)| *place = *byte);
        Ok(())
    }

    pub fn is_xdp(&self) -> bool {
        self.context == Context::Xdp
    }

    pub fn load(&self, access: Access, memory: &Memory) -> Result<u64, Fault> {
        let length = memory.whole(self.data).len() as u64;
        let (start, size) = (access.offset as usize, usize::from(access.size));
        match (self.context, start, size) {
            (Context::Xdp, 0 | 8, 4) | (Context::Skb, 76 | 140, 4) => Ok(self.data),
            (Context::Xdp, 4, 4) | (Context::Skb, 80, 4) => Ok(self.data + length),
            (Context::Skb, 0, 4) => Ok(length + self.paged.len() as u64),
            (Context::Xdp, 12 | 16, 4)
            | (Context::Skb, 4..76 | 84..140, 1 | 2 | 4)
            | (Context::Skb, 48 | 56 | 152, 8)
                if start.is_multiple_of(size) =>
            {
                Ok(self.order.read(&self.fields[start..start + size]))
            }
            _ => Err(BAD_ACCESS),
        }
    }

    pub fn store(&mut self, access: Access, value: u64) -> Result<(), Fault> {
        let (start, size) = (access.offset as usize, usize::from(access.size));
        let in_control_block = CONTROL_BLOCK.contains(&start) && start + size <= CONTROL_BLOCK.end;
        let writable = in_control_block || matches!((start, size), (8 | 12 | 32 | 44 | 72, 4));
        if self.context != Context::Skb || !writable || !start.is_multiple_of(size) {
            return Err(BAD_ACCESS);
        }
        self.order.write(&mut self.fields[start..start + size], value);
        Ok(())
    }

    /// Edits the packet and moves it, so that pointers from before dangle.
    pub fn edit<T>(&mut self, memory: &mut Memory, edit: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut bytes = memory.release(self.data);
        let result = edit(&mut bytes);
        self.data = memory.allocate(bytes);
        result
    }
}

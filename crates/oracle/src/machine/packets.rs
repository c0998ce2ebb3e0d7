//! Models of the helpers that read and write a packet, wherever its bytes lie.

use std::ops::Range;

use super::checksums;
use super::execute::{Registers, Run, expect_context};
use super::fault::Fault;
use super::maps::{EFAULT, EINVAL};
use ebpf_opt_prove::helpers::*;

const ENOMEM: i64 = -12;
const ETHERNET_HEADER: i64 = 14;
const HEADROOM: i64 = 216;
/// `BPF_F_RECOMPUTE_CSUM` and `BPF_F_INVALIDATE_HASH`.
const STORE_FLAGS: u64 = 3;
const FIELD_SIZE: u64 = 0xf;

impl Run<'_, '_> {
    pub fn packet_helper(&mut self, helper: i32, args: &Registers) -> Result<i64, Fault> {
        expect_context(args.get(1)?)?;
        let all = self.packet.bytes(&self.machine.memory);
        match helper {
            XDP_LENGTH => return Ok(all.len() as i64),
            XDP_ADJUST_HEAD | XDP_ADJUST_TAIL => {
                return Ok(self.adjust(helper, args.get(2)? as i32));
            }
            L3_CSUM_REPLACE | L4_CSUM_REPLACE => return self.replace_checksum(helper, args),
            SKB_PULL_DATA => {
                return Ok(if self.make_writable(0..args.get(2)? as u32 as usize) {
                    0
                } else {
                    ENOMEM
                });
            }
            _ => {}
        }
        let (start, size) = (args.get(2)? as u32 as usize, args.get(4)? as u32 as usize);
        let (buffer, range) = (args.get(3)?, start..start + size);
        let fits = range.end <= all.len();
        match helper {
            SKB_LOAD_BYTES | XDP_LOAD_BYTES if fits => self.fill(buffer, &all[range])?,
            SKB_LOAD_BYTES => self.fill(buffer, &vec![0; size])?,
            // Unlike its sibling, this helper leaves the buffer as it was when it fails.
            XDP_LOAD_BYTES => {}
            _ => {
                let bytes = self.buffer(buffer, size)?;
                if helper == SKB_STORE_BYTES && args.get(5)? & !STORE_FLAGS != 0 {
                    return Ok(EINVAL);
                } else if helper == SKB_STORE_BYTES {
                    self.make_writable(range);
                }
                if fits {
                    self.packet.write(&mut self.machine.memory, start, &bytes)?;
                }
            }
        }
        Ok(match fits {
            true => 0,
            false if self.packet.is_xdp() && start <= 0xffff => EINVAL,
            false => EFAULT,
        })
    }

    /// Pulls the bytes into the linear part and leaves a clone its own, if the packet has them.
    fn make_writable(&mut self, bytes: Range<usize>) -> bool {
        let memory = &mut self.machine.memory;
        let missing = bytes.end.saturating_sub(memory.whole(self.packet.data).len());
        let fits = missing <= self.packet.paged.len();
        let pulled = Vec::from_iter(self.packet.paged.drain(..if fits { missing } else { 0 }));
        self.packet.edit(memory, |linear| linear.extend(pulled));
        self.machine.trace.has_tried_to_write = true;
        fits
    }

    fn adjust(&mut self, helper: i32, delta: i32) -> i64 {
        let (packet, memory) = (&mut self.packet, &mut self.machine.memory);
        let growth = if helper == XDP_ADJUST_HEAD { -i64::from(delta) } else { delta.into() };
        let paged = packet.paged.len() as i64;
        let in_pages = if helper == XDP_ADJUST_TAIL && paged > 0 { growth.max(-paged) } else { 0 };
        let length = memory.whole(packet.data).len() as i64 + growth - in_pages;
        if length < ETHERNET_HEADER || growth > HEADROOM {
            return packet.edit(memory, |_| EINVAL);
        }
        packet.paged.resize((paged + in_pages) as usize, 0);
        packet.edit(memory, |bytes| match helper {
            XDP_ADJUST_TAIL => bytes.resize(length as usize, 0),
            _ => drop(bytes.splice(..delta.max(0) as usize, vec![0; growth.max(0) as usize])),
        });
        0
    }

    /// The transport's helper is modelled for a packet that no device is to finish, and without its own flags.
    fn replace_checksum(&mut self, helper: i32, args: &Registers) -> Result<i64, Fault> {
        let (start, flags) = (args.get(2)? as u32 as usize, args.get(5)?);
        let (mut from, mut to, mut size) = (args.get(3)?, args.get(4)?, flags);
        if flags > FIELD_SIZE {
            return if helper == L3_CSUM_REPLACE {
                Ok(EINVAL)
            } else {
                Err(Fault::UnknownHelper(helper))
            };
        } else if start > 0xffff || start % 2 == 1 || !self.make_writable(start..start + 2) {
            return Ok(EFAULT);
        } else if helper == L4_CSUM_REPLACE && size == 2 {
            (from, to, size) = (from & 0xffff, to & 0xffff, 4);
        }
        let order = self.machine.image.order;
        let field = self.machine.memory.write(self.packet.data + start as u64, 2)?;
        let new = checksums::replaced(order.read(field) as u16, from, to, size);
        Ok(new.map(|new| order.write(field, new.into())).map_or(EINVAL, |()| 0))
    }
}

//! Models of the common helpers.

use super::execute::{FUNCTION_HANDLES, KERNEL_MEMORY, Registers, Run, expect_context};
use super::fault::Fault;
use super::loaded::Machine;
use super::maps::{EFAULT, EINVAL};
use super::memory::kernel_byte;
use super::outcome::Event;
use super::trace::Step;
use crate::isa::Op;

/// The numbers of the helpers that are modelled.
#[allow(missing_docs)]
pub mod number {
    pub const MAP_LOOKUP: i32 = 1;
    pub const MAP_UPDATE: i32 = 2;
    pub const MAP_DELETE: i32 = 3;
    pub const PROBE_READ: i32 = 4;
    pub const KTIME: i32 = 5;
    pub const TRACE_PRINTK: i32 = 6;
    pub const RANDOM: i32 = 7;
    pub const PROCESSOR_ID: i32 = 8;
    pub const SKB_STORE_BYTES: i32 = 9;
    pub const TAIL_CALL: i32 = 12;
    pub const PID_TGID: i32 = 14;
    pub const UID_GID: i32 = 15;
    pub const REDIRECT: i32 = 23;
    pub const PERF_EVENT_OUTPUT: i32 = 25;
    pub const SKB_LOAD_BYTES: i32 = 26;
    pub const CURRENT_TASK: i32 = 35;
    pub const XDP_ADJUST_HEAD: i32 = 44;
    pub const REDIRECT_MAP: i32 = 51;
    pub const XDP_ADJUST_TAIL: i32 = 65;
    pub const SPIN_LOCK: i32 = 93;
    pub const SPIN_UNLOCK: i32 = 94;
    pub const PROBE_READ_USER: i32 = 112;
    pub const PROBE_READ_KERNEL: i32 = 113;
    pub const PROBE_READ_KERNEL_STRING: i32 = 115;
    pub const RINGBUF_OUTPUT: i32 = 130;
    pub const RINGBUF_RESERVE: i32 = 131;
    pub const RINGBUF_SUBMIT: i32 = 132;
    pub const RINGBUF_DISCARD: i32 = 133;
    pub const LOOP: i32 = 181;
    pub const XDP_LENGTH: i32 = 188;
    pub const XDP_LOAD_BYTES: i32 = 189;
    pub const XDP_STORE_BYTES: i32 = 190;
}
use number::*;

const ETHERNET_HEADER: i64 = 14;
const HEADROOM: i64 = 216;
const XDP_REDIRECT: i64 = 4;
const TC_REDIRECT: i64 = 7;
/// The helpers whose effect another processor can see.
const PUBLISHERS: [i32; 7] = [
    MAP_UPDATE,
    MAP_DELETE,
    SPIN_LOCK,
    SPIN_UNLOCK,
    PERF_EVENT_OUTPUT,
    RINGBUF_OUTPUT,
    RINGBUF_SUBMIT,
];

impl Run<'_, '_> {
    pub fn helper(&mut self, code: &[Op], helper: i32, args: &Registers) -> Result<u64, Fault> {
        self.machine.trace.0.extend(PUBLISHERS.contains(&helper).then_some(Step::Helper(helper)));
        let result = match helper {
            MAP_LOOKUP | MAP_UPDATE | MAP_DELETE => self.map_helper(helper, args)?,
            SKB_LOAD_BYTES | XDP_LOAD_BYTES | SKB_STORE_BYTES | XDP_STORE_BYTES | XDP_LENGTH
            | XDP_ADJUST_HEAD | XDP_ADJUST_TAIL => self.packet_helper(helper, args)?,
            KTIME | RANDOM => {
                self.machine.ticks += 1;
                let random = fastrand::Rng::with_seed(self.machine.ticks).u32(..).into();
                if helper == RANDOM { random } else { self.machine.ticks as i64 * 0x1_2345_6789 }
            }
            PROCESSOR_ID => 1,
            PID_TGID => 0x1234_0000_1235,
            UID_GID => 0x03e8_0000_03e9,
            CURRENT_TASK => (KERNEL_MEMORY + 0x1000) as i64,
            SPIN_LOCK | SPIN_UNLOCK => self.record(helper, vec![], args.get(1)?, 4).map(|()| 0)?,
            PROBE_READ | PROBE_READ_USER | PROBE_READ_KERNEL => {
                let (size, from) = (args.get(2)? as u32 as usize, args.get(3)?);
                let bytes = self.machine.memory.read(from, size).map(<[u8]>::to_vec).ok();
                let buffer = self.machine.memory.write(args.get(1)?, size)?;
                for (i, byte) in buffer.iter_mut().enumerate() {
                    let elsewhere = || kernel_byte(from.wrapping_add(i as u64));
                    *byte = bytes.as_ref().map_or_else(elsewhere, |bytes| bytes[i]);
                }
                0
            }
            PROBE_READ_KERNEL_STRING => self.read_string(args)?,
            TRACE_PRINTK => {
                let format = self.machine.memory.read(args.get(1)?, args.get(2)? as usize)?;
                let conversions = format.iter().filter(|&&byte| byte == b'%').count();
                let values = (3..6).take(conversions).map(|reg| args.get(reg));
                self.record(helper, values.collect::<Result<_, _>>()?, args.get(1)?, args.get(2)?)?;
                0
            }
            REDIRECT | REDIRECT_MAP => {
                let target = if helper == REDIRECT { 1 } else { 2 };
                let numbers = vec![u64::from(args.get(target)? as u32), args.get(target + 1)?];
                self.events.push(Event { helper, numbers, bytes: Vec::new() });
                if self.packet.is_xdp() { XDP_REDIRECT } else { TC_REDIRECT }
            }
            PERF_EVENT_OUTPUT => {
                self.map_index(args.get(2)?)?;
                self.record(helper, vec![args.get(3)?], args.get(4)?, args.get(5)?).map(|()| 0)?
            }
            RINGBUF_OUTPUT => {
                self.map_index(args.get(1)?)?;
                self.record(helper, vec![args.get(4)?], args.get(2)?, args.get(3)?).map(|()| 0)?
            }
            RINGBUF_RESERVE => {
                self.map_index(args.get(1)?)?;
                match (args.get(2)?, args.get(3)?) {
                    (size @ ..0x10_0000, 0) => {
                        self.machine.memory.allocate(vec![0xa5; size as usize]) as i64
                    }
                    _ => 0,
                }
            }
            RINGBUF_SUBMIT | RINGBUF_DISCARD => {
                let bytes = self.machine.memory.release(args.get(1)?);
                let event = Event { helper, numbers: vec![args.get(2)?], bytes };
                self.events.extend((helper == RINGBUF_SUBMIT).then_some(event));
                0
            }
            LOOP => self.bpf_loop(code, args)?,
            _ => return Err(Fault::UnknownHelper(helper)),
        };
        Ok(result as u64)
    }

    fn record(&mut self, helper: i32, numbers: Vec<u64>, at: u64, size: u64) -> Result<(), Fault> {
        let bytes = self.machine.memory.read(at, size as usize)?.to_vec();
        self.events.push(Event { helper, numbers, bytes });
        Ok(())
    }

    fn read_string(&mut self, args: &Registers) -> Result<i64, Fault> {
        let (size, from, memory) = (args.get(2)? as u32, args.get(3)?, &mut self.machine.memory);
        let Some(longest) = size.checked_sub(1) else { return Ok(0) };
        let addresses = (0..longest).map(|index| from.wrapping_add(index.into()));
        let bytes = addresses.map(|at| memory.read(at, 1).map_or(kernel_byte(at), |byte| byte[0]));
        let string: Vec<u8> = bytes.take_while(|&byte| byte != 0).chain([0]).collect();
        memory.write(args.get(1)?, string.len())?.copy_from_slice(&string);
        Ok(string.len() as i64)
    }

    fn map_helper(&mut self, helper: i32, args: &Registers) -> Result<i64, Fault> {
        let index = self.map_index(args.get(1)?)?;
        let Machine { image, maps, memory, .. } = self.machine;
        let (spec, map) = (&image.maps[index], &mut maps[index]);
        let key = memory.read(args.get(2)?, spec.key_size)?.to_vec();
        Ok(match helper {
            MAP_LOOKUP => map.lookup(memory, &key).unwrap_or(0) as i64,
            MAP_DELETE => map.delete(&key),
            _ => {
                let value = memory.read(args.get(3)?, spec.value_size)?.to_vec();
                map.update(memory, &key, &value, args.get(4)?)
            }
        })
    }

    fn packet_helper(&mut self, helper: i32, args: &Registers) -> Result<i64, Fault> {
        expect_context(args.get(1)?)?;
        let (packet, memory) = (&mut self.packet, &mut self.machine.memory);
        let length = memory.whole(packet.data).len() as i64;
        if helper == XDP_LENGTH {
            return Ok(length);
        }
        if matches!(helper, XDP_ADJUST_HEAD | XDP_ADJUST_TAIL) {
            let delta = i64::from(args.get(2)? as i32);
            let growth = if helper == XDP_ADJUST_HEAD { -delta } else { delta };
            return Ok(packet.edit(memory, |bytes| {
                if length + growth < ETHERNET_HEADER || growth > HEADROOM {
                    return EINVAL;
                } else if helper == XDP_ADJUST_TAIL {
                    bytes.resize((length + growth) as usize, 0);
                } else {
                    bytes.splice(..delta.max(0) as usize, vec![0; growth.max(0) as usize]);
                }
                0
            }));
        }
        let (start, size) = (args.get(2)? as u32 as usize, args.get(4)? as u32 as usize);
        let (buffer, range) = (args.get(3)?, start..start + size);
        let fits = range.end <= length as usize;
        let is_xdp = matches!(helper, XDP_LOAD_BYTES | XDP_STORE_BYTES);
        match helper {
            SKB_LOAD_BYTES | XDP_LOAD_BYTES if fits => {
                let bytes = memory.whole(packet.data)[range].to_vec();
                memory.write(buffer, size)?.copy_from_slice(&bytes);
            }
            SKB_LOAD_BYTES => memory.write(buffer, size)?.fill(0),
            // Unlike its sibling, this helper leaves the buffer as it was when it fails.
            XDP_LOAD_BYTES => {}
            XDP_STORE_BYTES => {
                let bytes = memory.read(buffer, size)?.to_vec();
                if fits {
                    memory.write(packet.data + start as u64, size)?.copy_from_slice(&bytes);
                }
            }
            _ => {
                args.get(5)?;
                let bytes = memory.read(buffer, size)?.to_vec();
                packet.edit(memory, |all| all.get_mut(range).map(|to| to.copy_from_slice(&bytes)));
            }
        }
        Ok(match fits {
            true => 0,
            false if is_xdp && start <= 0xffff => EINVAL,
            false => EFAULT,
        })
    }

    fn bpf_loop(&mut self, code: &[Op], args: &Registers) -> Result<i64, Fault> {
        let rounds = args.get(1)? as u32;
        let callback = args.get(2)?.wrapping_sub(FUNCTION_HANDLES) as usize;
        if args.get(4)? != 0 {
            return Ok(EINVAL);
        }
        for round in 0..rounds {
            let arguments = Registers::with_arguments(&[round.into(), args.get(3)?]);
            if self.call(code, callback, arguments)?.ok_or(Fault::UnsetRegister(0))? != 0 {
                return Ok(i64::from(round) + 1);
            }
        }
        Ok(rounds.into())
    }
}

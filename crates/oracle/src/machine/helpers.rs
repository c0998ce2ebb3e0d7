//! Models of the common helpers.

use super::checksums;
use super::execute::{FUNCTION_HANDLES, Registers, Run};
use super::fault::Fault;
use super::loaded::Machine;
use super::maps::EINVAL;
use super::outcome::Event;
use super::surroundings::{PID_AND_TGID, TASK, UID_AND_GID};
use super::trace::Step;
use crate::image::MapKind;
use crate::isa::Op;
use ebpf_opt_prove::helpers::*;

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
        self.machine
            .trace
            .steps
            .extend(PUBLISHERS.contains(&helper).then_some(Step::Helper(helper)));
        let result = match helper {
            MAP_LOOKUP | MAP_UPDATE | MAP_DELETE => self.map_helper(helper, args)?,
            SKB_LOAD_BYTES | XDP_LOAD_BYTES | SKB_STORE_BYTES | XDP_STORE_BYTES | XDP_LENGTH
            | XDP_ADJUST_HEAD | XDP_ADJUST_TAIL | SKB_PULL_DATA | L3_CSUM_REPLACE
            | L4_CSUM_REPLACE => self.packet_helper(helper, args)?,
            CSUM_DIFF => {
                let [from, to] = [1, 3].map(|reg| match args.get(reg + 1)? as u32 {
                    0 => Ok(Vec::new()),
                    size => self.buffer(args.get(reg)?, size as usize),
                });
                let (image, seed) = (self.machine.image, args.get(5)? as u32);
                checksums::difference((image.kernel, image.order), &from?, &to?, seed)
                    .map_or(EINVAL, i64::from)
            }
            KTIME | RANDOM => {
                self.machine.ticks += 1;
                let random = fastrand::Rng::with_seed(self.machine.ticks).u32(..).into();
                if helper == RANDOM { random } else { self.machine.ticks as i64 * 0x1_2345_6789 }
            }
            PROCESSOR_ID => 1,
            PID_TGID => PID_AND_TGID as i64,
            UID_GID => UID_AND_GID as i64,
            CURRENT_TASK => TASK as i64,
            TYPED_TASK => {
                // A typed pointer that is loaded from it may be null.
                self.casts.insert(0);
                TASK as i64
            }
            TASK_NAME => self.task_name(args)?,
            SPIN_LOCK | SPIN_UNLOCK => self.record(helper, vec![], args.get(1)?, 4).map(|()| 0)?,
            PROBE_READ | PROBE_READ_USER | PROBE_READ_KERNEL => self.probe_read(helper, args)?,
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

    pub fn note_buffer(&mut self, at: u64, size: usize) {
        let shared = self.machine.memory.shared_span(at, size);
        self.machine.trace.buffers.extend(shared.map(|span| span.value));
    }

    /// The bytes that a helper is given.
    pub fn buffer(&mut self, at: u64, size: usize) -> Result<Vec<u8>, Fault> {
        self.note_buffer(at, size);
        Ok(self.machine.memory.read(at, size)?.to_vec())
    }

    /// Overwrites the bytes that a helper is given.
    pub fn fill(&mut self, at: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.note_buffer(at, bytes.len());
        self.machine.memory.write(at, bytes.len()).map(|buffer| buffer.copy_from_slice(bytes))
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
                let result = map.update(memory, &key, &value, args.get(4)?);
                if spec.kind == MapKind::Array {
                    let element = map.lookup(memory, &key).unwrap_or(0);
                    self.note_buffer(args.get(3)?, value.len());
                    self.note_buffer(element, value.len());
                }
                result
            }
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

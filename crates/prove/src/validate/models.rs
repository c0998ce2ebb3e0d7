//! What the helpers that can be replaced do, for a step that replaces them.
//!
//! Reads that may fault, and reads of the task, are modelled whole and count as no call. The others stay
//! calls, and are modelled for the one case in which code may stand in for them.

use super::side::{Side, World};
use super::terms::{Atom, Bit, FRAME, MAP, Sum, Word};
use crate::function::Series;
use crate::helpers::*;
use crate::isa::{Access, Alu, Cond, Reg};
use crate::validate::memory::targets;

/// Longer buffers are left to calls.
const MAX_BYTES: u64 = 256;
const NAME_BYTES: u64 = 16;
/// From here on `bpf_get_current_comm` fills the rest of its buffer.
const PADS_NAMES: Series = (6, 4);
const EFAULT: i64 = -14;

/// What a modelled call did.
pub struct Effect {
    /// Whether the model holds.
    pub applies: Bit,
    /// The bytes that it wrote.
    pub written: Vec<Sum>,
}

/// What a model gives, before it is carried out.
struct Outcome {
    applies: Bit,
    to: Sum,
    bytes: Vec<Word>,
    result: Word,
}

impl Side {
    fn pointer(&self, world: &mut World, reg: Reg) -> Sum {
        world.terms.as_sum(self.register(world, reg), 64)
    }

    fn size(&self, world: &World, reg: Reg, most: u64) -> Option<u64> {
        world.terms.known(self.register(world, reg)).filter(|size| (1..=most).contains(size))
    }

    fn read(&self, world: &mut World, from: &Sum, size: u64) -> Vec<Word> {
        (0..size).map(|index| self.load_byte(world, from.offset_by(index), 1)).collect()
    }

    fn carry_out(&mut self, world: &mut World, outcome: Outcome) -> Effect {
        let written = Vec::from_iter(
            (0..outcome.bytes.len() as u64).map(|index| outcome.to.offset_by(index)),
        );
        for (place, byte) in written.iter().zip(outcome.bytes) {
            self.store_byte(world, place.clone(), byte);
        }
        self.return_from_call(outcome.result);
        self.at += 1;
        Effect { applies: outcome.applies, written }
    }

    /// Moves past the call of a helper that is modelled whole.
    pub fn run_model(&mut self, world: &mut World, helper: i32) -> Option<Effect> {
        let series = world.helpers_of?;
        let outcome = match helper {
            PROBE_READ | PROBE_READ_KERNEL | PROBE_READ_USER => self.probe_read(world, helper)?,
            TASK_NAME => self.task_name(world, series)?,
            _ => return None,
        };
        Some(self.carry_out(world, outcome))
    }

    /// Moves past the call of a helper that is modelled for one case, as if that were the case.
    pub fn run_case(&mut self, world: &mut World, helper: i32) -> Option<Effect> {
        let outcome = match helper {
            MAP_UPDATE => self.array_update(world)?,
            SKB_LOAD_BYTES | SKB_STORE_BYTES | XDP_LOAD_BYTES | XDP_STORE_BYTES => {
                self.packet_bytes(world, helper)?
            }
            SKB_PULL_DATA => {
                let (applies, to) = self.linear(world, false, 0);
                Outcome { applies, to, bytes: Vec::new(), result: world.terms.number(0) }
            }
            L3_CSUM_REPLACE => self.checksum_update(world)?,
            _ => return None,
        };
        Some(self.carry_out(world, outcome))
    }

    fn probe_read(&self, world: &mut World, helper: i32) -> Option<Outcome> {
        let (to, size, from) =
            (self.pointer(world, 1), self.size(world, 2, MAX_BYTES)?, self.pointer(world, 3));
        let zero = world.terms.number(0);
        if targets(&world.terms, &from) & FRAME != 0 {
            world.frame_offset(&from.offset_by(size - 1)).filter(|_| helper != PROBE_READ_USER)?;
            return Some(Outcome {
                applies: Bit::ONE,
                to,
                bytes: self.read(world, &from, size),
                result: zero,
            });
        }
        let version = if helper == PROBE_READ_USER && !world.writes_process {
            world.unset
        } else {
            self.memory.version
        };
        let mapped = |world: &mut World, pages| world.are_mapped(pages, version, &from, size);
        let succeeds = match helper {
            PROBE_READ_KERNEL => mapped(world, "kernel's pages"),
            PROBE_READ_USER => mapped(world, "process's pages"),
            _ => {
                let is_negative = world.terms.bits(self.register(world, 3))[63];
                let (kernel, other) =
                    (mapped(world, "kernel's pages"), mapped(world, "lower pages"));
                let parts =
                    [world.terms.and(is_negative, kernel), world.terms.and(!is_negative, other)];
                world.terms.or(parts[0], parts[1])
            }
        };
        let byte = |index| {
            let byte = world.terms.atom(Atom::Byte(version, from.offset_by(index)), 8, 0);
            world.terms.choose(succeeds, byte, zero)
        };
        let bytes = (0..size).map(byte).collect();
        let error = match helper {
            PROBE_READ_USER => world.terms.number(EFAULT as u64),
            _ => world.terms.atom(Atom::Vague("error", vec![self.register(world, 3)]), 64, 0),
        };
        Some(Outcome {
            applies: Bit::ONE,
            to,
            bytes,
            result: world.terms.choose(succeeds, zero, error),
        })
    }

    fn task_name(&self, world: &mut World, series: Series) -> Option<Outcome> {
        let (to, size) = (self.pointer(world, 1), self.size(world, 2, NAME_BYTES)?);
        let (field, zero) = (world.terms.as_sum(world.task.name, 64), world.terms.number(0));
        let (mut bytes, mut goes_on) = (Vec::new(), Bit::ONE);
        for (index, own) in (0..).zip(self.read(world, &field, size)) {
            let (old, place) =
                (self.load_byte(world, to.offset_by(index), 1), world.terms.number(index));
            let is_cleared =
                world.terms.flag(Atom::Vague("padding", vec![self.memory.version, place]), 0);
            let padding =
                if series >= PADS_NAMES { zero } else { world.terms.choose(is_cleared, zero, old) };
            bytes.push(world.terms.choose(
                goes_on,
                if index + 1 < size { own } else { zero },
                padding,
            ));
            let is_letter = world.terms.differ(own, zero);
            goes_on = world.terms.and(goes_on, is_letter);
        }
        world.names.call((0..).map(|index| to.offset_by(index)).zip(bytes.iter().copied()));
        Some(Outcome { applies: Bit::ONE, to, bytes, result: zero })
    }

    /// What a lookup gives, if `r1` is an array, with the size of its values.
    pub fn element(&self, world: &mut World) -> Option<(Word, u64)> {
        let map = world
            .map_key(self.register(world, 1))
            .filter(|key| world.environment.arrays.contains(key))?;
        let (key, &(_, size)) = (self.pointer(world, 2), world.environment.map_sizes.get(&map)?);
        let inputs = [self.read(world, &key, 4), vec![self.register(world, 1)]].concat();
        Some((world.terms.atom(Atom::Vague("element", inputs), 64, MAP), size.into()))
    }

    /// The case is an index within the array, and flags that allow an overwrite.
    fn array_update(&self, world: &mut World) -> Option<Outcome> {
        let (element, size) = self.element(world).filter(|found| found.1 <= MAX_BYTES)?;
        world.terms.known(self.register(world, 4)).filter(|flags| matches!(flags, 0 | 2))?;
        let (from, zero) = (self.pointer(world, 3), world.terms.number(0));
        let (applies, to) = (world.terms.differ(element, zero), world.terms.as_sum(element, 64));
        Some(Outcome { applies, to, bytes: self.read(world, &from, size), result: zero })
    }

    /// Whether `size` bytes at the offset in `r2` lie in the packet's linear part, and where.
    fn linear(&self, world: &mut World, is_xdp: bool, size: u64) -> (Bit, Sum) {
        let field =
            |offset: i16| Access { base: 1, offset: offset + if is_xdp { 0 } else { 76 }, size: 4 };
        let [data, end] = [0, 4].map(|offset| self.load(world, field(offset), None));
        let terms = &mut world.terms;
        let offset = terms.slice(self.cells.get(&2).copied().unwrap_or(world.unset), 0, 32);
        let (start, size, limit) =
            (terms.alu(Alu::Add, true, data, offset), terms.number(size), terms.number(0xffff));
        let past = terms.alu(Alu::Add, true, start, size);
        let (fits, is_near) = (
            terms.condition(Cond::Le, true, past, end),
            terms.condition(Cond::Le, true, offset, limit),
        );
        // No packet lies so near the end of the address space that a test of its length wraps round.
        let last = terms.number(!0x1_ffff);
        let is_impossible = terms.condition(Cond::Ge, true, data, last);
        let fits = terms.or(fits, is_impossible);
        (terms.and(fits, is_near), terms.as_sum(start, 64))
    }

    fn packet_bytes(&self, world: &mut World, helper: i32) -> Option<Outcome> {
        if helper == SKB_STORE_BYTES && world.terms.known(self.register(world, 5)) != Some(0) {
            return None;
        }
        let (buffer, size) = (self.pointer(world, 3), self.size(world, 4, MAX_BYTES)?);
        let (applies, packet) =
            self.linear(world, matches!(helper, XDP_LOAD_BYTES | XDP_STORE_BYTES), size);
        let (to, from) = if matches!(helper, SKB_LOAD_BYTES | XDP_LOAD_BYTES) {
            (buffer, packet)
        } else {
            (packet, buffer)
        };
        Some(Outcome {
            applies,
            to,
            bytes: self.read(world, &from, size),
            result: world.terms.number(0),
        })
    }

    fn checksum_update(&self, world: &mut World) -> Option<Outcome> {
        let [offset, from, new, flags] = [2, 3, 4, 5].map(|reg| self.register(world, reg));
        let (fits, to) = self.linear(world, false, 2);
        let old = self.read(world, &to, 2);
        let (old, terms) = (world.in_order(old), &mut world.terms);
        let bits = match terms.known(flags)? {
            0 if terms.known(from) == Some(0) => 32,
            size @ (2 | 4) => {
                if size == 2 {
                    16
                } else {
                    32
                }
            }
            _ => return None,
        };
        let old = terms.assemble(&old);
        let mut sum = terms.complement(old, bits);
        if terms.known(flags) != Some(0) {
            let removed = terms.complement(from, bits);
            sum = terms.add_around(sum, removed, bits);
        }
        sum = terms.add_around(sum, new, bits);
        let high = terms.slice(sum, 16, 16);
        let folded = terms.add_around(sum, high, 16);
        let checksum = terms.complement(folded, 16);
        let bytes = [0, 8].map(|low| terms.slice(checksum, low, 8)).into();
        let (applies, result) = (terms.and(fits, !terms.bits(offset)[0]), terms.number(0));
        Some(Outcome { applies, to, bytes: world.in_order(bytes), result })
    }
}

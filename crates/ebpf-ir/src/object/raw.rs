//! Bare bytecode: one program and its subprograms, as the `bpf` system call takes them.

use std::collections::BTreeSet;

use super::{Function, Object, Section};
use crate::error::malformed;
use crate::{
    Code, Endian, Entity, ForeignFormat, FuncId, Opaque, ProgramType, RawInsn, Reloc, Result, Slot,
    limits,
};

/// The slot that a call or a callback's address refers to.
fn function_reference(index: usize, raw: RawInsn) -> Option<usize> {
    let refers = raw.is_function_call() || raw.is_wide() && raw.src == RawInsn::PSEUDO_FUNCTION;
    refers.then_some((index as i64 + 1 + i64::from(raw.imm)) as usize)
}

impl Object {
    /// Reads little-endian bytecode. The first function is the program; nothing is known of its maps.
    pub fn read_raw(bytes: &[u8], program_type: ProgramType) -> Result<Object> {
        limits::enforce(bytes.len() / RawInsn::SIZE, limits::SLOTS, "slots")?;
        if bytes.starts_with(&object::elf::ELFMAG) {
            return Err(crate::Error::NotBytecode);
        }
        ForeignFormat::of(bytes).map_or(Ok(()), |format| Err(crate::Error::Foreign(format)))?;
        let mut slots = Slot::read_all(bytes, Endian::Little)
            .filter(|slots| !slots.is_empty())
            .ok_or_else(|| {
                malformed!(
                    "bytecode is one or more slots of 8 bytes, and this has {} bytes",
                    bytes.len()
                )
            })?;
        let mut starts = BTreeSet::from([0, slots.len()]);
        for (index, slot) in slots.iter().enumerate() {
            match function_reference(index, slot.raw) {
                Some(target) if target >= slots.len() => {
                    return Err(malformed!(
                        "slot {index} refers to a function outside the program"
                    ));
                }
                target => starts.extend(target),
            }
        }
        limits::enforce(starts.len() - 1, limits::FUNCTIONS, "functions")?;
        let starts = Vec::from_iter(starts);
        for (index, slot) in slots.iter_mut().enumerate() {
            if let Some(target) = function_reference(index, slot.raw) {
                slot.refer_to(FuncId::new(starts.partition_point(|&start| start < target)));
            }
        }
        let bodies = || starts.windows(2).map(|ends| &slots[ends[0]..ends[1]]);
        let pinned = !bodies().all(Slot::is_self_contained);
        let mut object = Object::default();
        let sections = [program_type.section(), Section::TEXT]
            .map(|name| object.sections.push(Section::code(name)));
        for (index, body) in bodies().enumerate() {
            let code = Code { slots: body.to_vec(), labels: Vec::new() };
            let mut function = Function::new(sections[index.min(1)], code);
            if pinned {
                function.pin(Opaque::Entangled);
            }
            object.functions.push(function);
        }
        Ok(object)
    }

    /// Writes the functions one after another, as [`Object::read_raw`] reads them.
    pub fn write_raw(&self) -> Vec<u8> {
        let mut starts = vec![0; self.functions.id_bound()];
        let mut end = 0;
        for (id, function) in self.functions.iter() {
            starts[id.index()] = end;
            end += function.code.slots.len() as i32;
        }
        let encode = |(slot, index): (&Slot, i32)| {
            let mut raw = slot.raw;
            if let Some(Reloc::Function(function)) = slot.reloc {
                raw.imm = starts[function.index()] - index - 1;
                raw.src = if raw.is_wide() { RawInsn::PSEUDO_FUNCTION } else { raw.src };
            }
            raw.to_bytes(self.endian)
        };
        self.functions
            .values()
            .flat_map(|function| &function.code.slots)
            .zip(0..)
            .flat_map(encode)
            .collect()
    }
}

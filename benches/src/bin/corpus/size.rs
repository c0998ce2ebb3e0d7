//! Slots per program under `-O size`: in its object, and cut out of it as bare bytecode.

use std::fs;

use anyhow::{Context, Result};
use ebpf_ir::{Entity, FuncId, Object, ProgramType, Reloc};

use crate::change::{Changes, signed};
use crate::objects::{Pair, groups};
use crate::optimizer::Optimizer;
use crate::table::print_table;

const PSEUDO_MAP_FD: u8 = 1;
const PSEUDO_MAP_VALUE: u8 = 2;

struct Program {
    program_type: Option<ProgramType>,
    before: u32,
    as_elf: u32,
    as_raw: Option<u32>,
}

pub fn run(pairs: &[Pair], optimizer: &Optimizer) -> Result<()> {
    let measured = pairs
        .iter()
        .map(|pair| Ok((pair, measure(pair, optimizer)?)))
        .collect::<Result<Vec<_>>>()?;
    let rows = groups(&measured, |(pair, _)| &pair.old).into_iter().map(|(name, measured)| {
        let mut row = vec![name];
        let small_kinds = ["xdp", "tracepoint"].map(ProgramType::from_name);
        for only_small_kinds in [false, true] {
            let (mut elf, mut raw) = (Changes::default(), Changes::default());
            for program in measured.iter().flat_map(|(_, programs)| programs) {
                if !only_small_kinds || small_kinds.contains(&program.program_type) {
                    elf.add("", program.before, program.as_elf);
                    program.as_raw.into_iter().for_each(|after| raw.add("", program.before, after));
                }
            }
            row.extend(
                [elf, raw]
                    .map(|changes| format!("{} of {}", signed(changes.mean()), changes.len())),
            );
        }
        row
    });
    let header = ["Objects", "All programs: ELF", "raw", "XDP and tracepoint: ELF", "raw"];
    print_table("Slots per program under -O size, mean", &header, &rows.collect::<Vec<_>>());
    Ok(())
}

fn measure(pair: &Pair, optimizer: &Optimizer) -> Result<Vec<Program>> {
    let old = Object::read(&pair.old.bytes)?;
    let new = Object::read(&optimizer.optimize(&pair.old.path, &["-O", "size"])?.0)?;
    let slots = |object: &Object, program| {
        let functions = object.reachable_functions(program).into_iter();
        functions.map(|id| object.functions[id].code.slots.len() as u32).sum()
    };
    let file = tempfile::NamedTempFile::new()?;
    let mut programs = Vec::new();
    for id in old.programs() {
        let name = old.function_name(id);
        let context = || format!("{}:{name}", pair.old.path.display());
        // Older loaders go by how a section's name starts, as in `xdp1`.
        let section = &old.sections[old.functions[id].section].name;
        let first_word = section.split(|c: char| !c.is_ascii_alphabetic()).next();
        let program_type = old.program_type(id).or_else(|| ProgramType::of_section(first_word?));
        let mut as_raw = None;
        if let (Some(program_type), Some(code)) = (program_type, bytecode(&old, id)) {
            fs::write(&file, code)?;
            let flags = ["-O", "size", "--raw", "--type", program_type.name()];
            as_raw = Some(
                optimizer.optimize(file.path(), &flags).with_context(context)?.0.len() as u32 / 8,
            );
        }
        let as_elf = slots(&new, new.function_named(&name).with_context(context)?);
        programs.push(Program { program_type, before: slots(&old, id), as_elf, as_raw });
    }
    Ok(programs)
}

/// The program as a loader would hand it to the kernel, if it refers to nothing but maps and data.
fn bytecode(object: &Object, program: FuncId) -> Option<Vec<u8>> {
    let mut code = Vec::new();
    let mut offset_in_value = None;
    for slot in &object.functions[program].code.slots {
        let mut raw = slot.raw;
        raw.imm = offset_in_value.take().unwrap_or(raw.imm);
        match slot.reloc {
            Some(Reloc::Symbol { symbol, .. }) if raw.is_wide() => {
                let ebpf_ir::Place::Section { section, offset } = object.symbols[symbol].place
                else {
                    return None;
                };
                // Any number will do for a descriptor, as long as each map has its own.
                (raw.src, raw.imm) = if object.sections[section].holds_variables() {
                    offset_in_value = Some(raw.imm + offset as i32);
                    (PSEUDO_MAP_VALUE, (object.symbols.id_bound() + section.index()) as i32)
                } else {
                    (PSEUDO_MAP_FD, symbol.index() as i32)
                };
            }
            Some(_) => return None,
            None => {}
        }
        code.extend(raw.to_bytes(ebpf_ir::Endian::Little));
    }
    (object.endian == ebpf_ir::Endian::Little).then_some(code)
}

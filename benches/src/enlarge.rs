//! Larger objects made from a real one, to see how the optimizer scales. They are not for loading.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ebpf_ir::{Binding, Code, Object, RawInsn, Reloc, Slot};

const EXIT: RawInsn = RawInsn { opcode: 0x95, dst: 0, src: 0, offset: 0, imm: 0 };
const GOTO: u8 = 0x05;
/// `*(u64 *)(r10 - 512) = r1`, and the load that undoes it.
const SAVE_CONTEXT: RawInsn = RawInsn { opcode: 0x7b, dst: 10, src: 1, offset: -512, imm: 0 };
const RESTORE_CONTEXT: RawInsn = RawInsn { opcode: 0x79, dst: 1, src: 10, offset: -512, imm: 0 };

/// The object with `times` copies of each function.
pub fn repeated(elf: &[u8], times: usize) -> Result<Vec<u8>> {
    let mut object = Object::read(elf)?;
    let originals: Vec<_> = object.functions.iter().map(|(id, _)| id).collect();
    for copy in 1..times {
        let mut copies = HashMap::new();
        for &id in &originals {
            let function = object.functions[id].clone();
            let name = format!("{}_{copy}", object.function_name(id));
            let binding = if object.is_static(id) { Binding::Local } else { Binding::Global };
            let code = Code { labels: Vec::new(), ..function.code };
            let new = object.add_function(&name, binding, function.section, code);
            object.functions[new].btf = function.btf;
            copies.insert(id, new);
        }
        for &new in copies.values() {
            for slot in &mut object.functions[new].code.slots {
                if let Some(Reloc::Function(callee)) = &mut slot.reloc {
                    *callee = copies[callee];
                }
            }
        }
    }
    Ok(object.write()?)
}

/// The object with its programs replaced by one, of nearly `slots` slots, that runs them in turn
/// and then starts over.
pub fn one_function(elf: &[u8], slots: usize) -> Result<Vec<u8>> {
    let mut object = Object::read(elf)?;
    let programs: Vec<_> = object.programs().collect();
    let mut bodies: Vec<_> = programs.iter().map(|&id| object.functions[id].clone()).collect();
    bodies.retain(|body| body.lift().is_ok() && body.code.slots.len() < i16::MAX as usize);
    ensure!(!bodies.is_empty(), "the object has no program that can be chained");

    let mut code = vec![Slot::from(SAVE_CONTEXT)];
    for body in bodies.iter().map(|body| &body.code.slots).cycle() {
        if code.len() + body.len() + 2 > slots {
            break;
        }
        code.push(RESTORE_CONTEXT.into());
        code.extend(body.iter().zip((0..body.len() as i16).rev()).map(|(&slot, to_end)| {
            match slot.raw {
                EXIT => Slot { raw: RawInsn { opcode: GOTO, offset: to_end, ..EXIT }, ..slot },
                _ => slot,
            }
        }));
    }
    code.push(EXIT.into());

    // The programs are emptied and not removed, since data may point at them.
    for id in programs {
        object.functions[id].code = Code {
            slots: vec![RawInsn { opcode: 0xb7, ..EXIT }.into(), EXIT.into()],
            labels: Vec::new(),
        };
    }
    let chain = object.add_function(
        "chain",
        Binding::Global,
        bodies[0].section,
        Code { slots: code, labels: Vec::new() },
    );
    object.functions[chain].btf = bodies[0].btf;
    Ok(object.write()?)
}

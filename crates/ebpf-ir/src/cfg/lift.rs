//! From slots to a graph.

use thiserror::Error;

use super::{Block, Cfg, Terminator};
use crate::encoding::Control;
use crate::helpers::GET_SMP_PROCESSOR_ID;
use crate::{BlockId, Callee, Code, Entity, Insn, Op, Operand, RegSet, Reloc, Size, limits};

/// Why a function is kept exactly as it is.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum Opaque {
    /// An instruction is illegal, or newer than this tool.
    #[error("the instruction in slot {slot} (opcode {opcode:#04x}) is not understood")]
    Instruction {
        /// Its index in the function.
        slot: usize,
        /// Its first byte.
        opcode: u8,
    },
    /// A placeholder stands where no operand can be unknown.
    #[error("the placeholder in slot {0} is part of a jump or a store")]
    Placeholder(usize),
    /// The jump in this slot does not land on an instruction of the function.
    #[error("the jump in slot {0} does not land on an instruction of the function")]
    Jump(usize),
    /// Control can run past the last instruction.
    #[error("it ends without an `exit` or a jump, which kernels reject")]
    NoEnd,
    /// Addresses within the function's section are kept where they cannot be updated.
    #[error("addresses within its section are stored outside the code")]
    Pinned,
    /// The function jumps through a table, and may only move as a whole.
    #[error("it has a jump table")]
    JumpTable,
    /// Other data holds addresses within the function, which may only move as a whole.
    #[error("addresses within it are stored in data")]
    AddressWithin,
    /// Control passes from one function of the section into another, other than by a call.
    #[error("another function of its section ends without an `exit`, or jumps out of itself")]
    Entangled,
    /// A symbol of the section neither lies on an instruction nor covers a whole function.
    #[error("a symbol of its section does not match the functions there")]
    StraySymbol,
    /// Moving a function could make the kernel take a number for its address.
    #[error("a read-only table of functions holds a number that could pass for an address")]
    LookalikePointer,
    /// The function is past [`limits::FUNCTION_SLOTS`].
    #[error(
        "it has more than {} slots, which is far more than a kernel loads",
        limits::FUNCTION_SLOTS
    )]
    TooLong,
    /// The function returns a value in two registers, or calls one that does.
    #[error("it passes a result of more than eight bytes")]
    WideResult,
}

impl Cfg {
    /// Builds the graph of a function. Blocks are numbered in the order of their slots.
    pub fn lift(code: &Code) -> Result<Cfg, Opaque> {
        if code.slots.len() > limits::FUNCTION_SLOTS {
            return Err(Opaque::TooLong);
        }
        let mut cfg = Cfg::default();
        let block_at = number_blocks(code)?;
        let starting_at = |slot: usize| block_at.get(slot).copied().flatten();
        let mut insns = Vec::new();
        let mut index = 0;
        while let Some(slot) = code.slots.get(index) {
            let terminator = if let Some(control) = Control::decode(slot) {
                index += 1;
                let distance = slot.raw.jump_distance().unwrap_or(0);
                let taken = starting_at((index as i64 + distance) as usize).ok_or(Opaque::NoEnd);
                let next = starting_at(index).ok_or(Opaque::NoEnd);
                if control == Control::LongGoto {
                    cfg.long_jumps = true;
                } else {
                    cfg.reach = cfg.reach.max(distance.unsigned_abs() as usize);
                }
                match control {
                    Control::Goto | Control::LongGoto => Terminator::Jump(taken?),
                    Control::If(condition) => {
                        Terminator::Branch { condition, taken: taken?, next: next? }
                    }
                    Control::MayGoto => Terminator::MayGoto { taken: taken?, next: next? },
                    Control::Exit => Terminator::Exit,
                }
            } else {
                let unknown = match slot.reloc {
                    Some(Reloc::Placeholder) => Opaque::Placeholder(index),
                    _ => Opaque::Instruction { slot: index, opcode: slot.raw.opcode },
                };
                let op = Op::decode(&code.slots[index..]).ok_or(unknown)?;
                insns.push(Insn::new(op, slot.line));
                index += op.slots();
                let Some(next) = starting_at(index) else { continue };
                Terminator::Jump(next)
            };
            freeze_fastcalls(&mut insns);
            let block =
                Block { terminator_line: slot.line, ..Block::new(insns.clone(), terminator) };
            insns.clear();
            let id = cfg.add_block(block);
            cfg.layout.push(id);
        }
        if !insns.is_empty() || cfg.layout.is_empty() {
            return Err(Opaque::NoEnd);
        }
        for &(slot, label) in code.labels.iter().rev() {
            if let Some(block) = starting_at(slot) {
                cfg[block].label = Some(label);
            }
        }
        Ok(cfg)
    }

    /// The slot at which each block of [`Cfg::lift`]'s graph starts, by the block's number.
    pub fn first_slots(code: &Code) -> Result<Vec<usize>, Opaque> {
        let starts = number_blocks(code)?.into_iter().enumerate();
        Ok(starts.filter_map(|(slot, block)| block.map(|_| slot)).collect())
    }
}

/// For each slot, the block that starts there.
fn number_blocks(code: &Code) -> Result<Vec<Option<BlockId>>, Opaque> {
    let slots = &code.slots;
    let is_insn =
        |index: usize| index < slots.len() && (index == 0 || !slots[index - 1].raw.is_wide());
    let mut starts = vec![false; slots.len() + 1];
    starts[0] = true;
    for (index, slot) in slots.iter().enumerate() {
        if let Some(distance) = slot.raw.jump_distance() {
            let target = (index as i64 + 1 + distance) as usize;
            if !is_insn(target) {
                return Err(Opaque::Jump(index));
            }
            starts[target] = true;
        }
        starts[index + 1] |= Control::decode(slot).is_some();
    }
    for &(slot, _) in code.labels.iter().filter(|label| is_insn(label.0)) {
        starts[slot] = true;
    }
    let mut ids = (0..).map(BlockId::new);
    Ok(starts[..slots.len()].iter().map(|&start| if start { ids.next() } else { None }).collect())
}

/// Freezes each call that may be `bpf_fastcall`, with the mirrored spills and fills around it.
/// The kernel deletes those, and their stack, only while they keep exactly that shape.
fn freeze_fastcalls(insns: &mut [Insn]) {
    for call in 0..insns.len() {
        let Op::Call { callee, .. } = insns[call].op else { continue };
        if !matches!(
            callee,
            Callee::Helper(GET_SMP_PROCESSOR_ID) | Callee::Extern(_) | Callee::Kfunc { .. }
        ) {
            continue;
        }
        let mirrored = |(spill, fill): &(&Insn, &Insn)| match spill.op {
            Op::Store { size: Size::B8, to, src: Operand::Reg(reg) } => {
                to.frame_offset().is_some()
                    && RegSet::CALLER_SAVED.contains(reg)
                    && fill.op == Op::load(Size::B8, reg, to)
            }
            _ => false,
        };
        let pairs = insns[..call].iter().rev().zip(&insns[call + 1..]).take_while(mirrored).count();
        if pairs > 0 {
            insns[call - pairs..=call + pairs].iter_mut().for_each(|insn| insn.frozen = true);
        }
    }
}

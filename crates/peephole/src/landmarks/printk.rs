//! Formats on the stack whose last newline DataDog's loader takes out, for kernels that add their own.
//!
//! ```text
//! r1 = 0xa6425            "%d\n", which the loader edits
//! *(u32 *)(r10 - 4) = r1
//! r1 = r10
//! r1 += -4
//! r2 = 4
//! call 6
//! ```
//!
//! It looks back from the call for each of these, without regard to jumps, and fails if one is missing.

use ebpf_ir::helpers::TRACE_PRINTK;
use ebpf_ir::{AluOp, BlockId, Callee, Cfg, CoreId, CoreValue, Endian, Op, Operand, Reg, Wide};

/// How far back the loader looks.
const LOOK_BACK: usize = 100;

type Position = (BlockId, usize);

pub(super) fn freeze(cfg: &mut Cfg, endian: Endian) {
    let is_printk = |op: &Op| matches!(op, Op::Call { callee: Callee::Helper(TRACE_PRINTK), .. });
    if !cfg.insns().any(|insn| is_printk(&insn.op)) {
        return;
    }
    let in_block = |(id, block): (BlockId, &ebpf_ir::Block)| {
        Vec::from_iter(block.insns.iter().enumerate().map(|(index, insn)| ((id, index), insn.op)))
    };
    let code = Vec::from_iter(cfg.blocks().flat_map(in_block));
    for call in (0..code.len()).filter(|&index| is_printk(&code[index].1)) {
        let Some(parts) = parts(&code[call.saturating_sub(LOOK_BACK)..call], endian) else {
            continue;
        };
        parts
            .into_iter()
            .chain([code[call].0])
            .for_each(|(block, index)| cfg[block].insns[index].frozen = true);
        let reloc = CoreId::PLACEHOLDER;
        match &mut cfg[parts[0].0].insns[parts[0].1].op {
            Op::Alu { src, .. } if let Operand::Imm(local) = *src => {
                *src = Operand::Core(CoreValue { reloc, local })
            }
            Op::Wide { value, .. } if let Wide::Int(local) = *value => {
                *value = Wide::Core(CoreValue { reloc, local })
            }
            _ => {}
        }
    }
}

/// The instructions that the loader looks for in the code before a call, the constant first.
fn parts(code: &[(Position, Op)], endian: Endian) -> Option<[Position; 5]> {
    let last_write =
        |end: usize, reg: Reg| code[..end].iter().rposition(|(_, op)| op.defs().contains(reg));
    let (size, sum) = (last_write(code.len(), Reg::R2)?, last_write(code.len(), Reg::R1)?);
    let top = last_write(sum, Reg::R1).filter(|&top| code[top].1 == Op::mov(Reg::R1, Reg::R10))?;
    let Op::Alu { op: AluOp::Add, src: Operand::Imm(start), .. } = code[sum].1 else { return None };
    let newline = i64::from(start).checked_add_unsigned(code[size].1.as_constant()?.1)? - 2;
    let (store, reg, length, byte) =
        code.iter().enumerate().rev().find_map(|(index, (_, op))| {
            let Op::Store { size, to, src: Operand::Reg(reg) } = *op else { return None };
            let byte = usize::try_from(newline - i64::from(to.frame_offset()?)).ok()?;
            (byte < size.bytes()).then_some((index, reg, size.bytes(), byte))
        })?;
    let (constant, mut bytes) = (last_write(store, reg)?, [0; 8]);
    endian.write(code[constant].1.as_constant()?.1, &mut bytes[..length]);
    (bytes[byte] == b'\n').then(|| [constant, store, top, sum, size].map(|index| code[index].0))
}

//! Whether a function's pointers into its frame go anywhere but to helpers.

use ebpf_ir::{AluOp, Callee, Cfg, Entity, Op, Operand, Reg, RegSet, Wide};

/// Whether each such pointer is formed from `r10` at once, and then only copied and given to helpers. Those
/// reach upwards from it, so nothing below the lowest is touched, however the pointers are merged.
pub(super) fn only_lends_to_helpers(cfg: &Cfg) -> bool {
    let mut at_start = vec![RegSet::EMPTY; cfg.block_bound()];
    let mut pending = Vec::from_iter(cfg.blocks().map(|(id, _)| id));
    while let Some(block) = pending.pop() {
        let (mut pointers, mut at_top) = (at_start[block.index()], RegSet::EMPTY);
        for op in cfg[block].insns.iter().map(|insn| insn.op) {
            let is_pointer = |reg| reg == Reg::R10 || pointers.contains(reg);
            let (made, is_top) = match (op, op.as_copy()) {
                (_, Some((_, src))) => (is_pointer(src), src == Reg::R10),
                (Op::Alu { op: AluOp::Add, dst, src: Operand::Imm(_), .. }, _)
                    if at_top.contains(dst) =>
                {
                    (true, false)
                }
                (Op::Wide { value: Wide::Function(_), .. }, _) => return false,
                (Op::Call { callee: Callee::Helper(_), .. }, _) => (false, false),
                (Op::Store { src: Operand::Reg(Reg::R10), .. }, _) => return false,
                _ if op.access().is_some() && !(op.uses() - Reg::R10).iter().any(is_pointer) => {
                    (false, false)
                }
                _ if op.uses().iter().any(is_pointer) => return false,
                _ => (false, false),
            };
            let with =
                |regs: RegSet, is_in| if is_in { regs | op.defs() } else { regs - op.defs() };
            (pointers, at_top) = (with(pointers, made), with(at_top, is_top));
        }
        for next in cfg[block].terminator.successors() {
            let joined = at_start[next.index()] | pointers;
            if std::mem::replace(&mut at_start[next.index()], joined) != joined {
                pending.push(next);
            }
        }
    }
    true
}

//! Makes room in a function's frame.

use super::Cfg;
use crate::{AluOp, Insn, Offset, Op, Operand, Reg, Role, Width};

impl Cfg {
    /// Moves the frame down. Room at its top is safe whatever the function does with its pointers, as
    /// the verifier let it reach nothing above `r10`. Fails if `r10` itself is stored or compared.
    pub fn move_frame(&mut self, bytes: i16) -> Option<()> {
        for id in self.layout.clone() {
            let block = &mut self[id];
            if block.terminator.uses().contains(Reg::R10) {
                return None;
            }
            let mut insns = std::mem::take(&mut block.insns).into_iter().peekable();
            while let Some(mut insn) = insns.next() {
                let mut uses = 0;
                insn.op.visit_named_regs(|reg, role| {
                    uses += usize::from(*reg == Reg::R10 && role != Role::Def)
                });
                let mut correction = None;
                match (uses, &mut insn.op) {
                    (0, _) => {}
                    (1, Op::Alu { op: AluOp::Mov | AluOp::Add, width: Width::W64, dst, .. }) => {
                        let dst = *dst;
                        let added = |next: &Insn| match next.op {
                            Op::Alu { src: Operand::Imm(imm), .. }
                                if next.op == Op::alu64(AluOp::Add, dst, imm) =>
                            {
                                Some(imm)
                            }
                            _ => None,
                        };
                        let offset =
                            insns.next_if(|next| added(next).is_some()).as_ref().and_then(added);
                        correction = Some(Op::alu64(
                            AluOp::Add,
                            dst,
                            offset.unwrap_or(0).checked_sub(bytes.into())?,
                        ));
                    }
                    (1, op) => {
                        let address = op.address_mut()?;
                        address.offset = Offset::Const(address.frame_offset()?.checked_sub(bytes)?);
                    }
                    _ => return None,
                }
                block.insns.push(insn);
                block.insns.extend(correction.map(|op| Insn::new(op, insn.line)));
            }
        }
        Some(())
    }
}

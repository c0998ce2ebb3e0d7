//! From a graph to slots.

use super::relax::{Assembly, Item};
use super::{Cfg, Order, Terminator};
use crate::encoding::Control;
use crate::{Code, Entity, Result, Slot};

impl Cfg {
    /// Writes the blocks in layout order. Jumps that reach too far are relayed, never wrapped.
    pub fn lower(&self) -> Result<Code> {
        let order = Order::new(self);
        let mut assembly = Assembly::new(self.block_bound());
        // A function with any line information needs it on its first instruction.
        let first_line = |(_, block): (_, &super::Block)| {
            block.insns.iter().find_map(|insn| insn.line).or(block.terminator_line)
        };
        let mut line = self.blocks().find_map(first_line);
        for (position, (id, block)) in self.blocks().enumerate() {
            assembly.items.push(Item::Label(id.index()));
            for insn in &block.insns {
                line = insn.line.or(line);
                let (first, second) = insn.op.encode();
                let slots = [first].into_iter().chain(second).enumerate();
                assembly.items.extend(slots.map(|(half, slot)| Item::Slot {
                    slot: Slot { line, ..slot },
                    glued: insn.frozen || half > 0,
                }));
            }
            let mut jump = |control, target: usize| {
                line = block.terminator_line.or(line);
                assembly.items.push(Item::Jump { control, target, line });
            };
            match block.terminator {
                Terminator::Branch { condition, taken, .. } => {
                    jump(Control::If(condition), taken.index())
                }
                Terminator::MayGoto { taken, .. } => jump(Control::MayGoto, taken.index()),
                Terminator::Exit => jump(Control::Exit, id.index()),
                Terminator::Jump(_) => {}
            }
            if let Some(next) = block.terminator.fall_through() {
                // Linux 6.1 rejects a loop that is closed by anything but a jump.
                let closes_loop =
                    block.terminator.taken().is_none() && order.is_back_edge(id, next);
                // Linux 6.12 rejects `may_goto +0`.
                let is_empty_body = block.terminator == Terminator::MayGoto { taken: next, next };
                if closes_loop || is_empty_body || self.layout.get(position + 1) != Some(&next) {
                    jump(Control::Goto, next.index());
                }
            }
        }
        let (slots, offsets) = assembly.finish(self.reach, self.long_jumps)?;
        let labels =
            self.blocks().filter_map(|(id, block)| Some((offsets[id.index()], block.label?)));
        Ok(Code { slots, labels: labels.collect() })
    }
}

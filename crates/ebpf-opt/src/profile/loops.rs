//! The loops of a function, by slot.

use ebpf_ir::{Cfg, Code, Entity, Order};

/// How loops nest. Each goes by the slot of its header.
#[derive(Default)]
pub(super) struct Loops {
    first_slots: Vec<usize>,
    /// For each block, the header of the innermost loop that it lies in and does not head.
    parents: Vec<Option<usize>>,
    is_header: Vec<bool>,
}

impl Loops {
    /// Code that is not understood has none.
    pub fn of(code: &Code) -> Loops {
        let (Ok(cfg), Ok(first_slots)) = (Cfg::lift(code), Cfg::first_slots(code)) else {
            return Loops::default();
        };
        let (order, count) = (Order::new(&cfg), first_slots.len());
        let mut predecessors = vec![Vec::new(); count];
        for &block in order.blocks() {
            cfg[block].terminator.successors().for_each(|to| predecessors[to.index()].push(block));
        }
        let (mut parents, mut is_header) = (vec![None; count], vec![false; count]);
        // Inner headers come later in the order, so each block is first reached from its innermost.
        let mut outermost = Vec::from_iter(cfg.blocks().map(|(id, _)| id));
        for &header in order.blocks().iter().rev().filter(|&&block| order.is_loop_header(block)) {
            is_header[header.index()] = true;
            let mut due = predecessors[header.index()].clone();
            while let Some(mut block) = due.pop() {
                while outermost[block.index()] != block {
                    outermost[block.index()] = outermost[outermost[block.index()].index()];
                    block = outermost[block.index()];
                }
                if order.position(block) > order.position(header) {
                    (parents[block.index()], outermost[block.index()]) =
                        (Some(header.index()), header);
                    due.extend(&predecessors[block.index()]);
                }
            }
        }
        Loops { first_slots, parents, is_header }
    }

    /// The loops around `slot`, from the innermost.
    pub fn around(&self, slot: usize) -> impl Iterator<Item = usize> {
        let block = self.first_slots.partition_point(|&first| first <= slot).checked_sub(1);
        std::iter::successors(block, |&block| self.parents[block])
            .filter(|&block| self.is_header[block])
            .map(|header| self.first_slots[header])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loops_nest_and_end() {
        let code = "r0 = 0\nouter:\nr1 = 0\ninner:\nr1 += 1\nif r1 < 4 goto inner\n\
            r0 += 1\nif r0 < 4 goto outer\nexit";
        let loops = Loops::of(&ebpf_ir::text::assemble(code).unwrap());
        let around = Vec::from_iter((0..7).map(|slot| Vec::from_iter(loops.around(slot))));
        let expected: [&[usize]; 7] = [&[], &[1], &[2, 1], &[2, 1], &[1], &[1], &[]];
        assert_eq!(around, expected);
    }
}

//! Folds arithmetic on a choice between constants into the constants.
//!
//! ```text
//!     r4 = 1                      r4 = 16
//!     if r2 > 255 goto a          if r2 > 255 goto a
//!     r4 = 0                      r4 = 0
//! a:  r4 <<= 4                a:
//! ```

use std::collections::BTreeMap;

use ebpf_ir::{BlockId, Entity, Op, Operand, Reg};

use crate::handovers::Handover;
use crate::unit::{Change, Unit};

/// The new constant for each handover, and the index of the instruction that they make needless.
fn folded(unit: &Unit, target: BlockId, reg: Reg, sites: &[&Handover]) -> Option<(Vec<Op>, usize)> {
    let insns = &unit.cfg()[target].insns;
    let index = insns.iter().position(|insn| insn.op.regs().contains(reg))?;
    let Op::Alu { op, width, src: Operand::Imm(imm), .. } = insns[index].op else { return None };
    (!insns[index].frozen).then_some(())?;
    let fold = |site: &&Handover| {
        // The verifier knows nothing of a quotient, and would start to tell the paths apart by it.
        let (_, value) = unit.cfg()[site.block].insns[site.index]
            .op
            .as_constant()
            .filter(|_| !op.is_division())?;
        Some(Op::constant(reg, op.apply(width, value, imm as u64)))
            .filter(|constant| constant.slots() == 1)
    };
    Some((sites.iter().map(fold).collect::<Option<_>>()?, index))
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let mut selects = BTreeMap::<(BlockId, Reg), Vec<&Handover>>::new();
    for site in unit.handovers() {
        if let Some((reg, _)) = unit.cfg()[site.block].insns[site.index].op.as_constant() {
            selects.entry((site.target, reg)).or_default().push(site);
        }
    }
    let predecessors = unit.cfg().predecessor_counts();
    let (mut replacements, mut deletions) = (Vec::new(), Vec::new());
    for (&(target, reg), sites) in &selects {
        let is_complete = sites.iter().map(|site| site.sources.len()).sum::<usize>()
            == predecessors[target.index()] as usize;
        if let Some((constants, index)) =
            is_complete.then(|| folded(unit, target, reg, sites)).flatten()
            && unit.cx.fuel.take()
        {
            replacements.extend(sites.iter().map(|site| (site.block, site.index)).zip(constants));
            deletions.push((target, index));
        }
    }
    deletions.sort_unstable();
    unit.edit(|cfg, _| {
        replacements
            .iter()
            .for_each(|&((block, index), constant)| cfg[block].insns[index].op = constant);
        deletions.iter().rev().for_each(|&(block, index)| _ = cfg[block].insns.remove(index));
        Change::Instructions.times(deletions.len())
    });
    deletions.len()
}

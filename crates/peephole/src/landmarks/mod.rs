//! Instructions that a loader or the kernel looks for, and that must therefore keep their shape.
//!
//! They are frozen before the passes run. What freezing cannot hold is put right afterwards.

mod printk;
mod settings;

use std::collections::BTreeSet;

use ebpf_ir::analysis::{Environment, Flow, Region};
use ebpf_ir::context::Timestamp;
use ebpf_ir::context::skb::TSTAMP_TYPE;
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{
    AluOp, BlockId, Callee, Cfg, CoreId, FuncId, Insn, Object, Offset, Op, Operand, Order, Place,
    ProgramType, Reg, Reloc, Size, SymbolId, Terminator, Wide,
};

use self::settings::Settings;

/// What the landmarks of one object depend on.
pub(crate) struct Conventions {
    settings: Option<Settings>,
    undefined: BTreeSet<SymbolId>,
    /// The relocations that name `tstamp_type`. A program's own `struct __sk_buff` may have it anywhere.
    tstamp_relocs: BTreeSet<CoreId>,
    /// Whether some function may read it.
    may_read_tstamp_type: bool,
}

impl Conventions {
    pub fn new(object: &Object) -> Conventions {
        let undefined =
            object.symbols.iter().filter(|(_, symbol)| symbol.place == Place::Undefined);
        let mut slots = object.functions.values().flat_map(|function| &function.code.slots);
        let names_field = |id: &CoreId| {
            object.relocated_field(*id).and_then(Timestamp::named) == Some(Timestamp::Type)
        };
        let tstamp_relocs: BTreeSet<CoreId> =
            object.core_relocs.iter().map(|(id, _)| id).filter(names_field).collect();
        Conventions {
            settings: Settings::of(object),
            undefined: undefined.map(|(id, _)| id).collect(),
            may_read_tstamp_type: !tstamp_relocs.is_empty()
                || slots.any(|slot| {
                    slot.raw.offset == TSTAMP_TYPE
                        && matches!(Op::decode(&[*slot]), Some(Op::Load { size: Size::B1, .. }))
                }),
            tstamp_relocs,
        }
    }

    fn is_at_tstamp_type(&self, op: &Op) -> bool {
        let Op::Load { size, from, .. } = *op else { return false };
        match from.offset {
            Offset::Const(offset) => (offset, size) == (TSTAMP_TYPE, Size::B1),
            Offset::Core(offset) => self.tstamp_relocs.contains(&offset.reloc),
        }
    }
}

/// What one function had before the passes.
pub(crate) struct Landmarks {
    /// Whether it is a subprogram that ends in its only `exit`. A loader may replace it up to there.
    pub ends_in_only_exit: bool,
    misread_tests: usize,
    /// Its reads of `tstamp_type` and its callees, which may have more.
    tstamp_reads: Option<(usize, BTreeSet<FuncId>)>,
}

impl Landmarks {
    pub fn freeze(
        cfg: &mut Cfg,
        conventions: &Conventions,
        env: &Environment,
        is_program: bool,
    ) -> Landmarks {
        cfg.for_each_block(|_, block| freeze_tail_calls(&mut block.insns));
        printk::freeze(cfg, env.globals.endian);
        let is_placeholder = |op: &Op| op.encode().0.reloc == Some(Reloc::Placeholder);
        cfg.for_each_block(|_, block| {
            let relocated = block.insns.iter_mut().filter(|insn| {
                matches!(insn.op, Op::Alu { src: Operand::Core(_), .. } | Op::Wide { .. })
            });
            relocated.for_each(|insn| insn.frozen |= is_placeholder(&insn.op));
        });
        if is_program {
            freeze_opening(cfg, conventions);
        }
        let misread_tests =
            conventions.settings.as_ref().map_or(0, |settings| settings.freeze(cfg, env.globals));
        let is_tc =
            [ProgramType::SchedCls, ProgramType::SchedAct].map(|ty| env.runs_in.contains(ty));
        let tstamp_reads = (conventions.may_read_tstamp_type && is_tc.contains(&true))
            .then(|| {
                freeze_tstamp_reads(cfg, conventions, env);
                tstamp_reads(cfg, conventions)
            })
            .filter(|(reads, callees)| *reads > 0 || !callees.is_empty());
        let ends_in_only_exit = !is_program && exits(cfg).eq(cfg.layout.last().copied());
        Landmarks { ends_in_only_exit, misread_tests, tstamp_reads }
    }

    /// Puts right what it can after the passes, and says whether all is as loaders need it.
    pub fn restore(&self, cfg: &mut Cfg, conventions: &Conventions) -> bool {
        let exit = exits(cfg).next();
        if let Some(exit) = exit.filter(|_| self.ends_in_only_exit) {
            cfg.layout.retain(|&block| block != exit);
            cfg.layout.push(exit);
        }
        conventions
            .settings
            .as_ref()
            .is_none_or(|settings| settings.restore(cfg, self.misread_tests))
            && self
                .tstamp_reads
                .as_ref()
                .is_none_or(|before| *before == tstamp_reads(cfg, conventions))
    }
}

fn exits(cfg: &Cfg) -> impl Iterator<Item = BlockId> {
    cfg.blocks().filter(|(_, block)| block.terminator == Terminator::Exit).map(|(id, _)| id)
}

/// Cilium's loader deletes each program that no `r2 = map; r3 = slot; call 12` names.
fn freeze_tail_calls(insns: &mut [Insn]) {
    for start in 0..insns.len().saturating_sub(2) {
        let triple = &mut insns[start..start + 3];
        if let Op::Call { callee: Callee::Helper(TAIL_CALL), .. } = triple[2].op
            && let Op::Alu { op: AluOp::Mov, dst: Reg::R3, src: Operand::Imm(_), .. } = triple[1].op
            && let Op::Wide { dst: Reg::R2, .. } = triple[0].op
        {
            triple.iter_mut().for_each(|insn| insn.frozen = true);
        }
    }
}

/// DataDog's loader puts a test that bypasses the program in the place of a load of an undefined
/// symbol, which nothing uses and which must be one of the first two instructions.
fn freeze_opening(cfg: &mut Cfg, conventions: &Conventions) {
    let entry = cfg.entry();
    let insns = &mut cfg[entry].insns;
    let is_marker = |insn: &Insn| matches!(insn.op, Op::Wide { value: Wide::Symbol { symbol, .. }, .. } if conventions.undefined.contains(&symbol));
    if let Some(marker) = insns.iter().take(2).rposition(is_marker) {
        insns[..=marker].iter_mut().for_each(|insn| insn.frozen = true);
    }
}

/// Once the verifier has seen a read of `tstamp_type`, `tstamp` means something else in the whole program.
fn freeze_tstamp_reads(cfg: &mut Cfg, conventions: &Conventions, env: &Environment) {
    let (mut reads, mut index) = (Vec::new(), 0);
    Flow::walk(cfg, &Order::new(cfg), env, |block, op, state| {
        if let Some(op @ Op::Load { from, .. }) = op
            && conventions.is_at_tstamp_type(op)
            && state[from.base].region().may_overlap(Region::Context)
        {
            reads.push((block, index));
        }
        index = if op.is_some() { index + 1 } else { 0 };
    });
    reads.into_iter().for_each(|(block, index)| cfg[block].insns[index].frozen = true);
}

/// A branch that the passes decide takes frozen code with it, which the verifier may have seen.
fn tstamp_reads(cfg: &Cfg, conventions: &Conventions) -> (usize, BTreeSet<FuncId>) {
    let callee = |insn: &Insn| match insn.op {
        Op::Call { callee: Callee::Function(id), .. }
        | Op::Wide { value: Wide::Function(id), .. } => Some(id),
        _ => None,
    };
    let reads = cfg.insns().filter(|insn| insn.frozen && conventions.is_at_tstamp_type(&insn.op));
    (reads.count(), cfg.insns().filter_map(callee).collect())
}

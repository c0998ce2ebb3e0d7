//! Inlines static functions where that takes no more slots. A function that the compiler left may be a
//! target of `freplace` or `fentry`, or a stub that a loader replaces, so only `-O size` does this.
//!
//! The callee's frame goes below the caller's. Its `r6` to `r9` move to ones that are free at the call;
//! if there are too few, the call stays.

use std::collections::{BTreeSet, HashMap, HashSet};

use ebpf_ir::analysis::{Environment, FRAME_BYTES, Globals, Liveness, Notes, stack_reach};
use ebpf_ir::helpers::{Effect, TAIL_CALL};
use ebpf_ir::{
    AluOp, BlockId, Callee, Cfg, FuncId, Insn, Object, Offset, Op, Operand, Order, Reg, RegSet,
    Reloc, Terminator, Width,
};

use crate::Options;
use crate::fuel::Fuel;
use crate::signatures::Signatures;

/// A body of up to this many slots, exit included, is no larger than the call and the moves around it.
const TINY_SLOTS: usize = 2;
/// Linux 6.1 rounds each frame up to this.
const FRAME_ALIGN: usize = 32;

pub(crate) struct Inliner<'a> {
    pub globals: &'a Globals,
    pub options: &'a Options,
    pub signatures: &'a Signatures,
    pub fuel: &'a Fuel,
}

/// A function that calls no other, and may be inlined.
struct Leaf {
    cfg: Cfg,
    depth: usize,
    saved: RegSet,
    sets_result: bool,
}

impl Inliner<'_> {
    /// Inlines one level of calls, and returns each call that went, as its caller and its callee.
    pub fn run(
        &self,
        object: &mut Object,
        removable: &BTreeSet<FuncId>,
        leave: &HashSet<FuncId>,
    ) -> Vec<(FuncId, FuncId)> {
        let mut references = HashMap::<FuncId, usize>::new();
        for slot in object.functions.values().flat_map(|function| &function.code.slots) {
            if let Some(Reloc::Function(id)) = slot.reloc {
                *references.entry(id).or_default() += 1;
            }
        }
        let is_cheap = |id: &FuncId| {
            references.get(id).is_some_and(|&count| {
                count == 1 || object.functions[*id].code.slots.len() <= TINY_SLOTS
            })
        };
        let leaves: HashMap<FuncId, Leaf> = removable
            .iter()
            .filter(|id| is_cheap(id))
            .filter_map(|&id| Some((id, self.leaf(object, id)?)))
            .collect();
        let calls_leaf = |(id, function): &(FuncId, &ebpf_ir::Function)| {
            !leave.contains(id)
                && function.code.referenced_functions().any(|callee| leaves.contains_key(&callee))
        };
        let callers: Vec<FuncId> =
            object.functions.iter().filter(calls_leaf).map(|(id, _)| id).collect();
        let inline = |id: FuncId| {
            let (cfg, callees) =
                self.inline_into(object, id, &leaves, !references.contains_key(&id))?;
            object.functions[id].code = cfg.lower().ok()?;
            Some(callees.into_iter().map(move |callee| (id, callee)))
        };
        callers.into_iter().filter_map(inline).flatten().collect()
    }

    fn leaf(&self, object: &Object, id: FuncId) -> Option<Leaf> {
        let (code, cfg) = (&object.functions[id].code, self.signatures.lift(object, id).ok()?);
        // A tail call or a packet load leaves only the function that makes it.
        let is_movable = |insn: &Insn| {
            let names_frame = insn.op.uses().contains(Reg::R10);
            let is_access = insn.op.access().is_some_and(|(at, _)| at.frame_offset().is_some())
                && !matches!(
                    insn.op,
                    Op::Store { src: Operand::Reg(Reg::R10), .. }
                        | Op::Atomic { src: Reg::R10, .. }
                );
            !insn.frozen
                && !matches!(insn.op, Op::PacketLoad { .. })
                && (!names_frame || is_access || insn.op.as_copy().is_some())
        };
        // Each call of a function has a `may_goto` budget of its own.
        let is_plain = |(_, block): (BlockId, &ebpf_ir::Block)| {
            !matches!(block.terminator, Terminator::MayGoto { .. })
                && !block.terminator.uses().contains(Reg::R10)
        };
        let is_leaf = code.referenced_functions().next().is_none() && !code.calls_helper(TAIL_CALL);
        let counts_frames = cfg.insns().any(|insn| matches!(insn.op, Op::Call { callee, .. } if callee.helper().is_some_and(|helper| helper.has(Effect::TracesStack))));
        if !is_leaf || counts_frames || !cfg.insns().all(is_movable) || !cfg.blocks().all(is_plain)
        {
            return None;
        }
        let (order, env) =
            (Order::new(&cfg), Environment::new(object, self.globals, id, self.options.target));
        let depth = stack_reach(&cfg, &env);
        let liveness = Liveness::new(&cfg, &order, &Notes::new(&cfg, &order, &env), &env);
        let sets_result = !liveness.before(cfg.entry()).regs.contains(Reg::R0);
        let named = cfg.insns().fold(RegSet::EMPTY, |regs, insn| regs | insn.op.regs());
        Some(Leaf {
            saved: named & RegSet::CALLEE_SAVED,
            depth: depth.next_multiple_of(8),
            cfg,
            sets_result,
        })
    }

    fn inline_into(
        &self,
        object: &Object,
        id: FuncId,
        leaves: &HashMap<FuncId, Leaf>,
        is_root: bool,
    ) -> Option<(Cfg, Vec<FuncId>)> {
        let mut cfg = self.signatures.lift(object, id).ok()?;
        cfg.remove_unreachable();
        let (order, env) =
            (Order::new(&cfg), Environment::new(object, self.globals, id, self.options.target));
        let notes = Notes::new(&cfg, &order, &env);
        let liveness = Liveness::new(&cfg, &order, &notes, &env);
        let depth = stack_reach(&cfg, &env).next_multiple_of(8);
        // A deeper frame would count against every other call that the function makes, or that leads to it.
        let callees: BTreeSet<FuncId> = object.functions[id].code.referenced_functions().collect();
        let can_deepen = is_root
            && object.is_program(id)
            && callees.len() == 1
            && !cfg.insns().any(|insn| {
                insn.frozen || matches!(insn.op, Op::Call { callee: Callee::Extern(_), .. })
            });
        let (mut layout, mut inlined) = (Vec::new(), Vec::new());
        for (block, mut needs) in
            Vec::from_iter(cfg.blocks().map(|(block, _)| (block, liveness.after(&cfg, block))))
        {
            let mut pieces = Vec::new();
            needs.step_terminator(cfg[block].terminator, notes.at_end(block));
            for (index, note) in notes.of(block).iter().enumerate().rev().skip(1) {
                let op = cfg[block].insns[index].op;
                if let Op::Call { callee: Callee::Function(callee), .. } = op
                    && let Some(leaf) = leaves.get(&callee)
                    && let free = RegSet::CALLEE_SAVED - needs.regs
                    && free.len() >= leaf.saved.len()
                    // The caller could come to return a stack address that it had left in `r0`.
                    && (leaf.sets_result || !needs.regs.contains(Reg::R0))
                    // A second visit would find the frame used, where a call finds it fresh.
                    && (leaf.depth == 0 || can_deepen && !order.in_loop(block) && inlined.is_empty())
                    && (depth + leaf.depth).next_multiple_of(FRAME_ALIGN) <= FRAME_BYTES.into()
 && self.fuel.take()
                {
                    let rest = cfg.split_block(block, index + 1);
                    let body = splice(&mut cfg, leaf, free, depth, rest);
                    cfg[block].insns.pop();
                    cfg[block].terminator = Terminator::Jump(body[0]);
                    pieces.extend([rest].into_iter().chain(body.into_iter().rev()));
                    inlined.push(callee);
                }
                needs.step(&op, note, &env);
            }
            layout.extend([block].into_iter().chain(pieces.into_iter().rev()));
        }
        cfg.layout = layout;
        cfg.remove_unreachable();
        (!inlined.is_empty()).then_some((cfg, inlined))
    }
}

/// Copies the leaf's blocks into `cfg`, with its frame `depth` bytes lower and its exits going to `rest`.
fn splice(cfg: &mut Cfg, leaf: &Leaf, free: RegSet, depth: usize, rest: BlockId) -> Vec<BlockId> {
    let mut names = Reg::ALL;
    leaf.saved.iter().zip(free.iter()).for_each(|(old, new)| names[old.index()] = new);
    let body = cfg.import(&leaf.cfg);
    for &id in &body {
        let block = &mut cfg[id];
        for mut insn in std::mem::take(&mut block.insns) {
            insn.op.visit_named_regs(|reg, _| *reg = names[reg.index()]);
            if let Some(ebpf_ir::Address { base: Reg::R10, offset: Offset::Const(offset) }) =
                insn.op.address_mut()
            {
                *offset -= depth as i16;
            }
            block.insns.push(insn);
            if let Some((dst, Reg::R10)) = insn.op.as_copy().filter(|_| depth > 0) {
                let lower = Op::Alu {
                    op: AluOp::Add,
                    width: Width::W64,
                    dst,
                    src: (-(depth as i32)).into(),
                };
                block.insns.push(Insn { op: lower, ..insn });
            }
        }
        match &mut block.terminator {
            Terminator::Exit => block.terminator = Terminator::Jump(rest),
            Terminator::Branch { condition, .. } => {
                condition.left = names[condition.left.index()];
                condition.right =
                    condition.right.reg().map_or(condition.right, |reg| names[reg.index()].into());
            }
            Terminator::Jump(_) | Terminator::MayGoto { .. } => {}
        }
    }
    body
}

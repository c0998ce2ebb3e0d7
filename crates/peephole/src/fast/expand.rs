//! Carries out plans in a function's graph.
//!
//! Plans that need a newer kernel than the target go into a second copy of the function. One test at
//! the entry chooses between the copies, so old kernels verify the code that they did, and the loader's
//! answer makes the other copy dead.

use std::collections::{BTreeSet, HashMap};

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    AluOp, Block, BlockId, Builder, Cfg, CoreValue, Entity, KernelTest, Op, Operand, Order, Reg,
    RegSet, Relation, Terminator,
};

use super::imports::Imports;
use super::plan::{Edit, Plan};
use super::scene::Position;
use super::writer::Writer;

/// The function with the plans in it, and the slots that each added. With `keeps_one_exit` the copies share theirs.
pub(crate) fn expand(
    cfg: &Cfg,
    plans: &[&Plan],
    imports: &Imports,
    keeps_one_exit: bool,
) -> (Cfg, Vec<usize>) {
    let (mut new, mut added) = (cfg.clone(), vec![0; plans.len()]);
    let numbered = |is_wanted: fn(&Plan) -> bool| {
        Vec::from_iter(plans.iter().copied().enumerate().filter(|it| is_wanted(it.1)))
    };
    write(&mut new, &numbered(|plan| !plan.is_for_old_kernels), imports, &mut added);
    let tests = BTreeSet::from_iter(plans.iter().flat_map(|plan| plan.tests()));
    if let Some(first) = plans.iter().position(|plan| plan.tests().next().is_some()) {
        let mut old = cfg.clone();
        let suited = numbered(|plan| plan.is_for_old_kernels || plan.tests().next().is_none());
        write(&mut old, &suited, imports, &mut added);
        choose_between(&mut new, old, &tests, imports, keeps_one_exit);
        added[first] += cfg.slots() + 2 * tests.len();
    }
    (new, added)
}

/// Each plan has its place in `added`.
fn write(cfg: &mut Cfg, plans: &[(usize, &Plan)], imports: &Imports, added: &mut [usize]) {
    let edits =
        plans.iter().flat_map(|&(index, plan)| plan.edits.iter().map(move |edit| (index, edit)));
    let mut edits: Vec<(usize, &Edit)> = edits.collect();
    edits.sort_by_key(|(_, edit)| std::cmp::Reverse(edit.at));
    // Each call gets a block of its own, and what follows it another.
    let mut blocks: HashMap<Position, (BlockId, BlockId)> = HashMap::new();
    let mut by_block: HashMap<BlockId, Vec<(usize, &Edit)>> = HashMap::new();
    for &(plan, edit @ &Edit { at: (block, index), .. }) in &edits {
        let rest = cfg.split_block(block, index + 1);
        cfg[block].terminator_line = cfg[block].insns[index].line;
        blocks.insert(edit.at, (cfg.split_block(block, index), rest));
        by_block.entry(block).or_default().push((plan, edit));
    }
    for block in std::mem::take(&mut cfg.layout) {
        cfg.layout.push(block);
        let mut head = block;
        for &(plan, edit) in by_block.get(&block).into_iter().flatten().rev() {
            let (helper, rest) = blocks[&edit.at];
            let (start, slots) = (cfg.layout.len() - 1, body_slots(&cfg[head]) + 1);
            let mut code = Builder::at(cfg, head);
            code.line = code.cfg[helper].insns[0].line;
            let mut writer = Writer::new(code, imports, helper);
            (edit.write)(&mut writer);
            writer.code.end(Terminator::Jump(blocks[&edit.until].1));
            let written: usize = cfg.layout[start..].iter().map(|&it| body_slots(&cfg[it])).sum();
            added[plan] += written.saturating_sub(slots);
            cfg.layout.push(rest);
            head = rest;
        }
    }
}

fn body_slots(block: &Block) -> usize {
    let branch = usize::from(block.terminator.taken().is_some());
    block.insns.iter().map(|insn| insn.op.slots()).sum::<usize>() + branch
}

/// Makes `new` go on in `old` where one of `tests` fails.
fn choose_between(
    new: &mut Cfg,
    mut old: Cfg,
    tests: &BTreeSet<KernelTest>,
    imports: &Imports,
    keeps_one_exit: bool,
) {
    // A loader may look for the opening instructions, so they stay first.
    let entry = new.entry();
    let mut opening = new[entry].insns.iter().take_while(|insn| insn.frozen).count();
    let live = LiveRegisters::new(&old, &Order::new(&old));
    let spare = |opening| (RegSet::WRITABLE - live.before(&old, entry, opening)).iter().next();
    if new.predecessor_counts()[entry.index()] > 1 || spare(opening).is_none() {
        opening = 0;
    }
    let spare = spare(opening).unwrap_or(Reg::R0);
    let line = old.insns().find_map(|insn| insn.line);
    let insns = Vec::from_iter(new[entry].insns.drain(..opening));
    old[entry].insns.drain(..opening);
    let (body, others) = (std::mem::take(&mut new.layout), new.import(&old));
    let start = new.insert_block(None, Block::new(insns, Terminator::Exit));
    let mut code = Builder::at(new, start);
    code.line = line;
    for test in tests {
        let exists = Operand::Core(CoreValue { reloc: imports.tests[test], local: 1 });
        code.ops([Op::alu32(AluOp::Mov, spare, exists)]);
        code.branch(spare, Relation::Eq, 0, others[0]);
    }
    code.end(Terminator::Jump(entry));
    new.layout.extend(body.into_iter().chain(others));
    if keeps_one_exit {
        let exit = new.add_block(Block::new(Vec::new(), Terminator::Exit));
        new.for_each_block(|_, block| {
            if block.terminator == Terminator::Exit {
                block.terminator = Terminator::Jump(exit);
            }
        });
        new.layout.push(exit);
    }
}

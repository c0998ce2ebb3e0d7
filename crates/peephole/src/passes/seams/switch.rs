//! Tidies what is left of a chain of rules: a run of tests of one value becomes a search.
//!
//! ```text
//! if r5 == 53 goto a            if r5 > 80 goto upper
//! if r5 == 443 goto b     =>    if r5 == 53 goto a
//! if r5 == 80 goto c            if r5 == 80 goto c
//! ...                           ...
//! ```

use std::collections::BTreeMap;

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    Block, BlockId, Cfg, Condition, Entity, Operand, Order, Reg, Relation, Terminator, Width,
};

use crate::fuel::Fuel;

/// Shorter runs are as fast in line.
const MIN_CASES: usize = 8;
const CASES_IN_LINE: usize = 3;

/// A test of a register against a number that reads the same at either width.
struct Case {
    reg: Reg,
    width: Width,
    value: i32,
    equal: BlockId,
    different: BlockId,
}

fn case(terminator: Terminator) -> Option<Case> {
    let Terminator::Branch { condition, taken, next } = terminator else { return None };
    let Condition { relation, width, left: reg, right: Operand::Imm(value) } = condition else {
        return None;
    };
    match relation {
        Relation::Eq => Some(Case { reg, width, value, equal: taken, different: next }),
        Relation::Ne => Some(Case { reg, width, value, equal: next, different: taken }),
        _ => None,
    }
}

fn outside_loops(order: &Order) -> impl DoubleEndedIterator<Item = BlockId> {
    order.blocks().iter().copied().filter(|&block| !order.in_loop(block))
}

/// Removes the copies and the empty blocks that stand between tests.
pub(crate) fn straighten(cfg: &mut Cfg, fuel: &Fuel) {
    let order = Order::new(cfg);
    let liveness = LiveRegisters::new(cfg, &order);
    for block in outside_loops(&order).rev() {
        test_original(cfg, block, &liveness, fuel);
        let mut terminator = cfg[block].terminator;
        terminator.retarget(|next| match cfg[next] {
            Block { ref insns, terminator: Terminator::Jump(onward), .. }
                if insns.is_empty() && !order.in_loop(next) && fuel.take() =>
            {
                onward
            }
            _ => next,
        });
        cfg[block].terminator = terminator;
    }
    cfg.remove_unreachable();
}

pub(crate) fn make_searches(cfg: &mut Cfg, fuel: &Fuel) {
    let order = Order::new(cfg);
    let (liveness, predecessors) = (LiveRegisters::new(cfg, &order), cfg.predecessor_counts());
    let (mut is_absorbed, mut trees) = (vec![false; cfg.block_bound()], BTreeMap::new());
    for block in outside_loops(&order) {
        let Some(first) = case(cfg[block].terminator).filter(|_| !is_absorbed[block.index()])
        else {
            continue;
        };
        let key = |case: &Case| case.value as u64 & case.width.mask();
        let (mut cases, mut otherwise) =
            (BTreeMap::from([(key(&first), first.equal)]), first.different);
        while let Some(next) = case(cfg[otherwise].terminator)
            .filter(|next| (next.reg, next.width) == (first.reg, first.width))
            && cfg[otherwise].insns.is_empty()
            && predecessors[otherwise.index()] == 1
            && !order.in_loop(otherwise)
        {
            is_absorbed[otherwise.index()] = true;
            cases.entry(key(&next)).or_insert(next.equal);
            otherwise = next.different;
        }
        // The verifier would tell the leaves apart if the value were still of use.
        if cases.len() >= MIN_CASES && !liveness[otherwise].contains(first.reg) && fuel.take() {
            let mut blocks = Vec::new();
            let root =
                search(cfg, (&first, &liveness), &Vec::from_iter(cases), otherwise, &mut blocks);
            cfg[block].terminator = Terminator::Jump(root);
            trees.insert(block, blocks);
        }
    }
    let with_tree =
        |block: BlockId| [block].into_iter().chain(trees.remove(&block).unwrap_or_default());
    cfg.layout = std::mem::take(&mut cfg.layout).into_iter().flat_map(with_tree).collect();
    cfg.remove_unreachable();
}

/// Tests the source of a copy that was made only to be tested.
fn test_original(cfg: &mut Cfg, block: BlockId, liveness: &LiveRegisters, fuel: &Fuel) {
    let Block { insns, terminator: Terminator::Branch { condition, taken, next }, .. } =
        &mut cfg[block]
    else {
        return;
    };
    if let Some((copy, source)) =
        insns.last().filter(|insn| !insn.frozen).and_then(|insn| insn.op.as_copy())
        && condition.left == copy
        && condition.right.imm().is_some()
        && !(liveness[*taken] | liveness[*next]).contains(copy)
        && fuel.take()
    {
        condition.left = source;
        insns.pop();
    }
}

/// Writes a search for `cases`, which are in order, and returns its first block.
fn search(
    cfg: &mut Cfg,
    run @ (like, liveness): (&Case, &LiveRegisters),
    cases: &[(u64, BlockId)],
    otherwise: BlockId,
    layout: &mut Vec<BlockId>,
) -> BlockId {
    let Some(&(first, target)) = cases.first() else { return otherwise };
    let block = cfg.add_block(Block::new(Vec::new(), Terminator::Exit));
    layout.push(block);
    let test = |relation, value: u64| Condition {
        relation,
        width: like.width,
        left: like.reg,
        right: (value as i32).into(),
    };
    // Behind a range the verifier no longer has a constant.
    let is_range = cases.len() > 2
        && !liveness[target].contains(like.reg)
        && cases.iter().zip(0..).all(|(&case, step)| case == (first.wrapping_add(step), target));
    cfg[block].terminator = if is_range {
        let condition = test(Relation::Ge, first);
        let lower = cfg.add_block(Block::new(
            Vec::new(),
            Terminator::Branch { condition, taken: target, next: otherwise },
        ));
        layout.push(lower);
        Terminator::Branch {
            condition: test(Relation::Gt, cases[cases.len() - 1].0),
            taken: otherwise,
            next: lower,
        }
    } else if cases.len() <= CASES_IN_LINE {
        Terminator::Branch {
            condition: test(Relation::Eq, first),
            taken: target,
            next: search(cfg, run, &cases[1..], otherwise, layout),
        }
    } else {
        let (low, high) = cases.split_at(cases.len() / 2);
        let next = search(cfg, run, low, otherwise, layout);
        Terminator::Branch {
            condition: test(Relation::Ge, high[0].0),
            taken: search(cfg, run, high, otherwise, layout),
            next,
        }
    };
    block
}

//! Puts a library function's code in place of a call: where the size is small and fixed, and where
//! the result is a pointer, since the verifier lets no function return one into the stack.

use ebpf_ir::{AluOp, BlockId, Callee, Cfg, FuncId, Object, Op, Operand, Reg, Terminator};

use super::source::{Returns, Source};

/// What becomes of a call's result.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Dropped,
    /// It is still in `r0` at an exit, as it is in a function that returns nothing.
    LeftOver,
    Read,
}

pub(super) fn where_needed(object: &mut Object, callee: FuncId, source: &Source) {
    for (_, function) in object.functions.iter_mut() {
        if !function.code.referenced_functions().any(|it| it == callee) {
            continue;
        }
        let Ok(mut cfg) = function.lift() else { continue };
        let is_call =
            |op| matches!(op, Op::Call { callee: Callee::Function(id), .. } if id == callee);
        let calls = cfg.blocks().flat_map(|(id, block)| {
            let calls = block.insns.iter().enumerate().filter(|(_, insn)| is_call(insn.op));
            calls.map(move |(index, _)| (id, index))
        });
        let bodies = calls.filter_map(|call| Some((call, body_for(&cfg, call, source)?)));
        let bodies = Vec::from_iter(bodies);
        bodies.iter().rev().for_each(|(call, body)| splice(&mut cfg, *call, body));
        cfg.long_jumps = true;
        if let Some(code) = cfg.lower().ok().filter(|_| !bodies.is_empty()) {
            function.code = code;
        }
    }
}

fn body_for(cfg: &Cfg, (block, index): (BlockId, usize), source: &Source) -> Option<Cfg> {
    let fixed = || source.fixed(fixed_size(cfg, block, index)?);
    let code = match (source.returns, fate(cfg, block, index + 1)) {
        (Returns::Destination, Fate::LeftOver) => return None,
        (Returns::Number, _) | (Returns::Destination, Fate::Dropped) => fixed()?,
        (Returns::Position, _) | (_, Fate::Read) => fixed().unwrap_or_else(|| source.code()),
    };
    Some(Cfg::lift(&code).expect("the code is ours"))
}

/// The constant that the block puts in `r3` before `index`.
fn fixed_size(cfg: &Cfg, block: BlockId, index: usize) -> Option<usize> {
    match cfg[block].insns[..index].iter().rfind(|insn| insn.op.defs().contains(Reg::R3))?.op {
        Op::Alu { op: AluOp::Mov, src: Operand::Imm(bytes), .. } => bytes.try_into().ok(),
        _ => None,
    }
}

fn fate(cfg: &Cfg, block: BlockId, index: usize) -> Fate {
    let (mut pending, mut seen, mut fate) = (vec![(block, index)], Vec::new(), Fate::Dropped);
    while let Some((block, index)) = pending.pop() {
        let (mut ops, end) =
            (cfg[block].insns[index..].iter().map(|it| it.op), cfg[block].terminator);
        match ops.find(|op| (op.uses() | op.defs()).contains(Reg::R0)) {
            Some(op) if op.uses().contains(Reg::R0) => return Fate::Read,
            Some(_) => {}
            None if end == Terminator::Exit => fate = Fate::LeftOver,
            None if end.uses().contains(Reg::R0) => return Fate::Read,
            None => {
                let unseen = Vec::from_iter(end.successors().filter(|it| !seen.contains(it)));
                pending.extend(unseen.iter().map(|&block| (block, 0)));
                seen.extend(unseen);
            }
        }
    }
    fate
}

fn splice(cfg: &mut Cfg, (block, index): (BlockId, usize), body: &Cfg) {
    let rest = cfg.split_block(block, index + 1);
    let line = cfg[block].insns.pop().and_then(|call| call.line);
    let added = cfg.import(body);
    (cfg[block].terminator, cfg[block].terminator_line) = (Terminator::Jump(added[0]), line);
    for &id in &added {
        cfg[id].insns.iter_mut().for_each(|insn| insn.line = line);
        cfg[id].terminator_line = line;
        if cfg[id].terminator == Terminator::Exit {
            cfg[id].terminator = Terminator::Jump(rest);
        }
    }
    let after = cfg.layout.iter().position(|&it| it == block).map_or(0, |it| it + 1);
    cfg.layout.splice(after..after, added.into_iter().chain([rest]));
}

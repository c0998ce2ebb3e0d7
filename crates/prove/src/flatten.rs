//! Puts copies of callees in the place of their calls, so that a function can be compared with one that has inlined them.
//!
//! Nothing is allocated here: each copy gets a whole frame below its caller's, and registers beyond `r10` for its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::function::Function;
use crate::helpers::TAIL_CALL;
use crate::isa::{Alu, FRAME, Op, Operand, Reg};

pub const FRAME_BYTES: i64 = 512;
const MAX_DEPTH: u8 = 7;
const MAX_INSTRUCTIONS: usize = 100_000;

/// Bodies, by the key that a call has.
pub type Callees = BTreeMap<i32, Arc<Function>>;

/// The register that stands for `reg` in a copy at this depth.
pub fn own(reg: Reg, depth: u8) -> Reg {
    if reg < 6 { reg } else { reg + 5 * depth }
}

fn renamed(mut op: Op, depth: u8) -> Op {
    fn source(operand: &mut Operand) -> Option<&mut Reg> {
        if let Operand::Reg(reg) = operand { Some(reg) } else { None }
    }
    let registers = match &mut op {
        Op::Alu { dst, src, .. } | Op::Branch { left: dst, right: src, .. } => {
            [Some(dst), source(src)]
        }
        Op::Swap { dst, .. } | Op::LoadWide { dst, .. } => [Some(dst), None],
        Op::Load { dst: reg, from: at, .. } | Op::Atomic { at, src: reg, .. } => {
            [Some(reg), Some(&mut at.base)]
        }
        Op::Store { to, src } => [Some(&mut to.base), source(src)],
        _ => [None, None],
    };
    registers.into_iter().flatten().for_each(|reg| *reg = own(*reg, depth));
    op
}

fn append(flat: &mut Function, function: &Function, callees: &Callees, depth: u8) -> Option<()> {
    let (mut starts, mut jumps) = (Vec::new(), Vec::new());
    for (index, &op) in function.code.iter().enumerate() {
        let at = flat.code.len();
        starts.push(at);
        flat.patches.extend(function.patches.get(&index).map(|&patch| (at, patch)));
        match op {
            Op::Kfunc(key) if let Some(callee) = callees.get(&key) => {
                (depth < MAX_DEPTH && at < MAX_INSTRUCTIONS).then_some(())?;
                let (dst, offset) =
                    (own(FRAME, depth + 1), -FRAME_BYTES as i32 * i32::from(depth + 1));
                let parts = [(Alu::Mov, Operand::Reg(FRAME)), (Alu::Add, Operand::Imm(offset))];
                flat.code.extend(parts.map(|(op, src)| Op::Alu { op, wide: true, dst, src }));
                append(flat, callee, callees, depth + 1)?;
                flat.returns.insert(flat.code.len(), depth);
                flat.code.push(Op::Goto(flat.code.len() + 1));
                continue;
            }
            Op::Exit if depth > 0 => flat.code.push(Op::Goto(function.code.len())),
            _ => flat.code.push(renamed(op, depth)),
        }
        jumps.extend(
            matches!(flat.code[at], Op::Goto(_) | Op::MayGoto(_) | Op::Branch { .. }).then_some(at),
        );
    }
    starts.push(flat.code.len());
    for at in jumps {
        let target = flat.code[at].target_mut()?;
        *target = *starts.get(*target)?;
    }
    Some(())
}

/// Both versions, with copies of the callees that the second calls less often. Nothing if they grow too much.
pub fn alike(versions: [&Function; 2], bodies: &Callees) -> Option<[Function; 2]> {
    let (mut flat, mut copied) = (versions.map(Function::clone), Callees::new());
    loop {
        let count = |function: &Function, key| {
            function.code.iter().filter(|&&op| op == Op::Kfunc(key)).count()
        };
        // These end the function that they are in, so they mean something else in another.
        let stays = |op: &Op| matches!(op, Op::LoadPacket { .. } | Op::Helper(TAIL_CALL));
        let is_inlined = |(key, body): &(&i32, &Arc<Function>)| {
            count(&flat[0], **key) > count(&flat[1], **key) && !body.code.iter().any(stays)
        };
        let more = Vec::from_iter(bodies.iter().filter(is_inlined));
        if more.is_empty() {
            return Some(flat);
        }
        copied.extend(more.into_iter().map(|(&key, body)| (key, body.clone())));
        for (flat, version) in flat.iter_mut().zip(versions) {
            *flat = Function::default();
            append(flat, version, &copied, 0)?;
        }
    }
}

//! The order in which a function's instructions are visited, and where its loops start.

use crate::isa::Op;

pub struct Shape {
    /// Each instruction's place in reverse postorder.
    pub ranks: Vec<usize>,
    /// Whether an edge leads back to it. Every cycle has such an instruction.
    pub heads: Vec<bool>,
    /// Whether several edges lead to it.
    pub joins: Vec<bool>,
}

pub fn successors(code: &[Op], at: usize) -> Vec<usize> {
    match code[at] {
        Op::Exit => vec![],
        Op::Goto(target) => vec![target],
        Op::Branch { target, .. } | Op::MayGoto(target) => vec![at + 1, target],
        _ => vec![at + 1],
    }
}

impl Shape {
    /// Nothing if control can leave the code.
    pub fn of(code: &[Op]) -> Option<Self> {
        let mut shape = Self {
            ranks: vec![0; code.len()],
            heads: vec![false; code.len()],
            joins: vec![false; code.len()],
        };
        let (mut seen, mut rank) = (vec![false; code.len()], code.len());
        *seen.first_mut()? = true;
        let mut stack = vec![(0, successors(code, 0))];
        while let Some((at, pending)) = stack.last_mut() {
            match pending.pop() {
                Some(next) if !std::mem::replace(seen.get_mut(next)?, true) => {
                    stack.push((next, successors(code, next)));
                }
                Some(next) => {
                    shape.joins[next] = true;
                    shape.heads[next] |= shape.ranks[next] == 0;
                }
                None => {
                    shape.ranks[*at] = rank;
                    rank -= 1;
                    stack.pop();
                }
            }
        }
        Some(shape)
    }
}

//! The code between members, which does what the kernel's loop over a chain does.
//!
//! Where a member starts, `r6` holds the context, `r7` the verdicts so far, `r8` any counters, and no other register or
//! stack slot holds anything of use. See [`Glue::agrees_in_frame`] for the exception.

use ebpf_ir::analysis::Residue;
use ebpf_ir::helpers::{GET_RETVAL, MAX_ERRNO, SET_RETVAL, SK_ASSIGN};
use ebpf_ir::{
    Address, AluOp, BlockId, Builder, Callee, Cfg, FuncId, Offset, Op, Reg, RegSet, Relation, Size,
    SwapOrder, Target, Terminator,
};

use super::controls::{COUNTS, Controls};
use super::hazards::Mends;
use super::member::Link;
use super::placement::Placement;
use super::sockets::SK_LOOKUP_REPLACE;
use crate::hook::{Hook, Rule, Verdicts};
use crate::panel::COUNTED;

pub(super) const CONTEXT: Reg = Reg::R6;
/// The bits in which every verdict so far agreed with 1. Most agree in all, and leave it alone. It
/// is only ever ANDed, since Linux 6.1 knows nothing of the result of an OR with a variable.
const AGREEMENT: Reg = Reg::R7;
/// Turns a verdict into the bits in which it agrees with 1, and back.
const COMPARED_WITH_ONE: i32 = !1;
/// A byte from the middle of a slot reads back as unknown, unless it was zero.
const HIDDEN_BYTE: Address = Address { base: Reg::R10, offset: Offset::Const(-1) };
const VERDICT: Reg = Reg::R0;

const EPERM: i32 = 1;

pub(super) struct Glue<'a> {
    pub hook: Hook,
    pub rule: Rule,
    pub links: &'a [Link],
    pub mends: &'a Mends,
    pub controls: Controls,
    /// The bits of a verdict that count under [`Rule::All`].
    pub mask: i32,
    /// Whether the verifier is kept from telling the values of the combined verdict apart.
    pub hides: bool,
    /// Whether the verdicts so far wait in [`HIDDEN_BYTE`]. Once Linux 6.1 wants a number exact that
    /// waits in a register during a call, it wants all numbers exact, and merges few paths.
    pub agrees_in_frame: bool,
}

/// A member, ready to be written.
pub(super) enum Piece<'a> {
    Flat(&'a crate::body::Body),
    Call(FuncId),
}

impl<'a> Piece<'a> {
    pub fn new(placement: &'a Placement, subprogram: impl FnOnce() -> FuncId) -> Piece<'a> {
        match placement {
            Placement::Flat(body) => Piece::Flat(body),
            Placement::Called(_) => Piece::Call(subprogram()),
        }
    }
}

impl Glue<'_> {
    /// Whether the last member's verdict is returned as it is.
    pub fn ends_with_member(&self) -> bool {
        !self.controls.has_counters()
            && self
                .links
                .last()
                .is_some_and(|last| last.continues.can_end_chain(self.hook, self.rule))
    }

    /// The registers that must outlive a member.
    pub fn carried(&self, index: usize) -> RegSet {
        let needs_context = index + 1 < self.links.len() || self.mends.chooses_socket;
        RegSet::from(needs_context.then_some(CONTEXT))
            | (self.rule == Rule::All && !self.agrees_in_frame).then_some(AGREEMENT)
            | self.controls.has_counters().then_some(COUNTS)
    }

    /// Writes the chain, and returns it with the block at which each member starts, and the ending.
    pub fn emit(
        &self,
        pieces: &[Piece],
        identity: Option<FuncId>,
        target: Target,
    ) -> (Cfg, Vec<BlockId>) {
        let mut cfg = Cfg::default();
        let mut code = Builder::new(&mut cfg, target);
        let starts: Vec<BlockId> = (0..=pieces.len()).map(|_| code.label()).collect();
        code.ops([Op::mov(CONTEXT, Reg::R1)]);
        if self.agrees_in_frame {
            code.ops([Op::store(Size::B1, HIDDEN_BYTE, -1)]);
        } else if self.rule == Rule::All {
            code.ops([Op::mov(AGREEMENT, -1)]);
        }
        self.controls.begin_run(&mut code, starts[pieces.len()]);
        code.end(Terminator::Jump(starts[0]));
        let mut residue = Residue::default();
        for (index, (piece, link)) in pieces.iter().zip(self.links).enumerate() {
            code.begin(starts[index]);
            clear(&mut code, &self.mends.cleared[index]);
            let is_switched = self.controls.skip_if_off(&mut code, index, starts[index + 1]);
            let needs_context = index > 0 || is_switched || self.controls.has_counters();
            code.ops(needs_context.then(|| Op::mov(Reg::R1, CONTEXT)));
            match *piece {
                Piece::Flat(body) => {
                    code.ops(body.prologue(residue));
                    splice(&mut code, &body.cfg);
                    code.ops(body.epilogue());
                    residue = residue | body.residue;
                }
                Piece::Call(function) => code.ops([call(Callee::Function(function), 1)]),
            }
            if index + 1 == pieces.len() && self.ends_with_member() {
                break;
            }
            if let Some(identity) = identity.filter(|_| link.misleads_verifier) {
                code.ops([Op::mov(Reg::R1, VERDICT), call(Callee::Function(identity), 1)]);
                self.bound(&mut code);
            }
            if self.controls.has_counters() {
                self.count(&mut code, index);
            }
            match self.rule {
                Rule::UntilVerdict { .. } => {
                    self.stop_or_continue(&mut code, link, starts[index + 1])
                }
                Rule::All => self.accumulate(&mut code, index, starts[index + 1]),
                Rule::Ignored => code.end(Terminator::Jump(starts[index + 1])),
            }
        }
        code.begin(starts[pieces.len()]);
        self.finish(&mut code);
        cfg.remove_unreachable();
        (cfg, starts)
    }

    fn count(&self, code: &mut Builder, index: usize) {
        if self.rule == Rule::Ignored {
            return self.controls.count(code, index, &[], true);
        }
        let link = &self.links[index];
        let mut verdicts = link.verdicts.clone().unwrap_or_else(|| COUNTED.collect());
        let has_others = link.verdicts.is_none() || verdicts.iter().any(|it| !COUNTED.contains(it));
        verdicts.retain(|verdict| COUNTED.contains(verdict));
        // Most runs go on.
        verdicts.sort_by_key(|&verdict| (!link.continues.verdicts().contains(verdict), verdict));
        verdicts.dedup();
        // Without `CAP_PERFMON` the verifier forgets what it knew of a register that is tested.
        if tested_verdict(code, link) == VERDICT {
            code.ops([Op::alu32(AluOp::Mov, Reg::R1, VERDICT)]);
        }
        self.controls.count(code, index, &verdicts, has_others);
    }

    /// Shows the verifier that a verdict which it knows nothing of is in an LSM hook's range.
    fn bound(&self, code: &mut Builder) {
        if self.hook == Hook::Lsm {
            let (illegal, done) = (code.label(), code.label());
            code.ops([Op::alu64(AluOp::Lsh, VERDICT, 32), Op::alu64(AluOp::Arsh, VERDICT, 32)]);
            code.branch(VERDICT, Relation::SignedGt, 0, illegal);
            code.branch(VERDICT, Relation::SignedGe, -MAX_ERRNO, done);
            code.fall_into(illegal);
            code.ops([Op::mov(VERDICT, -EPERM)]);
            code.fall_into(done);
        }
    }

    /// Each member has an exit of its own, so that no jump grows with the chain.
    fn stop_or_continue(&self, code: &mut Builder, link: &Link, next: BlockId) {
        let can_return =
            |verdict: &&i32| link.verdicts.as_ref().is_none_or(|all| all.contains(verdict));
        let tested = tested_verdict(code, link);
        match link.continues.verdicts() {
            Verdicts::Only(listed) => {
                for &verdict in listed.iter().filter(can_return) {
                    match (self.hook, verdict) {
                        // A trampoline tests all 64 bits.
                        (Hook::FmodRet | Hook::Lsm, 0) => {
                            code.branch(tested, Relation::Eq, 0, next)
                        }
                        _ => code.branch32(tested, Relation::Eq, verdict, next),
                    }
                }
                // Without `CAP_PERFMON` the verifier comes here even if it knows better, and has then
                // forgotten the verdict's range.
                code.ops((self.hook == Hook::Netfilter).then(|| Op::alu64(AluOp::And, VERDICT, 1)));
            }
            Verdicts::AllBut(listed) => {
                let stop = code.label();
                listed
                    .iter()
                    .filter(can_return)
                    .for_each(|&v| code.branch32(tested, Relation::Eq, v, stop));
                code.end(Terminator::Jump(next));
                code.begin(stop);
            }
        }
    }

    fn accumulate(&self, code: &mut Builder, index: usize, next: BlockId) {
        let is_tidy = |all: &Vec<i32>| all.iter().all(|verdict| verdict & !self.mask == 0);
        let link = &self.links[index];
        if link.is_global || !link.verdicts.as_ref().is_some_and(is_tidy) {
            // The move also makes a number of a pointer, which a privileged program may return.
            code.ops([
                Op::alu32(AluOp::Mov, VERDICT, VERDICT),
                Op::alu64(AluOp::And, VERDICT, self.mask),
            ]);
        }
        code.ops([Op::alu64(AluOp::Xor, VERDICT, COMPARED_WITH_ONE)]);
        code.ops(self.agrees_in_frame.then(|| Op::load(Size::B1, AGREEMENT, HIDDEN_BYTE)));
        code.ops([Op::alu64(AluOp::And, AGREEMENT, VERDICT)]);
        code.ops(self.agrees_in_frame.then(|| Op::store(Size::B1, HIDDEN_BYTE, AGREEMENT)));
        if self.mends.keeps_retval || self.mends.undoes_choice == Some(index) {
            let tested = tested_verdict(code, link);
            code.ops([Op::alu64(AluOp::And, tested, 1)]);
            code.branch(tested, Relation::Ne, 0, next);
        }
        if self.mends.keeps_retval {
            // A denial becomes -EPERM, unless the retval is an error already.
            code.ops([Op::call(Callee::Helper(GET_RETVAL))]);
            code.branch32(Reg::R0, Relation::Ge, -MAX_ERRNO, next);
            code.ops([Op::mov(Reg::R1, -EPERM), Op::call(Callee::Helper(SET_RETVAL))]);
        } else if self.mends.undoes_choice == Some(index) {
            code.ops([
                Op::mov(Reg::R1, CONTEXT),
                Op::mov(Reg::R2, 0),
                Op::mov(Reg::R3, SK_LOOKUP_REPLACE),
            ]);
            code.ops([Op::call(Callee::Helper(SK_ASSIGN))]);
        }
        code.end(Terminator::Jump(next));
    }

    fn finish(&self, code: &mut Builder) {
        match self.rule {
            Rule::UntilVerdict { end, .. } => return code.ops([Op::mov(VERDICT, end)]),
            Rule::Ignored => return code.ops(self.controls.are_any().then(|| Op::mov(VERDICT, 0))),
            Rule::All if self.mends.cannot_deny => return code.ops([Op::mov(VERDICT, 1)]),
            Rule::All if self.agrees_in_frame => {
                code.ops([Op::load(Size::B1, VERDICT, HIDDEN_BYTE)])
            }
            Rule::All => code.ops([Op::mov(VERDICT, AGREEMENT)]),
        }
        code.ops([Op::alu64(AluOp::Xor, VERDICT, COMPARED_WITH_ONE)]);
        // With the retval kept, it already says whether the call is denied.
        code.ops(self.mends.keeps_retval.then(|| Op::alu64(AluOp::Or, VERDICT, 1)));
        if self.agrees_in_frame {
            code.ops([Op::alu64(AluOp::And, VERDICT, self.mask)]);
        } else if self.hides {
            // The check of the verdict's range then makes no earlier value precise.
            code.ops([
                Op::alu64(AluOp::Or, VERDICT, 0x80),
                Op::store(Size::B8, Address::new(Reg::R10, -8), 0),
                Op::store(Size::B1, HIDDEN_BYTE, VERDICT),
                Op::load(Size::B1, VERDICT, HIDDEN_BYTE),
                Op::alu64(AluOp::And, VERDICT, self.mask),
            ]);
        }
        if self.mends.chooses_socket {
            let done = code.label();
            code.ops([Op::load(Size::B8, Reg::R1, Address::new(CONTEXT, 0))]);
            code.branch(Reg::R1, Relation::Eq, 0, done);
            code.ops([Op::mov(VERDICT, 1)]);
            code.fall_into(done);
        }
    }
}

/// The register in which to test a member's verdict.
///
/// Where the verifier can decide a test, it must keep exact all that the number was made of, and
/// Linux 6.1 all numbers if a call lies on the way. Paths that it merged in the member alone would
/// then each be walked to the end. It knows nothing of a number whose bytes were swapped, even twice.
fn tested_verdict(code: &mut Builder, link: &Link) -> Reg {
    if !link.is_costly_to_test || link.is_global {
        return VERDICT;
    }
    let swap = Op::Swap { order: SwapOrder::Big, size: Size::B8, dst: Reg::R1 };
    code.ops([Op::mov(Reg::R1, VERDICT), swap, swap]);
    Reg::R1
}

fn call(callee: Callee, arguments: usize) -> Op {
    Op::Call { callee, args: RegSet::arguments(arguments) }
}

/// Zeroes words of the context. Linux 6.1 stores no immediate there.
fn clear(code: &mut Builder, words: &[i16]) {
    code.ops(words.first().map(|_| Op::mov(Reg::R0, 0)));
    code.ops(words.iter().map(|&word| Op::store(Size::B4, Address::new(CONTEXT, word), Reg::R0)));
}

/// Writes a member's blocks, and goes on where its exits lead.
fn splice(code: &mut Builder, member: &Cfg) {
    let (blocks, after) = (code.cfg.import(member), code.label());
    code.end(Terminator::Jump(blocks[0]));
    for block in blocks {
        code.begin(block);
        if code.current().terminator == Terminator::Exit {
            code.end(Terminator::Jump(after));
        }
    }
    code.begin(after);
}

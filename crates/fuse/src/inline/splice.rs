//! Writes a function and its tail-call targets as one.
//!
//! Where a target starts, `r1` holds the context, `r4` the number of calls made if they are counted,
//! and no other register or stack slot holds anything of use. All share one frame, as they did.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::analysis::Residue;
use ebpf_ir::{AluOp, BlockId, Builder, Cfg, FuncId, Insn, Op, Reg, Relation, Target, Terminator};

use super::graph::Region;
use super::limit::MAX_CALLS;
use super::sites::Site;
use crate::body::Body;

/// Holds the count while a program runs.
pub(super) const COUNT: Reg = Reg::R7;
/// Takes it from one program to the next.
pub(super) const PASSED_COUNT: Reg = Reg::R4;
const INDEX: Reg = Reg::R3;
/// Among so few, a search is as fast as a guess.
const FEW_SLOTS: usize = 4;

struct Splicer<'a> {
    code: Builder<'a>,
    region: &'a Region,
    starts: HashMap<FuncId, BlockId>,
    /// The trees that choose among targets. Sites with the same choice share one.
    choices: BTreeMap<Vec<(u32, BlockId)>, BlockId>,
}

/// `bodies` are those of the region's functions. Returns the code, and where each starts.
pub(super) fn splice(
    region: &Region,
    bodies: &[(Body, &[Site])],
    target: Target,
) -> (Cfg, Vec<BlockId>) {
    let mut cfg = Cfg::default();
    let mut code = Builder::new(&mut cfg, target);
    let starts: HashMap<FuncId, BlockId> =
        region.functions.iter().map(|&id| (id, code.label())).collect();
    let mut splicer = Splicer { code, region, starts, choices: BTreeMap::new() };
    let is_called = |id: FuncId| {
        bodies.iter().flat_map(|body| body.1).flat_map(|site| &site.hits).any(|hit| hit.1 == id)
    };
    let residue = bodies.iter().fold(Residue::default(), |all, (body, _)| all | body.residue);
    for (position, (&id, (body, sites))) in region.functions.iter().zip(bodies).enumerate() {
        let code = &mut splicer.code;
        let is_target = position > 0 || region.targets.contains(&id) && is_called(id);
        if position == 0 {
            // A subprogram may have an argument in the register that passes the count.
            code.ops(
                region.counts.then(|| Op::mov(if is_target { PASSED_COUNT } else { COUNT }, 0)),
            );
            code.end(Terminator::Jump(splicer.starts[&id]));
        }
        code.begin(splicer.starts[&id]);
        code.ops((region.counts && is_target).then(|| Op::mov(COUNT, PASSED_COUNT)));
        code.ops(body.prologue(if is_target { residue } else { Residue::default() }));
        splicer.add(id, body, sites);
    }
    for (slots, block) in std::mem::take(&mut splicer.choices) {
        splicer.code.begin(block);
        choose(&mut splicer.code, &slots);
    }
    let starts = region.functions.iter().map(|id| splicer.starts[id]).collect();
    cfg.remove_unreachable();
    (cfg, starts)
}

impl Splicer<'_> {
    fn add(&mut self, function: FuncId, body: &Body, sites: &[Site]) {
        let blocks = self.code.cfg.import(&body.cfg);
        let sites: HashMap<BlockId, &Site> = sites.iter().map(|site| (site.block, site)).collect();
        self.code.end(Terminator::Jump(blocks[0]));
        for (old, new) in body.cfg.layout.iter().zip(blocks) {
            self.code.begin(new);
            let (Some(site), Terminator::Jump(miss)) =
                (sites.get(old), self.code.current().terminator)
            else {
                continue;
            };
            let Some(call) = self.code.current().insns.pop() else { continue };
            if !self.region.exhausted.contains(&function) {
                self.replace((function, body), site, call, miss);
            }
        }
    }

    fn replace(&mut self, (caller, body): (FuncId, &Body), site: &Site, call: Insn, miss: BlockId) {
        let inlined: Vec<_> = (site.hits.iter())
            .filter(|(_, target)| self.region.targets.contains(target))
            .map(|(index, target)| (*index, self.starts[target]))
            .collect();
        let stays = self.region.keeps(site);
        if inlined.is_empty() {
            // It stays beside its arguments, where loaders look for them.
            return self.code.insns(stays.then_some(call));
        }
        let code = &mut self.code;
        if self.region.counts {
            code.ops([body.read_carried(PASSED_COUNT, COUNT)]);
            code.branch(PASSED_COUNT, Relation::Ge, MAX_CALLS as i32, miss);
            code.ops([Op::alu64(AluOp::Add, PASSED_COUNT, 1)]);
        }
        let otherwise = if stays { code.label() } else { miss };
        match (&inlined[..], site.index) {
            (&[(_, only)], Some(_)) => code.end(Terminator::Jump(only)),
            _ => {
                if body.speculates {
                    // Unlinks the index from its copies, so that a miss teaches nothing about them.
                    code.ops([Op::alu32(AluOp::Xor, INDEX, 1); 2]);
                }
                // Stages usually follow one another, so the slot after the caller's is tried first.
                let after_caller =
                    inlined.windows(2).find(|pair| pair[0].1 == self.starts[&caller]);
                if let Some(&[_, (index, next)]) =
                    after_caller.filter(|_| inlined.len() > FEW_SLOTS)
                {
                    code.branch32(INDEX, Relation::Eq, index as i32, next);
                }
                let runs: Vec<_> = inlined
                    .chunk_by(|a, b| a.0 + 1 == b.0)
                    .map(|run| (run[0].0, run[run.len() - 1].0))
                    .collect();
                let hit = match inlined[..] {
                    [(_, only)] => only,
                    _ => *self.choices.entry(inlined).or_insert_with(|| code.label()),
                };
                admit(code, &runs, 0, hit, otherwise);
            }
        }
        if otherwise != miss {
            code.begin(otherwise);
            code.insns([call]);
            code.end(Terminator::Jump(miss));
        }
    }
}

/// Goes to `hit` if the index, which is at least `least`, lies in one of the runs.
fn admit(code: &mut Builder, runs: &[(u32, u32)], least: u32, hit: BlockId, miss: BlockId) {
    if let [(first, last)] = *runs {
        if first == last {
            code.branch32(INDEX, Relation::Ne, first as i32, miss);
        } else {
            code.branch32(INDEX, Relation::Gt, last as i32, miss);
            if first > least {
                let within = code.label();
                code.branch32(INDEX, Relation::Ge, first as i32, within);
                code.end(Terminator::Jump(miss));
                code.begin(within);
            }
        }
        return code.end(Terminator::Jump(hit));
    }
    let ((low, high), upper) = (runs.split_at(runs.len() / 2), code.label());
    code.branch32(INDEX, Relation::Ge, high[0].0 as i32, upper);
    admit(code, low, least, hit, miss);
    code.begin(upper);
    admit(code, high, high[0].0, hit, miss);
}

/// Goes to the block of the slot that the index is known to be one of.
fn choose(code: &mut Builder, slots: &[(u32, BlockId)]) {
    if slots.iter().all(|slot| slot.1 == slots[0].1) {
        return code.end(Terminator::Jump(slots[0].1));
    }
    let (low, high) = slots.split_at(slots.len() / 2);
    let upper = if let [only] = high { only.1 } else { code.label() };
    code.branch32(INDEX, Relation::Ge, high[0].0 as i32, upper);
    choose(code, low);
    if high.len() > 1 {
        code.begin(upper);
        choose(code, high);
    }
}

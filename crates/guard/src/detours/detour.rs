//! What one detour does, and its code.
//!
//! A state covers another only if each register and stack word has the same form in both, live or not.
//! A detour can widen numbers for free. Forms must be made alike on the real path too.

use ebpf_ir::{
    Address, AluOp, BlockId, Builder, Cfg, Op, Reg, RegSet, Relation, Size, Terminator, Width,
};
use ebpf_opt_fit::restate::hide;
use ebpf_opt_walk::{Arrivals, Holder, Sightings};

use super::junctions::Junction;
use crate::edit::{in_frame, test};
use crate::places::Places;

/// What is done to a register or a stack word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// The detour makes it any number of this size.
    Widen(Size),
    /// The same, for a register that the verifier may know as a sum. No number covers that, so both paths end the link.
    Unlink,
    /// Both paths make it a number: a dead register zero, and a stack word what it was.
    Level,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Detour {
    steps: Vec<(Holder, Step)>,
    /// A dead register.
    scratch: Option<Reg>,
}

fn word(index: u8) -> Address {
    in_frame(-8 * (i16::from(index) + 1))
}

impl Detour {
    /// The detour that covers all that has arrived, but for the holders that are to be `left`.
    pub fn covering(
        junction: &Junction,
        arrivals: &Arrivals,
        is_left: impl Fn(Holder) -> bool,
    ) -> Detour {
        let scratch = (RegSet::WRITABLE - junction.live).iter().next();
        let (mut steps, mut unlinked) = (Vec::new(), RegSet::EMPTY);
        for (holder, seen) in arrivals.holders().filter(|it| it.1.varies && !is_left(it.0)) {
            let step = match holder {
                Holder::Reg(reg) => register_step(junction, reg, seen),
                Holder::StackWord(index) => {
                    let is_linked = seen.is_linked || !(seen.equal_to - unlinked).is_empty();
                    word_step(junction, Places::stack_word(word(index)), seen, is_linked)
                        .filter(|&step| step != Step::Level || scratch.is_some())
                }
            };
            if let (Holder::Reg(reg), Some(_)) = (holder, step) {
                unlinked.insert(reg);
            }
            steps.extend(step.map(|step| (holder, step)));
        }
        Detour { steps, scratch }
    }

    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        self.steps.iter().map(|step| step.0)
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(Holder) -> bool) {
        self.steps.retain(|step| keeps(step.0));
    }

    /// Sets the stack words that it reads, as a function's first act. Where one is first read unset, Linux 6.18
    /// may trace it back to a frame that has no such word yet, and then stops with "verifier bug".
    pub fn preparation(&self) -> impl Iterator<Item = Op> {
        self.steps.iter().filter_map(|step| match *step {
            (Holder::StackWord(index), Step::Level) => Some(Op::store(Size::B8, word(index), 0)),
            _ => None,
        })
    }

    /// Puts it at the start of `block`.
    pub fn write(&self, cfg: &mut Cfg, block: BlockId) {
        let line = cfg[block].insns.first().map_or(cfg[block].terminator_line, |insn| insn.line);
        let (rest, levelling) = (cfg.split_block(block, 0), self.levelling());
        let mut cursor = Builder::at(cfg, block);
        cursor.line = line;
        let real = cursor.label();
        cursor.branch_on(test(Reg::R10, Relation::Ne, 1), real);
        cursor.ops(levelling.iter().copied().chain(self.widening()));
        // With this second jump, the verifier is due to save its state where the paths meet.
        cursor.end(Terminator::Jump(rest));
        cursor.begin(real);
        cursor.ops(levelling);
        cursor.fall_into(rest);
    }

    fn levelling(&self) -> Vec<Op> {
        let levelled = self.steps.iter().rev().filter(|step| !matches!(step.1, Step::Widen(_)));
        let level = |&(holder, step): &(Holder, Step)| match (holder, self.scratch) {
            (Holder::Reg(reg), _) if step == Step::Unlink => vec![Op::alu64(AluOp::Or, reg, 0)],
            (Holder::Reg(reg), _) => vec![Op::mov(reg, 0)],
            (Holder::StackWord(index), Some(reg)) => {
                let (load, store) =
                    (Op::load(Size::B8, reg, word(index)), Op::store(Size::B8, word(index), reg));
                [load].into_iter().chain(hide(reg)).chain([store]).collect()
            }
            (Holder::StackWord(_), None) => Vec::new(),
        };
        levelled.flat_map(level).collect()
    }

    fn widening(&self) -> Vec<Op> {
        /// The verifier saves a state no sooner than this many instructions after the last.
        const SPACING: usize = 8;
        let any_number = |dst| [Op::mov(dst, Reg::R10), Op::Neg { width: Width::W64, dst }];
        let mut regs = RegSet::EMPTY;
        let mut words = Vec::new();
        for &(holder, step) in &self.steps {
            match (holder, step) {
                (Holder::Reg(reg), Step::Widen(_) | Step::Unlink) => regs.insert(reg),
                (Holder::Reg(_), Step::Level) => {}
                (Holder::StackWord(index), Step::Widen(size)) => words.push((index, size)),
                (Holder::StackWord(index), _) => words.push((index, Size::B8)),
            }
        }
        // The register that is worked in must be a number on the real path too.
        let is_levelled =
            |step: &(Holder, Step)| matches!(step, (Holder::StackWord(_), Step::Level));
        regs |= RegSet::from(self.scratch.filter(|_| self.steps.iter().any(is_levelled)));
        let cleared =
            self.holders().find_map(|it| if let Holder::Reg(reg) = it { Some(reg) } else { None });
        let Some(work) = regs.iter().next().or(cleared) else { return Vec::new() };
        let mut ops = Vec::new();
        for (index, size) in words {
            ops.extend(any_number(work).into_iter().chain([Op::store(size, word(index), work)]));
        }
        ops.extend((regs | work).iter().flat_map(any_number));
        ops.resize(ops.len().max(SPACING), Op::Neg { width: Width::W64, dst: work });
        ops
    }
}

fn register_step(junction: &Junction, reg: Reg, seen: &Sightings) -> Option<Step> {
    let is_live = junction.live.contains(reg);
    match seen.number() {
        Some(_) if is_live && junction.bounded.overlaps(reg) => None,
        Some(size) => Some(if seen.is_linked { Step::Unlink } else { Step::Widen(size) }),
        None => (!is_live && !seen.is_kernels).then_some(Step::Level),
    }
}

fn word_step(junction: &Junction, word: Places, seen: &Sightings, is_linked: bool) -> Option<Step> {
    let is_spent = junction.stale.overlaps(word) && !junction.holds;
    match seen.number() {
        _ if seen.is_kernels || junction.bounded.overlaps(word) => None,
        // A spill of eight bytes gets an id, and must then be linked to the same others as on the real path.
        Some(size) if size != Size::B8 || !is_linked => Some(Step::Widen(size)),
        _ => (!seen.may_point || is_spent).then_some(Step::Level),
    }
}

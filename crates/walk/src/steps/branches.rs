//! Conditional jumps: which edges are walked, and what each learns.

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{Condition, Operand, Reg, Relation, Width};

use crate::failure::{Fault, require};
use crate::range::Range;
use crate::state::{Holder, Location, State};
use crate::value::{Kind, Pc, Reach, Value};
use crate::walker::Walker;

/// The most registers and stack words that one test reaches, where the verifier has a limit.
const MAX_LINKS: usize = 6;
/// No packet is longer.
const MAX_PACKET: u64 = 0xffff;

/// The two sides of a test.
struct Test {
    condition: Condition,
    left: Value,
    right: Value,
}

impl Test {
    /// Whether it asks if the left side is null, and if so whether the jump is then taken.
    fn is_taken_on_null(&self) -> Option<bool> {
        let Condition { relation, width, right, .. } = self.condition;
        (width == Width::W64
            && right == Operand::Imm(0)
            && matches!(relation, Relation::Eq | Relation::Ne))
        .then_some(relation == Relation::Eq)
    }

    /// A pointer into the packet, and how it is compared with the end of what it points into.
    fn against_end(&self) -> Option<(Reg, &Value, Relation)> {
        let Condition { relation, width: Width::W64, left, right: Operand::Reg(right) } =
            self.condition
        else {
            return None;
        };
        let is_end_of = |end: &Value, pointer: &Value| match (pointer.kind, end.kind) {
            (Kind::Packet(_), Kind::PacketEnd) => true,
            (Kind::PacketMeta(_), Kind::Packet(_)) => (end.id, end.offset) == (0, 0),
            _ => false,
        };
        let as_written = is_end_of(&self.right, &self.left).then_some((left, &self.left, relation));
        as_written.or(is_end_of(&self.left, &self.right).then_some((
            right,
            &self.right,
            relation.swapped(),
        )))
    }

    fn decide(&self, series: Series) -> Option<bool> {
        let (Test { left, right, .. }, Condition { relation, width, .. }) = (self, self.condition);
        if left.is_scalar() && right.is_scalar() {
            return left.range.decide(relation, width, &right.range, series);
        }
        if let Some((_, pointer, relation)) = self.against_end() {
            return match (pointer.kind, relation) {
                (Kind::Packet(Reach::PastEnd), Relation::Gt | Relation::Le) => {
                    Some(relation == Relation::Gt)
                }
                (
                    Kind::Packet(Reach::PastEnd | Reach::AtOrPastEnd),
                    Relation::Ge | Relation::Lt,
                ) => Some(relation == Relation::Ge),
                _ => None,
            };
        }
        let is_known_pointer = match left.kind {
            Kind::MapValue(_) | Kind::Object => true,
            Kind::Memory(_) => series.has(Ability::MappedIds),
            _ => false,
        };
        let is_never_null = is_known_pointer && !left.is_nullable && right.as_constant() == Some(0);
        (is_never_null && matches!(relation, Relation::Eq | Relation::Ne))
            .then_some(relation == Relation::Ne)
    }

    /// Teaches `state` that the test came out as `outcome`. `links` are the places that may learn too.
    fn teach(&self, state: &mut State, outcome: bool, links: &[Location], series: Series) {
        let Test { condition, left, right } = self;
        if let Some(is_taken) = self.is_taken_on_null().filter(|_| left.is_nullable) {
            resolve_null(state, left, is_taken == outcome);
        } else if let Some((reg, pointer, relation)) = self.against_end() {
            learn_length(
                state,
                reg,
                pointer,
                if outcome { Some(relation) } else { relation.negated() },
            );
        } else if left.is_scalar()
            && right.is_scalar()
            && !(left.may_point && self.is_taken_on_null().is_some())
        {
            let sides = [
                (condition.right.reg(), right, condition.relation.swapped(), left),
                (Some(condition.left), left, condition.relation, right),
            ];
            for (reg, value, relation, other) in sides {
                let Some(reg) = reg else { continue };
                state[reg].range =
                    value.range.assuming(relation, outcome, condition.width, &other.range, series);
                state[reg].is_guess |= other.is_guess;
                teach_links(state, reg, links);
            }
        }
    }
}

fn teach_links(state: &mut State, reg: Reg, links: &[Location]) {
    let (known, own) = (state[reg], (state.depth() as u8, Holder::Reg(reg)));
    for &(depth, holder) in links.iter().filter(|&&link| link != own && known.id != 0) {
        let frame = &mut state.frames[usize::from(depth)];
        let Some(&linked) = frame.get(holder).filter(|linked| linked.id == known.id) else {
            continue;
        };
        let distance = i64::from(linked.offset) - i64::from(known.offset);
        let range = if distance == 0 { known.range } else { known.range.shifted_by(distance) };
        frame.revise(holder, Value { range, is_guess: known.is_guess, ..linked });
    }
}

fn resolve_null(state: &mut State, tested: &Value, is_null: bool) {
    if is_null {
        state.resources.retain(|&resource| resource != tested.id);
    }
    state.revise_all(|value| {
        (value.is_nullable && value.id == tested.id).then(|| match is_null {
            true => Value {
                set_at: value.set_at,
                is_guess: value.kind == Kind::Object,
                ..Value::scalar(Range::ZERO)
            },
            false => Value { is_nullable: false, id: 0, ..*value },
        })
    });
}

/// `pointer`, which is in `reg`, stands in `relation` to the end.
fn learn_length(state: &mut State, reg: Reg, pointer: &Value, relation: Option<Relation>) {
    let with_reach = |value: &Value, reach| match value.kind {
        Kind::PacketMeta(_) => Value { kind: Kind::PacketMeta(reach), ..*value },
        _ => Value { kind: Kind::Packet(reach), ..*value },
    };
    let bytes = match relation {
        Some(Relation::Le) if pointer.offset >= 0 => pointer.offset,
        Some(Relation::Lt) if pointer.offset > 0 => pointer.offset.saturating_add(1),
        Some(Relation::Gt) => return state[reg] = with_reach(pointer, Reach::PastEnd),
        Some(Relation::Ge) => return state[reg] = with_reach(pointer, Reach::AtOrPastEnd),
        _ => return,
    };
    if pointer.range.wide.umax.saturating_add(pointer.offset as u64) > MAX_PACKET
        && !pointer.is_guess
    {
        return;
    }
    let bytes = u16::try_from(bytes).unwrap_or(u16::MAX);
    state.revise_all(|value| match (value.kind, pointer.kind) {
        (Kind::Packet(reach), Kind::Packet(_)) | (Kind::PacketMeta(reach), Kind::PacketMeta(_))
            if value.id == pointer.id =>
        {
            (!matches!(reach, Reach::Bytes(known) if known >= bytes))
                .then(|| with_reach(value, Reach::Bytes(bytes)))
        }
        _ => None,
    });
}

impl Walker<'_> {
    pub(super) fn branch(&mut self, condition: Condition, target: Pc) -> Result<Pc, Fault> {
        let test = Test {
            condition,
            left: self.read(condition.left)?,
            right: self.operand(condition.right)?,
        };
        let (next, compares_packet) =
            (self.pc + 1, test.left.is_packet() && test.right.is_packet());
        if !test.right.is_scalar() && !compares_packet {
            self.need_privilege()?;
        }
        if let Some(outcome) = test.decide(self.series) {
            condition.uses().iter().for_each(|reg| self.rely_on(reg));
            if !self.conditions.privileged {
                let mut mispredicted = State { is_speculative: true, ..self.state.clone() };
                for reg in (condition.uses() - Reg::R10).iter() {
                    mispredicted[reg] = Value { set_at: self.pc, ..Value::UNKNOWN };
                }
                self.defer(mispredicted, if outcome { next } else { target })?;
            }
            return Ok(if outcome { target } else { next });
        }
        let is_null_test = test.left.is_nullable && test.is_taken_on_null().is_some();
        if !test.left.is_scalar() && !is_null_test && test.against_end().is_none() {
            self.need_privilege()?;
        }
        self.state.is_doubtful |= test.left.is_guess || test.right.is_guess;
        // The kernel will decide this one way or the other, and rely on both numbers to do so.
        if test.left.is_fixed_by_load() && test.right.is_fixed_by_load() {
            condition.uses().iter().for_each(|reg| self.rely_on(reg));
            if let Some(earlier) = self.path.repeats_setting_test() {
                self.outcome.repeats_setting_test = true;
                return Ok(if earlier == next { target } else { next });
            }
        }
        let links = self.links_of(&test);
        let mut taken = self.state.clone();
        test.teach(&mut taken, true, &links, self.series);
        self.defer(taken, target)?;
        test.teach(&mut self.state, false, &links, self.series);
        Ok(next)
    }

    /// The numbers that share an id with either side.
    fn links_of(&mut self, test: &Test) -> Vec<Location> {
        let mut links = Vec::new();
        for id in [&test.right, &test.left]
            .into_iter()
            .filter(|side| side.is_scalar() && side.id != 0)
            .map(|side| side.id)
        {
            for (depth, frame) in self.state.frames.iter().enumerate().rev() {
                let linked =
                    frame.values().filter(|(_, value)| value.id == id && value.is_scalar());
                links.extend(linked.map(|(holder, _)| (depth as u8, holder)));
            }
        }
        if self.series.has(Ability::LinkedSums) && links.len() > 1 {
            for (depth, holder) in links.split_off(links.len().min(MAX_LINKS)) {
                let frame = &mut self.state.frames[usize::from(depth)];
                if let Some(mut value) = frame.get(holder).copied() {
                    value.unlink();
                    frame.revise(holder, value);
                }
            }
            self.path.note_links(&links);
            self.note_in_history();
        }
        links
    }

    /// The way out is walked first. The next round waits, with what has changed since the last forgotten.
    pub(super) fn may_goto(&mut self, target: Pc) -> Result<Pc, Fault> {
        require(self.series.has(Ability::MayGoto), Fault::TooNew)?;
        let mut round = State { rounds: self.state.rounds + 1, ..self.state.clone() };
        self.widen(&mut round, 1);
        self.defer(round, self.pc + 1).map(|()| target)
    }
}

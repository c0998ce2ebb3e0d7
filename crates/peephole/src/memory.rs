//! The memory accesses of one block, and whether one may be moved or widened.

use ebpf_ir::analysis::{FRAME_BYTES, FrameUse, Note, Region, Span};
use ebpf_ir::{Address, Op, Reg, Size};

use crate::backward::{After, NotedBlock};
use crate::unit::Context;

/// No access is moved across more instructions than this.
const MAX_DISTANCE: usize = 256;

/// Names the value of a base register: equal names are equal pointers.
pub(crate) type Base = u32;
const FRAME: Base = Reg::R10 as Base;

/// The name of the value in each register.
pub(crate) struct Bases([Base; Reg::COUNT]);

impl Default for Bases {
    fn default() -> Bases {
        Bases(Reg::ALL.map(|reg| reg as Base))
    }
}

impl Bases {
    /// Moves past the instruction at `index`.
    pub fn step(&mut self, index: usize, op: &Op) {
        match op.as_copy() {
            Some((dst, src)) => self.0[dst.index()] = self.0[src.index()],
            None => op.defs().iter().for_each(|reg| {
                self.0[reg.index()] = ((index + 1) * Reg::COUNT + reg.index()) as Base
            }),
        }
    }

    pub fn of(&self, reg: Reg) -> Base {
        self.0[reg.index()]
    }

    pub fn holder(&self, base: Base) -> Option<Reg> {
        Reg::ALL.into_iter().rfind(|&reg| self.of(reg) == base)
    }
}

/// Bytes at a known distance from a known pointer, in memory that takes accesses of any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub base: Base,
    pub region: Region,
    pub offset: i32,
    pub size: Size,
    /// What the verifier knows the address to be a multiple of.
    pub alignment: Size,
    /// Whether another CPU can reach it.
    pub is_shared: bool,
    /// Whether the true address may be less aligned than `alignment`.
    pub may_be_misaligned: bool,
}

impl Place {
    /// Where a plain load or store goes, and a register that holds the base then.
    fn of(op: &Op, note: &Note, bases: &Bases) -> Option<(Place, Reg)> {
        let (at, size) = op.access().filter(|_| note.region.is_plain())?;
        let (reg, offset) = match (note.region, op) {
            (Region::Frame, _) if !note.frame.exact => return None,
            (Region::Frame, Op::Load { .. }) => (Reg::R10, note.frame.reads.frame_offset()),
            (Region::Frame, _) => (Reg::R10, note.frame.writes.frame_offset()),
            _ => (at.base, at.const_offset()?),
        };
        let alignment = note.alignment.unwrap_or(Size::B1);
        Some((
            Place {
                base: bases.of(reg),
                region: note.region,
                offset: offset.into(),
                size,
                alignment,
                is_shared: note.is_shared,
                may_be_misaligned: note.may_be_misaligned,
            },
            reg,
        ))
    }

    pub fn end(self) -> i32 {
        self.offset + self.size.bytes() as i32
    }

    /// The place of `size` bytes that starts where this one does, if one access may do the work of
    /// pieces of up to `widest_piece`. Another CPU is sure to see only an aligned access whole.
    pub fn widened(self, size: Size, widest_piece: Size, cx: &Context) -> Option<Place> {
        let must_align = self.region == Region::Frame || cx.env.strict_alignment;
        let is_aligned = self.alignment >= size;
        let may_tear =
            self.is_shared && widest_piece > Size::B1 && (!is_aligned || self.may_be_misaligned);
        ((is_aligned || !must_align) && !may_tear).then_some(Place { size, ..self })
    }

    pub fn may_overlap(self, other: Place) -> bool {
        if self.base == other.base {
            self.offset < other.end() && other.offset < self.end()
        } else {
            self.region.may_overlap(other.region)
        }
    }

    pub fn address(self, base: Reg) -> Address {
        Address::new(base, self.offset as i16)
    }

    /// The bytes of the frame that the place covers, if any.
    pub fn frame_bytes(self) -> Span {
        let in_frame = |offset: i32| (offset + i32::from(FRAME_BYTES)) as u16;
        if self.base == FRAME {
            Span { start: in_frame(self.offset), end: in_frame(self.end()) }
        } else {
            Span::default()
        }
    }

    /// The note for a new access to the place.
    pub fn note(self, is_store: bool) -> Note {
        let (bytes, none) = (self.frame_bytes(), Span::default());
        let (reads, writes) = if is_store { (none, bytes) } else { (bytes, none) };
        let frame = FrameUse { reads, writes, exact: !bytes.is_empty(), ..FrameUse::default() };
        Note {
            frame,
            region: self.region,
            alignment: Some(self.alignment),
            is_shared: self.is_shared,
            may_be_misaligned: self.may_be_misaligned,
            hits_spill: true,
            ..Note::default()
        }
    }
}

/// What an instruction does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    None,
    /// With the register that holds the place's base.
    Load(Place, Reg),
    Store(Place, Reg),
    /// A load from somewhere in the region.
    LoadFrom {
        region: Region,
        is_shared: bool,
    },
    /// A store to somewhere in the region.
    StoreTo {
        region: Region,
        is_shared: bool,
    },
    /// A call or an atomic operation: nothing moves across it.
    Barrier,
}

impl Access {
    /// Whether another CPU could tell if an access to `place` passed this one. Bytecode shows neither
    /// `volatile` nor a compiler's barrier, so each access to shared memory counts as both.
    fn is_ordered_with(self, place: Place) -> bool {
        place.is_shared
            && match self {
                Access::Load(other, _) | Access::Store(other, _) => other.is_shared,
                Access::LoadFrom { is_shared, .. } | Access::StoreTo { is_shared, .. } => is_shared,
                Access::None | Access::Barrier => false,
            }
    }
}

/// The accesses of a block, by instruction.
pub(crate) struct Accesses(pub Vec<Access>);

impl Accesses {
    /// Unless fewer than two instructions are narrow plain accesses that `is_candidate` takes.
    pub fn new(noted: &NotedBlock, is_candidate: impl Fn(&Op, &Note) -> bool) -> Option<Accesses> {
        let is_narrow = |op: &Op, note: &Note| {
            note.region.is_plain() && op.access().is_some_and(|(_, size)| size < Size::B8)
        };
        let insns = || noted.insns.iter().zip(&noted.notes);
        insns()
            .filter(|(insn, note)| is_narrow(&insn.op, note) && is_candidate(&insn.op, note))
            .nth(1)?;
        let mut bases = Bases::default();
        let describe = |(index, (insn, note)): (usize, (&ebpf_ir::Insn, &Note))| {
            let place = Place::of(&insn.op, note, &bases);
            bases.step(index, &insn.op);
            let Note { region, is_shared, .. } = *note;
            match (insn.op, place) {
                _ if insn.frozen => Access::Barrier,
                (Op::Load { signed: false, .. }, Some((place, base))) => Access::Load(place, base),
                (Op::Store { .. }, Some((place, base))) => Access::Store(place, base),
                (Op::Load { .. }, _) => Access::LoadFrom { region, is_shared },
                (Op::Store { .. }, _) => Access::StoreTo { region, is_shared },
                (op, _) if op.pure_result().is_some() => Access::None,
                _ => Access::Barrier,
            }
        };
        Some(Accesses(insns().enumerate().map(describe).collect()))
    }

    /// Whether `is_obstacle` holds for no access strictly between two instructions.
    pub fn is_clear(
        &self,
        from: usize,
        to: usize,
        mut is_obstacle: impl FnMut(usize, Access) -> bool,
    ) -> bool {
        let mut between = from.min(to) + 1..from.max(to);
        between.len() <= MAX_DISTANCE
            && !between
                .any(|index| self.0[index] == Access::Barrier || is_obstacle(index, self.0[index]))
    }

    /// Whether the loads of `pieces`, each given with its index, can all be made at `host`.
    pub fn can_gather_loads(&self, pieces: &[(usize, Place)], host: usize) -> bool {
        pieces.iter().all(|&(index, place)| {
            self.is_clear(index, host, |other, access| match access {
                _ if pieces.iter().any(|piece| piece.0 == other) => false,
                _ if access.is_ordered_with(place) => true,
                Access::Store(other, _) => other.may_overlap(place),
                Access::StoreTo { region, .. } => region.may_overlap(place.region),
                _ => false,
            })
        })
    }

    /// Offers `merge` each run of adjacent stores that fills a wider place, lowest address and widest
    /// first. If it returns the store that now does the work of all, the run is used up.
    pub fn merge_runs(
        &mut self,
        cx: &Context,
        mut merge: impl FnMut(&mut Accesses, &Run) -> Option<usize>,
    ) {
        let key = |(index, access): (usize, &Access)| match access {
            Access::Store(place, _) if place.size < Size::B8 => {
                Some((place.base, place.offset, index))
            }
            _ => None,
        };
        let mut stores: Vec<(Base, i32, usize)> =
            self.0.iter().enumerate().filter_map(key).collect();
        stores.sort_unstable();
        let mut used = vec![false; self.0.len()];
        for &(base, _, lowest) in &stores {
            let Access::Store(first, _) = self.0[lowest] else { continue };
            let mut members = vec![(lowest, first)];
            while let Some(&(last, place)) =
                members.last().filter(|last| !used[lowest] && last.1.end() - first.offset < 8)
            {
                let at = stores.partition_point(|&store| store < (base, place.end(), last));
                let neighbours = stores[at.saturating_sub(1)..].iter().take(2);
                let fitting = neighbours
                    .filter(|store| (store.0, store.1) == (base, place.end()) && !used[store.2]);
                let Some(&(.., next)) = fitting.min_by_key(|store| store.2.abs_diff(last)) else {
                    break;
                };
                let Access::Store(place, _) = self.0[next] else { break };
                members.push((next, place));
            }
            while let [_, .., (_, last)] = members[..] {
                let size = Size::from_bytes((last.end() - first.offset) as usize);
                let run = size
                    .and_then(|size| first.widened(size, widest(&members), cx))
                    .map(|place| Run { place, members: &members });
                if let Some((run, host)) =
                    run.and_then(|run| merge(self, &run).map(|host| (run, host)))
                {
                    let merged = Access::Store(run.place, self.base_of(host));
                    run.indices()
                        .for_each(|index| (used[index], self.0[index]) = (true, Access::None));
                    self.0[host] = merged;
                    break;
                }
                members.pop();
            }
        }
    }

    /// The register that holds the base of a load or store.
    pub fn base_of(&self, index: usize) -> Reg {
        if let Access::Load(_, base) | Access::Store(_, base) = self.0[index] {
            base
        } else {
            Reg::R10
        }
    }
}

/// The size of the largest of some pieces.
pub(crate) fn widest(pieces: &[(usize, Place)]) -> Size {
    pieces.iter().map(|piece| piece.1.size).max().unwrap_or(Size::B1)
}

/// Stores that together fill one place.
pub(crate) struct Run<'a> {
    pub place: Place,
    /// From the lowest address.
    pub members: &'a [(usize, Place)],
}

impl Run<'_> {
    pub fn indices(&self) -> impl Iterator<Item = usize> + Clone {
        self.members.iter().map(|member| member.0)
    }

    /// Whether all the stores can be made at `host`.
    pub fn can_gather(&self, accesses: &Accesses, host: usize) -> bool {
        // The verifier tracks a stack word as a whole, so the order of its stores matters.
        let words = self.place.frame_bytes().words();
        self.members.iter().all(|&(index, place)| {
            accesses.is_clear(index, host, |other, access| match access {
                _ if self.indices().any(|member| member == other) => false,
                _ if access.is_ordered_with(place) => true,
                Access::Load(other, _) | Access::Store(other, _) => {
                    other.may_overlap(place) || other.frame_bytes().words() & words != 0
                }
                Access::LoadFrom { region, .. } | Access::StoreTo { region, .. } => {
                    region.may_overlap(place.region)
                }
                Access::None | Access::Barrier => false,
            })
        })
    }

    /// Whether the verifier can do without what the separate stores told it about the frame.
    pub fn spares_verifier(&self, after: &[After], is_zero: bool, cx: &Context) -> bool {
        let bytes = self.place.frame_bytes();
        let (first, last) = (self.indices().min().unwrap_or(0), self.indices().max().unwrap_or(0));
        let verifier = |index: usize| cx.env.verifier(&after[index].verifier);
        (first..=last).all(|index| verifier(index).may_merge_across(bytes))
            && verifier(last).may_merge(bytes, is_zero)
    }
}

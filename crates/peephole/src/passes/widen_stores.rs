//! Stores a value at once that was stored in pieces, and copies memory in wider steps.
//!
//! ```text
//! *(u8 *)(r1 + 0) = r2        *(u16 *)(r1 + 0) = r2
//! r2 >>= 8
//! *(u8 *)(r1 + 1) = r2
//!
//! r3 = *(u8 *)(r4 + 0)        r3 = *(u16 *)(r4 + 0)
//! *(u8 *)(r1 + 2) = r3        *(u16 *)(r1 + 2) = r3
//! r3 = *(u8 *)(r4 + 1)
//! *(u8 *)(r1 + 3) = r3
//! ```

use ebpf_ir::analysis::Note;
use ebpf_ir::{AluOp, Endian, Op, Operand, Reg, SwapOrder, Width};

use super::widen_loads::rearranged;
use crate::backward::{After, NotedBlock, Patch, Rule};
use crate::memory::{Access, Accesses, Place, Run, widest};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { block, ..Rule::NOTHING };

/// Names a byte: equal names are equal bytes.
type Byte = u32;
const ZERO: Byte = 0;

/// What a store stores.
#[derive(Clone, Copy, Default)]
struct Source {
    reg: Option<Reg>,
    /// All of the register, from the least significant.
    bytes: [Byte; 8],
    /// The bits of the register that can be one.
    possible_ones: u64,
    /// The load that made the value for this store alone.
    load: Option<usize>,
}

impl Source {
    fn is_zero(&self, significance: usize) -> bool {
        self.bytes[significance] == ZERO || self.possible_ones >> (8 * significance) & 0xff == 0
    }
}

/// The source of each store, by instruction.
fn sources(noted: &NotedBlock, accesses: &Accesses, after: &[After]) -> Vec<Source> {
    let mut names =
        (1..).step_by(8).map(|first: Byte| std::array::from_fn(|index| first + index as Byte));
    let mut fresh = || names.next().unwrap_or_default();
    let mut bytes: [[Byte; 8]; Reg::COUNT] = std::array::from_fn(|_| fresh());
    let mut unread_loads = [None; Reg::COUNT];
    let mut sources = vec![Source::default(); noted.insns.len()];
    for (index, (insn, note)) in noted.insns.iter().zip(&noted.notes).enumerate() {
        let moved = match insn.op {
            Op::Store { to, src, .. } => {
                let is_last_use = |reg: &Reg| *reg != to.base && !after[index].regs.contains(*reg);
                sources[index] = Source {
                    reg: src.reg(),
                    bytes: src.reg().map_or_else(&mut fresh, |reg| bytes[reg.index()]),
                    possible_ones: note.src.possible_ones,
                    load: src.reg().filter(is_last_use).and_then(|reg| unread_loads[reg.index()]),
                };
                None
            }
            Op::Alu { op: AluOp::Mov, width, src: Operand::Reg(src), .. } => {
                rearranged(bytes[src.index()], ZERO, AluOp::And, width, -1)
            }
            Op::Alu { op: AluOp::Arsh, width: Width::W64, dst, src: Operand::Imm(imm) } => {
                let signs: [Byte; 8] = fresh();
                rearranged(bytes[dst.index()], signs[0], AluOp::Rsh, Width::W64, imm)
            }
            Op::Alu { op, width, dst, src: Operand::Imm(imm) } => {
                rearranged(bytes[dst.index()], ZERO, op, width, imm)
            }
            _ => None,
        };
        insn.op.uses().iter().for_each(|reg| unread_loads[reg.index()] = None);
        for reg in insn.op.defs().iter() {
            bytes[reg.index()] = moved.unwrap_or_else(&mut fresh);
            unread_loads[reg.index()] =
                matches!(accesses.0[index], Access::Load(..)).then_some(index);
        }
    }
    sources
}

fn block(noted: &NotedBlock, cx: &Context) -> Option<Patch> {
    let mut accesses = Accesses::new(noted, |op, _| matches!(op, Op::Store { .. }))?;
    let mut widener = None;
    accesses.merge_runs(cx, |accesses, run| {
        run.indices().find(|&index| noted.notes[index].src.as_constant().is_none())?;
        let widener = widener.get_or_insert_with(|| {
            let after = noted.needs_after(cx);
            Widener {
                cx,
                sources: sources(noted, accesses, &after),
                after,
                patch: Patch::default(),
            }
        });
        if !cx.fuel.is_left() || !run.spares_verifier(&widener.after, false, cx) {
            return None;
        }
        let (host, ops) =
            widener.one_value(accesses, run).or_else(|| widener.one_copy(accesses, run))?;
        run.indices().for_each(|index| widener.patch.delete(index));
        widener.patch.replace(host, ops);
        widener.patch.rewrites += usize::from(cx.fuel.take());
        Some(host)
    });
    widener?.patch.unless_empty()
}

struct Widener<'a> {
    cx: &'a Context<'a>,
    sources: Vec<Source>,
    after: Vec<After>,
    patch: Patch,
}

/// The store that stays, and what takes its place.
type Merged = (usize, Vec<(Op, Note)>);

fn store(place: Place, base: Reg, src: Reg) -> (Op, Note) {
    (Op::store(place.size, place.address(base), src), place.note(true))
}

impl Widener<'_> {
    /// Finds a store of the run whose register holds all of the run's bytes.
    fn one_value(&self, accesses: &Accesses, run: &Run) -> Option<Merged> {
        let is_little = self.cx.env.globals.endian == Endian::Little;
        let significance = |distance: usize, size: usize, little: bool| {
            if little { distance } else { size - 1 - distance }
        };
        let holds = |host: &Source, little: bool| {
            run.members.iter().all(|&(index, place)| {
                (0..place.size.bytes()).all(|distance| {
                    let (piece, theirs) = (
                        &self.sources[index],
                        significance(distance, place.size.bytes(), is_little),
                    );
                    let mine = significance(
                        (place.offset - run.place.offset) as usize + distance,
                        run.place.size.bytes(),
                        little,
                    );
                    host.bytes[mine] == piece.bytes[theirs]
                        || host.is_zero(mine) && piece.is_zero(theirs)
                })
            })
        };
        run.indices().find_map(|host| {
            let (source, base) = (&self.sources[host], accesses.base_of(host));
            let src = source.reg?;
            let mut ops = Vec::new();
            if !holds(source, is_little) {
                let can_swap = src != base
                    && !self.after[host].regs.contains(src)
                    && holds(source, !is_little);
                let order = if is_little { SwapOrder::Big } else { SwapOrder::Little };
                ops.push((
                    can_swap.then_some(Op::Swap { order, size: run.place.size, dst: src })?,
                    Note::default(),
                ));
            }
            ops.push(store(run.place, base, src));
            run.can_gather(accesses, host).then_some((host, ops))
        })
    }

    /// Widens one load and its store, if every store of the run copies from the same distance.
    fn one_copy(&mut self, accesses: &mut Accesses, run: &Run) -> Option<Merged> {
        let load_of = |&(index, to): &(usize, Place)| {
            let load = self.sources[index].load?;
            let Access::Load(from, _) = accesses.0[load] else { return None };
            (from.size == to.size).then_some((load, from))
        };
        let loads: Vec<(usize, Place)> = run.members.iter().map(load_of).collect::<Option<_>>()?;
        let from = loads[0]
            .1
            .widened(run.place.size, widest(&loads), self.cx)
            .filter(|from| !from.may_overlap(run.place))?;
        let is_in_line = |((_, piece), (_, to)): (&(usize, Place), &(usize, Place))| {
            piece.base == from.base && piece.offset - from.offset == to.offset - run.place.offset
        };
        let can_host = |&(host, &(load, _)): &(usize, &(usize, Place))| {
            accesses.can_gather_loads(&loads, load) && run.can_gather(accesses, host)
        };
        let (host, &(load, _)) = run
            .indices()
            .zip(&loads)
            .find(can_host)
            .filter(|_| loads.iter().zip(run.members).all(is_in_line))?;
        let (reg, base) = (self.sources[host].reg?, accesses.base_of(load));
        for &(index, _) in &loads {
            self.patch.delete(index);
            accesses.0[index] = Access::None;
        }
        accesses.0[load] = Access::Load(from, base);
        self.patch
            .replace(load, vec![(Op::load(from.size, reg, from.address(base)), from.note(false))]);
        Some((host, vec![store(run.place, accesses.base_of(host), reg)]))
    }
}

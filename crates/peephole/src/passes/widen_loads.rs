//! Loads a value at once that was put together from smaller loads.
//!
//! ```text
//! r2 = *(u8 *)(r1 + 13)
//! r2 <<= 8
//! r3 = *(u8 *)(r1 + 12)
//! r2 |= r3                r2 = *(u16 *)(r1 + 12)
//! ```
//!
//! It follows where each byte of each register came from, so the order of the instructions does not
//! matter. The pieces must have no other use: shared memory could change between two reads of it.

use ebpf_ir::analysis::{Note, Region};
use ebpf_ir::{AluOp, Endian, Op, Operand, Reg, Size, SwapOrder, Width};

use crate::backward::{After, NotedBlock, Patch, Rule};
use crate::memory::{Access, Accesses, Bases, Place};
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { block, ..Rule::NOTHING };

/// One byte of memory, as the load at `load` saw it.
#[derive(Clone, Copy)]
struct Byte {
    place: Place,
    load: usize,
}

/// A register's value, made of loaded bytes and zeros by instructions that serve nothing else.
struct Assembly {
    /// From the least significant.
    bytes: [Option<Byte>; 8],
    /// The instructions that made it.
    parts: Vec<usize>,
    /// The slots that those take.
    slots: usize,
    /// The load from which on the register has held only this value.
    root: Option<usize>,
    /// The largest of the loads that the block had to begin with.
    widest: Size,
}

impl Assembly {
    fn loaded(place: Place, load: usize, endian: Endian) -> Assembly {
        let size = place.size.bytes();
        let byte = |significance: usize| {
            let distance =
                if endian == Endian::Little { significance } else { size - 1 - significance };
            let alignment = if distance == 0 { place.alignment } else { Size::B1 };
            Byte {
                place: Place {
                    offset: place.offset + distance as i32,
                    size: Size::B1,
                    alignment,
                    ..place
                },
                load,
            }
        };
        let bytes =
            std::array::from_fn(|significance| (significance < size).then(|| byte(significance)));
        Assembly { bytes, parts: vec![load], slots: 1, root: Some(load), widest: place.size }
    }

    /// The place whose bytes it holds, whether they stand in the machine's order, and how many zeros lie below.
    fn as_one_load(&self, cx: &Context) -> Option<(Place, bool, usize)> {
        let (low, high) = (
            self.bytes.iter().position(Option::is_some)?,
            self.bytes.iter().rposition(Option::is_some)?,
        );
        let (first, last) = (self.bytes[low]?.place, self.bytes[high]?.place);
        let step = if first.offset < last.offset { 1 } else { -1 };
        let is_in_line = |(byte, distance): (&Option<Byte>, i32)| {
            byte.is_some_and(|byte| {
                byte.place.base == first.base && byte.place.offset == first.offset + step * distance
            })
        };
        let size = Size::from_bytes(high - low + 1)
            .filter(|_| low < high && self.bytes[low..=high].iter().zip(0..).all(is_in_line))?;
        let place = if step == 1 { first } else { last }.widened(size, self.widest, cx)?;
        Some((place, (step == 1) == (cx.env.globals.endian == Endian::Little), low))
    }
}

/// The bytes after a shift by whole bytes, a mask of whole bytes or a 32-bit move, each zero where `zero` stands.
pub(super) fn rearranged<T: Copy>(
    bytes: [T; 8],
    zero: T,
    op: AluOp,
    width: Width,
    imm: i32,
) -> Option<[T; 8]> {
    let (count, mask) = (width.bits() as usize / 8, (imm as u64).to_le_bytes());
    let (distance, is_whole) = (imm as usize / 8, imm % 8 == 0);
    let source = |index: usize| match op {
        AluOp::Lsh => index.checked_sub(distance),
        AluOp::Rsh => Some(index + distance),
        _ => (mask[index] != 0).then_some(index),
    };
    let is_bytewise = match op {
        AluOp::Lsh | AluOp::Rsh => is_whole,
        AluOp::And => mask.iter().all(|byte| matches!(byte, 0 | 0xff)),
        _ => false,
    };
    is_bytewise.then(|| {
        std::array::from_fn(|index| {
            source(index).filter(|&from| from.max(index) < count).map_or(zero, |from| bytes[from])
        })
    })
}

struct Widener<'a> {
    cx: &'a Context<'a>,
    accesses: Accesses,
    after: Vec<After>,
    bases: Bases,
    regs: [Option<Assembly>; Reg::COUNT],
    patch: Patch,
}

fn block(noted: &NotedBlock, cx: &Context) -> Option<Patch> {
    let shifts_bytes = |op: &Op| matches!(op, Op::Alu { op: AluOp::Lsh, src: Operand::Imm(count), .. } if count % 8 == 0);
    let joins = |op: &Op| {
        matches!(op, Op::Alu { op: AluOp::Or | AluOp::Add | AluOp::Xor, src: Operand::Reg(_), .. })
    };
    noted.insns.iter().skip_while(|insn| !shifts_bytes(&insn.op)).find(|insn| joins(&insn.op))?;
    let accesses = Accesses::new(noted, |op, _| matches!(op, Op::Load { .. }))?;
    let (after, patch) = (noted.needs_after(cx), Patch::default());
    let mut widener =
        Widener { cx, accesses, after, bases: Bases::default(), regs: Default::default(), patch };
    for (index, insn) in noted.insns.iter().enumerate() {
        let result = widener.result(index, &insn.op);
        insn.op.regs().iter().for_each(|reg| widener.regs[reg.index()] = None);
        if let (Some(dst), Some(mut assembly)) = (insn.op.pure_result(), result) {
            widener.try_widen(index, &insn.op, dst, &mut assembly);
            widener.regs[dst.index()] = Some(assembly);
        }
        widener.bases.step(index, &insn.op);
    }
    widener.patch.unless_empty()
}

impl Widener<'_> {
    fn result(&mut self, index: usize, op: &Op) -> Option<Assembly> {
        if let Access::Load(place, _) = self.accesses.0[index] {
            return (place.size < Size::B8)
                .then(|| Assembly::loaded(place, index, self.cx.env.globals.endian));
        }
        let Op::Alu { op, width, dst, src } = *op else { return None };
        let dies = |src: Reg| !self.after[index].regs.contains(src);
        let mut assembly = match (op, src) {
            (AluOp::Mov, Operand::Reg(src)) if src == dst => self.regs[dst.index()].take()?,
            (AluOp::Mov, Operand::Reg(src)) if dies(src) => {
                Assembly { root: None, ..self.regs[src.index()].take()? }
            }
            (AluOp::Or | AluOp::Add | AluOp::Xor, Operand::Reg(src)) if src != dst && dies(src) => {
                let (mut mine, theirs) =
                    (self.regs[dst.index()].take()?, self.regs[src.index()].take()?);
                for (mine, theirs) in mine.bytes.iter_mut().zip(theirs.bytes) {
                    *mine = mine.xor(theirs).map(Some).or(mine.is_none().then_some(None))?;
                }
                mine.parts.extend(theirs.parts);
                let widest = mine.widest.max(theirs.widest);
                Assembly { slots: mine.slots + theirs.slots, widest, ..mine }
            }
            (_, Operand::Imm(imm)) => {
                let mine = self.regs[dst.index()].take()?;
                Assembly { bytes: rearranged(mine.bytes, None, op, width, imm)?, ..mine }
            }
            _ => return None,
        };
        assembly.bytes[width.bits() as usize / 8..].fill(None);
        assembly.parts.push(index);
        assembly.slots += 1;
        Some(assembly)
    }

    fn try_widen(
        &mut self,
        index: usize,
        last: &Op,
        dst: Reg,
        assembly: &mut Assembly,
    ) -> Option<()> {
        let (place, is_native, zeros) =
            assembly.as_one_load(self.cx).filter(|_| assembly.slots > 1)?;
        let verifier = self.cx.env.verifier(&self.after[index].verifier);
        let is_bound = !verifier.may_lose_bounds(dst);
        // Linux 6.1 knows nothing of the result of these, so no bound of it can be relied on there.
        let was_unbounded = matches!(last, Op::Alu { op: AluOp::Or | AluOp::Xor, .. });
        let must_stay_unbounded = !verifier.may_gain_bounds(dst);
        // The verifier may know single bytes of the stack and not their combination, or read-only
        // bytes and not their swap.
        let loses_value =
            place.region == Region::Frame || place.region == Region::Shared && !is_native;
        if is_bound && (must_stay_unbounded && !was_unbounded || loses_value) {
            return None;
        }
        let pieces =
            Vec::from_iter(assembly.bytes.iter().flatten().map(|byte| (byte.load, byte.place)));
        let can_load_at = |host: usize| self.accesses.can_gather_loads(&pieces, host);
        let here = self.bases.holder(place.base).map(|base| (index, base));
        let at_root = assembly.root.and_then(|root| match self.accesses.0[root] {
            Access::Load(piece, base) if piece.base == place.base => Some((root, base)),
            _ => None,
        });
        let (host, base) = here.into_iter().chain(at_root).find(|&(host, _)| can_load_at(host))?;

        let mut ops = vec![Op::load(place.size, dst, place.address(base))];
        if !is_native {
            let order = if self.cx.env.globals.endian == Endian::Little {
                SwapOrder::Big
            } else {
                SwapOrder::Little
            };
            ops.push(Op::Swap { order, size: place.size, dst });
            // A mask gives back the bound that the shifts gave.
            ops.extend(
                (!verifier.may_swap(dst) && place.size < Size::B8)
                    .then(|| Op::alu32(AluOp::And, dst, place.size.mask() as i32)),
            );
        }
        ops.extend((zeros > 0).then(|| Op::alu64(AluOp::Lsh, dst, zeros as i32 * 8)));
        let is_unbounded = match ops.last()? {
            Op::Load { size, .. } => *size == Size::B8 && place.region != Region::Frame,
            op => matches!(op, Op::Swap { .. }),
        };
        ops.extend((must_stay_unbounded && !is_unbounded).then(|| Op::alu64(AluOp::Or, dst, dst)));
        if ops.len() >= assembly.slots || !self.cx.fuel.take() {
            return None;
        }
        for part in assembly.parts.drain(..) {
            self.patch.delete(part);
            self.accesses.0[part] = Access::None;
        }
        assembly.bytes.iter_mut().flatten().for_each(|byte| byte.load = host);
        (assembly.slots, assembly.root, self.accesses.0[host]) =
            (ops.len(), Some(host), Access::Load(place, base));
        assembly.parts.push(host);
        let notes = [place.note(false)].into_iter().chain(std::iter::repeat(Note::default()));
        self.patch.replace(host, ops.into_iter().zip(notes).collect());
        self.patch.rewrites += 1;
        Some(())
    }
}

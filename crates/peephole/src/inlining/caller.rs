//! Replaces the calls of one function by their callees' bodies.

use std::collections::HashMap;

use ebpf_ir::analysis::{Environment, FRAME_BYTES, Liveness, Notes, Residue};
use ebpf_ir::{
    BlockId, Callee, Cfg, Entity, FuncId, Insn, LineId, Op, Order, Reg, Target, Terminator,
};

use super::body::{Body, Frame, Registers};

/// How calls are inlined.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Where the output must load.
    pub target: Target,
    /// Whether a callee's frame may lie on those of the caller's stack words that are not read again.
    pub overlays: bool,
    /// Whether frames may grow past what kernels take, for whoever packs them afterwards.
    pub is_boundless: bool,
}

/// A call that can be inlined, and what that takes.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The function that makes it.
    pub caller: FuncId,
    /// The function that it calls.
    pub callee: FuncId,
    /// Its source position.
    pub line: Option<LineId>,
    /// Whether it lies in a loop of its caller.
    pub in_loop: bool,
    /// How many of the caller's registers must wait on the stack.
    pub parked: usize,
    /// The bytes by which the caller's frame grows.
    pub growth: usize,
}

/// A call that is to go.
struct Site {
    call: Call,
    block: BlockId,
    registers: Registers,
    /// How far below the top of the caller's frame the callee's starts. It may lie above.
    offset: i16,
    needs_result: bool,
}

/// Inlines the calls of `bodies` that `choose` takes. It is asked for the last call of a block first.
pub(super) fn inline(
    (caller, mut cfg): (FuncId, Cfg),
    env: &Environment,
    bodies: &HashMap<FuncId, Body>,
    Rules { overlays, is_boundless, .. }: Rules,
    mut choose: impl FnMut(&Call) -> bool,
) -> Option<(Cfg, Vec<Call>)> {
    cfg.remove_unreachable();
    let order = Order::new(&cfg);
    let notes = Notes::new(&cfg, &order, env);
    let liveness = Liveness::new(&cfg, &order, &notes, env);
    let frame = Frame::of(&cfg, &order, env)?;
    // The kernel wants the spills around a `bpf_fastcall` to be the deepest of their frame.
    let may_grow_down = frame.is_closed && !cfg.insns().any(|insn| insn.frozen);
    let may_move = cfg.clone().move_frame(8).is_some();
    let (mut sites, mut splits, mut extent) = (Vec::new(), Vec::new(), (0, frame.depth));
    for (block, _) in cfg.blocks() {
        let mut needs = liveness.after(&cfg, block);
        needs.step_terminator(cfg[block].terminator, notes.at_end(block));
        for (index, note) in notes.of(block).iter().enumerate().rev().skip(1) {
            let Insn { op, line, .. } = cfg[block].insns[index];
            if let Op::Call { callee: Callee::Function(callee), .. } = op
                && let Some(body) = bodies.get(&callee)
                && (!body.leaves || returns_after(&cfg, block, index))
            {
                let registers = body.registers(needs.regs);
                let bytes = registers.parked_bytes() + body.frame.depth;
                let busy =
                    if overlays { needs.live_words() | note.frame.reads.words() } else { u64::MAX };
                let grown = |offset: i16| (extent.0.min(offset), extent.1.max(offset + bytes));
                let size = |offset: i16| grown(offset).1 - grown(offset).0;
                let fits = |&offset: &i16| {
                    let is_above = offset + bytes <= 0;
                    let is_clear = if body.frame.is_closed {
                        busy & moved(top_words(bytes), offset) & top_words(frame.depth) == 0
                    } else {
                        offset >= frame.depth
                    };
                    bytes == 0
                        || is_clear
                            && (offset >= 0 || may_move)
                            && (is_above
                                || may_grow_down
                                || offset + bytes <= frame.depth
                                || overlays && busy == 0)
                            && (is_boundless || size(offset) <= FRAME_BYTES as i16)
                };
                let offsets = (-bytes..=frame.depth).rev().step_by(8);
                if let Some(offset) = offsets.filter(fits).min_by_key(|&offset| size(offset)) {
                    let (parked, growth) =
                        (registers.parked.len(), (size(offset) - frame.depth) as usize);
                    let call = Call {
                        caller,
                        callee,
                        line,
                        in_loop: order.in_loop(block),
                        parked,
                        growth,
                    };
                    if choose(&call) {
                        extent = grown(offset);
                        let needs_result = !body.sets_result && needs.regs.contains(Reg::R0);
                        sites.push(Site { call, block, registers, offset, needs_result });
                        splits.push(index);
                    }
                }
            }
            needs.step(&op, note, env);
        }
    }
    if sites.is_empty() {
        return None;
    }
    // Blocks are split first, since moving the frame moves instructions too.
    let mut rests = Vec::new();
    for (site, index) in sites.iter().zip(splits) {
        let rest = cfg.split_block(site.block, index + 1);
        cfg[site.block].insns.pop();
        let position = cfg.layout.iter().position(|&block| block == site.block)?;
        cfg.layout.insert(position + 1, rest);
        rests.push(rest);
    }
    let shift = -extent.0;
    if shift > 0 {
        cfg.move_frame(shift)?;
    }
    join(
        &mut cfg,
        frame,
        shift,
        sites
            .iter()
            .zip(rests)
            .map(|(site, rest)| (site, &bodies[&site.call.callee], rest))
            .collect(),
    )?;
    cfg.remove_unreachable();
    Some((cfg, sites.iter().map(|site| site.call).collect()))
}

/// Puts each body on the edge that leads to the rest of its block. The caller's frame has moved `shift` bytes down.
fn join(
    cfg: &mut Cfg,
    frame: Frame,
    shift: i16,
    sites: Vec<(&Site, &Body, BlockId)>,
) -> Option<()> {
    let placed = |site: &Site, residue: Residue| {
        residue.map(|words| moved(words, shift + site.offset + site.registers.parked_bytes()))
    };
    let left_by = |site: &Site, body: &Body| {
        let parking = moved(top_words(site.registers.parked_bytes()), shift + site.offset);
        placed(site, body.frame.residue).map(|words| words | parking)
    };
    let own = |residue: Residue| residue.map(|words| moved(words, shift));
    let predecessors = Order::new(cfg).predecessors(cfg);
    for (number, &(site, body, rest)) in sites.iter().enumerate() {
        // A call finds its frame fresh, and a body finds what others have left.
        let others =
            sites.iter().enumerate().filter(|(other, _)| *other != number || site.call.in_loop);
        let found =
            others.fold(own(frame.residue), |found, (_, other)| found | left_by(other.0, other.1));
        let (offset, line) = (shift + site.offset, site.call.line);
        let (spills, fills): (Vec<Op>, Vec<Op>) = site.registers.parking(offset).unzip();
        let before = (spills.into_iter())
            .chain(found.scrub(placed(site, body.frame.must_be_clean)))
            // The caller could come to return a stack address that it had left in `r0`.
            .chain(site.needs_result.then(|| Op::mov(Reg::R0, 0)));
        let after = fills.into_iter().chain(left_by(site, body).scrub(own(frame.must_be_clean)));
        let Some(&from) = predecessors[rest.index()].first() else { continue };
        let blocks = body.splice(cfg, site.registers, offset, rest)?;
        cfg[from].insns.extend(before.map(|op| Insn::new(op, line)));
        cfg[from].terminator = Terminator::Jump(blocks[0]);
        cfg[rest].insns.splice(0..0, after.map(|op| Insn::new(op, line)));
        let position = cfg.layout.iter().position(|&block| block == rest)?;
        cfg.layout.splice(position..position, blocks);
    }
    Some(())
}

/// Whether the function returns the result of this instruction at once.
fn returns_after(cfg: &Cfg, mut block: BlockId, index: usize) -> bool {
    let mut start = index + 1;
    for _ in 0..cfg.layout.len() {
        match cfg[block].terminator {
            Terminator::Exit => return cfg[block].insns.len() == start,
            Terminator::Jump(next) if cfg[block].insns.len() == start => (block, start) = (next, 0),
            _ => break,
        }
    }
    false
}

/// The stack words of a frame of this many bytes.
fn top_words(bytes: i16) -> u64 {
    !u64::MAX.checked_shr(bytes as u32 / 8).unwrap_or(0)
}

/// Stack words that have moved this many bytes down.
fn moved(words: u64, bytes: i16) -> u64 {
    let count = u32::from(bytes.unsigned_abs()) / 8;
    if bytes < 0 { words.checked_shl(count) } else { words.checked_shr(count) }.unwrap_or(0)
}

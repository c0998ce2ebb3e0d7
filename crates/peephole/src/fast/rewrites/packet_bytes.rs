//! Direct access to the packet. The helper stays for bytes outside the linear part.
//!
//! ```text
//! bpf_skb_load_bytes(skb, 26, to, 4)    =>    if data + 30 <= data_end:
//!                                                 *(u32 *)to = *(u32 *)(data + 26)
//! ```
//!
//! Calls that follow each other share one test, with a copy of the code between them.

use ebpf_ir::analysis::Kind;
use ebpf_ir::helpers::{SKB_LOAD_BYTES, SKB_STORE_BYTES, XDP_LOAD_BYTES, XDP_STORE_BYTES};
use ebpf_ir::{Insn, Op, Reg::*, RegSet};

use crate::fast::buffers::{Buffer, Home};
use crate::fast::obstacle::Obstacle;
use crate::fast::packet::Window;
use crate::fast::plan::{Edit, Plan, Price, Rewrite};
use crate::fast::scene::{Call, Passage, Scene};
use crate::fast::writer::Writer;

pub(crate) const REWRITE: Rewrite =
    Rewrite { helpers: &[SKB_LOAD_BYTES, SKB_STORE_BYTES, XDP_LOAD_BYTES, XDP_STORE_BYTES], plan };

const MAX_BYTES: usize = 64;
/// Neighbours lie within this many bytes. Further on, the linear part may well have ended.
const MAX_SPAN: usize = 64;

/// What one call copies.
#[derive(Clone, Copy)]
struct Transfer {
    window: Window,
    buffer: Buffer,
    length: usize,
    writes: bool,
}

impl Transfer {
    fn new(scene: &Scene, call: &Call) -> Result<Transfer, Obstacle> {
        let is_xdp = matches!(call.helper, XDP_LOAD_BYTES | XDP_STORE_BYTES);
        let writes = matches!(call.helper, SKB_STORE_BYTES | XDP_STORE_BYTES);
        let length = call.size(R4, MAX_BYTES)?;
        if call.helper == SKB_STORE_BYTES && call.constant(R5) != Some(0) {
            return Err(Obstacle::Flags);
        }
        let window = Window::new(scene, call, is_xdp, writes)?;
        let buffer = if writes { call.source(R3, length)? } else { call.plain_buffer(R3, length)? };
        // The helpers mind an overlap.
        if call.state[R3].kind == Kind::Packet {
            return Err(Obstacle::Buffer);
        }
        Ok(Transfer { window, buffer, length, writes })
    }

    fn range(self) -> Option<(i16, i16)> {
        self.window.offset.and_then(|start| Some((start, start.checked_add(self.length as i16)?)))
    }

    fn copy(self, out: &mut Writer, packet: Buffer) {
        let (to, from) = if self.writes { (packet, self.buffer) } else { (self.buffer, packet) };
        out.ops(to.fill_from(from, self.length, R0).into_iter().chain([Op::mov(R0, 0)]));
    }

    fn finish_fallback(self, out: &mut Writer) {
        if self.writes {
            out.before_helper([Op::mov(R5, 0)]);
        } else {
            out.match_stores(self.buffer, self.length);
        }
    }
}

/// A later call that shares the test, with the way to it from the one before.
type Neighbour<'a> = (Vec<Passage>, &'a Call, Transfer);

/// The neighbours of `first`, and the bytes of the packet that they and it cover.
fn neighbours<'a>(
    scene: &'a Scene,
    call: &Call,
    first: Transfer,
) -> (Vec<Neighbour<'a>>, (i16, i16)) {
    let (mut found, mut at) = (Vec::new(), call.at);
    let Some((mut start, mut end)) = first.range() else { return (found, (0, 0)) };
    let may_repeat =
        |insn: &Insn| !insn.frozen && !matches!(insn.op, Op::Call { .. } | Op::PacketLoad { .. });
    while let Some((way, next)) = scene.next_call(at, may_repeat)
        && REWRITE.helpers.contains(&next.helper)
        && let Ok(transfer) = Transfer::new(scene, next)
        && let Some((from, to)) = transfer.range()
        && (end.max(to) - start.min(from)) as usize <= MAX_SPAN
    {
        (start, end, at) = (start.min(from), end.max(to), next.at);
        found.push((way, next, transfer));
    }
    (found, (start, end))
}

/// Where the tested pointer can wait while the code between the calls runs.
fn home(scene: &Scene, call: &Call, neighbours: &[Neighbour]) -> Option<Home> {
    let used = neighbours.iter().flat_map(|it| &it.0).map(|passage| match passage {
        Passage::Insn(insn) => insn.op.regs(),
        Passage::Exit { condition, .. } => condition.uses(),
    });
    let free = used.fold((RegSet::CALLEE_SAVED | R5) - call.needs.regs, |free, used| free - used);
    free.iter().next().map(Home::Register).or(scene.below_frame(8).ok().map(Home::Word))
}

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let first = Transfer::new(scene, call)?;
    let (neighbours, (start, end)) = neighbours(scene, call, first);
    let Some((last, home)) =
        neighbours.last().and_then(|it| Some((it.1.at, home(scene, call, &neighbours)?)))
    else {
        return Ok(Plan::new(call, Price::Paths, move |out| {
            let packet = first.window.open(out, first.length);
            first.copy(out, packet);
            first.finish_fallback(out);
        }));
    };
    let later =
        Vec::from_iter(neighbours.iter().map(|(way, _, transfer)| (way.clone(), *transfer)));
    let mut plan = Plan::new(call, Price::Paths, move |out| {
        let all = first.window.moved_to(start).open(out, (end - start) as usize);
        let part = |transfer: Transfer| Buffer {
            offset: all.offset + (transfer.window.offset.unwrap_or(0) - start),
            ..all
        };
        out.ops(home.save(R5));
        first.copy(out, part(first));
        for (way, transfer) in &later {
            out.pass(way);
            out.ops([home.load(R5)]);
            transfer.copy(out, part(*transfer));
        }
        first.finish_fallback(out);
    });
    plan.edits[0].until = last;
    plan.edits.extend(neighbours.into_iter().map(|(_, call, transfer)| {
        Edit::new(call, move |out| {
            transfer.finish_fallback(out);
            out.call_helper();
        })
    }));
    Ok(plan)
}

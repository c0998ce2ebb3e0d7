//! Masks every access to the heap, with as few masks as can be shown to do.
//!
//! ```text
//!                             w1 &= 0xfffff
//!                             r3 = heap ll
//!                             r1 += r3
//! r1 += r2   ; r2 < 64        r1 += r2
//! r0 = *(u64 *)(r1 + 8)       r0 = *(u64 *)(r1 + 8)
//! ```
//!
//! A pointer that is only followed from here on is translated in place, and stays so through copies,
//! bounded arithmetic, calls and joins. One whose number is still wanted is translated into a free
//! register, its shadow, which serves until either changes. A known address takes no mask at all.
//!
//! A mask alone would wrap null plus a large offset into a live block. So a pointer that is written
//! through is first made all ones, unless it is the heap's. Reads are spared that, as a walk along a
//! list waits for each.

mod addresses;
mod heap_map;
mod needs;
mod ranges;
mod writer;

use std::collections::BTreeMap;
use std::ops::Range;

use ebpf_ir::analysis::Environment;
use ebpf_ir::{Address, BlockId, Cfg, Entity, Insn, Object, Order, Reg, RegSet};
pub(crate) use heap_map::HeapMap;
use needs::{Survey, step_computed};
use writer::{Position, Translations, Writer};

use crate::edit::Stack;
use crate::kinds::{Instance, Point};
use crate::places::Places;
use crate::report::Guards;

/// Guards the accesses of an instance. The entry block is empty, and calls keep their order within their blocks.
/// `frame` is the stack word that holds the translation of the end of its frame in the heap.
/// Also returns where in its block each instruction and terminator now starts.
pub(crate) fn place(
    cfg: &mut Cfg,
    (object, env): (&Object, &Environment),
    instance: &Instance,
    walked: &[BlockId],
    copies: &Range<usize>,
    (heap, frame): (HeapMap, Option<Address>),
    stack: &mut Stack,
) -> (Guards, BTreeMap<Point, usize>) {
    let mut starts = BTreeMap::new();
    let (original, order) = (cfg.clone(), Order::new(cfg));
    let survey = Survey::new(&original, &order, env, instance, walked, heap);
    let predecessors = order.predecessors(&original);
    let mut writer = Writer::new(&survey, object, (heap, frame), stack);
    let mut exits: Vec<Option<(Translations, Places)>> = vec![None; cfg.block_bound()];
    let mut agreed = vec![RegSet::EMPTY; cfg.block_bound()];
    // Brings one edge to the form that was agreed for the block that it leads to.
    let conform =
        |cfg: &mut Cfg, writer: &mut Writer, from: BlockId, to: BlockId, regs: RegSet, exit| {
            let (translations, computed): (Translations, Places) = exit;
            let (point, needs) = ((from, original[from].insns.len()), &survey.entries[to]);
            let position = Position {
                point,
                needs,
                computed,
                ahead: &original[to].insns,
                written_in_loop: survey.written_in_loop[to.index()],
                counts: !copies.contains(&from.index()),
            };
            writer.translations = translations;
            cfg.add_on_edge(from, to, writer.translate_all(&position, regs));
            writer.translations
        };

    for &block in order.blocks() {
        let is_address = |reg: &Reg| survey.entries[block][reg.index()].is_address();
        let addresses: RegSet = RegSet::WRITABLE.iter().filter(is_address).collect();
        let arrivals = predecessors[block.index()]
            .iter()
            .filter_map(|&from| Some((from, exits[from.index()]?)));
        let arrivals: Vec<_> = arrivals.collect();
        let is_header = order.is_loop_header(block);
        let translated =
            arrivals.iter().fold(RegSet::EMPTY, |all, (_, exit)| all | exit.0.in_place);
        agreed[block.index()] = if is_header { addresses } else { addresses & translated };
        let arrive =
            |&(from, exit)| conform(cfg, &mut writer, from, block, agreed[block.index()], exit);
        let common =
            arrivals.iter().map(arrive).reduce(Translations::common).filter(|_| !is_header);
        writer.translations =
            Translations { in_place: agreed[block.index()], ..common.unwrap_or_default() };

        let (insns, needs) = (&original[block].insns, survey.through(&original, block));
        let (mut computed, mut written) = (survey.computed[block.index()], Vec::new());
        for (index, insn) in insns.iter().enumerate() {
            let position = Position {
                point: (block, index),
                needs: &needs[index],
                computed,
                ahead: &insns[index..],
                written_in_loop: survey.written_in_loop[block.index()],
                counts: !copies.contains(&block.index()),
            };
            starts.insert((block, index), written.len());
            let ops = writer.rewrite(&position, insn.op, &needs[index + 1]);
            written.extend(ops.into_iter().map(|op| Insn {
                op,
                frozen: insn.frozen && op == insn.op,
                ..*insn
            }));
            step_computed(&mut computed, &insn.op);
        }
        starts.insert((block, insns.len()), written.len());
        cfg[block].insns = written;
        let exit = (writer.translations, computed);
        exits[block.index()] = Some(exit);
        let mut headers = Vec::from_iter(original[block].terminator.successors());
        headers.dedup();
        for header in headers.into_iter().filter(|&to| order.is_back_edge(block, to)) {
            conform(cfg, &mut writer, block, header, agreed[header.index()], exit);
        }
    }
    (writer.counts(), starts)
}

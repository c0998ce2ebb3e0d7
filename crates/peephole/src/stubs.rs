//! Finds a place for the small blocks that passes put on edges.

use ebpf_ir::{BlockId, Cfg, Entity};

/// Blocks this far apart are still within reach of a 16-bit jump, as a rule.
pub(crate) const NEARBY_BLOCKS: usize = 1000;

/// Adds to the layout, right behind each block, the piece that was split off it, by the block's index.
pub(crate) fn follow(cfg: &mut Cfg, pieces: &[Option<BlockId>]) {
    let with_piece = |&block: &BlockId| [Some(block), pieces[block.index()]];
    cfg.layout = cfg.layout.iter().flat_map(with_piece).flatten().collect();
}

/// Adds each stub to the layout, out of the way of the code around the block that it comes with.
/// That is at the end, unless the function is so long that jumps would have to be relayed.
pub(crate) fn place(cfg: &mut Cfg, mut stubs: Vec<(BlockId, BlockId)>) {
    let mut positions = vec![0; cfg.block_bound()];
    cfg.layout.iter().enumerate().for_each(|(position, id)| positions[id.index()] = position);
    stubs.sort_by_key(|(_, near)| positions[near.index()] / NEARBY_BLOCKS);
    let mut stubs = stubs.into_iter().peekable();
    let mut layout = Vec::with_capacity(cfg.layout.len() + stubs.len());
    for (position, (id, block)) in cfg.blocks().enumerate() {
        layout.push(id);
        if block.terminator.fall_through() != cfg.layout.get(position + 1).copied() {
            let is_due = |(_, near): &(_, BlockId)| {
                positions[near.index()] / NEARBY_BLOCKS < position / NEARBY_BLOCKS
            };
            layout.extend(std::iter::from_fn(|| stubs.next_if(is_due)).map(|(stub, _)| stub));
        }
    }
    layout.extend(stubs.map(|(stub, _)| stub));
    cfg.layout = layout;
}

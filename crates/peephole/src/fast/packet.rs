//! What the rewrites that go to the packet directly share.

use ebpf_ir::analysis::Region;
use ebpf_ir::context::Field;
use ebpf_ir::dataflow::Backward;
use ebpf_ir::helpers::{L3_CSUM_REPLACE, L4_CSUM_REPLACE, SKB_STORE_BYTES, TAIL_CALL};
use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{
    Address, AluOp, BlockId, Callee, Insn, Op, ProgramType, Reg::*, Relation, Size, SwapOrder,
    Terminator,
};

use super::buffers::Buffer;
use super::obstacle::Obstacle;
use super::scene::{Call, Scene};
use super::writer::Writer;

/// The verifier tracks no offset into a packet beyond 16 bits. This leaves room for a length.
const MAX_OFFSET: u64 = 0x7fff;

/// The types whose `data` is where `bpf_skb_load_bytes` starts, and those that may write there too.
const SKB_READERS: [ProgramType; 3] =
    [ProgramType::SchedCls, ProgramType::SchedAct, ProgramType::CgroupSkb];
const SKB_WRITERS: [ProgramType; 2] = [ProgramType::SchedCls, ProgramType::SchedAct];

/// Where a helper goes into the packet: its context is in `r1`, and its offset in `r2`.
#[derive(Clone, Copy)]
pub(super) struct Window {
    context: ProgramType,
    pub offset: Option<i16>,
    /// A free stack word, through which a variable offset is hidden from the verifier.
    screen: Option<i16>,
}

impl Window {
    pub fn new(scene: &Scene, call: &Call, is_xdp: bool, writes: bool) -> Result<Self, Obstacle> {
        let types: &[ProgramType] = match (is_xdp, writes) {
            (true, _) => &[ProgramType::Xdp],
            (false, false) => &SKB_READERS,
            (false, true) => &SKB_WRITERS,
        };
        if !scene.runs_only_in(types.iter().copied()) {
            return Err(Obstacle::ProgramType);
        }
        let offset = call.constant(R2).filter(|&it| it <= MAX_OFFSET).map(|it| it as i16);
        let may_compare = Series::new(scene.target.kernel).has(Ability::ComparedPackets);
        if !scene.is_privileged() && (offset.is_none() || !may_compare) {
            return Err(Obstacle::Privilege);
        }
        if writes && !is_xdp && !*scene.unclones.get_or_init(|| unclones(scene)) {
            return Err(Obstacle::Unclone);
        }
        Ok(Window { context: types[0], offset, screen: scene.dead_word(call) })
    }

    pub fn moved_to(self, offset: i16) -> Window {
        Window { offset: Some(offset), ..self }
    }

    /// Goes on if `length` bytes there lie in the linear part, and gives them behind `r5`. It keeps `r1` to `r4`.
    pub fn open(self, out: &mut Writer, length: usize) -> Buffer {
        let pointer = |dst, field| {
            let offset = self.context.offset_of(field).expect("these types have a packet");
            Op::load(Size::B4, dst, Address::new(R1, offset))
        };
        if self.offset.is_none() {
            match self.screen {
                // A number that is added to a pointer becomes precise, and so does all that it was made
                // from. That ends at a load which is no fill, and old verifiers take any through `r10` for one.
                Some(word) => {
                    let (at, line) = (Address::new(R0, word + 4), out.code.line);
                    let ops =
                        [Op::mov(R0, R10), Op::store(Size::B4, at, R2), Op::load(Size::B4, R0, at)];
                    out.code.insns(ops.map(|op| Insn { op, line, frozen: true }));
                }
                // Unlike a 32-bit move, this leaves no link through which the test would narrow the offset.
                None => out.ops([
                    Op::mov(R0, R2),
                    Op::Swap { order: SwapOrder::Little, size: Size::B4, dst: R0 },
                ]),
            }
            out.only_if(R0, Relation::Le, MAX_OFFSET as i32);
        }
        out.ops([pointer(R5, Field::Packet)]);
        out.ops(self.offset.is_none().then(|| Op::alu64(AluOp::Add, R5, R0)));
        let end = i32::from(self.offset.unwrap_or(0)) + length as i32;
        out.ops([Op::alu64(AluOp::Add, R5, end), pointer(R0, Field::PacketEnd)]);
        out.only_if(R5, Relation::Le, R0);
        Buffer::behind(R5, -(length as i16))
    }
}

/// Whether a cloned packet is copied whatever the program does with it. The kernel does that first
/// thing in a program that writes directly, and the helpers do when they are called.
fn unclones(scene: &Scene) -> bool {
    let cfg = scene.cfg;
    let writes_directly = |&block: &BlockId| {
        let mut insns = cfg[block].insns.iter().zip(scene.notes.of(block));
        insns.any(|(insn, note)| {
            matches!(insn.op, Op::Store { .. }) && note.region == Region::Packet
        })
    };
    let leaves_unwritten = |insn: &Insn| match insn.op {
        Op::Call { callee: Callee::Helper(TAIL_CALL), .. } | Op::PacketLoad { .. } => Some(true),
        Op::Call {
            callee: Callee::Helper(SKB_STORE_BYTES | L3_CSUM_REPLACE | L4_CSUM_REPLACE),
            ..
        } => Some(false),
        _ => None,
    };
    let may_not_write = Backward::solve(cfg, &scene.order, |block, later: &Backward<bool>| {
        let after = || cfg[block].terminator == Terminator::Exit || later.after(cfg, block);
        cfg[block].insns.iter().find_map(leaves_unwritten).unwrap_or_else(after)
    });
    scene.order.blocks().iter().any(writes_directly)
        || scene.env.is_entry && !may_not_write[cfg.entry()]
}

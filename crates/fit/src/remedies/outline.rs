//! Moves code into a function of its own, where it can go.

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::helpers::{self, Effect};
use ebpf_ir::{
    Address, Block, BlockId, Builder, Callee, Cfg, Insn, LineId, Loop, Object, Op, Operand, Order,
    Reg, RegSet, Relation, Size, Terminator,
};

use crate::edit::resource_use;
use crate::truth::{FrameUse, Location, Meaning, Point, Touch, Truth};

/// Whether a loop does the same in a function of its own, and the verifier follows it there.
pub(super) fn can_move(truth: &Truth, own: &Loop, frame: &FrameUse, is_walked_once: bool) -> bool {
    let object = truth.surroundings().0;
    let is_subprogram = !object.is_program(truth.id) && !object.is_verified_alone(truth.id);
    let (mut can, mut resources) = (true, (false, false));
    truth.visit(|point, op, state| {
        let Some(op) = op.filter(|_| own.contains(point.block)) else { return };
        let (takes, releases) = resource_use(truth, op);
        resources = (resources.0 | takes, resources.1 | releases);
        can &= !takes || is_released_in_round(truth, own, point);
        let meaning = |touch: &Touch| touch.base.map(|base| state.atoms.meaning(base));
        for touch in truth.touches(op, state).iter().filter(|it| it.usage.writes()) {
            // What lies in a caller's frame cannot be hidden.
            can &= !(is_walked_once
                && is_subprogram
                && matches!(meaning(touch).as_deref(), None | Some(Meaning::Argument(_))));
        }
        can &= match *op {
            Op::PacketLoad { .. } => false,
            Op::Store { src: Operand::Reg(src), .. } => !state
                .reg(src)
                .and_then(|it| state.pointer(it))
                .is_some_and(|it| *state.atoms.meaning(it.0) == Meaning::Frame),
            Op::Call { callee, .. } => {
                let voids_unseen =
                    is_walked_once && truth.moves_packet(op) && keeps_packet(truth, own, frame);
                !voids_unseen && !is_bound_to_frame(object, callee)
            }
            _ => true,
        };
    });
    let has_may_goto = own
        .blocks
        .iter()
        .any(|&block| matches!(truth.cfg[block].terminator, Terminator::MayGoto { .. }));
    let locks = object.functions[truth.id].code.calls_helper(helpers::SPIN_UNLOCK)
        && !own.ops(&truth.cfg).any(|op| op.encode().0.raw.calls_helper(helpers::SPIN_UNLOCK));
    can && !has_may_goto && !locks && resources.0 == resources.1
}

/// Whether a pointer into the packet is read after a loop is entered. One round need not show that it is void.
fn keeps_packet(truth: &Truth, own: &Loop, frame: &FrameUse) -> bool {
    let packet = truth.atoms.get(Meaning::Packet);
    let is_live = |location| match location {
        Location::Reg(reg) => truth.live(Point::start(own.header)).contains(reg),
        Location::Stack(offset, _) => frame.live(own.header).contains(offset),
    };
    let mut entries = truth.edges_to(own.header).filter(|edge| !own.contains(edge.0));
    let is_program = truth.surroundings().0.is_program(truth.id);
    !is_program
        || entries.any(|edge| {
            edge.1.values().any(|(location, value)| value.factor(packet) != 0 && is_live(location))
        })
}

/// Whether what is taken at `point` is null or released before the round ends. A callback may hold nothing then.
fn is_released_in_round(truth: &Truth, own: &Loop, point: Point) -> bool {
    let made =
        Meaning::Made { at: Some(point), location: Location::Reg(Reg::R0), is_number: false };
    let results = [Meaning::Memory(point), made].map(|meaning| truth.atoms.get(meaning));
    let (mut pending, mut seen) = (vec![point.next()], Vec::new());
    while let Some(Point { block, index }) = pending.pop() {
        if truth.cfg[block].insns[index..].iter().any(|insn| resource_use(truth, &insn.op).1) {
            continue;
        }
        for to in truth.cfg[block].terminator.successors() {
            let mut states = truth.edges_to(to).filter(|edge| edge.0 == block).map(|edge| edge.1);
            if states.all(|state| {
                results.iter().any(|&it| state.range(&it.into()).as_constant() == Some(0))
            }) || seen.contains(&to)
            {
                continue;
            }
            if to == own.header || !own.contains(to) {
                return false;
            }
            seen.push(to);
            pending.push(Point::start(to));
        }
    }
    true
}

/// Whether a call makes a tail call or records the stack, which a new frame would change.
pub(super) fn is_bound_to_frame(object: &Object, callee: Callee) -> bool {
    let is_bound = |number| {
        number == helpers::TAIL_CALL
            || helpers::Helper::get(number).is_some_and(|it| it.has(Effect::TracesStack))
    };
    match callee {
        Callee::Helper(number) => is_bound(number),
        Callee::Function(id) => {
            let mut slots = object
                .reachable_functions(id)
                .into_iter()
                .flat_map(|id| &object.functions[id].code.slots);
            slots.any(|slot| slot.raw.calls_helper(slot.raw.imm) && is_bound(slot.raw.imm))
        }
        _ => false,
    }
}

/// Makes a function of one round. Where `body` names `r10`, it gets its caller's, which comes in `r2`.
pub(super) fn outline(
    mut body: Cfg,
    fills: Vec<Op>,
    exit_word: Address,
    stop: BlockId,
    line: Option<LineId>,
) -> Option<Cfg> {
    let (header, entry) = (body.entry(), body.add_block(Block::new(Vec::new(), Terminator::Exit)));
    body.layout.retain(|&block| block != stop);
    body.layout.insert(0, entry);
    body.layout.push(stop);
    let mut code = Builder::at(&mut body, entry);
    code.line = line;
    // Newer verifiers go on to further rounds whatever a callback returns.
    code.ops([Op::load(Size::B8, Reg::R0, exit_word)]);
    code.branch(Reg::R0, Relation::Ne, 0, stop);
    code.ops(fills);
    code.end(Terminator::Jump(header));
    let named = body.insns().fold(RegSet::EMPTY, |regs, insn| regs | insn.op.regs());
    let named = body.blocks().fold(named, |regs, it| regs | it.1.terminator.uses());
    let (holder, live) = (
        (RegSet::CALLEE_SAVED - named).iter().next(),
        LiveRegisters::new(&body, &Order::new(&body)),
    );
    let (kept, parking) = (Address::new(Reg::R10, -8), Address::new(Reg::R10, -16));
    let original = body.clone();
    for (id, block) in original.blocks() {
        (!block.terminator.uses().contains(Reg::R10)).then_some(())?;
        let mut insns = Vec::new();
        for (index, insn) in block.insns.iter().enumerate() {
            let with = |frame: Reg| {
                let mut op = insn.op;
                op.visit_named_regs(|reg, _| *reg = if *reg == Reg::R10 { frame } else { *reg });
                op
            };
            let others = RegSet::WRITABLE - insn.op.regs();
            let free = || (others - live.before(&original, id, index)).iter().next();
            let ops = match (holder, insn.op) {
                _ if !insn.op.uses().contains(Reg::R10) => vec![insn.op],
                (Some(holder), _) => vec![with(holder)],
                (_, Op::Load { dst, .. }) => vec![Op::load(Size::B8, dst, kept), with(dst)],
                _ if let Some((dst, _)) = insn.op.as_copy() => vec![Op::load(Size::B8, dst, kept)],
                _ if let Some(free) = free() => vec![Op::load(Size::B8, free, kept), with(free)],
                _ => {
                    let lent = others.iter().last()?;
                    vec![
                        Op::store(Size::B8, parking, lent),
                        Op::load(Size::B8, lent, kept),
                        with(lent),
                        Op::load(Size::B8, lent, parking),
                    ]
                }
            };
            insns.extend(ops.into_iter().map(|op| Insn::new(op, insn.line)));
        }
        (body[id].insns, body[id].label) = (insns, None);
    }
    let keeping =
        holder.map_or(Op::store(Size::B8, kept, Reg::R2), |holder| Op::mov(holder, Reg::R2));
    body[entry].insns.insert(0, Insn::new(keeping, line));
    Some(body)
}

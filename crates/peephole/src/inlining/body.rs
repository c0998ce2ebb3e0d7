//! A static function's code, made ready to stand in its caller.

use ebpf_ir::analysis::{
    Environment, FRAME_BYTES, Liveness, Notes, Residue, stack_depth, stack_reach,
};
use ebpf_ir::helpers::{Effect, Helper, TAIL_CALL};
use ebpf_ir::{
    Address, BlockId, Cfg, FuncId, Insn, Object, Op, Operand, Order, Reg, RegSet, Size, Slot,
    Terminator,
};

/// The bytes of a function's frame.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub depth: i16,
    /// Whether no access is deeper. Nothing can go below a frame of which that is not known.
    pub is_closed: bool,
    /// What the function may leave there.
    pub residue: Residue,
    /// What it must not find there.
    pub must_be_clean: Residue,
}

impl Frame {
    pub fn of(cfg: &Cfg, order: &Order, env: &Environment) -> Option<Frame> {
        let reach = stack_reach(cfg, env);
        let is_closed = reach < FRAME_BYTES.into();
        let depth = if is_closed { reach } else { stack_depth(cfg, env) }.next_multiple_of(8);
        let (residue, must_be_clean) = Residue::of(cfg, order, env);
        let own = |words| words & !u64::MAX.checked_shr(depth as u32 / 8).unwrap_or(0);
        (depth <= 4 * usize::from(FRAME_BYTES)).then(|| Frame {
            depth: depth as i16,
            is_closed,
            residue: residue.map(own),
            must_be_clean: must_be_clean.map(own),
        })
    }
}

pub(super) struct Body {
    cfg: Cfg,
    pub frame: Frame,
    /// The callee-saved registers that it names.
    saved: RegSet,
    pub sets_result: bool,
    /// Whether it has a tail call or a packet load, which leave only the function that makes them.
    pub leaves: bool,
}

/// Where the callee-saved registers of a body go at one call.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    names: [Reg; Reg::COUNT],
    /// The caller's values that wait on the stack meanwhile, above the body's frame.
    pub parked: RegSet,
}

impl Body {
    pub fn new(object: &Object, id: FuncId, mut cfg: Cfg, env: &Environment) -> Option<Body> {
        cfg.remove_unreachable();
        let counts_frames = |slot: &Slot| {
            slot.raw.calls_helper(slot.raw.imm)
                && Helper::get(slot.raw.imm).is_some_and(|helper| helper.has(Effect::TracesStack))
        };
        let reached = object.reachable_functions(id);
        let mut code = reached.iter().map(|&id| &object.functions[id].code);
        if code.any(|code| code.slots.iter().any(counts_frames) || code.referenced_functions().any(|callee| callee == id))
            || cfg.insns().any(|insn| insn.frozen)
            // Each call of a function has a `may_goto` budget of its own.
            || cfg.blocks().any(|(_, block)| matches!(block.terminator, Terminator::MayGoto { .. }))
            || cfg.clone().move_frame(8).is_none()
        {
            return None;
        }
        let order = Order::new(&cfg);
        let liveness = Liveness::new(&cfg, &order, &Notes::new(&cfg, &order, env), env);
        let loads_packet = cfg.insns().any(|insn| matches!(insn.op, Op::PacketLoad { .. }));
        Some(Body {
            frame: Frame::of(&cfg, &order, env)?,
            saved: cfg.insns().fold(RegSet::EMPTY, |regs, insn| regs | insn.op.regs())
                & RegSet::CALLEE_SAVED,
            sets_result: !liveness.before(cfg.entry()).regs.contains(Reg::R0),
            leaves: loads_packet || object.functions[id].code.calls_helper(TAIL_CALL),
            cfg,
        })
    }

    /// Keeps clear of the `live` registers as far as others are free, and parks the rest.
    pub fn registers(&self, live: RegSet) -> Registers {
        let mut registers = Registers { names: Reg::ALL, parked: RegSet::EMPTY };
        let mut free = (RegSet::CALLEE_SAVED - live - self.saved).iter();
        for reg in (self.saved & live).iter() {
            match free.next() {
                Some(name) => registers.names[reg.index()] = name,
                None => registers.parked.insert(reg),
            }
        }
        registers
    }

    /// Copies the blocks into `cfg`, with the frame `offset` bytes down and the exits going to `rest`.
    pub fn splice(
        &self,
        cfg: &mut Cfg,
        registers: Registers,
        offset: i16,
        rest: BlockId,
    ) -> Option<Vec<BlockId>> {
        let mut own = self.cfg.clone();
        if self.frame.depth > 0 && offset + registers.parked_bytes() > 0 {
            own.move_frame(offset + registers.parked_bytes())?;
        }
        let rename = |reg: &mut Reg| *reg = registers.names[reg.index()];
        let blocks = cfg.import(&own);
        for &id in &blocks {
            let block = &mut cfg[id];
            block
                .insns
                .iter_mut()
                .for_each(|insn: &mut Insn| insn.op.visit_named_regs(|reg, _| rename(reg)));
            match &mut block.terminator {
                Terminator::Exit => block.terminator = Terminator::Jump(rest),
                Terminator::Branch { condition, .. } => {
                    rename(&mut condition.left);
                    if let Operand::Reg(reg) = &mut condition.right {
                        rename(reg);
                    }
                }
                Terminator::Jump(_) | Terminator::MayGoto { .. } => {}
            }
        }
        Some(blocks)
    }
}

impl Registers {
    pub fn parked_bytes(self) -> i16 {
        8 * self.parked.len() as i16
    }

    /// The spill and the fill of each parked register, for room that starts `offset` bytes down.
    pub fn parking(self, offset: i16) -> impl Iterator<Item = (Op, Op)> {
        self.parked.iter().zip(1..).map(move |(reg, word)| {
            let at = Address::new(Reg::R10, -offset - 8 * word);
            (Op::store(Size::B8, at, reg), Op::load(Size::B8, reg, at))
        })
    }
}

//! Emits instructions while tracking what each register holds and where control can go.

use fastrand::Rng;

use super::inputs::interesting;
use super::state::{Kind, SCRATCH, State};
use crate::image::Context;
use crate::isa::{Access, Alu, Cond, FRAME, Op, Operand, Reg, Wide};

/// Where a function keeps its context if it has no register for it.
const CONTEXT_SLOT: Access = Access { base: FRAME, offset: -SCRATCH - 8, size: 8 };
/// Each decision may double the verifier's work.
const MAX_DECISIONS: u32 = 14;

pub type Idiom = fn(&mut Builder);

#[derive(Clone, Copy)]
pub struct Label(pub usize);

/// The function that is being emitted.
pub struct Function {
    pub code: Vec<Op>,
    pub state: State,
    pub reachable: bool,
    /// Registers that idioms must leave alone, as a bit for each.
    pub locked: u16,
    /// The ends of the enclosing statements.
    pub escapes: Vec<Label>,
    pub loops: i16,
    pub depth: u32,
    pub has_context: bool,
    /// A shared way out, which needs nothing from the state.
    pub bail_out: Label,
}

pub struct Builder {
    pub rng: Rng,
    pub context: Context,
    /// Whether instructions of ISA v4 may be used.
    pub newest_isa: bool,
    /// Whether to avoid what 6.1 refuses with low capabilities: loops, registers added to packet
    /// or stack pointers, and narrow writes over spills.
    pub modest: bool,
    pub function: Function,
    pub finished: Vec<Vec<Op>>,
    pub results: u32,
    pub decisions: u32,
    pub steps: std::vec::IntoIter<u64>,
    /// Each with its weight.
    pub idioms: Vec<(u32, Idiom)>,
    pub narrow_percent: u32,
    /// For each label, the state of the jumps seen so far.
    pub labels: Vec<Option<State>>,
}

/// Marks a label's place among the instructions until the program is laid out.
const fn marker(label: Label) -> Op {
    Op::Kfunc(label.0 as i32)
}

impl Function {
    pub fn new(depth: u32, bail_out: Label) -> Self {
        Self {
            code: Vec::new(),
            state: State::new(),
            reachable: true,
            locked: 0,
            escapes: Vec::new(),
            loops: 0,
            depth,
            has_context: false,
            bail_out,
        }
    }
}

impl Builder {
    /// Emits an idiom and frees the registers that it locked.
    pub fn idiom(&mut self, idiom: Idiom) {
        let locked = self.function.locked;
        idiom(self);
        self.function.locked = locked;
    }

    pub fn keep_context(&mut self, from: Reg) {
        self.function.has_context = true;
        self.set(from, Kind::Context);
        if self.chance(60) {
            let home = self.pick(&[6, 6, 9]);
            self.mov(home, from);
            self.lock(home);
        } else {
            self.emit(Op::Store { to: CONTEXT_SLOT, src: Operand::Reg(from) });
        }
    }

    /// Puts the context into `dst`.
    pub fn load_context(&mut self, dst: Reg) {
        match self.find(|kind| kind == Kind::Context) {
            Some(from) => self.mov(dst, from),
            None => self.emit(Op::Load { dst, from: CONTEXT_SLOT, signed: false }),
        }
        self.set(dst, Kind::Context);
    }

    /// A locked register that holds the context.
    pub fn context_register(&mut self) -> Reg {
        let reg = self.find(|kind| kind == Kind::Context).unwrap_or_else(|| {
            let reg = self.spare();
            self.load_context(reg);
            reg
        });
        self.lock(reg)
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn wide(&mut self) -> bool {
        !self.chance(self.narrow_percent)
    }

    pub fn immediate(&mut self) -> i32 {
        interesting(&mut self.rng) as i32
    }

    /// Whether there is room for this many more decisions, which it then counts.
    pub fn may_branch(&mut self, decisions: u32) -> bool {
        let total = self.decisions + decisions * (1 + 2 * self.function.loops as u32);
        self.decisions = if total <= MAX_DECISIONS { total } else { self.decisions };
        total <= MAX_DECISIONS
    }

    pub fn kind(&self, reg: Reg) -> Kind {
        let frame = Kind::Pointer(super::state::Pointer::FRAME);
        self.function.state.registers.get(usize::from(reg)).copied().unwrap_or(frame)
    }

    pub fn set(&mut self, reg: Reg, kind: Kind) {
        self.function.state.registers[usize::from(reg)] = kind;
    }

    /// Keeps a register from being reused until the current idiom ends.
    pub fn lock(&mut self, reg: Reg) -> Reg {
        self.function.locked |= 1 << reg;
        reg
    }

    pub fn locked_count(&self) -> u32 {
        self.function.locked.count_ones()
    }

    pub fn is_free(&self, reg: Reg) -> bool {
        self.function.locked & 1 << reg == 0
    }

    pub fn choose(&mut self, fits: impl Fn(&Self, Reg) -> bool) -> Option<Reg> {
        let candidates: Vec<Reg> = (0..FRAME).filter(|&reg| fits(self, reg)).collect();
        self.rng.choice(candidates)
    }

    pub fn find(&mut self, fits: impl Fn(Kind) -> bool) -> Option<Reg> {
        self.choose(|b, reg| fits(b.kind(reg)))
    }

    /// A register to overwrite. Pointers are dearer than scalars, so they go less often.
    pub fn spare(&mut self) -> Reg {
        let (tidy, any) = (self.chance(50), self.chance(15));
        let empty = self.choose(|b, reg| tidy && b.is_free(reg) && b.kind(reg) == Kind::Unusable);
        let is_cheap = |b: &Self, reg| any || !matches!(b.kind(reg), Kind::Pointer(_));
        let cheap = empty.or_else(|| self.choose(|b, reg| b.is_free(reg) && is_cheap(b, reg)));
        cheap.or_else(|| self.choose(Self::is_free)).expect("idioms lock at most nine registers")
    }

    /// A locked register to overwrite.
    pub fn temporary(&mut self) -> Reg {
        let reg = self.spare();
        self.lock(reg)
    }

    pub fn operand(&mut self) -> Operand {
        let reg = self.find(|kind| kind == Kind::Scalar).filter(|_| self.chance(50));
        reg.map_or_else(|| Operand::Imm(self.immediate()), Operand::Reg)
    }

    pub fn emit(&mut self, op: Op) {
        if self.function.reachable {
            self.function.code.push(op);
        }
    }

    pub fn alu(&mut self, op: Alu, wide: bool, dst: Reg, src: Operand) {
        self.emit(Op::Alu { op, wide, dst, src });
        self.set(dst, Kind::Scalar);
    }

    pub fn mov(&mut self, dst: Reg, src: Reg) {
        let kind = self.kind(src);
        if dst != src {
            self.alu(Alu::Mov, true, dst, Operand::Reg(src));
            self.set(dst, kind);
        }
    }

    /// Sets a register in any of the ways that give this value.
    pub fn constant(&mut self, dst: Reg, value: u64) {
        let low = Operand::Imm(value as i32);
        if value <= u32::MAX.into() && !self.wide() {
            self.alu(Alu::Mov, false, dst, low);
        } else if value == value as i32 as u64 && self.chance(95) {
            self.alu(Alu::Mov, true, dst, low);
        } else {
            self.emit(Op::LoadWide { dst, value: Wide::Number(value) });
            self.set(dst, Kind::Scalar);
        }
    }

    pub fn call(&mut self, op: Op) {
        self.emit(op);
        self.function.state.registers[1..6].fill(Kind::Unusable);
        self.set(0, Kind::Scalar);
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    fn reach(&mut self, label: Label) {
        if self.function.reachable {
            let state = self.function.state.clone();
            let known = self.labels[label.0].take();
            self.labels[label.0] = Some(known.map_or(state.clone(), |known| known.join(&state)));
        }
    }

    pub fn bind(&mut self, label: Label) {
        self.reach(label);
        self.function.code.push(marker(label));
        if let Some(state) = self.labels[label.0].take() {
            self.function.state = state;
            self.function.reachable = true;
        }
    }

    pub fn goto(&mut self, label: Label) {
        self.emit(Op::Goto(label.0));
        self.reach(label);
        self.function.reachable = false;
    }

    pub fn branch(&mut self, cond: Cond, wide: bool, left: Reg, right: Operand, label: Label) {
        self.emit(Op::Branch { cond, wide, left, right, target: label.0 });
        self.reach(label);
    }
}

//! Webs: the definitions and uses of a register or a stack word that belong together, and can be given
//! another register only all at once.

use ebpf_ir::analysis::{Environment, Needs, Note};
use ebpf_ir::{AluOp, BlockId, Entity, Insn, Op, Operand, Reg, RegSet, Role, Size, Width};
use petgraph::unionfind::UnionFind;

use crate::analyses::Analyses;

pub(crate) type WebId = u32;

/// The web of all that cannot be renamed: arguments, results, `r10`, and what is frozen.
pub(crate) const FIXED: WebId = 0;

const STACK_WORDS: usize = 64;

/// Registers and stack words.
#[derive(Clone, Copy, Default)]
struct Locations {
    regs: RegSet,
    words: u64,
}

impl Locations {
    /// Stack words come first, then registers.
    fn iter(self) -> impl Iterator<Item = usize> {
        let mut rest = u128::from(self.regs.bits()) << STACK_WORDS | u128::from(self.words);
        std::iter::from_fn(move || {
            let location = (rest != 0).then(|| rest.trailing_zeros() as usize);
            rest &= rest.wrapping_sub(1);
            location
        })
    }
}

fn location(reg: Reg) -> usize {
    STACK_WORDS + reg.index()
}

#[derive(Clone, Copy)]
pub(crate) struct Web {
    /// The registers that hold something else at some point of its life.
    pub conflicts: RegSet,
    /// It lives only between these positions.
    pub first: u32,
    pub last: u32,
}

/// The webs that one instruction touches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Operands {
    /// In the order of [`Op::visit_named_regs`].
    pub regs: [WebId; 2],
    /// The stack word that it spills to or fills from, if nothing but spills and fills touch that word.
    pub word: Option<WebId>,
    /// Whether it only copies, so that it can go if both sides get one register.
    pub is_copy: bool,
}

pub(crate) struct Webs {
    /// By id. Only ids that stand in `operands` mean anything.
    pub webs: Vec<Web>,
    /// For each instruction and terminator, in layout order.
    operands: Vec<Operands>,
    /// Where each block's operands start, by index.
    starts: Vec<u32>,
}

/// The stack word of an access that could be a spill or a fill.
fn spill_word(insn: &Insn, note: &Note) -> Option<(usize, Size)> {
    let (at, size, bytes) = match insn.op {
        Op::Load { size, signed: false, from, .. } => (from, size, note.frame.reads),
        Op::Store { size, to, .. } => (to, size, note.frame.writes),
        _ => return None,
    };
    let is_whole =
        at.frame_offset().is_some() && note.frame.exact && bytes.starts_word() && size >= Size::B4;
    (is_whole && !insn.frozen).then_some((usize::from(bytes.start / 8), size))
}

/// The stack words that only spills and fills of one size touch.
fn private_words(function: Analyses) -> u64 {
    let (mut narrow, mut wide, mut shared) = (0, 0, 0);
    for (id, block) in function.cfg.blocks() {
        for (insn, note) in block.insns.iter().zip(function.notes.of(id)) {
            let may_go = |&(_, size): &(usize, Size)| {
                note.frame.writes.is_empty() || function.env.may_keep_spill_in_register(size, note)
            };
            match spill_word(insn, note).filter(may_go) {
                Some((word, Size::B8)) => wide |= 1 << word,
                Some((word, _)) => narrow |= 1 << word,
                _ => shared |= note.frame.reads.words() | note.frame.writes.words(),
            }
        }
    }
    (narrow ^ wide) & !shared
}

/// Whether the move's two registers could be one, as far as values and the verifier go.
fn is_plain_move(op: &Op, note: &Note, after: &Needs, env: &Environment) -> bool {
    let Op::Alu { op: AluOp::Mov, width, dst, src: Operand::Reg(src) } = *op else { return false };
    let is_unread = after.bits(dst) & note.src.possible_ones & !width.mask() == 0;
    (width == Width::W64 || note.src.is_scalar && (note.src.fits_32_bits() || is_unread))
        && env.verifier(&after.verifier).may_coalesce(width, dst, src, &note.src)
}

struct Builder<'a> {
    function: Analyses<'a>,
    private: u64,
    nodes: Vec<Web>,
    unions: Vec<(WebId, WebId)>,
    operands: Vec<Operands>,
    /// For each block by index, what is live at its start, and where the nodes of that begin in `incoming`.
    entries: Vec<(Locations, Option<u32>)>,
    incoming: Vec<WebId>,
    current: [WebId; STACK_WORDS + Reg::COUNT],
}

impl Webs {
    pub fn new(function: Analyses) -> Webs {
        let (cfg, size) = (function.cfg, function.cfg.slots());
        let mut builder = Builder {
            function,
            private: private_words(function),
            nodes: Vec::with_capacity(size),
            unions: Vec::new(),
            operands: Vec::with_capacity(size + cfg.layout.len()),
            incoming: Vec::new(),
            entries: vec![Default::default(); cfg.block_bound()],
            current: [FIXED; STACK_WORDS + Reg::COUNT],
        };
        builder.add_node();
        let mut starts = vec![0; cfg.block_bound()];
        for (id, _) in cfg.blocks() {
            let needs = function.liveness.before(id);
            let words = if builder.private == 0 { 0 } else { needs.live_words() & builder.private };
            let live = Locations { regs: needs.regs - Reg::R10, words };
            builder.entries[id.index()].0 = live;
        }
        builder.flow_into(cfg.entry());
        let mut after = Vec::new();
        for (id, _) in cfg.blocks() {
            starts[id.index()] = builder.operands.len() as u32;
            builder.add_block(id, &mut after);
        }
        builder.finish(starts)
    }

    /// The operands of a block's instructions, and then those of its terminator.
    pub fn of(&self, block: BlockId) -> &[Operands] {
        &self.operands[self.starts[block.index()] as usize..]
    }
}

impl Builder<'_> {
    fn add_node(&mut self) -> WebId {
        self.nodes.push(Web { conflicts: RegSet::EMPTY, first: u32::MAX, last: 0 });
        self.nodes.len() as WebId - 1
    }

    /// The node of a location at the present instruction, where it therefore lives.
    fn touch(&mut self, location: usize) -> WebId {
        let (id, position) = (self.current[location], self.operands.len() as u32);
        let node = &mut self.nodes[id as usize];
        (node.first, node.last) = (node.first.min(position), position);
        id
    }

    /// The first edge into a block lends it its nodes, and the others are joined to those.
    fn flow_into(&mut self, block: BlockId) {
        let (live, first) = self.entries[block.index()];
        self.entries[block.index()].1.get_or_insert(self.incoming.len() as u32);
        for (index, location) in live.iter().enumerate() {
            let current = self.touch(location);
            match first.map(|first| self.incoming[first as usize + index]) {
                None => self.incoming.push(current),
                Some(node) if node != current => self.unions.push((current, node)),
                Some(_) => {}
            }
        }
    }

    fn enter(&mut self, block: BlockId) {
        let (live, first) = self.entries[block.index()];
        for (index, location) in live.iter().enumerate() {
            self.current[location] = match first {
                Some(first) => self.incoming[first as usize + index],
                None => self.add_node(),
            };
        }
        self.flow_into(block);
    }

    fn add_block(&mut self, id: BlockId, after: &mut Vec<(Locations, bool)>) {
        let (function, private) = (self.function, self.private);
        let block = &function.cfg[id];
        let insns = || block.insns.iter().zip(function.notes.of(id));
        let word_of =
            |insn, note| spill_word(insn, note).filter(|(word, _)| private >> word & 1 == 1);
        let mut needs = function.liveness.after(function.cfg, id);
        needs.step_terminator(block.terminator, function.notes.at_end(id));
        let mut words = block
            .terminator
            .successors()
            .fold(0, |words, next| words | self.entries[next.index()].0.words);
        for (insn, note) in insns().rev() {
            after.push((
                Locations { regs: needs.regs - Reg::R10, words },
                is_plain_move(&insn.op, note, &needs, function.env),
            ));
            words = words & !note.frame.writes.words() | note.frame.reads.words() & private;
            needs.step(&insn.op, note, function.env);
        }
        self.enter(id);
        for ((insn, note), (live, is_move)) in insns().zip(after.drain(..).rev()) {
            self.add_insn(insn, note, word_of(insn, note), live, is_move);
        }
        let mut operands = Operands::default();
        match block.terminator {
            ebpf_ir::Terminator::Branch { condition, .. } => {
                let regs = [Some(condition.left), condition.right.reg()];
                operands.regs = regs.map(|reg| reg.map_or(FIXED, |reg| self.touch(location(reg))));
            }
            other => self.fix(other.uses()),
        }
        block.terminator.successors().for_each(|next| self.flow_into(next));
        self.operands.push(operands);
    }

    fn fix(&mut self, regs: RegSet) {
        self.unions.extend(regs.iter().map(|reg| (FIXED, self.current[location(reg)])));
    }

    fn add_insn(
        &mut self,
        insn: &Insn,
        note: &Note,
        word: Option<(usize, Size)>,
        mut live: Locations,
        is_move: bool,
    ) {
        let (mut op, (implicit_uses, implicit_defs)) = (insn.op, insn.op.implicit_regs());
        let is_store = matches!(op, Op::Store { .. });
        let is_spill = word.is_some_and(|(_, size)| size == Size::B8)
            && self.function.env.may_drop_spill(&op, note)
            && !matches!(op, Op::Store { src: Operand::Imm(_), .. });
        let mut operands = Operands { is_copy: is_move || is_spill, ..Operands::default() };
        self.fix(if insn.frozen || !(implicit_uses | implicit_defs).is_empty() {
            op.uses()
        } else {
            RegSet::EMPTY
        });
        implicit_defs.iter().for_each(|reg| self.current[location(reg)] = FIXED);
        let (mut count, mut source, mut written) = (0, None, None);
        op.visit_named_regs(|&mut reg, role| {
            if role == Role::Def {
                self.current[location(reg)] = if insn.frozen { FIXED } else { self.add_node() };
            }
            match role {
                Role::Use => source = source.or(Some(reg)),
                Role::Def | Role::Update => written = Some(reg),
            }
            operands.regs[count] =
                if implicit_defs.is_empty() { self.touch(location(reg)) } else { FIXED };
            count += 1;
        });
        if let Some((word, _)) = word {
            if is_store {
                self.current[word] = self.add_node();
            }
            operands.word = Some(self.touch(word));
        }
        // Both sides of a copy hold the same, so they do not conflict here.
        if operands.is_copy {
            live.regs = live.regs - source;
            live.words &= !word.map_or(0, |(word, _)| 1 << word);
        }
        live.regs |= source.filter(|_| note.needs_base_kept);
        live.regs = live.regs - written;
        let defined = written.map(location).or(word.filter(|_| is_store).map(|(word, _)| word));
        if let Some(defined) = defined {
            self.nodes[self.current[defined] as usize].conflicts |= live.regs;
        }
        let clobbered = implicit_defs | written;
        if !clobbered.is_empty() {
            live.iter().for_each(|location| {
                self.nodes[self.current[location] as usize].conflicts |= clobbered
            });
        }
        self.operands.push(operands);
    }

    fn finish(mut self, starts: Vec<u32>) -> Webs {
        let mut sets = UnionFind::new(self.nodes.len());
        self.unions.iter().for_each(|&(a, b)| _ = sets.union(a, b));
        let mut roots = sets.into_labeling();
        let fixed = roots[FIXED as usize];
        for (node, root) in roots.iter_mut().enumerate() {
            *root = if *root == fixed { FIXED } else { *root };
            let (node, web) = (self.nodes[node], &mut self.nodes[*root as usize]);
            *web = Web {
                conflicts: web.conflicts | node.conflicts,
                first: web.first.min(node.first),
                last: web.last.max(node.last),
            };
        }
        for operands in &mut self.operands {
            operands
                .regs
                .iter_mut()
                .chain(&mut operands.word)
                .for_each(|id| *id = roots[*id as usize]);
        }
        Webs { webs: self.nodes, operands: self.operands, starts }
    }
}

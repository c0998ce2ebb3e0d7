//! Carries states through a function, one loop at a time.

use std::collections::BTreeMap;
use std::rc::Rc;

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{BlockId, Cfg, Entity, Loop, Order, Reg, RegSet, Terminator};

use super::calls::moves_packet;
use super::effects::Surroundings;
use super::header::Header;
use super::join::join;
use super::state::State;
use super::sum::{Atom, Atoms, Location, Meaning, Point, Sum};

/// The instructions after which the analysis of one function gives up.
const MAX_STEPS: usize = 3_000_000;

/// The states of a function.
pub(super) struct Solution {
    /// By block. A block that no run reaches has none.
    pub starts: Vec<Option<State>>,
    /// By the block that they lead to, and there by the block that they leave and whether its jump is taken.
    pub edges: Vec<BTreeMap<(BlockId, bool), State>>,
    pub headers: BTreeMap<BlockId, Header>,
}

impl Solution {
    /// A state in which nothing is known of these registers.
    pub fn unknown(block: BlockId, regs: RegSet, atoms: &Rc<Atoms>) -> State {
        let mut state = State::new(atoms.clone());
        for location in (regs - Reg::R10).iter().map(Location::Reg) {
            state.put(
                location,
                Some(atoms.get(Meaning::Joined { block, location, is_number: false }).into()),
            );
        }
        State { has_escaped: true, ..state }
    }

    /// Each block starts with nothing known.
    pub fn ignorant(cfg: &Cfg, live: &LiveRegisters, atoms: &Rc<Atoms>) -> Solution {
        let start = |block: BlockId| Some(Solution::unknown(block, live[block], atoms));
        let count = cfg.block_bound();
        Solution {
            starts: (0..count).map(BlockId::new).map(start).collect(),
            edges: vec![BTreeMap::new(); count],
            headers: BTreeMap::new(),
        }
    }
}

struct Solver<'a> {
    cfg: &'a Cfg,
    order: &'a Order,
    live: &'a LiveRegisters,
    loops: &'a [Loop],
    around: &'a dyn Surroundings,
    /// For each block, the innermost loop that it lies in. A header does not lie in its own.
    owners: Vec<Option<usize>>,
    entry: State,
    solution: Solution,
    /// For each block, the difference of what it tests.
    tests: Vec<Vec<Sum>>,
    anchors: Vec<Atom>,
    steps: usize,
}

/// Fails for a loop with several ways in, and for a function that takes too long.
pub(super) fn solve(
    cfg: &Cfg,
    order: &Order,
    live: &LiveRegisters,
    loops: &[Loop],
    entry: State,
    around: &dyn Surroundings,
) -> Option<Solution> {
    let (count, predecessors) = (cfg.block_bound(), order.predecessors(cfg));
    let mut owners = vec![None; count];
    for (index, own) in loops.iter().enumerate() {
        for &block in &own.blocks[1..] {
            owners[block.index()] = Some(index);
            predecessors[block.index()].iter().all(|&from| own.contains(from)).then_some(())?;
        }
    }
    let solution = Solution {
        starts: vec![None; count],
        edges: vec![BTreeMap::new(); count],
        headers: BTreeMap::new(),
    };
    let anchors = vec![entry.atoms.get(Meaning::Length)];
    let mut solver = Solver {
        cfg,
        order,
        live,
        loops,
        around,
        owners,
        entry,
        solution,
        tests: vec![Vec::new(); count],
        anchors,
        steps: 0,
    };
    solver.region(order.blocks(), None)?;
    Some(solver.solution)
}

impl Solver<'_> {
    fn region(&mut self, blocks: &[BlockId], owner: Option<usize>) -> Option<()> {
        for &block in blocks {
            if self.owners[block.index()] != owner {
                continue;
            }
            let state = self.arriving(block);
            match self.order.is_loop_header(block) {
                true => {
                    self.solve_loop(self.loops.iter().position(|it| it.header == block)?, state)?
                }
                false => self.run_block(block, state)?,
            }
        }
        Some(())
    }

    /// What comes to a block, other than by a back edge.
    fn arriving(&self, block: BlockId) -> Option<State> {
        let edges = self.solution.edges[block.index()]
            .iter()
            .filter(|it| !self.order.is_back_edge(it.0.0, block));
        let states = Vec::from_iter(
            edges.map(|it| it.1).chain((block == self.cfg.entry()).then_some(&self.entry)),
        );
        match states[..] {
            [] => None,
            [state] => Some(state.clone()),
            // The atoms of a loop's rounds are named after its header, so those of its entrances are not.
            _ if self.order.is_loop_header(block) => Some(join(
                BlockId::new(self.cfg.block_bound() + block.index()),
                &states,
                self.live[block],
                &self.anchors,
            )),
            _ => Some(join(block, &states, self.live[block], &self.anchors)),
        }
    }

    fn run_block(&mut self, block: BlockId, start: Option<State>) -> Option<()> {
        let (insns, terminator) = (&self.cfg[block].insns, self.cfg[block].terminator);
        self.steps += insns.len() + 1;
        self.around.count_steps(insns.len() + 1);
        self.solution.starts[block.index()] = start.clone();
        let mut state = start.and_then(|mut state| {
            let mut ops = insns.iter().enumerate();
            ops.try_for_each(|(index, insn)| {
                state.step(Point { block, index }, &insn.op, self.around)
            })
            .map(|()| state)
        });
        self.tests[block.index()].clear();
        if let (Some(state), Terminator::Branch { condition, .. }) = (&mut state, terminator)
            && let Some((left, right, _)) = state.sides(condition)
        {
            let difference = left.minus(right);
            self.tests[block.index()] = vec![state.congruent(&difference, 32), difference];
        }
        for (to, is_taken) in terminator.successors().zip([false, true]) {
            let follow = |mut state: State| match terminator {
                Terminator::Branch { condition, .. } => {
                    state.assume(condition, is_taken).map(|()| state)
                }
                _ => Some(state),
            };
            let edges = &mut self.solution.edges[to.index()];
            match state.clone().and_then(follow) {
                Some(state) => _ = edges.insert((block, is_taken), state),
                None => _ = edges.remove(&(block, is_taken)),
            }
        }
        (self.steps <= MAX_STEPS).then_some(())
    }

    fn solve_loop(&mut self, index: usize, entry: Option<State>) -> Option<()> {
        let own = &self.loops[index];
        let Some(mut entry) = entry else {
            return own.blocks.iter().try_for_each(|&block| self.run_block(block, None));
        };
        let moves = own.ops(self.cfg).any(|op| moves_packet(op, self.around));
        if moves {
            let block = BlockId::new(2 * self.cfg.block_bound() + own.header.index());
            entry.forget_packet(|location: Location, is_number| Meaning::Joined {
                block,
                location,
                is_number,
            });
        }
        let mut header =
            self.solution.headers.remove(&own.header).unwrap_or_else(|| Header::new(own.header));
        header.restart(&entry);
        let mut is_settled = false;
        loop {
            let outer = self.anchors.len();
            self.anchors.extend(header.atoms(&entry));
            self.run_block(own.header, Some(header.state(&entry)))?;
            self.region(&own.blocks[1..], Some(index))?;
            self.anchors.truncate(outer);
            if is_settled {
                break;
            }
            let edges = self.solution.edges[own.header.index()].iter();
            let latches = Vec::from_iter(edges.filter(|it| own.contains(it.0.0)).map(|it| it.1));
            if header.find_changes(&entry, &latches, self.live[own.header]) {
                header.restart(&entry);
                continue;
            }
            let (atoms, mut has_news) = (header.atoms(&entry), false);
            let is_fixed = |atom: Atom| {
                entry.atoms.all_roots(atom, |root| match *entry.atoms.meaning(root) {
                    Meaning::Length | Meaning::Packet => !moves,
                    Meaning::Memory(Point { block, .. })
                    | Meaning::Made { at: Some(Point { block, .. }), .. } => !own.contains(block),
                    Meaning::Joined { block, .. } => {
                        let is_entrance = block.index() >= self.cfg.block_bound();
                        let block = BlockId::new(block.index() % self.cfg.block_bound());
                        !own.contains(block) || is_entrance && block == own.header
                    }
                    _ => true,
                })
            };
            for test in own.blocks.iter().flat_map(|block| &self.tests[block.index()]) {
                if test.atoms().any(|atom| atoms.contains(&atom))
                    && test.atoms().all(|atom| atoms.contains(&atom) || is_fixed(atom))
                {
                    has_news |= header.note_test(test, &entry);
                }
            }
            if !header.widen(&latches) && !has_news {
                is_settled = true;
                if !header.narrow(&latches) {
                    break;
                }
            }
        }
        self.solution.headers.insert(own.header, header);
        Some(())
    }
}

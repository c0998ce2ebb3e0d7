//! A function under optimization, with the analyses of its present form.

use std::cell::{Cell, OnceCell};

use ebpf_ir::analysis::{Environment, Liveness, Notes, Verifier};
use ebpf_ir::{BlockId, Cfg, Entity, Insn, Order};

use crate::Level;
use crate::analyses::Analyses;
use crate::fuel::Fuel;
use crate::handovers::{Handover, handovers};
use crate::webs::Webs;

/// What a rule may consult besides the code.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub env: Environment<'a>,
    pub level: Level,
    pub fuel: &'a Fuel,
    /// Whether the function's one `exit` must stay the only one.
    pub keeps_one_exit: bool,
}

/// Analyses are made when first asked for. The graph can only be edited by methods that drop them.
pub(crate) struct Unit<'a> {
    pub cx: Context<'a>,
    cfg: Cfg,
    /// The greatest change since [`Unit::take_change`].
    change: Change,
    slots: OnceCell<usize>,
    order: OnceCell<Order>,
    following: OnceCell<Vec<Option<BlockId>>>,
    notes: OnceCell<Notes>,
    liveness: OnceCell<Liveness>,
    webs: OnceCell<Webs>,
    handovers: OnceCell<Vec<Handover>>,
    /// The memory of outdated analyses. For a long function, fresh pages cost a fifth of the time.
    spare_notes: Cell<Notes>,
    spare_liveness: Cell<Liveness>,
}

/// How much an edit changed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Change {
    Nothing,
    /// Only the order of the blocks and the sense of branches.
    Layout,
    Instructions,
    Edges,
}

impl Change {
    /// What this many such edits amount to.
    pub fn times(self, edits: usize) -> Change {
        if edits == 0 { Change::Nothing } else { self }
    }
}

impl<'a> Unit<'a> {
    pub fn new(mut cfg: Cfg, cx: Context<'a>) -> Unit<'a> {
        cfg.remove_unreachable();
        let order = Order::new(&cfg);
        Unit {
            cx: Context { env: cx.env.for_rewriting(&cfg, &order), ..cx },
            cfg,
            change: Change::Nothing,
            slots: OnceCell::new(),
            order: order.into(),
            following: OnceCell::new(),
            notes: OnceCell::new(),
            liveness: OnceCell::new(),
            webs: OnceCell::new(),
            handovers: OnceCell::new(),
            spare_notes: Cell::default(),
            spare_liveness: Cell::default(),
        }
    }

    pub fn cfg(&self) -> &Cfg {
        &self.cfg
    }

    pub fn slots(&self) -> usize {
        *self.slots.get_or_init(|| self.cfg.slots())
    }

    pub fn order(&self) -> &Order {
        self.order.get_or_init(|| Order::new(&self.cfg))
    }

    pub fn notes(&self) -> &Notes {
        self.notes
            .get_or_init(|| self.spare_notes.take().renewed(&self.cfg, self.order(), &self.cx.env))
    }

    pub fn liveness(&self) -> &Liveness {
        self.liveness.get_or_init(|| {
            self.spare_liveness.take().renewed(&self.cfg, self.order(), self.notes(), &self.cx.env)
        })
    }

    /// The verifier at the start of a block.
    pub fn verifier_before(&self, block: BlockId) -> Verifier<'_> {
        self.cx.env.verifier(&self.liveness().before(block).verifier)
    }

    /// Whether the function pays no jump for the edge, because `to` comes next in the layout.
    pub fn falls_into(&self, from: BlockId, to: BlockId) -> bool {
        let following = self.following.get_or_init(|| {
            let mut following = vec![None; self.cfg.block_bound()];
            self.cfg.layout.windows(2).for_each(|pair| following[pair[0].index()] = Some(pair[1]));
            following
        });
        following[from.index()] == Some(to) && self.cfg[from].terminator.fall_through() == Some(to)
    }

    fn analyses(&self) -> Analyses<'_> {
        let (order, notes, liveness) = (self.order(), self.notes(), self.liveness());
        Analyses { cfg: &self.cfg, env: &self.cx.env, order, notes, liveness }
    }

    pub fn handovers(&self) -> &[Handover] {
        self.handovers.get_or_init(|| handovers(self.analyses()))
    }

    pub fn webs(&self) -> &Webs {
        self.webs.get_or_init(|| Webs::new(self.analyses()))
    }

    /// Lends the graph to `edit`, with the order that it has to begin with.
    pub fn edit(&mut self, edit: impl FnOnce(&mut Cfg, &Order) -> Change) {
        let order = self.order.get_or_init(|| Order::new(&self.cfg));
        let change = edit(&mut self.cfg, order);
        self.forget(change);
    }

    /// Puts any number of instructions in the place of single ones, in one walk of each block.
    pub fn replace(&mut self, mut edits: Vec<(BlockId, usize, Vec<Insn>)>) {
        edits.sort_unstable_by_key(|&(block, index, _)| (block, index));
        for edits in edits.chunk_by(|a, b| a.0 == b.0) {
            let insns = &mut self.cfg[edits[0].0].insns;
            let (old, mut start) = (std::mem::take(insns), 0);
            for (_, index, new) in edits {
                insns.extend(old[start..*index].iter().chain(new));
                start = index + 1;
            }
            insns.extend(&old[start..]);
        }
        self.forget(Change::Instructions.times(edits.len()));
    }

    /// Like [`Unit::edit`], for a walk that reads the notes and works out liveness as it goes.
    pub fn edit_backward(
        &mut self,
        edit: impl FnOnce(&mut Cfg, &Order, &Notes, &mut Liveness) -> Change,
    ) {
        let order = self.order.get_or_init(|| Order::new(&self.cfg));
        let notes = self
            .notes
            .get_or_init(|| self.spare_notes.take().renewed(&self.cfg, order, &self.cx.env));
        let spare = self.liveness.take().unwrap_or_else(|| self.spare_liveness.take());
        let mut liveness = spare.for_walk(&self.cfg, order, notes, &self.cx.env);
        let change = edit(&mut self.cfg, order, notes, &mut liveness);
        if self.cx.env.learn_from(liveness.before(self.cfg.entry())) {
            // The forward rules may now do more.
            self.change = self.change.max(Change::Instructions);
        }
        self.liveness = liveness.into();
        self.forget(change);
    }

    /// Like [`Unit::edit`], for a walk that takes the notes of the edited function as it goes.
    pub fn edit_forward(&mut self, edit: impl FnOnce(&mut Cfg, &Order, &mut Notes) -> Change) {
        let order = self.order.get_or_init(|| Order::new(&self.cfg));
        let spare = self.notes.take().unwrap_or_else(|| self.spare_notes.take());
        let mut notes = spare.emptied_for(&self.cfg);
        let change = edit(&mut self.cfg, order, &mut notes);
        // The states at loop headers date from before the edit, and fresh ones may know more.
        let is_outdated = change != Change::Nothing && order.has_loops();
        self.forget(change);
        if is_outdated { self.spare_notes.set(notes) } else { self.notes = notes.into() }
    }

    /// Like [`Unit::edit`], for renaming webs.
    pub fn edit_webs(&mut self, edit: impl FnOnce(&mut Cfg, &Webs)) {
        let webs = self.webs.take().unwrap_or_else(|| Webs::new(self.analyses()));
        edit(&mut self.cfg, &webs);
        self.forget(Change::Instructions);
    }

    pub fn take_change(&mut self) -> Change {
        std::mem::replace(&mut self.change, Change::Nothing)
    }

    fn forget(&mut self, change: Change) {
        // The sense of a branch can decide which block of a loop counts as its header.
        let moves_loops = change == Change::Layout && self.order().has_loops();
        let change = if moves_loops { Change::Edges } else { change };
        if change >= Change::Instructions {
            self.notes.take().into_iter().for_each(|notes| self.spare_notes.set(notes));
            self.liveness.take().into_iter().for_each(|liveness| self.spare_liveness.set(liveness));
            self.webs.take();
        }
        if matches!(change, Change::Layout | Change::Edges) {
            (self.order, self.following) = Default::default();
        }
        if change == Change::Edges {
            self.cfg.remove_unreachable();
        }
        if change != Change::Nothing {
            (self.slots, self.handovers) = Default::default();
        }
        self.change = self.change.max(change);
    }
}

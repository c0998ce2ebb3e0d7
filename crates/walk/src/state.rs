//! All that the verifier knows at one point of one path.

use std::ops::{BitAnd, BitOrAssign, Index, IndexMut, Sub};
use std::rc::Rc;

use ebpf_ir::{Reg, RegSet};

use crate::value::{Kind, Pc, Value};

pub(crate) use ebpf_ir::analysis::MAX_FRAMES;

/// A register or a stack word of one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    /// A register.
    Reg(Reg),
    /// The eight bytes at `r10 - 8 * (n + 1)`.
    StackWord(u8),
}

/// A holder, with the depth of its frame.
pub(crate) type Location = (u8, Holder);

/// A set of holders.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holders {
    pub regs: RegSet,
    pub words: u64,
}

impl Holders {
    pub const ALL: Holders = Holders { regs: RegSet::WRITABLE, words: u64::MAX };

    pub fn is_empty(self) -> bool {
        self.regs.is_empty() && self.words == 0
    }

    pub fn contains(self, holder: Holder) -> bool {
        !(self & holder.into()).is_empty()
    }
}

impl From<Holder> for Holders {
    fn from(holder: Holder) -> Holders {
        match holder {
            Holder::Reg(reg) => Holders { regs: RegSet::from(reg) - Reg::R10, words: 0 },
            Holder::StackWord(word) => Holders { regs: RegSet::EMPTY, words: 1 << word },
        }
    }
}

impl BitAnd for Holders {
    type Output = Holders;

    fn bitand(self, other: Holders) -> Holders {
        Holders { regs: self.regs & other.regs, words: self.words & other.words }
    }
}

impl Sub for Holders {
    type Output = Holders;

    fn sub(self, other: Holders) -> Holders {
        Holders { regs: self.regs - other.regs, words: self.words & !other.words }
    }
}

impl BitOrAssign for Holders {
    fn bitor_assign(&mut self, other: Holders) {
        self.regs |= other.regs;
        self.words |= other.words;
    }
}

/// Eight bytes of the stack. The masks have a bit for each byte, from the lowest address.
#[derive(Clone, Debug, Default)]
pub(crate) struct StackWord {
    pub written: u8,
    pub zero: u8,
    /// The bytes that hold `spill`, which always begin at the lowest.
    pub spilled: u8,
    pub spill: Option<Rc<Value>>,
}

impl StackWord {
    /// Makes plain bytes of what was spilled.
    pub fn scrub(&mut self) {
        if self.spill.take().is_some() {
            (self.spilled, self.zero) = (0, 0);
        }
    }

    /// The bytes that were written and of which nothing is known.
    pub fn unknown(&self) -> u8 {
        self.written & !self.zero & !self.spilled
    }
}

/// How a frame came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Entry {
    Root,
    Call(Pc),
    /// From the helper that is called there.
    Callback(Pc),
}

/// One function's registers and stack.
#[derive(Clone, Debug)]
pub(crate) struct Frame {
    pub regs: [Value; Reg::COUNT],
    /// From `r10` down. Paths share it until one writes.
    pub stack: Rc<Vec<StackWord>>,
    /// The holders that were wholly written since the last checkpoint.
    pub written: Holders,
    pub entry: Entry,
    /// The function, as an index into the program's.
    pub function: u32,
    /// How often the helper that it is calling has run its callback.
    pub callback_rounds: u32,
}

impl Frame {
    pub fn new(depth: usize, entry: Entry, function: u32) -> Frame {
        let mut regs = [Value::UNSET; Reg::COUNT];
        regs[Reg::R10.index()] = Value::pointer(Kind::Stack(depth as u8));
        Frame {
            regs,
            stack: Rc::default(),
            written: Holders::ALL,
            entry,
            function,
            callback_rounds: 0,
        }
    }

    pub fn word_mut(&mut self, index: usize) -> &mut StackWord {
        let stack = Rc::make_mut(&mut self.stack);
        if stack.len() <= index {
            stack.resize(index + 1, StackWord::default());
        }
        &mut stack[index]
    }

    /// The registers and spills, in the order in which the kernel looks at them.
    pub fn values(&self) -> impl Iterator<Item = (Holder, &Value)> {
        let regs = Reg::ALL.into_iter().map(Holder::Reg).zip(&self.regs[..Reg::R10.index()]);
        let spills = self.stack.iter().zip(0..);
        regs.chain(
            spills.filter_map(|(word, index)| {
                Some((Holder::StackWord(index), word.spill.as_deref()?))
            }),
        )
    }

    pub fn get(&self, holder: Holder) -> Option<&Value> {
        match holder {
            Holder::Reg(reg) => Some(&self.regs[reg.index()]),
            Holder::StackWord(index) => self.stack.get(usize::from(index))?.spill.as_deref(),
        }
    }

    /// Changes what is known of a register or a spill, which is no write.
    pub fn revise(&mut self, holder: Holder, value: Value) {
        match holder {
            Holder::Reg(reg) => self.regs[reg.index()] = value,
            Holder::StackWord(index) => self.word_mut(index.into()).spill = Some(Rc::new(value)),
        }
    }

    pub fn scalars(&self) -> Holders {
        let mut scalars = Holders::default();
        self.values()
            .filter(|(_, value)| value.is_scalar())
            .for_each(|(holder, _)| scalars |= holder.into());
        scalars
    }
}

/// One path's frames, and what it holds.
#[derive(Clone, Debug)]
pub(crate) struct State {
    pub frames: Vec<Frame>,
    /// What was acquired and not yet released.
    pub resources: Vec<u32>,
    /// Whether only a mispredicted branch leads here.
    pub is_speculative: bool,
    /// Whether it has passed a test that the kernel may decide, since it knows what we guess.
    pub is_doubtful: bool,
    /// The rounds of iterators, `may_goto` and callbacks so far. A loop that makes one is not stuck.
    pub rounds: u32,
    /// The entries that the kernel's history has gained since the last checkpoint.
    pub history: u32,
    /// How many failures the path has gone past.
    pub failures: u32,
}

impl Index<Reg> for State {
    type Output = Value;

    fn index(&self, reg: Reg) -> &Value {
        &self.top().regs[reg.index()]
    }
}

impl IndexMut<Reg> for State {
    fn index_mut(&mut self, reg: Reg) -> &mut Value {
        &mut self.top_mut().regs[reg.index()]
    }
}

impl State {
    pub fn new(frame: Frame) -> State {
        State {
            frames: vec![frame],
            resources: Vec::new(),
            is_speculative: false,
            is_doubtful: false,
            rounds: 0,
            history: 0,
            failures: 0,
        }
    }

    pub fn depth(&self) -> usize {
        self.frames.len() - 1
    }

    pub fn top(&self) -> &Frame {
        &self.frames[self.depth()]
    }

    pub fn top_mut(&mut self) -> &mut Frame {
        let depth = self.depth();
        &mut self.frames[depth]
    }

    /// Revises every register and spill for which `revised` has something new.
    pub fn revise_all(&mut self, revised: impl Fn(&Value) -> Option<Value>) {
        for frame in &mut self.frames {
            for value in &mut frame.regs {
                if let Some(new) = revised(value) {
                    *value = new;
                }
            }
            for index in 0..frame.stack.len() {
                if let Some(new) = frame.stack[index].spill.as_deref().and_then(&revised) {
                    frame.revise(Holder::StackWord(index as u8), new);
                }
            }
        }
    }

    pub fn has_same_calls(&self, other: &State) -> bool {
        self.frames.iter().map(|frame| frame.entry).eq(other.frames.iter().map(|frame| frame.entry))
    }
}

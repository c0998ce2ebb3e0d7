//! A filter that the kernel would accept.

use crate::call::{Call, Word};
use crate::error::{Error, Fault, ReadError};
use crate::insn::{Insn, Operand, Operation, Raw, Register, Source};
use crate::limits::{SCRATCH_WORDS, STACK_INSTRUCTIONS};
use crate::verdict::{ALLOW, KILL_THREAD, Verdict};

/// A filter that has passed the kernel's checks: its jumps stay inside it, every path returns, and
/// no path reads scratch memory before writing it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(crate) insns: Vec<Insn>,
}

impl Filter {
    /// Checks `code` as the kernel does, but lets it be as long as a stack, since fusing may shorten it enough.
    pub fn new(code: &[Raw]) -> Result<Filter, ReadError> {
        let last = code.len().checked_sub(1).ok_or(ReadError::Empty)?;
        if code.len() > STACK_INSTRUCTIONS {
            return Err(ReadError::TooLong(code.len()));
        }
        let decode = |(index, &raw)| {
            let checked = Insn::decode(raw).and_then(|insn| match insn {
                _ if insn.successors(index).all(|next| next <= last) => Ok(insn),
                Insn::Jump(_) | Insn::Branch { .. } => Err(Fault::JumpPastEnd),
                _ => Err(Fault::NoReturn),
            });
            checked.map_err(|fault| ReadError::Rejected { index, fault })
        };
        let insns = code.iter().enumerate().map(decode).collect::<Result<Vec<_>, _>>()?;
        check_scratch(&insns)?;
        Ok(Filter { insns })
    }

    /// Its instructions, with the fields that they ignore set to 0.
    pub fn raw(&self) -> Vec<Raw> {
        self.insns.iter().map(|insn| insn.encode()).collect()
    }

    /// How many instructions it has.
    pub fn size(&self) -> usize {
        self.insns.len()
    }

    /// No call runs more instructions than this.
    pub fn longest_path(&self) -> usize {
        let mut lengths = vec![0; self.size()];
        for (pc, insn) in self.insns.iter().enumerate().rev() {
            lengths[pc] = 1 + insn.successors(pc).map(|next| lengths[next]).max().unwrap_or(0);
        }
        lengths[0]
    }

    /// Its verdict on `call`, and how many instructions that takes.
    pub fn run(&self, call: &Call) -> (Verdict, usize) {
        let (mut registers, mut scratch) = ([0; 2], [0; SCRATCH_WORDS]);
        let (mut pc, mut executed) = (0, 0);
        let value = loop {
            let ([a, x], insn) = (registers, self.insns[pc]);
            let value_of = |operand| match operand {
                Operand::Constant(k) => k,
                Operand::X => x,
            };
            (pc, executed) = (pc + 1, executed + 1);
            match insn {
                Insn::Load(to, source) => {
                    registers[to as usize] = match source {
                        Source::Constant(k) => k,
                        Source::Word(word) => call.word(word),
                        Source::Scratch(slot) => scratch[usize::from(slot)],
                        Source::Length => Word::BYTES,
                        Source::Other => registers[1 - to as usize],
                    }
                }
                Insn::Store(from, slot) => scratch[usize::from(slot)] = registers[from as usize],
                Insn::Compute(operation, operand) => match operation.apply(a, value_of(operand)) {
                    Some(result) => registers[0] = result,
                    None => break KILL_THREAD,
                },
                Insn::Negate => registers[0] = a.wrapping_neg(),
                Insn::Jump(skip) => pc += skip as usize,
                Insn::Branch { test, operand, yes, no } => {
                    pc += usize::from(if test.holds(a, value_of(operand)) { yes } else { no });
                }
                Insn::Return(value) => break value,
                Insn::ReturnA => break a,
            }
        };
        (Verdict::new(value), executed)
    }

    /// Whether the kernel finds, as it installs the filter, that it always allows this call. It
    /// follows only a few instructions, and gives up at any other.
    pub fn is_cached(&self, arch: u32, number: u32) -> bool {
        let (mut pc, mut a) = (0, 0);
        loop {
            match self.insns[pc] {
                Insn::Load(_, Source::Word(Word::NUMBER)) => a = number,
                Insn::Load(_, Source::Word(Word::ARCH)) => a = arch,
                Insn::Compute(Operation::And, Operand::Constant(mask)) => a &= mask,
                Insn::Jump(skip) => pc += skip as usize,
                Insn::Branch { test, operand: Operand::Constant(k), yes, no } => {
                    pc += usize::from(if test.holds(a, k) { yes } else { no });
                }
                Insn::Return(value) => return value == ALLOW,
                _ => return false,
            }
            pc += 1;
        }
    }

    /// For each instruction, the places whose values matter as it starts.
    pub(crate) fn liveness(&self) -> Vec<Places> {
        let mut live = vec![Places::default(); self.size()];
        for (pc, &insn) in self.insns.iter().enumerate().rev() {
            let after = insn.successors(pc).fold(0, |all, next| all | live[next].0);
            let (a, x) = (Place::register(Register::A).bit(), Place::register(Register::X).bit());
            let with = |operand| if operand == Operand::X { a | x } else { a };
            let (written, read) = match insn {
                Insn::Load(to, source) => {
                    let to = Place::register(to).bit();
                    match source {
                        Source::Scratch(slot) => (to, Place::scratch(slot).bit()),
                        Source::Other => (to, (a | x) & !to),
                        _ => (to, 0),
                    }
                }
                Insn::Store(from, slot) => {
                    (Place::scratch(slot).bit(), Place::register(from).bit())
                }
                Insn::Compute(_, operand) | Insn::Branch { operand, .. } => (0, with(operand)),
                Insn::Negate | Insn::ReturnA => (0, a),
                Insn::Jump(_) | Insn::Return(_) => (0, 0),
            };
            live[pc] = Places(after & !written | read);
        }
        live
    }
}

/// The kernel's check takes a return to fall through, so it rejects some filters that are safe.
fn check_scratch(insns: &[Insn]) -> Result<(), ReadError> {
    let mut written = vec![u16::MAX; insns.len() + 1];
    written[0] = 0;
    for (index, &insn) in insns.iter().enumerate() {
        let mut now = written[index];
        match insn {
            Insn::Store(_, slot) => now |= 1 << slot,
            Insn::Load(_, Source::Scratch(slot)) if now >> slot & 1 == 0 => {
                return Err(ReadError::Rejected { index, fault: Fault::Unwritten(slot) });
            }
            Insn::Return(_) | Insn::ReturnA => written[index + 1] &= now,
            _ => {}
        }
        insn.successors(index).for_each(|next| written[next] &= now);
    }
    Ok(())
}

/// A scratch word or a register.
#[derive(Clone, Copy)]
pub(crate) struct Place(pub usize);

impl Place {
    pub const COUNT: usize = SCRATCH_WORDS + 2;

    pub fn scratch(slot: u8) -> Place {
        Place(slot.into())
    }

    pub fn register(register: Register) -> Place {
        Place(SCRATCH_WORDS + register as usize)
    }

    fn bit(self) -> u32 {
        1 << self.0
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Places(u32);

impl Places {
    pub fn contains(self, place: Place) -> bool {
        self.0 & place.bit() != 0
    }

    /// The scratch words among them, a bit for each.
    pub fn scratch(self) -> u16 {
        self.0 as u16
    }
}

/// The verdict of a stack, which is given oldest first.
pub fn evaluate(stack: &[Filter], call: &Call) -> Verdict {
    stack.iter().fold(Verdict::ALLOW, |verdict, filter| verdict.then(filter.run(call).0))
}

/// The instructions of a stack.
pub(crate) fn total_size(stack: &[Filter]) -> usize {
    stack.iter().map(Filter::size).sum()
}

pub(crate) fn check_stack(stack: &[Filter]) -> Result<(), Error> {
    match total_size(stack) {
        0 => Err(Error::NoFilter),
        1..=STACK_INSTRUCTIONS => Ok(()),
        size => Err(Error::StackSize(size)),
    }
}

//! What the analysis finds, and the questions that later steps ask of it.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::{Address, BlockId, Callee, Entity, FuncId, LineId, Object, Reg, RegSet, Size};

use super::ids::{InstanceId, Point, SiteId};
use super::locals::Locals;
use super::value::{Holdings, Kinds, State, Value};
use crate::Error;
use crate::edit::in_frame;
use crate::places::Places;
use crate::resources::Acquire;
use crate::variables::VariableId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Program,
    Called,
    /// A helper calls it during the run, with the caller's argument in this register.
    Callback(Reg),
    /// The kernel calls it with nothing of ours, as it does a timer's callback.
    Detached,
}

/// Where a helper finds an address.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Passed {
    Register(Reg),
    StackWord(Address),
}

/// An access to a variable whose address is a number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Confined {
    pub variable: VariableId,
    pub offset: Option<i64>,
}

/// The length of a buffer in the heap, which is tested before a helper gets it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Length {
    pub reg: Reg,
    pub may_be_zero: bool,
}

/// What one instruction of one instance does.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fact {
    /// The heap pointers that it follows, or hands to the kernel to follow.
    pub heap: RegSet,
    /// The buffers among them that the kernel only reads.
    pub read_only: RegSet,
    /// What a helper takes for an address of the kernel's, and may be a heap pointer.
    pub addresses: Vec<Passed>,
    pub confined: Option<Confined>,
    pub lengths: Vec<Length>,
    /// What may be held before it.
    pub holdings: Holdings,
    /// The buffer that a helper needs aligned, and to what.
    pub aligned: Option<(Reg, Size)>,
    /// The numbers for which the verifier wants bounds here.
    pub bounded: RegSet,
    /// The variables to whose addresses it adds a number that is not a literal.
    pub indexes: BTreeSet<VariableId>,
    /// Whether it adds a number to a pointer into the stack.
    pub indexes_stack: bool,
    /// Whether it moves the top of the run's stack in the heap.
    pub moves_top: bool,
    /// The function that it calls, or the callbacks among which a helper is given one.
    pub callees: BTreeSet<InstanceId>,
    /// Whether it calls a helper or a kfunc, which may take any time.
    pub calls_kernel: bool,
    /// The register in which a helper takes the argument for its callback.
    pub callback_argument: Option<Reg>,
    /// Whether that may lead into the heap, though the helper takes only the stack.
    pub boxes_argument: bool,
    pub acquires: Option<SiteId>,
    pub releases: BTreeSet<SiteId>,
    pub(super) fault: Option<&'static str>,
}

/// One function on one path of calls.
#[derive(Clone)]
pub(crate) struct Instance {
    pub function: FuncId,
    pub role: Role,
    pub parent: Option<InstanceId>,
    pub facts: BTreeMap<Point, Fact>,
    /// What stands for each function whose address it takes, wherever the kernel is given that.
    pub addressed: BTreeMap<FuncId, BTreeSet<InstanceId>>,
    /// What may be held at the end of each block.
    pub holdings: BTreeMap<BlockId, Holdings>,
    /// Whether a heap pointer is passed or returned where BTF tells the verifier of a pointer.
    pub defies_prototype: bool,
    /// What stands for each function that it gives to the kernel.
    pub(super) callbacks: BTreeMap<FuncId, InstanceId>,
    pub(super) lines: BTreeMap<Point, Option<LineId>>,
    pub(super) entries: Vec<Option<State>>,
    pub(super) exit: Option<State>,
}

/// A call that may acquire something.
pub(crate) struct Site {
    pub instance: InstanceId,
    pub line: Option<LineId>,
    pub callee: Callee,
    pub acquire: Acquire,
    /// For an object on the stack, the instance whose frame it is in and its offset.
    pub object: Option<(InstanceId, i64)>,
    /// The call with which the program frees it, and what it adds to the pointer first.
    pub freed_by: Option<(Callee, i64)>,
    /// Whether the program gives it back in any way. If not, it is no resource.
    pub is_released: bool,
}

#[derive(Default)]
pub(crate) struct Analysis {
    pub instances: Vec<Instance>,
    pub sites: Vec<Site>,
    /// The variables whose addresses meet heap pointers.
    pub mixing: BTreeSet<VariableId>,
    pub given_kernel_pointers: BTreeSet<VariableId>,
    pub used: BTreeSet<VariableId>,
    /// The variables that are followed at an offset that varies.
    pub indexed: BTreeSet<VariableId>,
    /// Those whose addresses must be the kernel's own, or are mistaken for others'.
    pub exposed: BTreeSet<VariableId>,
    pub locals: Locals,
    /// The offsets, in any structure, at which an address from outside may be stored.
    pub foreign_offsets: BTreeSet<i64>,
}

impl Instance {
    /// The arguments that are sure to be numbers.
    pub fn scalar_arguments(&self) -> RegSet {
        let entry = self.entries.first().and_then(Option::as_ref);
        RegSet::ARGUMENTS
            .iter()
            .filter(|&reg| entry.is_some_and(|state| state[reg].is_scalar()))
            .collect()
    }

    /// Whether its result may point into the stack, which the verifier forbids.
    pub fn returns_stack(&self) -> bool {
        self.exit.as_ref().is_some_and(|exit| exit[Reg::R0].may_be(Kinds::STACK))
    }

    /// The registers and stack words that may hold one of the kernel's pointers at the start of a block.
    pub fn pointers_at(&self, block: BlockId) -> Places {
        let pointers =
            self.values_at(block).filter(|it| it.1.may_be(Kinds::POINTER) && !it.1.is_confined);
        pointers.fold(Places::EMPTY, |all, (place, _)| all | place)
    }

    /// The registers that are sure to hold numbers at the start of a block.
    pub fn numbers_at(&self, block: BlockId) -> RegSet {
        let numbers = self.values_at(block).filter(|(_, value)| value.is_scalar());
        numbers.fold(Places::EMPTY, |all, (place, _)| all | place).regs()
    }

    /// The variables into which `places` may point at the start of a block.
    pub fn variables_at(
        &self,
        block: BlockId,
        places: Places,
    ) -> impl Iterator<Item = &VariableId> {
        self.values_at(block).filter(move |it| places.overlaps(it.0)).flat_map(|it| &it.1.variables)
    }

    fn values_at(&self, block: BlockId) -> impl Iterator<Item = (Places, &Value)> {
        self.entries[block.index()].iter().flat_map(|state| {
            let words = state.frames.last().into_iter().flat_map(|frame| &frame.words);
            let words = words.map(|(&word, value)| {
                (Places::stack_word(in_frame(word.wrapping_mul(8) as i16)), value)
            });
            RegSet::WRITABLE.iter().map(|reg| (reg.into(), &state[reg])).chain(words)
        })
    }
}

impl Analysis {
    pub fn refuse_faults(&self, object: &Object) -> Result<(), Error> {
        for instance in &self.instances {
            for (point, fact) in &instance.facts {
                if let Some(fault) = fact.fault {
                    let line = instance.lines[point];
                    return Err(Error::refusal(object, instance.function, line, fault));
                }
            }
        }
        Ok(())
    }

    /// By instance, whether `test` is true of an instruction of it or of a function that it calls.
    pub fn reaching(&self, test: impl Fn(&Fact) -> bool) -> Vec<bool> {
        let mut found = vec![false; self.instances.len()];
        for (id, instance) in self.instances.iter().enumerate() {
            if instance.facts.values().any(&test) {
                self.callers(id).for_each(|caller| found[caller] = true);
            }
        }
        found
    }

    /// `id`, its caller, and so on up to the function that the kernel called.
    pub fn callers(&self, id: InstanceId) -> impl Iterator<Item = InstanceId> {
        std::iter::successors(Some(id), |&id| {
            self.instances[id].parent.filter(|_| self.instances[id].role != Role::Detached)
        })
    }
}

//! What a function inherits from its callers, and they from it.

use crate::helpers::Helper;
use crate::index::Calls;
use crate::{Entity, FuncId, Object, ProgramType, Reloc, Slot};

/// A set of program types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProgramTypes(u64);

impl ProgramTypes {
    const ALL: ProgramTypes = ProgramTypes(u64::MAX);

    /// Whether `program_type` is in the set.
    pub fn contains(self, program_type: ProgramType) -> bool {
        self.0 >> program_type as u32 & 1 == 1
    }

    /// Whether there is a type in the set, and none but these.
    pub fn is_within(self, types: impl IntoIterator<Item = ProgramType>) -> bool {
        self.0 != 0 && types.into_iter().fold(self.0, |rest, ty| rest & !(1 << ty as u32)) == 0
    }
}

/// Facts that follow the calls of an object, by function.
#[derive(Clone, Debug, Default)]
pub(super) struct Callers {
    is_called: Vec<bool>,
    program_types: Vec<ProgramTypes>,
    widens: Vec<bool>,
}

/// Whether the verifier may iterate at this instruction until the states of all frames converge.
fn may_iterate(slot: &Slot) -> bool {
    let calls_extern = matches!(slot.reloc, Some(Reloc::Symbol { .. })) && !slot.raw.is_wide();
    let calls_back = slot.raw.calls_helper(slot.raw.imm)
        && Helper::get(slot.raw.imm).is_some_and(Helper::calls_back);
    calls_extern || calls_back || slot.raw.is_kfunc_call() || slot.raw.is_may_goto()
}

/// Joins each function's fact into those of its neighbours, until none changes.
fn spread<'a, T: Copy + PartialEq>(
    facts: &mut [T],
    edges: impl Fn(FuncId) -> &'a [FuncId],
    join: impl Fn(T, T) -> T,
) {
    let mut pending = Vec::from_iter(0..facts.len());
    while let Some(from) = pending.pop() {
        for to in edges(FuncId::new(from)).iter().map(|to| to.index()) {
            let joined = join(facts[from], facts[to]);
            if std::mem::replace(&mut facts[to], joined) != joined {
                pending.push(to);
            }
        }
    }
}

impl Callers {
    pub fn new(object: &Object) -> Callers {
        let count = object.functions.id_bound();
        let calls = Calls::new(object);
        let (mut program_types, mut widens) =
            (vec![ProgramTypes::default(); count], vec![false; count]);
        for (id, function) in object.functions.iter() {
            widens[id.index()] = function.code.slots.iter().any(may_iterate);
            program_types[id.index()] = match object.likely_type(id) {
                _ if !object.is_program(id) && object.is_static(id) => ProgramTypes::default(),
                // An extension takes its target's type, and a global function may be linked to any.
                None | Some(ProgramType::Ext) => ProgramTypes::ALL,
                Some(program_type) => ProgramTypes(1 << program_type as u32),
            };
        }
        spread(&mut program_types, |id| calls.callees(id), |a, b| ProgramTypes(a.0 | b.0));
        spread(&mut widens, |id| calls.callers(id), |a, b| a || b);
        let is_called = (0..count).map(|id| !calls.callers(FuncId::new(id)).is_empty()).collect();
        Callers { is_called, program_types, widens }
    }

    pub fn is_called(&self, id: FuncId) -> bool {
        self.is_called.get(id.index()) == Some(&true)
    }

    pub fn program_types(&self, id: FuncId) -> ProgramTypes {
        self.program_types.get(id.index()).copied().unwrap_or(ProgramTypes::ALL)
    }

    /// Whether the function, or one that it calls, has an iterator, a `may_goto` or a callback.
    pub fn widens(&self, id: FuncId) -> bool {
        self.widens.get(id.index()) != Some(&false)
    }
}

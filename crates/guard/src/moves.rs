//! Decides which variables move into the heap.

use ebpf_ir::btf::{Btf, Kind};
use ebpf_ir::{Binding, Object, SymbolId, TypeId};

use crate::Error;
use crate::bodies::Bodies;
use crate::kinds::Analysis;
use crate::loops::{Choice, choose};
use crate::variables::{ALLOCATOR, VariableId, Variables, is_kernels, type_holds};

/// A verifier can follow a loop over any array of up to this many bytes.
const LONGEST_WALKED: u64 = 8192;

/// Each word of initial values is a round of a loop for the verifier, so a larger table moves only if it must.
const LARGEST_TABLE: u64 = 16 << 10;

/// What moves besides that which must. These are tried only where a verifier would reject the result without them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Reasons {
    /// Variables and frames that are followed at an offset that varies. Then only the shortest loops go
    /// without a cancellation point, too.
    pub indexed: bool,
    /// Large frames.
    pub large: bool,
}

impl Variables {
    /// Moves variables until an analysis asks for no more, and returns that.
    pub fn settle(
        &mut self,
        object: &Object,
        bodies: &Bodies,
        reasons: Reasons,
    ) -> Result<Analysis, Error> {
        self.bounds_lengths = reasons.indexed;
        loop {
            let analysis = Analysis::new(object, bodies, self, true)?;
            let choices = choose(object, bodies, &analysis, |_| true, false);
            if self.take_in(object, &analysis, &choices, reasons)? {
                continue;
            }
            let indexed =
                analysis.indexed.difference(&analysis.exposed).filter(|_| reasons.indexed);
            let is_plain = |&&id: &&VariableId| {
                self[id].symbol.is_some()
                    && !self.with_kernel_pointers.contains(&id)
                    && !type_holds(object, self[id].btf, is_kernels)
            };
            self.confined = indexed.filter(is_plain).copied().collect();
            return match self.confined.is_empty() {
                true => Ok(analysis),
                false => Analysis::new(object, bodies, self, true),
            };
        }
    }

    /// Says whether what an analysis found calls for another.
    fn take_in(
        &mut self,
        object: &Object,
        analysis: &Analysis,
        choices: &[Choice],
        reasons: Reasons,
    ) -> Result<bool, Error> {
        let before = self.progress();
        self.foreign_offsets.extend(&analysis.foreign_offsets);
        self.with_kernel_pointers.extend(analysis.given_kernel_pointers.difference(&self.moved));
        // The roots of the user's structures move too, so that user space finds all in one map.
        let is_root = |id: &VariableId| {
            let variable = &self[*id];
            // In the heap an array needs no bounds, so the verifier need not count along it.
            let is_too_long = variable.bytes > LONGEST_WALKED
                && choices.iter().any(|it| it.indexed_at_length.contains(id));
            let is_indexed = reasons.indexed
                && analysis.indexed.contains(id)
                && (variable.bytes <= LARGEST_TABLE || object.sections[id.0].bytes().is_empty());
            variable.name == ALLOCATOR
                || is_indexed && self.is_movable(object, *id)
                || !self.initial_pointers(object, *id).is_empty() && analysis.used.contains(id)
                || !self.with_kernel_pointers.contains(id)
                    && !object.sections[id.0].is_in_family(".rodata")
                    && (is_too_long
                        || type_holds(object, variable.btf, is_lock)
                        || type_holds(object, variable.btf, is_pointer)
                            && !self.is_setting(object, *id))
                    && !type_holds(object, variable.btf, is_kernels)
        };
        let roots = self.iter().map(|(id, _)| id).filter(is_root);
        let mut pending: Vec<_> = roots.chain(analysis.mixing.iter().copied()).collect();
        while let Some(id) = pending.pop() {
            if self.moved.insert(id) {
                self.check_movable(object, id)?;
                let pointers = self.initial_pointers(object, id);
                pending.extend(pointers.iter().filter_map(|pointer| Some(pointer.1?.0)));
            }
        }
        Ok(self.progress() != before)
    }

    fn progress(&self) -> usize {
        self.moved.len() + self.with_kernel_pointers.len() + self.foreign_offsets.len()
    }

    /// Whether loaders show the variable, and it starts with numbers that they may want to replace.
    /// The heap's map starts as zeros, where a zero that a loader writes would leave no trace.
    fn is_setting(&self, object: &Object, id: VariableId) -> bool {
        let is_shown = |symbol: SymbolId| {
            object.symbols[symbol].binding != Binding::Local
                && object.symbols[symbol].visibility == 0
        };
        let (section, pointers) = (&object.sections[id.0], self.initial_pointers(object, id));
        let initial = section.bytes().iter().skip(id.1 as usize).zip(0..self[id].bytes);
        let mut nonzero = initial.filter(|(byte, _)| **byte != 0).map(|(_, offset)| offset);
        self[id].symbol.is_some_and(is_shown)
            && !section.is_in_family(".rodata")
            && nonzero.any(|at| pointers.iter().all(|it| !(it.0..it.0 + 8).contains(&at)))
    }

    pub fn is_movable(&self, object: &Object, id: VariableId) -> bool {
        !self.with_kernel_pointers.contains(&id) && self.check_movable(object, id).is_ok()
    }

    fn check_movable(&self, object: &Object, id: VariableId) -> Result<(), Error> {
        let variable = &self[id];
        let is_volatile = |btf: &Btf, ty| matches!(btf[ty].kind, Kind::Volatile(_));
        let reason = if type_holds(object, variable.btf, is_kernels) {
            "holds something that the kernel manages; make that a variable of its own"
        } else if object.sections[id.0].is_in_family(".rodata")
            && type_holds(object, variable.btf, is_volatile)
        {
            "is a constant that the loader sets; copy its value instead"
        } else if self.initial_pointers(object, id).iter().any(|pointer| pointer.1.is_none()) {
            "starts out pointing to a function, a map or an extern; keep a number there instead"
        } else if self.is_setting(object, id) {
            "a loader could no longer replace its initial value; make it static, or let it start as zeros"
        } else {
            return Ok(());
        };
        let name = &variable.name;
        Err(Error::Heap(format!(
            "{name} mixes with heap pointers and must move there, but {reason}"
        )))
    }
}

fn is_pointer(btf: &Btf, ty: TypeId) -> bool {
    matches!(btf[ty].kind, Kind::Pointer(_))
}

fn is_lock(btf: &Btf, ty: TypeId) -> bool {
    btf.name(ty) == "heap_lock"
}

//! Which functions each program takes with it.

use ebpf_ir::{Entity, FuncId, Object};

use crate::{Error, ErrorKind, Result};

/// The most slots that an object's programs may have together, each with the functions that it
/// calls. Programs can share functions, so the size of the file is no bound.
const MAX_PROGRAM_SLOTS: usize = 64 << 20;

/// A program, and all that it leads to.
pub(crate) struct Program {
    pub id: FuncId,
    /// Each comes after its callees, unless they call it back.
    pub functions: Vec<FuncId>,
    pub slots: usize,
}

/// The calls and callbacks of an object, gathered once so that many programs can share the work.
pub(crate) struct Calls {
    callees: Vec<Vec<FuncId>>,
}

impl Calls {
    pub fn of(object: &Object) -> Calls {
        let mut callees = vec![Vec::new(); object.functions.id_bound()];
        for (id, function) in object.functions.iter() {
            let list = &mut callees[id.index()];
            list.extend(function.code.referenced_functions());
            list.sort_unstable();
            list.dedup();
        }
        Calls { callees }
    }

    pub fn callees(&self, function: FuncId) -> &[FuncId] {
        &self.callees[function.index()]
    }

    pub fn programs(&self, object: &Object) -> Result<Vec<Program>> {
        let mut total = 0;
        let program = |id| {
            let functions = self.callees_first(id);
            let slots = functions.iter().map(|&id| object.functions[id].code.slots.len()).sum();
            total += slots;
            if total > MAX_PROGRAM_SLOTS {
                let message = format!(
                    "more than {MAX_PROGRAM_SLOTS} slots in all programs, each counted with the \
                     functions that it calls, which is the limit; split the input"
                );
                return Err(Error::new(ErrorKind::Input, message));
            }
            Ok(Program { id, functions, slots })
        };
        object.programs().map(program).collect()
    }

    fn callees_first(&self, root: FuncId) -> Vec<FuncId> {
        let mut seen = std::collections::HashSet::from([root]);
        let (mut path, mut order) = (vec![(root, self.callees(root).iter())], Vec::new());
        while let Some((function, rest)) = path.last_mut() {
            match rest.find(|&&callee| seen.insert(callee)) {
                Some(&callee) => path.push((callee, self.callees(callee).iter())),
                None => {
                    order.push(*function);
                    path.pop();
                }
            }
        }
        order
    }
}

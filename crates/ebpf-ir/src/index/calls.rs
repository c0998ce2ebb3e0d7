//! Which functions lead to which.

use std::collections::HashSet;

use crate::{Entity, FuncId, Object};

/// The calls and callbacks of an object, gathered once so that many programs can share the work.
pub struct Calls {
    callees: Vec<Vec<FuncId>>,
    callers: Vec<Vec<FuncId>>,
}

impl Calls {
    /// Looks through `object`.
    pub fn new(object: &Object) -> Calls {
        let mut callees = vec![Vec::new(); object.functions.id_bound()];
        let mut callers = callees.clone();
        for (id, function) in object.functions.iter() {
            let list = &mut callees[id.index()];
            list.extend(function.code.referenced_functions());
            list.sort_unstable();
            list.dedup();
            list.iter().for_each(|callee| callers[callee.index()].push(id));
        }
        Calls { callees, callers }
    }

    /// The functions that this one calls or hands to the kernel, each once.
    pub fn callees(&self, function: FuncId) -> &[FuncId] {
        &self.callees[function.index()]
    }

    /// The functions that have this one among their callees.
    pub fn callers(&self, function: FuncId) -> &[FuncId] {
        &self.callers[function.index()]
    }

    /// `root` and all that it leads to. Each comes after its callees, unless they call it back.
    pub fn reached_from(&self, root: FuncId) -> Vec<FuncId> {
        callees_first(root, |id| self.callees(id).iter().copied())
    }
}

pub(crate) fn callees_first<I>(root: FuncId, callees: impl Fn(FuncId) -> I) -> Vec<FuncId>
where
    I: Iterator<Item = FuncId>,
{
    let mut seen = HashSet::from([root]);
    let (mut path, mut order) = (vec![(root, callees(root))], Vec::new());
    while let Some((function, rest)) = path.last_mut() {
        match rest.find(|&callee| seen.insert(callee)) {
            Some(callee) => path.push((callee, callees(callee))),
            None => {
                order.push(*function);
                path.pop();
            }
        }
    }
    order
}

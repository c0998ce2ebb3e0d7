//! Which functions each program takes with it.

use ebpf_ir::{Entity, FuncId, Object};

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

    /// `root` and all that it leads to, each after its callees unless they call it back.
    pub fn callees_first(&self, root: FuncId) -> Vec<FuncId> {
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

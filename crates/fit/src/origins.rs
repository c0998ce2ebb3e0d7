//! Traces instructions back to the input. Each gets a source position of its own, which rides on it.

use ebpf_ir::{Entity, Line, LineId, Object, Table};
use ebpf_opt_walk::Site;

pub(crate) struct Origins {
    lines: Table<LineId, Line>,
    /// By the position that was given.
    sites: Vec<(Site, Option<LineId>)>,
}

impl Origins {
    pub fn mark(object: &mut Object) -> Origins {
        let mut sites = Vec::new();
        for (function, own) in object.functions.iter_mut() {
            for (slot, own) in own.code.slots.iter_mut().enumerate() {
                let given = LineId::new(sites.len());
                sites.push((Site { function, slot }, own.line.replace(given)));
            }
        }
        Origins { lines: std::mem::take(&mut object.lines), sites }
    }

    /// The instruction of the input that an instruction with this position comes from.
    pub fn site(&self, line: Option<LineId>) -> Option<Site> {
        Some(self.sites.get(line?.index())?.0)
    }

    /// Gives the instructions their real positions back.
    pub fn unmark(&self, object: &mut Object) {
        for slot in object.functions.iter_mut().flat_map(|it| &mut it.1.code.slots) {
            slot.line = slot.line.and_then(|line| self.sites[line.index()].1);
        }
        object.lines = self.lines.clone();
    }
}

//! What a rewrite would do about some calls.

use ebpf_ir::{KernelTest, KernelVersion};

use super::imports::Import;
use super::obstacle::Obstacle;
use super::scene::{Call, Position, Scene};
use super::writer::Writer;

/// One row of the table of passes.
#[derive(Clone, Copy)]
pub(crate) struct Rewrite {
    pub helpers: &'static [i32],
    pub(super) plan: fn(&Scene, &Call) -> Result<Plan, Obstacle>,
}

/// New code in the place of one call.
pub(crate) struct Edit {
    pub(super) at: Position,
    pub helper: i32,
    /// The call after which the new code ends. It has its own copy of what lies between.
    pub(super) until: Position,
    pub(super) write: Box<dyn Fn(&mut Writer) + Send + Sync>,
}

impl Edit {
    pub(super) fn new(call: &Call, write: impl Fn(&mut Writer) + Send + Sync + 'static) -> Edit {
        Edit { at: call.at, helper: call.helper, until: call.at, write: Box::new(write) }
    }
}

/// How much a plan adds, from the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Price {
    /// Nothing: the code is no longer, and needs nothing new.
    Free,
    /// About as many slots as the call and its arguments took.
    FewSlots,
    ManySlots,
    /// The helper stays, for what the new code cannot do.
    Paths,
}

/// Edits that are made together or not at all.
pub(crate) struct Plan {
    pub edits: Vec<Edit>,
    pub price: Price,
    pub imports: Vec<Import>,
    /// Whether it is for the kernels that fail its test, and so for calls that another plan has on the others.
    pub is_for_old_kernels: bool,
    /// Whether it lies in a loop, or in a function that one may call.
    pub may_repeat: bool,
}

impl Plan {
    pub(super) fn new(
        call: &Call,
        price: Price,
        write: impl Fn(&mut Writer) + Send + Sync + 'static,
    ) -> Plan {
        Plan {
            edits: vec![Edit::new(call, write)],
            price,
            imports: Vec::new(),
            is_for_old_kernels: false,
            may_repeat: false,
        }
    }

    pub fn importing(mut self, import: Import) -> Plan {
        self.imports.push(import);
        self
    }

    /// Keeps it from the kernels from `oldest` on that fail `test`.
    pub fn behind(self, test: KernelTest, oldest: KernelVersion) -> Plan {
        if oldest < test.since { self.importing(Import::Test(test)) } else { self }
    }

    pub fn tests(&self) -> impl Iterator<Item = KernelTest> {
        let test =
            |import: &Import| if let Import::Test(test) = *import { Some(test) } else { None };
        self.imports.iter().filter_map(test)
    }
}

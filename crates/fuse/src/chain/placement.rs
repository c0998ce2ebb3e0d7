//! Where one member's code goes: in line, or in a function that is called.

use crate::body::Body;

pub(super) enum Placement {
    Flat(Body),
    /// With the reason.
    Called(String),
}

impl Placement {
    /// The bytes of the shared frame that it takes.
    pub fn depth(&self) -> usize {
        if let Placement::Flat(body) = self { body.depth } else { 0 }
    }
}

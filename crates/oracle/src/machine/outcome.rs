//! What a run that ends shows to the outside world.

/// A helper call that the outside world sees.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Event {
    pub helper: i32,
    pub numbers: Vec<u64>,
    pub bytes: Vec<u8>,
}

/// What one run leaves behind, apart from maps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// `r0`, of which the kernel takes the low half from a packet program.
    pub result: u64,
    /// The input as the program left it.
    pub packet: Vec<u8>,
    /// The plain fields of a packet program's context.
    pub context: Vec<u8>,
    /// In order of occurrence.
    pub events: Vec<Event>,
}

//! Makes the verifier's walk through loops converge, by showing it the general case first.
//!
//! ```text
//!     if r10 != 1 goto real     ; always jumps, but a verifier cannot tell, and tries the other way first
//!     r6 = r10; r6 = -r6        ; there, the counter is any number
//!     goto loop
//! real:
//! loop:
//!     may_goto cancel
//! ```
//!
//! Linux 6.12 ends its walk of a loop once a round starts in a state that an earlier one covers. A counter
//! that an inner test narrows slides a little each round, and never gives such a state. After the detour
//! has been verified, it covers every real path. No run takes it, so it cannot change a result.
//!
//! This runs last, on optimized code, as passes would take the detours for dead weight.

mod detour;
mod junctions;
mod search;

pub(crate) use search::add_detours;

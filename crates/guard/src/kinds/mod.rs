//! Tells heap pointers from the kernel's, and finds what a program holds where.
//!
//! The rule is that an access through a number is one to the heap. Like the verifier, the analysis
//! follows each call on its own and sees the frames of all callers, so one function may have
//! several [`Instance`]s. Where it cannot tell, it leaves an access to the verifier.

mod addresses;
mod analysis;
mod analyzer;
mod buffers;
mod callbacks;
mod calls;
mod ids;
mod locals;
mod origin;
mod transfer;
mod value;

pub(crate) use analysis::{Analysis, Confined, Fact, Instance, Length, Passed, Role, Site};
pub(crate) use ids::{InstanceId, Local, Point, SiteId};
pub(crate) use locals::{FrameWords, LocalUse, Locals};
pub(crate) use value::Holdings;

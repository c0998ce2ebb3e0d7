//! One solver for each direction, over any [`Domain`].
//!
//! Both sweep the blocks in [`Order`](crate::Order), and repeat only while the header of a loop
//! changes. A function without loops takes one sweep.

mod backward;
mod domain;
mod forward;
mod registers;

pub use backward::Backward;
pub use domain::Domain;
pub use forward::Forward;
pub use registers::LiveRegisters;

//! A guarded object that another process has loaded.

use super::State;
#[cfg(feature = "verify")]
use super::maps::Maps;
use crate::Result;
use crate::location::Location;
#[cfg(not(feature = "verify"))]
use absent::Maps;

/// A guarded object in the running kernel.
#[derive(Debug)]
pub struct Live(Maps);

impl Live {
    /// Finds the object's two maps. Those that `locations` lack are sought among the maps of the
    /// programs that use them, which takes `CAP_SYS_ADMIN`.
    pub fn find(locations: &[Location]) -> Result<Live> {
        Maps::find(locations).map(Live)
    }

    /// Looks, and changes nothing.
    pub fn state(&self) -> Result<State> {
        self.0.state()
    }

    /// Disables the programs, waits for the runs that are under way, empties the heap, which frees
    /// its locks, and enables them again. Sleepable programs and other processes are not waited for.
    pub fn reset(&self) -> Result<()> {
        self.0.reset()
    }

    /// Enables the programs again, and leaves the heap and its locks as they are.
    pub fn clear(&self) {
        self.0.clear();
    }
}

#[cfg(not(feature = "verify"))]
mod absent {
    use super::{Location, Result, State};
    use crate::{Error, ErrorKind};

    #[derive(Debug)]
    pub(super) enum Maps {}

    impl Maps {
        pub fn find(_: &[Location]) -> Result<Maps> {
            let message = "this build cannot reach a kernel; build it with the `verify` feature";
            Err(Error::new(ErrorKind::NoKernel, message))
        }

        pub fn state(&self) -> Result<State> {
            match *self {}
        }

        pub fn reset(&self) -> Result<()> {
            match *self {}
        }

        pub fn clear(&self) {}
    }
}

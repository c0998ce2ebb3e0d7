//! Opens the maps of an object that another process has loaded.

use std::{fs, io};

use ebpf_opt_verify::{self as kernel, Map};

use crate::location::Location;
use crate::verify::kernel_error;
use crate::{Error, ErrorKind, Result};

pub(crate) fn failure(cause: kernel::Error) -> Error {
    const EPERM: i32 = 1;
    match &cause {
        kernel::Error::System { source, .. } if source.raw_os_error() == Some(EPERM) => {
            Error::new(ErrorKind::NoKernel, format!("{cause}; run it as root"))
        }
        kernel::Error::System { source, .. } if source.kind() == io::ErrorKind::Unsupported => {
            Error::new(ErrorKind::NoKernel, cause)
        }
        _ => kernel_error(cause, None),
    }
}

/// The maps at a location.
pub(crate) fn open(location: &Location) -> Result<Vec<Map>> {
    let path = match location {
        Location::MapId(id) => return Ok(vec![Map::with_id(*id).map_err(failure)?]),
        Location::ProgramId(id) => return Map::of_program(*id).map_err(failure),
        Location::Pin(path) => path,
    };
    let Ok(entries) = fs::read_dir(path) else {
        return Map::pinned_at(path).map_err(|cause| {
            // The kernel says "permission denied" of any file that is no pin.
            let is_plain_file = fs::read(path).is_ok_and(|bytes| bytes.starts_with(b"\x7fELF"));
            match kernel::check_kernel() {
                _ if is_plain_file => Error::new(
                    ErrorKind::Input,
                    format!(
                        "{} is a file; give a pin or an id of the object once it is loaded",
                        path.display()
                    ),
                ),
                Err(missing) => failure(missing),
                Ok(()) => failure(cause),
            }
        });
    };
    // The root of the file system has pins of the kernel's own.
    let pins = entries.flatten().filter_map(|entry| Map::pinned_at(&entry.path()).ok());
    Ok(pins.flatten().collect())
}

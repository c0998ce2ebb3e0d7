//! Reading a stack of filters from files and folders.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::failure::Failure;
use crate::files::Input;

/// Reads files, and the filters in folders.
pub fn read_stack(paths: &[PathBuf]) -> Result<Vec<Input>, Failure> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        match filters_in(path) {
            Ok(found) if found.is_empty() => {
                return Err(Failure::in_file(path, "it holds no .bpf file"));
            }
            Ok(found) => files.extend(found),
            Err(error) => {
                return Err(Failure::in_file(path, format_args!("cannot read it: {error}")));
            }
        }
    }
    Input::read_all(&files)
}

/// In the order of the numbers in their names, so that `10.bpf` follows `9.bpf`.
pub fn filters_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    paths.retain(|path| name(path).ends_with(".bpf") && !name(path).starts_with('.'));
    paths.sort_by_cached_key(|path| {
        let name = name(path);
        let digits = name.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        (digits.and_then(|digits| digits.parse().ok()).unwrap_or(u64::MAX), name)
    });
    Ok(paths)
}

/// For `map_err`: as [`Failure::among`], with the command that gets the filters of a JSON policy.
pub fn blame(inputs: &[Input]) -> impl Fn(ebpf_opt::Error) -> Failure {
    move |error| {
        let is_policy = error.is_uncompiled_policy();
        let failure = Failure::among(inputs)(error);
        if !is_policy {
            return failure;
        }
        Failure::usage(format_args!(
            "{failure} (`ebpf-opt seccomp capture PID`; docs/seccomp.md shows each step)"
        ))
    }
}

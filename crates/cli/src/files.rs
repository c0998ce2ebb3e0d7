//! Reading inputs up to the size limit, and writing outputs whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use ebpf_opt::MAX_INPUT_BYTES;
use ebpf_opt::fuse::Member;

use crate::failure::Failure;

/// A file that was read.
pub struct Input {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    /// What followed the colon in `FILE:PROG`.
    pub program: Option<String>,
}

impl Input {
    pub fn read(path: &Path) -> Result<Input, Failure> {
        let bytes = read_limited(path)
            .map_err(|error| Failure::in_file(path, format_args!("cannot read it: {error}")))?;
        Ok(Input { path: path.to_owned(), bytes, program: None })
    }

    pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Input>, Failure> {
        paths.iter().map(|path| Input::read(path)).collect()
    }

    /// Reads `FILE` or `FILE:PROG`. A file whose own name has a colon is taken whole.
    pub fn read_selection(argument: &Path) -> Result<Input, Failure> {
        match argument.to_str().and_then(split_selection) {
            Some((path, program)) => {
                Ok(Input { program: Some(program.to_owned()), ..Input::read(path.as_ref())? })
            }
            _ => Input::read(argument),
        }
    }

    /// The file or its selected program, which reports call `name`.
    pub fn member<'a>(&'a self, name: &'a str) -> Member<'a> {
        let whole = Member::new(name, &self.bytes);
        self.program.as_ref().map_or(whole, |program| whole.program(program))
    }
}

impl AsRef<Path> for Input {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

/// Splits `FILE:PROG`. Both may have colons, so the file is the longest beginning that exists.
pub fn split_selection(text: &str) -> Option<(&str, &str)> {
    let splits = || text.rmatch_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let is_file = |path: &str| Path::new(path).metadata().is_ok_and(|found| !found.is_dir());
    match splits().find(|(path, _)| is_file(path)) {
        _ if Path::new(text).exists() => None,
        Some(split) => Some(split),
        // No file is there, so its ending says which one the error should name.
        None if text.ends_with(".o") => None,
        None => splits().find(|(path, _)| path.ends_with(".o")).or(splits().next()),
    }
}

/// The bytes of each input, as the library takes them.
pub fn contents(inputs: &[Input]) -> Vec<&[u8]> {
    inputs.iter().map(|input| &input.bytes[..]).collect()
}

fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    let (file, limit) = (File::open(path)?, MAX_INPUT_BYTES as u64);
    let size = file.metadata()?.len();
    if size <= limit {
        // A pipe or a device has no size to go by.
        let mut bytes = Vec::with_capacity(size as usize);
        if file.take(limit + 1).read_to_end(&mut bytes)? <= MAX_INPUT_BYTES {
            return Ok(bytes);
        }
    }
    Err(io::Error::other(format!("larger than {} MiB, which is the limit", limit >> 20)))
}

/// Makes the folder for outputs, if it is missing.
pub fn create_folder(path: &Path) -> Result<(), Failure> {
    fs::create_dir_all(path.components().as_path())
        .map_err(|error| Failure::in_file(path, format_args!("cannot make the folder: {error}")))
}

/// Whether `path` is a folder, or is spelled as one: `dist/` need not exist yet.
pub fn names_folder(path: &Path) -> bool {
    let spelling = path.to_string_lossy();
    spelling.trim_end_matches('.').ends_with(std::path::is_separator) || path.is_dir()
}

/// Writes a command's one output. If `path` names a folder, the file there is called as `like` is.
pub fn write_output(path: &Path, like: impl AsRef<Path>, bytes: &[u8]) -> Result<(), Failure> {
    if !names_folder(path) {
        return write(path, bytes);
    }
    create_folder(path)?;
    write(&path.join(like.as_ref().file_name().unwrap_or_default()), bytes)
}

/// Replaces the file at `path`, which may be an input, or leaves it as it was.
pub fn write(path: &Path, bytes: &[u8]) -> Result<(), Failure> {
    if ["-", "/dev/stdout", "/dev/fd/1"].map(Path::new).contains(&path) {
        return Err(Failure::in_file(path, "standard output carries the report; name a file"));
    }
    if names_folder(path) {
        return Err(Failure::in_file(path, "cannot write it: it names a folder; name a file"));
    }
    replace(path, bytes)
        .map_err(|error| Failure::in_file(path, format_args!("cannot write it: {error}")))
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = match fs::metadata(path) {
        // /dev/null and pipes must stay what they are.
        Ok(existing) if !existing.is_file() => return fs::write(path, bytes),
        // So must a symbolic link, also one whose target is yet to be made.
        Ok(_) => fs::canonicalize(path)?,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) => match fs::read_link(path) {
            Ok(target) => return replace(&path.with_file_name(target), bytes),
            Err(_) => path.to_owned(),
        },
    };
    let mut file = AtomicWriteFile::open(path)?;
    file.write_all(bytes)?;
    file.commit()
}

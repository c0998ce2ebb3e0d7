//! Folders of objects, each paired with its optimized form.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use object::Endianness;
use object::elf::{FileHeader64, SHF_EXECINSTR};
use object::read::elf::{FileHeader, SectionHeader};
use walkdir::{DirEntry, WalkDir};

/// An object as it was found.
#[derive(Clone)]
pub struct Original {
    /// The folder that was named on the command line.
    pub root: String,
    /// The subfolder of it that the object counts towards; empty at the top.
    pub family: String,
    pub relative: PathBuf,
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Pair {
    pub old: Original,
    pub new: Vec<u8>,
}

/// Every `*.o` under `folders`, but for those in or named by one of `excluded`.
pub fn find(folders: &[PathBuf], excluded: &[String]) -> Result<Vec<Original>> {
    let is_wanted = |entry: &DirEntry| !excluded.iter().any(|name| entry.path().ends_with(name));
    let mut originals = Vec::new();
    for folder in folders {
        let mut paths = Vec::new();
        let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
        for entry in walk.into_iter().filter_entry(is_wanted) {
            let entry = entry?;
            if entry.file_type().is_file() && entry.path().extension() == Some("o".as_ref()) {
                paths.push(entry.into_path());
            }
        }
        ensure!(!paths.is_empty(), "{}: no *.o files", folder.display());
        let root = folder.file_name().unwrap_or(folder.as_os_str()).display().to_string();
        for path in paths {
            let relative = path.strip_prefix(folder)?.to_owned();
            let family =
                relative.parent().and_then(|parent| parent.iter().next()).unwrap_or_default();
            let family = family.display().to_string();
            originals.push(Original {
                root: root.clone(),
                family,
                relative,
                bytes: fs::read(&path)?,
                path,
            });
        }
    }
    Ok(originals)
}

/// The rows of a table: each subfolder, then its folder as a whole, with what falls under them.
pub fn groups<T>(items: &[T], original: impl Fn(&T) -> &Original) -> Vec<(String, Vec<&T>)> {
    let mut rows = Vec::new();
    for folder in items.chunk_by(|a, b| original(a).root == original(b).root) {
        let root = &original(&folder[0]).root;
        for family in folder.chunk_by(|a, b| original(a).family == original(b).family) {
            let name = &original(&family[0]).family;
            if !name.is_empty() {
                rows.push((format!("{root}/{name}"), family.iter().collect()));
            }
        }
        rows.push((format!("**{root}**"), folder.iter().collect()));
    }
    rows
}

/// The slots in all sections of code. This does not use the optimizer's own reader.
pub fn slots(elf: &[u8]) -> Result<u64> {
    let header = FileHeader64::<Endianness>::parse(elf)?;
    let endian = header.endian()?;
    let table = header.sections(endian, elf)?;
    let code =
        table.iter().filter(|section| section.sh_flags(endian) & u64::from(SHF_EXECINSTR) != 0);
    code.map(|section| Ok(section.data(endian, elf)?.len() as u64 / 8)).sum()
}

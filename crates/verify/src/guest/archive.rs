//! The guest's only file system: an initramfs, in the "new ASCII" cpio format.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const DIRECTORY: u32 = libc::S_IFDIR | 0o1777;
const FILE: u32 = libc::S_IFREG | 0o755;

pub(super) struct Archive {
    output: BufWriter<File>,
    size: usize,
    paths: BTreeSet<PathBuf>,
}

impl Archive {
    /// The file has no name, so it cannot outlive the process.
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { output: BufWriter::new(tempfile::tempfile()?), size: 0, paths: BTreeSet::new() })
    }

    pub(super) fn add_directory(&mut self, path: &Path) -> io::Result<()> {
        self.add(path, DIRECTORY, &[])
    }

    pub(super) fn add_file(&mut self, path: &Path, contents: &[u8]) -> io::Result<()> {
        self.add(path, FILE, contents)
    }

    /// Copies a file or folder of the host to the same path in the guest, following links.
    pub(super) fn mirror(&mut self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            self.add_directory(path)?;
            fs::read_dir(path)?.try_for_each(|entry| self.mirror(&entry?.path()))
        } else if self.paths.contains(path) {
            Ok(())
        } else {
            self.add_file(path, &fs::read(path)?)
        }
    }

    /// Copies the shared libraries that `program` needs, and returns their folders.
    pub(super) fn mirror_libraries(&mut self, program: &Path) -> io::Result<Vec<PathBuf>> {
        // ldd fails on a static executable or a script, which needs nothing.
        let listing = Command::new("ldd").arg(program).output()?.stdout;
        let mut folders = Vec::new();
        for line in String::from_utf8_lossy(&listing).lines() {
            if let (Some(start), Some(end)) = (line.find('/'), line.rfind(" (0x")) {
                let library = Path::new(&line[start..end]);
                self.mirror(library)?;
                folders.extend(library.parent().map(Path::to_owned));
            }
        }
        Ok(folders)
    }

    /// The finished file, and its size.
    pub(super) fn finish(mut self) -> io::Result<(File, usize)> {
        self.record(b"TRAILER!!!", 0, &[])?;
        Ok((self.output.into_inner()?, self.size))
    }

    fn add(&mut self, path: &Path, mode: u32, contents: &[u8]) -> io::Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        if self.paths.insert(path.to_owned()) {
            self.add_directory(parent)?;
            self.record(path.as_os_str().as_bytes(), mode, contents)?;
        }
        Ok(())
    }

    fn record(&mut self, name: &[u8], mode: u32, contents: &[u8]) -> io::Result<()> {
        let size = u32::try_from(contents.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let fields = [0, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name.len() as u32 + 1, 0];
        let header = fields.map(|field| format!("{field:08x}")).concat();
        self.write_padded(&[b"070701", header.as_bytes(), name, &[0]].concat())?;
        self.write_padded(contents)
    }

    fn write_padded(&mut self, bytes: &[u8]) -> io::Result<()> {
        let padded = bytes.len().next_multiple_of(4);
        self.size += padded;
        self.output.write_all(bytes)?;
        self.output.write_all(&[0; 3][..padded - bytes.len()])
    }
}

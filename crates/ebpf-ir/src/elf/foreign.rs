//! Files that are often given in place of an object.

use std::fmt;

/// A format that is not ELF. Its text says what the file is, and how to get at what it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForeignFormat {
    /// Where its magic number lies.
    offset: usize,
    magic: &'static [u8],
    name: &'static str,
    way_out: &'static str,
}

const fn format(magic: &'static [u8], name: &'static str, way_out: &'static str) -> ForeignFormat {
    ForeignFormat { offset: 0, magic, name, way_out }
}

const COMPILE_IR: &str =
    "compile it with `llc -march=bpf -filetype=obj`, or build without `-emit-llvm` and `-flto`";

/// None of these begins as legal bytecode does.
const FORMATS: [ForeignFormat; 16] = [
    format(b"\x1f\x8b", "a file compressed with gzip", "unpack it with `gunzip`"),
    format(b"\xfd7zXZ\0", "a file compressed with xz", "unpack it with `unxz`"),
    format(b"\x28\xb5\x2f\xfd", "a file compressed with zstd", "unpack it with `unzstd`"),
    format(b"BZh", "a file compressed with bzip2", "unpack it with `bunzip2`"),
    format(b"\x04\x22\x4d\x18", "a file compressed with lz4", "unpack it with `unlz4`"),
    format(b"PK\x03\x04", "a compressed zip archive", "unpack it with `unzip`"),
    format(b"!<arch>\ndebian-binary", "a Debian package archive", "unpack it with `dpkg-deb -x`"),
    format(b"!<arch>\n", "an ar archive", "take its members out with `ar x`"),
    format(b"!<thin>\n", "a thin ar archive", "give the files that `ar t` lists"),
    ForeignFormat { offset: 257, ..format(b"ustar", "a tar archive", "unpack it with `tar xf`") },
    format(b"BC\xc0\xde", "LLVM bitcode", COMPILE_IR),
    format(b"\xde\xc0\x17\x0b", "LLVM bitcode", COMPILE_IR),
    format(b"; ModuleID", "LLVM IR as text", COMPILE_IR),
    format(b"version https://git-lfs", "a Git LFS pointer", "fetch the file with `git lfs pull`"),
    format(b"\xcf\xfa\xed\xfe", "a Mach-O file for macOS", "build it with `-target bpf`"),
    format(b"\x9f\xeb\x01\0", "bare BTF", "give the file that holds the code"),
];

impl ForeignFormat {
    /// The format whose magic number `bytes` have.
    pub fn of(bytes: &[u8]) -> Option<ForeignFormat> {
        FORMATS.into_iter().find(|format| {
            bytes.get(format.offset..).is_some_and(|rest| rest.starts_with(format.magic))
        })
    }
}

impl fmt::Display for ForeignFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it is {}; {}", self.name, self.way_out)
    }
}

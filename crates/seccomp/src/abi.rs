//! The ABIs whose system calls have names here.

use std::fmt;

use serde::{Serialize, Serializer};

/// A way of making system calls, with numbers of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    I386,
    /// 64-bit x86 with 32-bit pointers.
    X32,
    /// 64-bit Arm.
    Aarch64,
}

const X32_BIT: u32 = 0x4000_0000;

/// No architecture's table of system calls reaches this number, and the kernel's cache ends where
/// the table does.
pub(crate) const TABLE_END: u32 = 1024;

/// The calls of x86-64 that x32 has under numbers of its own, from [`X32_OWN_START`]. The `syscalls`
/// crate has no table for x32, which shares its other numbers. The kernel adds no more of these.
const X32_OWN: [u32; 36] = [
    13, 15, 16, 19, 20, 45, 46, 47, 59, 101, 127, 128, 129, 131, 222, 244, 246, 247, 273, 274, 278,
    279, 295, 296, 297, 299, 307, 310, 311, 54, 55, 206, 209, 322, 327, 328,
];
const X32_OWN_START: u32 = 512;

/// The calls of x86-64 that x32 lacks.
const X32_ABSENT: [u32; 11] = [134, 156, 174, 177, 178, 180, 205, 211, 214, 215, 236];

impl Abi {
    /// Each of them.
    pub fn all() -> impl Iterator<Item = Abi> {
        [Abi::X86_64, Abi::I386, Abi::X32, Abi::Aarch64].into_iter()
    }

    /// The one that this program uses, if it is among them.
    pub fn native() -> Option<Abi> {
        match (std::env::consts::ARCH, usize::BITS) {
            ("x86_64", 64) => Some(Abi::X86_64),
            ("x86_64", _) => Some(Abi::X32),
            ("x86", _) => Some(Abi::I386),
            ("aarch64", 64) => Some(Abi::Aarch64),
            _ => None,
        }
    }

    /// As reports spell it.
    pub fn name(self) -> &'static str {
        match self {
            Abi::X86_64 => "x86-64",
            Abi::I386 => "i386",
            Abi::X32 => "x32",
            Abi::Aarch64 => "aarch64",
        }
    }

    /// Its `AUDIT_ARCH_` value.
    pub fn arch(self) -> u32 {
        match self {
            Abi::X86_64 | Abi::X32 => 0xc000_003e,
            Abi::I386 => 0x4000_0003,
            Abi::Aarch64 => 0xc000_00b7,
        }
    }

    /// The numbers and names of its calls, in the order of the numbers.
    pub fn calls(self) -> impl Iterator<Item = (u32, &'static str)> {
        let numbers = self.first_number()..self.first_number() + TABLE_END;
        numbers.filter_map(move |number| Some((number, self.call_name(number)?)))
    }

    pub(crate) fn of(arch: u32, number: u32) -> Option<Abi> {
        match Abi::all().find(|abi| abi.arch() == arch)? {
            Abi::X86_64 if number >> 30 == 1 => Some(Abi::X32),
            abi => Some(abi),
        }
    }

    pub(crate) fn first_number(self) -> u32 {
        if self == Abi::X32 { X32_BIT } else { 0 }
    }

    pub(crate) fn call_name(self, number: u32) -> Option<&'static str> {
        let index = number.checked_sub(self.first_number())?;
        let name = match self {
            Abi::X86_64 => syscalls::x86_64::Sysno::new(index as usize)?.name(),
            Abi::I386 => syscalls::x86::Sysno::new(index as usize)?.name(),
            Abi::X32 => Abi::X86_64.call_name(match index.checked_sub(X32_OWN_START) {
                Some(own) => *X32_OWN.get(own as usize)?,
                None if X32_OWN.contains(&index) || X32_ABSENT.contains(&index) => return None,
                None => index,
            })?,
            // The crate follows the generic table, with the calls that only 32-bit machines have.
            Abi::Aarch64 => match index {
                79 => "newfstatat",
                84 => "sync_file_range",
                403..=423 => return None,
                _ => syscalls::aarch64::Sysno::new(index as usize)?.name(),
            },
        };
        Some(name.trim_start_matches("r#"))
    }
}

impl fmt::Display for Abi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Abi {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

//! Memory as separate regions that lie far apart, so that no stray access hits a neighbour.

use std::ops::Range;
use std::sync::Arc;

use super::fault::Fault;
use super::trace::Span;

pub const STACK_SIZE: usize = 512;
/// Where a region starts in its own 4 GiB.
const MARGIN: u64 = 1 << 31;

struct Region {
    bytes: Vec<u8>,
    /// For a stack frame, which bytes have been written.
    written: Option<Vec<bool>>,
    /// For memory that other processors can write, a name that is the same in every run.
    shared_as: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Memory {
    regions: Vec<Region>,
}

impl Memory {
    /// Returns the address of the first byte.
    pub fn allocate(&mut self, bytes: Vec<u8>) -> u64 {
        self.allocate_value(bytes, None)
    }

    /// The same for a map's value, which has a name unless it is read-only.
    pub fn allocate_value(&mut self, bytes: Vec<u8>, shared_as: Option<Arc<str>>) -> u64 {
        self.push(Region { bytes, written: None, shared_as })
    }

    /// Returns the frame pointer.
    pub fn allocate_frame(&mut self) -> u64 {
        let written = Some(vec![false; STACK_SIZE]);
        self.push(Region { bytes: vec![0; STACK_SIZE], written, shared_as: None })
            + STACK_SIZE as u64
    }

    fn push(&mut self, region: Region) -> u64 {
        self.regions.push(region);
        (self.regions.len() as u64) << 32 | MARGIN
    }

    /// Takes the bytes out of a region, which leaves every pointer into it dangling.
    pub fn release(&mut self, address: u64) -> Vec<u8> {
        let region = self.regions.get_mut(index(address));
        region.map(|region| std::mem::take(&mut region.bytes)).unwrap_or_default()
    }

    pub fn whole(&self, address: u64) -> &[u8] {
        &self.regions[index(address)].bytes
    }

    pub fn is_stack(&self, address: u64) -> bool {
        self.regions.get(index(address)).is_some_and(|region| region.written.is_some())
    }

    pub fn shared_span(&self, address: u64, size: usize) -> Option<Span> {
        let value = self.regions.get(index(address))?.shared_as.clone()?;
        Some(Span { value, bytes: self.locate(address, size).ok()? })
    }

    fn locate(&self, address: u64, size: usize) -> Result<Range<usize>, Fault> {
        let start = (address as u32).wrapping_sub(MARGIN as u32) as usize;
        let range = start..start.saturating_add(size);
        match self.regions.get(index(address)) {
            Some(region) if range.end <= region.bytes.len() => Ok(range),
            _ => Err(Fault::OutOfBounds { address, size }),
        }
    }

    pub fn read(&self, address: u64, size: usize) -> Result<&[u8], Fault> {
        let range = self.locate(address, size)?;
        let region = &self.regions[index(address)];
        match &region.written {
            Some(written) if written[range.clone()].contains(&false) => Err(Fault::UnsetStack),
            _ => Ok(&region.bytes[range]),
        }
    }

    /// Bytes that the caller is about to overwrite.
    pub fn write(&mut self, address: u64, size: usize) -> Result<&mut [u8], Fault> {
        let range = self.locate(address, size)?;
        let region = &mut self.regions[index(address)];
        if let Some(written) = &mut region.written {
            written[range.clone()].fill(true);
        }
        Ok(&mut region.bytes[range])
    }
}

fn index(address: u64) -> usize {
    ((address >> 32) as usize).wrapping_sub(1)
}

/// A byte of the kernel's own memory, which is all readable and differs from place to place.
pub fn kernel_byte(address: u64) -> u8 {
    fastrand::Rng::with_seed(address).u8(..)
}

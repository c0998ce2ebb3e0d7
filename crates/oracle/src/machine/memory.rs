//! Memory as separate regions that lie far apart, so that no stray access hits a neighbour.

use std::ops::Range;
use std::sync::Arc;

use super::fault::Fault;
use super::surroundings::PAGE;
use super::trace::Span;

pub const STACK_SIZE: usize = 512;
/// Where a region starts in its own 4 GiB.
const MARGIN: u64 = 1 << 31;
/// Regions are the kernel's memory, whose addresses are negative.
const UPPER_HALF: u64 = 1 << 63;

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
        UPPER_HALF | (self.regions.len() as u64) << 32 | MARGIN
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

    /// The byte at any address. A region starts a page, and zeros fill its last.
    pub fn probe(&self, address: u64) -> Result<Option<u8>, Fault> {
        let Some(region) = self.regions.get(index(address)) else { return Ok(None) };
        let offset = (address as u32).wrapping_sub(MARGIN as u32) as usize;
        if offset < region.bytes.len() {
            return Ok(Some(self.read(address, 1)?[0]));
        }
        Ok((offset < region.bytes.len().next_multiple_of(PAGE as usize)).then_some(0))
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
    (((address ^ UPPER_HALF) >> 32) as usize).wrapping_sub(1)
}

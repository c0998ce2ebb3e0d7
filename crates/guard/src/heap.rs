//! The heap that an object declares: what lies where in it, and what it holds at first.

use std::collections::BTreeMap;

use ebpf_ir::{Contents, Object, Warning, WarningKind};

use crate::Error;
use crate::layout::{
    ALLOCATOR_BYTES, CLASSES, FRONT_PADDING, HEAP_SECTION, MAX_BYTES, MIN_BYTES, VERSION, Window,
    bitmap_bytes,
};
use crate::report::HeapReport;
use crate::stacks::Stacks;
use crate::variables::{ALLOCATOR, VariableId, Variables};

/// The section in which `HEAP()` puts the layout's version and the size.
pub(crate) const DECLARATION: &str = ".heap";
/// What `HEAP()` calls that, if the allocator of its header keeps a bitmap.
const WITH_BITMAP: &str = "heap_with_bitmap";
/// The verifier walks the loop that copies the image.
const MAX_IMAGE_BYTES: usize = 64 << 10;
const CACHE_LINE: u64 = 64;

#[derive(Clone)]
pub(crate) struct Heap {
    pub window: Window,
    pub stacks: Option<Stacks>,
    /// The address of each variable that moved.
    pub addresses: BTreeMap<VariableId, u64>,
    pub allocator: u64,
    /// The stretch that is not all zeros at first.
    pub image: Vec<u8>,
    pub image_address: u64,
    pub stamp: u64,
    /// Where in its section the stamp lies: after the variables that stay there.
    pub offset: u64,
    free_bytes: u64,
}

impl Heap {
    pub fn declared_in(object: &Object, address: u64) -> Result<Option<Heap>, Error> {
        if address == 0 || !address.is_multiple_of(MAX_BYTES) || address >= 1 << 47 {
            return Err(Error::HeapAddress);
        }
        let refuse = |reason: String| Err(Error::Heap(reason));
        let Some(section) = object.section_named(DECLARATION) else {
            return match object.symbol_named(ALLOCATOR) {
                Some(_) => {
                    refuse("it allocates, but has no heap; declare one with HEAP(bytes);".into())
                }
                None => Ok(None),
            };
        };
        let ([version, bytes], []) = object.sections[section].bytes().as_chunks::<8>() else {
            return refuse(format!("the section {DECLARATION} is not one declaration by HEAP()"));
        };
        let (version, bytes) = (object.endian.read(version), object.endian.read(bytes));
        if version != VERSION {
            return Err(Error::HeaderVersion(version));
        }
        if !(1..=MAX_BYTES).contains(&bytes) {
            return refuse(format!(
                "it declares a heap of {bytes} bytes, and the limit is 256 MiB"
            ));
        }
        Ok(Some(Heap {
            window: Window { address, bytes: bytes.next_power_of_two().max(MIN_BYTES) },
            stacks: None,
            addresses: BTreeMap::new(),
            allocator: 0,
            image: Vec::new(),
            image_address: 0,
            stamp: 0,
            offset: 0,
            free_bytes: 0,
        }))
    }

    /// Puts the stacks at the top, and returns how much lies between the bottom margin and the last block's
    /// end. Stacks that would take more than a little are added to the size that was declared.
    fn make_room(&mut self, stacks: Option<Stacks>) -> Result<u64, Error> {
        let declared = self.window;
        let room = declared.bytes - Window::REACH_BELOW - declared.reach_above();
        let Some(stacks) = stacks else { return Ok(room) };
        let taken = stacks.total_bytes() + stacks.bytes.max(Window::REACH_BELOW);
        if taken > declared.bytes / 16 {
            let bytes = declared.bytes + taken;
            self.window.bytes = (bytes + bytes / 16).next_power_of_two().min(MAX_BYTES);
        }
        if taken > MAX_BYTES / 2 + MAX_BYTES / 4 {
            let Stacks { count, bytes, .. } = stacks;
            return Err(Error::Heap(format!(
                "no heap has room for {count} stacks of {bytes} bytes"
            )));
        }
        let start = self.window.bytes - taken;
        self.stacks = Some(Stacks { start, ..stacks });
        Ok(room.min(start - self.window.reach_above()))
    }

    /// Places the allocator, then the variables that have initial values, then the others.
    pub fn lay_out(
        &mut self,
        object: &Object,
        variables: &Variables,
        stacks: Option<Stacks>,
    ) -> Result<(), Error> {
        let (bytes, room) = (self.window.bytes, self.make_room(stacks)?);
        let initial = |id: VariableId| {
            let bytes = object.sections[id.0].bytes().get(id.1 as usize..).unwrap_or_default();
            bytes.get(..variables[id].bytes as usize).unwrap_or_default()
        };
        let mut order = Vec::from_iter(variables.moved.iter().copied());
        order.sort_by_key(|&id| (variables[id].name != ALLOCATOR, initial(id).is_empty()));
        let is_allocator = |id: &VariableId| {
            variables[*id].name == ALLOCATOR && variables[*id].bytes == ALLOCATOR_BYTES
        };
        if !order.first().is_some_and(is_allocator) {
            return Err(Error::Heap(format!("it declares a heap, but lacks heap.h's {ALLOCATOR}")));
        }
        self.allocator = self.window.address + self.window.reach_above();
        let (mut next, mut end) = (self.allocator, self.allocator + room);
        for &id in &order {
            let size = variables[id].bytes;
            next = next.next_multiple_of(size.min(CACHE_LINE).next_power_of_two().max(8));
            self.addresses.insert(id, next);
            next = next.saturating_add(size).min(end + 1);
        }
        if object.symbol_named(WITH_BITMAP).is_some() {
            end -= bitmap_bytes(end - self.allocator);
        }
        // After its first word, each block is aligned to 16.
        let first_block = next.next_multiple_of(CACHE_LINE) + 8;
        self.free_bytes = end.checked_sub(first_block).ok_or_else(|| {
            let names = self.report(variables).variables.join(", ");
            Error::Heap(format!("a heap of {bytes} bytes has no room for {names}; enlarge HEAP()"))
        })?;

        self.image_address = self.allocator + CLASSES * 8;
        self.put_word(object, self.image_address, first_block - self.allocator);
        self.put_word(object, self.image_address + 8, end - self.allocator);
        for &id in order[1..].iter().filter(|&&id| !initial(id).is_empty()) {
            self.put(self.addresses[&id], initial(id));
            for (within, target) in variables.initial_pointers(object, id) {
                let pointer = target.map_or(0, |(to, at)| self.addresses[&to].wrapping_add(at));
                self.put_word(object, self.addresses[&id] + within, pointer);
            }
        }
        let used = self.image.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        self.image.resize(used.next_multiple_of(8), 0);
        if self.image.len() > MAX_IMAGE_BYTES {
            return Err(Error::Heap(format!(
                "the variables that move into the heap have more than {MAX_IMAGE_BYTES} bytes of \
                 initial values; fill them from user space instead"
            )));
        }
        self.stamp = self.fingerprint(variables);
        let section = object.section_named(HEAP_SECTION);
        let staying = section.map_or(0, |section| variables.end_of_unmoved(section));
        let is_zeros =
            section.is_none_or(|id| matches!(object.sections[id].contents, Contents::Zeros(_)));
        if !is_zeros || staying > MAX_BYTES / 2 {
            return Err(Error::Heap(format!(
                "the heap must share {HEAP_SECTION}, which is not up to 128 MiB of zeros"
            )));
        }
        self.offset = staying.next_multiple_of(FRONT_PADDING);
        Ok(())
    }

    fn put(&mut self, address: u64, bytes: &[u8]) {
        let start = (address - self.image_address) as usize;
        self.image.resize(self.image.len().max(start + bytes.len()), 0);
        self.image[start..][..bytes.len()].copy_from_slice(bytes);
    }

    fn put_word(&mut self, object: &Object, address: u64, word: u64) {
        let mut bytes = [0; 8];
        object.endian.write(word, &mut bytes);
        self.put(address, &bytes);
    }

    /// The version above 24 bits of FNV-1a, so that it fits an immediate.
    fn fingerprint(&self, variables: &Variables) -> u64 {
        let places = self.addresses.iter().map(|(&id, address)| {
            format!("{} {address} {} ", variables[id].name, variables[id].bytes)
        });
        let stacks = self.stacks.map(|it| format!("{} {}", it.count, it.bytes));
        let text = format!("{} {}", self.window.bytes, String::from_iter(places.chain(stacks)));
        let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        VERSION << 24 | u64::from(text.bytes().fold(0x811c_9dc5, step) >> 8)
    }

    pub fn report(&self, variables: &Variables) -> HeapReport {
        let names = self.addresses.keys().map(|&id| variables[id].name.clone());
        HeapReport {
            address: self.window.address,
            bytes: self.window.bytes,
            free_bytes: self.free_bytes,
            frames: Vec::new(),
            stacks: self.stacks.map_or(0, |it| it.count),
            stack_bytes: self.stacks.map_or(0, |it| it.bytes),
            variables: names.filter(|name| name != ALLOCATOR).collect(),
        }
    }
}

/// A warning if the kernel will refuse to map the heap's section, which fails libbpf's whole load.
pub(crate) fn unmappable(object: &Object, variables: &Variables) -> Option<Warning> {
    let name = &variables.managed_in(object, object.section_named(HEAP_SECTION)?)?.name;
    Some(WarningKind::UnmappableHeap.saying(format!(
        "{name} holds something that the kernel manages, so {HEAP_SECTION} cannot be mapped with the \
         heap in it, and libbpf will not load the object; make it static, with SEC(\".data.{name}\")"
    )))
}

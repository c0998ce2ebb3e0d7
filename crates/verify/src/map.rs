//! Maps in the kernel.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, ptr};

use libbpf_sys as sys;

use crate::libbpf::{check, own, quietly};
use crate::{Error, MapType, Mapping};

/// What the kernel needs to know to create a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MapShape {
    /// The kind of map.
    pub map_type: MapType,
    /// Bytes in a key.
    pub key_size: u32,
    /// Bytes in a value.
    pub value_size: u32,
    /// The capacity.
    pub max_entries: u32,
    /// `BPF_F_*` flags.
    pub flags: u32,
}

impl MapShape {
    /// A shape with no flags.
    pub fn new(map_type: MapType, key_size: u32, value_size: u32, max_entries: u32) -> Self {
        Self { map_type, key_size, value_size, max_entries, flags: 0 }
    }
}

/// A map in the kernel, kept alive by its descriptor.
///
/// A value of a per-CPU map is every possible processor's, each padded to a multiple of 8 bytes.
#[derive(Debug)]
pub struct Map {
    fd: OwnedFd,
    name: String,
    shape: MapShape,
    pins_by_name: bool,
}

pub(crate) fn possible_cpus() -> usize {
    // SAFETY: the call has no preconditions.
    let (count, _) = quietly(|| unsafe { sys::libbpf_num_possible_cpus() });
    count.max(0) as usize
}

impl Map {
    /// Creates a map that belongs to no object, for [`Program::load_raw`](crate::Program::load_raw).
    pub fn create(name: &str, shape: MapShape) -> Result<Self, Error> {
        let fd = create(shape, None).map_err(Error::during(format!("create map {name}")))?;
        Self::adopt(fd, name, false)
    }

    /// A map that another loader made. Errors call it `name`.
    pub fn from_fd(fd: BorrowedFd<'_>, name: &str) -> Result<Self, Error> {
        Self::adopt(
            fd.try_clone_to_owned().map_err(Error::during("keep a descriptor"))?,
            name,
            false,
        )
    }

    /// The shape comes from the kernel, because buffers are sized by it.
    pub(crate) fn adopt(fd: OwnedFd, name: &str, pins_by_name: bool) -> Result<Self, Error> {
        let mut info = sys::bpf_map_info::default();
        let mut size = size_of_val(&info) as u32;
        // SAFETY: `size` is the size of `info`.
        check(unsafe { sys::bpf_map_get_info_by_fd(fd.as_raw_fd(), &mut info, &mut size) })
            .map_err(Error::during(format!("describe map {name}")))?;
        let shape = MapShape {
            flags: info.map_flags,
            ..MapShape::new(MapType(info.type_), info.key_size, info.value_size, info.max_entries)
        };
        Ok(Self { fd, name: name.to_owned(), shape, pins_by_name })
    }

    /// The name in the object. Global data goes by its section's name, such as `.bss`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type and sizes.
    pub fn shape(&self) -> MapShape {
        self.shape
    }

    /// Whether the object asks for the map to be pinned by name. It never is.
    pub fn pins_by_name(&self) -> bool {
        self.pins_by_name
    }

    /// Whether programs can change it.
    pub fn is_writable(&self) -> bool {
        self.shape.flags & sys::BPF_F_RDONLY_PROG == 0
    }

    /// The value under `key`.
    pub fn lookup(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.check_key(key)?;
        let mut value = vec![0u8; self.value_size()?];
        // SAFETY: both buffers have the sizes that the kernel uses for this map.
        let status = unsafe {
            sys::bpf_map_lookup_elem(
                self.fd.as_raw_fd(),
                key.as_ptr().cast(),
                value.as_mut_ptr().cast(),
            )
        };
        Ok(self.found(status, "read")?.then_some(value))
    }

    /// Stores `value` under `key`. One processor's value, in a per-CPU map, goes to them all.
    ///
    /// A program array takes a descriptor: `program.as_fd().as_raw_fd().to_ne_bytes()`.
    pub fn update(&self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        self.check_key(key)?;
        let size = self.value_size()?;
        let mut value = value.to_vec();
        if self.shape.map_type.is_per_cpu() && value.len() == self.shape.value_size as usize {
            value.resize(value.len().next_multiple_of(8), 0);
            value = value.repeat(possible_cpus());
        }
        if value.len() != size {
            return Err(Error::Size { what: format!("a value of map {}", self.name), size });
        }
        // SAFETY: both buffers have the sizes that the kernel uses for this map.
        let status = unsafe {
            sys::bpf_map_update_elem(
                self.fd.as_raw_fd(),
                key.as_ptr().cast(),
                value.as_ptr().cast(),
                0,
            )
        };
        check(status).map(drop).map_err(Error::during(format!("update map {}", self.name)))
    }

    /// Removes `key`, and tells whether it was there.
    pub fn delete(&self, key: &[u8]) -> Result<bool, Error> {
        self.check_key(key)?;
        // SAFETY: the key has this map's size.
        let status = unsafe { sys::bpf_map_delete_elem(self.fd.as_raw_fd(), key.as_ptr().cast()) };
        self.found(status, "delete from")
    }

    /// Every key with its value.
    pub fn entries(&self) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, Error> {
        let mut entries = BTreeMap::new();
        let mut previous: Option<Vec<u8>> = None;
        loop {
            let mut key = vec![0u8; self.shape.key_size as usize];
            let after = previous.as_ref().map_or(ptr::null(), |key| key.as_ptr().cast());
            // SAFETY: both keys have this map's size, and null asks for the first.
            let status = unsafe {
                sys::bpf_map_get_next_key(self.fd.as_raw_fd(), after, key.as_mut_ptr().cast())
            };
            if !self.found(status, "list")? {
                return Ok(entries);
            }
            if let Some(value) = self.lookup(&key)? {
                entries.insert(key.clone(), value);
            }
            previous = Some(key);
        }
    }

    /// The values of an array at these indices, one after the other.
    pub fn values(&self, indices: Range<u32>) -> Result<Vec<u8>, Error> {
        self.check_key(&indices.start.to_ne_bytes())?;
        let mut values = vec![0u8; indices.len() * self.value_size()?];
        let (mut keys, mut count) = (vec![0u32; indices.len()], indices.len() as u32);
        let (mut previous, mut last) = (indices.start.checked_sub(1), 0u32);
        // SAFETY: keys have four bytes, and both buffers have room for `count` of this map's.
        let status = unsafe {
            sys::bpf_map_lookup_batch(
                self.fd.as_raw_fd(),
                previous.as_mut().map_or(ptr::null_mut(), |key| ptr::from_mut(key).cast()),
                ptr::from_mut(&mut last).cast(),
                keys.as_mut_ptr().cast(),
                values.as_mut_ptr().cast(),
                &mut count,
                ptr::null(),
            )
        };
        if status == 0 && count as usize == indices.len() {
            return Ok(values);
        }
        // Before Linux 5.13, per-CPU arrays have no batches.
        let values =
            indices.map(|index| Ok(self.lookup(&index.to_ne_bytes())?.unwrap_or_default()));
        Ok(values.collect::<Result<Vec<_>, Error>>()?.concat())
    }

    /// Maps the values of an array that was declared with `BPF_F_MMAPABLE` into this process.
    pub fn mmap(&self) -> Result<Mapping, Error> {
        self.mmap_at(0)
    }

    /// As [`Map::mmap`], at `address` unless that is zero. It fails if anything is there already.
    pub fn mmap_at(&self, address: usize) -> Result<Mapping, Error> {
        let stride = (self.shape.value_size as usize).next_multiple_of(8);
        Mapping::new(self.as_fd(), stride * self.shape.max_entries as usize, address)
            .map_err(Error::during(format!("map {} into memory", self.name)))
    }

    /// The bytes that [`Map::lookup`] gives.
    pub fn value_size(&self) -> Result<usize, Error> {
        let size = self.shape.value_size as usize;
        match (self.shape.map_type.is_per_cpu(), possible_cpus()) {
            (false, _) => Ok(size),
            (true, 0) => Err(Error::during("count processors")(io::ErrorKind::NotFound.into())),
            (true, cpus) => Ok(size.next_multiple_of(8) * cpus),
        }
    }

    fn check_key(&self, key: &[u8]) -> Result<(), Error> {
        let size = self.shape.key_size as usize;
        if key.len() == size {
            return Ok(());
        }
        Err(Error::Size { what: format!("a key of map {}", self.name), size })
    }

    fn found(&self, status: i32, action: &str) -> Result<bool, Error> {
        match check(status) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(Error::during(format!("{action} map {}", self.name))(error)),
        }
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Creates a map. `inner` is the pattern for the values of a map of maps.
pub(crate) fn create(shape: MapShape, inner: Option<BorrowedFd<'_>>) -> io::Result<OwnedFd> {
    let options = sys::bpf_map_create_opts {
        sz: size_of::<sys::bpf_map_create_opts>() as _,
        map_flags: shape.flags,
        inner_map_fd: inner.map_or(0, |fd| fd.as_raw_fd() as u32),
        ..Default::default()
    };
    let MapShape { map_type, key_size, value_size, max_entries, .. } = shape;
    // SAFETY: the options are initialised, the name may be null, and the descriptor is new.
    unsafe {
        own(sys::bpf_map_create(
            map_type.0,
            ptr::null(),
            key_size,
            value_size,
            max_entries,
            &options,
        ))
    }
}

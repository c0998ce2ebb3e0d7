//! Maps that another process has loaded.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use libbpf_sys as sys;

use crate::libbpf::{c_string, check, own};
use crate::map::create;
use crate::{Error, Map, MapShape, MapType};

/// More than the kernel lets one program use.
const MAX_MAPS: usize = 256;

impl Map {
    /// The map with this id, as `bpftool map` lists it. This takes `CAP_SYS_ADMIN`.
    pub fn with_id(id: u32) -> Result<Map, Error> {
        // SAFETY: the descriptor is new.
        let fd = unsafe { own(sys::bpf_map_get_fd_by_id(id)) };
        Map::adopt(fd.map_err(Error::during(format!("open map {id}")))?, &id.to_string(), false)
    }

    /// The maps of the program with this id. This takes `CAP_SYS_ADMIN`.
    pub fn of_program(id: u32) -> Result<Vec<Map>, Error> {
        // SAFETY: the descriptor is new.
        let fd = unsafe { own(sys::bpf_prog_get_fd_by_id(id)) };
        let ids = fd.and_then(|fd| maps_of(fd.as_fd()));
        let ids = ids.map_err(Error::during(format!("open program {id}")))?;
        ids.into_iter().map(Map::with_id).collect()
    }

    /// The map that is pinned at `path`, or those of the program that is. A link has none.
    pub fn pinned_at(path: &Path) -> Result<Vec<Map>, Error> {
        let name = path.to_string_lossy();
        let open = || {
            // SAFETY: the path is terminated, and the descriptor is new.
            let fd = unsafe { own(sys::bpf_obj_get(c_string(&name).as_ptr())) }?;
            let kind = fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
            Ok((fd, kind))
        };
        let (fd, kind) = open().map_err(Error::during(format!("open {name} as a pin")))?;
        match kind.to_str() {
            Some("anon_inode:bpf-map") => Ok(vec![Map::adopt(fd, &name, false)?]),
            Some("anon_inode:bpf-prog") => {
                let ids = maps_of(fd.as_fd()).map_err(Error::during(format!("describe {name}")))?;
                ids.into_iter().map(Map::with_id).collect()
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Its id.
    pub fn id(&self) -> Result<u32, Error> {
        Ok(self.info()?.id)
    }

    /// The name that the kernel has for it, of at most 15 bytes.
    pub fn kernel_name(&self) -> Result<String, Error> {
        let bytes = self.info()?.name.map(|character| character as u8);
        Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned())
    }

    fn info(&self) -> Result<sys::bpf_map_info, Error> {
        let mut info = sys::bpf_map_info::default();
        let mut size = size_of_val(&info) as u32;
        // SAFETY: `size` is the size of `info`.
        check(unsafe {
            sys::bpf_map_get_info_by_fd(self.as_fd().as_raw_fd(), &mut info, &mut size)
        })
        .map_err(Error::during(format!("describe map {}", self.name())))?;
        Ok(info)
    }

    /// The maps of every loaded program that uses this one. This takes `CAP_SYS_ADMIN`.
    pub fn companions(&self) -> Result<Vec<Map>, Error> {
        let (own_id, mut ids, mut program) = (self.id()?, BTreeSet::new(), 0);
        loop {
            // SAFETY: the pointer is to a number.
            match check(unsafe { sys::bpf_prog_get_next_id(program, &mut program) }) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                status => status.map_err(Error::during("list the loaded programs"))?,
            };
            // SAFETY: the descriptor is new.
            let fd = unsafe { own(sys::bpf_prog_get_fd_by_id(program)) };
            // A program may be unloaded meanwhile.
            let maps = fd.and_then(|fd| maps_of(fd.as_fd())).unwrap_or_default();
            if maps.contains(&own_id) {
                ids.extend(maps);
            }
        }
        ids.into_iter().map(Map::with_id).collect()
    }
}

fn maps_of(program: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut ids = vec![0u32; MAX_MAPS];
    let mut info = sys::bpf_prog_info {
        nr_map_ids: MAX_MAPS as u32,
        map_ids: ids.as_mut_ptr() as u64,
        ..Default::default()
    };
    let mut size = size_of_val(&info) as u32;
    // SAFETY: `size` is the size of `info`, which gives the true length of `ids`.
    check(unsafe { sys::bpf_prog_get_info_by_fd(program.as_raw_fd(), &mut info, &mut size) })?;
    ids.truncate(info.nr_map_ids as usize);
    Ok(ids)
}

/// Returns once every run that is under way has ended, except those of sleepable programs. The kernel
/// waits for that whenever a map of maps is updated.
pub fn wait_for_runs() -> Result<(), Error> {
    let shape = |map_type| MapShape::new(MapType(map_type), 4, 4, 1);
    let make = || -> io::Result<(OwnedFd, OwnedFd)> {
        let inner = create(shape(sys::BPF_MAP_TYPE_ARRAY), None)?;
        Ok((create(shape(sys::BPF_MAP_TYPE_ARRAY_OF_MAPS), Some(inner.as_fd()))?, inner))
    };
    let (outer, inner) = make().map_err(Error::during("wait for running programs"))?;
    Map::adopt(outer, "of maps", false)?.update(&[0; 4], &inner.as_raw_fd().to_ne_bytes())
}

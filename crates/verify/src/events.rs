//! Reading what programs send to perf and ring buffers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr, slice};

use libbpf_sys as sys;

use crate::libbpf::{check, quietly};
use crate::{Error, Map};

/// The pages of each processor's perf buffer.
const PERF_PAGES: usize = 128;

/// What one buffer has given.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Received {
    /// The events, in order. A perf buffer pads each to four bytes less than a multiple of eight.
    pub events: Vec<Vec<u8>>,
    /// How many a perf buffer had no room for.
    pub lost: u64,
}

enum Handle {
    Perf(*mut sys::perf_buffer),
    Ring(*mut sys::ring_buffer),
}

struct Buffer {
    name: String,
    handle: Handle,
    /// Boxed, since libbpf holds its address.
    received: Box<RefCell<Received>>,
}

/// The perf and ring buffers of an object, open for reading.
pub struct Events(Vec<Buffer>);

/// # Safety
/// `sink` is a buffer's `received`, and `data` has `size` bytes.
unsafe extern "C" fn receive(sink: *mut c_void, data: *mut c_void, size: usize) -> c_int {
    // SAFETY: as the caller promises.
    let (sink, data) =
        unsafe { (&*sink.cast::<RefCell<Received>>(), slice::from_raw_parts(data.cast(), size)) };
    sink.borrow_mut().events.push(data.to_vec());
    0
}

unsafe extern "C" fn receive_sample(sink: *mut c_void, _: c_int, data: *mut c_void, size: u32) {
    // SAFETY: libbpf passes the context that it was given, and a sample with its size.
    unsafe { receive(sink, data, size as usize) };
}

unsafe extern "C" fn count_lost(sink: *mut c_void, _: c_int, count: u64) {
    // SAFETY: libbpf passes the context that it was given.
    unsafe { &*sink.cast::<RefCell<Received>>() }.borrow_mut().lost += count;
}

impl Events {
    /// Opens those of `maps` that are buffers. Nothing waits on them, so a perf buffer wakes nobody.
    pub fn open<'a>(maps: impl IntoIterator<Item = &'a Map>) -> Result<Events, Error> {
        let mut events = Events(Vec::new());
        for map in maps {
            let received = Box::<RefCell<Received>>::default();
            let (fd, sink) = (map.as_fd().as_raw_fd(), ptr::from_ref(&*received).cast_mut().cast());
            let options = sys::perf_buffer_opts {
                sz: size_of::<sys::perf_buffer_opts>() as _,
                sample_period: i32::MAX as u32,
                ..Default::default()
            };
            // SAFETY: the callbacks take the sink for what it is, and it outlives the handle.
            let (opened, _) = quietly(|| unsafe {
                let handle = match map.shape().map_type.0 {
                    sys::BPF_MAP_TYPE_PERF_EVENT_ARRAY => {
                        let (sample, lost) = (Some(receive_sample as _), Some(count_lost as _));
                        Handle::Perf(sys::perf_buffer__new(
                            fd,
                            PERF_PAGES as _,
                            sample,
                            lost,
                            sink,
                            &options,
                        ))
                    }
                    sys::BPF_MAP_TYPE_RINGBUF => {
                        Handle::Ring(sys::ring_buffer__new(fd, Some(receive), sink, ptr::null()))
                    }
                    _ => return None,
                };
                let is_null = match handle {
                    Handle::Perf(buffer) => buffer.is_null(),
                    Handle::Ring(buffer) => buffer.is_null(),
                };
                Some(if is_null { Err(io::Error::last_os_error()) } else { Ok(handle) })
            });
            let opened =
                opened.transpose().map_err(Error::during(format!("open buffer {}", map.name())))?;
            let name = map.name().to_owned();
            events.0.extend(opened.map(|handle| Buffer { name, handle, received }));
        }
        Ok(events)
    }

    /// Empties the kernel's buffers into ours.
    pub fn collect(&self) -> Result<(), Error> {
        for buffer in &self.0 {
            // SAFETY: the handle is open.
            let status = unsafe {
                match buffer.handle {
                    Handle::Perf(buffer) => sys::perf_buffer__consume(buffer),
                    Handle::Ring(buffer) => sys::ring_buffer__consume(buffer),
                }
            };
            check(status).map_err(Error::during(format!("read buffer {}", buffer.name)))?;
        }
        Ok(())
    }

    /// All that has come since the last call, by map.
    pub fn take(&self) -> Result<BTreeMap<String, Received>, Error> {
        self.collect()?;
        Ok(self.0.iter().map(|buffer| (buffer.name.clone(), buffer.received.take())).collect())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe {
            match self.handle {
                Handle::Perf(buffer) => sys::perf_buffer__free(buffer),
                Handle::Ring(buffer) => sys::ring_buffer__free(buffer),
            }
        }
    }
}

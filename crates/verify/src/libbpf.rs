//! libbpf's conventions in Rust's terms: results, strings, messages and the object handle.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::{io, iter, ptr};

use libbpf_sys as sys;

/// Turns libbpf's "negative error number" into a result.
pub(crate) fn check(status: c_int) -> io::Result<c_int> {
    if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(status) }
}

/// Takes charge of the descriptor that a libbpf call returned.
///
/// # Safety
/// `status` is an error, or a descriptor that nothing else will close.
pub(crate) unsafe fn own(status: c_int) -> io::Result<OwnedFd> {
    // SAFETY: the caller hands the descriptor over.
    check(status).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Copies a C string.
///
/// # Safety
/// `pointer` is null or points at a terminated string.
pub(crate) unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// `name` as C would read it: up to the first zero byte.
pub(crate) fn c_string(name: &str) -> CString {
    CString::new(name.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

thread_local! {
    static WARNINGS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// The printer that was set before ours, which still serves the process's other uses of libbpf.
static OTHER_PRINTER: OnceLock<sys::libbpf_print_fn_t> = OnceLock::new();

unsafe extern "C" {
    fn vsnprintf(
        buffer: *mut c_char,
        size: usize,
        format: *const c_char,
        arguments: *mut sys::__va_list_tag,
    ) -> c_int;
}

unsafe extern "C" fn print(
    level: sys::libbpf_print_level,
    format: *const c_char,
    arguments: *mut sys::__va_list_tag,
) -> c_int {
    if WARNINGS.with_borrow(Option::is_none) {
        let other = OTHER_PRINTER.get().copied().flatten();
        // SAFETY: the arguments are libbpf's own, passed on untouched.
        return other.map_or(0, |other| unsafe { other(level, format, arguments) });
    }
    if level == sys::LIBBPF_WARN {
        let mut buffer = [0; 1024];
        // SAFETY: libbpf's format matches its arguments, and vsnprintf terminates what it writes.
        let message = unsafe {
            vsnprintf(buffer.as_mut_ptr(), buffer.len(), format, arguments);
            text(buffer.as_ptr()).unwrap_or_default()
        };
        let line = message.trim_start_matches("libbpf: ").lines().next().unwrap_or_default();
        WARNINGS.with_borrow_mut(|all| all.get_or_insert_default().push(line.to_owned()));
    }
    0
}

/// Runs `work`, and returns the first line of each warning that libbpf would have printed.
pub(crate) fn quietly<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    // SAFETY: `print` has the signature that libbpf expects, and lives forever.
    OTHER_PRINTER.get_or_init(|| unsafe { sys::libbpf_set_print(Some(print)) });
    let outer = WARNINGS.replace(Some(Vec::new()));
    let result = work();
    (result, WARNINGS.replace(outer).unwrap_or_default())
}

/// Runs a libbpf call that returns a status. Its failure is what it warned of, never empty.
pub(crate) fn attempt(call: impl FnOnce() -> c_int) -> Result<c_int, Vec<String>> {
    let (status, warnings) = quietly(call);
    check(status)
        .map_err(|error| if warnings.is_empty() { vec![error.to_string()] } else { warnings })
}

/// An open `bpf_object`. The pointers that it gives out are valid until it is dropped.
pub(crate) struct Object(*mut sys::bpf_object);

impl Object {
    pub(crate) fn open(elf: &[u8], target_btf: Option<&Path>) -> Result<Self, Vec<String>> {
        let target_btf = target_btf.and_then(|path| CString::new(path.as_os_str().as_bytes()).ok());
        let options = sys::bpf_object_open_opts {
            sz: size_of::<sys::bpf_object_open_opts>() as _,
            object_name: c"object".as_ptr(),
            // Other loaders add fields of their own to map definitions.
            relaxed_maps: true,
            btf_custom_path: target_btf.as_deref().map_or(ptr::null(), CStr::as_ptr),
            ..Default::default()
        };
        let mut object = ptr::null_mut();
        attempt(|| {
            // SAFETY: libbpf has finished with the buffer and the options when it returns.
            object =
                unsafe { sys::bpf_object__open_mem(elf.as_ptr().cast(), elf.len() as _, &options) };
            if object.is_null() { -libc::ENOEXEC } else { 0 }
        })?;
        Ok(Self(object))
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::bpf_object {
        self.0
    }

    pub(crate) fn programs(&self) -> impl Iterator<Item = (String, *mut sys::bpf_program)> {
        let mut program = ptr::null_mut();
        // SAFETY: `program` is null or one of this object's.
        iter::from_fn(move || unsafe {
            program = sys::bpf_object__next_program(self.0, program);
            if program.is_null() {
                None
            } else {
                Some((text(sys::bpf_program__name(program))?, program))
            }
        })
    }

    pub(crate) fn maps(&self) -> impl Iterator<Item = (String, *mut sys::bpf_map)> {
        let mut map = ptr::null_mut();
        // SAFETY: `map` is null or one of this object's.
        iter::from_fn(move || unsafe {
            map = sys::bpf_object__next_map(self.0, map);
            if map.is_null() { None } else { Some((text(sys::bpf_map__name(map))?, map)) }
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and is not used again.
        quietly(|| unsafe { sys::bpf_object__close(self.0) });
    }
}

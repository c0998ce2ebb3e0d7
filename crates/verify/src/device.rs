//! A network device for XDP programs that only load when they are bound to one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;

use crate::{Error, isolated};

/// The device's index in its namespace, where 1 is the loopback device.
const INDEX: u32 = 100;
const HEADER_BYTES: usize = 16;

/// Runs `work` in a network namespace of its own, and gives it the index of a veth device there.
/// The device goes with the namespace.
pub(crate) fn with_device<T: Send>(work: impl FnOnce(u32) -> T + Send) -> Result<T, Error> {
    isolated(|| add_veth().map(|()| work(INDEX)))?.map_err(Error::during("make a veth device"))
}

fn add_veth() -> io::Result<()> {
    // SAFETY: the call has no preconditions, and the descriptor is new.
    let mut socket = unsafe {
        match libc::socket(libc::AF_NETLINK, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) {
            ..0 => return Err(io::Error::last_os_error()),
            fd => File::from_raw_fd(fd),
        }
    };
    let attribute = |kind: u16, value: &[u8]| {
        [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    };
    // `ifinfomsg`: family and type, index, flags, and the mask of flags to change.
    let link = [0, INDEX, 0, 0].map(u32::to_ne_bytes).concat();
    let kind = attribute(libc::IFLA_LINKINFO, &attribute(libc::IFLA_INFO_KIND, b"veth"));
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let length = (HEADER_BYTES + link.len() + kind.len()) as u32;
    let header = [
        &length.to_ne_bytes()[..],
        &libc::RTM_NEWLINK.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
    ];
    socket.write_all(&[header.concat(), link, kind].concat())?;

    // The answer is a header and a negative error number. The rest of the datagram is dropped.
    let mut answer = [[0; 4]; HEADER_BYTES / 4 + 1];
    socket.read_exact(answer.as_flattened_mut())?;
    crate::libbpf::check(i32::from_ne_bytes(answer[HEADER_BYTES / 4])).map(drop)
}

//! For tests and benchmarks: attaching programs to devices, namespaces and cgroups of their own
//! making, or inside a guest. A program stays attached until the returned descriptor is dropped.
//!
//! Every function here panics if the kernel refuses.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, ptr, thread};

use libbpf_sys as sys;

use crate::capabilities::Lowered;
use crate::libbpf::{c_string, check, own, text};
use crate::{Map, Program};

const CGROUP_VARIABLE: &str = "EBPF_OPT_OWN_CGROUP";

/// What a program is linked to.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// A device of this thread's network namespace.
    Device(&'a str),
    /// A cgroup's folder, or the file of a network namespace.
    Path(&'a Path),
}

fn raw(program: &Program) -> i32 {
    program.as_fd().as_raw_fd()
}

fn device_index(name: &str) -> i32 {
    // SAFETY: the name is terminated.
    unsafe { libc::if_nametoindex(c_string(name).as_ptr()) as i32 }
}

fn create_link(
    program: &Program,
    target: i32,
    attach_type: &str,
    mut options: sys::bpf_link_create_opts,
) -> OwnedFd {
    // SAFETY: libbpf gives a static string, or null for a number that it does not know.
    let name = |number| unsafe { text(sys::libbpf_bpf_attach_type_str(number)) };
    let number = (0..sys::__MAX_BPF_ATTACH_TYPE).find(|&n| name(n).as_deref() == Some(attach_type));
    let number = number.expect("an attach type as bpftool spells it");
    options.sz = size_of_val(&options) as _;
    // SAFETY: the options are initialised, and the descriptor is new.
    unsafe { own(sys::bpf_link_create(raw(program), target, number, &options)) }.unwrap_or_else(
        |error| panic!("cannot attach {} as {attach_type}: {error}", program.name()),
    )
}

/// Adds a program to the end of a chain. `attach_type` is as bpftool spells it, such as `tcx_egress`.
pub fn link(program: &Program, attach_type: &str, target: Target<'_>) -> OwnedFd {
    match target {
        Target::Device(name) => {
            create_link(program, device_index(name), attach_type, Default::default())
        }
        Target::Path(path) => {
            let file = File::open(path).expect("the target exists");
            create_link(program, file.as_raw_fd(), attach_type, Default::default())
        }
    }
}

/// Attaches an XDP program in the stack and not in the driver, so that a veth's peer needs none.
pub fn generic_xdp(program: &Program, device: &str) -> OwnedFd {
    let options =
        sys::bpf_link_create_opts { flags: sys::XDP_FLAGS_SKB_MODE, ..Default::default() };
    create_link(program, device_index(device), "xdp", options)
}

/// Attaches a program to IPv4's input hook in this thread's network namespace.
pub fn netfilter(program: &Program, priority: i32) -> OwnedFd {
    let mut options = sys::bpf_link_create_opts::default();
    options.__bindgen_anon_1.netfilter.pf = libc::NFPROTO_IPV4 as u32;
    options.__bindgen_anon_1.netfilter.hooknum = libc::NF_INET_LOCAL_IN as u32;
    options.__bindgen_anon_1.netfilter.priority = priority;
    create_link(program, 0, "netfilter", options)
}

/// Adds a direct-action filter to a device's ingress. It stays for as long as the device does.
pub fn classic_tc(program: &Program, device: &str, priority: u32) {
    let mut hook = sys::bpf_tc_hook {
        sz: size_of::<sys::bpf_tc_hook>() as _,
        ifindex: device_index(device),
        attach_point: sys::BPF_TC_INGRESS,
        ..Default::default()
    };
    let mut options = sys::bpf_tc_opts {
        sz: size_of::<sys::bpf_tc_opts>() as _,
        prog_fd: raw(program),
        priority,
        ..Default::default()
    };
    // SAFETY: both structures are initialised. The first call fails if the hook is there already.
    let (status, _) = crate::libbpf::quietly(|| unsafe {
        sys::bpf_tc_hook_create(&mut hook);
        sys::bpf_tc_attach(&hook, &mut options)
    });
    check(status).expect("the kernel has cls_bpf");
}

/// Attaches a program to the raw tracepoint `name`, or else to what it was loaded for.
pub fn tracing(program: &Program, name: Option<&str>) -> OwnedFd {
    let name = name.map(c_string);
    let name = name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
    // SAFETY: the name is null or terminated, and the descriptor is new.
    unsafe { own(sys::bpf_raw_tracepoint_open(name, raw(program))) }
        .unwrap_or_else(|error| panic!("cannot attach {}: {error}", program.name()))
}

/// Attaches a program to an event of tracefs, such as `task/task_rename`. Reading the file gives
/// the number of this thread's events that were recorded.
pub fn trace_event(program: &Program, event: &str) -> File {
    const SET_BPF: u32 = 0x4004_2408;
    let id = fs::read_to_string(format!("/sys/kernel/tracing/events/{event}/id"));
    let attributes = sys::perf_event_attr {
        type_: sys::PERF_TYPE_TRACEPOINT,
        size: size_of::<sys::perf_event_attr>() as u32,
        config: id.expect("the event exists").trim().parse().expect("an id is a number"),
        ..Default::default()
    };
    // SAFETY: the attributes are initialised, the descriptor is new, and the request takes a number.
    unsafe {
        let opened = libc::syscall(libc::SYS_perf_event_open, &attributes, 0, -1, -1, 0);
        let event = own(opened as i32).expect("the event opens");
        check(libc::ioctl(event.as_raw_fd(), SET_BPF as _, raw(program)))
            .expect("it takes programs");
        event.into()
    }
}

/// A map that another loader pinned.
pub fn pinned_map(path: &str) -> Map {
    // SAFETY: the path is terminated, and the descriptor is new.
    let fd = unsafe { own(sys::bpf_obj_get(c_string(path).as_ptr())) }.expect("the map is pinned");
    Map::adopt(fd, path, true).expect("it is a map")
}

/// Runs `work` with only `CAP_BPF` and `CAP_NET_ADMIN`.
pub fn with_low_capabilities<T>(work: impl FnOnce() -> T) -> T {
    let _lowered = Lowered::when(true).expect("capabilities can be dropped");
    work()
}

/// The folder of the cgroup that [`run_in_child_cgroup`] made for this process.
pub fn own_cgroup() -> Option<PathBuf> {
    env::var_os(CGROUP_VARIABLE).map(PathBuf::from)
}

/// Runs this executable again, alone in a new child of its cgroup, and removes that afterwards.
pub fn run_in_child_cgroup(arguments: &[&str]) -> process::Output {
    let read = |path| fs::read_to_string(path).expect("/proc is mounted");
    let (mounts, membership) = (read("/proc/mounts"), read("/proc/self/cgroup"));
    let mount = mounts.lines().find(|line| line.contains(" cgroup2 "));
    let root = mount.and_then(|line| line.split(' ').nth(1)).expect("cgroup2 is mounted");
    let parent = membership.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let name = format!("ebpf-opt-{}-{:?}", process::id(), thread::current().id());
    let folder = format!("{root}{parent}/{name}");
    fs::create_dir(&folder).expect("a child cgroup can be made");
    let output = Command::new("sh")
        .args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#, &folder])
        .arg(env::current_exe().expect("the executable's own path"))
        .args(arguments)
        .env(CGROUP_VARIABLE, &folder)
        .output();
    fs::remove_dir(&folder).expect("the cgroup is empty");
    output.expect("sh runs")
}

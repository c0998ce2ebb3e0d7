//! The hooks of devices and network namespaces.

use std::fs;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use ebpf_opt::fuse::{Chain, Hook, Member};
use ebpf_opt_verify::attach::{self, Target};
use ebpf_opt_verify::{Options, isolated, load, testing};

use super::{Case, errno, ip};
use crate::support::{fixture, is_linux_6_1};

const FILE: &str = "chains/network.o";
const TC_VERDICTS: &[i32] = &[-1, 0, 1, 2, 3, 99];

/// Two sockets, and the device on which datagrams from one arrive for the other.
struct Wire {
    sender: UdpSocket,
    receiver: UdpSocket,
    device: &'static str,
}

fn listen(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// On one processor, a datagram has arrived by the time that it is sent.
fn received(socket: &UdpSocket) -> Option<String> {
    let mut payload = [0; 16];
    let length = socket.recv(&mut payload).ok()?;
    Some(String::from_utf8_lossy(&payload[..length]).into_owned())
}

impl Wire {
    /// A veth pair to a second namespace. Guests have no modules, and make do with the loopback.
    fn new() -> Wire {
        if testing::in_guest() {
            return Wire::loopback();
        }
        let here = fs::read_link("/proc/thread-self").unwrap();
        let here = here.file_name().unwrap().display();
        let configure = |device, host| {
            format!(
                "link set {device} address 02:00:00:00:00:0{host} addrgenmode none up
                address add 10.0.0.{host}/24 dev {device}"
            )
        };
        let far_end = || {
            ip(&format!(
                "link add far type veth peer name near netns {here}\n{}
                neighbour add 10.0.0.2 lladdr 02:00:00:00:00:02 dev far",
                configure("far", 1)
            ));
            listen("10.0.0.1:4000")
        };
        let sender = isolated(far_end).unwrap();
        ip(&configure("near", 2));
        let wire = Wire { sender, receiver: listen("10.0.0.2:5000"), device: "near" };
        // The kernel starts a device's queue some time after the carrier comes up.
        let mut attempts =
            (0..300).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
        assert!(attempts.any(|_| wire.send().is_some()), "the veth pair carries nothing");
        wire
    }

    fn loopback() -> Wire {
        ip("link set lo up");
        Wire { sender: listen("127.0.0.1:4000"), receiver: listen("127.0.0.1:5000"), device: "lo" }
    }

    fn send(&self) -> Option<String> {
        self.sender.send_to(b"....", self.receiver.local_addr().unwrap()).unwrap();
        received(&self.receiver)
    }
}

#[test]
fn classic_tc() {
    if !testing::has_kernel() {
        return;
    }
    let tc = Case { verdicts: TC_VERDICTS, actions: &[0, 1], outcomes: 4, ..Case::new(FILE, "tc") };
    for case in [tc, Case { actions: &[0, 1], outcomes: 1, ..Case::new(FILE, "loader") }] {
        case.check(|subject| {
            let wire = Wire::new();
            for (program, priority) in subject.programs.iter().zip(1..) {
                attach::classic_tc(program, wire.device, priority);
            }
            subject.play(|| wire.send())
        });
    }
}

#[test]
fn stock_tcx() {
    if !testing::has_kernel() || is_linux_6_1() {
        return;
    }
    let hook = Some(Hook::Tcx);
    let tc = Case { hook, verdicts: TC_VERDICTS, outcomes: 4, ..Case::new(FILE, "tc") };
    let moving = Case { verdicts: &[-1], actions: &[0, 1], outcomes: 1, ..tc };
    for case in [tc, moving, Case { name: "loader", ..moving }] {
        case.check(|subject| {
            let wire = Wire::new();
            let link = |program| attach::link(program, "tcx_ingress", Target::Device(wire.device));
            let _links = Vec::from_iter(subject.programs.iter().copied().map(link));
            subject.play(|| wire.send())
        });
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_netkit() {
    if !testing::in_guest() || is_linux_6_1() {
        return;
    }
    let arrivals = || {
        let devices = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let peer = devices.lines().find(|line| line.contains("nk0:")).unwrap();
        peer.split_whitespace().nth(2).unwrap().parse::<u32>().unwrap()
    };
    let hook = Some(Hook::Netkit);
    Case { hook, verdicts: &[-1, 0, 2, 99], ..Case::new(FILE, "tc") }.check(|subject| {
        ip("link add primary type netkit
            link set nk0 addrgenmode none up
            link set primary addrgenmode none up
            address add 10.0.0.1/24 dev primary");
        let link = |program| attach::link(program, "netkit_primary", Target::Device("primary"));
        let _links = Vec::from_iter(subject.programs.iter().copied().map(link));
        let sender = listen("10.0.0.1:4000");
        subject.play(|| {
            let before = arrivals();
            (errno(sender.send_to(b"....", "10.0.0.2:5000")), arrivals() - before)
        })
    });
}

#[test]
fn stock_netfilter() {
    if !testing::has_kernel() || is_linux_6_1() {
        return;
    }
    Case::new(FILE, "netfilter").check(|subject| {
        let wire = Wire::loopback();
        let programs = subject.programs.iter().zip(1..);
        let _links =
            Vec::from_iter(programs.map(|(one, priority)| attach::netfilter(one, priority)));
        subject.play(|| wire.send())
    });
}

#[test]
fn stock_sk_lookup() {
    if !testing::has_kernel() {
        return;
    }
    Case { actions: &[0, 1], outcomes: 4, ..Case::new(FILE, "lookup") }.check(|subject| {
        let wire = Wire::loopback();
        let sockets = [6000, 6001, 6002].map(|port| listen(&format!("127.0.0.1:{port}")));
        for (socket, key) in sockets.iter().zip(0u32..) {
            let map = subject.loaded.map("sockets").unwrap();
            map.update(&key.to_ne_bytes(), &(socket.as_raw_fd() as u64).to_ne_bytes()).unwrap();
        }
        let namespace = Target::Path(Path::new("/proc/thread-self/ns/net"));
        let link = |program| attach::link(program, "sk_lookup", namespace);
        let _links = Vec::from_iter(subject.programs.iter().copied().map(link));
        // The reply to a refused datagram is looked up too, unless its socket is connected.
        wire.sender.connect(wire.receiver.local_addr().unwrap()).unwrap();
        subject.play(|| {
            (wire.send(), wire.sender.take_error().is_ok(), sockets.each_ref().map(received))
        })
    });
}

/// The chain is libxdp's own dispatcher, which takes its order and actions from `.xdp_run_config`.
#[test]
#[ignore = "needs a guest"]
fn stock_xdp() {
    const PINS: &str = "/sys/fs/bpf/members";
    if !testing::in_guest() {
        return;
    }
    let case = Case { verdicts: &[0, 1, 2, 31], outcomes: 3, ..Case::new(FILE, "xdp") };
    let files = case.members().map(|name| format!("chains/{name}.o"));
    fs::create_dir("/run").unwrap();
    let chain = || {
        let wire = Wire::loopback();
        let paths = files
            .iter()
            .map(|file| format!("{}/../../fixtures/{file}", env!("CARGO_MANIFEST_DIR")));
        let mut loader = Command::new("xdp-loader");
        let output =
            loader.args(["load", "-m", "skb", "-p", PINS, "lo"]).args(paths).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        case.play(&attach::pinned_map(&format!("{PINS}/script")), || wire.send())
    };
    let objects = files.each_ref().map(|file| fixture(file));
    let members = files.iter().zip(&objects).map(|(file, bytes)| Member::new(file, bytes));
    let output = Chain::new(members).by_priority(true).fuse(&ebpf_opt::Options::new()).unwrap();
    let fused = || {
        let (wire, loaded) = (Wire::loopback(), load(&output.bytes, &Options::new()).unwrap());
        let _link = attach::link(loaded.program("fused").unwrap(), "xdp", Target::Device("lo"));
        case.play(loaded.map("script").unwrap(), || wire.send())
    };
    case.compare(&isolated(chain).unwrap(), &isolated(fused).unwrap());
}

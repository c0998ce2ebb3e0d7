//! The hooks of a cgroup.

use std::fmt::Debug;
use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};

use ebpf_opt_verify::attach::{self, Target};
use ebpf_opt_verify::testing;

use super::{Case, errno, ip};

const FLAGGED: &[i32] = &[0, 1, 2, 3];
const RETVAL_ACTIONS: &[i32] = &[0, 1, -1];

fn case(name: &'static str) -> Case {
    Case::new("chains/cgroup.o", name)
}

/// `trigger` gets a socket that was bound before the programs were attached.
fn check<T: Debug>(case: Case, attach_type: &str, trigger: impl Fn(&UdpSocket) -> T + Sync) {
    let cgroup = attach::own_cgroup().unwrap();
    case.check(|subject| {
        ip("link set lo up");
        let socket = UdpSocket::bind("127.0.0.1:5000").unwrap();
        socket.set_nonblocking(true).unwrap();
        let link = |program| attach::link(program, attach_type, Target::Path(&cgroup));
        let _links = Vec::from_iter(subject.programs.iter().copied().map(link));
        subject.play(|| trigger(&socket))
    });
}

fn echo(socket: &UdpSocket) -> impl Debug + use<> {
    (errno(socket.send_to(b"....", "127.0.0.1:5000")), socket.recv(&mut [0; 8]).ok())
}

fn packets() {
    check(Case { actions: &[0, 1], ..case("ingress") }, "cgroup_inet_ingress", echo);
    let egress = Case { verdicts: FLAGGED, actions: &[0, 1], outcomes: 3, ..case("egress") };
    check(egress, "cgroup_inet_egress", echo);
}

fn addresses() {
    // Bit 1 of a verdict lets a process without the capability have a privileged port.
    let bind =
        |_: &_| attach::with_low_capabilities(|| errno(UdpSocket::bind("127.0.0.1:80")).map(drop));
    check(Case { verdicts: FLAGGED, outcomes: 3, ..case("bind") }, "cgroup_inet4_bind", bind);
    let retval =
        Case { verdicts: FLAGGED, actions: RETVAL_ACTIONS, outcomes: 4, ..case("bind_retval") };
    check(retval, "cgroup_inet4_bind", bind);

    let connect =
        |socket: &UdpSocket| errno(socket.connect("127.0.0.1:9").and_then(|()| socket.peer_addr()));
    check(
        Case { actions: &[0, 1], outcomes: 5, ..case("connect") },
        "cgroup_inet4_connect",
        connect,
    );
    let retval = Case { actions: RETVAL_ACTIONS, outcomes: 3, ..case("connect_retval") };
    check(retval, "cgroup_inet4_connect", connect);

    check(case("sendmsg"), "cgroup_udp4_sendmsg", echo);
    let name = Case { verdicts: &[1], actions: &[0, 1], outcomes: 8, ..case("getsockname") };
    check(name, "cgroup_inet4_getsockname", |socket| errno(socket.local_addr()));
}

fn sockets() {
    let create = |_: &_| errno(UdpSocket::bind("127.0.0.1:0")).map(drop);
    check(case("create"), "cgroup_inet_sock_create", create);
    let listen = |_: &_| errno(TcpListener::bind("127.0.0.1:0")).map(drop);
    check(Case { outcomes: 1, ..case("sockops") }, "cgroup_sock_ops", listen);
    let set = Case { actions: RETVAL_ACTIONS, outcomes: 3, ..case("setsockopt") };
    check(set, "cgroup_setsockopt", |socket| errno(socket.set_ttl(9)));
    let get = Case { actions: &[0, 1], ..case("getsockopt") };
    check(get, "cgroup_getsockopt", |socket| errno(socket.ttl()));
    if testing::in_guest() {
        check(Case { actions: RETVAL_ACTIONS, outcomes: 3, ..case("lsm") }, "lsm_cgroup", create);
    }
}

fn files() {
    check(case("device"), "cgroup_device", |_| errno(File::open("/dev/null")).map(drop));
    check(case("sysctl"), "cgroup_sysctl", |_| errno(fs::read("/proc/sys/kernel/ostype")));
}

#[test]
fn stock_cgroup() {
    if attach::own_cgroup().is_some() {
        [packets, addresses, sockets, files].iter().for_each(|group| group());
    } else if testing::has_kernel() {
        let output = attach::run_in_child_cgroup(&["--exact", "hooks::cgroup::stock_cgroup"]);
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
}

//! Two new network namespaces joined by a veth pair: `near0`, where the calling thread ends up, and `far0`.

use crate::support::{PATIENCE, area, eventually};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use sinter_nic::Nic;
use std::fs::File;
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

pub const NEAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const FAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// The near and the far address, in each family.
pub const HOSTS: [(&str, &str); 2] = [("192.0.2.1", "192.0.2.2"), ("[2001:db8::1]", "[2001:db8::2]")];

/// Why this machine cannot run the tests of AF_XDP.
pub fn lack() -> Option<&'static str> {
    let has_namespaces = || Command::new("unshare").args(["--net", "true"]).output().is_ok_and(|o| o.status.success());
    if !sinter_sandbox::is_root() || !has_namespaces() {
        Some("needs root")
    } else if ["ip", "ethtool", "nft"].iter().any(|program| sinter_sandbox::find_program(program).is_none()) {
        Some("needs iproute2, ethtool and nftables")
    } else {
        let socket = rustix::net::socket(rustix::net::AddressFamily::XDP, rustix::net::SocketType::RAW, None);
        socket.is_err().then_some("needs AF_XDP")
    }
}

/// Whether frames can span buffers, and pods can share an interface.
pub fn has_linux_6_6() -> bool {
    run("uname -r").split('.').take(2).map(|part| part.parse::<u32>().unwrap()).ge([6, 6])
}

/// Runs commands in the thread's namespace, and returns their output.
pub fn run(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).env("PATH", sinter_sandbox::search_path()).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn enter_new_namespace() -> File {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
    File::open("/proc/thread-self/ns/net").unwrap()
}

pub fn udp(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub fn datagram(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = [0; 20_000];
    let length = socket.recv(&mut buffer).unwrap();
    buffer[..length].to_vec()
}

pub fn open() -> Nic {
    Nic::interface("near0", &Default::default(), area()).unwrap()
}

pub struct Network {
    near: File,
    far: File,
}

impl Network {
    /// `options` are given to `ip link add` for both ends.
    pub fn new(options: &str) -> Self {
        let network = Self { far: enter_new_namespace(), near: enter_new_namespace() };
        let far = format!("/proc/{}/fd/{}", std::process::id(), network.far.as_raw_fd());
        run(&format!("ip link add near0 {options} type veth peer name far0 {options} netns {far}"));
        let configure = |name, host, other| {
            run(&format!(
                "ip link set {name} address 02:00:00:00:00:0{host} addrgenmode none up
                 ip address add 192.0.2.{host}/24 dev {name}
                 ip address add 2001:db8::{host}/64 dev {name} nodad
                 ip neighbour add 192.0.2.{other} lladdr 02:00:00:00:00:0{other} dev {name}
                 ip neighbour add 2001:db8::{other} lladdr 02:00:00:00:00:0{other} dev {name}"
            ))
        };
        configure("near0", 1, 2);
        network.far(|| configure("far0", 2, 1));
        let is_ready = || run("ip link").contains("state UP");
        eventually(|| is_ready() && network.far(is_ready));
        network
    }

    /// Does something in the far namespace. Sockets made there stay there.
    pub fn far<T>(&self, action: impl FnOnce() -> T) -> T {
        move_into_link_name_space(self.far.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let result = action();
        move_into_link_name_space(self.near.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        result
    }
}

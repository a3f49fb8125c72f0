//! The kernel's own TCP sockets on a port (sock_diag(7)), whose packets the pod must not take.

use super::netlink::{Message, Request, Socket};
use crate::error::{Error, Step};
use crate::types::{KernelSocket, Protocol};
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use linux_raw_sys::net::{AF_INET, AF_INET6};
use linux_raw_sys::netlink::NLM_F_DUMP;
use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const BY_FAMILY: u32 = 20;
const ATTRIBUTE_V6_ONLY: u16 = 11;
const FIN_WAIT_2: u8 = 5;
const LISTEN: u8 = 10;
/// The states from `TCP_ESTABLISHED` to `TCP_CLOSING`, without `TCP_TIME_WAIT` and `TCP_CLOSE`.
const LIVE_STATES: u32 = 0b1111_0011_1110;

/// `inet_diag_sockid`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Id {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    unused: [u32; 3],
}

/// `inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    family_and_protocol: [u8; 4],
    states: u32,
    id: Id,
}

/// `inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    state: u8,
    timer: [u8; 2],
    id: Id,
    unused: [u32; 4],
    inode: u32,
}

/// The sockets on a local port. A kernel without `sock_diag` for TCP shows none.
pub fn on_port(port: u16) -> Result<Vec<KernelSocket>, Error> {
    let list = |family: u32| {
        let id = Id { ports: [port.to_be_bytes(), [0; 2]], ..Id::default() };
        let query = Query { family_and_protocol: [family as u8, Protocol::Tcp as u8, 0, 0], states: LIVE_STATES, id };
        let request = Request::new(BY_FAMILY, NLM_F_DUMP, &query);
        match Socket::open(Some(SOCK_DIAG), 0).and_then(|mut socket| socket.ask(request, parse)) {
            Err(Errno::PROTONOSUPPORT | Errno::NOENT) => Ok(Vec::new()),
            other => other.step("list the kernel's sockets"),
        }
    };
    Ok([list(AF_INET)?, list(AF_INET6)?].concat())
}

fn parse(message: &Message) -> Option<KernelSocket> {
    let (Answer { family, state, id, inode, .. }, attributes) = message.parse()?;
    let [local, peer] = id.addresses.map(|bytes @ [a, b, c, d, ..]| match family.into() {
        AF_INET => IpAddr::from(Ipv4Addr::new(a, b, c, d)),
        _ => Ipv6Addr::from(bytes).to_canonical(),
    });
    match state {
        LISTEN => {
            Some(KernelSocket::Listener { local, is_ipv6_only: attributes.value(ATTRIBUTE_V6_ONLY) == Some(1_u8) })
        }
        // All that it wrote has arrived, and nobody will read.
        FIN_WAIT_2 if inode == 0 => None,
        _ => Some(KernelSocket::Connection { local, peer }),
    }
}

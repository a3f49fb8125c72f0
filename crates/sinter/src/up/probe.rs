//! Readiness checks on sockets.

use std::net::TcpStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::podfile::Probe;
use crate::text::printable;

/// The supervisor does nothing else meanwhile. An address of this machine answers at once.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

/// Whether the probe's socket accepts connections. False for a probe that has none.
pub fn connects(probe: &Probe) -> bool {
    match probe {
        Probe::Tcp(addresses) => addresses.iter().any(|address| {
            // With nothing listening, a port in the ephemeral range can connect to itself.
            TcpStream::connect_timeout(address, CONNECT_TIMEOUT)
                .is_ok_and(|stream| stream.local_addr().ok() != Some(*address))
        }),
        Probe::Unix(path) => {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
            let connected = socket.and_then(|socket| rustix::net::connect(socket, &SocketAddrUnix::new(path)?));
            // A full backlog, or a socket of another type, is there all the same.
            matches!(connected, Ok(()) | Err(Errno::AGAIN | Errno::PROTOTYPE))
        }
        Probe::Command(_) | Probe::Exit => false,
    }
}

/// What the probe waits for.
pub fn describe(probe: &Probe) -> String {
    printable(match probe {
        Probe::Tcp(addresses) if addresses.len() == 1 => format!("a listener on {}", addresses[0]),
        Probe::Tcp(addresses) => {
            format!("a listener on port {}", addresses.first().map_or(0, |address| address.port()))
        }
        Probe::Unix(path) => format!("a listener on {}", path.display()),
        Probe::Command(words) => format!("`{}` to succeed", words.join(" ")),
        Probe::Exit => "it to exit with status 0".into(),
    })
}

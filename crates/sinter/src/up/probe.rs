//! One attempt at a check. It runs in a child, so that no server and no command can hold the supervisor up.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::launch::Launch;
use crate::child::{self, Verdict};
use crate::error::describe as describe_error;
use crate::podfile::{Entry, Probe, Url};
use crate::sys::signals::kill;
use crate::text::{ending, printable};
use crate::{Error, Result};

/// For the looks that the supervisor takes itself. An address of this machine answers at once.
const QUICK_TIMEOUT: Duration = Duration::from_millis(250);
/// A reply's status must come within so many bytes.
const HEAD_BYTES: usize = 64 * 1024;

/// An attempt that is under way. Dropping it ends it.
pub struct Attempt {
    /// `None` once it has been reaped.
    pid: Option<i32>,
    verdict: Verdict,
    pub deadline: Instant,
}

impl Attempt {
    pub fn start(entry: &Entry, probe: &Probe, timeout: Duration) -> Result<Self> {
        let (pid, verdict) = match probe {
            Probe::Command(command) => Launch { entry, command, output: None, pod: None, cgroup: None }.start()?,
            _ => child::start(None, &[], |_| ask(probe, timeout).map_err(|cause| Error::new(describe_error(&cause))))?,
        };
        Ok(Self { pid: Some(pid), verdict, deadline: Instant::now() + timeout })
    }

    /// The outcome, if the child that has ended is this attempt's. An error is the cause of a failure.
    pub fn outcome(&mut self, pid: i32, status: i32) -> Option<Result<(), String>> {
        self.pid.take_if(|own| *own == pid)?;
        // What a command has left behind would pile up.
        let _ = kill(-pid, libc::SIGKILL);
        Some(match self.verdict.read() {
            Err(error) => Err(printable(error.message)),
            Ok(()) if status != 0 => Err(format!("it {}", ending(status))),
            Ok(()) => Ok(()),
        })
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.pid.into_iter().for_each(child::end);
    }
}

/// Whether the probe is of a socket, and that accepts connections now.
pub fn connects(probe: &Probe) -> bool {
    let Probe::Http(Url { host, port, .. }) = probe else { return ask(probe, QUICK_TIMEOUT).is_ok() };
    // Looking a name up could take long.
    let address = if host == "localhost" { Ok(Ipv4Addr::LOCALHOST.into()) } else { host.parse() };
    address.is_ok_and(|address| connect(&[SocketAddr::new(address, *port)], QUICK_TIMEOUT).is_ok())
}

fn ask(probe: &Probe, timeout: Duration) -> io::Result<()> {
    match probe {
        Probe::Tcp(addresses) => connect(addresses, timeout).map(drop),
        Probe::Unix(path) => connect_unix(path),
        Probe::Http(url) => get(url, timeout),
        Probe::Command(_) | Probe::Exit => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// A connection to the first address that takes one, or else the first one's error.
fn connect(addresses: &[SocketAddr], timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = None;
    for address in addresses {
        match TcpStream::connect_timeout(address, timeout) {
            // With nothing listening, a port in the ephemeral range can connect to itself.
            Ok(stream) if stream.local_addr().ok() == Some(*address) => {}
            Ok(stream) => return Ok(stream),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or(Errno::CONNREFUSED.into()))
}

fn connect_unix(path: &Path) -> io::Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(socket, &SocketAddrUnix::new(path)?) {
        // A full backlog, or a socket of another type, is there all the same.
        Err(Errno::AGAIN | Errno::PROTOTYPE) => Ok(()),
        other => Ok(other?),
    }
}

fn get(Url { authority, host, port, target }: &Url, timeout: Duration) -> io::Result<()> {
    let mut stream = connect(&Vec::from_iter((host.as_str(), *port).to_socket_addrs()?), timeout)?;
    let request =
        format!("GET {target} HTTP/1.1\r\nHost: {authority}\r\nUser-Agent: sinter\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let (mut received, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut reply = httparse::Response::new(&mut headers);
        match (reply.parse(&received), reply.code) {
            (_, Some(200..300)) => return Ok(()),
            (_, Some(code @ 300..)) => return Err(io::Error::other(format!("the reply had status {code}"))),
            (Ok(httparse::Status::Complete(interim)), _) => drop(received.drain(..interim)),
            (Ok(httparse::Status::Partial), _) if received.len() < HEAD_BYTES => match stream.read(&mut buffer)? {
                0 => return Err(io::Error::other("the server hung up without a reply")),
                length => received.extend(&buffer[..length]),
            },
            _ => return Err(io::Error::other("the reply was not HTTP")),
        }
    }
}

/// What [`connects`] has found.
pub fn describe_listener(probe: &Probe) -> String {
    if let Probe::Http(url) = probe { format!("a listener on {}", url.authority) } else { describe(probe) }
}

/// What the probe waits for.
pub fn describe(probe: &Probe) -> String {
    printable(match probe {
        Probe::Tcp(addresses) if addresses.len() == 1 => format!("a listener on {}", addresses[0]),
        Probe::Tcp(addresses) => {
            format!("a listener on port {}", addresses.first().map_or(0, |address| address.port()))
        }
        Probe::Unix(path) => format!("a listener on {}", path.display()),
        Probe::Http(url) => format!("a 2xx reply from http://{}{}", url.authority, url.target),
        Probe::Command(words) => format!("`{}` to succeed", words.join(" ")),
        Probe::Exit => "it to exit with status 0".into(),
    })
}

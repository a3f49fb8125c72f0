//! Who holds the other end of a connection. The kernel names that socket, and [`sinter_channel::proof`] says how its
//! holder shows itself. Make the host calls inside a [`host_call`](crate::sched::host_call), with the pod's credentials.
//!
//! A proof is sent as an open `fdinfo` file. Whoever had the epoll instance itself could hold its lock, and with that the
//! close of the guest's socket. Such a file shows whatever has its descriptor's number, so the instances are never closed.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{AT_EMPTY_PATH, PROC_SUPER_MAGIC, STATX_ATTR_MOUNT_ROOT, statx};
use linux_raw_sys::net::{AF_NETLINK, AF_UNIX, IPPROTO_TCP, SO_TYPE, SOCK_DGRAM, SOL_SOCKET};
use linux_raw_sys::netlink::{NETLINK_SOCK_DIAG, NLM_F_REQUEST};
use sinter_channel::proof::{Claim, NAME};
use sinter_machine::sys::event::{Epoll, Event};
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::socket::{self, Bytes, Room};
use sinter_machine::sys::{file, path};
use sinter_machine::{HostFd, Once};

use super::HostSocket;
use super::door::Identity;
use crate::abi::Result;
use crate::abi::errno::{ENOENT, ENOSPC};
use crate::fs;
use crate::net::name;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: usize = 16;
const ESTABLISHED: u8 = 1;
const NO_COOKIE: [u8; 8] = [0xff; 8];
const ALL_STATES: [u8; 4] = [0xff; 4];
/// `UDIAG_SHOW_PEER` and `UDIAG_SHOW_UID`, each with the attribute that it adds.
const UNIX_PEER: (u32, u16) = (0x04, 2);
const UNIX_OWNER: (u32, u16) = (0x40, 7);

/// A verifier reads all of an instance's entries. So claims are spread over more instances as they grow in number.
const INSTANCES: usize = 16;
const USUAL_CLAIMS: usize = 32;
const MOST_CLAIMS: usize = 256;
const PROOF_BYTES: usize = 32 << 10;

/// The socket at the other end.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub inode: u64,
    owner: u32,
    device: u64,
}

impl Peer {
    /// `ENOENT` unless it is in this network namespace, established, and accepted.
    pub fn of(identity: &Identity) -> Result<Self> {
        let diag = socket::open(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG)?;
        let (inode, owner) = match identity.addresses {
            Some([own, peer]) => ask_tcp(&diag, peer, own)?,
            None => {
                let inode = ask_unix(&diag, identity.key as u32, UNIX_PEER)?;
                (inode, ask_unix(&diag, inode, UNIX_OWNER)?)
            }
        };
        let (major, minor) = fs::split_device(fs::stat(&diag)?.device);
        let device = u64::from(major) << 20 | u64::from(minor);
        (inode != 0).then_some(Self { inode: inode.into(), owner, device }).ok_or(ENOENT)
    }

    /// The monitor that holds it, if that has made `claim`, in a proof that the user `sender` has sent. It is a call for
    /// the quarantine.
    ///
    /// Inode numbers wrap, so with patience a stranger can get a socket of the same number. It cannot be that user too.
    pub fn verify(&self, claim: Claim, proof: &HostFd, sender: u32) -> Option<[u64; 2]> {
        ([0, self.owner].contains(&sender) && is_descriptor_info(proof) == Ok(true)).then_some(())?;
        let mut info = alloc::vec![0; PROOF_BYTES];
        let count = io::read(proof, &mut info, At { offset: Some(0), flags: 0 }).ok()?;
        Some([claim.maker(&info[..count], self.device, self.inode)?, sender.into()])
    }
}

/// Whether a file's text is the kernel's. In `/proc` that is so of each file with a number for its name. Only a file that
/// is mounted by itself can seem to have another name than its own.
fn is_descriptor_info(proof: &HostFd) -> Result<bool> {
    if file::file_system(proof)?[0] != u64::from(PROC_SUPER_MAGIC) {
        return Ok(false);
    }
    let words = path::statx((proof, c""), AT_EMPTY_PATH, 0)?;
    let is_mounted = words[core::mem::offset_of!(statx, stx_attributes) / 8] & u64::from(STATX_ATTR_MOUNT_ROOT) != 0;
    let path = fs::path_of(proof)?;
    let mut names = path.rsplit(|&byte| byte == b'/');
    let is_number = names.next().is_some_and(|name| name.iter().all(u8::is_ascii_digit));
    Ok(!is_mounted && is_number && names.next() == Some(b"fdinfo"))
}

/// The inode number of a file that a peer has sent, if that is a socket. It is a call for the quarantine.
pub(super) fn socket_inode(file: &HostFd) -> Option<u64> {
    socket::get_int(file, SOL_SOCKET, SO_TYPE).and_then(|_| fs::stat(file)).ok().map(|stat| stat.inode)
}

/// The socket that names this monitor.
fn name_socket() -> Result<&'static HostFd> {
    static SOCKET: Once<HostFd> = Once::new();
    SOCKET.get().map_or_else(|| socket::open(AF_UNIX, SOCK_DGRAM, 0).map(|fresh| SOCKET.get_or_init(|| fresh)), Ok)
}

/// Whether a verified monitor is this one.
pub(super) fn is_own([name, _]: [u64; 2]) -> Result<bool> {
    Ok(fs::stat(name_socket()?)?.inode == name)
}

/// An epoll instance that has claims.
pub(super) struct Ledger {
    epoll: Epoll,
    claims: AtomicUsize,
}

impl Ledger {
    /// One with room for a claim, and the proof of whatever it comes to have.
    pub fn choose() -> Result<(&'static Self, HostFd)> {
        static ALL: [Once<Ledger>; INSTANCES] = [const { Once::new() }; INSTANCES];
        let claims = |place: &&Once<Self>| place.get().map_or(0, |ledger| ledger.claims.load(Relaxed));
        let place = ALL.iter().find(|it| claims(it) < USUAL_CLAIMS).or_else(|| ALL.iter().min_by_key(claims));
        let place = place.filter(|place| claims(place) < MOST_CLAIMS).ok_or(ENOSPC)?;
        let ledger = match place.get() {
            Some(ledger) => ledger,
            None => {
                let epoll = Epoll::new()?;
                epoll.add(name_socket()?, Event { bits: 0, token: NAME })?;
                place.get_or_init(|| Self { epoll, claims: AtomicUsize::new(0) })
            }
        };
        Ok((ledger, fs::open_descriptor_info(ledger.epoll.descriptor())?))
    }

    /// Makes a claim as the holder of `host`, which must have no other.
    pub fn claim(&'static self, host: &HostSocket, claim: Claim) -> Result<Entry> {
        self.epoll.add(&host.descriptor, Event { bits: 0, token: claim.data() })?;
        self.claims.fetch_add(1, Relaxed);
        Ok(Entry(self, host.descriptor.clone()))
    }
}

/// A claim, which stands until this is dropped.
pub(super) struct Entry(&'static Ledger, Arc<HostFd>);

impl Drop for Entry {
    fn drop(&mut self) {
        // This fails only if there is no such entry, which is the aim.
        let _ = self.0.epoll.remove(&self.1);
        self.0.claims.fetch_sub(1, Relaxed);
    }
}

/// Makes one request of `sock_diag`, which answers before the send returns.
fn ask(diag: &HostFd, request: &[&[u8]]) -> Result<Vec<u8>> {
    let (request, mut reply) = (request.concat(), [0; 512]);
    let length = ((HEADER_BYTES + request.len()) as u32).to_ne_bytes();
    let (kind, flags) = (SOCK_DIAG_BY_FAMILY.to_ne_bytes(), (NLM_F_REQUEST as u16).to_ne_bytes());
    socket::send(diag, Bytes::Monitor(&[&length[..], &kind, &flags, &[0; 8], &request].concat()), None, &[], 0)?;
    let count = socket::receive(diag, Room::Monitor(&mut reply), None, 0)?;
    reply.get(HEADER_BYTES..count).filter(|_| reply[4..6] == kind).map(<[u8]>::to_vec).ok_or(ENOENT)
}

fn word_at(bytes: &[u8], offset: usize) -> Result<u32> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map(|word| u32::from_ne_bytes(*word)).ok_or(ENOENT)
}

/// The inode and the owner of the socket that has these addresses, by `inet_diag_req_v2` and `inet_diag_msg`.
fn ask_tcp(diag: &HostFd, own: SocketAddr, peer: SocketAddr) -> Result<(u32, u32)> {
    let ports = [own.port().to_be_bytes(), peer.port().to_be_bytes()];
    let ips = [own, peer].map(|end| match end.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    });
    let start = [name::domain_of(own.ip()) as u8, IPPROTO_TCP as u8, 0, 0];
    let reply = ask(diag, &[&start, &ALL_STATES, ports.as_flattened(), ips.as_flattened(), &[0; 4], &NO_COOKIE])?;
    // Where there is no such connection, the kernel answers with the listener.
    if reply.get(1) != Some(&ESTABLISHED) || reply.get(4..8) != Some(ports.as_flattened()) {
        return Err(ENOENT);
    }
    Ok((word_at(&reply, 68)?, word_at(&reply, 64)?))
}

/// One attribute of a Unix socket, by `unix_diag_req` and `unix_diag_msg`.
fn ask_unix(diag: &HostFd, inode: u32, (show, attribute): (u32, u16)) -> Result<u32> {
    let start = [AF_UNIX as u8, 0, 0, 0];
    let reply = ask(diag, &[&start, &ALL_STATES, &inode.to_ne_bytes(), &show.to_ne_bytes(), &NO_COOKIE])?;
    // Each attribute that these requests get takes eight bytes: its length, its type and its value.
    let mut attributes = reply.get(16..).ok_or(ENOENT)?.chunks_exact(8);
    word_at(attributes.find(|it| it[2..4] == attribute.to_ne_bytes()).ok_or(ENOENT)?, 4)
}

//! Where monitors find each other.
//!
//! A door is a datagram socket with an abstract name, made from the server's port or name, a role and a small number. A
//! monitor opens one when it first has that end of such a connection, so a further connection costs only an entry in a
//! table. An offer goes to every door of the other role. Anyone can take such a name, and gains nothing by it.

use alloc::format;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use linux_raw_sys::net::{AF_UNIX, SO_PASSCRED, SOCK_DGRAM, SOL_SOCKET};
use sinter_machine::Lock;
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::socket::{self, Name};

use super::patience::Allowance;
use super::quarantine::{self, Exposed};
use super::{HostSocket, Reason, answer, visit};
use crate::abi::errno::EADDRINUSE;
use crate::abi::{Events, Result};
use crate::fs;
use crate::host::reactor::{Listener, Watch};
use crate::net::name;
use crate::observe::Role;

/// How many monitors can be found in each role. One more can still make offers.
const DOORS_IN_A_ROLE: usize = 8;
/// Beyond this many, doors with no connection behind them are closed.
const KEPT_DOORS: usize = 32;
/// What an offer that fails costs its two monitors, and how many of them may come at once.
const OFFER_NS: u64 = 50_000;
const OFFERS_IN_A_BURST: u64 = 256;

/// The connections to one port or name, as their servers or their clients have them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Service {
    name: u64,
    pub is_server: bool,
}

impl Service {
    /// The names of the doors.
    fn names(self) -> impl Iterator<Item = Name> {
        let role = if self.is_server { "server" } else { "client" };
        (0..DOORS_IN_A_ROLE).map(move |n| name::from_unix(format!("\0sinter/{:x}/{role}/{n}", self.name).as_bytes()))
    }

    /// The names of the peers' doors.
    pub fn peer_names(self) -> impl Iterator<Item = Name> {
        self.peer().names()
    }

    /// The same connections, as their peers have them.
    pub fn peer(self) -> Self {
        Self { is_server: !self.is_server, ..self }
    }

    /// Whether an offer is worth making. Those that fail are limited, so that peers on plain Linux cost next to nothing.
    pub fn may_offer(self) -> bool {
        self.with_entry(|entry| entry.offers.is_left(OFFERS_IN_A_BURST * OFFER_NS)).unwrap_or(false)
    }

    pub fn note_failed_offer(self) {
        self.with_entry(|entry| entry.offers.waste(OFFER_NS));
    }

    /// The end that an offer names.
    pub fn find(self, key: u64) -> Option<(Identity, Weak<HostSocket>)> {
        self.with_entry(|entry| entry.ends.get(&key).cloned())?
    }

    fn with_entry<R>(self, look: impl FnOnce(&Entry) -> R) -> Option<R> {
        SERVICES.lock().as_ref()?.get(&self).map(look)
    }
}

#[derive(Default)]
struct Entry {
    /// `None` until it is open, and if all names are taken.
    door: Option<Arc<Door>>,
    ends: HashMap<u64, (Identity, Weak<HostSocket>)>,
    offers: Allowance,
}

static SERVICES: Lock<Option<HashMap<Service, Entry>>> = Lock::new(None);

/// What tells a connection from all others.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub service: Service,
    /// A hash of a TCP connection's addresses, or a Unix socket's inode.
    pub key: u64,
    /// Those addresses, its own first.
    pub addresses: Option<[SocketAddr; 2]>,
}

/// A connection's entry in the table.
pub(super) struct Listing(pub Identity, Weak<HostSocket>);

impl Drop for Listing {
    fn drop(&mut self) {
        let Self(Identity { service, key, .. }, host) = self;
        if let Some(entry) = SERVICES.lock().as_mut().and_then(|services| services.get_mut(service))
            && entry.ends.get(key).is_some_and(|(_, listed)| Weak::ptr_eq(listed, host))
        {
            entry.ends.remove(key);
        }
    }
}

/// FNV-1a, which both monitors compute alike. A collision only keeps a connection in the kernel.
fn hash(start: u64, bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(start ^ 0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

fn identify(host: &HostSocket, own: &Name, peer: &Name) -> core::result::Result<Identity, Reason> {
    const UNKNOWN: Reason = "its addresses are not known";
    let is_server = host.role() == Role::Server;
    if host.kind().is_unix() {
        let name = hash(0, name::to_unix(if is_server { own } else { peer }).ok_or(UNKNOWN)?);
        let key = fs::stat(host.descriptor()).map_err(|_| UNKNOWN)?.inode;
        return Ok(Identity { service: Service { name, is_server }, key, addresses: None });
    }
    let [Some(own), Some(peer)] = [own, peer].map(|it| name::to_inet(it, host.kind().domain)) else {
        return Err(UNKNOWN);
    };
    if !peer.ip().is_loopback() && peer.ip() != own.ip() {
        return Err("the peer is on another machine, or in another network namespace");
    }
    let [client, server] = if is_server { [peer, own] } else { [own, peer] };
    let key = [client, server].into_iter().fold(0, |key, end| match end {
        SocketAddr::V4(end) => hash(key ^ u64::from(end.port()) << 32, &end.ip().octets()),
        SocketAddr::V6(end) => hash(key ^ u64::from(end.port()) << 32, &end.ip().octets()),
    });
    Ok(Identity { service: Service { name: server.port().into(), is_server }, key, addresses: Some([own, peer]) })
}

/// Lets the peer's monitor find a socket that has been seen to be connected, with these names.
pub fn enrol(host: &HostSocket, own: &Name, peer: &Name) {
    if !host.end.is_candidate() {
        return;
    }
    let identity = match identify(host, own, peer) {
        Ok(identity) => identity,
        Err(reason) => return visit(host, |state| state.give_up(host, reason)).unwrap_or(()),
    };
    let mut state = host.end.state.lock();
    if state.listing.is_some() || !host.end.is_candidate() {
        return;
    }
    state.listing = Some(Listing(identity, host.weak()));
    let mut services = SERVICES.lock();
    let table = services.get_or_insert_default();
    let is_new = !table.contains_key(&identity.service);
    table.entry(identity.service).or_default().ends.insert(identity.key, (identity, host.weak()));
    drop((services, state));
    if is_new {
        open(identity.service);
    }
}

/// Like [`enrol`], for a socket that may not be connected yet.
pub(super) fn enrol_if_connected(host: &HostSocket) {
    if let (Ok(peer), Ok(own)) = (socket::peer_name(host.descriptor()), socket::own_name(host.descriptor())) {
        enrol(host, &own, &peer);
    }
}

#[cold]
fn open(service: Service) {
    let door = Door::open(service).ok();
    let mut services = SERVICES.lock();
    let table = services.get_or_insert_default();
    if let Some(entry) = table.get_mut(&service) {
        entry.door = door;
    }
    let is_full = table.len() > KEPT_DOORS;
    let unused: Vec<_> = table.extract_if(|_, entry| is_full && entry.ends.is_empty()).collect();
    drop(services);
    drop(unused);
}

struct Door {
    this: Weak<Self>,
    service: Service,
    watch: Arc<Watch>,
    socket: Exposed,
    has_job: AtomicBool,
}

impl Door {
    fn open(service: Service) -> Result<Arc<Self>> {
        let socket = socket::open(AF_UNIX, SOCK_DGRAM, 0)?;
        socket::set_int(&socket, SOL_SOCKET, SO_PASSCRED, 1)?;
        service.names().find(|name| socket::bind(&socket, name).is_ok()).ok_or(EADDRINUSE)?;
        let door = Arc::new_cyclic(|this: &Weak<Self>| {
            let socket = Exposed::new(socket);
            let watch = Watch::new(socket.0.clone(), this.clone());
            Self { this: this.clone(), service, watch, socket, has_job: AtomicBool::new(false) }
        });
        door.watch.arm(Events::IN).map(|()| door)
    }
}

impl Listener for Door {
    /// One job takes one message. It first provides for the next, in case its own holds it up.
    fn notify(&self, _events: Events) {
        if self.has_job.swap(true, SeqCst) {
            return;
        }
        let this = self.this.clone();
        quarantine::run(move || {
            let Some(door) = this.upgrade() else { return };
            door.has_job.store(false, SeqCst);
            if poll_now(&door.socket.0, Events::IN.bits()) & Events::IN.bits() != 0 {
                door.notify(Events::IN);
                answer::take_offer(&door.socket.0, door.service);
            }
        });
    }
}

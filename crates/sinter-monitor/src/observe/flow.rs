//! Connections: which way each goes, why, and how much it carries.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{SocketAddr, SocketAddrV4};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sinter_control::report::{Connection, Protocol, Totals, Transport, Transports};
use sinter_control::watch::{Segment, Traffic};
use sinter_machine::{Lock, Once};

use super::capture::{self, TAP};
use crate::abi::Pid;

/// Which way a connection goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Both ends are in the pod.
    Local,
    /// Through Sinter's own TCP.
    Bypass,
    /// Through the kernel, for this reason, such as "the client is outside the pod".
    Host(&'static str),
}

/// Which end of a connection a socket is. Of a `socketpair`, one is each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It connected.
    Client,
    /// It was accepted.
    Server,
}

/// A connection's addresses.
#[derive(Clone, Debug)]
pub enum Ends {
    /// The socket's own and its peer's.
    Inet(SocketAddr, SocketAddr),
    /// The server's name: a path, a NUL and an abstract name, or nothing.
    Unix(Vec<u8>),
}

impl Ends {
    /// From what follows the family in the server's name.
    pub fn unix(name: &[u8]) -> Self {
        Self::Unix(name.strip_suffix(&[0]).filter(|_| name.first() != Some(&0)).unwrap_or(name).to_vec())
    }
}

/// [`Ends`] in a quarter of the room, since every connection keeps them.
enum PackedEnds {
    V4(SocketAddrV4, SocketAddrV4),
    Other(Box<Ends>),
}

impl PackedEnds {
    fn new(ends: Ends) -> Self {
        match ends {
            Ends::Inet(SocketAddr::V4(own), SocketAddr::V4(peer)) => Self::V4(own, peer),
            other => Self::Other(other.into()),
        }
    }

    fn get(&self) -> Ends {
        match self {
            Self::V4(own, peer) => Ends::Inet((*own).into(), (*peer).into()),
            Self::Other(ends) => (**ends).clone(),
        }
    }
}

struct Record {
    protocol: Protocol,
    route: Route,
    role: Role,
    ends: PackedEnds,
    pid: Pid,
    sent: AtomicU64,
    received: AtomicU64,
    is_closed: AtomicBool,
    /// Whether its close stands for [`SAMPLE`] closes.
    is_sample: bool,
    channel: Once<ChannelRecord>,
}

/// Only a connection that might get a channel has this.
#[derive(Default)]
struct ChannelRecord {
    /// The parts of `sent` and `received` that a channel has carried.
    bytes: [AtomicU64; 2],
    /// Why the connection is not on a channel.
    refusal: Lock<Option<&'static str>>,
    has_begun: AtomicBool,
}

struct Ledger {
    /// A close only marks its record, and so takes no lock that other connections take.
    records: Vec<Arc<Record>>,
    /// About how many of those are closed.
    closed: usize,
    /// All connections, and the bytes of those that have left `records`, by transport.
    totals: [Totals; 4],
    host_reasons: BTreeMap<&'static str, u64>,
}

/// One close in this many does take the lock, so that closed records do not pile up while nothing opens.
const SAMPLE: usize = 256;

static OPENED: AtomicUsize = AtomicUsize::new(1);
static LEDGER: Lock<Ledger> =
    Lock::new(Ledger { records: Vec::new(), closed: 0, totals: [Totals::ZERO; 4], host_reasons: BTreeMap::new() });

impl Ledger {
    /// Moves the closed connections into the totals.
    fn sweep(&mut self) -> &mut Self {
        let closed = self.records.extract_if(.., |record| record.is_closed.load(Acquire));
        closed.for_each(|record| record.add_bytes_to(&mut self.totals));
        self.closed = 0;
        self
    }

    fn add(&mut self, record: Arc<Record>) {
        if self.records.len() == self.records.capacity() {
            let open = self.sweep().records.len();
            self.records.shrink_to(2 * open + 16);
            self.records.reserve_exact(open + 16);
        }
        self.records.push(record);
    }
}

/// One end of a connection, from when it is made until this is dropped.
pub struct Flow {
    record: Arc<Record>,
}

impl Flow {
    /// Counts a new connection of the process `pid`. A local one has a flow at each end, and counts once.
    pub fn open(protocol: Protocol, route: Route, role: Role, ends: Ends, pid: Pid) -> Self {
        let (ends, (sent, received, is_closed)) = (PackedEnds::new(ends), Default::default());
        let (is_sample, channel) = (OPENED.fetch_add(1, Relaxed).is_multiple_of(SAMPLE), Once::new());
        let record =
            Arc::new(Record { protocol, route, role, ends, pid, sent, received, is_closed, is_sample, channel });
        let mut ledger = LEDGER.lock();
        ledger.totals[record.transport() as usize].connections += u64::from(record.counts());
        if let Route::Host(reason) = route {
            *ledger.host_reasons.entry(reason).or_default() += 1;
        }
        ledger.add(record.clone());
        drop(ledger);
        let flow = Self { record };
        if role == Role::Client && TAP.is_on() {
            flow.capture(Segment::Connect, 0);
        }
        flow
    }

    /// Counts bytes that the guest sent. This is no atomic addition: of two calls that race, one may be lost.
    #[inline]
    pub fn sent(&self, bytes: usize) {
        self.record.sent.store(self.record.sent.load(Relaxed) + bytes as u64, Relaxed);
    }

    /// Counts bytes that the guest received, likewise.
    #[inline]
    pub fn received(&self, bytes: usize) {
        self.record.received.store(self.record.received.load(Relaxed) + bytes as u64, Relaxed);
    }

    #[inline]
    fn channel(&self) -> &ChannelRecord {
        self.record.channel.get_or_init(ChannelRecord::default)
    }

    /// Says why a connection of the kernel's is not on a channel, or with `None` that it is on one.
    pub fn set_channel(&self, no_channel: Option<&'static str>) {
        let channel = self.channel();
        *channel.refusal.lock() = no_channel;
        if no_channel.is_none() && !channel.has_begun.swap(true, Relaxed) {
            LEDGER.lock().totals[Transport::Shared as usize].connections += 1;
        }
    }

    /// Counts bytes that the guest sent through a channel.
    #[inline]
    pub fn sent_on_channel(&self, bytes: usize) {
        self.sent(bytes);
        let count = &self.channel().bytes[0];
        count.store(count.load(Relaxed) + bytes as u64, Relaxed);
    }

    /// Counts bytes that the guest received through one.
    #[inline]
    pub fn received_on_channel(&self, bytes: usize) {
        self.received(bytes);
        let count = &self.channel().bytes[1];
        count.store(count.load(Relaxed) + bytes as u64, Relaxed);
    }

    /// Shows `sinter capture` the bytes that this end of a TCP connection has put into a channel, or taken out of it.
    #[cold]
    pub fn capture_channel(&self, bytes: &[u8], is_sent: bool) {
        if let Record { protocol: Protocol::Tcp, role, .. } = *self.record
            && let Ends::Inet(own, peer) = self.record.ends.get()
        {
            let ((from, to), from_client) =
                (if is_sent { (own, peer) } else { (peer, own) }, (role == Role::Client) == is_sent);
            capture::record(
                bytes.len(),
                Traffic::Stream { from, to, from_client, segment: Segment::Data(bytes.to_vec()) },
            );
        }
    }

    /// Shows `sinter capture` the bytes that a local TCP end sends, in order and before the peer can read them.
    #[inline]
    pub fn capture_sent(&self, bytes: &[u8]) {
        if TAP.is_on() {
            self.capture(Segment::Data(bytes.to_vec()), bytes.len());
        }
    }

    /// Shows it that this end sends no more. Dropping the flow does that too.
    #[inline]
    pub fn capture_finish(&self) {
        if TAP.is_on() {
            self.capture(Segment::Finish, 0);
        }
    }

    #[cold]
    fn capture(&self, segment: Segment, heap_bytes: usize) {
        if let Record { protocol: Protocol::Tcp, route: Route::Local, role, .. } = *self.record
            && let Ends::Inet(from, to) = self.record.ends.get()
        {
            capture::record(heap_bytes, Traffic::Stream { from, to, from_client: role == Role::Client, segment });
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.capture_finish();
        self.record.is_closed.store(true, Release);
        if self.record.is_sample {
            let mut ledger = LEDGER.lock();
            ledger.closed += SAMPLE;
            if 8 * ledger.closed >= ledger.records.len() {
                ledger.sweep();
            }
        }
    }
}

impl Record {
    /// What carries its bytes now.
    fn transport(&self) -> Transport {
        let is_on_channel =
            self.channel.get().is_some_and(|it| it.has_begun.load(Relaxed) && it.refusal.lock().is_none());
        if is_on_channel { Transport::Shared } else { self.first_transport() }
    }

    fn first_transport(&self) -> Transport {
        match self.route {
            Route::Local => Transport::Local,
            Route::Host(_) => Transport::Host,
            Route::Bypass => Transport::Bypass,
        }
    }

    /// Whether this end stands for its connection.
    fn counts(&self) -> bool {
        self.route != Route::Local || self.role == Role::Client
    }

    fn add_bytes_to(&self, totals: &mut [Totals; 4]) {
        let [sent, received] =
            self.channel.get().map_or([0; 2], |it| it.bytes.each_ref().map(|bytes| bytes.load(Relaxed)));
        let rest = [self.sent.load(Relaxed).saturating_sub(sent), self.received.load(Relaxed).saturating_sub(received)];
        for (transport, [sent, received]) in [(Transport::Shared, [sent, received]), (self.first_transport(), rest)] {
            totals[transport as usize].bytes_sent += sent;
            totals[transport as usize].bytes_received += received;
        }
    }

    fn describe(&self) -> Connection {
        let (own, peer) = match (&self.ends.get(), self.role) {
            (Ends::Inet(own, peer), _) => (own.to_string(), peer.to_string()),
            (Ends::Unix(name), Role::Client) => (String::new(), String::from_utf8_lossy(name).replace('\0', "@")),
            (Ends::Unix(name), Role::Server) => (String::from_utf8_lossy(name).replace('\0', "@"), String::new()),
        };
        let (client, server) = if self.role == Role::Client { (own, peer) } else { (peer, own) };
        let (transport, no_channel) = (self.transport(), self.channel.get().and_then(|it| *it.refusal.lock()));
        Connection {
            pid: self.pid,
            protocol: self.protocol,
            client,
            server,
            accepted: self.role == Role::Server,
            transport,
            reason: if let (Route::Host(reason), Transport::Host) = (self.route, transport) {
                Some(reason.into())
            } else {
                None
            },
            no_channel: no_channel.map(String::from),
            bytes_sent: self.sent.load(Relaxed),
            bytes_received: self.received.load(Relaxed),
        }
    }
}

/// The totals of each transport, and how many connections went through the kernel for each reason.
pub fn traffic() -> (Transports, BTreeMap<String, u64>) {
    let mut ledger = LEDGER.lock();
    let mut totals = ledger.sweep().totals;
    for record in &ledger.records {
        record.add_bytes_to(&mut totals);
        totals[record.transport() as usize].open += u64::from(record.counts());
    }
    let [local, host, bypass, shared] = totals;
    let reasons = ledger.host_reasons.iter().map(|(reason, count)| ((*reason).into(), *count)).collect();
    (Transports { local, host, bypass, shared }, reasons)
}

/// The ends of up to `limit` open connections.
pub fn connections(limit: usize) -> Vec<Connection> {
    let records: Vec<_> = LEDGER.lock().sweep().records.iter().take(limit).cloned().collect();
    records.iter().map(|record| record.describe()).collect()
}

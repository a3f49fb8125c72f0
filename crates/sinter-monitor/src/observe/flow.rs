//! Connections: which way each goes, why, and how much it carries.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::report::{Connection, Protocol, Totals, Transport, Transports};
use sinter_control::watch::{Segment, Traffic};
use sinter_machine::Lock;
use slab::Slab;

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

struct Record {
    protocol: Protocol,
    route: Route,
    role: Role,
    ends: Ends,
    pid: Pid,
    sent: AtomicU64,
    received: AtomicU64,
}

struct Ledger {
    open: Slab<Arc<Record>>,
    /// All connections, and the bytes of those that are closed, by transport.
    totals: [Totals; 3],
    host_reasons: BTreeMap<&'static str, u64>,
}

static LEDGER: Lock<Ledger> =
    Lock::new(Ledger { open: Slab::new(), totals: [Totals::ZERO; 3], host_reasons: BTreeMap::new() });

/// One end of a connection, from when it is made until this is dropped.
pub struct Flow {
    record: Arc<Record>,
    slot: usize,
}

impl Flow {
    /// Counts a new connection of the process `pid`. A local one has a flow at each end, and counts once.
    pub fn open(protocol: Protocol, route: Route, role: Role, ends: Ends, pid: Pid) -> Self {
        let (sent, received) = Default::default();
        let record = Arc::new(Record { protocol, route, role, ends, pid, sent, received });
        let mut ledger = LEDGER.lock();
        ledger.totals[record.transport() as usize].connections += u64::from(record.counts());
        if let Route::Host(reason) = route {
            *ledger.host_reasons.entry(reason).or_default() += 1;
        }
        let flow = Self { slot: ledger.open.insert(record.clone()), record };
        drop(ledger);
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
        if let Record { protocol: Protocol::Tcp, route: Route::Local, ends: Ends::Inet(from, to), role, .. } =
            *self.record
        {
            capture::record(heap_bytes, Traffic::Stream { from, to, from_client: role == Role::Client, segment });
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.capture_finish();
        let mut ledger = LEDGER.lock();
        ledger.open.try_remove(self.slot);
        self.record.add_bytes_to(&mut ledger.totals);
    }
}

impl Record {
    fn transport(&self) -> Transport {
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

    fn add_bytes_to(&self, totals: &mut [Totals; 3]) {
        let totals = &mut totals[self.transport() as usize];
        totals.bytes_sent += self.sent.load(Relaxed);
        totals.bytes_received += self.received.load(Relaxed);
    }

    fn describe(&self) -> Connection {
        let (own, peer) = match (&self.ends, self.role) {
            (Ends::Inet(own, peer), _) => (own.to_string(), peer.to_string()),
            (Ends::Unix(name), Role::Client) => (String::new(), String::from_utf8_lossy(name).replace('\0', "@")),
            (Ends::Unix(name), Role::Server) => (String::from_utf8_lossy(name).replace('\0', "@"), String::new()),
        };
        let (client, server) = if self.role == Role::Client { (own, peer) } else { (peer, own) };
        Connection {
            pid: self.pid,
            protocol: self.protocol,
            client,
            server,
            accepted: self.role == Role::Server,
            transport: self.transport(),
            reason: if let Route::Host(reason) = self.route { Some(reason.into()) } else { None },
            bytes_sent: self.sent.load(Relaxed),
            bytes_received: self.received.load(Relaxed),
        }
    }
}

/// The totals of each transport, and how many connections went through the kernel for each reason.
pub fn traffic() -> (Transports, BTreeMap<String, u64>) {
    let ledger = LEDGER.lock();
    let mut totals = ledger.totals;
    for (_, record) in &ledger.open {
        record.add_bytes_to(&mut totals);
        totals[record.transport() as usize].open += u64::from(record.counts());
    }
    let [local, host, bypass] = totals;
    let reasons = ledger.host_reasons.iter().map(|(reason, count)| ((*reason).into(), *count)).collect();
    (Transports { local, host, bypass }, reasons)
}

/// The ends of up to `limit` open connections.
pub fn connections(limit: usize) -> Vec<Connection> {
    let records: Vec<_> = LEDGER.lock().open.iter().take(limit).map(|(_, record)| record.clone()).collect();
    records.iter().map(|record| record.describe()).collect()
}

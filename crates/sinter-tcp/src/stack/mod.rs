//! The stack: its tables, its clock, and the queues between it and its owner.

mod discovery;
mod fragments;
mod groups;
mod icmp;
mod input;
mod listen;
mod resolve;
mod sockets;
mod table;
mod udp;

pub use listen::ListenerId;
pub use table::ConnectionId;
pub use udp::Datagram;

use crate::buffer::Pool;
use crate::connection::Shared;
use crate::link::Outbox;
use crate::neighbour::Neighbours;
use crate::secret::Secret;
use crate::timers::Wheel;
use crate::{Config, Error, Interface, Link, LinkFull, Map, Micros, NEVER, Path, Readiness, SECOND};
use alloc::{boxed::Box, collections::VecDeque};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use foldhash::fast::FixedState;
use hashbrown::HashTable;
use slab::Slab;

/// How long unused buffers are kept after the last frame.
const TRIM_TIME: Micros = 2 * SECOND;

/// Something that the owner has to act on.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// A connection has gained this readiness, or more data.
    Connection(ConnectionId, Readiness),
    /// A connection that was closed needs no more frames, except to answer stragglers in TIME-WAIT.
    Finished(ConnectionId),
    /// A listener has more connections to accept.
    Listener(ListenerId),
    /// A datagram has come for a bound port.
    Datagram(Datagram),
    /// ICMP reports that a datagram was not delivered.
    DatagramError {
        /// The address that it was sent from.
        local: SocketAddr,
        /// The address that it was sent to.
        remote: SocketAddr,
        /// The reason.
        error: Error,
    },
    /// The stack needs the next hop of this path, by [`Stack::set_route`].
    Route(Path),
}

/// Totals since the stack was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Segments sent again.
    pub retransmissions: u64,
    /// Resets sent.
    pub resets_sent: u64,
    /// SYNs answered with a cookie.
    pub cookies_sent: u64,
    /// Segments dropped because a listener's queue was full.
    pub listen_overflows: u64,
    /// Frames dropped as malformed, corrupt or meant for another host.
    pub frames_rejected: u64,
    /// Packets dropped because their sender is not among [`Config::allowed`].
    pub peers_refused: u64,
    /// Datagrams dropped because too many waited for the owner.
    pub datagram_overflows: u64,
    /// Datagrams dropped because their next hop was not found in time.
    pub no_neighbour: u64,
    /// Frames dropped because too many waited for the link.
    pub outbox_overflows: u64,
}

/// TCP, UDP and what they need, for one queue of an Ethernet interface.
pub struct Stack {
    config: Config,
    secret: Secret,
    shared: Shared,
    entries: Slab<Box<table::Entry>>,
    /// The indices of the entries that are not closed, by their flows.
    flows: HashTable<u32>,
    hasher: FixedState,
    serial: u32,
    orphans: usize,
    timers: Wheel,
    /// Entries that may have something to send, and entries with news. Both may name entries that are gone.
    to_transmit: VecDeque<u32>,
    with_news: VecDeque<u32>,
    /// All other events.
    events: VecDeque<Event>,
    listeners: Slab<listen::Listener>,
    listening: Map<SocketAddr, ListenerId>,
    /// The addresses at which a segment without a connection is ignored.
    silent: Map<SocketAddr, ()>,
    udp: udp::Ports,
    fragments: fragments::Reassembly,
    neighbours: Neighbours,
    reports: groups::Reports,
    /// Before this time no further ICMP error is sent.
    icmp_quiet_until: Micros,
    last_frame_at: Micros,
}

impl Stack {
    /// A stack with no sockets.
    pub fn new(config: Config) -> Self {
        let secret = Secret::new(&config.secret);
        let (pool, segmentation_offload) = (Pool::new(config.buffer_budget), config.segmentation_offload);
        Self {
            shared: Shared {
                now: 0,
                pool,
                outbox: Outbox::default(),
                counters: Counters::default(),
                segmentation_offload,
            },
            entries: Slab::new(),
            flows: HashTable::new(),
            hasher: secret.hasher(),
            serial: 0,
            orphans: 0,
            timers: Wheel::new(),
            to_transmit: VecDeque::new(),
            with_news: VecDeque::new(),
            events: VecDeque::new(),
            listeners: Slab::new(),
            listening: secret.map(),
            silent: secret.map(),
            udp: udp::Ports::new(&secret),
            fragments: fragments::Reassembly::default(),
            neighbours: Neighbours::new(&secret),
            reports: groups::Reports::NONE,
            icmp_quiet_until: 0,
            last_frame_at: 0,
            secret,
            config,
        }
    }

    /// The present addresses and routes.
    pub fn interface(&self) -> &Interface {
        &self.config.interface
    }

    /// Changes addresses, routes or the MTU. Connections take the new way with their next segment.
    pub fn set_interface(&mut self, interface: Interface) {
        self.config.interface = interface;
        self.neighbours.version = self.neighbours.version.wrapping_add(1);
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        Counters { outbox_overflows: self.shared.outbox.overflows, ..self.shared.counters }
    }

    /// How many connections exist, in any state.
    pub fn connection_count(&self) -> usize {
        self.entries.len()
    }

    /// The bytes of buffer that the stack holds, used or not.
    pub fn buffer_bytes(&self) -> usize {
        self.shared.pool.bytes()
    }

    /// Takes the next event. The owner takes them all after each batch of calls.
    pub fn next_event(&mut self) -> Option<Event> {
        let Some(event) = self.events.pop_front() else { return self.next_news() };
        match &event {
            Event::Listener(id) => self.listeners.get_mut(id.index()).into_iter().for_each(|it| it.announced = false),
            Event::Datagram(datagram) => self.udp.taken(datagram),
            _ => {}
        }
        Some(event)
    }

    /// Whether there may be an event to take.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty() || !self.with_news.is_empty()
    }

    /// Whether there may be something to send right now.
    pub fn has_output(&self) -> bool {
        !self.to_transmit.is_empty() || !self.shared.outbox.is_empty()
    }

    /// When [`transmit`](Self::transmit) must next be called for the timers' sake. An idle stack has no deadline.
    pub fn deadline(&self) -> Option<Micros> {
        let link = self.neighbours.deadline().min(self.reports.due);
        Some(self.timers.deadline().min(link).min(self.trim_at())).filter(|&at| at != NEVER)
    }

    fn trim_at(&self) -> Micros {
        if self.shared.pool.is_worth_trimming() { self.last_frame_at + TRIM_TIME } else { NEVER }
    }

    fn set_time(&mut self, now: Micros) {
        self.shared.now = self.shared.now.max(now);
    }

    /// Runs the timers that are due, and sends all that can be sent. If the link fills up, the rest stays queued.
    pub fn transmit(&mut self, now: Micros, link: &mut impl Link) -> Result<(), LinkFull> {
        self.set_time(now);
        while let Some(index) = self.timers.pop(self.shared.now) {
            self.on_timer(index);
        }
        if self.shared.now >= self.trim_at() {
            self.shared.pool.trim();
        }
        if !self.shared.outbox.is_empty() {
            self.shared.outbox.drain(link)?;
        }
        while let Some(index) = self.to_transmit.pop_front() {
            self.transmit_entry(index, link)?;
        }
        self.run_searches();
        if self.shared.now >= self.reports.due {
            self.send_reports();
        }
        if self.shared.outbox.is_empty() { Ok(()) } else { self.shared.outbox.drain(link) }
    }
}

/// The addresses that a socket may be bound to in order to get traffic for `local`, best first.
fn bindings(local: SocketAddr) -> [SocketAddr; 2] {
    let any: IpAddr = if local.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    [local, SocketAddr::new(any, local.port())]
}

/// `address` without an IPv6 flow label or scope, as the tables hold it.
fn plain(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip(), address.port())
}

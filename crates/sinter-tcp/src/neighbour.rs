//! The cache of next hops, and what waits for those that are being looked for.

use crate::secret::Secret;
use crate::wire::Envelope;
use crate::{ConnectionId, Mac, Map, Micros, NEVER, SECOND};
use alloc::vec::Vec;
use core::net::IpAddr;
use smoltcp::wire::UDP_HEADER_LEN;

const MAX_KNOWN: usize = 4096;
const MAX_SEARCHES: usize = 256;
const MAX_HELD_BYTES: usize = 128 << 10;
const ATTEMPTS: u8 = 3;
/// An entry that is used after this long is asked for again: RFC 4861's REACHABLE_TIME.
const FRESH: Micros = 30 * SECOND;
/// The same for one that no answer has confirmed: DELAY_FIRST_PROBE_TIME.
const UNCONFIRMED: Micros = 5 * SECOND;

/// The two addresses by which a kernel picks a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path {
    /// The stack's own.
    pub source: IpAddr,
    /// The peer's.
    pub destination: IpAddr,
}

/// What the cache is asked about.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Target {
    /// A host on the link, which the stack asks itself.
    Neighbour(IpAddr),
    /// A path, whose route the stack's owner knows.
    Path(Path),
}

/// Where frames go, and how long they may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    /// Its hardware address, if that is known yet.
    pub mac: Option<Mac>,
    /// The longest IP packet.
    pub mtu: u16,
}

/// The search for one next hop.
pub struct Search {
    pub target: Target,
    pub waiting: Waiting,
    attempts: u8,
    due: Micros,
}

/// What waits for a next hop.
#[derive(Default)]
pub struct Waiting {
    pub connections: Vec<ConnectionId>,
    /// UDP datagrams with their headers. They are cut into fragments when the MTU is known.
    pub datagrams: Vec<(Envelope, [u8; UDP_HEADER_LEN], Vec<u8>)>,
}

impl Waiting {
    /// Keeps a datagram, and returns whether there was room.
    pub fn hold(&mut self, envelope: Envelope, header: [u8; UDP_HEADER_LEN], payload: &[u8]) -> bool {
        let held = self.datagrams.iter().map(|(.., bytes)| size_of::<Envelope>() + bytes.len());
        let has_room = held.sum::<usize>() < MAX_HELD_BYTES;
        if has_room {
            self.datagrams.push((envelope, header, payload.to_vec()));
        }
        has_room
    }
}

/// What a search needs next.
pub enum Step {
    Ask(Target),
    GiveUp(Waiting),
}

pub struct Neighbours {
    /// Each with the time at which it goes stale.
    known: Map<Target, (NextHop, Micros)>,
    searches: Vec<Search>,
    /// Changes whenever a next hop that a connection has remembered may have become wrong.
    pub version: u32,
}

impl Neighbours {
    pub fn new(secret: &Secret) -> Self {
        Self { known: secret.map(), searches: Vec::new(), version: 0 }
    }

    /// The next hop, for sending to it. A stale one is still returned, while it is checked.
    pub fn get(&mut self, target: Target, now: Micros) -> Option<NextHop> {
        let (hop, stale_at) = self.known.get_mut(&target)?;
        let hop = *hop;
        if now >= *stale_at {
            *stale_at = now + FRESH;
            self.search(target, now);
        }
        Some(hop)
    }

    pub fn mac(&self, target: Target) -> Option<Mac> {
        self.known.get(&target)?.0.mac
    }

    pub fn is_of_interest(&self, target: Target) -> bool {
        self.known.contains_key(&target) || self.position(target).is_some()
    }

    fn position(&self, target: Target) -> Option<usize> {
        self.searches.iter().position(|search| search.target == target)
    }

    /// Starts a search or joins it, unless there are too many.
    pub fn search(&mut self, target: Target, now: Micros) -> Option<&mut Waiting> {
        let index = self.position(target).unwrap_or(self.searches.len());
        if index == self.searches.len() && index < MAX_SEARCHES {
            self.searches.push(Search { target, waiting: Waiting::default(), attempts: 0, due: now });
        }
        self.searches.get_mut(index).map(|search| &mut search.waiting)
    }

    /// Records an answer, and returns what may go on. Without a hardware address the search goes on too.
    pub fn learn(&mut self, target: Target, answer: NextHop, now: Micros) -> Waiting {
        let hop = NextHop { mac: answer.mac.or(self.mac(target)), ..answer };
        if self.known.len() >= MAX_KNOWN {
            self.known.clear();
        }
        if self.known.insert(target, (hop, now + FRESH)).is_none_or(|(old, _)| old != hop) {
            self.version = self.version.wrapping_add(1);
        }
        match self.position(target) {
            Some(index) if answer.mac.is_some() => self.searches.swap_remove(index).waiting,
            Some(index) => Waiting {
                connections: core::mem::take(&mut self.searches[index].waiting.connections),
                datagrams: Vec::new(),
            },
            None => Waiting::default(),
        }
    }

    /// Has an entry checked soon, if it is used.
    pub fn doubt(&mut self, target: Target, now: Micros) {
        if let Some((_, stale_at)) = self.known.get_mut(&target) {
            *stale_at = (*stale_at).min(now + UNCONFIRMED);
        }
    }

    pub fn deadline(&self) -> Micros {
        self.searches.iter().map(|search| search.due).min().unwrap_or(NEVER)
    }

    pub fn next_step(&mut self, now: Micros) -> Option<Step> {
        let index = self.searches.iter().position(|search| search.due <= now)?;
        let search = &mut self.searches[index];
        if search.attempts == ATTEMPTS {
            self.known.remove(&search.target);
            return Some(Step::GiveUp(self.searches.swap_remove(index).waiting));
        }
        search.attempts += 1;
        search.due = now + SECOND;
        Some(Step::Ask(search.target))
    }
}

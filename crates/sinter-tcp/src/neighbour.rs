//! The cache of neighbours' hardware addresses, and what waits for those that are being looked for.

use crate::secret::Secret;
use crate::{ConnectionId, Mac, Map, Micros, NEVER, SECOND};
use alloc::vec::Vec;
use core::net::IpAddr;

const MAX_KNOWN: usize = 4096;
const MAX_SEARCHES: usize = 256;
const MAX_HELD_BYTES: usize = 128 << 10;
const ATTEMPTS: u8 = 3;
/// An entry that is used after this long is asked for again.
const FRESH: Micros = 30 * SECOND;

/// The search for one neighbour.
pub struct Search {
    pub address: IpAddr,
    pub connections: Vec<ConnectionId>,
    /// Frames that lack only their destination.
    pub frames: Vec<Vec<u8>>,
    attempts: u8,
    due: Micros,
}

impl Search {
    pub fn hold(&mut self, frame: Vec<u8>) {
        if self.frames.iter().map(Vec::len).sum::<usize>() < MAX_HELD_BYTES {
            self.frames.push(frame);
        }
    }
}

/// What a search needs next.
pub enum Step {
    Ask(IpAddr),
    GiveUp(Search),
}

pub struct Neighbours {
    /// Each with the time at which it goes stale.
    known: Map<IpAddr, (Mac, Micros)>,
    searches: Vec<Search>,
    /// Changes whenever a hardware address that a connection has remembered may have become wrong.
    pub version: u32,
}

impl Neighbours {
    pub fn new(secret: &Secret) -> Self {
        Self { known: secret.map(), searches: Vec::new(), version: 0 }
    }

    /// The neighbour's hardware address. A stale one is still returned, while it is checked.
    pub fn get(&mut self, address: IpAddr, now: Micros) -> Option<Mac> {
        let (mac, stale_at) = self.known.get_mut(&address)?;
        let mac = *mac;
        if now >= *stale_at {
            *stale_at = now + FRESH;
            self.search(address, now);
        }
        Some(mac)
    }

    pub fn is_of_interest(&self, address: IpAddr) -> bool {
        self.known.contains_key(&address) || self.searches.iter().any(|search| search.address == address)
    }

    /// Starts a search or joins it, unless there are too many.
    pub fn search(&mut self, address: IpAddr, now: Micros) -> Option<&mut Search> {
        let index = self.searches.iter().position(|search| search.address == address).unwrap_or(self.searches.len());
        if index == self.searches.len() && index < MAX_SEARCHES {
            self.searches.push(Search { address, connections: Vec::new(), frames: Vec::new(), attempts: 0, due: now });
        }
        self.searches.get_mut(index)
    }

    /// Records an answer, and returns the search that it ends.
    pub fn learn(&mut self, address: IpAddr, mac: Mac, now: Micros) -> Option<Search> {
        if self.known.len() >= MAX_KNOWN {
            self.known.clear();
        }
        if self.known.insert(address, (mac, now + FRESH)).is_none_or(|(old, _)| old != mac) {
            self.version = self.version.wrapping_add(1);
        }
        let index = self.searches.iter().position(|search| search.address == address)?;
        Some(self.searches.swap_remove(index))
    }

    pub fn deadline(&self) -> Micros {
        self.searches.iter().map(|search| search.due).min().unwrap_or(NEVER)
    }

    pub fn next_step(&mut self, now: Micros) -> Option<Step> {
        let index = self.searches.iter().position(|search| search.due <= now)?;
        let search = &mut self.searches[index];
        if search.attempts == ATTEMPTS {
            self.known.remove(&search.address);
            return Some(Step::GiveUp(self.searches.swap_remove(index)));
        }
        search.attempts += 1;
        search.due = now + SECOND;
        Some(Step::Ask(search.address))
    }
}

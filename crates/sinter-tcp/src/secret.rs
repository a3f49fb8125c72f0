//! Numbers that a peer must not guess: initial sequence numbers (RFC 6528), timestamp offsets and SYN cookies.

use crate::wire::{Flow, SynOptions};
use crate::{Map, Micros, SECOND};
use core::hash::Hash;
use core::hash::Hasher;
use foldhash::fast::FixedState;
use siphasher::sip::SipHasher24;

/// A cookie is good in the period in which it was made, and in the next.
pub const COOKIE_PERIOD: Micros = 64 * SECOND;
/// The segment sizes that a cookie can remember.
const COOKIE_SIZES: [u16; 8] = [64, 536, 1220, 1360, 1410, 1440, 1460, 8960];
const NO_SCALE: u8 = 15;

#[derive(Hash)]
enum Purpose {
    Table,
    Sequence,
    Timestamp,
    Cookie,
    Fragment,
}

pub struct Secret(SipHasher24);

impl Secret {
    pub fn new(key: &[u8; 16]) -> Self {
        Self(SipHasher24::new_with_key(key))
    }

    fn hash(&self, purpose: Purpose, value: impl Hash) -> u64 {
        let mut hasher = self.0;
        (purpose, value).hash(&mut hasher);
        hasher.finish()
    }

    pub fn hasher(&self) -> FixedState {
        FixedState::with_seed(self.hash(Purpose::Table, ()))
    }

    pub fn map<K, V>(&self) -> Map<K, V> {
        Map::with_hasher(self.hasher())
    }

    /// Advances every 64 ns, as on Linux, so that a new connection starts beyond an old one's data.
    pub fn initial_sequence(&self, flow: &Flow, now: Micros) -> u32 {
        self.hash(Purpose::Sequence, flow).wrapping_add(now.wrapping_mul(1000) >> 6) as u32
    }

    /// The same for all connections between two hosts, so that timestamps rise from one to the next.
    pub fn timestamp_offset(&self, flow: &Flow) -> u32 {
        self.hash(Purpose::Timestamp, (flow.local, flow.remote)) as u32
    }

    /// The identification of the `count`th datagram.
    pub fn fragment_id(&self, count: u64) -> u32 {
        self.hash(Purpose::Fragment, count) as u32
    }

    /// Eight bits of options under 24 bits of signature.
    fn sign(&self, flow: &Flow, peer_sequence: u32, options: u8, period: u64) -> u32 {
        (self.hash(Purpose::Cookie, (flow, peer_sequence, options, period)) as u32) << 8 | u32::from(options)
    }

    /// An initial sequence number from which [`open_cookie`](Self::open_cookie) recovers the peer's options.
    pub fn cookie(&self, flow: &Flow, peer_sequence: u32, options: &SynOptions, now: Micros) -> u32 {
        let wanted = options.segment_size(flow);
        let size = COOKIE_SIZES.iter().rposition(|&size| size <= wanted).unwrap_or(0) as u8;
        let packed = size << 5 | options.window_scale.unwrap_or(NO_SCALE) << 1 | u8::from(options.sack);
        self.sign(flow, peer_sequence, packed, now / COOKIE_PERIOD)
    }

    pub fn open_cookie(&self, flow: &Flow, peer_sequence: u32, cookie: u32, now: Micros) -> Option<SynOptions> {
        let (packed, period) = (cookie as u8, now / COOKIE_PERIOD);
        let signed = |period| self.sign(flow, peer_sequence, packed, period) == cookie;
        (signed(period) || signed(period.wrapping_sub(1))).then(|| SynOptions {
            max_segment: Some(COOKIE_SIZES[usize::from(packed >> 5)]),
            window_scale: Some(packed >> 1 & 15).filter(|&scale| scale != NO_SCALE),
            sack: packed & 1 != 0,
        })
    }
}

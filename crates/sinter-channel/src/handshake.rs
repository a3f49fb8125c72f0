//! When a connection is worth a channel, and the two messages that set one up.
//!
//! Either end may send an [`Offer`], and the other sends an [`Answer`] or nothing. If two offers cross, the client's
//! stands. No byte depends on any of this: a ring is used only once its reader has said in it that it is ready.

/// Begins each message. It changes with the layout of the messages or of the shared files.
const VERSION: u64 = u64::from_le_bytes(*b"sinterC2");
/// A connection earns a channel by so many calls, or so many bytes in one direction. Either has cost more in the kernel
/// by then than a set-up does.
const FIRST_CALLS: u64 = 128;
const FIRST_BYTES: u64 = 128 << 10;

/// The size of a message.
pub const MESSAGE_BYTES: usize = 32;

fn encode([first, second, third]: [u64; 3]) -> [u8; MESSAGE_BYTES] {
    let words = [VERSION, first, second, third].map(u64::to_le_bytes);
    core::array::from_fn(|index| words[index / 8][index % 8])
}

fn decode(bytes: &[u8]) -> Option<[u64; 3]> {
    let (&[version, first, second, third], []) = bytes.as_chunks() else { return None };
    (u64::from_le_bytes(version) == VERSION).then(|| [first, second, third].map(u64::from_le_bytes))
}

/// Asks for a channel. It comes with the sender's proof, and a socket for the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Names the receiver's end of the connection.
    pub key: u64,
    /// Names the space in which the sender uses the connection.
    pub space: u64,
}

impl Offer {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; MESSAGE_BYTES] {
        encode([self.key, self.space, 0])
    }

    /// The offer that a message is.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [key, space, 0] = decode(bytes)? else { return None };
        Some(Self { key, space })
    }
}

/// Grants a channel. It comes with the sender's proof and the channel's file, and the link's page and doorbells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Names the link whose doorbell the channel uses, among those that the sender has made.
    pub link: u64,
    /// The channel's number in the link's mailboxes.
    pub number: usize,
}

impl Answer {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; MESSAGE_BYTES] {
        encode([self.link, self.number as u64, 0])
    }

    /// The answer that a message is.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [link, number, 0] = decode(bytes)? else { return None };
        (number < super::doorbell::NUMBERS as u64).then_some(Self { link, number: number as usize })
    }
}

/// How far one end has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// It has no channel, and may get one.
    #[default]
    Idle,
    /// It waits for an answer.
    Offered,
    /// It has a channel.
    Joined,
    /// It takes no channel from now on.
    Closed,
}

/// Why an offer is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// The connection has had many calls.
    Calls,
    /// It carries many bytes, which a writer could give the kernel before an answer comes.
    Bytes,
}

/// Tells one end's offers apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attempt(u32);

/// One end's part.
#[derive(Debug, Default)]
pub struct Handshake {
    phase: Phase,
    attempt: Attempt,
    calls: u64,
    /// The calls and the bytes at the last offer. The next takes twice as many, so a peer that has no monitor costs little.
    last: (u64, u64),
}

impl Handshake {
    /// How far it has got.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Counts a call that brings one direction to `bytes`, and says whether to [offer](Handshake::offer).
    #[inline]
    pub fn count(&mut self, bytes: u64) -> Option<Due> {
        self.calls += 1;
        let due = match self.phase {
            Phase::Idle if bytes >= FIRST_BYTES.max(self.last.1.saturating_mul(2)) => Due::Bytes,
            Phase::Idle if self.calls >= FIRST_CALLS.max(self.last.0.saturating_mul(2)) => Due::Calls,
            _ => return None,
        };
        self.last = (self.calls, bytes);
        Some(due)
    }

    /// Begins an offer, if it may.
    pub fn offer(&mut self) -> Option<Attempt> {
        (self.phase == Phase::Idle).then(|| {
            (self.phase, self.attempt) = (Phase::Offered, Attempt(self.attempt.0.wrapping_add(1)));
            self.attempt
        })
    }

    /// Whether this offer still waits for its answer.
    pub fn awaits(&self, attempt: Attempt) -> bool {
        self.phase == Phase::Offered && self.attempt == attempt
    }

    /// Ends an offer, with a proven answer or without. False if it has ended already.
    pub fn conclude(&mut self, attempt: Attempt, is_answered: bool) -> bool {
        let awaits = self.awaits(attempt);
        if awaits {
            self.phase = if is_answered { Phase::Joined } else { Phase::Idle };
        }
        awaits
    }

    /// Whether it would answer the peer's offer.
    pub fn may_answer(&self, is_server: bool) -> bool {
        self.phase == Phase::Idle || self.phase == Phase::Offered && is_server
    }

    /// Answers the peer's proven offer, if it may. An offer of its own has ended then.
    pub fn answer(&mut self, is_server: bool) -> bool {
        self.may_answer(is_server).then(|| self.phase = Phase::Joined).is_some()
    }

    /// Says that its channel has been sealed before either ring was started, so that another can follow.
    pub fn discard(&mut self) {
        if self.phase == Phase::Joined {
            self.phase = Phase::Idle;
        }
    }

    /// Takes no channel from now on.
    pub fn close(&mut self) {
        self.phase = Phase::Closed;
    }
}

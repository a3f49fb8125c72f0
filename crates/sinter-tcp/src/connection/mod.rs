//! One TCP connection: the state machine of RFC 9293 around a sender and a receiver.

mod cubic;
mod ecn;
mod handshake;
mod input;
mod output;
mod pacing;
mod proxy;
mod receiver;
mod recovery;
mod rtt;
mod scoreboard;
mod sender;
mod snapshot;
mod timeouts;
mod user;

pub use proxy::Summary;
pub use snapshot::{Fin, Snapshot};
pub use user::Info;

use crate::buffer::Pool;
use crate::link::Outbox;
use crate::wire::{ECN_BITS, Envelope, Flow};
use crate::{Counters, Error, Mac, Micros, Options};
use receiver::Receiver;
use sender::Sender;
use serde::{Deserialize, Serialize};

/// The state of a connection, as RFC 9293 names it. The numbers are those of Linux's `TCP_INFO`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Data flows both ways.
    Established = 1,
    /// Our SYN is unanswered.
    SynSent = 2,
    /// Our answer to a SYN is unacknowledged.
    SynReceived = 3,
    /// We have finished sending, and our FIN is unacknowledged.
    FinWait1 = 4,
    /// Our FIN is acknowledged, and the peer may still send.
    FinWait2 = 5,
    /// Both have finished, and late segments are dying out.
    TimeWait = 6,
    /// The connection is over.
    Closed = 7,
    /// The peer has finished sending, and we have not.
    CloseWait = 8,
    /// We finished after the peer, and our FIN is unacknowledged.
    LastAck = 9,
    /// Both finished at once, and our FIN is unacknowledged.
    Closing = 11,
}

impl State {
    /// Whether the handshake is under way.
    pub fn is_opening(self) -> bool {
        matches!(self, Self::SynSent | Self::SynReceived)
    }

    /// Whether nothing more can be sent or received.
    pub fn is_over(self) -> bool {
        matches!(self, Self::TimeWait | Self::Closed)
    }
}

bitflags::bitflags! {
    /// What a connection is ready for. The bits are those of `poll`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Readiness: u16 {
        /// A read would not block.
        const READABLE = 0x1;
        /// A write would not block.
        const WRITABLE = 0x4;
        /// An error waits to be taken.
        const ERROR = 0x8;
        /// Both directions have ended.
        const HANG_UP = 0x10;
        /// Nothing more will arrive.
        const READ_HANG_UP = 0x2000;
    }
}

/// What all connections of a stack share.
pub struct Shared {
    pub now: Micros,
    pub pool: Pool,
    pub outbox: Outbox,
    pub counters: Counters,
    pub segmentation_offload: bool,
}

/// The state of the timestamp option (RFC 7323).
#[derive(Clone, Copy)]
struct Timestamps {
    /// What is added to the clock.
    offset: u32,
    /// TS.Recent, and when it was set.
    recent: u32,
    recent_at: Micros,
}

pub struct Connection {
    pub state: State,
    pub flow: Flow,
    pub own_mac: Mac,
    pub next_hop_mac: Mac,
    /// Readiness that was gained since the user was last told.
    pub news: Readiness,
    /// Whether the user has closed the connection.
    pub orphaned: bool,
    options: Options,
    sender: Sender,
    receiver: Receiver,
    timestamps: Option<Timestamps>,
    ecn: Option<ecn::Ecn>,
    error: Option<Error>,
    /// An error that ICMP reported. It is given if the connection then times out.
    soft_error: Option<Error>,
    read_shut: bool,
    /// Whether the user found too little room to write, and is owed an event.
    wants_room: bool,
    syn_due: bool,
    /// Whether a segment is to go out that only draws an acknowledgement: for keep-alive or a closed window.
    poke_due: bool,
    /// Such segments since the peer was last heard.
    unanswered_pokes: u8,
    /// Probes of a closed window since data last went out.
    window_probes: u8,
    window_probe_at: Micros,
    last_heard_at: Micros,
    /// Before this time, segments that do not belong get no answer.
    quiet_until: Micros,
    /// The end of TIME-WAIT, or of an orphan's FIN-WAIT-2.
    expires_at: Micros,
}

impl Connection {
    pub fn envelope(&self) -> Envelope {
        Envelope {
            source_mac: self.own_mac,
            destination_mac: self.next_hop_mac,
            source: self.flow.local,
            destination: self.flow.remote,
            hop_limit: self.options.hop_limit,
            traffic_class: self.options.traffic_class & !ECN_BITS,
        }
    }

    /// Ends the connection at once and without a word to the peer. What has arrived can still be read.
    pub fn terminate(&mut self, error: Option<Error>, shared: &mut Shared) {
        self.state = State::Closed;
        self.error = error;
        self.sender.buffer.clear(&mut shared.pool);
        self.news |= self.readiness();
    }

    /// Gives the buffers back, before the connection is dropped.
    pub fn release(&mut self, pool: &mut Pool) {
        self.sender.buffer.clear(pool);
        self.receiver.buffer.clear(pool);
    }

    /// Whether the peer has let a timeout pass, so that the way to it is in doubt.
    pub fn is_stalled(&self) -> bool {
        self.sender.recovery.backoff > 0
    }
}

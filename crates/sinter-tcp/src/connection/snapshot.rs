//! A connection as another TCP needs to know it, to carry on in its place.

use super::{Connection, State};
use crate::{Error, Micros};
use core::net::SocketAddr;

/// How far the end of the outgoing stream has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fin {
    /// The user may write more.
    Open,
    /// It waits behind the unsent bytes.
    Queued,
    /// It has left.
    Sent,
}

/// A connection whose handshake is over. Bytes come in two runs, and those that arrived out of order are left out.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot<'a> {
    /// The state.
    pub state: State,
    /// Our end.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// The error that the user has yet to take.
    pub error: Option<Error>,
    /// The sequence number of the first byte in `in_flight`.
    pub send_sequence: u32,
    /// Sent and not acknowledged.
    pub in_flight: [&'a [u8]; 2],
    /// Written and not sent.
    pub unsent: [&'a [u8]; 2],
    /// What follows them.
    pub fin: Fin,
    /// SND.WND.
    pub send_window: u32,
    /// RCV.NXT.
    pub receive_sequence: u32,
    /// Received and not read.
    pub unread: [&'a [u8]; 2],
    /// Whether a read after those finds the end of the stream.
    pub is_read_shut: bool,
    /// RCV.WND.
    pub receive_window: u32,
    /// The most that a segment may hold, counting its options.
    pub max_segment: u16,
    /// The scale of the peer's windows, and that of ours.
    pub window_scales: [u8; 2],
    /// Whether selective acknowledgements were agreed.
    pub sack: bool,
    /// The present timestamp, if those were agreed.
    pub timestamp: Option<u32>,
}

impl Connection {
    pub fn snapshot(&self, now: Micros) -> Snapshot<'_> {
        let (sender, receiver) = (&self.sender, &self.receiver);
        let first = sender.end - sender.buffer.len() as u64;
        let sent_end = sender.next.clamp(first, sender.end);
        Snapshot {
            state: self.state,
            local: self.flow.local_end(),
            remote: self.flow.remote_end(),
            error: self.error,
            send_sequence: first as u32,
            in_flight: sender.payload(&(first..sent_end)),
            unsent: sender.payload(&(sent_end..sender.end)),
            fin: match sender.fin_queued {
                false => Fin::Open,
                true if sender.next > sender.end => Fin::Sent,
                true => Fin::Queued,
            },
            send_window: sender.window_edge.saturating_sub(first) as u32,
            receive_sequence: receiver.next as u32,
            unread: receiver.buffer.slices(0..receiver.buffer.len()),
            is_read_shut: self.is_read_shut(),
            receive_window: receiver.promised() as u32,
            max_segment: (sender.mss as u16).saturating_add(u16::MAX - self.payload_size(u16::MAX)),
            window_scales: [sender.window_scale, receiver.window_scale],
            sack: sender.sack,
            timestamp: self.timestamp(now).map(|timestamp| timestamp.value),
        }
    }
}

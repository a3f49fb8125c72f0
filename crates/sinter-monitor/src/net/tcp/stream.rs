//! What a transport does for a connected TCP socket.

use alloc::vec::Vec;
use core::net::SocketAddr;

use sinter_machine::HostFd;

use crate::abi::errno::ECONNABORTED;
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::identity::Caller;
use crate::net::{Base, Call, Incoming, Options, Outgoing};

/// A state of TCP, with Linux's number for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are those of RFC 9293")]
pub enum State {
    Established = 1,
    SynSent,
    SynReceived,
    FinWait1,
    FinWait2,
    TimeWait,
    #[default]
    Closed,
    CloseWait,
    LastAck,
    Listen,
    Closing,
}

/// What ioctls and `TCP_INFO` say of a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// Its state.
    pub state: State,
    /// Bytes that can be read.
    pub unread: usize,
    /// Bytes written and not yet acknowledged.
    pub unacknowledged: usize,
    /// Those of them that have not been sent.
    pub unsent: usize,
    /// Whether the next byte is the urgent one.
    pub is_at_mark: bool,
    /// The path's MTU.
    pub mtu: u32,
    /// The most data in a segment.
    pub segment_bytes: u32,
    /// The smoothed round trip.
    pub round_trip_us: u32,
    /// The congestion window, in segments.
    pub congestion_window: u32,
    /// Segments sent again.
    pub retransmissions: u32,
    /// Bytes acknowledged by the peer.
    pub bytes_acknowledged: u64,
    /// Bytes received.
    pub bytes_received: u64,
}

impl Status {
    /// As a `tcp_info`.
    pub(super) fn to_info(self) -> Vec<u8> {
        const INFO_BYTES: usize = 248;
        const TIMESTAMPS_SACK_AND_SCALING: u8 = 7;
        let mut info = alloc::vec![0; INFO_BYTES];
        let mut put = |offset: usize, bytes: &[u8]| info[offset..offset + bytes.len()].copy_from_slice(bytes);
        put(0, &[self.state as u8, 0, 0, 0, 0, TIMESTAMPS_SACK_AND_SCALING, 0x77]);
        let (segment, round_trip) = (self.segment_bytes, self.round_trip_us);
        let timeout_us = round_trip.saturating_add(200_000);
        let sizes = [(16, segment), (20, segment), (60, self.mtu), (84, segment), (144, self.unsent as u32)];
        let times = [(8, timeout_us), (68, round_trip), (72, round_trip / 2), (148, round_trip)];
        let windows = [(76, i32::MAX as u32), (80, self.congestion_window), (88, 3), (100, self.retransmissions)];
        for (offset, value) in sizes.into_iter().chain(times).chain(windows) {
            put(offset, &value.to_ne_bytes());
        }
        let sent = self.bytes_acknowledged + (self.unacknowledged - self.unsent.min(self.unacknowledged)) as u64;
        for (offset, value) in
            [(112, u64::MAX), (120, self.bytes_acknowledged), (128, self.bytes_received), (200, sent)]
        {
            put(offset, &value.to_ne_bytes());
        }
        info
    }
}

/// One end of a connection. It tells of changes to the wait queue that it was made with.
pub trait Stream: Send + Sync {
    /// As [`Protocol::send`](crate::net::Protocol::send).
    fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize>;

    /// As [`Protocol::send_cached`](crate::net::Protocol::send_cached).
    fn send_cached(&self, _call: &mut Call, _file: &HostFd, _offset: u64, _length: usize) -> Option<Result<usize>> {
        None
    }

    /// As [`Protocol::receive`](crate::net::Protocol::receive). It honours `MSG_PEEK`, `MSG_TRUNC` and `MSG_OOB`.
    fn receive(&self, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize>;

    /// As [`File::readiness`](crate::file::File::readiness).
    fn readiness(&self, wanted: Events) -> Events;

    /// `shutdown`.
    fn shutdown(&self, how: u32) -> Result<()>;

    /// Its own address and its peer's, or `None` if the socket's host socket knows them.
    fn ends(&self) -> Option<[SocketAddr; 2]>;

    /// The address that the client of a local connection named, before any redirect.
    fn dialed(&self) -> Option<SocketAddr> {
        None
    }

    /// The name of its congestion control, if that cannot be chosen.
    fn congestion(&self) -> Option<&'static [u8]> {
        None
    }

    /// Its state and figures, or `None` if the socket's host socket knows them.
    fn status(&self) -> Option<Status>;

    /// Takes the pending error, for `SO_ERROR`. It is called only if there is a [status](Stream::status).
    fn take_error(&self) -> Option<Errno>;

    /// Whether the handshake is still going on. Its end is told to the queue.
    fn is_connecting(&self) -> bool {
        self.status().is_some_and(|status| matches!(status.state, State::SynSent | State::SynReceived))
    }

    /// How the handshake ended.
    fn outcome(&self, _call: &Call) -> Result<()> {
        match self.status().map(|status| status.state) {
            Some(State::Closed) => Err(self.take_error().unwrap_or(ECONNABORTED)),
            _ => Ok(()),
        }
    }

    /// A socket has been made for it, by `connect` or `accept`.
    fn attach(&self, base: &Base, caller: &Caller);

    /// The socket's options have changed.
    fn configure(&self, options: &Options);

    /// The socket is done with it: it sends what is left and ends, or with `reset` ends at once. It must not wait.
    fn close(&self, reset: bool);
}

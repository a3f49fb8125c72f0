//! What ioctls, `TCP_INFO` and `/proc/net/tcp` say of a connection that the kernel does not know of.

use alloc::vec::Vec;
use core::mem::offset_of;
use core::net::SocketAddr;

use linux_raw_sys::net::{AF_INET6, TCPI_OPT_SACK, TCPI_OPT_TIMESTAMPS, TCPI_OPT_WSCALE, tcp_info};

use crate::net::Base;

/// A state of TCP, with Linux's number for it. The names are those of RFC 9293.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

/// The state and the figures of one end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// Its state.
    pub state: State,
    /// Bytes in its receive buffer.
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
    /// Bytes of data sent.
    pub bytes_sent: u64,
    /// Bytes received.
    pub bytes_received: u64,
    /// What it has sent.
    pub outgoing: Direction,
    /// What it has received.
    pub incoming: Direction,
    /// `SO_MAX_PACING_RATE`, in bytes a second.
    pub most_rate: Option<u64>,
}

/// The traffic one way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Direction {
    /// How long ago it last had data, or else the connection was made.
    pub idle_ms: u32,
    /// How many segments had data.
    pub data_segments: u32,
    /// The room that its receiver has.
    pub window_bytes: u32,
}

impl Status {
    /// As a `tcp_info`.
    pub(in crate::net) fn to_info(self) -> Vec<u8> {
        const OPTIONS: u8 = (TCPI_OPT_TIMESTAMPS | TCPI_OPT_SACK | TCPI_OPT_WSCALE) as u8;
        const WINDOW_SCALES: u8 = 0x77;
        const LEAST_TIMEOUT_US: u32 = 200_000;
        let Self { outgoing, incoming, segment_bytes, round_trip_us, .. } = self;
        let in_flight = self.unacknowledged.saturating_sub(self.unsent) as u32;
        // Each segment with data is answered, and the handshake took one more each way.
        let segments = outgoing.data_segments.wrapping_add(incoming.data_segments).wrapping_add(1);
        let mut info = alloc::vec![0; size_of::<tcp_info>()];
        let mut put = |offset: usize, bytes: &[u8]| info[offset..][..bytes.len()].copy_from_slice(bytes);
        put(offset_of!(tcp_info, tcpi_options), &[OPTIONS, WINDOW_SCALES]);
        macro_rules! fill {
            ($($field:ident: $value:expr,)*) => { $(put(offset_of!(tcp_info, $field), &$value.to_ne_bytes());)* };
        }
        fill! {
            tcpi_state: self.state as u8,
            tcpi_rto: round_trip_us.saturating_add(LEAST_TIMEOUT_US),
            tcpi_snd_mss: segment_bytes,
            tcpi_rcv_mss: segment_bytes,
            tcpi_unacked: in_flight.div_ceil(segment_bytes.max(1)),
            tcpi_last_data_sent: outgoing.idle_ms,
            tcpi_last_data_recv: incoming.idle_ms,
            tcpi_last_ack_recv: outgoing.idle_ms.min(incoming.idle_ms),
            tcpi_pmtu: self.mtu,
            tcpi_rcv_ssthresh: incoming.window_bytes,
            tcpi_rtt: round_trip_us,
            tcpi_rttvar: round_trip_us / 2,
            tcpi_snd_ssthresh: i32::MAX,
            tcpi_snd_cwnd: self.congestion_window,
            tcpi_advmss: segment_bytes,
            tcpi_reordering: 3u32,
            tcpi_rcv_space: incoming.window_bytes,
            tcpi_total_retrans: self.retransmissions,
            tcpi_pacing_rate: self.most_rate.unwrap_or(u64::MAX),
            tcpi_max_pacing_rate: self.most_rate.unwrap_or(u64::MAX),
            tcpi_bytes_acked: self.bytes_acknowledged,
            tcpi_bytes_received: self.bytes_received,
            tcpi_segs_out: segments,
            tcpi_segs_in: segments,
            tcpi_notsent_bytes: self.unsent as u32,
            tcpi_min_rtt: round_trip_us,
            tcpi_data_segs_in: incoming.data_segments,
            tcpi_data_segs_out: outgoing.data_segments,
            tcpi_delivered: outgoing.data_segments.wrapping_add(1),
            tcpi_bytes_sent: self.bytes_sent,
            tcpi_snd_wnd: outgoing.window_bytes,
            tcpi_rcv_wnd: incoming.window_bytes,
        }
        info
    }
}

/// What `/proc/net/tcp` says of an end's socket.
#[derive(Clone, Copy, Default)]
pub struct Identity {
    is_ipv6: bool,
    uid: u32,
    /// 0 if the end has no socket.
    pub inode: u64,
}

impl Identity {
    /// That of a socket.
    pub fn of(base: &Base) -> Self {
        Self { is_ipv6: base.kind.domain == AF_INET6, uid: base.owner[0], inode: base.inode() }
    }
}

/// One end of a connection that the kernel does not know of.
pub struct Listed {
    /// Its own address and its peer's.
    pub ends: [SocketAddr; 2],
    /// Whether its socket is of the family `AF_INET6`, whatever its addresses.
    pub is_ipv6: bool,
    /// Its state and queues.
    pub status: Status,
    /// Who owns its socket.
    pub uid: u32,
    /// Its socket's inode, or 0 if it has none.
    pub inode: u64,
}

impl Listed {
    /// The end that has these addresses, its own first.
    pub fn new(ends: [SocketAddr; 2], status: Status, Identity { is_ipv6, uid, inode }: Identity) -> Self {
        Self { ends, is_ipv6: is_ipv6 || ends[0].is_ipv6(), status, uid, inode }
    }
}

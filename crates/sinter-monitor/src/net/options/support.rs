//! Which options of a TCP socket the transports that skip the kernel can honour.
//!
//! An option that is not named here needs the kernel, so one that a later Linux adds is never ignored.

use linux_raw_sys::net::*;
use sinter_control::report::Transport;

use super::TIMESTAMPS;

const TCP_RTO_MAX_MS: u32 = 44;
const TCP_RTO_MIN_US: u32 = 45;
const TCP_DELACK_MAX_US: u32 = 46;

/// Why a transport cannot honour an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It acts while a connection is set up. One that is made already can take it.
    AtSetUp(&'static str),
    /// It acts for as long as the connection lasts.
    Always(&'static str),
}

impl Obstacle {
    pub fn reason(self) -> &'static str {
        let (Self::AtSetUp(reason) | Self::Always(reason)) = self;
        reason
    }
}

/// What keeps `transport` from honouring an option that is not one of [`Opt`](super::Opt).
pub fn obstacle(transport: Transport, level: u32, name: u32) -> Option<Obstacle> {
    use Obstacle::{Always, AtSetUp};
    let is_local = transport == Transport::Local;
    Some(match (level, name) {
        _ if transport == Transport::Host || is_honoured(level, name) || is_unrelated(level, name) => return None,
        (SOL_SOCKET, SO_MAX_PACING_RATE) | (SOL_TCP, TCP_LINGER2) if is_local => return None,
        _ if is_local && shapes_segments(level, name) => return None,
        (SOL_SOCKET, _) if TIMESTAMPS.contains(&name) => AtSetUp("the socket asks for timestamps"),
        (SOL_SOCKET, SO_MARK) => AtSetUp("the socket has a firewall mark"),
        (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF | SO_INCOMING_CPU) => AtSetUp("the listeners of the port are steered"),
        (SOL_SOCKET, SO_DONTROUTE) | (SOL_IP, IP_UNICAST_IF) | (SOL_IPV6, IPV6_UNICAST_IF | IPV6_ADDR_PREFERENCES) => {
            AtSetUp("the socket chooses its route")
        }
        (SOL_IP, IP_TRANSPARENT) | (SOL_IPV6, IPV6_TRANSPARENT) => AtSetUp("the socket is a transparent proxy's"),
        (SOL_IP, IP_LOCAL_PORT_RANGE) => AtSetUp("the socket has a port range of its own"),
        (SOL_TCP, TCP_SAVE_SYN) => AtSetUp("the socket keeps its clients' SYNs"),
        (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX) => Always("the socket is bound to a device"),
        (SOL_SOCKET, SO_ATTACH_FILTER) => Always("the socket has a packet filter"),
        (SOL_SOCKET, SO_ZEROCOPY | SO_TIMESTAMPING_OLD | SO_TIMESTAMPING_NEW) => {
            Always("the socket uses its error queue")
        }
        (SOL_SOCKET, SO_MAX_PACING_RATE) => Always("the socket is paced"),
        (SOL_IP, IP_MINTTL) | (SOL_IPV6, IPV6_MINHOPCOUNT) => Always("the socket checks its peer's hop count"),
        (SOL_TCP, TCP_MD5SIG | TCP_MD5SIG_EXT | TCP_AO_ADD_KEY) => Always("the socket signs its segments"),
        _ => Always("the socket uses a feature of the kernel's TCP"),
    })
}

/// Options that both transports act on, or that act on the host socket when it is bound.
fn is_honoured(level: u32, name: u32) -> bool {
    match level {
        SOL_SOCKET => matches!(name, SO_SNDBUFFORCE | SO_RCVBUFFORCE | SO_PEEK_OFF),
        SOL_IP => matches!(name, IP_TTL | IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT),
        SOL_IPV6 => matches!(name, IPV6_UNICAST_HOPS | IPV6_TCLASS | IPV6_FREEBIND),
        SOL_TCP => matches!(name, TCP_MAXSEG | TCP_DEFER_ACCEPT | TCP_CONGESTION),
        _ => false,
    }
}

/// Options that do nothing on a TCP socket, and hints that change only how fast the kernel's own code runs.
fn is_unrelated(level: u32, name: u32) -> bool {
    match level {
        SOL_SOCKET => {
            matches!(name, SO_DEBUG | SO_NO_CHECK | SO_BSDCOMPAT | SO_PASSCRED | SO_PASSSEC | SO_RXQ_OVFL | SO_NOFCS)
                || matches!(name, SO_DETACH_FILTER | SO_DETACH_REUSEPORT_BPF | SO_LOCK_FILTER | SO_SELECT_ERR_QUEUE)
                || matches!(name, SO_BUSY_POLL | SO_PREFER_BUSY_POLL | SO_BUSY_POLL_BUDGET | SO_RESERVE_MEM)
                || matches!(name, SO_PRIORITY | SO_TXREHASH | SO_CNX_ADVICE | SO_RCVMARK)
        }
        SOL_IP => {
            matches!(name, IP_PKTINFO | IP_RECVTTL | IP_RECVTOS | IP_RECVOPTS | IP_RECVORIGDSTADDR | IP_RECVERR)
                || matches!(name, IP_MULTICAST_LOOP | IP_MULTICAST_ALL | IP_MTU_DISCOVER)
        }
        SOL_IPV6 => {
            matches!(name, IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT | IPV6_RECVTCLASS | IPV6_RECVORIGDSTADDR | IPV6_RECVERR)
                || matches!(name, IPV6_MULTICAST_LOOP | IPV6_MULTICAST_ALL | IPV6_MTU_DISCOVER | IPV6_DONTFRAG)
        }
        // A listener's offer of Fast Open may be passed over, and its clients then make a plain handshake.
        SOL_TCP => matches!(name, TCP_FASTOPEN | TCP_FASTOPEN_KEY | TCP_FASTOPEN_NO_COOKIE | TCP_THIN_DUPACK),
        _ => false,
    }
}

/// Options about how segments are sized, labelled, acknowledged and sent again. A local connection has no segments.
fn shapes_segments(level: u32, name: u32) -> bool {
    matches!(
        (level, name),
        (SOL_TCP, TCP_WINDOW_CLAMP | TCP_THIN_LINEAR_TIMEOUTS | TCP_RTO_MAX_MS | TCP_RTO_MIN_US | TCP_DELACK_MAX_US)
            | (SOL_IPV6, IPV6_MTU | IPV6_AUTOFLOWLABEL)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_option_needs_the_kernel() {
        for level in [SOL_SOCKET, SOL_IP, SOL_IPV6, SOL_TCP, SOL_TLS] {
            for transport in [Transport::Local, Transport::Bypass] {
                assert!(matches!(obstacle(transport, level, 200), Some(Obstacle::Always(_))));
            }
            assert_eq!(obstacle(Transport::Host, level, 200), None);
        }
    }

    #[test]
    fn each_transport_has_its_own_answer() {
        assert_eq!(obstacle(Transport::Local, SOL_SOCKET, SO_MAX_PACING_RATE), None);
        assert!(obstacle(Transport::Bypass, SOL_SOCKET, SO_MAX_PACING_RATE).is_some());
    }
}

//! Reading and writing headers, on top of smoltcp's `wire`.

mod ip;
mod tcp;

pub use ip::{ECN_BITS, Envelope, Fragment, Packet};
pub use tcp::{EcnFlags, Flags, Header, Segment, SynOptions, TIMESTAMP_BYTES, Timestamp};

use core::hash::{Hash, Hasher};
use core::net::{IpAddr, SocketAddr};

/// The two ends of a connection or of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub local_port: u16,
    pub remote_port: u16,
}

impl Flow {
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        Self { local: local.ip(), remote: remote.ip(), local_port: local.port(), remote_port: remote.port() }
    }

    pub fn local_end(&self) -> SocketAddr {
        SocketAddr::new(self.local, self.local_port)
    }

    pub fn remote_end(&self) -> SocketAddr {
        SocketAddr::new(self.remote, self.remote_port)
    }

    /// The least MTU that a report from the network is believed for, as on Linux.
    pub fn smallest_mtu(&self) -> u16 {
        if self.local.is_ipv4() { 552 } else { 1280 }
    }

    /// The most TCP payload and options that fit a packet of `mtu` bytes.
    pub fn segment_size(&self, mtu: u16) -> u16 {
        mtu.saturating_sub((ip::header_bytes(self.local) + smoltcp::wire::TCP_HEADER_LEN) as u16)
    }
}

impl Hash for Flow {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for address in [self.local, self.remote] {
            match address {
                IpAddr::V4(address) => hasher.write_u32(address.to_bits()),
                IpAddr::V6(address) => hasher.write_u128(address.to_bits()),
            }
        }
        hasher.write_u32(u32::from(self.local_port) << 16 | u32::from(self.remote_port));
    }
}

/// The 64-bit sequence number that ends in `wire` and lies nearest to `near`.
///
/// The stack counts in 64 bits, which never wrap, so that sequence numbers compare like any others.
pub fn widen(wire: u32, near: u64) -> u64 {
    near.wrapping_add_signed(i64::from(wire.wrapping_sub(near as u32) as i32))
}

/// The 64-bit form of an initial sequence number, far enough from zero to look back from.
pub fn widen_initial(wire: u32) -> u64 {
    1 << 32 | u64::from(wire)
}

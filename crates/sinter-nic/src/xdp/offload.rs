//! Segmentation offload, which AF_XDP lacks: long TCP segments go to a packet socket behind a virtio-net header.

use crate::error::SendError;
use crate::sys;
use crate::types::{ETHERNET_BYTES, Protocol};
use linux_raw_sys::net::{AF_PACKET, SO_SNDBUFFORCE, SOL_SOCKET};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, IoSlice};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use zerocopy::{Immutable, IntoBytes};

const MAX_PAYLOAD_PARTS: usize = 63;
const TCP_FLAGS_OFFSET: usize = 13;
const TCP_CHECKSUM_OFFSET: usize = 16;

/// `virtio_net_hdr`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct VirtioHeader {
    needs_checksum: u8,
    segmentation: u8,
    header_bytes: u16,
    segment_bytes: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

/// A packet socket that only sends.
pub struct Offload(OwnedFd);

impl Offload {
    pub fn open(index: u32) -> Result<Self, Errno> {
        const SOL_PACKET: u32 = 263;
        const PACKET_VNET_HDR: u32 = 15;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
        sys::set_number(fd.as_fd(), SOL_PACKET, PACKET_VNET_HDR, 1)?;
        sys::set_number(fd.as_fd(), SOL_SOCKET, SO_SNDBUFFORCE, 2 << 20)?;
        // A `sockaddr_ll` with protocol 0, so that nothing is received.
        sys::bind(fd.as_fd(), [AF_PACKET, index, 0, 0, 0].as_bytes())?;
        Ok(Self(fd))
    }

    /// Sends a frame that needs nothing done to it.
    pub fn send_whole(&self, parts: &[&[u8]]) -> Result<(), SendError> {
        self.write(&[&[0; size_of::<VirtioHeader>()]], parts)
    }

    pub fn send(&self, headers: &[u8], payload: &[&[u8]], segment_bytes: u16) -> Result<(), SendError> {
        let payload_bytes: usize = payload.iter().map(|part| part.len()).sum();
        let (virtio, checksum) = describe(headers, payload_bytes, segment_bytes).ok_or(SendError::Invalid)?;
        let (before, rest) = headers.split_at(usize::from(virtio.checksum_start) + TCP_CHECKSUM_OFFSET);
        self.write(&[virtio.as_bytes(), before, &checksum, &rest[checksum.len()..]], payload)
    }

    fn write(&self, front: &[&[u8]], payload: &[&[u8]]) -> Result<(), SendError> {
        let mut slices = [IoSlice::new(&[]); 4 + MAX_PAYLOAD_PARTS];
        let slices = slices.get_mut(..front.len() + payload.len()).ok_or(SendError::Invalid)?;
        slices.iter_mut().zip(front.iter().chain(payload)).for_each(|(slice, part)| *slice = IoSlice::new(part));
        match rustix::io::writev(&self.0, slices) {
            Ok(_) => Ok(()),
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM | Errno::INTR) => Err(SendError::Full),
            Err(Errno::NETDOWN | Errno::NXIO | Errno::NODEV) => Err(SendError::Down),
            Err(_) => Err(SendError::Invalid),
        }
    }
}

/// The header for a segment, and the sum of its pseudo-header, from which the checksums are finished.
fn describe(headers: &[u8], payload_bytes: usize, segment_bytes: u16) -> Option<(VirtioHeader, [u8; 2])> {
    const TCP_V4: u8 = 1;
    const TCP_V6: u8 = 4;
    const WITH_ECN: u8 = 0x80;
    const CWR: u8 = 0x80;
    let ip = headers.get(ETHERNET_BYTES..)?;
    let (segmentation, ip_bytes, protocol, addresses) = match headers[12..ETHERNET_BYTES] {
        [0x08, 0x00] => (TCP_V4, usize::from(ip.first()? & 0xf) * 4, ip.get(9)?, ip.get(12..20)?),
        [0x86, 0xdd] => (TCP_V6, 40, ip.get(6)?, ip.get(8..40)?),
        _ => return None,
    };
    let fits = ip.len() >= ip_bytes + 20 && ip.len() + payload_bytes <= 65535;
    if *protocol != Protocol::Tcp as u8 || !fits || segment_bytes == 0 {
        return None;
    }
    let words = addresses.chunks_exact(2).map(|pair| usize::from(pair[0]) << 8 | usize::from(pair[1]));
    let mut sum = words.sum::<usize>() + Protocol::Tcp as usize + ip.len() - ip_bytes + payload_bytes;
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    // Only the first piece may carry CWR, and a device has to be able to see to that.
    let segmentation = if ip[ip_bytes + TCP_FLAGS_OFFSET] & CWR == 0 { segmentation } else { segmentation | WITH_ECN };
    let header = VirtioHeader {
        needs_checksum: 1,
        segmentation: if payload_bytes > segment_bytes.into() { segmentation } else { 0 },
        header_bytes: u16::try_from(headers.len()).ok()?,
        segment_bytes,
        checksum_start: (ETHERNET_BYTES + ip_bytes) as u16,
        checksum_offset: TCP_CHECKSUM_OFFSET as u16,
    };
    Some((header, (sum as u16).to_be_bytes()))
}

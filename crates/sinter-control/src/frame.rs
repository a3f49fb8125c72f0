//! Cuts a [`pod`](crate::pod) message into packets, and puts it together again.
//!
//! A packet is a version byte, a byte that says whether more packets follow, and a piece of the encoded message.
//! Senders that share a socket must not interleave their packets.

use alloc::vec::Vec;
use core::mem;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// Raise this whenever a message changes, for a command may meet a pod that an older Sinter started. A field at a
/// command's very end needs no new version, since that pod passes over it.
const VERSION: u8 = 2;
const HEADER_BYTES: usize = 2;

/// The size of the largest packet, and so of a receiver's buffer. Each of its pages adds to a pod's start-up.
pub const PACKET_BYTES: usize = 8 * 1024;
/// The most descriptors beside one packet. Linux allows 253 (`SCM_MAX_FD`).
pub const PACKET_DESCRIPTORS: usize = 64;

const MESSAGE_BYTES: usize = 64 << 20;
const MESSAGE_DESCRIPTORS: usize = 1 << 20;

/// What one `sendmsg` sends.
#[derive(Debug)]
pub struct Packet<'a, Fd> {
    /// At most [`PACKET_BYTES`], and never empty.
    pub bytes: Vec<u8>,
    /// At most [`PACKET_DESCRIPTORS`].
    pub descriptors: &'a [Fd],
}

/// The packets that carry `message` and `descriptors`, in the order in which to send them.
pub fn split<'a, Fd>(message: &impl Serialize, descriptors: &'a [Fd]) -> Result<Vec<Packet<'a, Fd>>, Error> {
    let encoded = postcard::to_allocvec(message).map_err(|_| Error::Malformed)?;
    if encoded.len() > MESSAGE_BYTES || descriptors.len() > MESSAGE_DESCRIPTORS {
        return Err(Error::TooLarge);
    }
    let mut pieces = encoded.chunks(PACKET_BYTES - HEADER_BYTES);
    let mut groups = descriptors.chunks(PACKET_DESCRIPTORS);
    let count = pieces.len().max(groups.len()).max(1);
    let packet = |number| Packet {
        bytes: [&[VERSION, u8::from(number < count)], pieces.next().unwrap_or_default()].concat(),
        descriptors: groups.next().unwrap_or_default(),
    };
    Ok((1..=count).map(packet).collect())
}

/// Collects the packets of one socket.
#[derive(Debug)]
pub struct Assembler<Fd> {
    bytes: Vec<u8>,
    descriptors: Vec<Fd>,
}

impl<Fd> Default for Assembler<Fd> {
    fn default() -> Self {
        Self { bytes: Vec::new(), descriptors: Vec::new() }
    }
}

impl<Fd> Assembler<Fd> {
    /// Takes one packet. The last packet of a message gives that message and all its descriptors.
    ///
    /// After an error the socket is out of step, and should be closed.
    pub fn push<M: DeserializeOwned>(
        &mut self,
        packet: &[u8],
        descriptors: impl IntoIterator<Item = Fd>,
    ) -> Result<Option<(M, Vec<Fd>)>, Error> {
        let [version, more, piece @ ..] = packet else { return Err(Error::Malformed) };
        if *version != VERSION {
            return Err(Error::Version);
        }
        self.bytes.extend_from_slice(piece);
        self.descriptors.extend(descriptors);
        if self.bytes.len() > MESSAGE_BYTES || self.descriptors.len() > MESSAGE_DESCRIPTORS {
            return Err(Error::TooLarge);
        }
        if *more != 0 {
            return Ok(None);
        }
        let Self { bytes, descriptors } = mem::take(self);
        let message = postcard::from_bytes(&bytes).map_err(|_| Error::Malformed)?;
        Ok(Some((message, descriptors)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_size_comes_back_whole() {
        for (bytes, descriptors) in [(0, 0), (1, 700), (PACKET_BYTES - 5, 64), (PACKET_BYTES, 65), (2 << 20, 3)] {
            let message: Vec<u8> = (0..bytes).map(|index| index as u8).collect();
            let descriptors: Vec<u32> = (0..descriptors).collect();
            let mut assembler = Assembler::default();
            let mut whole = None;
            for packet in split(&message, &descriptors).unwrap() {
                assert!(whole.is_none());
                assert!(packet.bytes.len() <= PACKET_BYTES && packet.descriptors.len() <= PACKET_DESCRIPTORS);
                whole = assembler.push(&packet.bytes, packet.descriptors.iter().copied()).unwrap();
            }
            assert_eq!(whole, Some((message, descriptors)));
        }
    }

    #[test]
    fn bad_packets_are_named() {
        let push = |packet: &[u8]| Assembler::<u32>::default().push::<Vec<u8>>(packet, []);
        assert_eq!(push(&[VERSION]), Err(Error::Malformed));
        assert_eq!(push(&[VERSION, 0, 9, 1]), Err(Error::Malformed));
        assert_eq!(push(&[VERSION + 1, 0, 0]), Err(Error::Version));
    }
}

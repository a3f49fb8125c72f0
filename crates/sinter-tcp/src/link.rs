//! Where frames go: the owner's link, or the stack's outbox until there is a link to take them.

use alloc::vec::Vec;

/// An Ethernet frame to send, in pieces that follow one another.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// The headers and two runs of payload. Any may be empty.
    pub parts: [&'a [u8]; 3],
    /// Set if the link has to cut the frame up.
    pub segmentation: Option<Segmentation>,
}

impl Frame<'_> {
    /// The frame's length in bytes.
    pub fn size(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }
}

/// How to cut up a TCP segment that exceeds the MTU, as a virtio-net header says it.
///
/// The checksum of such a segment is unfinished: it holds the sum of the pseudo-header, length included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segmentation {
    /// Whether the packet is IPv6.
    pub ipv6: bool,
    /// Where the TCP header starts in the frame.
    pub transport_offset: u16,
    /// Where the payload starts in the frame.
    pub payload_offset: u16,
    /// The payload bytes of each piece but the last.
    pub segment_size: u16,
}

/// The link has no room now. The stack offers the frame again at the next [`transmit`](crate::Stack::transmit).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkFull;

/// Takes the frames that a stack sends.
pub trait Link {
    /// Sends the frame, or copies it to be sent.
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), LinkFull>;
}

/// Finished frames that wait for the link: resets, urgent acknowledgements, ARP, ICMP and UDP.
#[derive(Default)]
pub(crate) struct Outbox {
    /// Each frame after its length, which takes four bytes.
    bytes: Vec<u8>,
    /// How many posted frames found no room.
    pub overflows: u64,
}

impl Outbox {
    const CAPACITY: usize = 512 << 10;

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn room(&self) -> usize {
        Self::CAPACITY.saturating_sub(self.bytes.len())
    }

    /// Passes frames on, oldest first, until none is left or the link is full.
    pub fn drain(&mut self, link: &mut impl Link) -> Result<(), LinkFull> {
        let mut rest = &self.bytes[..];
        while let Some((length, tail)) = rest.split_first_chunk() {
            let (frame, tail) = tail.split_at(u32::from_ne_bytes(*length) as usize);
            if link.send(&Frame { parts: [frame, &[], &[]], segmentation: None }).is_err() {
                break;
            }
            rest = tail;
        }
        let sent = self.bytes.len() - rest.len();
        self.bytes.drain(..sent);
        if self.is_empty() { Ok(()) } else { Err(LinkFull) }
    }

    /// Queues a frame that may be lost like any other, and is if the outbox is full.
    pub fn post(&mut self, parts: [&[u8]; 3]) {
        self.overflows += u64::from(self.send(&Frame { parts, segmentation: None }).is_err());
    }
}

impl Link for Outbox {
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), LinkFull> {
        if frame.size() > self.room() {
            return Err(LinkFull);
        }
        self.bytes.extend_from_slice(&(frame.size() as u32).to_ne_bytes());
        frame.parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        Ok(())
    }
}

//! The frame interface: the two directions of a queue, on any kind of link.

use crate::error::SendError;
use crate::types::{ETHERNET_BYTES, MAX_FRAME_BYTES};
use crate::{memif, xdp};
use alloc::vec::Vec;
use rustix::fd::BorrowedFd;

/// One queue of a link. A flow's frames arrive on one queue, which the device picks; any queue may send them.
pub struct Queue {
    /// Frames in.
    pub receiver: Receiver,
    /// Frames out.
    pub transmitter: Transmitter,
}

pub(crate) enum Kind<X, P, M> {
    Xdp(X),
    Packet(P),
    Memif(M),
}

/// The receiving half of a queue.
pub struct Receiver(pub(crate) Kind<xdp::Receiver, xdp::packet::Receiver, memif::Receiver>);

impl Receiver {
    /// Passes up to `limit` waiting frames to `deliver`, in order, and returns how many there were.
    /// It makes no system call, except to restart a zero-copy driver, to map a new memif peer's memory, or to read a
    /// long frame from a packet socket.
    pub fn receive(&mut self, limit: usize, deliver: impl FnMut(&[u8])) -> usize {
        match &mut self.0 {
            Kind::Xdp(xdp) => xdp.receive(limit, deliver),
            Kind::Packet(packet) => packet.receive(limit, deliver),
            Kind::Memif(memif) => memif.receive(limit, deliver),
        }
    }

    /// Asks that the next frame make [`Self::wake_fd`] readable. Call it before each sleep, and do not sleep if it
    /// returns false: frames are waiting. The next [`Self::receive`] takes the request back.
    #[must_use]
    pub fn prepare_sleep(&mut self) -> bool {
        match &mut self.0 {
            Kind::Xdp(xdp) => xdp.is_empty(),
            Kind::Packet(packet) => packet.is_empty(),
            Kind::Memif(memif) => memif.prepare_sleep(),
        }
    }

    /// The descriptor to poll for reading. It stays the same for the life of the link; never read from it.
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Kind::Xdp(xdp) => xdp.wake_fd(),
            Kind::Packet(packet) => packet.wake_fd(),
            Kind::Memif(memif) => memif.wake_fd(),
        }
    }

    /// How many frames were lost for want of room, or were malformed. It may make a system call.
    pub fn dropped(&self) -> u64 {
        match &self.0 {
            Kind::Xdp(xdp) => xdp.dropped(),
            Kind::Packet(packet) => packet.dropped(),
            Kind::Memif(memif) => memif.dropped(),
        }
    }
}

/// The sending half of a queue.
pub struct Transmitter(pub(crate) Kind<xdp::Transmitter, xdp::Offload, memif::Transmitter>);

impl Transmitter {
    /// Queues one frame, the concatenation of `parts`, with its checksums complete. It leaves by [`Self::flush`].
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<(), SendError> {
        let frame = Gather::new(parts);
        if !(ETHERNET_BYTES..=MAX_FRAME_BYTES).contains(&frame.remaining()) {
            return Err(SendError::Invalid);
        }
        match &mut self.0 {
            Kind::Xdp(xdp) => xdp.send(frame),
            Kind::Packet(socket) => socket.send_whole(parts),
            Kind::Memif(memif) => memif.send(frame),
        }
    }

    /// Sends one long TCP segment at once, behind what is queued, for the kernel or the device to cut into
    /// segments of `segment_bytes` of payload. Only for links with [`segmentation`](crate::Properties::segmentation).
    ///
    /// `headers` holds the Ethernet, IP and TCP headers, written as for one packet of at most 65,535 bytes. The TCP
    /// checksum is filled in here. `payload` has at most 63 parts.
    pub fn send_segmented(&mut self, headers: &[u8], payload: &[&[u8]], segment_bytes: u16) -> Result<(), SendError> {
        match &mut self.0 {
            Kind::Xdp(xdp) => xdp.send_segmented(headers, payload, segment_bytes),
            Kind::Packet(socket) => socket.send(headers, payload, segment_bytes),
            Kind::Memif(_) => Err(SendError::Invalid),
        }
    }

    /// Starts the queued frames on their way. If it returns false some are left: call it again soon.
    /// It makes no system call when nothing is queued, or when a memif peer is polling.
    pub fn flush(&mut self) -> bool {
        match &mut self.0 {
            Kind::Xdp(xdp) => xdp.flush(),
            Kind::Packet(_) => true,
            Kind::Memif(memif) => {
                memif.flush();
                true
            }
        }
    }
}

/// A frame in parts, on its way into buffers.
pub(crate) struct Gather<'a> {
    current: &'a [u8],
    rest: core::slice::Iter<'a, &'a [u8]>,
    remaining: usize,
}

impl<'a> Gather<'a> {
    fn new(parts: &'a [&'a [u8]]) -> Self {
        Self { current: &[], rest: parts.iter(), remaining: parts.iter().map(|part| part.len()).sum() }
    }

    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Moves up to `room` bytes to `to`, and returns how many.
    ///
    /// # Safety
    /// `to` must be writable for `room` bytes, and no reference may point there.
    pub unsafe fn copy_to(&mut self, to: *mut u8, room: usize) -> usize {
        let mut done = 0;
        loop {
            let (now, later) = self.current.split_at(self.current.len().min(room - done));
            // SAFETY: `done + now.len() <= room`, and `now` is a reference, so it lies elsewhere.
            unsafe { to.add(done).copy_from_nonoverlapping(now.as_ptr(), now.len()) };
            done += now.len();
            self.current = later;
            if done == room {
                break;
            }
            let Some(next) = self.rest.next() else { break };
            self.current = next;
        }
        self.remaining -= done;
        done
    }
}

/// A frame that is being put together from buffers.
#[derive(Default)]
pub(crate) struct Assembly {
    bytes: Vec<u8>,
    spoilt: bool,
    /// How many frames were spoilt.
    pub dropped: u64,
}

impl Assembly {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && !self.spoilt
    }

    /// Appends a copy of a buffer. `None` stands for one that cannot be read, and spoils the frame.
    ///
    /// # Safety
    /// The buffer must be readable.
    pub unsafe fn append(&mut self, buffer: Option<*mut [u8]>) {
        let length = self.bytes.len();
        let Some(buffer) = buffer.filter(|buffer| buffer.len() <= MAX_FRAME_BYTES - length) else {
            self.spoilt = true;
            return;
        };
        self.bytes.reserve(buffer.len());
        // SAFETY: the room was just reserved, and is initialised before the length covers it.
        unsafe {
            self.bytes.as_mut_ptr().add(length).copy_from_nonoverlapping(buffer.cast(), buffer.len());
            self.bytes.set_len(length + buffer.len());
        }
    }

    /// Ends the frame, and delivers it if it is whole. Returns whether it was.
    pub fn finish(&mut self, deliver: impl FnOnce(&[u8])) -> bool {
        let whole = !self.spoilt && self.bytes.len() >= ETHERNET_BYTES;
        if whole {
            deliver(&self.bytes);
        }
        self.dropped += u64::from(!whole);
        self.bytes.clear();
        self.spoilt = false;
        whole
    }
}

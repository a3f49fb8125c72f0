//! Frames through an AF_XDP socket. The kernel is trusted to return only buffers that it was given.

use super::offload::Offload;
use super::ring::Ring;
use super::socket::{Descriptor, Rings, Socket};
use crate::error::SendError;
use crate::prefetch;
use crate::queue::{self, Assembly, Gather, Kind, Queue};
use alloc::sync::Arc;
use alloc::vec::Vec;
use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

/// The most buffers that the kernel takes for one frame.
const MAX_CHAIN: usize = 17;

/// Makes a queue of a bound socket. `chains` says whether a frame may span buffers.
pub fn assemble(socket: Socket, rings: Rings, offload: Offload, chains: bool) -> Queue {
    let (buffers, socket) = (socket.buffers, Arc::new(socket));
    let transmitter = Transmitter {
        ring: rings.transmit,
        completion: rings.completion,
        free: (0..buffers.transmit).map(|buffer| (buffers.receive + buffer) * buffers.bytes).collect(),
        longest_chain: if chains { MAX_CHAIN } else { 1 },
        socket: socket.clone(),
        offload,
    };
    let receiver = Receiver { ring: rings.receive, fill: rings.fill, assembly: Assembly::default(), socket };
    Queue { receiver: queue::Receiver(Kind::Xdp(receiver)), transmitter: queue::Transmitter(Kind::Xdp(transmitter)) }
}

pub struct Receiver {
    ring: Ring<Descriptor>,
    fill: Ring<usize>,
    assembly: Assembly,
    socket: Arc<Socket>,
}

impl Receiver {
    pub fn receive(&mut self, limit: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        let (mut frames, mut taken) = (0, false);
        while frames < limit
            && let Some(descriptor) = self.ring.pop()
        {
            (0..2).filter_map(|ahead| self.ring.peek(ahead)).for_each(|later| prefetch::to_read(self.buffer(&later)));
            let buffer = self.buffer(&descriptor);
            let is_last = descriptor.continues & 1 == 0;
            if is_last && self.assembly.is_empty() {
                // SAFETY: the buffer is mapped, and the kernel leaves it alone until it is submitted again below.
                deliver(unsafe { &*buffer });
                frames += 1;
            } else {
                // SAFETY: the buffer is mapped.
                unsafe { self.assembly.append(Some(buffer)) };
                frames += usize::from(is_last && self.assembly.finish(&mut deliver));
            }
            self.fill.push(descriptor.offset & !(self.socket.buffers.bytes - 1));
            taken = true;
        }
        if taken {
            self.ring.release();
            self.fill.submit();
        }
        if self.fill.needs_wakeup() {
            // If this fails the flag stays set, and the next call tries again.
            _ = net::recv(&self.socket.fd, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        }
        frames
    }

    fn buffer(&self, descriptor: &Descriptor) -> *mut [u8] {
        core::ptr::slice_from_raw_parts_mut(self.socket.memory.at(descriptor.offset), descriptor.length as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.socket.fd.as_fd()
    }

    pub fn dropped(&self) -> u64 {
        self.socket.dropped() + self.assembly.dropped
    }
}

pub struct Transmitter {
    ring: Ring<Descriptor>,
    completion: Ring<usize>,
    /// Offsets of the buffers that the kernel does not hold.
    free: Vec<usize>,
    longest_chain: usize,
    socket: Arc<Socket>,
    offload: Offload,
}

impl Transmitter {
    pub fn send(&mut self, mut frame: Gather) -> Result<(), SendError> {
        let buffer_bytes = self.socket.buffers.bytes;
        let needed = if frame.remaining() <= buffer_bytes { 1 } else { frame.remaining().div_ceil(buffer_bytes) };
        if needed > self.longest_chain {
            return Err(SendError::Invalid);
        }
        if self.free.len() < needed {
            self.flush();
        }
        let kept = self.free.len().checked_sub(needed).ok_or(SendError::Full)?;
        for offset in self.free.drain(kept..) {
            // SAFETY: a free buffer is mapped, and neither the kernel nor the receiver uses it.
            let length = unsafe { frame.copy_to(self.socket.memory.at(offset), buffer_bytes) };
            self.ring.push(Descriptor { offset, length: length as u32, continues: (frame.remaining() > 0).into() });
        }
        Ok(())
    }

    pub fn send_segmented(&mut self, headers: &[u8], payload: &[&[u8]], segment_bytes: u16) -> Result<(), SendError> {
        if !self.flush() {
            return Err(SendError::Full);
        }
        self.offload.send(headers, payload, segment_bytes)
    }

    pub fn flush(&mut self) -> bool {
        let done = self.ring.untaken() == 0 || self.kick();
        while let Some(offset) = self.completion.pop() {
            self.free.push(offset);
        }
        self.completion.release();
        done
    }

    /// Has the kernel send what is in the ring. In copy mode each call sends one batch.
    fn kick(&mut self) -> bool {
        self.ring.submit();
        core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
        while self.ring.needs_wakeup() {
            let before = self.ring.untaken();
            match net::send(&self.socket.fd, &[], SendFlags::DONTWAIT) {
                Ok(_) => break,
                Err(_) if self.ring.untaken() == 0 => break,
                // EBUSY means that the device dropped one frame.
                Err(Errno::AGAIN | Errno::BUSY) if self.ring.untaken() < before => {}
                Err(_) => return false,
            }
        }
        true
    }
}

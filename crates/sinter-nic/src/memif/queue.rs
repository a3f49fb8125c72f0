//! Frames through a memif ring pair.
//!
//! The client moves every ring's head and the server its tail. Towards the server the head publishes frames and the
//! tail returns their slots. Towards the client the head offers empty buffers and the tail publishes frames.

use super::session::{Descriptor, FLAGS, HEAD, Session, TAIL};
use super::view::{Memory, View};
use crate::error::SendError;
use crate::queue::{Assembly, Gather};
use crate::{prefetch, sys};
use alloc::sync::Arc;
use core::mem::MaybeUninit;
use core::sync::atomic::{Ordering, fence};
use rustix::event::epoll;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};

/// In a ring's flags: the receiver is polling and wants no doorbell.
const POLLING: u16 = 1;
/// How many slots ahead buffers are asked for.
const AHEAD: u16 = 4;

/// The fields with our index and the peer's.
fn indices(session: &Session) -> (usize, usize) {
    if session.is_client() { (HEAD, TAIL) } else { (TAIL, HEAD) }
}

#[derive(Default)]
pub struct Reading {
    next: u16,
    is_polling: bool,
}

pub struct Receiver {
    view: View<Reading>,
    /// An epoll set with the current session's doorbell, edge-triggered so that it need not be read.
    doorbells: Arc<OwnedFd>,
    assembly: Assembly,
}

/// How many slots the peer has published. A count that no ring can hold is taken as none.
fn waiting(memory: &Memory, next: u16) -> u16 {
    let ring = &memory.session.inward;
    let count = memory.word(ring, indices(memory.session).1).load(Ordering::Acquire).wrapping_sub(next);
    if count <= ring.slots() { count } else { 0 }
}

impl Receiver {
    pub fn new(view: View<Reading>, doorbells: Arc<OwnedFd>) -> Self {
        Self { view, doorbells, assembly: Assembly::default() }
    }

    pub fn receive(&mut self, limit: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        let Some((memory, state)) = self.view.enter() else { return 0 };
        let ring = &memory.session.inward;
        if !state.is_polling {
            memory.word(ring, FLAGS).store(POLLING, Ordering::Relaxed);
            state.is_polling = true;
        }
        let (first, mut frames) = (state.next, 0);
        let end = first.wrapping_add(waiting(&memory, first));
        let mut fetched = first;
        while frames < limit && state.next != end {
            while fetched != end && fetched.wrapping_sub(state.next) < AHEAD {
                memory.buffer(memory.read(ring, fetched)).into_iter().for_each(prefetch::to_read);
                fetched = fetched.wrapping_add(1);
            }
            let descriptor = memory.read(ring, state.next);
            let buffer = match ring.own_buffer(state.next) {
                Some(own) => {
                    memory.write(ring, state.next, own);
                    let filled = Descriptor { length: descriptor.length, ..own };
                    memory.buffer(filled).filter(|_| filled.length <= own.length)
                }
                None => {
                    // DPDK 22.11 never clears this flag when it uses the slot again.
                    if descriptor.continues != 0 {
                        memory.write(ring, state.next, Descriptor { continues: 0, ..descriptor });
                    }
                    memory.buffer(descriptor)
                }
            };
            state.next = state.next.wrapping_add(1);
            let is_last = descriptor.continues & 1 == 0;
            // A frame is published whole, so one that goes on past the end is spoilt.
            let is_cut = !is_last && state.next == end;
            // SAFETY: the buffer lies in a mapped region.
            unsafe { self.assembly.append(buffer.filter(|_| !is_cut)) };
            frames += usize::from((is_last || is_cut) && self.assembly.finish(&mut deliver));
        }
        if state.next != first {
            let offered = if memory.session.is_client() { ring.slots() } else { 0 };
            memory.word(ring, indices(memory.session).0).store(state.next.wrapping_add(offered), Ordering::Release);
        }
        frames
    }

    pub fn prepare_sleep(&mut self) -> bool {
        // Forget earlier rings. If this fails, the sleep merely ends at once.
        _ = epoll::wait(&*self.doorbells, &mut [MaybeUninit::uninit(); 4], Some(&sys::milliseconds(0)));
        let Some((memory, state)) = self.view.enter() else { return true };
        memory.word(&memory.session.inward, FLAGS).store(0, Ordering::Relaxed);
        state.is_polling = false;
        // Pairs with the fence in `flush`: either we see the frames, or the sender sees the flag.
        fence(Ordering::SeqCst);
        waiting(&memory, state.next) == 0
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.doorbells.as_fd()
    }

    pub fn dropped(&self) -> u64 {
        self.assembly.dropped
    }
}

#[derive(Default)]
pub struct Writing {
    next: u16,
    published: u16,
    /// Where the free slots ended when the peer's index was last read.
    end: u16,
}

pub struct Transmitter(pub View<Writing>);

impl Transmitter {
    pub fn send(&mut self, mut frame: Gather) -> Result<(), SendError> {
        let (memory, state) = self.0.enter().ok_or(SendError::Down)?;
        let ring = &memory.session.outward;
        let mut next = state.next;
        while frame.remaining() > 0 {
            if next == state.end && !find_room(&memory, state, next) {
                // The slots written so far were filled to the brim, so they still show their buffers' lengths.
                publish(&memory, state);
                let fills_ring = next.wrapping_sub(state.next) == ring.slots();
                return Err(if fills_ring { SendError::Invalid } else { SendError::Full });
            }
            let empty = ring.own_buffer(next).unwrap_or_else(|| memory.read(ring, next));
            let buffer = memory.buffer(empty).filter(|buffer| !buffer.is_empty()).ok_or(SendError::Down)?;
            // SAFETY: the buffer lies in a mapped region, and no slice points into one.
            let length = unsafe { frame.copy_to(buffer.cast(), buffer.len()) } as u32;
            memory.write(ring, next, Descriptor { continues: (frame.remaining() > 0).into(), length, ..empty });
            next = next.wrapping_add(1);
        }
        state.next = next;
        if state.end.wrapping_sub(next) > AHEAD {
            let later = next.wrapping_add(AHEAD);
            memory
                .buffer(ring.own_buffer(later).unwrap_or_else(|| memory.read(ring, later)))
                .into_iter()
                .for_each(prefetch::to_write);
        }
        Ok(())
    }

    pub fn flush(&mut self) {
        if let Some((memory, state)) = self.0.enter() {
            publish(&memory, state);
        }
    }
}

/// Reads the peer's index, and says whether the slot `next` is free.
fn find_room(memory: &Memory, state: &mut Writing, next: u16) -> bool {
    let ring = &memory.session.outward;
    let lead = if memory.session.is_client() { ring.slots() } else { 0 };
    let end = memory.word(ring, indices(memory.session).1).load(Ordering::Acquire).wrapping_add(lead);
    let room = end.wrapping_sub(state.next);
    let found = room <= ring.slots() && room > next.wrapping_sub(state.next);
    if found {
        state.end = end;
    }
    found
}

fn publish(memory: &Memory, state: &mut Writing) {
    if state.published == state.next {
        return;
    }
    state.published = state.next;
    let ring = &memory.session.outward;
    memory.word(ring, indices(memory.session).0).store(state.next, Ordering::Release);
    fence(Ordering::SeqCst);
    if memory.word(ring, FLAGS).load(Ordering::Relaxed) & POLLING == 0 {
        // This fails only if the peer has spoilt its own doorbell.
        _ = rustix::io::write(&ring.doorbell, &1_u64.to_ne_bytes());
    }
}

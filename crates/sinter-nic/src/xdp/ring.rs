//! A ring shared with the kernel, with one producer and one consumer.

use crate::area::{Area, Backing, Window};
use core::marker::PhantomData;
use core::sync::atomic::{AtomicU32, Ordering};
use rustix::fd::BorrowedFd;
use rustix::io::Result;
use zerocopy::FromBytes;

/// Where the kernel put a ring's fields: `xdp_ring_offset`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Layout {
    producer: usize,
    consumer: usize,
    entries: usize,
    flags: usize,
}

/// Our end of a ring: either [`Self::push`] and [`Self::submit`], or [`Self::pop`] and [`Self::release`].
pub struct Ring<T> {
    window: Window,
    layout: Layout,
    mask: u32,
    /// Our own index, ahead of the one that the kernel sees.
    next: u32,
    /// The kernel's index when it was last read. Each reading takes its cache line from the core that writes it.
    published: u32,
    entry: PhantomData<T>,
}

impl<T: FromBytes> Ring<T> {
    /// Maps the ring of `entries`, a power of two, that the socket offers at `offset`.
    pub fn map(area: &mut Area, socket: BorrowedFd, offset: u64, layout: Layout, entries: u32) -> Result<Self> {
        let window = area.take(layout.entries + entries as usize * size_of::<T>())?;
        let window = window.filled(Backing::File(socket, offset))?;
        Ok(Self { window, layout, mask: entries - 1, next: 0, published: 0, entry: PhantomData })
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the kernel's offsets name aligned words in the mapping, which lasts as long as `self`.
        unsafe { AtomicU32::from_ptr(self.window.at(offset)) }
    }

    fn slot(&self, index: u32) -> *mut T {
        self.window.at(self.layout.entries + (index & self.mask) as usize * size_of::<T>())
    }

    fn advance(&mut self) -> *mut T {
        let slot = self.slot(self.next);
        self.next = self.next.wrapping_add(1);
        slot
    }

    /// Adds an entry. A ring has a slot for every buffer that can be in it, so there is always room.
    pub fn push(&mut self, entry: T) {
        // SAFETY: the masked slot is in the mapping and aligned, and the kernel is done with it.
        unsafe { self.advance().write(entry) }
    }

    pub fn submit(&self) {
        self.word(self.layout.producer).store(self.next, Ordering::Release);
    }

    /// How many pushed entries the kernel has not taken.
    pub fn untaken(&self) -> u32 {
        self.next.wrapping_sub(self.word(self.layout.consumer).load(Ordering::Acquire))
    }

    pub fn is_empty(&self) -> bool {
        self.word(self.layout.producer).load(Ordering::Acquire) == self.next
    }

    pub fn pop(&mut self) -> Option<T> {
        if self.published == self.next {
            self.published = self.word(self.layout.producer).load(Ordering::Acquire);
        }
        self.peek(0).inspect(|_| _ = self.advance())
    }

    /// What a later [`Self::pop`] will give, if that is known to be there.
    pub fn peek(&self, ahead: u32) -> Option<T> {
        let is_there = ahead < self.published.wrapping_sub(self.next);
        // SAFETY: the masked slot is in the mapping and aligned, and the kernel has published it.
        is_there.then(|| unsafe { self.slot(self.next.wrapping_add(ahead)).read() })
    }

    pub fn release(&self) {
        self.word(self.layout.consumer).store(self.next, Ordering::Release);
    }

    /// Whether the kernel looks at the ring only after a system call.
    pub fn needs_wakeup(&self) -> bool {
        self.word(self.layout.flags).load(Ordering::Relaxed) & 1 != 0
    }
}

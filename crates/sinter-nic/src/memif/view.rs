//! One direction's view of the current session, from whichever address space it is used in.
//!
//! A peer's memory arrives after the address spaces have parted. They share descriptors, so each maps it for itself
//! on first use. A private page, which a fork copies along with the mappings, says which session is mapped here.

use super::session::{DESCRIPTORS, Descriptor, Ring, Session, WINDOW_BYTES};
use crate::area::{Area, Backing, PAGE_BYTES, Window};
use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ptr;
use core::sync::atomic::{AtomicPtr, AtomicU16, Ordering};
use rustix::fd::AsFd;
use rustix::io::Result;

/// A new session, or `None` for the end of the last.
type News = Option<Arc<Session>>;

/// Carries the latest news from the control side to a view, without a lock.
#[derive(Default)]
pub struct Mailbox(AtomicPtr<News>);

impl Mailbox {
    pub fn post(&self, news: News) {
        self.exchange(Box::into_raw(Box::new(news)));
    }

    fn collect(&self) -> Option<News> {
        if self.0.load(Ordering::Relaxed).is_null() { None } else { self.exchange(ptr::null_mut()) }
    }

    fn exchange(&self, new: *mut News) -> Option<News> {
        let old = self.0.swap(new, Ordering::AcqRel);
        // SAFETY: only `post` stores a pointer, which is a box, and the swap made this call its one owner.
        (!old.is_null()).then(|| *unsafe { Box::from_raw(old) })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.collect();
    }
}

/// A session and a window to map it in. `S` is the direction's state, which starts afresh with each session.
pub struct View<S> {
    pub mailbox: Arc<Mailbox>,
    session: News,
    /// Counts the news.
    generation: u64,
    /// Holds the generation that `window` shows in this address space.
    mark: Window,
    window: Window,
    state: S,
}

impl<S: Default> View<S> {
    pub fn new(area: &mut Area) -> Result<Self> {
        let (mark, window) = (area.take(PAGE_BYTES)?.filled(Backing::Private)?, area.take(WINDOW_BYTES)?);
        Ok(Self { mailbox: Arc::default(), session: None, generation: 0, mark, window, state: S::default() })
    }

    /// The session's memory, or `None` if there is no peer or its memory cannot be mapped.
    #[inline]
    pub fn enter(&mut self) -> Option<(Memory<'_>, &mut S)> {
        if let Some(news) = self.mailbox.collect() {
            (self.session, self.state) = (news, S::default());
            self.generation += 1;
        }
        // SAFETY: the page is mapped for as long as `self` lives, and only this view uses it.
        if unsafe { self.mark.at::<u64>(0).read_volatile() } != self.generation {
            self.remap().ok()?;
        }
        Some((Memory { session: self.session.as_deref()?, window: &self.window }, &mut self.state))
    }

    #[cold]
    fn remap(&mut self) -> Result<()> {
        self.window.clear();
        for region in self.session.iter().flat_map(|session| &session.regions) {
            self.window.map(region.start, region.bytes, Backing::File(region.file.as_fd(), 0))?;
        }
        // SAFETY: the page is mapped for as long as `self` lives, and only this view uses it.
        unsafe { self.mark.at::<u64>(0).write_volatile(self.generation) };
        Ok(())
    }
}

/// A session that is mapped here. The peer may change any byte at any time, so each reading is checked anew, and
/// the only references into it are atomic. The rings passed in are the session's.
pub struct Memory<'a> {
    pub session: &'a Session,
    window: &'a Window,
}

impl Memory<'_> {
    /// A ring's flags, head or tail.
    pub fn word(&self, ring: &Ring, field: usize) -> &AtomicU16 {
        // SAFETY: the ring was checked to be aligned and inside a region, which is mapped and cannot shrink.
        unsafe { AtomicU16::from_ptr(self.window.at(ring.start + field)) }
    }

    fn slot(&self, ring: &Ring, index: u16) -> *mut Descriptor {
        self.window.at(ring.start + DESCRIPTORS + ring.slot(index) * size_of::<Descriptor>())
    }

    pub fn read(&self, ring: &Ring, index: u16) -> Descriptor {
        // SAFETY: as in `word`; the index is masked, and any bytes make a descriptor.
        unsafe { self.slot(ring, index).read_volatile() }
    }

    pub fn write(&self, ring: &Ring, index: u16, descriptor: Descriptor) {
        // SAFETY: as in `word`; the index is masked.
        unsafe { self.slot(ring, index).write_volatile(descriptor) }
    }

    /// The bytes that a descriptor names, if they lie in a region.
    pub fn buffer(&self, descriptor: Descriptor) -> Option<*mut [u8]> {
        let region = self.session.regions.get(usize::from(descriptor.region))?;
        let (offset, length) = (descriptor.offset as usize, descriptor.length as usize);
        (offset + length <= region.bytes)
            .then(|| ptr::slice_from_raw_parts_mut(self.window.at(region.start + offset), length))
    }
}

//! The address range that holds all of a link's mappings.

use crate::error::{Error, Step};
use crate::sys;
use core::ptr;
use linux_raw_sys::general::{__NR_mprotect, __NR_pkey_mprotect};
use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

pub(crate) const PAGE_BYTES: usize = 4096;

/// Reserved addresses for one link. They stay reserved when the link is dropped.
#[derive(Debug)]
pub struct Area {
    start: usize,
    bytes: usize,
    key: Option<u32>,
}

impl Area {
    /// The length of an area. Most of it is room for a memif client's regions, and is never backed by memory.
    pub const BYTES: usize = 128 << 20;

    /// Reserves [`Self::BYTES`] at `start`, where nothing may be mapped yet, or anywhere if that is `None`.
    /// All that the link maps there gets the protection key `key`.
    pub fn reserve(start: Option<usize>, key: Option<u32>) -> Result<Self, Error> {
        let place = if start.is_some() { MapFlags::FIXED_NOREPLACE } else { MapFlags::empty() };
        let hint = ptr::without_provenance_mut(start.unwrap_or(0));
        // SAFETY: without MAP_FIXED no mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(hint, Self::BYTES, ProtFlags::empty(), MapFlags::PRIVATE | place) };
        let start = start.step("reserve addresses for the link")?.expose_provenance();
        Ok(Self { start, bytes: Self::BYTES, key })
    }

    /// Like [`Self::reserve`], for addresses that the caller has reserved already.
    ///
    /// # Safety
    /// Nothing else may ever use or remap the [`Self::BYTES`] at `start`, in this address space or its forks.
    pub unsafe fn from_reserved(start: usize, key: Option<u32>) -> Self {
        Self { start, bytes: Self::BYTES, key }
    }

    /// Splits off the first `bytes`, rounded up to pages.
    pub(crate) fn take(&mut self, bytes: usize) -> Result<Window, Errno> {
        let bytes = bytes.next_multiple_of(PAGE_BYTES);
        self.bytes = self.bytes.checked_sub(bytes).ok_or(Errno::NOMEM)?;
        self.start += bytes;
        Ok(Window { start: self.start - bytes, bytes, key: self.key })
    }
}

/// What a mapping shows.
pub(crate) enum Backing<'a> {
    /// Fresh memory that forks share.
    Shared,
    /// Fresh memory that forks copy.
    Private,
    /// A file, from an offset.
    File(BorrowedFd<'a>, u64),
}

/// A part of an area with one owner. Dropping it unmaps its contents in this address space.
pub(crate) struct Window {
    start: usize,
    bytes: usize,
    key: Option<u32>,
}

impl Window {
    /// The address at `offset`.
    pub fn at<T>(&self, offset: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    /// Maps `bytes` at `offset`. They are never accessible under another key than the area's.
    pub fn map(&mut self, offset: usize, bytes: usize, backing: Backing) -> Result<(), Errno> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            return Err(Errno::NOMEM);
        }
        let (at, closed, open) = (self.at(offset), ProtFlags::empty(), ProtFlags::READ | ProtFlags::WRITE);
        let protect = if self.key.is_some() { __NR_pkey_mprotect } else { __NR_mprotect };
        // SAFETY: the range lies in this window, which nobody else uses, and references into it borrow `self`.
        unsafe {
            match backing {
                Backing::Shared => mm::mmap_anonymous(at, bytes, closed, MapFlags::FIXED | MapFlags::SHARED),
                Backing::Private => mm::mmap_anonymous(at, bytes, closed, MapFlags::FIXED | MapFlags::PRIVATE),
                Backing::File(fd, from) => mm::mmap(at, bytes, closed, MapFlags::FIXED | MapFlags::SHARED, fd, from),
            }?;
            sys::syscall(protect, [at.addr(), bytes, open.bits() as usize, self.key.unwrap_or(0) as usize, 0]).map(drop)
        }
    }

    /// Maps the whole window.
    pub fn filled(mut self, backing: Backing) -> Result<Self, Errno> {
        self.map(0, self.bytes, backing).map(|()| self)
    }

    /// Unmaps the contents and keeps the addresses. If the kernel has no memory for that, they stay mapped.
    pub fn clear(&mut self) {
        let flags = MapFlags::FIXED | MapFlags::PRIVATE;
        // SAFETY: nobody else uses this window, and references into it borrow `self`.
        _ = unsafe { mm::mmap_anonymous(self.at(0), self.bytes, ProtFlags::empty(), flags) };
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.clear();
    }
}

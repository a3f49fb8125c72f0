//! Files that another monitor maps too.
//!
//! Each has a slot in the arena, at one address in all spaces. A space maps the file there when it first uses it, and a
//! table that is private to the space says which file each slot has. So no space has to be told of a new file, or of one
//! that is gone. The peer may write at any time, so the memory is reached only by atomics and by copies.
//!
//! `SLOTS` is taken with any lock held, and only the heap's comes after it.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::general::{
    F_SEAL_EXEC, F_SEAL_GROW, F_SEAL_SEAL, F_SEAL_SHRINK, MADV_DONTDUMP, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE,
    MAP_PRIVATE, MAP_SHARED, MFD_ALLOW_SEALING, PROT_NONE, PROT_READ, PROT_WRITE, TMPFS_MAGIC,
};

use crate::errno::{EFAULT, EINVAL, ENOMEM, Result};
use crate::guest::Span;
use crate::keys::Key;
use crate::raw::call;
use crate::sys::file::{self, Control};
use crate::sys::io;
use crate::{HostFd, Lock, PAGE_SIZE, arena, guest, window};

/// The size of the largest file.
pub const SLOT_BYTES: usize = (8 << 20) + PAGE_SIZE;
const SLOT_COUNT: usize = 4096;
/// The table comes first in the area.
const TABLE_BYTES: usize = SLOT_COUNT * size_of::<AtomicU64>();
pub(crate) const AREA_BYTES: usize = TABLE_BYTES + SLOT_COUNT * SLOT_BYTES;
/// With these, and no other that forbids anything, no access to a mapping can fault.
const SEALS: u32 = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

struct Slots {
    free: Vec<usize>,
    used: usize,
    /// The last that a file was given. None has 0.
    serial: u64,
}

static SLOTS: Lock<Slots> = Lock::new(Slots { free: Vec::new(), used: 0, serial: 0 });

/// Each slot's file, for [`map_all`]: its serial number or 0, and its descriptor above its size.
static FILES: [[AtomicU64; 2]; SLOT_COUNT] = [const { [AtomicU64::new(0), AtomicU64::new(0)] }; SLOT_COUNT];

fn address_of(slot: usize) -> usize {
    arena::shared().start + TABLE_BYTES + slot * SLOT_BYTES
}

/// The serial number of the file that the calling space has in a slot.
///
/// # Safety
/// The slot must have been given out.
#[inline]
unsafe fn mapped(slot: usize) -> &'static AtomicU64 {
    // SAFETY: a slot was given out, so the area exists and `prepare` has mapped the table for good. The slot is less
    // than the table's length. The table starts as zeroes, and is only ever used as these atomics.
    unsafe { &*(arena::shared().start as *const AtomicU64).add(slot) }
}

/// A new mapping has key 0, which all guests can read. So it gets its protection only together with its key.
///
/// # Safety
/// The slot must have been given out, `bytes` must fit in it, and no thread of the calling space may be using a view of it.
unsafe fn map(slot: usize, descriptor: i32, bytes: usize) -> Result<()> {
    let address = address_of(slot);
    // SAFETY: the range lies in the slot, which holds no Rust value, and the caller promises that it is not in use.
    unsafe {
        call!(__NR_mmap, address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, descriptor, 0)?;
        call!(__NR_madvise, address, bytes, MADV_DONTDUMP)?;
        Key::MONITOR.protect(address, bytes, PROT_READ | PROT_WRITE).map(drop)
    }
}

/// # Safety
/// As for [`map`].
unsafe fn unmap(slot: usize) {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    // SAFETY: as in `map`. The slot stays reserved, and if the call fails it keeps a mapping that is not used.
    unsafe {
        let _ = call!(__NR_mmap, address_of(slot), SLOT_BYTES, PROT_NONE, flags, -1isize, 0);
        mapped(slot).store(0, Relaxed);
    }
}

/// Maps every file in the replacement of a killed space, whose workers go on with whatever views they had. It takes no
/// lock. False if the host has refused.
///
/// # Safety
/// The calling process must have one thread, which has yet to go on.
pub(crate) unsafe fn map_all() -> bool {
    FILES.iter().enumerate().all(|(slot, [serial, file])| {
        let (before, file) = (serial.load(SeqCst), file.load(SeqCst));
        // SAFETY: a slot with a serial number has been given out, for a file that fits, and no thread uses a view yet.
        before == 0
            || unsafe {
                let is_mapped = map(slot, (file >> 32) as i32, file as u32 as usize).is_ok();
                mapped(slot).store(before, Relaxed);
                // A living space may have dropped the file meanwhile, so that its number is another's. Nobody has a view then.
                let is_dropped = serial.load(SeqCst) != before;
                is_dropped.then(|| unmap(slot));
                is_mapped || is_dropped
            }
    })
}

/// Makes the table writable, if the arena has the area.
///
/// # Safety
/// The arena must be reserved, and not yet in use.
pub(crate) unsafe fn prepare() -> Result<()> {
    let area = arena::shared();
    // SAFETY: the table's pages are the area's first, and by the caller's promises they are reserved and unused.
    unsafe { call!(__NR_mprotect, area.start, TABLE_BYTES.min(area.len()), PROT_READ | PROT_WRITE) }.map(drop)
}

/// Whether the arena has room for such files. It has none where addresses or committed memory are limited.
pub fn is_available() -> bool {
    !arena::shared().is_empty()
}

/// A sealed file in memory, with its slot.
pub struct SharedFile {
    file: Arc<HostFd>,
    bytes: usize,
    slot: usize,
    serial: u64,
}

impl SharedFile {
    /// A new one, of zeroes.
    pub fn create(bytes: usize) -> Result<Self> {
        let file = file::create_in_memory(c"sinter-channel", MFD_ALLOW_SEALING)?;
        file::truncate(&file, bytes as i64)?;
        file::control(&file, Control::AddSeals, SEALS as usize)?;
        Self::adopt(file, bytes)
    }

    /// One that a peer has sent, which may be any file at all.
    pub fn adopt(file: HostFd, bytes: usize) -> Result<Self> {
        const SIZE: usize = core::mem::offset_of!(linux_raw_sys::general::stat, st_size) / 8;
        let is_sound = file::control(&file, Control::GetSeals, 0)? as u32 & !F_SEAL_EXEC == SEALS
            && file::file_system(&file)?[0] == u64::from(TMPFS_MAGIC)
            && file::stat(&file)?[SIZE] == bytes as u64;
        if !is_sound || !(PAGE_SIZE..=SLOT_BYTES).contains(&bytes) {
            return Err(EINVAL.because("the file is not sealed memory of the right size"));
        }
        let mut slots = SLOTS.lock();
        let slot = match slots.free.pop() {
            Some(slot) => slot,
            None if is_available() && slots.used < SLOT_COUNT => (slots.used, slots.used += 1).0,
            None => return Err(ENOMEM.because("the pod has as many channels as it can map")),
        };
        slots.serial += 1;
        let mut this = Self { file: Arc::new(file), bytes, slot, serial: slots.serial };
        drop(slots);
        // A file that is open only for reading, for one, cannot be mapped.
        this.view()?;
        FILES[slot][1].store((this.file.number() as u64) << 32 | bytes as u64, SeqCst);
        FILES[slot][0].store(this.serial, SeqCst);
        Ok(this)
    }

    /// The descriptor.
    pub fn descriptor(&self) -> &Arc<HostFd> {
        &self.file
    }

    #[inline]
    fn mapped(&self) -> &AtomicU64 {
        // SAFETY: its slot has been given out.
        unsafe { mapped(self.slot) }
    }

    /// Its memory in the calling space. Keep the file under a [`Lock`], so that the thread stays in that space.
    #[inline]
    pub fn view(&mut self) -> Result<View<'_>> {
        while self.mapped().load(Relaxed) != self.serial {
            self.map()?;
        }
        Ok(View { address: address_of(self.slot), bytes: self.bytes, file: PhantomData })
    }

    #[cold]
    fn map(&mut self) -> Result<()> {
        // If the space is killed on the way, the worker goes on in another, whose table lacks this mark.
        let mark = !self.serial;
        self.mapped().store(mark, Relaxed);
        // SAFETY: the slot is this file's, which fits in it, and `&mut self` shows that no view exists.
        unsafe { map(self.slot, self.file.number(), self.bytes) }
            .inspect_err(|_| self.mapped().store(mark, Relaxed))?;
        let _ = self.mapped().compare_exchange(mark, self.serial, Relaxed, Relaxed);
        Ok(())
    }

    /// Frees the calling space's mapping and its page tables, until the next view.
    pub fn unmap(&mut self) {
        if self.mapped().load(Relaxed) != 0 {
            // SAFETY: as in `map`.
            unsafe { unmap(self.slot) };
        }
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        FILES[self.slot][0].store(0, SeqCst);
        self.unmap();
        SLOTS.lock().free.push(self.slot);
    }
}

/// The memory of a [`SharedFile`]. It cannot leave its thread.
pub struct View<'a> {
    address: usize,
    bytes: usize,
    file: PhantomData<*mut &'a mut SharedFile>,
}

impl View<'_> {
    /// The first page.
    #[inline]
    pub fn page(&self) -> &[AtomicU64; PAGE_SIZE / 8] {
        // SAFETY: the page is mapped while the file is borrowed, its seals keep it from faulting, and any bits are valid.
        unsafe { &*(self.address as *const _) }
    }

    #[inline]
    fn at(&self, offset: usize, length: usize) -> Result<usize> {
        offset.checked_add(length).filter(|&end| end <= self.bytes).map(|_| self.address + offset).ok_or(EFAULT)
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the destination lies in the file, which is not Rust's, and the source is a slice.
        unsafe { guest::copy(self.at(offset, bytes.len())?, bytes.as_ptr() as usize, bytes.len()) }
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, room: &mut [u8]) -> Result<()> {
        // SAFETY: the destination is an exclusive slice, and the source lies in the file.
        unsafe { guest::copy(room.as_mut_ptr() as usize, self.at(offset, room.len())?, room.len()) }
    }

    /// Reads bytes in from a host file, and returns how many.
    pub fn write_from_file(&self, offset: usize, length: usize, file: &HostFd, at: io::At) -> Result<usize> {
        // SAFETY: the span lies in the file, which is not Rust's.
        unsafe { io::read_spans(file, &[Span { address: self.at(offset, length)?, length }], at) }
    }

    /// Copies bytes in from the running guest.
    #[inline]
    pub fn write_from_guest(&self, offset: usize, address: usize, length: usize) -> Result<()> {
        window::check(address, length)?;
        // SAFETY: the destination lies in the file and the source outside the window, so neither is Rust's.
        unsafe { guest::copy(self.at(offset, length)?, address, length) }
    }

    /// Copies bytes out to the running guest.
    #[inline]
    pub fn read_to_guest(&self, offset: usize, address: usize, length: usize) -> Result<()> {
        window::check(address, length)?;
        // SAFETY: the destination lies outside the window and the source in the file, so neither is Rust's.
        unsafe { guest::copy(address, self.at(offset, length)?, length) }
    }
}

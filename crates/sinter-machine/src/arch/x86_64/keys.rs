//! Protection keys.
//!
//! Key 0 is read-only for guests, key 1 is the monitor's, and the other fourteen go to guests. In the monitor a worker
//! holds keys 0 and 1 and the running guest's.

use core::arch::asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{MADV_DONTNEED, PROT_READ, PROT_WRITE};

use crate::errno::{ENOSPC, Result};
use crate::raw::call;
use crate::worker::{self, Worker};
use crate::{arena, boot, fiber, strict, trap};

const MONITOR_KEY: u32 = 1;
/// Every key denied but 0 and 1.
pub(crate) const MONITOR_ONLY: u32 = 0x5555_5550;

/// How many guests one space holds.
pub const GUEST_KEYS: usize = 14;

/// A guest's key. Without protection keys it only tells the guests of a space apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub(crate) u8);

impl Key {
    /// Gives access to no guest.
    pub const NONE: Self = Self(0);
    /// For guest pages that only the monitor may touch for the moment.
    pub const MONITOR: Self = Self(MONITOR_KEY as u8);
    /// Under strict isolation no thread holds this key, so its pages can only be executed.
    pub const NOBODY: Self = Self(15);

    /// The key for a space's `index`th guest, if there are that many.
    pub fn for_guest(index: usize) -> Option<Self> {
        (index < GUEST_KEYS - usize::from(strict::is_enabled())).then_some(Self(index as u8 + 2))
    }

    /// The inverse of [`Key::for_guest`].
    pub fn index(self) -> usize {
        usize::from(self.0).saturating_sub(2)
    }

    /// Sets the protection of pages, and gives them this key if keys are in use. Otherwise it makes no call of the keys',
    /// which some containers' seccomp profiles refuse.
    ///
    /// # Safety
    /// Rust must make no access to the pages that this forbids.
    pub(crate) unsafe fn protect(self, start: usize, length: usize, protection: u32) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe {
            if are_enabled() {
                call!(__NR_pkey_mprotect, start, length, protection, self.0 as usize)
            } else {
                call!(__NR_mprotect, start, length, protection)
            }
        }
    }

    /// Readies the key for a new guest of the calling space: its gate slots are wiped and given the key.
    pub fn prepare(self) -> Result<()> {
        let slots = arena::slots(self);
        // SAFETY: the pages must hold no Rust value, for they are wiped and put under another key. They are the gate's
        // slots, which only assembly uses. A guest that still had the key would lose only its own registers.
        unsafe {
            call!(__NR_madvise, slots.start, slots.len(), MADV_DONTNEED)?;
            self.protect(slots.start, slots.len(), PROT_READ | PROT_WRITE).map(drop)
        }
    }

    /// Makes this the key of the running fiber, for its guest copies, host calls and guest code.
    pub fn adopt(self) {
        fiber::set_key(self);
        self.load(worker::current());
    }

    #[inline]
    pub(crate) fn load(self, worker: &Worker) {
        if worker.key.load(Relaxed) == self.0 {
            return;
        }
        worker.key.store(self.0, Relaxed);
        let monitor = MONITOR_ONLY & !(3 << (2 * self.0));
        worker.monitor_rights.store(monitor, Relaxed);
        worker.guest_rights.store(monitor | 0b0110, Relaxed);
        load_monitor_rights(worker);
    }
}

#[inline]
pub(crate) fn load_monitor_rights(worker: &Worker) {
    if worker.keyed.load(Relaxed) != 0 {
        // SAFETY: the CPU must have keys, and the rights must cover all of Rust's memory. `keyed` is set only after the
        // kernel has granted keys, and every value of `monitor_rights` includes keys 0 and 1.
        unsafe {
            asm!(strict::monitor_only!("wrpkru"), in_guest = const offset_of!(Worker, in_guest),
                in("eax") worker.monitor_rights.load(Relaxed), in("ecx") 0, in("edx") 0);
        }
    }
}

/// Whether guests are kept apart by keys.
pub fn are_enabled() -> bool {
    worker::current().keyed.load(Relaxed) != 0
}

/// The key for a mapping of the monitor's, if guests are kept apart by keys.
pub fn monitor_key() -> Option<u32> {
    are_enabled().then_some(MONITOR_KEY)
}

/// Takes all keys and puts the monitor's memory under its own. It fails once a second worker has started.
pub fn enable() -> core::result::Result<(), &'static str> {
    worker::check_alone().map_err(|_| "keys cannot be enabled once a second worker has started")?;
    if crate::sys::process::kernel_version() < (6, 12) {
        return Err("protection keys need Linux 6.12, for signals onto a stack that a guest cannot reach");
    }
    take_keys().map_err(|_| "this CPU or kernel has no protection keys")
}

fn take_keys() -> Result<()> {
    for expected in 1..16 {
        // SAFETY: the call must take no access to Rust's memory away. The new key has full rights, and no page yet.
        if unsafe { call!(__NR_pkey_alloc, 0, 0) }? != expected {
            return Err(ENOSPC);
        }
    }
    let worker = worker::current();
    worker.keyed.store(1, Relaxed);
    load_monitor_rights(worker);
    trap::install()?;
    for range in [boot::data(), arena::heap()] {
        // SAFETY: every worker must go on being able to read and write the memory. The protection stays, and the only
        // worker holds the key in the monitor and in its signal handler. Later workers inherit that.
        unsafe { call!(__NR_pkey_mprotect, range.start, range.len(), PROT_READ | PROT_WRITE, MONITOR_KEY) }?;
    }
    Ok(())
}

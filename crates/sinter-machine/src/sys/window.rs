//! The one address range that holds all of the monitor's memory, the same in every space.

use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::errno::{EFAULT, Result};

/// The end of the addresses that guests may use.
pub const USER_END: usize = 0x7fff_ffff_f000;

static START: AtomicUsize = AtomicUsize::new(0);
static END: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn set(window: Range<usize>) {
    START.store(window.start, Relaxed);
    END.store(window.end, Relaxed);
}

/// The window.
#[inline]
pub fn get() -> Range<usize> {
    START.load(Relaxed)..END.load(Relaxed)
}

/// Checks that a guest's range lies in user space and outside the window. Protection keys check the rest.
#[inline]
pub fn check(address: usize, length: usize) -> Result<()> {
    let window = get();
    match address.checked_add(length) {
        Some(end) if end <= window.start || (address >= window.end && end <= USER_END) => Ok(()),
        _ => {
            core::hint::cold_path();
            Err(EFAULT)
        }
    }
}

//! The stacks of monitor code, and the check that stands in for their guard pages.
//!
//! A fiber's stack lies in the shared heap, since it may be resumed in any space, while a guard page is a property of
//! one address space. `mprotect` would cost two mappings for each thread in each space that runs it: fork would copy
//! them all, and 30,000 threads would pass `vm.max_map_count`. `MADV_GUARD_INSTALL` needs Linux 6.15 for shared memory,
//! and makes fork copy the page tables of the whole heap.
//!
//! So the lowest [`RED_ZONE_BYTES`] of each stack are a red zone, and whoever takes a lock, allocates, frees or switches
//! fibers there ends the pod with a message, before anything is overwritten. A chain of calls that crossed the whole
//! zone with no such step would not be caught, so code that recurses must have one in its cycle, or a small fixed depth.

use alloc::alloc::{Layout, alloc, dealloc};
use core::arch::asm;
use core::mem::offset_of;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use crate::PAGE_SIZE;
use crate::errno::{ENOMEM, Result};
use crate::worker::{self, Worker};

/// Only touched pages cost memory.
const STACK_BYTES: usize = 128 << 10;
const RED_ZONE_BYTES: usize = 64 << 10;
const LAYOUT: Layout = match Layout::from_size_align(STACK_BYTES, PAGE_SIZE) {
    Ok(layout) => layout,
    Err(_) => panic!("the stack's layout is valid"),
};

/// A fiber's stack.
pub(crate) struct Stack(NonNull<u8>);

impl Stack {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: the layout must not be empty, and it is a constant that is not.
        NonNull::new(unsafe { alloc(LAYOUT) }).map(Self).ok_or(ENOMEM)
    }

    /// Its lowest address.
    #[inline]
    pub(crate) fn bottom(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// Where to start. Different offsets keep the hot tops of the stacks from sharing cache sets.
    pub(crate) fn top(&self) -> usize {
        self.bottom() + STACK_BYTES - 16 - (self.bottom() / STACK_BYTES % 16) * 128
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the block must come from `alloc` with this layout, and be out of use. `new` made it so, and the fiber
        // that owns a stack drops it only while it is suspended.
        unsafe { dealloc(self.0.as_ptr(), LAYOUT) };
    }
}

/// Ends the pod if the caller is in the red zone of its worker's present stack. Unit tests run without a worker.
#[inline(always)]
pub(crate) fn check() {
    if cfg!(freestanding) {
        let room: usize;
        // SAFETY: GS must point at the calling thread's block, which every worker has ensured before it runs other code.
        // The code only reads, and changes no register but its output.
        unsafe {
            asm!("mov {room}, rsp", "sub {room}, gs:[{bottom}]", room = out(reg) room,
                bottom = const offset_of!(Worker, stack_bottom), options(nostack, readonly));
        }
        if room < RED_ZONE_BYTES {
            overflow();
        }
    }
}

#[cold]
#[inline(never)]
fn overflow() -> ! {
    // The message needs the heap, and the red zone has room for that.
    worker::current().stack_bottom.store(0, Relaxed);
    panic!("a stack has overflowed")
}

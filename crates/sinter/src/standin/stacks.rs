//! Stacks for child stand-ins, shared by all that descend from one root.
//!
//! No lock is taken, since any stand-in may be killed at any time. Linux itself frees a stack when its process ends,
//! by clearing the word that `CLONE_CHILD_CLEARTID` names.

use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use rustix::io::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Several times what a debug build uses. Only pages that are touched take memory.
const STACK_BYTES: usize = 32 * 1024;
const STACKS: usize = 63;
/// The stacks come first and the [`Block`] last, so that no overflow reaches it.
const MAPPING_BYTES: usize = (STACKS + 1) * STACK_BYTES;

struct Block {
    next: AtomicPtr<Block>,
    taken: [AtomicU32; STACKS],
}

static FIRST: AtomicPtr<Block> = AtomicPtr::new(ptr::null_mut());

/// A stack that is its holder's until `taken` is cleared.
pub struct Stack {
    pub top: *mut u8,
    pub taken: &'static AtomicU32,
}

/// Takes a free stack, or maps more.
pub fn take() -> Result<Stack> {
    let mut link = &FIRST;
    loop {
        let address = follow(link)?;
        // SAFETY: a linked block is zeroed memory that is never unmapped, and holds only atomics.
        let block = unsafe { &*address };
        for (index, taken) in block.taken.iter().enumerate() {
            if taken.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok() {
                return Ok(Stack { top: address.cast::<u8>().wrapping_sub(index * STACK_BYTES), taken });
            }
        }
        link = &block.next;
    }
}

/// The block that `link` leads to, which is mapped now if there is none.
fn follow(link: &AtomicPtr<Block>) -> Result<*mut Block> {
    let present = link.load(Ordering::Acquire);
    if !present.is_null() {
        return Ok(present);
    }
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let mapping = unsafe { mmap_anonymous(ptr::null_mut(), MAPPING_BYTES, ProtFlags::READ | ProtFlags::WRITE, flags) }?;
    let fresh = mapping.wrapping_byte_add(STACKS * STACK_BYTES).cast();
    match link.compare_exchange(present, fresh, Ordering::AcqRel, Ordering::Acquire) {
        Ok(_) => Ok(fresh),
        // SAFETY: another stand-in was first, so nothing has seen this mapping.
        Err(theirs) => unsafe { munmap(mapping, MAPPING_BYTES) }.map(|()| theirs),
    }
}

//! Stacks for child stand-ins, shared by all that descend from one root.
//!
//! No lock is taken, since any stand-in may be killed at any time. Linux itself frees a stack when its process ends,
//! by clearing the word that `CLONE_CHILD_CLEARTID` names.

use std::ptr;
use std::slice::from_raw_parts_mut;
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
    /// What the last user of each stack has left mapped at its exec. Its first word is its size.
    scratch: [AtomicPtr<usize>; STACKS],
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
                let left = block.scratch.get(index).map(|left| left.swap(ptr::null_mut(), Ordering::Acquire));
                if let Some(left) = left.filter(|left| !left.is_null()) {
                    // SAFETY: `scratch` has mapped it with this size, for a process that has left this memory.
                    let _ = unsafe { munmap(left.cast(), left.read()) };
                }
                return Ok(Stack { top: address.cast::<u8>().wrapping_sub(index * STACK_BYTES), taken });
            }
        }
        link = &block.next;
    }
}

/// Zeroed room for `count` words, as many integers, and `length` bytes. It lasts until the caller ends or executes a
/// program, and a caller may ask only once.
pub fn scratch(count: usize, length: usize) -> Result<(&'static mut [usize], &'static mut [i32], &'static mut [u8])> {
    let (bytes, flags) = (size_of::<usize>() + count * 12 + length, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the address, so nothing is replaced. The parts lie in the mapping one after the other,
    // each aligned, and nothing else refers to them. A linked block is never unmapped.
    unsafe {
        let start = mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, flags)?.cast::<usize>();
        start.write(bytes);
        let first = FIRST.load(Ordering::Acquire).as_ref();
        for block in std::iter::successors(first, |block| block.next.load(Ordering::Acquire).as_ref()) {
            let below = ptr::from_ref(block).addr().wrapping_sub((&raw const start).addr());
            block.scratch.get(below / STACK_BYTES).inspect(|own| own.store(start, Ordering::Release));
        }
        let (words, integers) = (start.add(1), start.add(1 + count).cast::<i32>());
        let rest = from_raw_parts_mut(integers.add(count).cast(), length);
        Ok((from_raw_parts_mut(words, count), from_raw_parts_mut(integers, count), rest))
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

//! Fibers: stacks of monitor code that workers switch between.
//!
//! A [`Fiber`] value is the right to resume a suspended fiber, so none can run twice at once. Stacks are in the shared
//! arena: a fiber may be resumed by any worker of any space.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::TypeId;
use core::arch::{asm, naked_asm};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::errno::Result;
use crate::keys::Key;
pub use crate::parking::Parking;
use crate::spawn::SIGNAL_STACK_BYTES;
use crate::stack::{self, Stack};
use crate::{context, worker};

/// What a fiber carries with it.
pub trait Payload: Send + Sync + 'static {
    /// While this is set, a host call that sleeps on the fiber's behalf ends early.
    fn interrupt_flag(&self) -> &AtomicBool;
}

/// A fiber's code. It is given what [`switch`] would return, and returns what to switch to at its end.
type Body<T> = Box<dyn FnOnce(Option<Fiber<T>>) -> Option<Fiber<T>> + Send>;

/// The part of a header that does not depend on the payload's type.
struct Common {
    stack_pointer: usize,
    key: Option<Key>,
    finished: bool,
    interrupt_flag: *const AtomicBool,
    payload_type: TypeId,
    stack: Stack,
}

#[repr(C)]
struct Header<T: Payload> {
    common: Common,
    payload: Arc<T>,
    body: Option<Body<T>>,
}

/// A suspended fiber. Dropping one that has not finished leaks what its stack owns.
pub struct Fiber<T: Payload>(NonNull<Header<T>>);

// SAFETY: all that the fiber owns must bear a move to another thread. The payload and the body are `Send`. What the body
// later puts on the stack moves as a whole and is used by one thread at a time, and the monitor has no thread-local
// storage for it to point into. A context is unloaded at each switch.
unsafe impl<T: Payload> Send for Fiber<T> {}

impl<T: Payload> Fiber<T> {
    /// A fiber that will run `body` when it is first resumed.
    pub fn new(payload: Arc<T>, body: Body<T>) -> Result<Self> {
        let stack = Stack::new()?;
        let stack_pointer = stack.top();
        // SAFETY: the word must be aligned and this call's to write. It is the top of the new stack, which nothing else
        // knows. `switch` pops it as the place to go on.
        unsafe { (stack_pointer as *mut usize).write(trampoline::<T> as *const () as usize) };
        let (interrupt_flag, payload_type) = (core::ptr::from_ref(payload.interrupt_flag()), TypeId::of::<T>());
        let common = Common { stack_pointer, key: None, finished: false, interrupt_flag, payload_type, stack };
        Ok(Self(NonNull::from(Box::leak(Box::new(Header { common, payload, body: Some(body) })))))
    }

    /// What the fiber carries.
    #[inline]
    pub fn payload(&self) -> &Arc<T> {
        // SAFETY: the payload must stay alive and unchanged for the borrow. This handle owns the header, and nothing
        // writes the field after `new`.
        unsafe { &(*self.0.as_ptr()).payload }
    }

    #[inline]
    pub(crate) fn into_address(self) -> usize {
        ManuallyDrop::new(self).0.as_ptr() as usize
    }

    /// # Safety
    /// `address` must be 0, or the header of a suspended fiber of this type to which no other handle exists.
    #[inline]
    pub(crate) unsafe fn from_address(address: usize) -> Option<Self> {
        NonNull::new(address as *mut Header<T>).map(Self)
    }
}

impl<T: Payload> Drop for Fiber<T> {
    fn drop(&mut self) {
        // SAFETY: the header must come from a box, have no other owner, and nothing may run on its stack. `new` boxed it,
        // and a handle exists only once, and only while the fiber is suspended.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[unsafe(naked)]
extern "sysv64" fn trampoline<T: Payload>() -> ! {
    naked_asm!("xor ebp, ebp", "and rsp, -16", "call {}", sym start::<T>)
}

extern "sysv64" fn start<T: Payload>(previous: usize) -> ! {
    let header = worker::current().fiber.load(Relaxed) as *mut Header<T>;
    // SAFETY: the header must be a `Header<T>` that nothing else writes, and `previous` must suit `arrived`. Only a
    // `Fiber<T>` starts here, and `switch` has made it the running one and passed the fiber that it suspended.
    unsafe {
        let next = (*header).body.take().and_then(|body| body(arrived(previous)));
        (*header).common.finished = true;
        switch(next);
    }
    unreachable!("a finished fiber was resumed")
}

/// The handle of the fiber that has just been suspended. One that has finished is dropped.
///
/// # Safety
/// `previous` must be 0, or the header of a suspended fiber to which no handle exists.
#[inline]
unsafe fn arrived<T: Payload>(previous: usize) -> Option<Fiber<T>> {
    // SAFETY: the header must be alive, and that of a `Fiber<T>` before it gets a handle. The caller promises the first.
    // Every header starts with its common part, whose type is checked here.
    unsafe {
        let common = (previous as *const Common).as_ref()?;
        assert!(common.payload_type == TypeId::of::<T>(), "fibers with two types of payload have met");
        let finished = common.finished;
        Fiber::from_address(previous).filter(|_| !finished)
    }
}

/// Suspends the caller and resumes `next`, or with `None` the worker's own stack, which the caller must not be on.
///
/// When the caller is resumed, this returns the fiber that was suspended to do so: `None` if that one has finished, or
/// was a worker's own stack. It panics if that fiber has another type of payload.
#[inline(always)]
pub fn switch<T: Payload>(next: Option<Fiber<T>>) -> Option<Fiber<T>> {
    let worker = worker::current();
    debug_assert!(!worker.holds_lock(), "a lock is held across a wait");
    stack::check();
    context::unload(worker);
    let (from, to) = (worker.fiber.load(Relaxed), next.map_or(0, Fiber::into_address));
    assert!(from != to);
    worker.fiber.store(to, Relaxed);
    let stack_pointer = |header: usize| match header as *mut Common {
        header if header.is_null() => worker.own_stack_pointer.as_ptr(),
        // SAFETY: both headers are alive: one is running, and the other's handle was given up to this call.
        header => unsafe { &raw mut (*header).stack_pointer },
    };
    let previous: usize;
    // SAFETY:
    // - The target's stack must have the place to go on at its top. It was suspended by this very code, or made by
    //   `Fiber::new`. A worker's own stack was, since it is not the running one.
    // - No register may change unannounced. rbx and rbp are saved here, and all else is declared lost.
    // - The suspended fiber must not be resumed before its stack pointer is stored. Only the resumed side makes a handle.
    unsafe {
        let target = (to as *const Common).as_ref();
        if let Some(key) = target.and_then(|common| common.key) {
            key.load(worker);
        }
        let own_bottom = || worker.stacks.load(Relaxed) + SIGNAL_STACK_BYTES;
        worker.stack_bottom.store(target.map_or_else(own_bottom, |common| common.stack.bottom()), Relaxed);
        asm!(
            "push rbp", "push rbx", "lea rax, [rip + 2f]", "push rax", "mov [rsi], rsp",
            "mov rsp, [rdx]", "pop rax", "jmp rax", "2:", "pop rbx", "pop rbp",
            in("rsi") stack_pointer(from), in("rdx") stack_pointer(to), inout("rdi") from => previous, out("rax") _,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("sysv64"),
        );
        arrived(previous)
    }
}

/// Calls `visit` with the running fiber's payload, or with `None` on a worker's own stack.
#[inline]
pub fn with_current<T: Payload, R>(visit: impl FnOnce(Option<&Arc<T>>) -> R) -> R {
    let header = worker::current().fiber.load(Relaxed) as *const Header<T>;
    // SAFETY: the header must outlive `visit`, and be a `Header<T>`. It is the running fiber's, which outlives all that
    // is on its stack, and the type is checked.
    visit(unsafe {
        (!header.is_null() && (*header).common.payload_type == TypeId::of::<T>()).then(|| &(*header).payload)
    })
}

pub(crate) fn set_key(key: Key) {
    // SAFETY: the header must be alive and not otherwise in use. It is the running fiber's, to which no handle exists.
    // `with_current` borrows only the payload, which is not in the common part.
    if let Some(common) = unsafe { (worker::current().fiber.load(Relaxed) as *mut Common).as_mut() } {
        common.key = Some(key);
    }
}

#[inline]
pub(crate) fn is_interrupted() -> bool {
    let common = worker::current().fiber.load(Relaxed) as *const Common;
    // SAFETY: the header and the flag must be alive. The header is the running fiber's, and keeps the payload, from
    // which the flag was borrowed.
    !common.is_null() && unsafe { (*(*common).interrupt_flag).load(SeqCst) }
}

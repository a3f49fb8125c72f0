//! Fibers: stacks of monitor code that workers switch between.
//!
//! A [`Fiber`] value is the right to resume a suspended fiber, so none can run twice at once. Stacks are in the shared
//! arena: a fiber may be resumed by any worker of any space.

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::TypeId;
use core::arch::{asm, naked_asm};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::context::State;
use crate::errno::{ENOMEM, Result};
use crate::keys::Key;
pub use crate::parking::Parking;
use crate::worker::{self, Worker};
use crate::{Lock, PAGE_SIZE, context, gate, trap};

/// Only touched pages cost memory. There is no guard page, for it would have to be made in every space. The monitor has
/// no unbounded recursion, and debug builds check that half of the stack is free at each switch.
const STACK_BYTES: usize = 128 << 10;
const STACK: Layout = match Layout::from_size_align(STACK_BYTES, PAGE_SIZE) {
    Ok(layout) => layout,
    Err(_) => panic!("the stack's layout is valid"),
};
const CACHED_STACKS: usize = 8;

static SPARE_STACKS: Lock<Vec<usize>> = Lock::new(Vec::new());

/// What a fiber carries with it.
pub trait Payload: Send + Sync + 'static {
    /// While this is set, a host call that sleeps on the fiber's behalf ends early.
    fn interrupt_flag(&self) -> &AtomicBool;
}

/// A fiber's code. It is given what [`switch`] would return, and returns what to switch to at its end.
type Body<T> = Box<dyn FnOnce(Option<Fiber<T>>) -> Option<Fiber<T>> + Send>;

/// What a rescued fiber does first.
pub type Arrival<T> = Box<dyn FnOnce(Option<Fiber<T>>) + Send>;

/// The part of a header that does not depend on the payload's type.
struct Common {
    stack_pointer: usize,
    key: Option<Key>,
    finished: bool,
    interrupt_flag: *const AtomicBool,
    payload_type: TypeId,
    stack: usize,
}

#[repr(C)]
struct Header<T: Payload> {
    common: Common,
    payload: Arc<T>,
    body: Option<Body<T>>,
}

/// A suspended fiber. Dropping one that has not finished leaks what its stack owns.
pub struct Fiber<T: Payload>(NonNull<Header<T>>);

// SAFETY: the payload and the body are `Send`. What the body later puts on the stack is used by one thread at a time,
// and the monitor has no thread-local storage for it to point into. Lock guards are never held across a switch.
unsafe impl<T: Payload> Send for Fiber<T> {}

impl<T: Payload> Fiber<T> {
    /// A fiber that will run `body` when it is first resumed.
    pub fn new(payload: Arc<T>, body: Body<T>) -> Result<Self> {
        let spare = SPARE_STACKS.lock().pop();
        // SAFETY: the layout is not empty.
        let stack = spare.unwrap_or_else(|| unsafe { alloc(STACK) } as usize);
        if stack == 0 {
            return Err(ENOMEM);
        }
        // Different offsets keep the hot tops of the stacks from sharing cache sets.
        let stack_pointer = stack + STACK_BYTES - 16 - (stack / STACK_BYTES % 16) * 128;
        // SAFETY: the word lies in the stack, which this fiber owns. `switch` pops it as the place to go on.
        unsafe { (stack_pointer as *mut usize).write(trampoline::<T> as *const () as usize) };
        let (interrupt_flag, payload_type) = (core::ptr::from_ref(payload.interrupt_flag()), TypeId::of::<T>());
        let common = Common { stack_pointer, key: None, finished: false, interrupt_flag, payload_type, stack };
        Ok(Self(NonNull::from(Box::leak(Box::new(Header { common, payload, body: Some(body) })))))
    }

    /// The fiber that `worker` was running, suspended so that it calls `arrival` and then comes back from its guest.
    ///
    /// # Safety
    /// The worker's thread must have ended while it ran guest code, and nothing else may take its fiber.
    pub(crate) unsafe fn rescue(worker: &Worker, arrival: Arrival<T>) -> Option<Self> {
        let (header, state) = (worker.fiber.load(Relaxed) as *mut Header<T>, worker.context.load(Relaxed));
        // SAFETY: the header and the state were that thread's, and are now the caller's. The payload's type is checked
        // first. The stack is unused below where `Context::run` left it, and is the fiber's own when the body runs.
        unsafe {
            header.cast::<Common>().as_ref().filter(|common| common.payload_type == TypeId::of::<T>())?;
            let stack_pointer = ((*(state as *const State)).monitor_rsp & !15) - 16;
            (stack_pointer as *mut usize).write(trampoline::<T> as *const () as usize);
            (*header).common.stack_pointer = stack_pointer;
            (*header).body = Some(Box::new(move |previous| {
                arrival(previous);
                trap::sinter_leave(state as *mut State, gate::EXIT_INTERRUPT)
            }));
            Self::from_address(header as usize)
        }
    }

    /// What the fiber carries.
    #[inline]
    pub fn payload(&self) -> &Arc<T> {
        // SAFETY: the header lives as long as this handle, and its payload never changes.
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
        // SAFETY: the header came from a box, and the fiber is suspended, so this handle is its only owner.
        let stack = unsafe { Box::from_raw(self.0.as_ptr()) }.common.stack;
        let mut spares = SPARE_STACKS.lock();
        if spares.len() < CACHED_STACKS {
            return spares.push(stack);
        }
        drop(spares);
        // SAFETY: the stack was allocated with this layout, and nothing runs on it.
        unsafe { dealloc(stack as *mut u8, STACK) };
    }
}

#[unsafe(naked)]
extern "sysv64" fn trampoline<T: Payload>() -> ! {
    naked_asm!("xor ebp, ebp", "and rsp, -16", "call {}", sym start::<T>)
}

extern "sysv64" fn start<T: Payload>(previous: usize) -> ! {
    let header = worker::current().fiber.load(Relaxed) as *mut Header<T>;
    // SAFETY: `switch` has made this fiber the running one, so its header is this code's to use, and has passed the
    // fiber that it suspended.
    unsafe {
        let next = (*header).body.take().and_then(|body| body(arrived(previous)));
        (*header).common.finished = true;
        switch(next);
    }
    unreachable!("a finished fiber was resumed")
}

/// # Safety
/// As for [`Fiber::from_address`].
#[inline]
unsafe fn arrived<T: Payload>(previous: usize) -> Option<Fiber<T>> {
    // SAFETY: the caller's promise, which makes the header this handle's to read.
    unsafe { Fiber::from_address(previous).filter(|fiber| !(*fiber.0.as_ptr()).common.finished) }
}

/// Suspends the caller and resumes `next`, or with `None` the worker's own stack, which the caller must not be on.
///
/// When the caller is resumed, this returns the fiber that was suspended to do so: `None` if that one has finished, or
/// was a worker's own stack. All fibers must have one payload type.
#[inline(always)]
pub fn switch<T: Payload>(next: Option<Fiber<T>>) -> Option<Fiber<T>> {
    let worker = worker::current();
    debug_assert!(!worker.holds_lock(), "a lock is held across a wait");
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
    // SAFETY: the target was suspended by this very code or made by `Fiber::new`, so its stack has the place to go on
    // at the top. rbx and rbp are saved here and all else is declared lost. Only the resumed side makes a handle for
    // the suspended fiber, after its stack pointer is stored.
    unsafe {
        if let Some(key) = (to as *const Common).as_ref().and_then(|common| common.key) {
            key.load(worker);
        }
        asm!(
            "push rbp", "push rbx", "lea rax, [rip + 2f]", "push rax", "mov [rsi], rsp",
            "mov rsp, [rdx]", "pop rax", "jmp rax", "2:", "pop rbx", "pop rbp",
            in("rsi") stack_pointer(from), in("rdx") stack_pointer(to), inout("rdi") from => previous, out("rax") _,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("sysv64"),
        );
        debug_assert!((previous as *const Common).as_ref().is_none_or(|common| {
            common.payload_type == TypeId::of::<T>() && common.stack_pointer > common.stack + STACK_BYTES / 2
        }));
        arrived(previous)
    }
}

/// Calls `visit` with the running fiber's payload, or with `None` on a worker's own stack.
#[inline]
pub fn with_current<T: Payload, R>(visit: impl FnOnce(Option<&Arc<T>>) -> R) -> R {
    let header = worker::current().fiber.load(Relaxed) as *const Header<T>;
    // SAFETY: the running fiber's header outlives everything on its stack, and the payload's type is checked.
    visit(unsafe {
        (!header.is_null() && (*header).common.payload_type == TypeId::of::<T>()).then(|| &(*header).payload)
    })
}

pub(crate) fn set_key(key: Key) {
    // SAFETY: the running fiber's header is alive, and only that fiber writes to it.
    if let Some(common) = unsafe { (worker::current().fiber.load(Relaxed) as *mut Common).as_mut() } {
        common.key = Some(key);
    }
}

#[inline]
pub(crate) fn is_interrupted() -> bool {
    let common = worker::current().fiber.load(Relaxed) as *const Common;
    // SAFETY: the running fiber's header is alive, and keeps the payload that holds the flag alive.
    !common.is_null() && unsafe { (*(*common).interrupt_flag).load(SeqCst) }
}

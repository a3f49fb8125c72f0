//! The block that GS points at: one for each host thread of the pod.
//!
//! Blocks are shared between spaces and readable by guests, so they hold no secrets. They are reused, never freed.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::any::TypeId;
use core::arch::asm;
use core::cell::UnsafeCell;
use core::mem::{MaybeUninit, offset_of};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crate::errno::{EAGAIN, ESRCH, Errno, Result};
use crate::heap::Cache;
use crate::raw::{self, call};
use crate::recovery::Recovery;
use crate::timers::Timer;
use crate::trap::KICK;
use crate::{Lock, arena, keys};

/// The most host threads in a pod. Each of its threads can be asleep in a host call.
pub const MAX_WORKERS: usize = 72 << 10;
/// How many free blocks keep their stacks.
const KEPT_STACKS: usize = 32;
pub(crate) const ARCH_SET_GS: usize = 0x1001;
/// What tells a block from memory at which a guest has pointed GS.
pub(crate) const MARK: u32 = 0x5d3b_96e1;
pub(crate) const SLOT_BYTES: usize = 64;

/// A host thread. Only that thread writes to its block, apart from the kernel and whoever starts it.
#[repr(C, align(256))]
pub struct Worker {
    pub(crate) this: AtomicUsize,
    /// Syscall User Dispatch's selector. The gate writes it and `in_guest` in one store.
    pub(crate) selector: AtomicU8,
    pub(crate) in_guest: AtomicBool,
    /// A tick or a kick has come, and the scheduler has not yet seen it.
    pub(crate) attention: AtomicBool,
    pub(crate) key: AtomicU8,
    pub(crate) locks: AtomicU32,
    pub(crate) recovery: Recovery,
    pub(crate) guest_rights: AtomicU32,
    pub(crate) monitor_rights: AtomicU32,
    pub(crate) keyed: AtomicU32,
    pub(crate) kicks: AtomicU32,
    /// Always [`MARK`].
    pub(crate) mark: AtomicU32,
    /// Where the gate parks registers while it holds only the guest's rights.
    pub(crate) slot: AtomicUsize,
    /// Where its slot lies among those of a key.
    pub(crate) slot_offset: AtomicUsize,
    /// The context whose FS base and wide registers are in the CPU, or 0.
    pub(crate) context: AtomicUsize,
    /// The running fiber's header, or 0 on the worker's own stack.
    pub(crate) fiber: AtomicUsize,
    pub(crate) own_stack_pointer: AtomicUsize,
    /// The lowest address of the stack that it is on.
    pub(crate) stack_bottom: AtomicUsize,
    /// A reading of the time-stamp counter, and the monotonic time at that moment.
    pub(crate) clock_base: [AtomicU64; 2],
    pub(crate) tick: Timer,
    pub(crate) alarm: Timer,
    pub(crate) pid: AtomicI32,
    pub(crate) tid: AtomicI32,
    /// The signal stack, then the worker's own. They stay with the block.
    pub(crate) stacks: AtomicUsize,
    /// A reference of the scheduler's, and its type. They stay with the block, and only its own thread uses them.
    local: AtomicUsize,
    local_type: UnsafeCell<MaybeUninit<TypeId>>,
    pub(crate) reason: Lock<Option<(Errno, &'static str)>>,
    /// Names the credentials that the host thread has now. A new thread inherits it, with the credentials.
    pub credentials_token: AtomicU64,
    /// Names the root, directory and umask that the host thread has now, and is inherited likewise.
    pub directory_token: AtomicU64,
    /// Names the namespaces that the host thread is in, and is inherited likewise.
    pub namespace_token: AtomicU64,
    /// Whether the host thread has asked for short time slices, which is inherited likewise.
    pub(crate) has_short_slices: AtomicBool,
    pub(crate) cache: Cache,
}

// SAFETY: `local_type` is reached only through `current`, and every other field is `Sync`.
unsafe impl Sync for Worker {}

static USED: AtomicUsize = AtomicUsize::new(0);
static FREE: Lock<Vec<&'static Worker>> = Lock::new(Vec::new());
/// Blocks whose threads are ending, with those threads' pids and ids.
static RETIRED: Lock<VecDeque<(i32, i32, &'static Worker)>> = Lock::new(VecDeque::new());

fn block(index: usize) -> &'static Worker {
    // SAFETY: callers pass an index below `arena::max_workers`, so the block is in memory mapped for good. It starts
    // as zeroes, which every field allows but `reason`, and `fresh` writes that before the block is used.
    unsafe { &*(arena::workers().start as *const Worker).add(index) }
}

/// Takes a block that has never been used. It takes no lock, so it also serves the first worker.
pub(crate) fn fresh() -> Result<&'static Worker> {
    let index = USED.fetch_update(Relaxed, Relaxed, |used| (used < arena::max_workers()).then_some(used + 1));
    let index = index.map_err(|_| EAGAIN)?;
    let address = arena::workers().start + index * size_of::<Worker>();
    // SAFETY: the block is mapped, and the counter gave it to this call alone.
    unsafe { (&raw mut (*(address as *mut Worker)).reason).write(Lock::new(None)) };
    let worker = block(index);
    worker.this.store(address, Relaxed);
    worker.mark.store(MARK, Relaxed);
    worker.slot_offset.store(index * SLOT_BYTES, Relaxed);
    worker.reset();
    Ok(worker)
}

/// Whether there is a first worker.
pub(crate) fn any() -> bool {
    USED.load(Relaxed) != 0
}

/// Gives up the block of the calling host thread, which ends next and leaves its space to go on.
pub(crate) fn retire() {
    let worker = current();
    worker.tick.delete();
    worker.alarm.delete();
    reap();
    let mut retired = RETIRED.lock();
    worker.recovery.has_finished.store(true, Relaxed);
    retired.push_back((worker.pid.swap(0, Relaxed), worker.tid.swap(0, Relaxed), worker));
}

/// Frees the blocks of retired threads that have ended, and their stacks if enough blocks are free.
fn reap() {
    // SAFETY: the call must not touch Rust's memory. It takes no pointer, and signal 0 is never delivered.
    let has_ended = |&mut (pid, tid, _): &mut _| unsafe { call!(__NR_tgkill, pid, tid, 0) } == Err(ESRCH);
    let next = || RETIRED.lock().pop_front_if(has_ended);
    while let Some((.., worker)) = next() {
        if FREE.lock().len() > KEPT_STACKS {
            // SAFETY: nothing may run on the stacks, and their thread has ended.
            unsafe { crate::spawn::free_stacks(worker) };
        }
        worker.recycle();
    }
}

/// `EBUSY` unless the caller is the only worker that there has been. For settings that all others must inherit.
pub(crate) fn check_alone() -> Result<()> {
    if USED.load(Relaxed) == 1 { Ok(()) } else { Err(crate::errno::EBUSY.because("a second worker has started")) }
}

/// Takes a block for a new host thread.
pub(crate) fn allocate() -> Result<&'static Worker> {
    reap();
    let reused = FREE.lock().pop();
    reused.map_or_else(fresh, Ok)
}

/// Every block that has ever been used.
pub(crate) fn all() -> impl Iterator<Item = &'static Worker> {
    (0..USED.load(Relaxed)).map(block)
}

/// Whether `tid` is the host's id of one of the pod's workers.
pub fn is_host_thread(tid: i32) -> bool {
    tid > 0 && (0..USED.load(Relaxed)).any(|index| block(index).tid.load(Relaxed) == tid)
}

/// The calling host thread's block. A fiber may be on another thread after any wait.
#[inline(always)]
pub fn current() -> &'static Worker {
    let this: *const Worker;
    // SAFETY: every host thread of the monitor points GS at its block before it runs other code.
    unsafe {
        asm!("mov {}, gs:[0]", out(reg) this, options(nostack, preserves_flags, readonly));
        &*this
    }
}

/// Gives the calling worker a reference to keep.
#[inline]
pub fn set_local<T: Sync>(value: Option<&'static T>) {
    let worker = current();
    // SAFETY: only the worker's own thread uses the field, and no borrow of it outlives a call.
    unsafe { (*worker.local_type.get()).write(TypeId::of::<T>()) };
    worker.local.store(value.map_or(0, |value| core::ptr::from_ref(value) as usize), Relaxed);
}

/// What [`set_local`] last gave the calling worker, if it was a `T`. Unit tests run without a worker.
#[inline]
pub fn local<T: Sync>() -> Option<&'static T> {
    let worker = cfg!(freestanding).then(current)?;
    let value = worker.local.load(Relaxed) as *const T;
    // SAFETY: a pointer that is not null was stored together with its type, from a `&'static` of that type.
    unsafe { (!value.is_null() && (*worker.local_type.get()).assume_init() == TypeId::of::<T>()).then(|| &*value) }
}

/// Publishes that the worker takes or releases a lock. Unit tests run without a worker.
#[inline(always)]
pub(crate) fn count_lock<const STEP: i32>() {
    if STEP > 0 {
        crate::stack::check();
    }
    if cfg!(freestanding) {
        // SAFETY: GS points at the calling thread's block, and only that thread writes the count.
        unsafe {
            asm!("add dword ptr gs:[{locks}], {step}", locks = const offset_of!(Worker, locks), step = const STEP,
                options(nostack));
        }
    }
}

/// Asks the host to run the calling worker as soon as it wakes, or else to treat it as usual.
pub fn ask_for_short_slices(are_short: bool) {
    if current().has_short_slices.swap(are_short, Relaxed) != are_short {
        crate::sys::process::ask_for_short_slices(are_short);
    }
}

impl Worker {
    /// Records that its new thread starts with what the thread of `parent` has.
    pub(crate) fn inherit(&self, parent: &Self) {
        self.keyed.store(parent.keyed.load(Relaxed), Relaxed);
        self.has_short_slices.store(parent.has_short_slices.load(Relaxed), Relaxed);
        self.credentials_token.store(parent.credentials_token.load(Relaxed), Relaxed);
        self.namespace_token.store(parent.namespace_token.load(Relaxed), Relaxed);
        self.directory_token.store(parent.directory_token.load(Relaxed), Relaxed);
    }

    fn reset(&self) {
        for word in [&self.context, &self.fiber] {
            word.store(0, Relaxed);
        }
        for flag in [&self.in_guest, &self.attention] {
            flag.store(false, Relaxed);
        }
        self.recovery.reset();
        self.selector.store(0, Relaxed);
        self.key.store(0, Relaxed);
        self.locks.store(0, Relaxed);
        self.monitor_rights.store(keys::MONITOR_ONLY, Relaxed);
        self.tick.forget();
        self.alarm.forget();
        self.pid.store(0, Relaxed);
        self.tid.store(0, Relaxed);
    }

    /// Makes this the calling thread's block. The monitor has no WRGSBASE, for a guest could jump to it.
    pub(crate) fn point_gs(&'static self) -> Result<()> {
        // SAFETY: only the monitor uses GS, and the block lives for good.
        unsafe { raw::set_gs(core::ptr::from_ref(self) as usize) }
    }

    /// Frees the block of a host thread that has ended, or never started.
    pub(crate) fn recycle(&'static self) {
        self.reset();
        self.cache.empty();
        FREE.lock().push(self);
    }

    /// A number below [`MAX_WORKERS`] that no other living worker has.
    #[inline]
    pub fn index(&self) -> usize {
        (self.this.load(Relaxed) - arena::workers().start) / size_of::<Worker>()
    }

    /// The host's pid for the worker's space.
    pub fn pid(&self) -> i32 {
        self.pid.load(Relaxed)
    }

    /// Whether it is its space's first host thread. `/proc` shows nothing of a process once that has ended.
    pub fn is_first(&self) -> bool {
        self.pid() == self.tid.load(Relaxed)
    }

    /// Whether the worker holds, or waits for, any [`Lock`].
    #[inline]
    pub fn holds_lock(&self) -> bool {
        self.locks.load(Relaxed) != 0
    }

    /// Whether the worker is running guest code.
    pub fn is_in_guest(&self) -> bool {
        self.in_guest.load(Relaxed)
    }

    /// Makes the worker leave guest code, or a host call that sleeps for an interrupted fiber. Any thread may call it.
    pub fn kick(&self) {
        self.ask_attention();
        if !core::ptr::eq(self, current()) {
            // SAFETY: a signal touches no memory. If the thread has ended, the call fails and nothing is lost.
            let _ = unsafe { call!(__NR_tgkill, self.pid.load(Relaxed), self.tid.load(Relaxed), KICK) };
        }
    }

    /// Makes the worker see the scheduler before it next enters guest code, and interrupts nothing.
    #[inline]
    pub fn ask_attention(&self) {
        self.attention.store(true, Relaxed);
    }

    /// Whether a tick or a kick has come since the last call. For the worker's own thread.
    #[inline]
    pub fn take_attention(&self) -> bool {
        self.attention.load(Relaxed) && self.attention.swap(false, Relaxed)
    }
}

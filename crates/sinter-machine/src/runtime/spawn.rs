//! Starting and ending host threads and spaces.

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::boxed::Box;
use alloc::sync::Arc;
use core::arch::asm;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32};

use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLONE_FILES, CLONE_PARENT, CLONE_PIDFD, CLONE_SIGHAND, CLONE_SYSVSEM, CLONE_THREAD, CLONE_VM,
    SIGCHLD, SIGEV_SIGNAL, SIGKILL,
};
use linux_raw_sys::prctl::PR_SET_PDEATHSIG;

use crate::checkpoint::{self, Checkpoint};
use crate::errno::{EAGAIN, ENOMEM, EOWNERDEAD, Result};
use crate::raw::{call, decode, number, operations};
use crate::standby::HostProcess;
use crate::worker::{self, Worker};
use crate::{HostFd, PAGE_SIZE, keys, recovery, sys, trap, vector};

/// What the host's `ps` shows for a space.
pub const SPACE_NAME: &core::ffi::CStr = c"sinter-space";

pub(crate) const SIGNAL_STACK_BYTES: usize = 64 << 10;
const STACKS_BYTES: usize = SIGNAL_STACK_BYTES + (128 << 10);

/// The process that launched the pod, and so the parent of every space.
static LAUNCHER: AtomicI32 = AtomicI32::new(0);
static IS_ORPHANED: AtomicBool = AtomicBool::new(false);
static FAILS_TOGETHER: AtomicBool = AtomicBool::new(false);
/// How long a space outlives the launcher at most.
const LAST_MOMENT_NS: u64 = 1_000_000_000;

/// What a new worker runs on its own stack. The host thread ends when it returns.
pub type Body = Box<dyn FnOnce() + Send>;

/// Gives a block its stacks, unless it has them from an earlier use. Returns the top of the worker's own.
pub(crate) fn provide_stacks(worker: &Worker) -> Result<usize> {
    if worker.stacks.load(Relaxed) == 0 {
        let layout = Layout::from_size_align(STACKS_BYTES, PAGE_SIZE).map_err(|_| ENOMEM)?;
        // SAFETY: the layout is not empty.
        worker.stacks.store(unsafe { alloc(layout) } as usize, Relaxed);
    }
    match worker.stacks.load(Relaxed) {
        0 => Err(ENOMEM),
        stacks => {
            worker.stack_bottom.store(stacks + SIGNAL_STACK_BYTES, Relaxed);
            Ok(stacks + STACKS_BYTES)
        }
    }
}

/// # Safety
/// No thread may be running on the block's stacks.
pub(crate) unsafe fn free_stacks(worker: &Worker) {
    if let (stacks @ 1.., Ok(layout)) =
        (worker.stacks.swap(0, Relaxed), Layout::from_size_align(STACKS_BYTES, PAGE_SIZE))
    {
        // SAFETY: `provide_stacks` allocated them with this layout, and the caller promises that they are unused.
        unsafe { dealloc(stacks as *mut u8, layout) };
    }
}

/// Readies the calling host thread, whose GS points at `worker`, to run guests.
pub(crate) fn attach(worker: &'static Worker) -> Result<()> {
    // SAFETY: these three calls take no arguments.
    unsafe {
        let tid = call!(__NR_gettid)? as i32;
        worker.pid.store(call!(__NR_getpid)? as i32, Relaxed);
        worker.tid.store(tid, Relaxed);
        let _ = LAUNCHER.compare_exchange(0, call!(__NR_getppid)? as i32, Relaxed, Relaxed);
        trap::attach(worker)?;
    }
    keys::load_monitor_rights(worker);
    vector::clear();
    end_with_launcher();
    Ok(())
}

/// Makes the space end when the pod's launcher does. Linux forgets this whenever a thread's credentials change.
pub fn end_with_launcher() {
    // SAFETY: neither call touches memory.
    let parent = unsafe { call!(__NR_prctl, PR_SET_PDEATHSIG, trap::ORPHANED).and_then(|_| call!(__NR_getppid)) };
    if parent != Ok(LAUNCHER.load(Relaxed) as usize) {
        note_orphaned();
        worker::current().kick();
    }
}

/// Gives the calling space a moment to hand the kernel what guests have sent, and has it killed after that.
pub(crate) fn note_orphaned() {
    IS_ORPHANED.store(true, SeqCst);
    let (mut event, mut timer) = ([0i32; 16], 0i32);
    event[2..4].copy_from_slice(&[SIGKILL as i32, SIGEV_SIGNAL as i32]);
    let setting = [sys::timespec(0), sys::timespec(LAST_MOMENT_NS)];
    // SAFETY: `event` has the size and layout of a `sigevent`. The kernel writes one `int`, and reads the setting.
    let armed = unsafe {
        call!(__NR_timer_create, CLOCK_MONOTONIC, event.as_ptr(), &raw mut timer)
            .and_then(|_| call!(__NR_timer_settime, timer, 0, setting.as_ptr(), 0))
    };
    if armed.is_err() {
        exit_space(1);
    }
}

/// Whether the pod's launcher has died. Each space should then end as soon as it can.
#[inline]
pub fn is_orphaned() -> bool {
    IS_ORPHANED.load(SeqCst)
}

/// The first code of a new host thread, just below its worker's pending checkpoint. It may be killed at any point.
pub(crate) extern "sysv64" fn begin() -> ! {
    let worker = worker::current();
    if let Err(errno) = attach(worker) {
        panic!("cannot start a worker: {errno:?}");
    }
    // SAFETY: the worker must have a pending checkpoint, and `clone` is called only for one that has.
    unsafe { recovery::go_on(worker) }
}

/// The same for the first thread of a forked space, whose forker may have been killed and given up on it.
extern "sysv64" fn begin_space() -> ! {
    let worker = worker::current();
    // SAFETY: the call must not touch Rust's memory, and takes no arguments.
    worker.pid.store(unsafe { call!(__NR_getpid) }.unwrap_or(0) as i32, SeqCst);
    if worker.recovery.is_settled.swap(true, SeqCst) {
        exit_space(0);
    }
    begin()
}

unsafe extern "sysv64" fn start(body: usize) -> ! {
    let body = body as *mut Body;
    // SAFETY: `clone` leaked the box for this thread alone.
    (unsafe { Box::from_raw(body) })();
    // The first thread ends only with its space, and its block is freed when that is reaped.
    let worker = worker::current();
    if worker.is_first() {
        worker.tid.store(0, Relaxed)
    } else {
        worker::retire()
    }
    loop {
        worker::current().recovery.has_finished.store(true, SeqCst);
        // SAFETY: the thread owns nothing now. Its stacks stay with its block.
        let _ = unsafe { call!(__NR_exit, 0) };
    }
}

/// The two kinds of [`clone`].
const THREAD: u32 = CLONE_VM | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
const SPACE: u32 = CLONE_FILES | CLONE_SYSVSEM | CLONE_PARENT | CLONE_PIDFD | SIGCHLD;

/// Starts a host thread for `child`, which runs `entry` and then goes on from the pending checkpoint. The kernel may
/// write a pidfd to `word`.
///
/// # Safety
/// The block must have a pending checkpoint, and no living thread.
unsafe fn clone(flags: u32, child: &Worker, entry: extern "sysv64" fn() -> !, word: &mut i32) -> Result<i32> {
    operations!(__NR_clone, THREAD, SPACE);
    let stack = child.recovery.pending.load(SeqCst) & !15;
    let result: usize;
    // SAFETY: the child must have a stack and a block of its own, which the caller promises. All of Rust's memory is
    // shared, so that holds for a new space as for a thread. The registers that a checkpoint loses are declared so.
    unsafe {
        asm!(
            checkpoint::enter!(), "syscall", "test rax, rax", "jnz 2f",
            "mov eax, {arch_prctl}", "mov edi, {set_gs}", "mov rsi, r12", "syscall",
            "xor ebp, ebp", "call r13", "2:", checkpoint::leave!(),
            arch_prctl = const linux_raw_sys::general::__NR_arch_prctl, set_gs = const worker::ARCH_SET_GS,
            checkpoint = const checkpoint::OFFSET, inlateout("rax") number!([__NR_clone]) => result,
            in("rdi") flags as usize, in("rsi") stack, in("rdx") word, in("r10") 0, in("r8") 0, in("r12") child,
            in("r13") entry, clobber_abi("sysv64"),
        );
    }
    decode(result).map(|id| id as i32)
}

/// # Safety
/// As for [`clone`].
pub(crate) unsafe fn clone_thread(child: &Worker) -> Result<()> {
    // SAFETY: the caller's promises.
    match unsafe { clone(THREAD, child, begin, &mut 0) } {
        // The replacement has made a thread for each block of the space, and so for this one.
        Ok(_) | Err(EOWNERDEAD) => Ok(()),
        Err(errno) => Err(errno),
    }
}

/// Returns the new process's pid and pidfd. `EOWNERDEAD` means that one may have been made, and will end by itself.
///
/// # Safety
/// As for [`clone`].
pub(crate) unsafe fn clone_process(child: &Worker, entry: extern "sysv64" fn() -> !) -> Result<(i32, HostFd)> {
    let mut descriptor = 0;
    // SAFETY: the caller's promises.
    let pid = match unsafe { clone(SPACE, child, entry, &mut descriptor) } {
        Err(EOWNERDEAD) if child.recovery.is_settled.swap(true, SeqCst) => child.pid(),
        outcome => outcome?,
    };
    Ok((pid, HostFd::new(descriptor as usize)))
}

/// A block whose thread will call `function`, once it is made.
fn prepare(function: unsafe extern "sysv64" fn(usize) -> !, argument: usize) -> Result<&'static Worker> {
    let child = worker::allocate()?;
    let top = provide_stacks(child).inspect_err(|_| child.recycle())?;
    child.inherit(worker::current());
    // SAFETY: the stack must be unused, and it is that of a block with no thread.
    child.recovery.pending.store(unsafe { Checkpoint::calling(top, function, argument) }, SeqCst);
    Ok(child)
}

/// Lets `launch` start a thread that runs `body`, given the argument for [`start`]. It must fail only if none will.
fn with_body<T>(body: Body, launch: impl FnOnce(usize) -> Result<T>) -> Result<T> {
    let body = Box::into_raw(Box::new(body));
    // SAFETY: the box must still be this call's, and is if no thread has started.
    launch(body as usize).inspect_err(|_| drop(unsafe { Box::from_raw(body) }))
}

/// Starts another host thread in the calling space, with a root, directory and umask of its own.
pub fn thread(body: Body) -> Result<()> {
    with_body(body, |body| {
        let child = prepare(start, body)?;
        child.recovery.space.store(worker::current().recovery.space.load(Relaxed), SeqCst);
        // SAFETY: the block must have a pending checkpoint and no thread. It has just been prepared.
        unsafe { clone_thread(child) }.inspect_err(|_| child.recycle())
    })
}

/// Forks the calling space. Returns the new process and its pidfd.
///
/// # Safety
/// It must be sound to call `function` with `argument`, once, on the new process's thread.
pub(crate) unsafe fn fork(
    function: unsafe extern "sysv64" fn(usize) -> !,
    argument: usize,
) -> Result<(Arc<HostProcess>, HostFd)> {
    let (process, child) = (Arc::<HostProcess>::default(), prepare(function, argument)?);
    child.recovery.space.store(Arc::as_ptr(&process) as usize, SeqCst);
    // SAFETY: the block must have a pending checkpoint and no thread. It has just been prepared.
    match unsafe { clone_process(child, begin_space) } {
        Ok((pid, descriptor)) => {
            process.lease();
            process.pid.store(pid, Relaxed);
            Ok((process, descriptor))
        }
        Err(EOWNERDEAD) => {
            // The child may yet look at its block, so that is never used again.
            child.recovery.space.store(0, SeqCst);
            Err(EAGAIN)
        }
        Err(errno) => {
            child.recycle();
            Err(errno)
        }
    }
}

/// Forks the calling space. The new one has one host thread, which runs `body`. There must be a [standby](crate::standby).
///
/// The inner result says whether that watches it. If not, the space should be given no work.
pub fn space(body: Body) -> Result<(Arc<HostProcess>, Result<()>)> {
    // SAFETY: `start` must get a box that is its alone, which `with_body` gives.
    let (process, descriptor) = with_body(body, |body| unsafe { fork(start, body) })?;
    let watched = process.watch(descriptor);
    Ok((process, watched))
}

/// Has the failure of any process of this monitor's kill the others, for where no launcher does that. The monitor must
/// have a process group of its own.
pub fn fail_together() {
    FAILS_TOGETHER.store(true, Relaxed);
}

/// Ends the calling space at once.
pub fn exit_space(status: u8) -> ! {
    if status != 0 && FAILS_TOGETHER.load(Relaxed) {
        sys::process::kill_own_group();
    }
    // It is no checkpoint, so the standby ends the pod and does not take the space up again.
    if cfg!(freestanding) && crate::arena::is_open() {
        worker::current().recovery.pending.store(0, SeqCst);
        worker::current().recovery.checkpoint.store(0, SeqCst);
    }
    // SAFETY: the call must not return, and `exit_group` never does.
    unsafe { asm!("syscall", in("rax") number!(__NR_exit_group), in("rdi") usize::from(status), options(noreturn)) }
}

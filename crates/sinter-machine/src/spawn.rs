//! Starting and ending host threads and spaces.

use alloc::alloc::{Layout, alloc};
use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::arch::asm;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32};

use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLONE_FILES, CLONE_PARENT, CLONE_PARENT_SETTID, CLONE_PIDFD, CLONE_SIGHAND, CLONE_SYSVSEM,
    CLONE_THREAD, CLONE_VM, POLLIN, SIGCHLD, SIGEV_SIGNAL, SIGKILL,
};
use linux_raw_sys::prctl::PR_SET_PDEATHSIG;

use crate::errno::{ENOMEM, Result};
use crate::fiber::{Arrival, Fiber, Payload};
use crate::raw::{call, decode, number};
use crate::worker::{self, Worker};
use crate::{HostFd, PAGE_SIZE, keys, sys, trap, vector};

pub(crate) const SIGNAL_STACK_BYTES: usize = 64 << 10;
const STACKS_BYTES: usize = SIGNAL_STACK_BYTES + (128 << 10);

/// The process that launched the pod, and so the parent of every space.
static LAUNCHER: AtomicI32 = AtomicI32::new(0);
static IS_ORPHANED: AtomicBool = AtomicBool::new(false);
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
        stacks => Ok(stacks + STACKS_BYTES),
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
        worker.create_timer(tid)?;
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

extern "sysv64" fn start(body: *mut Body) -> ! {
    if let Err(errno) = attach(worker::current()) {
        panic!("cannot start a worker: {errno:?}");
    }
    // SAFETY: `clone` leaked the box for this thread alone.
    (unsafe { Box::from_raw(body) })();
    worker::current().tid.store(0, Relaxed);
    loop {
        // SAFETY: the thread owns nothing now. Its stacks stay with its block.
        let _ = unsafe { call!(__NR_exit, 0) };
    }
}

/// Returns the child's id, and the word that `flags` asks the kernel to give the parent.
fn clone(flags: u32, body: Body) -> Result<(&'static Worker, i32, i32)> {
    let (parent, child) = (worker::current(), worker::allocate()?);
    let stack = provide_stacks(child).inspect_err(|_| child.recycle())?;
    child.keyed.store(parent.keyed.load(Relaxed), Relaxed);
    child.has_short_slices.store(parent.has_short_slices.load(Relaxed), Relaxed);
    child.credentials_token.store(parent.credentials_token.load(Relaxed), Relaxed);
    child.namespace_token.store(parent.namespace_token.load(Relaxed), Relaxed);
    child.directory_token.store(parent.directory_token.load(Relaxed), Relaxed);
    let body = Box::into_raw(Box::new(body));
    let mut word = 0;
    let result: usize;
    // SAFETY: the child runs only `start`, on a stack and with a block of its own. All of Rust's memory is shared, so
    // that holds for a new space as for a thread. The parent's registers are as after any syscall.
    unsafe {
        asm!(
            "syscall", "test rax, rax", "jnz 2f",
            "mov eax, {arch_prctl}", "mov edi, {set_gs}", "mov rsi, r12", "syscall",
            "xor ebp, ebp", "mov rdi, r13", "call {start}", "2:",
            arch_prctl = const linux_raw_sys::general::__NR_arch_prctl, set_gs = const worker::ARCH_SET_GS,
            start = sym start, inlateout("rax") number!(__NR_clone) => result, in("rdi") flags as usize,
            in("rsi") stack, in("rdx") &raw mut word, in("r10") 0, in("r8") 0, in("r12") child, in("r13") body,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    let id = decode(result).inspect_err(|_| {
        // SAFETY: no child was made, so the box is still this call's.
        drop(unsafe { Box::from_raw(body) });
        child.recycle();
    })?;
    Ok((child, id as i32, word))
}

/// Starts another host thread in the calling space, with a root, directory and umask of its own.
pub fn thread(body: Body) -> Result<()> {
    clone(CLONE_VM | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM | CLONE_PARENT_SETTID, body).map(drop)
}

/// A space other than the first, as a host process.
pub struct HostProcess {
    pid: i32,
    descriptor: Arc<HostFd>,
}

/// Forks the calling space. The new one has one host thread, which runs `body`.
pub fn space(body: Body) -> Result<HostProcess> {
    let (child, pid, descriptor) = clone(CLONE_FILES | CLONE_PARENT | CLONE_PIDFD | SIGCHLD, body)?;
    child.pid.store(pid, Relaxed);
    Ok(HostProcess { pid, descriptor: Arc::new(HostFd::new(descriptor as usize)) })
}

impl HostProcess {
    /// The host's pid for the space.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// A descriptor that is readable once the space has ended.
    pub fn descriptor(&self) -> &Arc<HostFd> {
        &self.descriptor
    }

    /// What is left of a space that has ended. `None` if it has not, or if it was killed inside the monitor.
    pub fn into_remains(self) -> Option<Remains> {
        let workers: Vec<_> = self.has_ended().then(|| worker::of_process(self.pid).collect())?;
        workers.iter().all(|worker| worker.stopped_cleanly()).then(|| Remains(workers))
    }

    /// Whether every thread of the space has ended.
    pub fn has_ended(&self) -> bool {
        sys::event::poll_now(&self.descriptor, POLLIN) & POLLIN != 0
    }
}

/// The workers of a space that has ended, none of them in the middle of the monitor's work.
pub struct Remains(Vec<&'static Worker>);

impl Remains {
    /// The fibers that were running guest code. When one is resumed, it first calls what `arrival` has made for it,
    /// with what [`switch`](crate::fiber::switch) would return. Then its `Context::run` returns as if interrupted.
    pub fn into_fibers<T: Payload>(self, arrival: impl Fn() -> Arrival<T>) -> Vec<Fiber<T>> {
        let running = self.0.iter().filter(|worker| worker.is_in_guest());
        // SAFETY: each worker's thread has ended in guest code, and only this value, which is used up, has its block.
        running.filter_map(|worker| unsafe { Fiber::rescue(worker, arrival()) }).collect()
    }
}

impl Drop for Remains {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Worker::recycle);
    }
}

/// Ends the calling space at once.
pub fn exit_space(status: u8) -> ! {
    loop {
        // SAFETY: nothing of this process runs afterwards.
        let _ = unsafe { call!(__NR_exit_group, status) };
    }
}

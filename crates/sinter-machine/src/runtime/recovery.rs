//! Taking a worker up again on a new host thread, after its space has been killed.
//!
//! A worker's block, stacks and fibers are in the arena, and so are the locks that it holds. If it was killed in guest
//! code, `Context::run` returns as if interrupted. If it was at a [checkpoint](crate::checkpoint), its host call returns
//! `EOWNERDEAD`, and may or may not have had its effect. So nothing else in the monitor needs repair.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use linux_raw_sys::general as linux;

use crate::checkpoint::{self, Checkpoint};
use crate::context::State;
use crate::worker::{self, Worker};
use crate::{Once, gate, timers, trap};

/// The credentials token of a thread that has taken a worker up. It names no credentials, so the next user sets its own.
const NO_CREDENTIALS: u64 = u64::MAX - 1;

static ON_NEW_THREAD: Once<fn()> = Once::new();

/// Has `hook` called by each thread that takes a worker up, before it goes on. It must take no lock.
pub fn on_new_thread(hook: fn()) {
    ON_NEW_THREAD.get_or_init(|| hook);
}

/// A worker's state for this. While its space is dead, the standby may write it too.
#[repr(C)]
pub(crate) struct Recovery {
    /// The checkpoint that the thread is at, or 0.
    pub(crate) checkpoint: AtomicUsize,
    /// The checkpoint from which a new thread is to go on, until one has. Every thread starts so.
    pub(crate) pending: AtomicUsize,
    /// The address of its space's [`HostProcess`](crate::standby::HostProcess), which outlasts a kill.
    pub(crate) space: AtomicUsize,
    /// The fiber that it was running when it was last killed.
    killed_fiber: AtomicUsize,
    /// Its CPU time when that was last read, and the part of it that earlier threads used.
    last_cpu_ns: AtomicU64,
    earlier_cpu_ns: AtomicU64,
    was_killed: AtomicBool,
    /// Whether the space's new process has yet to make a thread for it.
    pub(crate) needs_thread: AtomicBool,
    /// Whether its thread has nothing left to do but exit.
    pub(crate) has_finished: AtomicBool,
    /// Set by the first thread of a forked space, or by a forker that gives up on it, whichever comes first.
    pub(crate) is_settled: AtomicBool,
}

impl Recovery {
    pub(crate) fn reset(&self) {
        for word in [&self.space, &self.checkpoint, &self.pending, &self.killed_fiber] {
            word.store(0, SeqCst);
        }
        for flag in [&self.was_killed, &self.needs_thread, &self.has_finished, &self.is_settled] {
            flag.store(false, SeqCst);
        }
        self.last_cpu_ns.store(0, Relaxed);
        self.earlier_cpu_ns.store(0, Relaxed);
    }

    /// The worker's CPU time, given that of its present thread.
    pub(crate) fn cpu_ns(&self, thread_ns: u64) -> u64 {
        let cpu_ns = self.earlier_cpu_ns.load(Relaxed) + thread_ns;
        self.last_cpu_ns.store(cpu_ns, Relaxed);
        cpu_ns
    }
}

/// Readies a worker to be taken up by a thread that descends from the caller. False if that cannot be done.
///
/// # Safety
/// The worker's thread must have been killed, and nothing else may use its block.
pub(crate) unsafe fn prepare(worker: &Worker) -> bool {
    let recovery = &worker.recovery;
    let pending = match (recovery.pending.load(SeqCst), recovery.checkpoint.load(SeqCst)) {
        (0, _) if worker.is_in_guest() => {
            let state = worker.context.load(Relaxed);
            // SAFETY: the state must be alive, and its fiber's stack unused below where `Context::run` left it. Both
            // hold while a worker is in guest code.
            unsafe { Checkpoint::calling((*(state as *const State)).monitor_rsp, leave_guest, state) }
        }
        (0, 0) => return false,
        // SAFETY: the word must point at a checkpoint. The block names one only while it is on the stack.
        (0, at) if changes_identity(unsafe { (*(at as *const Checkpoint)).number }) => return false,
        (0, at) | (at, _) => at,
    };
    recovery.pending.store(pending, SeqCst);
    recovery.killed_fiber.store(worker.fiber.load(Relaxed), Relaxed);
    recovery.earlier_cpu_ns.store(recovery.last_cpu_ns.load(Relaxed), Relaxed);
    recovery.was_killed.store(true, Relaxed);
    recovery.needs_thread.store(true, SeqCst);
    worker.selector.store(0, Relaxed);
    worker.in_guest.store(false, Relaxed);
    // Kicks that were sent to the dead thread are lost.
    worker.attention.store(true, Relaxed);
    worker.inherit(worker::current());
    worker.credentials_token.store(NO_CREDENTIALS, Relaxed);
    true
}

/// # Safety
/// `state` must be that of the context which the calling worker was running.
unsafe extern "sysv64" fn leave_guest(state: usize) -> ! {
    // SAFETY: the context's fiber must be inside `Context::run`, which the caller promises.
    unsafe { trap::sinter_leave(state as *mut State, gate::EXIT_INTERRUPT) }
}

/// Goes on where the calling worker is to. Its new thread must be attached.
///
/// # Safety
/// The worker must have a pending checkpoint.
pub(crate) unsafe fn go_on(worker: &'static Worker) -> ! {
    if worker.recovery.was_killed.load(Relaxed) {
        timers::renew();
        ON_NEW_THREAD.get().inspect(|hook| hook());
    }
    let pending = &worker.recovery.pending;
    // SAFETY: only one thread may go on from a checkpoint. A block has one living thread, which clears `pending`.
    unsafe { checkpoint::resume(pending.load(SeqCst), pending.as_ptr()) }
}

/// Whether a call is one step in taking on a guest's user, root or namespaces. A new thread lacks the earlier steps, and
/// the worker would record them as made.
fn changes_identity(number: usize) -> bool {
    use linux::{__NR_capset, __NR_chroot, __NR_setfsgid, __NR_setfsuid, __NR_setgroups, __NR_setns};
    let others = [linux::__NR_setresgid, linux::__NR_setresuid, linux::__NR_umask, linux::__NR_prctl];
    [__NR_capset, __NR_chroot, __NR_setfsgid, __NR_setfsuid, __NR_setgroups, __NR_setns]
        .iter()
        .chain(&others)
        .any(|&it| it as usize == number)
}

/// Whether a call that does not sleep may be made again when its outcome is unknown. Those that may not move a stream
/// on, or name something of the dead process.
#[inline(always)]
pub(crate) fn is_repeatable(number: usize) -> bool {
    !matches!(
        number as u32,
        linux::__NR_sendto
            | linux::__NR_sendmsg
            | linux::__NR_sendmmsg
            | linux::__NR_recvfrom
            | linux::__NR_recvmsg
            | linux::__NR_recvmmsg
            | linux::__NR_tee
            | linux::__NR_lseek
            | linux::__NR_timer_create
            | linux::__NR_timer_settime
            | linux::__NR_timer_delete
    )
}

/// Whether a call must fail because the running fiber took on a guest's user and root on a thread that is dead.
#[inline(always)]
pub(crate) fn is_refused(number: usize) -> bool {
    cfg!(freestanding) && acts_for_guest(number) && worker::any() && {
        let worker = worker::current();
        worker.credentials_token.load(Relaxed) == NO_CREDENTIALS
            && worker.fiber.load(Relaxed) == worker.recovery.killed_fiber.load(Relaxed)
    }
}

/// Whether a call can change something that only the caller's user, root or namespaces keep it from.
#[inline(always)]
fn acts_for_guest(number: usize) -> bool {
    matches!(
        number as u32,
        linux::__NR_openat2
            | linux::__NR_openat
            | linux::__NR_mkdirat
            | linux::__NR_mknodat
            | linux::__NR_symlinkat
            | linux::__NR_linkat
            | linux::__NR_unlinkat
            | linux::__NR_renameat2
            | linux::__NR_truncate
            | linux::__NR_utimensat
            | linux::__NR_fchmod
            | linux::__NR_fchmodat
            | linux::__NR_fchownat
            | linux::__NR_setxattr
            | linux::__NR_removexattr
            | linux::__NR_bind
            | linux::__NR_ioctl
            | linux::__NR_semget
            | linux::__NR_semctl
            | linux::__NR_semtimedop
            | linux::__NR_msgget
            | linux::__NR_msgctl
            | linux::__NR_msgsnd
            | linux::__NR_msgrcv
            | linux::__NR_shmget
            | linux::__NR_shmctl
            | linux::__NR_mq_open
            | linux::__NR_mq_unlink
            | linux::__NR_sethostname
            | linux::__NR_setdomainname
            | linux::__NR_clock_settime
            | linux::__NR_settimeofday
            | linux::__NR_clock_adjtime
    )
}

//! The standby: a host process with the monitor and no guest, which replaces spaces that are killed.
//!
//! It also keeps the pod's descriptor table alive. It sleeps until a space ends. It takes no lock and allocates nothing,
//! since a dead worker may hold any lock.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use linux_raw_sys::general::{EPOLLIN, EPOLLONESHOT};

use crate::errno::{EAGAIN, ENOMEM, Result};
use crate::raw::call;
use crate::sys::event::{Doorbell, Epoll, Event};
use crate::sys::{futex, process};
use crate::worker::{self, Worker};
use crate::{HostFd, Once, arena, recovery, spawn};

/// The standby's exit status when a space was killed in the monitor's own code. It cannot say more without locks.
pub const KILLED_IN_MONITOR: u8 = 124;
/// The same, if the pod had no other space.
pub const ONLY_SPACE_KILLED: u8 = 121;
/// Its status when the host has made no process or thread for a replacement.
pub const NOT_REPLACED: u8 = 120;

/// Memory and pids are often short just after a kill. So making a replacement is tried this often, at this pace.
const ATTEMPTS: usize = 500;
const PAUSE_NS: u64 = 10_000_000;

struct Standby {
    /// The pidfd of every space, with the address of its `HostProcess`.
    spaces: Epoll,
    news: Doorbell,
}

static STANDBY: Once<Standby> = Once::new();
static LIVING: AtomicU32 = AtomicU32::new(0);

/// A space as a host process, or as one after another if it is killed.
#[derive(Default)]
pub struct HostProcess {
    pub(crate) pid: AtomicI32,
    /// The standby's, once it watches.
    descriptor: AtomicI32,
    kills: AtomicU32,
    killed_pid: AtomicI32,
    has_ended: AtomicBool,
    is_reaped: AtomicBool,
}

impl HostProcess {
    /// That of the first space, whose only worker calls this once.
    pub fn first() -> Arc<Self> {
        let (worker, this) = (worker::current(), Arc::<Self>::default());
        this.pid.store(worker.pid(), Relaxed);
        worker.recovery.space.store(this.lease(), SeqCst);
        this
    }

    /// An address that stays valid until [`HostProcess::reap`].
    pub(crate) fn lease(self: &Arc<Self>) -> usize {
        Arc::into_raw(self.clone()) as usize
    }

    /// The host's pid for the space. It changes when the space is replaced.
    pub fn pid(&self) -> i32 {
        self.pid.load(Relaxed)
    }

    /// How often the space has been killed. The count has risen before any of its workers goes on.
    pub fn kills(&self) -> u32 {
        self.kills.load(SeqCst)
    }

    /// The pid that it had when it was last killed.
    pub fn killed_pid(&self) -> i32 {
        self.killed_pid.load(SeqCst)
    }

    /// Whether all its workers have finished, and the process has gone.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Frees the workers' blocks, if it has ended.
    pub fn reap(self: &Arc<Self>) {
        if self.has_ended() && !self.is_reaped.swap(true, SeqCst) {
            self.workers().filter(|worker| worker.pid() != 0).for_each(Worker::recycle);
            // SAFETY: the reference must have been leaked, and be unused. `lease` leaked one for the standby and the
            // blocks, which are done with it, and the flag lets this run once.
            unsafe { Arc::decrement_strong_count(Arc::as_ptr(self)) };
        }
    }

    fn workers(&self) -> impl Iterator<Item = &'static Worker> + use<> {
        workers_of(core::ptr::from_ref(self) as usize)
    }

    /// Has the standby watch the process, whose pidfd is `descriptor`.
    pub(crate) fn watch(&self, descriptor: HostFd) -> Result<()> {
        let event = Event { bits: EPOLLIN | EPOLLONESHOT, token: core::ptr::from_ref(self) as u64 };
        self.descriptor.store(descriptor.number(), SeqCst);
        LIVING.fetch_add(1, SeqCst);
        let added = STANDBY.get().ok_or(EAGAIN).and_then(|standby| standby.spaces.add(&descriptor, event));
        added.map(|()| core::mem::forget(descriptor)).inspect_err(|_| _ = LIVING.fetch_sub(1, SeqCst))
    }

    /// Deals with the end of the process.
    fn settle(&self) {
        drop(HostFd::new(self.descriptor.load(SeqCst) as usize));
        let was_only = LIVING.fetch_sub(1, SeqCst) == 1;
        // A worker that retires has finished just before it releases its last lock.
        let is_stuck = self.workers().any(|worker| worker.recovery.has_finished.load(SeqCst) && worker.holds_lock());
        let unfinished = || self.workers().filter(|worker| !worker.recovery.has_finished.load(SeqCst));
        // SAFETY: the workers' threads must be dead, and they are, since the pidfd of their process is readable.
        if is_stuck || !unfinished().all(|worker| unsafe { recovery::prepare(worker) }) {
            spawn::exit_space(if was_only { ONLY_SPACE_KILLED } else { KILLED_IN_MONITOR });
        }
        let Some(first) = unfinished().max_by_key(|worker| worker.is_first()) else {
            return self.has_ended.store(true, SeqCst);
        };
        self.killed_pid.store(self.pid(), SeqCst);
        self.kills.fetch_add(1, SeqCst);
        first.recovery.needs_thread.store(false, SeqCst);
        // SAFETY: the block must have a pending checkpoint and no thread. It has just been prepared.
        let (pid, descriptor) = insist(|| unsafe { spawn::clone_process(first, replace) });
        self.pid.store(pid, Relaxed);
        if self.watch(descriptor).is_err() {
            spawn::exit_space(NOT_REPLACED);
        }
    }
}

fn workers_of(space: usize) -> impl Iterator<Item = &'static Worker> {
    worker::all().filter(move |worker| worker.recovery.space.load(SeqCst) == space)
}

/// Repeats `attempt` while the host is short of something. If that lasts, it ends the pod.
fn insist<T>(mut attempt: impl FnMut() -> Result<T>) -> T {
    for _ in 0..ATTEMPTS {
        match attempt() {
            Ok(made) => return made,
            Err(EAGAIN | ENOMEM) => futex::wait(&AtomicU32::new(0), 0, Some(PAUSE_NS)),
            Err(_) => break,
        }
    }
    spawn::exit_space(NOT_REPLACED)
}

/// The first code of a replacement.
extern "sysv64" fn replace() -> ! {
    let _ = process::set_name(spawn::SPACE_NAME);
    // SAFETY: the process must have one thread, which has yet to go on. The others are made below.
    insist(|| unsafe { crate::shared::map_all() }.then_some(()).ok_or(ENOMEM));
    let others = workers_of(worker::current().recovery.space.load(SeqCst));
    for other in others.filter(|other| other.recovery.needs_thread.swap(false, SeqCst)) {
        // SAFETY: the block must have a pending checkpoint and no thread, which is what the flag says.
        insist(|| unsafe { spawn::clone_thread(other) });
    }
    spawn::begin()
}

/// The standby's whole life.
unsafe extern "sysv64" fn stand_by(_: usize) -> ! {
    let Some(Standby { spaces, news }) = STANDBY.get() else { spawn::exit_space(NOT_REPLACED) };
    let _ = process::set_name(c"sinter-standby");
    // SAFETY: the kernel must only read the string, and does. A guest's directory would stay busy for good.
    let _ = unsafe { call!(__NR_chdir, c"/".as_ptr()) };
    // SAFETY: no guest may be using the slots, and this process has none.
    unsafe { arena::close_slots() };
    while !spawn::is_orphaned() {
        for &Event { token, .. } in spaces.wait(&mut [Event::default(); 32], None) {
            // SAFETY: the value must be alive. It is leased until `settle` has marked it as ended, which that does last.
            unsafe { &*(token as *const HostProcess) }.settle();
        }
        news.ring();
    }
    spawn::exit_space(0)
}

/// Readies the pod for a standby. The caller must be in `first`, the only space. Returns a descriptor that has an event
/// whenever a space has ended or been replaced.
pub fn prepare(first: &HostProcess) -> Result<HostFd> {
    if STANDBY.get().is_none() {
        let fresh = Standby { spaces: Epoll::new()?, news: Doorbell::new()? };
        STANDBY.get_or_init(|| fresh);
    }
    if LIVING.load(SeqCst) == 0 {
        first.watch(process::open_pidfd(first.pid())?)?;
    }
    HostFd::duplicate_of(STANDBY.get().ok_or(EAGAIN)?.news.descriptor().number())
}

/// Forks the calling space, from which all guests must be left out, to make the standby. Returns its pid.
pub fn start() -> Result<i32> {
    // SAFETY: the function must be sound to call with the argument, and it ignores that.
    unsafe { spawn::fork(stand_by, 0) }.map(|(process, _)| process.pid())
}

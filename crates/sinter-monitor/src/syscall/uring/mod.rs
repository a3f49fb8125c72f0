//! io_uring(7), on the monitor's own files and so on every transport. The host's io_uring has no part in it.
//!
//! | File | Holds |
//! | --- | --- |
//! | this one | The ring as a file, `io_uring_setup` and `io_uring_enter` |
//! | `queues` | The memory that a ring shares with the guest |
//! | `request` | An entry of the submission queue, and what is copied for it |
//! | `engine` | A request's life: links, waits, timeouts and cancellation |
//! | `operations` | One try at each kind of request |
//! | `resources` | Registered files and buffers, provided buffers, and `io_uring_register` |
//! | `moving` | Taking a ring to another domain |
//!
//! A request is tried at once, without waiting. If its file is not ready, it stays on the file's wait queue, and the
//! submitter tries again when its [`Inbox`] says so. A ring's state is locked for all of that, as by Linux's `uring_lock`.

mod engine;
mod moving;
mod operations;
mod queues;
mod request;
mod resources;

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_SYS_ADMIN, O_RDWR};
use linux_raw_sys::io_uring::*;
use sinter_machine::HostFd;

use self::engine::{Engine, State};
pub use self::moving::unpack;
use self::queues::{Parameters, Queues};
pub(super) use self::resources::io_uring_register;
use crate::abi::errno::{EINTR, EINVAL, EOPNOTSUPP, EPERM, ETIME, ETIMEDOUT};
use crate::abi::{Address, Events, Fd, Result, Stat, Timespec};
use crate::aio::Inbox;
use crate::file::{Description, File, OpenFile, Packed, anonymous};
use crate::process::Task;
use crate::signal::SigSet;
use crate::wait::{Mutex, Until, WaitQueue};
use crate::{fs, sched};

/// The flags that are only hints here, or that say how large the queues are.
const SETUP_FLAGS: u32 = IORING_SETUP_SQPOLL
    | IORING_SETUP_SQ_AFF
    | IORING_SETUP_CQSIZE
    | IORING_SETUP_CLAMP
    | IORING_SETUP_ATTACH_WQ
    | IORING_SETUP_SUBMIT_ALL
    | IORING_SETUP_COOP_TASKRUN
    | IORING_SETUP_TASKRUN_FLAG
    | IORING_SETUP_SINGLE_ISSUER
    | IORING_SETUP_DEFER_TASKRUN
    | IORING_SETUP_NO_SQARRAY;
const FEATURES: u32 = IORING_FEAT_SINGLE_MMAP
    | IORING_FEAT_NODROP
    | IORING_FEAT_SUBMIT_STABLE
    | IORING_FEAT_RW_CUR_POS
    | IORING_FEAT_CUR_PERSONALITY
    | IORING_FEAT_FAST_POLL
    | IORING_FEAT_POLL_32BITS
    | IORING_FEAT_SQPOLL_NONFIXED
    | IORING_FEAT_EXT_ARG
    | IORING_FEAT_CQE_SKIP;
const ENTER_FLAGS: u32 = IORING_ENTER_GETEVENTS | IORING_ENTER_SQ_WAKEUP | IORING_ENTER_SQ_WAIT | IORING_ENTER_EXT_ARG;

/// One io_uring.
struct Ring {
    /// Its `IORING_SETUP_*` flags.
    flags: u32,
    queues: Queues,
    state: Mutex<State>,
    completions: WaitQueue,
}

impl Ring {
    fn of(open: &OpenFile) -> Result<&Self> {
        open.downcast().ok_or_else(|| EOPNOTSUPP.because("the descriptor is not an io_uring of this domain"))
    }
}

impl File for Ring {
    fn readiness(&self, _wanted: Events) -> Events {
        self.queues.readiness()
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.completions)
    }

    fn hears_from_host(&self) -> bool {
        true
    }

    fn stat(&self) -> Result<Stat> {
        Ok(anonymous::stat())
    }

    fn link_text(&self) -> Vec<u8> {
        anonymous::link_text("io_uring")
    }

    fn host_fd(&self) -> Option<&HostFd> {
        Some(&self.queues.file)
    }

    fn pack(&self) -> Option<Result<Packed>> {
        Some(moving::pack(self))
    }
}

/// The offset in a file's host descriptor that `mmap` means. A ring's two queues are the same pages.
pub(super) fn mapped_offset(open: &OpenFile, offset: u64) -> u64 {
    if offset == u64::from(IORING_OFF_CQ_RING) && open.downcast::<Ring>().is_some() { 0 } else { offset }
}

/// Whether `kernel.io_uring_disabled` lets the task have a ring.
fn is_allowed(task: &Task) -> bool {
    let setting =
        |name| fs::read_proc(name).ok().and_then(|text| str::from_utf8(&text).ok()?.trim().parse::<u32>().ok());
    let credentials = &task.caller.credentials;
    let is_member = |group| credentials.group.filesystem == group || credentials.groups.contains(&group);
    match setting("sys/kernel/io_uring_disabled") {
        None | Some(0) => true,
        Some(1) => credentials.has(CAP_SYS_ADMIN) || setting("sys/kernel/io_uring_group").is_some_and(is_member),
        Some(_) => false,
    }
}

pub(super) fn io_uring_setup(task: &mut Task, entries: u32, address: Address) -> Result<Fd> {
    if !is_allowed(task) {
        return Err(EPERM.because("kernel.io_uring_disabled forbids it"));
    }
    let mut parameters: Parameters = address.read()?;
    let has = |flags| parameters.flags & flags != 0;
    let lacks_base = (has(IORING_SETUP_DEFER_TASKRUN) && !has(IORING_SETUP_SINGLE_ISSUER))
        || (has(IORING_SETUP_TASKRUN_FLAG) && !has(IORING_SETUP_COOP_TASKRUN | IORING_SETUP_DEFER_TASKRUN));
    if has(!SETUP_FLAGS) || lacks_base || parameters.reserved != [0; 3] {
        return Err(EINVAL.because("the ring cannot have these flags"));
    }
    let queues = Queues::new(entries, &mut parameters)?;
    address.write(&Parameters { features: FEATURES, ..parameters })?;
    let ring = Ring { flags: parameters.flags, queues, state: Mutex::default(), completions: WaitQueue::new() };
    let open = Description::open(ring, O_RDWR);
    inbox_of(task).note_ring(&open);
    task.files.install(&task.caller, open, true)
}

fn inbox_of(task: &mut Task) -> Arc<Inbox> {
    let first = || {
        task.process.has_used_ring.store(true, core::sync::atomic::Ordering::Relaxed);
        Inbox::new(&task.caller)
    };
    task.inbox.get_or_insert_with(first).clone()
}

/// The signal mask and the timeout of `io_uring_enter`.
fn read_wait_options(flags: u32, address: Address, size: usize) -> Result<(Option<SigSet>, Option<u64>)> {
    match flags & IORING_ENTER_EXT_ARG {
        _ if flags & IORING_ENTER_GETEVENTS == 0 => Ok((None, None)),
        0 => Ok((SigSet::read_optional(address, size)?, None)),
        _ if size != size_of::<[usize; 3]>() => Err(EINVAL),
        _ => {
            let [mask, mask_size, timeout]: [usize; 3] = address.read()?;
            let timeout = Address(timeout).read_optional()?.map(Timespec::to_ns_unchecked);
            Ok((SigSet::read_optional(Address(mask), mask_size)?, timeout))
        }
    }
}

pub(super) fn io_uring_enter(
    task: &mut Task,
    fd: Fd,
    to_submit: u32,
    wanted: u32,
    flags: u32,
    options: Address,
    options_size: usize,
) -> Result<u32> {
    if flags & !ENTER_FLAGS != 0 {
        return Err(EINVAL);
    }
    let (open, inbox) = (task.files.get(fd)?, inbox_of(task));
    let (ring, (mask, timeout)) = (Ring::of(&open)?, read_wait_options(flags, options, options_size)?);
    inbox.note_ring(&open);
    inbox.attentively(|| {
        // No thread polls the queue. The guest is told that it sleeps, and so comes here to wake it.
        let is_polled = ring.flags & IORING_SETUP_SQPOLL != 0;
        let taken = Engine::with(task, &open, |engine| engine.submit(if is_polled { u32::MAX } else { to_submit }))??;
        let submitted = if is_polled { to_submit } else { taken };
        if flags & IORING_ENTER_GETEVENTS == 0 || submitted < to_submit {
            read_news(task, &inbox);
            return Ok(submitted);
        }
        let wait = |task: &mut Task| await_completions(task, &open, wanted, Until::timeout(timeout));
        task.with_signal_mask(mask, wait)
            .map(|()| submitted)
            .or_else(|errno| if submitted == 0 { Err(errno) } else { Ok(submitted) })
    })
}

fn await_completions(task: &mut Task, open: &OpenFile, wanted: u32, until: Until) -> Result<()> {
    let (ring, inbox, thread) = (Ring::of(open)?, inbox_of(task), task.caller.thread.clone());
    sched::begin_event_wait(&thread);
    let earlier_timeouts = ring.state.lock().timeouts;
    loop {
        // Another thread's completion may come at any moment.
        let ticket = ring.completions.enlist(&thread, Events::IN, false);
        read_news(task, &inbox);
        let (count, timeouts) = Engine::with(task, open, |engine| (engine.completed(), engine.state.timeouts))?;
        // As on Linux, a timeout that completes ends the wait, however few completions there are.
        let is_enough =
            |count| count >= wanted.min(ring.queues.shape.completion_entries) || timeouts != earlier_timeouts;
        let is_done = count.is_ok_and(is_enough);
        let outcome = match count {
            Ok(_) if is_done => Ok(()),
            Ok(_) if inbox.has_news() && !thread.is_interrupted() => {
                sched::checkpoint(&thread);
                Ok(())
            }
            Ok(_) => crate::wait::block(&thread, until),
            Err(errno) => Err(errno),
        };
        ring.completions.delist(ticket);
        match outcome {
            Ok(()) if !is_done => {}
            _ if count? != 0 || is_done => return Ok(()),
            Err(ETIMEDOUT) => return Err(ETIME),
            _ => return Err(EINTR),
        }
    }
}

fn read_news(task: &mut Task, inbox: &Inbox) {
    let mut news = inbox.take();
    for run in news.make_contiguous().chunk_by(|one, next| one.ring.ptr_eq(&next.ring)) {
        if let Some(open) = run[0].ring.upgrade() {
            let _ = Engine::with(task, &open, |engine| run.iter().for_each(|waker| engine.resume(waker.serial)));
        }
    }
}

/// Goes on with those of the task's requests whose files have become ready.
#[cold]
pub fn attend(task: &mut Task) {
    let inbox = inbox_of(task);
    inbox.attentively(|| read_news(task, &inbox));
    sched::checkpoint(&task.caller.thread);
}

/// Cancels the task's requests, at its end or its exec.
#[cold]
pub fn abandon(task: &mut Task) {
    let Some(inbox) = task.inbox.clone() else { return };
    inbox.attentively(|| {
        let cancel = |task: &mut Task| {
            inbox.rings().iter().for_each(|open| _ = Engine::with(task, open, |engine| engine.cancel_own()));
        };
        cancel(task);
        inbox.await_disk();
        read_news(task, &inbox);
        cancel(task);
    });
    task.inbox = None;
}

//! An epoll instance: epoll(7).
//!
//! Lock order: a watched file's wait queue, the instance's set, a file's close hooks or the graph of nested instances.
//! The instance's own wait queue is woken with the set unlocked.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::{AtomicBool, AtomicU64};

use linux_raw_sys::general::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLEXCLUSIVE, EPOLLWAKEUP};
use sinter_machine::{Guard, Lock, Once};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::nesting::Link;
use super::set::{Entry, Key, Set};
use super::sharing::{Holder, KERNELS, Listed, Sharing};
use crate::abi::errno::{EEXIST, EINVAL, ENOENT, ENOSPC, EPERM};
use crate::abi::{Events, Fd, Result, Stat};
use crate::file::{CloseHook, Description, File, OpenFile, anonymous};
use crate::wait::{Mutex, Observer, WaitQueue};

const MAX_ENTRIES: usize = 1 << 21;
/// What may go with `EPOLLEXCLUSIVE`.
const EXCLUSIVE_BITS: u32 =
    Events::IN.union(Events::OUT).union(Events::ALWAYS).bits() | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE;

/// `struct epoll_event`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct EpollEvent {
    /// The `EPOLL*` bits.
    pub bits: u32,
    /// What the guest wants back.
    pub data: u64,
}

impl EpollEvent {
    #[inline]
    pub(super) fn events(self) -> Events {
        Events::from_bits_truncate(self.bits)
    }
}

#[derive(Default)]
pub(super) struct Shared {
    pub(super) set: Lock<Set>,
    /// For those who watch the instance itself.
    queue: WaitQueue,
}

impl Shared {
    /// Lists an entry that may be ready, and tells those who wait. Returns whether that woke a thread.
    #[inline]
    fn announce(&self, mut set: Guard<Set>, index: usize) -> bool {
        set.mark(index);
        let woke = set.sleepers.wake_one();
        drop(set);
        self.queue.wake(Events::READABLE);
        woke
    }
}

/// An entry's place on its file's wait queue.
pub(super) struct Watcher {
    shared: Arc<Shared>,
    pub(super) index: usize,
    /// The entry's first version.
    pub(super) born: u64,
}

impl Observer for Watcher {
    fn notify(&self, events: Events) -> bool {
        let mut set = self.shared.set.lock();
        if !set.entry_of(self).is_some_and(|entry| entry.wanted().intersects(events)) {
            return false;
        }
        self.shared.announce(set, self.index)
    }
}

impl CloseHook for Watcher {
    fn closed(&self, queue: Option<&WaitQueue>) {
        queue.inspect(|queue| queue.forget(self));
        let mut set = self.shared.set.lock();
        if set.entry_of(self).is_some() {
            set.remove(self.index);
        }
    }
}

/// An epoll instance.
#[derive(Default)]
pub struct Epoll {
    pub(super) shared: Arc<Shared>,
    /// A bit for each scheduler, modulo 64, that has been made to watch the host's files.
    pub(super) schedulers: AtomicU64,
    /// Whether `sharing` holds anything.
    pub(super) is_shared: AtomicBool,
    pub(super) sharing: Once<Mutex<Option<Sharing>>>,
}

#[inline]
pub(super) fn key(fd: Fd, file: &OpenFile) -> Key {
    (Arc::as_ptr(file).addr(), fd.0)
}

/// The file's queue, if epoll can watch it.
#[inline]
fn queue_of(file: &OpenFile) -> Result<&WaitQueue> {
    file.file.wait_queue().ok_or_else(|| EPERM.because("epoll cannot watch this kind of file"))
}

impl Epoll {
    /// `EPERM` if no instance could watch `file`.
    #[inline]
    pub fn check_watchable(file: &OpenFile) -> Result<()> {
        queue_of(file).map(drop)
    }

    /// `epoll_ctl`.
    #[inline]
    pub fn control(&self, holder: Holder, operation: u32, fd: Fd, file: &OpenFile, request: EpollEvent) -> Result<()> {
        let outcome = (!self.is_shared()).then(|| self.control_here(operation, fd, file, request));
        match outcome {
            Some(outcome) if !self.is_shared() => outcome,
            _ => self.control_shared(holder, (operation, fd, file, request), outcome),
        }
    }

    #[inline]
    pub(super) fn control_here(&self, operation: u32, fd: Fd, file: &OpenFile, request: EpollEvent) -> Result<()> {
        match operation {
            EPOLL_CTL_ADD => self.add(fd, file, request),
            EPOLL_CTL_MOD => self.modify(fd, file, request),
            EPOLL_CTL_DEL => self.delete(fd, file).map(drop),
            _ => Err(EINVAL),
        }
    }

    /// `EPOLL_CTL_ADD`, for an entry that is this domain's alone.
    pub fn add(&self, fd: Fd, file: &OpenFile, request: EpollEvent) -> Result<()> {
        let (key, inner, exclusive) = (key(fd, file), file.downcast::<Self>(), request.bits & EPOLLEXCLUSIVE != 0);
        if exclusive && (inner.is_some() || request.bits & !EXCLUSIVE_BITS != 0) {
            return Err(EINVAL.because("EPOLLEXCLUSIVE does not go with these events or this file"));
        }
        let hears_from_host = file.file.hears_from_host();
        let mut set = self.shared.set.lock();
        let present = set.by_key.get(&key).copied();
        if present.is_some_and(|index| set.entries[index].request.is_some()) {
            return Err(EEXIST);
        }
        let link = inner.map(|inner| Link::new(self.id(), inner.id(), fd.0)).transpose()?;
        let index = present.map_or_else(|| self.insert(&mut set, key, file), Ok)?;
        let entry = &mut set.entries[index];
        entry.link = link.map(Box::new);
        if exclusive {
            entry.observed = Events::empty();
        }
        self.apply(set, index, file, request, hears_from_host)
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    fn insert(&self, set: &mut Set, key: Key, file: &OpenFile) -> Result<usize> {
        if set.entries.len() >= MAX_ENTRIES {
            return Err(ENOSPC);
        }
        // When the entries are full, they move to a block of twice the size.
        let is_full = set.entries.len() == set.entries.capacity();
        sinter_machine::heap::check_room(if is_full { 2 * set.entries.len() * size_of::<Entry>() } else { 0 })?;
        let index = set.entries.vacant_key();
        let watcher = Arc::new(Watcher { shared: self.shared.clone(), index, born: set.next_version() });
        let hook: Weak<Watcher> = Arc::downgrade(&watcher);
        file.on_close(hook);
        set.by_key.insert(key, index);
        Ok(set.entries.insert(Entry::new(key, file, watcher)))
    }

    /// The entries that are not the kernel's.
    pub fn requests(&self) -> Vec<Listed> {
        let set = self.shared.set.lock();
        let own = set.entries.iter().filter(|(_, entry)| entry.key.1 != KERNELS.0);
        own.filter_map(|(_, entry)| Some((entry.key.1, entry.key.0, entry.request?))).collect()
    }

    /// Their numbers and files.
    pub(super) fn files(&self) -> Vec<(Fd, OpenFile)> {
        let set = self.shared.set.lock();
        let own = set.entries.iter().filter(|(_, entry)| entry.key.1 != KERNELS.0 && entry.request.is_some());
        let files: Vec<_> = own.map(|(_, entry)| (Fd(entry.key.1), entry.file.clone())).collect();
        drop(set);
        files.into_iter().filter_map(|(fd, file)| Some((fd, file.upgrade()?))).collect()
    }

    pub(super) fn has(&self, fd: Fd, file: &OpenFile) -> bool {
        self.find(fd, file).is_ok()
    }

    /// `EPOLL_CTL_MOD`.
    pub(super) fn modify(&self, fd: Fd, file: &OpenFile, request: EpollEvent) -> Result<()> {
        if request.bits & EPOLLEXCLUSIVE != 0 {
            return Err(EINVAL.because("EPOLLEXCLUSIVE is only for adding"));
        }
        let hears_from_host = file.file.hears_from_host();
        let (set, index) = self.find(fd, file)?;
        if set.entries[index].is_exclusive() {
            return Err(EINVAL.because("an exclusive entry cannot be changed"));
        }
        self.apply(set, index, file, request, hears_from_host)
    }

    /// `EPOLL_CTL_DEL`. Returns what the entry asked for.
    pub(super) fn delete(&self, fd: Fd, file: &OpenFile) -> Result<EpollEvent> {
        let (mut set, index) = self.find(fd, file)?;
        let request = set.entries[index].request.ok_or(ENOENT)?;
        if set.entries[index].is_exclusive() || set.entries[index].link.is_some() {
            // Servers delete and add an exclusive entry to go to the end of the file's queue, so it does not linger.
            let entry = set.remove(index);
            drop(set);
            queue_of(file)?.forget(&*entry.watcher);
        } else {
            set.request(index, None, false);
        }
        Ok(request)
    }

    #[inline]
    fn find(&self, fd: Fd, file: &OpenFile) -> Result<(Guard<'_, Set>, usize)> {
        let set = self.shared.set.lock();
        let index = set.by_key.get(&key(fd, file)).copied().filter(|&index| set.entries[index].request.is_some());
        Ok((set, index.ok_or(ENOENT)?))
    }

    /// Gives an entry a new request, and lists it if the file may be ready.
    #[inline]
    fn apply(
        &self,
        mut set: Guard<Set>,
        index: usize,
        file: &OpenFile,
        request: EpollEvent,
        from_host: bool,
    ) -> Result<()> {
        let request = EpollEvent { bits: request.bits | Events::ALWAYS.bits(), ..request };
        let wanted = request.events();
        set.request(index, Some(request), from_host);
        // Asking the host costs a syscall, which the next wait would repeat.
        let is_asked_later = from_host && set.sleepers.is_empty() && self.shared.queue.interest().is_empty();
        if is_asked_later {
            set.mark(index);
        }
        let (born, entry) = (set.entries[index].watcher.born, &mut set.entries[index]);
        let is_observed = entry.observed.contains(wanted);
        if let Some(events) = entry.posted().filter(|_| is_observed) {
            if events.intersects(wanted) {
                self.shared.announce(set, index);
            }
            return Ok(());
        }
        if is_observed {
            drop(set);
        } else {
            entry.observed |= wanted;
            let watcher = entry.watcher.clone();
            self.observe(set, &watcher, queue_of(file)?);
            if is_asked_later {
                // A wait may have come and gone before the watcher was on the queue.
                watcher.notify(wanted);
            }
        }
        if !is_asked_later && file.file.readiness(wanted).intersects(wanted) {
            let set = self.shared.set.lock();
            if set.entries.get(index).is_some_and(|entry| entry.watcher.born == born && !entry.wanted().is_empty()) {
                self.shared.announce(set, index);
            }
        }
        Ok(())
    }

    /// Tells the file's queue what an entry observes, again if that changes meanwhile.
    fn observe<'a>(&'a self, mut set: Guard<'a, Set>, watcher: &Arc<Watcher>, queue: &WaitQueue) {
        let mut told = None;
        loop {
            let present = set.entry_of(watcher).map(|entry| (entry.observed, entry.is_exclusive()));
            drop(set);
            match present {
                None => return queue.forget(&**watcher),
                _ if present == told => return,
                Some((observed, exclusive)) => queue.observe(watcher.clone(), observed, exclusive),
            }
            (told, set) = (present, self.shared.set.lock());
        }
    }
}

impl File for Epoll {
    fn seek(&self, _offset: i64, _whence: u32) -> Result<u64> {
        Ok(0)
    }

    fn readiness(&self, _wanted: Events) -> Events {
        if self.has_events() { Events::READABLE } else { Events::empty() }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.shared.queue)
    }

    fn hears_from_host(&self) -> bool {
        self.shared.set.lock().host_entries != 0
    }

    fn stat(&self) -> Result<Stat> {
        Ok(anonymous::stat())
    }

    fn details(&self) -> String {
        let set = self.shared.set.lock();
        let entries =
            set.entries.iter().filter_map(|(_, entry)| Some((entry.key.1, entry.request?, entry.file.clone())));
        let entries: Vec<_> = entries.collect();
        drop(set);
        let line = |(fd, EpollEvent { bits, data }, file): (i32, _, Weak<Description>)| {
            let file = file.upgrade()?;
            if fd == KERNELS.0 {
                let text = crate::fs::descriptor_info(file.file.host_fd()?).ok()?;
                let text = String::from_utf8_lossy(&text);
                return Some(text.split_inclusive('\n').filter(|line| line.starts_with("tfd:")).collect());
            }
            let Stat { inode, device, .. } = file.file.stat().ok()?;
            Some(format!("tfd: {fd:8} events: {bits:8x} data: {data:16x}  pos:0 ino:{inode:x} sdev:{device:x}\n"))
        };
        entries.into_iter().filter_map(line).collect()
    }

    fn link_text(&self) -> Vec<u8> {
        anonymous::link_text("eventpoll")
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        let set = mem::take(&mut *self.shared.set.lock());
        for (_, entry) in set.entries {
            // The watcher of a file that is closing takes itself off the queue.
            if let Some(file) = entry.file.upgrade() {
                file.file.wait_queue().inspect(|queue| queue.forget(&*entry.watcher));
            }
        }
    }
}

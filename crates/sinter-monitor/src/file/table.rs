//! A guest's descriptor table.
//!
//! Whatever leaves the table is returned, to be [closed](Descriptors::close) after the table's lock is released.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::num::NonZeroU64;
use core::ops::RangeInclusive;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{O_PATH, RLIMIT_NOFILE};
use sinter_machine::descriptor_cache::{Cache, Owner, Use};
use sinter_machine::sys::io::Way;
use sinter_machine::{HostFd, Lock, heap};

use super::{Description, OpenFile};
use crate::abi::errno::{EBADF, EMFILE};
use crate::abi::{Fd, Result};
use crate::identity::Caller;

/// No descriptor reaches this number, whatever the limit (Linux's default `fs.nr_open`).
pub const MAX_DESCRIPTORS: u64 = 1 << 20;

/// When the host's table is nearly full, a process with this many descriptors gets no more of it.
const FAIR_SHARE: usize = 256;

/// What a table keeps until it closes any descriptor for a certain file: its record locks.
pub trait Tie: Any + Send + Sync {
    /// A descriptor for `closed` has been closed. Returns whether that ends the tie. It may sleep.
    fn cut(&self, closed: &Description) -> bool;
}

/// A file for the length of one call. See [`Descriptors::borrow`].
pub type FileUse<'a> = Use<'a, Description>;

struct Slot {
    file: Owner<Description>,
    close_on_exec: bool,
}

impl Slot {
    fn new(file: OpenFile, close_on_exec: bool) -> Self {
        Self { file: Owner::new(file), close_on_exec }
    }
}

impl Clone for Slot {
    fn clone(&self) -> Self {
        Self::new(self.file.value().clone(), self.close_on_exec)
    }
}

#[derive(Default)]
struct Table {
    slots: Vec<Option<Slot>>,
    /// No slot below this one is free.
    first_free: usize,
    ties: Vec<Arc<dyn Tie>>,
}

/// The descriptors of the tasks that share a table.
pub struct Descriptors {
    table: Lock<Table>,
    /// Spares most closes a second use of the lock.
    has_had_ties: AtomicBool,
    /// With a descriptor in its low half, the key under which that descriptor's file is cached.
    cache_keys: NonZeroU64,
}

impl From<Table> for Descriptors {
    fn from(table: Table) -> Self {
        static TABLES: AtomicU64 = AtomicU64::new(0);
        const TOP: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();
        Self {
            table: Lock::new(table),
            has_had_ties: AtomicBool::new(false),
            cache_keys: TOP | TABLES.fetch_add(1 << 32, Relaxed),
        }
    }
}

fn limit(caller: &Caller) -> usize {
    caller.limits.soft(RLIMIT_NOFILE).min(MAX_DESCRIPTORS) as usize
}

impl Table {
    fn slot(&mut self, fd: Fd) -> Result<&mut Slot> {
        self.slots.get_mut(fd.0 as usize).and_then(Option::as_mut).ok_or(EBADF)
    }

    fn find_free(&mut self, lowest: usize, limit: usize) -> Result<usize> {
        let start = lowest.max(self.first_free);
        let index = start + self.slots.iter().skip(start).take_while(|slot| slot.is_some()).count();
        if lowest <= self.first_free {
            self.first_free = index;
        }
        if index >= limit {
            return Err(EMFILE.because("the process has reached RLIMIT_NOFILE"));
        }
        // Whatever a guest can keep a descriptor for has been made just before.
        heap::check_room(0)?;
        self.reserve(index).map(|()| index)
    }

    fn reserve(&mut self, index: usize) -> Result<()> {
        let more = (index + 1).saturating_sub(self.slots.len());
        heap::reserve(&mut self.slots, more)
    }

    fn put(&mut self, index: usize, slot: Slot) -> Option<OpenFile> {
        if index >= self.slots.len() {
            self.slots.resize(index + 1, None);
        }
        self.slots[index].replace(slot).map(|old| old.file.into_value())
    }

    fn take(&mut self, index: usize) -> Option<OpenFile> {
        let slot = self.slots.get_mut(index)?.take()?;
        self.first_free = self.first_free.min(index);
        Some(slot.file.into_value())
    }
}

impl Descriptors {
    /// The file of a descriptor, for calls that do not take one opened with `O_PATH`.
    #[inline]
    pub fn get(&self, fd: Fd) -> Result<OpenFile> {
        self.get_any(fd).and_then(|file| if file.flags() & O_PATH == 0 { Ok(file) } else { Err(EBADF) })
    }

    /// The file of any descriptor.
    #[inline]
    pub fn get_any(&self, fd: Fd) -> Result<OpenFile> {
        self.table.lock().slot(fd).map(|slot| slot.file.value().clone())
    }

    /// Like [`Descriptors::get`], for the hottest calls: a task that keeps using a descriptor takes no lock for it.
    #[inline(always)]
    pub fn borrow<'a>(&self, cache: &'a Cache<Description>, fd: Fd) -> Result<FileUse<'a>> {
        let key = self.cache_key(fd);
        match cache.find(key) {
            Some(file) => Ok(file),
            None => self.look_up(cache, fd, key).map(Use::from).ok_or(EBADF),
        }
    }

    /// Gives `transfer` the host's descriptor for a [stored](super::File::stored) file that the task keeps using.
    #[inline(always)]
    pub fn take_shortcut<R>(
        &self,
        cache: &Cache<Description>,
        (fd, way): (Fd, Way),
        transfer: impl FnOnce(&HostFd) -> R,
    ) -> Option<R> {
        cache.take_shortcut(self.cache_key(fd), way, transfer)
    }

    #[inline(always)]
    fn cache_key(&self, fd: Fd) -> NonZeroU64 {
        self.cache_keys | u64::from(fd.0 as u32)
    }

    #[inline(never)]
    fn look_up(&self, cache: &Cache<Description>, fd: Fd, key: NonZeroU64) -> Option<OpenFile> {
        let mut table = self.table.lock();
        let slot = table.slot(fd).ok().filter(|slot| slot.file.value().flags() & O_PATH == 0)?;
        Some(slot.file.look_up(cache, key))
    }

    /// Gives a file the lowest free number.
    pub fn install(&self, caller: &Caller, file: OpenFile, close_on_exec: bool) -> Result<Fd> {
        self.install_from(caller, 0, file, close_on_exec)
    }

    /// Gives a file the lowest free number from `lowest` on.
    pub fn install_from(&self, caller: &Caller, lowest: usize, file: OpenFile, close_on_exec: bool) -> Result<Fd> {
        let is_scarce = file.file.host_fd().is_some_and(HostFd::is_scarce);
        let mut table = self.table.lock();
        let index = table.find_free(lowest, limit(caller))?;
        if is_scarce && index >= FAIR_SHARE && Arc::strong_count(&file) == 1 {
            return Err(EMFILE.because("the pod's last host descriptors are kept for processes that have few"));
        }
        table.put(index, Slot::new(file, close_on_exec));
        Ok(Fd(index as i32))
    }

    /// Fails as [`Descriptors::install`] would now. For calls whose effects cannot be undone.
    pub fn check_room(&self, caller: &Caller) -> Result<()> {
        self.table.lock().find_free(0, limit(caller)).map(drop)
    }

    /// Gives a file the number `fd`, and returns what had it.
    pub fn replace(&self, caller: &Caller, fd: Fd, file: OpenFile, close_on_exec: bool) -> Result<Option<OpenFile>> {
        if fd.0 as usize >= limit(caller) {
            return Err(EBADF.because("the number is negative or beyond RLIMIT_NOFILE"));
        }
        let mut table = self.table.lock();
        table.reserve(fd.0 as usize)?;
        Ok(table.put(fd.0 as usize, Slot::new(file, close_on_exec)))
    }

    /// A table of descriptors that come from outside the pod. Those with impossible numbers are left out.
    pub fn inherit(files: impl IntoIterator<Item = (Fd, OpenFile)>) -> Self {
        let mut table = Table::default();
        for (fd, file) in files.into_iter().filter(|(fd, _)| (fd.0 as u64) < MAX_DESCRIPTORS) {
            table.put(fd.0 as usize, Slot::new(file, false));
        }
        table.into()
    }

    /// Frees a number.
    pub fn remove(&self, fd: Fd) -> Result<OpenFile> {
        self.table.lock().take(fd.0 as usize).ok_or(EBADF)
    }

    /// Frees the numbers that `choose` picks, given each with its close-on-exec flag.
    pub(super) fn remove_where(&self, mut choose: impl FnMut(usize, bool) -> bool) -> Vec<OpenFile> {
        let mut table = self.table.lock();
        let numbers = 0..table.slots.len();
        let take_if_chosen = |index: usize| {
            let chosen = table.slots[index].as_ref().is_some_and(|slot| choose(index, slot.close_on_exec));
            chosen.then(|| table.take(index))?
        };
        numbers.filter_map(take_if_chosen).collect()
    }

    /// Whether the table has any tie.
    #[inline]
    pub fn has_ties(&self) -> bool {
        self.has_had_ties.load(Relaxed) && !self.table.lock().ties.is_empty()
    }

    /// Tells the ties that a descriptor for `closed` has been closed.
    #[inline]
    pub(super) fn cut_ties(&self, closed: &Description) {
        if self.has_ties() && closed.flags() & O_PATH == 0 {
            for tie in self.ties().iter().filter(|tie| tie.cut(closed)) {
                self.table.lock().ties.retain(|other| !Arc::ptr_eq(other, tie));
            }
        }
    }

    /// The table's ties, oldest first.
    pub fn ties(&self) -> Vec<Arc<dyn Tie>> {
        self.table.lock().ties.clone()
    }

    /// Adds a tie.
    pub fn tie(&self, tie: Arc<dyn Tie>) {
        self.has_had_ties.store(true, Relaxed);
        self.table.lock().ties.push(tie);
    }

    /// Whether exec closes a descriptor.
    pub fn closes_on_exec(&self, fd: Fd) -> Result<bool> {
        self.table.lock().slot(fd).map(|slot| slot.close_on_exec)
    }

    /// Sets whether exec closes a descriptor.
    pub fn set_close_on_exec(&self, fd: Fd, closes: bool) -> Result<()> {
        self.table.lock().slot(fd).map(|slot| slot.close_on_exec = closes)
    }

    /// Makes exec close every descriptor in a range.
    pub fn close_range_on_exec(&self, range: RangeInclusive<usize>) {
        let mut table = self.table.lock();
        let slots = table.slots.iter_mut().take(range.end().saturating_add(1)).skip(*range.start());
        slots.flatten().for_each(|slot| slot.close_on_exec = true);
    }

    /// A number above every descriptor, rounded as Linux rounds the size of its table.
    pub fn capacity(&self) -> usize {
        self.table.lock().slots.len().max(64).next_power_of_two()
    }

    /// Every descriptor, in ascending order.
    pub fn list(&self) -> Vec<(Fd, OpenFile)> {
        let table = self.table.lock();
        (0..).zip(&table.slots).filter_map(|(fd, slot)| Some((Fd(fd), slot.as_ref()?.file.value().clone()))).collect()
    }

    /// A copy, for a task that stops sharing the table.
    pub fn duplicate(&self) -> Result<Self> {
        let (table, mut slots) = (self.table.lock(), Vec::new());
        heap::reserve(&mut slots, table.slots.len())?;
        slots.extend_from_slice(&table.slots);
        Ok(Table { slots, first_free: table.first_free, ties: Vec::new() }.into())
    }
}

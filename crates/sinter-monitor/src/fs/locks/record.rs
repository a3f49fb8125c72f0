//! Record locks, which belong to a descriptor table.
//!
//! The host would take the whole pod for one owner. So each table takes its locks on a file through an open file of its
//! own, with the host's open-file-description locks, and lets go when it closes any descriptor for that file.
//!
//! Lock order: a holder's handle, `SHARED_TURN`, `HANDLES` or the ledger. The first two may be held over a host call, but not a wait.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::any::Any;

use linux_raw_sys::general::{
    F_RDLCK, F_UNLCK, F_WRLCK, O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY, S_IFREG, SEEK_CUR, SEEK_END, SEEK_SET, flock,
};
use serde::{Deserialize, Serialize};
use sinter_machine::sys::file;
use sinter_machine::sys::path::How;
use sinter_machine::{HostFd, Lock, Once};

use super::ledger::{self, Key, Owner, Range};
use super::lock_file;
use crate::abi::errno::{EAGAIN, EBADF, EINVAL, ENOLCK, ETIMEDOUT};
use crate::abi::{Pid, Result};
use crate::file::{Description, Descriptors, File, Tie};
use crate::fs::{HostFile, own, type_of};
use crate::identity::{self, Caller};
use crate::sched::{host_call, slow_host_call};
use crate::wait::{self, Mutex, Until};

/// How often a waiter tries again that the host cannot make wait.
const RETRY_NS: u64 = 2_000_000;

/// Makes asking the ledger and taking the lock one step, for handles that are shared.
static SHARED_TURN: Once<Mutex<()>> = Once::new();
/// Every handle that is a table's own, with its process.
static HANDLES: Lock<BTreeMap<Key, (Pid, Weak<Handle>)>> = Lock::new(BTreeMap::new());

/// The host's open file through which a table locks.
struct Handle {
    descriptor: HostFd,
    is_readable: bool,
    is_writable: bool,
    /// Whether it is the guest's own open file, because the pod may not open the file again. Other tables may then lock
    /// through the same one, and only the ledger tells them apart.
    is_shared: bool,
}

impl Handle {
    /// Opens the file for writing only if the guest has. Otherwise inotify would report a write, and the host would
    /// refuse to execute the file.
    fn open(open: &Description, file: &HostFile) -> Result<Arc<Self>> {
        let modes: &[u32] = match (type_of(&file.stat()?), open.is_readable(), open.is_writable()) {
            (S_IFREG, _, false) => &[O_RDONLY],
            (S_IFREG, true, true) => &[O_RDWR],
            (S_IFREG, false, true) => &[O_RDWR, O_WRONLY],
            _ => &[],
        };
        host_call(|| {
            identity::assume_pod()?;
            for &mode in modes {
                let how = How { flags: (mode | O_NONBLOCK).into(), ..How::default() };
                if let Ok(descriptor) = own::reopen(file.descriptor(), how) {
                    let (is_readable, is_writable) = (mode != O_WRONLY, mode != O_RDONLY);
                    return Ok(Self { descriptor, is_readable, is_writable, is_shared: false });
                }
            }
            let (is_readable, is_writable) = (open.is_readable(), open.is_writable());
            Ok(Self { descriptor: file::duplicate(file.descriptor())?, is_readable, is_writable, is_shared: true })
        })
        .map(Arc::new)
    }

    fn allows(&self, kind: u32) -> bool {
        (kind != F_RDLCK || self.is_readable) && (kind != F_WRLCK || self.is_writable)
    }

    fn try_set(&self, range: Range) -> Result<()> {
        host_call(|| file::set_range_lock(&self.descriptor, &range.to_flock(0), false))
    }
}

/// The locks of one table on one file.
struct Holder {
    key: Key,
    pid: Pid,
    /// Made with the first lock, and gone once the table has closed the file.
    handle: Mutex<Option<Arc<Handle>>>,
}

impl Holder {
    /// Sets a lock through `locker`'s descriptor. If another owner is in the way, returns the handle to wait on.
    fn try_set(&self, locker: &Locker, range: Range) -> Result<Option<Arc<Handle>>> {
        let mut slot = self.handle.lock();
        let handle = match slot.clone() {
            Some(handle) if handle.allows(range.kind) => handle,
            old => {
                // Read locks move with no gap, since two open files can have the same one. Write locks cannot move.
                let new = Handle::open(locker.open, locker.file)?;
                let moved = ledger::held(self.key).into_iter().try_for_each(|held| new.try_set(held));
                moved.map_err(|_| ENOLCK.because("the pod may not open the file for both kinds of lock"))?;
                old.map_or(Ok(()), |old| old.try_set(Range::RELEASE))?;
                if !new.is_shared {
                    HANDLES.lock().insert(self.key, (self.pid, Arc::downgrade(&new)));
                }
                slot.insert(new).clone()
            }
        };
        let _turn = handle.is_shared.then(|| SHARED_TURN.get_or_init(|| Mutex::new(())).lock());
        if handle.is_shared && ledger::conflict(self.key, range).is_some() {
            return Ok(Some(handle));
        }
        match handle.try_set(range) {
            Err(EAGAIN) => Ok(Some(handle)),
            outcome => outcome.map(|()| ledger::record(self.key, self.pid, range)).map(|()| None),
        }
    }

    /// Waits on `handle` until the lock is worth another try.
    fn wait(&self, caller: &Caller, handle: &Arc<Handle>, range: Range) -> Result<()> {
        if handle.is_shared {
            let paused = wait::block(&caller.thread, Until::timeout(Some(RETRY_NS)));
            return if paused == Err(ETIMEDOUT) { Ok(()) } else { paused };
        }
        slow_host_call(|| file::set_range_lock(&handle.descriptor, &range.to_flock(0), true))
    }
}

impl Tie for Holder {
    fn cut(&self, closed: &Description) -> bool {
        let is_same = lock_file::locked_inode(closed) == Some(self.key.0);
        if is_same && let Some(handle) = self.handle.lock().take() {
            release(self.key, &handle);
            host_call(|| drop(handle));
        }
        is_same
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.handle.try_lock().and_then(|mut slot| slot.take()).inspect(|handle| release(self.key, handle));
    }
}

fn release(key: Key, handle: &Handle) {
    let ranges = if handle.is_shared { ledger::held(key) } else { alloc::vec![Range::RELEASE] };
    for mut range in ranges {
        range.kind = F_UNLCK;
        // Unlocking whole locks needs no memory, and so cannot fail.
        let _ = file::set_range_lock(&handle.descriptor, &range.to_flock(0), false);
    }
    ledger::record(key, 0, Range::RELEASE);
    HANDLES.lock().remove(&key);
}

/// The process of another owner that has exactly this lock. The ledger hears of a lock only after the host has granted
/// it, so where it knows of none the host's `fdinfo` is asked.
pub(super) fn holder_of(key @ (inode, asker): Key, lock: &flock) -> Option<Pid> {
    ledger::holder_of(key, Range::new(lock, 0).ok()?).or_else(|| {
        let range = match lock.l_len {
            0 => format!(" {} EOF", lock.l_start),
            length => format!(" {} {}", lock.l_start, lock.l_start + (length - 1)),
        };
        let is_it = |line: &[u8]| line.starts_with(b"lock:") && line.ends_with(range.as_bytes());
        let has_it = |handle: Arc<Handle>| {
            own::descriptor_info(&handle.descriptor).is_ok_and(|text| text.split(|&byte| byte == b'\n').any(is_it))
        };
        let handles = HANDLES.lock();
        let others = handles.range((inode, 0)..=(inode, Owner::MAX)).filter(|((_, owner), _)| *owner != asker);
        let others: Vec<_> = others.map(|(_, other)| other.clone()).collect();
        drop(handles);
        others.into_iter().find(|(_, handle)| handle.upgrade().is_some_and(has_it)).map(|(pid, _)| pid)
    })
}

/// The locks of one table on one file, on their way to another monitor.
#[derive(Serialize, Deserialize)]
pub struct HeldLocks {
    inode: ledger::Inode,
    ranges: Vec<Range>,
    /// As the fields of a [`Handle`].
    flags: [bool; 3],
}

fn holders(table: &Descriptors) -> impl Iterator<Item = Arc<Holder>> {
    table.ties().into_iter().filter_map(|tie| (tie as Arc<dyn Any + Send + Sync>).downcast::<Holder>().ok())
}

/// A table's locks, each with the open file that bears them.
pub fn export(table: &Descriptors) -> Result<Vec<(HeldLocks, HostFd)>> {
    let export = |holder: Arc<Holder>| {
        let handle = holder.handle.lock().clone()?;
        let flags = [handle.is_readable, handle.is_writable, handle.is_shared];
        let held = HeldLocks { inode: holder.key.0, ranges: ledger::held(holder.key), flags };
        Some(file::duplicate(&handle.descriptor).map(|descriptor| (held, descriptor)))
    };
    holders(table).filter_map(export).collect()
}

/// Forgets a table's locks without releasing them, since another monitor has them now.
pub fn disown(table: &Descriptors) {
    for holder in holders(table) {
        holder.handle.lock().take();
        ledger::record(holder.key, 0, Range::RELEASE);
        HANDLES.lock().remove(&holder.key);
    }
}

/// Gives the table of the process `pid` the locks that it had in another monitor.
pub fn import(table: &Descriptors, pid: Pid, locks: Vec<(HeldLocks, HostFd)>) {
    for (HeldLocks { inode, ranges, flags: [is_readable, is_writable, is_shared] }, descriptor) in locks {
        let (key, handle) =
            ((inode, core::ptr::from_ref(table).addr()), Handle { descriptor, is_readable, is_writable, is_shared });
        let handle = Arc::new(handle);
        ranges.into_iter().for_each(|range| ledger::record(key, pid, range));
        if !is_shared {
            HANDLES.lock().insert(key, (pid, Arc::downgrade(&handle)));
        }
        table.tie(Arc::new(Holder { key, pid, handle: Mutex::new(Some(handle)) }));
    }
}

/// A descriptor through which a process uses record locks.
pub struct Locker<'a> {
    /// Who uses it.
    pub caller: &'a Caller,
    /// Its table, which owns the locks.
    pub table: &'a Descriptors,
    /// The descriptor's open file.
    pub open: &'a Description,
    /// The host file that bears its locks.
    pub file: &'a HostFile,
}

impl Locker<'_> {
    fn key(&self) -> Result<Key> {
        Ok((self.file.inode()?, core::ptr::from_ref(self.table).addr()))
    }

    fn holder(&self, key: Key) -> Option<Arc<Holder>> {
        holders(self.table).find(|it| it.key == key)
    }

    fn holder_or_new(&self, key: Key) -> Arc<Holder> {
        self.holder(key).unwrap_or_else(|| {
            let fresh = Arc::new(Holder { key, pid: self.caller.pid, handle: Mutex::new(None) });
            self.table.tie(fresh.clone());
            // Of two threads that race, both go on with the holder that came first.
            self.holder(key).unwrap_or(fresh)
        })
    }

    fn range(&self, lock: &flock) -> Result<Range> {
        let origin = match lock.l_whence as u32 {
            SEEK_SET => 0,
            SEEK_CUR => self.file.seek(0, SEEK_CUR).unwrap_or(0) as i64,
            SEEK_END => self.file.stat()?.size,
            _ => return Err(EINVAL),
        };
        Range::new(lock, origin)
    }

    /// `F_GETLK`.
    pub fn test(&self, lock: flock) -> Result<flock> {
        if ![F_RDLCK, F_WRLCK].contains(&(lock.l_type as u32)) {
            return Err(EINVAL);
        }
        let (key, range) = (self.key()?, self.range(&lock)?);
        let handle = self.holder(key).and_then(|holder| holder.handle.lock().clone());
        let asker = handle.as_ref().map_or(&**self.file.descriptor(), |handle| &handle.descriptor);
        let found = super::test(asker, key, range.to_flock(0))?;
        if found.l_type != F_UNLCK as i16 {
            return Ok(found);
        }
        Ok(ledger::conflict(key, range).unwrap_or(flock { l_type: found.l_type, ..lock }))
    }

    /// `F_SETLK`, or `F_SETLKW`.
    pub fn set(&self, lock: flock, wait: bool) -> Result<()> {
        let (key, range) = (self.key()?, self.range(&lock)?);
        if (range.kind == F_RDLCK && !self.open.is_readable()) || (range.kind == F_WRLCK && !self.open.is_writable()) {
            return Err(EBADF);
        }
        loop {
            let holder = self.holder_or_new(key);
            let Some(handle) = holder.try_set(self, range)? else { return Ok(()) };
            if !wait {
                return Err(EAGAIN);
            }
            let thread = Arc::as_ptr(&self.caller.thread).addr();
            ledger::wait_for(key, range, thread, || holder.wait(self.caller, &handle, range))?;
            // The next try finds the lock on the same handle, and records it. Another thread may have replaced the
            // handle meanwhile, and then the lock goes with this last reference.
        }
    }
}

//! Host files that bear the locks of the monitor's own pipes, sockets and other files.
//!
//! Each description that is locked gets a lock file: an open file, with the same access mode, of an empty file in memory
//! that stands for its inode. The host then applies its rules for locks to those.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{MFD_CLOEXEC, O_ACCMODE};
use sinter_machine::sys::file;
use sinter_machine::sys::path::How;
use sinter_machine::{HostFd, Lock};

use crate::abi::Result;
use crate::file::{CloseHook, Description, OpenFile};
use crate::fs::{HostFile, own};
use crate::identity;
use crate::sched::host_call;
use crate::wait::WaitQueue;

struct LockFile {
    /// The address of the description that it serves.
    owner: usize,
    /// The device and inode numbers of that description's file.
    inode: (u64, u64),
    /// What the lock files of one inode are opened from.
    origin: Arc<HostFd>,
    file: OpenFile,
}

static LOCK_FILES: Lock<Vec<Arc<LockFile>>> = Lock::new(Vec::new());

impl CloseHook for LockFile {
    fn closed(&self, _queue: Option<&WaitQueue>) {
        // The caller's reference is the last, so the file is not closed under the lock.
        LOCK_FILES.lock().retain(|entry| entry.owner != self.owner);
    }
}

fn inode_of(open: &Description) -> Result<(u64, u64)> {
    open.file.stat().map(|stat| (stat.device, stat.inode))
}

fn find(is_wanted: impl Fn(&LockFile) -> bool) -> Option<Arc<LockFile>> {
    LOCK_FILES.lock().iter().find(|entry| is_wanted(entry)).cloned()
}

impl LockFile {
    fn new(open: &Description, owner: usize) -> Result<Arc<Self>> {
        let (inode, mode) = (inode_of(open)?, open.flags() & O_ACCMODE);
        let origin = find(|entry| entry.inode == inode).map(|entry| entry.origin.clone());
        host_call(|| {
            identity::assume_pod()?;
            let origin = origin.map_or_else(|| file::create_in_memory(c"locks", MFD_CLOEXEC).map(Arc::new), Ok)?;
            let file = own::reopen(&origin, How { flags: mode.into(), ..How::default() })?;
            Ok(Arc::new(Self { owner, inode, origin, file: Description::open(HostFile::new(file), mode) }))
        })
    }
}

/// The host file that bears the locks of `open`: itself, or its lock file.
pub fn bearer(open: &OpenFile) -> Result<OpenFile> {
    if open.downcast::<HostFile>().is_some() {
        return Ok(open.clone());
    }
    let owner = Arc::as_ptr(open).addr();
    loop {
        if let Some(entry) = find(|entry| entry.owner == owner) {
            return Ok(entry.file.clone());
        }
        let fresh = LockFile::new(open, owner)?;
        let is_rival = |entry: &Arc<LockFile>| {
            entry.owner == owner || entry.inode == fresh.inode && !Arc::ptr_eq(&entry.origin, &fresh.origin)
        };
        let mut entrys = LOCK_FILES.lock();
        if !entrys.iter().any(is_rival) {
            entrys.push(fresh.clone());
            drop(entrys);
            open.on_close(Arc::<LockFile>::downgrade(&fresh));
        }
    }
}

/// The inode on which the host keeps the locks of `open`'s file, if there can be any.
pub(super) fn locked_inode(open: &Description) -> Option<(u64, u64)> {
    if let Some(file) = open.downcast::<HostFile>() {
        return file.inode().ok();
    }
    if LOCK_FILES.lock().is_empty() {
        return None;
    }
    let inode = inode_of(open).ok()?;
    find(|entry| entry.inode == inode)?.file.downcast::<HostFile>()?.inode().ok()
}

//! File locks: fcntl(2) and flock(2). Those that belong to an open file are simply the host's.

mod ledger;
mod lock_file;
mod record;
mod whole;

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use ledger::{Key, Owner};
use linux_raw_sys::general::{F_UNLCK, flock};
pub use lock_file::bearer;
pub use record::{HeldLocks, Locker, disown, export, import};
use sinter_machine::HostFd;
use sinter_machine::sys::file;
pub use whole::set_whole;

use super::HostFile;
use crate::abi::Result;
use crate::abi::errno::EAGAIN;
use crate::sched::{host_call, slow_host_call};

static HAS_DESCRIPTION_LOCKS: AtomicBool = AtomicBool::new(false);

/// Whether any guest has ever asked for a lock that belongs to an open file, and so lasts while that is mapped.
pub fn has_description_locks() -> bool {
    HAS_DESCRIPTION_LOCKS.load(Relaxed)
}

/// Finds a lock that stands in the way of `asker`, and names its process if it is a guest's record lock.
fn test(asker: &HostFd, key: Key, wanted: flock) -> Result<flock> {
    /// Two tries more are for a holder that lets go before it has been named.
    const TRIES: usize = 3;
    let mut found = wanted;
    for _ in 0..TRIES {
        found = wanted;
        host_call(|| file::test_range_lock(asker, &mut found))?;
        if found.l_type != F_UNLCK as i16 && found.l_pid == -1 {
            let Some(pid) = record::holder_of(key, &found) else { continue };
            found.l_pid = pid;
        }
        break;
    }
    Ok(found)
}

/// `F_OFD_GETLK`.
pub fn test_for_description(file: &HostFile, lock: flock) -> Result<flock> {
    const NO_TABLE: Owner = 0;
    test(file.descriptor(), (file.inode()?, NO_TABLE), lock)
}

/// `F_OFD_SETLK`, or `F_OFD_SETLKW`.
pub fn set_for_description(file: &HostFd, lock: &flock, wait: bool) -> Result<()> {
    HAS_DESCRIPTION_LOCKS.store(true, Relaxed);
    match host_call(|| file::set_range_lock(file, lock, false)) {
        Err(EAGAIN) if wait => slow_host_call(|| file::set_range_lock(file, lock, true)),
        result => result,
    }
}

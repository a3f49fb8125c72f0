//! `flock`.
//!
//! Of the threads that wait for the same kind of lock on one file, only the first sleeps in the host. So a crowd takes one
//! host thread, and the kernel does not wake all of it at once.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::LOCK_NB;
use sinter_machine::Lock;
use sinter_machine::sys::file;

use super::HAS_DESCRIPTION_LOCKS;
use super::ledger::Inode;
use crate::abi::Result;
use crate::abi::errno::EAGAIN;
use crate::fs::HostFile;
use crate::sched::{Thread, host_call, slow_host_call};
use crate::wait::Mutex;

/// The right to sleep in the host.
type Turn = Arc<Mutex<()>>;

/// For each file and operation that has waiters.
static TURNS: Lock<BTreeMap<(Inode, u32), Turn>> = Lock::new(BTreeMap::new());

/// Takes, changes or drops the lock on a whole file.
pub fn set_whole(thread: &Arc<Thread>, file: &HostFile, operation: u32) -> Result<()> {
    HAS_DESCRIPTION_LOCKS.store(true, Relaxed);
    let attempt = || host_call(|| file::lock_whole(file.descriptor(), operation | LOCK_NB));
    match attempt() {
        Err(EAGAIN) if operation & LOCK_NB == 0 => {}
        result => return result,
    }
    let key = (file.inode()?, operation);
    let turn = TURNS.lock().entry(key).or_default().clone();
    let result = turn.lock_interruptibly(thread).and_then(|_turn| match attempt() {
        Err(EAGAIN) => slow_host_call(|| file::lock_whole(file.descriptor(), operation)),
        result => result,
    });
    // References are taken and dropped only under the lock, so the last waiter knows that it is.
    let mut turns = TURNS.lock();
    if Arc::strong_count(&turn) == 2 {
        turns.remove(&key);
    }
    drop(turn);
    result
}

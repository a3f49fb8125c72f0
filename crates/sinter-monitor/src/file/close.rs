//! Closing a descriptor, as Linux's `filp_close` does.
//!
//! A network or FUSE file system writes back at every close of a descriptor, and reports there what has failed. That
//! may sleep.

use alloc::sync::Arc;

use sinter_machine::HostFd;
use sinter_machine::sys::file;

use super::{Descriptors, OpenFile};
use crate::abi::Result;
use crate::sched::host_call;

/// Has the host flush a file that stays open.
fn flush(descriptor: &HostFd) -> Result<()> {
    host_call(|| file::duplicate(descriptor).map_err(|errno| errno.because("no descriptor to flush with"))?.close())
}

impl Descriptors {
    /// Closes a descriptor that has been taken out of the table: flushes its file, and releases the table's record locks
    /// on that. It may sleep, and the caller must hold no lock.
    #[inline]
    pub fn close(&self, open: OpenFile) -> Result<()> {
        let (descriptor, is_writable) = (open.file.closes_on_host().cloned(), open.is_writable());
        let Some(descriptor) = descriptor else {
            self.cut_ties(&open);
            return Ok(());
        };
        // Whoever takes a lock next must find the bytes.
        let flushed = (is_writable && self.has_ties()).then(|| flush(&descriptor));
        self.cut_ties(&open);
        drop(open);
        match Arc::try_unwrap(descriptor) {
            Ok(last) => flushed.unwrap_or(Ok(())).and(host_call(|| last.close())),
            Err(shared) if is_writable => flushed.unwrap_or_else(|| flush(&shared)),
            Err(_) => Ok(()),
        }
    }

    /// Closes the descriptors that `choose` picks, given each with its close-on-exec flag. As on Linux, nobody hears of
    /// an error.
    pub fn close_where(&self, choose: impl FnMut(usize, bool) -> bool) {
        self.remove_where(choose).into_iter().for_each(|open| _ = self.close(open));
    }
}

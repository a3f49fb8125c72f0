//! Which files may be closed on the host a moment after the guest has closed them.
//!
//! It is those whose close does nothing that a guest could notice: regular files that only the pod has open, for reading.

use alloc::sync::Arc;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::HostFd;

use super::{HostFile, locks};
use crate::file::OpenFile;

static HAS_WATCHES: AtomicBool = AtomicBool::new(false);

/// Notes that a guest watches files with inotify, and so could see any close.
pub fn note_watch() {
    HAS_WATCHES.store(true, SeqCst);
}

/// The host's descriptor, if this is the last reference to such a file.
#[inline]
pub fn descriptor(open: &OpenFile) -> Option<&Arc<HostFd>> {
    let file = open.downcast::<HostFile>().filter(|file| !open.is_writable() && file.is_private_and_regular())?;
    let could_be_noticed = HAS_WATCHES.load(Relaxed) || locks::has_description_locks() || file.descriptor().is_scarce();
    (Arc::strong_count(open) == 1 && !could_be_noticed).then(|| file.descriptor())
}

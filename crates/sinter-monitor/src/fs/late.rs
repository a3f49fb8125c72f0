//! Which files may be closed on the host a moment after the guest has closed them.
//!
//! It is those whose close never waits, and does nothing that a guest could notice: small regular files of a local file
//! system that only the pod has open, for reading.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use linux_raw_sys::general as linux;
use sinter_machine::sys::file;
use sinter_machine::{HostFd, clock};

use super::{HostFile, locks};
use crate::file::OpenFile;
use crate::sched::host_call;

const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    linux::BTRFS_SUPER_MAGIC,
    linux::EROFS_SUPER_MAGIC_V1,
    linux::EXT4_SUPER_MAGIC,
    linux::F2FS_SUPER_MAGIC,
    linux::OVERLAYFS_SUPER_MAGIC,
    linux::SQUASHFS_MAGIC,
    linux::TMPFS_MAGIC,
    linux::XFS_SUPER_MAGIC,
];

/// How long an answer about a device stands. After an unmount, its number can go to a file system of any kind.
const ANSWER_NS: u64 = 1 << 24;

static HAS_WATCHES: AtomicBool = AtomicBool::new(false);
/// Devices that were asked about: when, which, and a bit that says whether it is local.
static DEVICES: [AtomicU64; 13] = [const { AtomicU64::new(0) }; 13];

/// Notes that a guest watches files with inotify, and so could see any close.
pub fn note_watch() {
    HAS_WATCHES.store(true, SeqCst);
}

fn is_local(file: &HostFile) -> bool {
    let Ok((device, _)) = file.inode() else { return false };
    let slot = &DEVICES[device as usize % DEVICES.len()];
    let (known, question) = (slot.load(Relaxed), (clock::rough() / ANSWER_NS) << 33 | device << 1);
    if known & !1 == question {
        return known & 1 != 0;
    }
    let kind = host_call(|| file::file_system(file.descriptor()));
    let is_local = kind.is_ok_and(|words| LOCAL_FILE_SYSTEMS.contains(&(words[0] as u32)));
    slot.store(question | u64::from(is_local), Relaxed);
    is_local
}

/// The host's descriptor, if this is the last reference to such a file.
#[inline]
pub fn descriptor(open: &OpenFile) -> Option<&Arc<HostFd>> {
    let file = open.downcast::<HostFile>().filter(|file| !open.is_writable() && file.is_private_and_small())?;
    let could_be_noticed = HAS_WATCHES.load(Relaxed) || locks::has_description_locks() || file.descriptor().is_scarce();
    (Arc::strong_count(open) == 1 && !could_be_noticed && is_local(file)).then(|| file.descriptor())
}

//! Which files strict isolation can run in place: programs and libraries that only root can change, and has not lately.

use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;

use linux_raw_sys::general::{
    BTRFS_SUPER_MAGIC, CLOCK_REALTIME_COARSE, EROFS_SUPER_MAGIC_V1, EXT4_SUPER_MAGIC, F2FS_SUPER_MAGIC, O_PATH,
    OVERLAYFS_SUPER_MAGIC, S_IFREG, S_IWGRP, S_IWOTH, SQUASHFS_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC,
};
use sinter_machine::sys::file;
use sinter_machine::sys::path::{self, How};
use sinter_machine::{HostFd, Lock, Once, clock};

use crate::abi::{Result, Stat};
use crate::identity::Caller;
use crate::memory::{CodeFile, FileName};
use crate::sched::host_call;

/// The file systems whose owners and times are the kernel's word, and not a server's.
const LOCAL: [u32; 8] = [
    BTRFS_SUPER_MAGIC,
    EROFS_SUPER_MAGIC_V1,
    EXT4_SUPER_MAGIC,
    F2FS_SUPER_MAGIC,
    OVERLAYFS_SUPER_MAGIC,
    SQUASHFS_MAGIC,
    TMPFS_MAGIC,
    XFS_SUPER_MAGIC,
];

/// When the pod started, by the clock that stamps files. Absent unless isolation is strict.
static STARTED_NS: Once<u64> = Once::new();
/// Root's files by device, inode and time of change. `None` for one that a guest has had open for writing.
static KNOWN: Lock<BTreeMap<[u64; 3], Option<Arc<CodeFile>>>> = Lock::new(BTreeMap::new());

/// Lets files that are older than now run in place.
pub fn note_pod_start() -> Result<()> {
    clock::read(CLOCK_REALTIME_COARSE as i32).map(|now| _ = STARTED_NS.get_or_init(|| now))
}

/// A file's place in [`KNOWN`], if only root can write to it and it has not changed since the pod started.
fn key_of(stat: &Stat) -> Option<[u64; 3]> {
    let changed_ns =
        stat.changed.to_ns().ok().filter(|changed| STARTED_NS.get().is_some_and(|start| changed < start))?;
    let is_roots = super::type_of(stat) == S_IFREG && stat.uid == 0 && stat.mode & (S_IWGRP | S_IWOTH) == 0;
    is_roots.then_some([stat.device, stat.inode, changed_ns])
}

/// Notes a descriptor for writing. Root may hand it to any guest, as a server does with its log.
pub(super) fn note_writer(descriptor: &HostFd) {
    let stat = STARTED_NS.get().and_then(|_| file::stat(descriptor).ok());
    if let Some(key) = stat.and_then(|words| key_of(&zerocopy::transmute!(words))) {
        KNOWN.lock().insert(key, None);
    }
}

/// Whether a file is on one of the [`LOCAL`] file systems.
pub(super) fn is_local(descriptor: &HostFd) -> bool {
    host_call(|| file::file_system(descriptor)).is_ok_and(|words| LOCAL.contains(&(words[0] as u32)))
}

/// Root's daemons write what others dictate to their logs, but never to a program.
fn is_local_program(descriptor: &HostFd) -> bool {
    let mut head = [0; 4];
    is_local(descriptor) && super::read_at(descriptor, &mut head, 0).is_ok() && head == *b"\x7fELF"
}

fn numbers_of(stat: &Stat) -> String {
    let (major, minor) = super::split_device(stat.device);
    format!("{major:02x}:{minor:02x} {}", stat.inode)
}

/// Opens a file that was mapped as code, if its path still leads to it.
pub fn reopen_code(caller: &Caller, name: &FileName) -> Option<HostFd> {
    let path = CString::new(name.path.as_bytes()).ok()?;
    let found = super::as_caller(caller, None, || path::open_absolute(&path, O_PATH)).ok()?;
    let is_same = super::stat(&found).is_ok_and(|stat| numbers_of(&stat) == name.numbers);
    is_same.then(|| super::as_caller(caller, None, || super::reopen(&found, How::default())).ok())?
}

/// What strict isolation needs to know of a file that is about to be mapped as code.
pub fn code_file(descriptor: &HostFd) -> Result<Arc<CodeFile>> {
    let stat = super::stat(descriptor)?;
    let key = key_of(&stat);
    let known = key.and_then(|key| KNOWN.lock().get(&key).cloned());
    if let Some(Some(known)) = known {
        return Ok(known);
    }
    let path = host_call(|| super::path_of(descriptor)).unwrap_or_default();
    let path = String::from_utf8_lossy(&path).replace('\n', "\\012");
    let name = FileName { numbers: numbers_of(&stat), path };
    let unchanging = key.filter(|_| known.is_none() && is_local_program(descriptor)).and_then(|key| {
        let fresh = Arc::new(CodeFile { name: name.clone(), clean: Some(Arc::default()) });
        KNOWN.lock().entry(key).or_insert(Some(fresh)).clone()
    });
    Ok(unchanging.unwrap_or_else(|| Arc::new(CodeFile { name, clean: None })))
}

//! Host calls on an open file, other than transfers.

use core::ffi::CStr;

use linux_raw_sys::general::{
    F_ADD_SEALS, F_DUPFD_CLOEXEC, F_GET_SEALS, F_GETFL, F_GETPIPE_SZ, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_RDLCK,
    F_SETFL, F_SETLEASE, F_SETPIPE_SZ, F_UNLCK, IN_CLOEXEC, MFD_CLOEXEC, cachestat, flock, statfs,
};

use crate::raw::{call, call_interruptibly, operations};
use crate::{HostFd, Result};

/// The words of a `struct stat`.
pub type StatWords = [u64; size_of::<linux_raw_sys::general::stat>() / 8];
/// The words of a `struct statfs`. The first is the file system's magic number.
pub type FileSystemWords = [u64; size_of::<statfs>() / 8];

/// `fstat`.
#[inline]
pub fn stat(file: &HostFd) -> Result<StatWords> {
    let mut words = StatWords::default();
    // SAFETY: the kernel writes one `stat`, which the array holds.
    unsafe { call!(__NR_fstat, file.number(), words.as_mut_ptr()) }.map(|_| words)
}

/// `cachestat`, for an offset and a length.
pub fn cache_state(file: &HostFd, range: [u64; 2], flags: u32) -> Result<[u64; size_of::<cachestat>() / 8]> {
    let mut counts = [0; _];
    // SAFETY: the kernel reads one `cachestat_range` and writes one `cachestat`, which the arrays hold.
    unsafe { call!(__NR_cachestat, file.number(), range.as_ptr(), counts.as_mut_ptr(), flags) }.map(|_| counts)
}

/// `fstatfs`.
pub fn file_system(file: &HostFd) -> Result<FileSystemWords> {
    let mut words = FileSystemWords::default();
    // SAFETY: the kernel writes one `statfs`, which the array holds.
    unsafe { call!(__NR_fstatfs, file.number(), words.as_mut_ptr()) }.map(|_| words)
}

/// Another descriptor for the same open file.
pub fn duplicate(file: &HostFd) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and makes a new descriptor.
    unsafe { call!(__NR_fcntl, file.number(), F_DUPFD_CLOEXEC, 0) }.map(HostFd::new)
}

/// The `fcntl` commands that take and give plain numbers.
#[derive(Clone, Copy)]
#[repr(u32)]
#[expect(missing_docs, reason = "each is the command that it is numbered after")]
pub enum Control {
    GetFlags = F_GETFL,
    SetFlags = F_SETFL,
    GetPipeSize = F_GETPIPE_SZ,
    SetPipeSize = F_SETPIPE_SZ,
    GetSeals = F_GET_SEALS,
    AddSeals = F_ADD_SEALS,
}

/// `fcntl`.
pub fn control(file: &HostFd, command: Control, argument: usize) -> Result<usize> {
    operations!(__NR_fcntl, F_GETFL, F_SETFL, F_GETPIPE_SZ, F_SETPIPE_SZ, F_GET_SEALS, F_ADD_SEALS);
    // SAFETY: none of these commands takes a pointer, or makes or closes a descriptor.
    unsafe { call!([__NR_fcntl], file.number(), command as u32, argument) }
}

/// Takes a read lease and gives it back. `EAGAIN` may mean that the file is open for writing.
pub fn try_read_lease(file: &HostFd) -> Result<()> {
    // SAFETY: the command takes a number. The SIGIO that a writer would cause meanwhile is blocked for good.
    let set = |kind: u32| unsafe { call!(__NR_fcntl, file.number(), F_SETLEASE, kind) }.map(drop);
    set(F_RDLCK).and_then(|()| set(F_UNLCK))
}

/// Finds a lock that conflicts with `lock`, were this open file to take it.
pub fn test_range_lock(file: &HostFd, lock: &mut flock) -> Result<()> {
    // SAFETY: the kernel uses one `flock`.
    unsafe { call!(__NR_fcntl, file.number(), F_OFD_GETLK, core::ptr::from_mut(lock)) }.map(drop)
}

/// Takes or releases a lock that belongs to this open file.
pub fn set_range_lock(file: &HostFd, lock: &flock, wait: bool) -> Result<()> {
    operations!(__NR_fcntl, F_OFD_SETLKW, F_OFD_SETLK);
    let command = if wait { F_OFD_SETLKW } else { F_OFD_SETLK };
    // SAFETY: the kernel only reads the `flock`.
    unsafe { call_interruptibly!([__NR_fcntl], file.number(), command, core::ptr::from_ref(lock)) }.map(drop)
}

macro_rules! plain_calls {
    ($($(#[$doc:meta])* $name:ident = $number:ident($($argument:ident: $kind:ty),*);)*) => {$(
        $(#[$doc])*
        pub fn $name(file: &HostFd $(, $argument: $kind)*) -> Result<()> {
            // SAFETY: the call takes no pointers, and neither makes nor closes a descriptor.
            unsafe { call_interruptibly!($number, file.number() $(, $argument)*) }.map(drop)
        }
    )*};
}

plain_calls! {
    /// `flock`.
    lock_whole = __NR_flock(operation: u32);
    /// `ftruncate`.
    truncate = __NR_ftruncate(length: i64);
    /// `fallocate`.
    allocate = __NR_fallocate(mode: u32, offset: i64, length: i64);
    /// `fadvise64`.
    advise = __NR_fadvise64(offset: i64, length: i64, advice: u32);
    /// `readahead`.
    read_ahead = __NR_readahead(offset: i64, count: usize);
    /// `fsync`.
    sync = __NR_fsync();
    /// `fdatasync`.
    sync_data = __NR_fdatasync();
    /// `syncfs`.
    sync_file_system = __NR_syncfs();
    /// `sync_file_range`.
    sync_range = __NR_sync_file_range(offset: i64, length: i64, flags: u32);
    /// `fchmod`.
    set_mode = __NR_fchmod(mode: u32);
    /// `inotify_rm_watch`.
    remove_watch = __NR_inotify_rm_watch(watch: i32);
}

/// `sync`.
pub fn sync_all() {
    // SAFETY: the call takes no arguments.
    let _ = unsafe { call!(__NR_sync) };
}

/// `memfd_create`.
pub fn create_in_memory(name: &CStr, flags: u32) -> Result<HostFd> {
    // SAFETY: the kernel only reads the name, and makes a new descriptor.
    unsafe { call!(__NR_memfd_create, name.as_ptr(), flags | MFD_CLOEXEC) }.map(HostFd::new)
}

/// `inotify_init1`.
pub fn create_inotify(flags: u32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and makes a new descriptor.
    unsafe { call!(__NR_inotify_init1, flags | IN_CLOEXEC) }.map(HostFd::new)
}

/// Closes the open file of `descriptor`, and makes that a copy of `other`.
pub fn replace(descriptor: &HostFd, other: &HostFd) -> Result<()> {
    // SAFETY: the number must stay open for its owner, and the call replaces what is behind it in one step.
    unsafe { call!(__NR_dup3, other.number(), descriptor.number(), 0) }.map(drop)
}

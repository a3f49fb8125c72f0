//! Host calls that take a path. They act with the calling worker's root, umask and credentials.

use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general::{__NR_openat2, AT_FDCWD, O_CLOEXEC, O_NOFOLLOW, PATH_MAX, RESOLVE_NO_SYMLINKS};

use super::file::StatWords;
use crate::errno::ENOSYS;
use crate::raw::{call, call_interruptibly};
use crate::{HostFd, Result};

/// A path, and the directory where it starts if it is relative.
pub type Name<'a> = (&'a HostFd, &'a CStr);

/// The words of a `struct statx`.
pub type StatxWords = [u64; size_of::<linux_raw_sys::general::statx>() / 8];

/// `struct open_how`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct How {
    /// The `O_*` flags.
    pub flags: u64,
    /// The mode of a new file.
    pub mode: u64,
    /// The `RESOLVE_*` flags.
    pub resolve: u64,
}

/// Whether the `RESOLVE_*` flags can be had. systemd's `RestrictSUIDSGID=` takes `openat2` away.
#[inline]
pub fn can_restrict_lookups() -> bool {
    !sinter_seccomp::inherited::forbids(__NR_openat2)
}

fn open_from(directory: i32, path: &CStr, how: How) -> Result<HostFd> {
    let how = How { flags: how.flags | u64::from(O_CLOEXEC), ..how };
    if !can_restrict_lookups() {
        let is_one_name = !path.to_bytes().contains(&b'/');
        let flags = match how.resolve as u32 {
            0 => how.flags,
            RESOLVE_NO_SYMLINKS if is_one_name => how.flags | u64::from(O_NOFOLLOW),
            _ => return Err(ENOSYS),
        };
        // SAFETY: the kernel only reads the path, and makes a new descriptor.
        return unsafe { call_interruptibly!(__NR_openat, directory, path.as_ptr(), flags, how.mode) }.map(HostFd::new);
    }
    // SAFETY: the kernel only reads the path and `how`, and makes a new descriptor.
    unsafe { call_interruptibly!(__NR_openat2, directory, path.as_ptr(), &raw const how, size_of::<How>()) }
        .map(HostFd::new)
}

/// `openat2`.
#[inline]
pub fn open((directory, path): Name, how: How) -> Result<HostFd> {
    open_from(directory.number(), path, how)
}

/// Opens an absolute path.
pub fn open_absolute(path: &CStr, flags: u32) -> Result<HostFd> {
    open_from(AT_FDCWD, path, How { flags: flags.into(), ..How::default() })
}

/// `newfstatat`.
#[inline]
pub fn stat((directory, path): Name, flags: u32) -> Result<StatWords> {
    let mut words = StatWords::default();
    // SAFETY: the kernel reads the path and writes one `stat`, which the array holds.
    unsafe { call!(__NR_newfstatat, directory.number(), path.as_ptr(), words.as_mut_ptr(), flags) }.map(|_| words)
}

/// `statx`.
pub fn statx((directory, path): Name, flags: u32, mask: u32) -> Result<StatxWords> {
    let mut words = StatxWords::default();
    // SAFETY: the kernel reads the path and writes one `statx`, which the array holds.
    unsafe { call!(__NR_statx, directory.number(), path.as_ptr(), flags, mask, words.as_mut_ptr()) }.map(|_| words)
}

/// `readlinkat`.
pub fn read_link((directory, path): Name) -> Result<Vec<u8>> {
    let mut text = Vec::<u8>::with_capacity(PATH_MAX as usize);
    // SAFETY: the kernel writes at most the reserved room, and only what it wrote is counted.
    unsafe {
        let length = call!(__NR_readlinkat, directory.number(), path.as_ptr(), text.as_mut_ptr(), PATH_MAX)?;
        text.set_len(length);
    }
    Ok(text)
}

/// `getcwd`, with the closing NUL.
pub fn working_directory() -> Result<Vec<u8>> {
    let mut text = Vec::<u8>::with_capacity(PATH_MAX as usize);
    // SAFETY: the kernel writes at most the reserved room, and only what it wrote is counted.
    unsafe {
        let length = call!(__NR_getcwd, text.as_mut_ptr(), PATH_MAX)?;
        text.set_len(length);
    }
    Ok(text)
}

macro_rules! calls_on_a_name {
    ($($(#[$doc:meta])* $name:ident = $number:ident($($argument:ident: $kind:ty),*);)*) => {$(
        $(#[$doc])*
        pub fn $name((directory, path): Name $(, $argument: $kind)*) -> Result<()> {
            // SAFETY: the kernel only reads the path, and the other arguments are numbers.
            unsafe { call!($number, directory.number(), path.as_ptr() $(, $argument)*) }.map(drop)
        }
    )*};
}

calls_on_a_name! {
    /// `faccessat2`.
    access = __NR_faccessat2(mode: u32, flags: u32);
    /// `mkdirat`.
    make_directory = __NR_mkdirat(mode: u32);
    /// `mknodat`.
    make_node = __NR_mknodat(mode: u32, device: u32);
    /// `unlinkat`.
    remove = __NR_unlinkat(flags: u32);
    /// `fchmodat`.
    set_mode = __NR_fchmodat(mode: u32);
    /// `fchownat`.
    set_owner = __NR_fchownat(user: u32, group: u32, flags: u32);
}

/// `utimensat`, with two `timespec`s or none.
pub fn set_times((directory, path): Name, times: Option<&[i64; 4]>, flags: u32) -> Result<()> {
    let times = times.map_or(core::ptr::null(), |times| times.as_ptr());
    // SAFETY: the kernel only reads the path and the times.
    unsafe { call!(__NR_utimensat, directory.number(), path.as_ptr(), times, flags) }.map(drop)
}

/// `symlinkat`.
pub fn make_symlink((directory, path): Name, text: &CStr) -> Result<()> {
    // SAFETY: the kernel only reads the two strings.
    unsafe { call!(__NR_symlinkat, text.as_ptr(), directory.number(), path.as_ptr()) }.map(drop)
}

/// `linkat`.
pub fn link(old: Name, new: Name, flags: u32) -> Result<()> {
    // SAFETY: the kernel only reads the two paths.
    unsafe { call!(__NR_linkat, old.0.number(), old.1.as_ptr(), new.0.number(), new.1.as_ptr(), flags) }.map(drop)
}

/// `renameat2`.
pub fn rename(old: Name, new: Name, flags: u32) -> Result<()> {
    // SAFETY: the kernel only reads the two paths.
    unsafe { call!(__NR_renameat2, old.0.number(), old.1.as_ptr(), new.0.number(), new.1.as_ptr(), flags) }.map(drop)
}

/// `fchdir`, for the calling worker alone.
pub fn enter(directory: &HostFd) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_fchdir, directory.number()) }.map(drop)
}

/// Makes a directory the root and the working directory of the calling worker alone.
pub fn set_root(directory: &HostFd) -> Result<()> {
    enter(directory)?;
    // SAFETY: the kernel only reads the path.
    unsafe { call!(__NR_chroot, c".".as_ptr()) }.map(drop)
}

/// `umask`, for the calling worker alone.
pub fn set_umask(mask: u32) {
    // SAFETY: the call takes no pointers, and cannot fail.
    let _ = unsafe { call!(__NR_umask, mask) };
}

/// For the calls that take no directory: enters it, and returns the path.
pub(super) fn entered((directory, path): Name) -> Result<*const core::ffi::c_char> {
    enter(directory).map(|()| path.as_ptr())
}

/// `truncate`.
pub fn truncate(name: Name, length: i64) -> Result<()> {
    let path = entered(name)?;
    // SAFETY: the kernel only reads the path.
    unsafe { call_interruptibly!(__NR_truncate, path, length) }.map(drop)
}

/// `inotify_add_watch`.
pub fn add_watch(inotify: &HostFd, name: Name, mask: u32) -> Result<usize> {
    let path = entered(name)?;
    // SAFETY: the kernel only reads the path.
    unsafe { call!(__NR_inotify_add_watch, inotify.number(), path, mask) }
}

/// A copy of the mounts at and below `directory` that is attached nowhere, so that `..` does not lead out of it.
pub fn detached_copy(directory: &HostFd) -> Result<HostFd> {
    use linux_raw_sys::general::{AT_EMPTY_PATH, AT_RECURSIVE, OPEN_TREE_CLONE};
    let flags = OPEN_TREE_CLONE | AT_EMPTY_PATH | AT_RECURSIVE;
    // SAFETY: the kernel only reads the path, and returns a new descriptor.
    unsafe { call!(__NR_open_tree, directory.number(), c"".as_ptr(), flags) }.map(HostFd::new)
}

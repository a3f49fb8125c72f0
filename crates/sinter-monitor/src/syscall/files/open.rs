//! The calls that make a descriptor for a host file.

use linux_raw_sys::general::{
    __O_TMPFILE, FASYNC, IN_CLOEXEC, IN_DONT_FOLLOW, IN_NONBLOCK, MFD_CLOEXEC, O_ACCMODE, O_APPEND, O_CLOEXEC, O_CREAT,
    O_DIRECT, O_DIRECTORY, O_EXCL, O_LARGEFILE, O_NOATIME, O_NOCTTY, O_NOFOLLOW, O_NONBLOCK, O_PATH, O_RDWR, O_SYNC,
    O_TRUNC, O_WRONLY, RESOLVE_IN_ROOT, W_OK,
};
use sinter_machine::sys::file;
use sinter_machine::sys::path::{self, How};

use super::{CWD, lookup, on_host};
use crate::abi::errno::{E2BIG, EACCES, EINVAL, ENAMETOOLONG, ENOENT, ENOSYS, ETXTBSY};
use crate::abi::{Address, Fd, PAGE_SIZE, Result};
use crate::file::Description;
use crate::fs::{self, HostFile, Lookup};
use crate::process::Task;
use crate::syscall::terminal;

const KNOWN_FLAGS: u32 = O_ACCMODE
    | O_CREAT
    | O_EXCL
    | O_NOCTTY
    | O_TRUNC
    | O_APPEND
    | O_NONBLOCK
    | O_SYNC
    | FASYNC
    | O_DIRECT
    | O_LARGEFILE
    | O_DIRECTORY
    | O_NOFOLLOW
    | O_NOATIME
    | O_CLOEXEC
    | O_PATH
    | __O_TMPFILE;
const PATH_FLAGS: u32 = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
/// The longest name of a memfd, with its NUL.
const MEMFD_NAME_BYTES: usize = 250;

fn open_as(task: &Task, lookup: &Lookup, how: How) -> Result<Fd> {
    task.files.check_room(&task.caller)?;
    let flags = how.flags as u32;
    // After the call it would be too late.
    if flags & (O_TRUNC | O_EXCL) == O_TRUNC
        && lookup.stat(flags & O_NOFOLLOW == 0).is_ok_and(|it| task.is_running(&it))
    {
        return lookup.check_access(&lookup.find(true)?, W_OK).and(Err(ETXTBSY));
    }
    let file = terminal::after_open(task, lookup, flags, lookup.open(how))?;
    if file.is_writable() && flags & (O_TRUNC | O_EXCL) == 0 && file.file.stat().is_ok_and(|it| task.is_running(&it)) {
        return Err(ETXTBSY);
    }
    task.process.container().map_or(Ok(()), |container| container.check_device(&file, flags))?;
    task.files.install(&task.caller, file, flags & O_CLOEXEC != 0)
}

pub fn openat(task: &mut Task, directory: Fd, path: Address, flags: u32, mode: u32) -> Result<Fd> {
    let flags = flags & if flags & O_PATH == 0 { KNOWN_FLAGS } else { PATH_FLAGS };
    let mode = if flags & (O_CREAT | __O_TMPFILE) == 0 { 0 } else { mode & 0o7777 };
    open_as(task, &lookup(task, directory, path, 0)?, How { flags: flags.into(), mode: mode.into(), resolve: 0 })
}

pub fn open(task: &mut Task, path: Address, flags: u32, mode: u32) -> Result<Fd> {
    openat(task, CWD, path, flags, mode)
}

pub fn creat(task: &mut Task, path: Address, mode: u32) -> Result<Fd> {
    openat(task, CWD, path, O_CREAT | O_WRONLY | O_TRUNC, mode)
}

pub fn openat2(task: &mut Task, directory: Fd, path: Address, how: Address, size: usize) -> Result<Fd> {
    if !path::can_restrict_lookups() {
        return Err(ENOSYS.because("a seccomp filter around the pod forbids it"));
    }
    let extra = size.checked_sub(size_of::<How>()).ok_or(EINVAL)?;
    if size > PAGE_SIZE || how.plus(size_of::<How>()).read_bytes(extra)?.iter().any(|&byte| byte != 0) {
        return Err(E2BIG);
    }
    let [flags, mode, resolve] = how.read()?;
    let how = How { flags, mode, resolve };
    // The host checks the three words before it finds that the path is empty.
    let view = task.directories.view();
    match path::open((view.root.descriptor(), c""), how) {
        Err(ENOENT) | Ok(_) => {}
        Err(errno) => return Err(errno),
    }
    let mut lookup = lookup(task, directory, path, 0)?;
    if resolve & u64::from(RESOLVE_IN_ROOT) != 0 {
        lookup.directory = Some(if directory == CWD { view.cwd.clone() } else { task.files.get_any(directory)? });
    }
    open_as(task, &lookup, how)
}

pub fn memfd_create(task: &mut Task, name: Address, flags: u32) -> Result<Fd> {
    let name =
        name.read_string(MEMFD_NAME_BYTES).map_err(|errno| if errno == ENAMETOOLONG { EINVAL } else { errno })?;
    let file = fs::as_caller(&task.caller, None, || file::create_in_memory(&name, flags))?;
    task.files.install(&task.caller, fs::describe(HostFile::new(file), O_RDWR), flags & MFD_CLOEXEC != 0)
}

pub fn inotify_init1(task: &mut Task, flags: u32) -> Result<Fd> {
    let file = fs::as_caller(&task.caller, None, || file::create_inotify(flags))?;
    let file = Description::open(HostFile::new(file), flags & IN_NONBLOCK);
    task.files.install(&task.caller, file, flags & IN_CLOEXEC != 0)
}

pub fn inotify_init(task: &mut Task) -> Result<Fd> {
    inotify_init1(task, 0)
}

pub fn inotify_add_watch(task: &mut Task, fd: Fd, path: Address, mask: u32) -> Result<usize> {
    let inotify = task.files.get(fd)?;
    let (inotify, lookup) = (on_host(&inotify, EINVAL)?, lookup(task, CWD, path, 0)?);
    let file = lookup.find(mask & IN_DONT_FOLLOW == 0)?;
    let file = on_host(&file, EACCES)?;
    lookup.call(|| fs::by_descriptor(file, |name| path::add_watch(inotify, name, mask & !IN_DONT_FOLLOW)))
}

pub fn inotify_rm_watch(task: &mut Task, fd: Fd, watch: i32) -> Result<()> {
    file::remove_watch(on_host(&task.files.get(fd)?, EINVAL)?, watch)
}

//! The monitor's own use of the host's `/proc`, which it reaches whatever root a worker has.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_DIRECTORY, O_NOFOLLOW, O_PATH};
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::path::{self, How, Name};
use sinter_machine::{HostFd, Once};

use crate::abi::Result;
use crate::abi::errno::{EACCES, EINVAL, ENOENT, ESRCH};
use crate::file::OpenFile;
use crate::identity;
use crate::sched::host_call;

static PROC: Once<Result<HostFd>> = Once::new();

/// The host's `/proc`. It is first asked for before any worker has changed its root.
pub fn host_proc() -> Result<&'static HostFd> {
    let opened = PROC.get_or_init(|| path::open_absolute(c"/proc", O_PATH | O_DIRECTORY));
    opened.as_ref().map_err(|errno| errno.because("the pod was started without /proc"))
}

/// [`host_proc`] as the start of a lookup.
pub fn own_proc() -> Result<OpenFile> {
    file::duplicate(host_proc()?).map(|proc| super::describe(super::HostFile::new(proc), O_PATH))
}

/// The `/proc` for a new monitor. One that gets another root must not find its way out by `..`, so it gets a detached copy.
/// Where the pod may not make one, it has only what is mounted in that root.
pub fn export_proc(changes_root: bool) -> Option<HostFd> {
    let copy = if changes_root { path::detached_copy } else { file::duplicate };
    host_call(|| identity::assume_pod().and_then(|()| copy(host_proc()?))).ok()
}

/// Takes that as [`host_proc`].
pub fn import_proc(directory: HostFd) {
    PROC.get_or_init(|| Ok(directory));
}

/// Gives `call` a name that leads to `file` itself, even if that is a symbolic link, when its last link is followed.
pub fn by_descriptor<T>(file: &HostFd, call: impl FnOnce(Name) -> Result<T>) -> Result<T> {
    call((host_proc()?, &CString::new(format!("thread-self/fd/{}", file.number())).map_err(|_| EINVAL)?))
}

/// Opens a file anew, with the calling worker's credentials.
pub fn reopen(file: &HostFd, how: How) -> Result<HostFd> {
    let flags = super::without_terminal(how.flags as u32) & !O_NOFOLLOW;
    by_descriptor(file, |name| path::open(name, How { flags: flags.into(), mode: how.mode, resolve: 0 }))
}

/// A file's path from the calling worker's root.
pub fn path_of(file: &HostFd) -> Result<Vec<u8>> {
    by_descriptor(file, path::read_link)
}

/// Whether a directory of a proc file system belongs to a host thread of this pod, in whatever pid namespace.
///
/// Those threads alone hold a certain file. Whoever may not see a process's descriptors may not open its memory either.
pub fn is_monitor(directory: &HostFd) -> Result<bool> {
    static MARKER: Once<HostFd> = Once::new();
    let marker = match MARKER.get() {
        Some(marker) => marker,
        None => file::create_in_memory(c"sinter", 0).map(|fresh| MARKER.get_or_init(|| fresh))?,
    };
    let name = CString::new(format!("fd/{}", marker.number())).map_err(|_| EINVAL)?;
    match path::stat((directory, &name), 0) {
        Ok(found) => Ok(found[..2] == file::stat(marker)?[..2]),
        Err(ENOENT | EACCES) => Ok(false),
        Err(errno) => Err(errno),
    }
}

/// The whole of a file of the kernel's making.
pub fn read_all(name: Name) -> Result<Vec<u8>> {
    const STEP_BYTES: usize = 16 << 10;
    let (file, mut text) = (path::open(name, How::default())?, Vec::new());
    loop {
        let filled = text.len();
        sinter_machine::heap::reserve(&mut text, STEP_BYTES)?;
        text.resize(filled + STEP_BYTES, 0);
        let count = io::read(&file, &mut text[filled..], At::default())?;
        text.truncate(filled + count);
        if count == 0 {
            return Ok(text);
        }
    }
}

/// The path under the host's `/proc` of a file of a host process. If that `/proc` is of another pid namespace, as after
/// `unshare --pid` alone, only the caller's own can be found.
pub fn of_process(pid: i32, file: &str) -> Result<CString> {
    static KNOWS_OWN_PID: Once<bool> = Once::new();
    let (own, proc) = (sinter_machine::worker::current().pid(), host_proc()?);
    let knows_own_pid = || path::read_link((proc, c"self")).is_ok_and(|link| link == format!("{own}").as_bytes());
    let path = match *KNOWS_OWN_PID.get_or_init(knows_own_pid) {
        true => format!("{pid}/{file}"),
        false if pid == own => format!("thread-self/{file}"),
        false => return Err(ENOENT.because("the pod's /proc is of another pid namespace")),
    };
    CString::new(path).map_err(|_| EINVAL)
}

/// The real user of a host process.
pub fn user_of(pid: i32) -> Result<u32> {
    let text = read_all((host_proc()?, &of_process(pid, "status")?))?;
    let ids = text.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"Uid:"));
    ids.and_then(|ids| str::from_utf8(ids).ok()?.split_whitespace().next()?.parse().ok()).ok_or(ESRCH)
}

/// The whole of a file of a host process, as the pod itself may read it.
pub fn read_of_process(pid: i32, file: &str) -> Result<Vec<u8>> {
    let path = of_process(pid, file)?;
    host_call(|| identity::assume_pod().and_then(|()| read_all((host_proc()?, &path))))
}

/// The whole of a file under the host's `/proc`, as the pod itself may read it.
pub fn read_proc(path: &str) -> Result<Vec<u8>> {
    let path = CString::new(path).map_err(|_| EINVAL)?;
    host_call(|| identity::assume_pod().and_then(|()| read_all((host_proc()?, &path))))
}

/// Opens the host's `fdinfo` of a descriptor.
pub fn open_descriptor_info(file: &HostFd) -> Result<HostFd> {
    let name = CString::new(format!("thread-self/fdinfo/{}", file.number())).map_err(|_| EINVAL)?;
    path::open((host_proc()?, &name), How::default())
}

/// What the host's `fdinfo` says of a descriptor.
pub fn descriptor_info(file: &HostFd) -> Result<Vec<u8>> {
    read_proc(&format!("thread-self/fdinfo/{}", file.number()))
}

/// The value in one of the first lines of that. It does not wait.
pub fn descriptor_field(file: &HostFd, name: &str) -> Result<String> {
    let mut room = [0; 256];
    let count = io::read(&open_descriptor_info(file)?, &mut room, At::default())?;
    let text = String::from_utf8_lossy(&room[..count]);
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().into())).ok_or(EINVAL)
}
